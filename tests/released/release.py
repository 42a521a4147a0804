"""Builds the first release from git's history, and makes with it what stored.tar.xz holds."""

import fcntl
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from installation import environment
from manual import FENCE

from support import BUILD, ROOT, compile_file, run

COMMIT = "13343d4"
STORED = Path(__file__).with_name("stored.tar.xz")
LIBRARY = Path(__file__).with_name("library")
EXPORTS = [f"--export={name}" for name in ("calls", "area", "apply", "total", "fill", "name")]
DECLARATIONS = ["--header", LIBRARY / "tiny.h", "--marshalling", LIBRARY / "tiny.toml"]
# Those that have examples to run.
PAGES = ["README", "builds", "debugging", "domains", "getting-started", "hosts", "stubs"]


@dataclass(frozen=True)
class Release:
    source: Path
    prefix: Path

    def run(self, tool, *arguments, **options):
        return run(self.prefix / "bin" / tool, *arguments, **options)


def install():
    """It takes minutes, so it stays in build/released."""
    folder = BUILD / "released"
    release = Release(folder / "src", folder / "env")
    release.source.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            command = ["git", "archive", "-o", folder / "src.tar", COMMIT]
            if run(*command, cwd=ROOT, status=None).returncode != 0:
                pytest.skip(f"this checkout's history lacks {COMMIT}")
            run("tar", "-xf", folder / "src.tar", "-C", release.source)
            run(sys.executable, "-m", "venv", release.prefix)
            variables = {"CARGO_TARGET_DIR": folder / "target"}
            release.run("pip", "install", release.source, env=variables, timeout=3600)
            (folder / "installed").touch()
    return release


def bare_toolchain(folder):
    """Returns the variables under which a link takes runtime.c for the whole C library."""
    folder.mkdir()
    compile_file(LIBRARY / "runtime.c", folder / "rcrt1.o", "-O2", "-ffreestanding")
    for name in "crti", "crtbeginS", "crtendS", "crtn":
        run("as", "--noexecstack", "-o", folder / f"{name}.o")
    for name in "gcc", "gcc_eh", "c":
        run("ar", "rc", folder / f"lib{name}.a")
    (folder / "cc").write_text('#!/bin/sh\necho "libraries: =$(dirname "$0")"\n')
    (folder / "cc").chmod(0o755)
    return {"PATH": f"{folder}:{environment()['PATH']}"}


def make_files(release, folder, work):
    compiled = compile_file(LIBRARY / "tiny.c", work / "tiny.o", "-O2", "-fPIC")
    run("ar", "rc", work / "libtiny.a", compiled)
    run("gcc", "-shared", "-nostdlib", "-o", work / "libtiny.so", compiled)
    for name, output in ("libtiny.a", "libtiny.sfi.a"), ("libtiny.so", "libtiny.sfi.so"):
        release.run("sfi-rewrite", work / name, "-o", folder / output)
    module = folder / "tiny.sfi"
    release.run("sfi-link", "-o", module, compiled, *EXPORTS, env=bare_toolchain(work / "bare"))
    for language in "c", "rust", "python", "links":
        release.run("sfi-stubs", module, *DECLARATIONS, "--lang", language, "-o", folder)

    (folder / "examples").mkdir()
    shutil.copy(release.source / "examples/zlib.toml", folder / "examples")
    for name in PAGES:
        page = release.source / ("README.md" if name == "README" else f"docs/{name}.md")
        # An excerpt would be compared with today's file.
        kept = (each[0] for each in FENCE.finditer(page.read_text()) if "from=" not in each[3])
        (folder / page.name).write_text("\n\n".join(kept) + "\n")
