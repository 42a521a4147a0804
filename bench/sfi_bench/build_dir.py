"""The folder where things are built, and the commands that build them."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sfi import _tools

PACKAGE = Path(__file__).resolve().parent
HARNESS = PACKAGE / "harness"

Word = str | Path


class BenchError(Exception):
    """A failure that the user should see as one line."""


def find_tool(name: str) -> Path | None:
    """Look in PATH and then beside this Python, whose environment may not be active."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), f"{sys.prefix}/bin"]))
    return Path(found).absolute() if found else None


def tool(name: str) -> Path:
    if found := find_tool(name):
        return found
    raise BenchError(f"{name} is not installed")


def failure(name: str, status: int, errors: str) -> BenchError:
    if errors.startswith(f"{name}: "):
        return BenchError(errors.strip()[:1000])
    if missing := re.findall(r"undefined reference to .(.+).$", errors, re.MULTILINE):
        hint = "; name what to time with --function" if "main" in missing else ""
        return BenchError(f"nothing defines {', '.join(dict.fromkeys(missing))[:1000]}{hint}")
    return BenchError(f"{name} ended with status {status}: {errors.strip()[:1000]}")


def run(
    name: Word,
    *arguments: Word,
    env: dict[str, str] | None = None,
    stdin: str = "",
    quiet: bool = False,
) -> str:
    stdout = subprocess.DEVNULL if quiet else subprocess.PIPE
    done = _tools.run([tool(str(name)), *arguments], env or {}, stdout, stdin.encode())
    if done.returncode:
        raise failure(Path(name).name, done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


@dataclass(frozen=True)
class BuildDir:
    folder: Path

    def at(self, name: str) -> "BuildDir":
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        return BuildDir(self.folder / name)

    def write(self, name: str, text: str) -> Path:
        with _tools.naming(self.folder / name):
            (self.folder / name).write_text(text)
        return self.folder / name

    def make(self, name: str, *command: Word, reads: Iterable[Path] = ()) -> Path:
        """Run `command -o name`, unless that was done with the same words and the same files.

        The files are the program, the words that are `Path`s, and `reads`.
        """
        output, stamp = self.folder / name, self.folder / f".{name}.stamp"
        program = tool(str(command[0])).resolve().stat()
        # The files stay good wherever this package is installed.
        words = repr(command).replace(str(PACKAGE), "")
        key = hashlib.sha256(f"{words} {program.st_size} {program.st_mtime_ns}".encode())
        for path in [*command[1:], *reads]:
            if isinstance(path, Path):
                key.update(path.read_bytes())

        def checksum() -> bytes:
            return hashlib.sha256(key.digest() + output.read_bytes()).digest()

        if not (output.exists() and stamp.exists() and stamp.read_bytes() == checksum()):
            stamp.unlink(missing_ok=True)
            run(*command, "-o", output)
            with _tools.naming(stamp):
                stamp.write_bytes(checksum())
        return output

    def compile(
        self, source: Path, *flags: Word, compiler: str = "cc", headers: Iterable[Path] = ()
    ) -> Path:
        command = [compiler, "-O2", "-fPIE", f"-I{HARNESS}", *flags, "-c", source]
        return self.make(
            f"{source.stem}.o", *command, reads=[*sorted(HARNESS.glob("*.h")), *headers]
        )
