"""The sides of a comparison: the same objects, linked natively and under each policy."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import lief

from sfi_bench.build_dir import BuildDir, Word, run, tool

NATIVE = "native"
CONTROL = "control"
# The libraries' shared objects, in a module and under the dynamic linker.
SHARED, NATIVE_SHARED = "shared", "native-shared"
# The default policy, laid out by a profile.
PROFILED = "sandbox-profile"
# Stands between a policy and the number of the other installation that built it.
OTHER = "@"

# sfi-link takes their archives in any case, and a dynamic executable cannot.
RUNTIME = {"-lc", "-lm", "-lmvec", "-ldl", "-lrt", "-lpthread", "-lutil", "-lstdc++"}

AT_ZERO = "--at-address-zero"

# Each policy's options for sfi-link, and for sfi-run.
POLICIES = {
    "sandbox": ("", ""),
    PROFILED: ("", ""),
    "sandbox-at-0": ("", AT_ZERO),
    "sandbox-writes": ("--protect=writes", "--protect=writes"),
    "sandbox-threads": ("--threads", ""),
    "match": ("--mode=match", ""),
    "match-writes": ("--mode=match --protect=writes", "--protect=writes"),
}


@dataclass(frozen=True)
class Side:
    name: str
    command: Sequence[Word]
    code_size: int | None = None


@dataclass(frozen=True)
class Training:
    """The run that makes a profile."""

    arguments: Sequence[str] = ()
    requests: str = ""


def baseline(side: str) -> str:
    """Position-independent code differs from an archive's, so each has its own native side."""
    return NATIVE_SHARED if side in (SHARED, NATIVE_SHARED) else NATIVE


def code_size(path: Path) -> int:
    binary = lief.ELF.parse(path)
    assert binary is not None, "a linker has just written it"
    executable = lief.ELF.Section.FLAGS.EXECINSTR
    return sum(section.size for section in binary.sections if section.has(executable))


def find_file(name: str) -> Path | None:
    found = Path(run("cc", f"-print-file-name={name}").strip())
    return found if found.is_absolute() else None


def find_library(name: str, suffix: str = "a") -> Path | None:
    return find_file(f"lib{name}.{suffix}")


def own_library(word: Word) -> str | None:
    """The NAME of `-lNAME`, unless that is one of the languages' runtimes."""
    is_library = isinstance(word, str) and word.startswith("-l") and word not in RUNTIME
    return str(word).removeprefix("-l") if is_library else None


def is_shared_object(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(18)
    return header.startswith(b"\x7fELF") and header.endswith(b"\3\0")


def link_native(path: Path, inputs: Sequence[Word]) -> int | None:
    """Link the files that sfi-link would. Returns the size of the code, if it is all in one file."""
    files = [Path(each) for each in run("sfi-link", "--list-files", *inputs).split("\0")[:-1]]
    folders = dict.fromkeys(each.absolute().parent for each in files if is_shared_object(each))
    names = {each.name for each in files}

    def chosen(word: Word) -> Word:
        name = own_library(word)
        return f"-l:lib{name}.a" if name and f"lib{name}.a" in names else word

    # Unlike a RUNPATH, an RPATH also serves the libraries' own needs.
    paths = [word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")]
    kind = ["-pie", "-Wl,-z,now,--disable-new-dtags", *paths] if folders else ["-static-pie"]
    # sfi-link searches its archives as one group.
    run("cc", *kind, "-o", path, "-Wl,--start-group", *map(chosen, inputs), "-Wl,--end-group")
    return None if folders else code_size(path)


def link_module(
    build_dir: BuildDir, name: str, inputs: Sequence[Word], policy: str, prefix: Path | None = None
) -> Side:
    """With the tools of the installation at `prefix`, if one is given."""
    link, host = (prefix / "bin" / it if prefix else tool(it) for it in ("sfi-link", "sfi-run"))
    for_linking, for_running = (options.split() for options in POLICIES[policy])
    module = build_dir.folder / f"{name}.sfi"
    run(link, "-o", module, *inputs, *for_linking)
    # Most hosts' domains are not at address 0. An older sfi-run has that as its default, and no option for it.
    if AT_ZERO not in for_running and (prefix is None or "--anywhere" in run(host, "--help")):
        for_running.append("--anywhere")
    return Side(name, [host, *for_running, module], code_size(module))


def make_profile(build_dir: BuildDir, inputs: Sequence[Word], training: Training) -> Path:
    module, profile = build_dir.folder / "instrumented.sfi", build_dir.folder / "profile"
    run("sfi-link", "--instrument", "-o", module, *inputs)
    profile.unlink(missing_ok=True)
    command: list[Word] = ["--profile-out", profile, module, *training.arguments]
    run("sfi-run", *command, stdin=training.requests, quiet=True)
    return profile


def build_sides(
    build_dir: BuildDir,
    inputs: Sequence[Word],
    policies: Sequence[str],
    others: Sequence[Path] = (),
    training: Training | None = None,
) -> list[Side]:
    """Link afresh, since a library that `-l` finds may have changed."""
    native = build_dir.folder / NATIVE
    size = link_native(native, inputs)
    # The control is a copy so that, like any other side, it has pages of its own.
    control = build_dir.folder / CONTROL
    shutil.copy(native, control)
    modules = []
    for policy in policies:
        if policy != PROFILED:
            modules.append(link_module(build_dir, policy, inputs, policy))
        elif training:
            profile = make_profile(build_dir, inputs, training)
            modules.append(link_module(build_dir, policy, [*inputs, "--profile", profile], policy))
    modules += [
        link_module(build_dir, f"{policy}{OTHER}{number}", inputs, policy, prefix)
        for number, prefix in enumerate(others, 1)
        for policy in policies
        if policy != PROFILED
    ]
    return [Side(NATIVE, [native], size), Side(CONTROL, [control]), *modules]


def build_shared_sides(build_dir: BuildDir, inputs: Sequence[Word]) -> list[Side]:
    """The default policy, with each library's shared object in place of its archive."""
    inputs = [f"-l:lib{name}.so" if (name := own_library(word)) else word for word in inputs]
    native = build_dir.folder / NATIVE_SHARED
    link_native(native, inputs)
    module = link_module(build_dir, SHARED, inputs, "sandbox")
    return [Side(NATIVE_SHARED, [native]), Side(SHARED, module.command)]
