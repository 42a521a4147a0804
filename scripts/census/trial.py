"""Links one file, starts it in a domain, and compares that with what it does natively."""

import os
import random
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

NOBODY = 65534
LINK_SECONDS, RUN_SECONDS = 1800, 60
# The loader keeps a module's code in a file, so this is no smaller.
LARGEST_FILE = 1 << 30
# A program that reads memory that it never set may do the same several times running.
NATIVE_REPEATS = 30
OPTIONS = ["version", "help"]
LIBRARY_FOLDERS = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu", "usr/lib"]

# Each verdict, from the worst. All but the first two have linked and started.
NO_LINK, NO_START, WRONG, REFUSED = (
    "does not link",
    "does not start",
    "differs",
    "is refused a call",
)
AGREES, STARTS = "agrees", "starts, with nothing to compare"
# These are outside the count.
LINKS, FIXED = "links, and does not load alone natively", "is for a fixed address"
VERDICTS = [NO_LINK, NO_START, WRONG, REFUSED, AGREES, STARTS, LINKS, FIXED]

OPENER = """
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) { return dlopen(words[1], RTLD_NOW) ? !puts("loaded") : !!puts(dlerror()); }
"""


@dataclass(frozen=True)
class Result:
    verdict: str
    cause: str = ""
    comparisons: int = 0


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class Binary:
    is_program: bool
    is_fixed: bool
    run_path: list[str]


def examine(path: Path) -> Binary | None:
    """None unless it is an x86-64 program or shared object."""
    with path.open("rb") as stream:
        if stream.read(5) != b"\x7fELF\x02":
            return None
        file = ELFFile(stream)
        if file["e_machine"] != "EM_X86_64" or file["e_type"] not in ("ET_DYN", "ET_EXEC"):
            return None
        segments = [it for it in file.iter_segments() if isinstance(it, DynamicSegment)]
        tags = {tag["d_tag"]: tag for segment in segments for tag in segment.iter_tags()}
        lists = [
            getattr(tags[f"DT_{it.upper()}"], it)
            for it in ("rpath", "runpath")
            if f"DT_{it.upper()}" in tags
        ]
        folders = [folder for each in lists for folder in each.split(":") if folder.startswith("/")]
        return Binary("DT_DEBUG" in tags, file["e_type"] == "ET_EXEC", folders)


def sample_text() -> str:
    generator = random.Random(1)
    words = ["domain", "guard", "level", "module", "rewrite", "verify", "stats", "escape", "gate"]
    return "".join(f"{generator.choice(words)} {generator.randrange(5000)}\n" for _ in range(400))


def confinement() -> list[str]:
    """The start of a command that has no network and no privilege, and sees no other process."""
    unshare = ["unshare", "--net", "--ipc", "--pid", "--fork", "--kill-child"]
    if os.geteuid() != 0:
        return [*unshare, "--map-current-user", "setpriv", "--no-new-privs"]
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return [*unshare, "setpriv", "--no-new-privs", *user]


def own_folder(path: Path) -> Path:
    """Makes one in which confined commands can write."""
    path.mkdir(exist_ok=True)
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    return path


class Bench:
    """Has its own copy of the tools, which can then be built again while a census runs."""

    def __init__(self, work: Path, root: Path) -> None:
        self.work, self.root, self.scratch = work, root, work / "scratch"
        self.cache, self.made = own_folder(work / "cache"), own_folder(work / "made")
        for tool in "sfi-link", "sfi-run":
            shutil.copy(shutil.which(tool) or tool, work / tool)
        command: list[str | Path] = ["cc", "-pie", "-fPIE", "-xc", "-", "-o", work / "opener"]
        subprocess.run(command, input=OPENER, text=True, check=True)
        check = self.run([work / "sfi-run", "--version"], [], RUN_SECONDS)
        if check.status != 0:
            raise PermissionError(
                f"cannot run a confined program in {work}: {check.stderr.decode()}"
            )

    def run(
        self,
        command: list[str | Path],
        variables: list[str],
        seconds: int,
        program: Path | None = None,
    ) -> Outcome:
        """In a fresh scratch folder, where `program` has the name that `bin/` and its own make."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        own_folder(self.scratch)
        (self.scratch / "text").write_text(sample_text())
        os.utime(self.scratch / "text", (0, 1_000_000_000))
        if program:
            (own_folder(self.scratch / "bin") / program.name).symlink_to(program)
        # A process that is the first of its namespace ignores its own signals, so `timeout` stays as that one.
        limits = ["timeout", "--signal=KILL", "--foreground", str(seconds)]
        limits += ["prlimit", "--core=0", f"--fsize={LARGEST_FILE}"]
        if program:
            # A module without threads sees one processor, and some programs print how many there are.
            limits += ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
        # An interpreter that ignores an option goes on to run its input.
        is_question = str(command[-1]).removeprefix("--") in OPTIONS
        stdin = Path(os.devnull) if is_question else self.scratch / "text"
        stdout, stderr = self.work / "stdout", self.work / "stderr"
        with (
            stdin.open() as text,
            stdout.open("w") as out,
            stderr.open("w") as errors,
        ):
            whole = [*confinement(), *limits, "env", "-i", *variables, *command]
            done = subprocess.run(
                whole,
                stdin=text,
                stdout=out,
                stderr=errors,
                cwd=self.scratch,
                check=False,
                start_new_session=True,
            )
        return Outcome(done.returncode, stdout.read_bytes(), stderr.read_bytes())

    def judge(self, path: Path, binary: Binary, runs: list[list[str]]) -> Result:
        if binary.is_fixed:
            return Result(FIXED)
        folders = [self.root / it.lstrip("/") for it in [*binary.run_path, *LIBRARY_FOLDERS]]
        search = f"LD_LIBRARY_PATH={':'.join(map(str, folders))}"
        program = path if binary.is_program else self.work / "opener"
        trial = Trial(self, program, [search, f"HOME={self.scratch}", f"TMPDIR={self.scratch}"])
        try:
            return trial.of_program(runs) if binary.is_program else trial.of_library(path)
        finally:
            trial.module.unlink(missing_ok=True)


class Trial:
    def __init__(self, bench: Bench, program: Path, variables: list[str]) -> None:
        self.bench, self.program, self.variables = bench, program, variables
        self.module = bench.made / program.name

    def link(self, *options: str | Path) -> Outcome:
        variables = [*self.variables, "PATH=/usr/bin:/bin", f"SFI_CACHE_DIR={self.bench.cache}"]
        command: list[str | Path] = [self.bench.work / "sfi-link", "-o", self.module, self.program]
        return self.bench.run([*command, *options], variables, LINK_SECONDS)

    def native(self, arguments: list[str]) -> Outcome:
        command: list[str | Path] = [f"bin/{self.program.name}", *arguments]
        return self.bench.run(command, self.variables, RUN_SECONDS, self.program)

    def sandboxed(self, arguments: list[str], *options: str) -> Outcome:
        bench = self.bench
        command: list[str | Path] = [bench.work / "sfi-run", "--anywhere", "--system", *options]
        command += [
            f"--timeout={RUN_SECONDS}",
            "--dir=.",
            "--dir=/etc:ro",
            f"--dir={bench.root}:ro",
        ]
        command += [
            *[f"--env={it}" for it in self.variables],
            f"bin/{self.program.name}",
            *arguments,
        ]
        return bench.run(command, [], 2 * RUN_SECONDS, self.module)

    def of_library(self, path: Path) -> Result:
        # A plugin may use its own host's symbols, and then nothing else can load it.
        loads = self.native([str(path)]).status == 0
        link = self.link("--plugin", path, *["--allow-undefined"] * (not loads))
        if link.status != 0 or link.stderr:
            return Result(NO_LINK, first_line(link.stderr))
        return self.compare([str(path)]) if loads else Result(LINKS)

    def of_program(self, runs: list[list[str]]) -> Result:
        link = self.link()
        if link.status != 0 or link.stderr:
            return Result(NO_LINK, first_line(link.stderr))
        # Only a user's command that knows of an option is given it natively. In a domain anything is harmless.
        content = self.program.read_bytes()
        is_command = self.program.parent.name in ("bin", "games")
        asked = [[f"--{it}"] for it in OPTIONS if is_command and it.encode() in content.lower()]
        asked += [arguments for name, *arguments in runs if name == self.program.name]
        if not asked:
            report = own_report(self.sandboxed(["--help"]))
            return Result(NO_START, report) if report else Result(STARTS)
        results = [self.compare(arguments) for arguments in asked]
        worst = min(results, key=lambda result: VERDICTS.index(result.verdict))
        return replace(worst, comparisons=sum(result.comparisons for result in results))

    def compare(self, arguments: list[str]) -> Result:
        native, sandboxed = self.native(arguments), self.sandboxed(arguments)
        report = own_report(sandboxed)
        # A shell would tell of a native crash, as sfi-run does of a fault.
        if report and sandboxed.status != native.status:
            return Result(NO_START, report)
        own_lines = rb"(?ms)sfi-run: .*"
        if replace(sandboxed, stderr=re.sub(own_lines, b"", sandboxed.stderr)) == native:
            return Result(AGREES, comparisons=1)
        if any(self.native(arguments) != native for _ in range(NATIVE_REPEATS)):
            return Result(STARTS)
        shown = f"{' '.join(arguments)}: {difference(native, sandboxed)}"
        refused = refused_calls(self.sandboxed(arguments, "--trace"))
        return Result(REFUSED, f"{refused}; {shown}", 1) if refused else Result(WRONG, shown, 1)


def first_line(message: bytes) -> str:
    return message.decode(errors="replace").partition("\n")[0]


def own_report(outcome: Outcome) -> str:
    """What sfi-run says of a fault, a time limit or a failure of its own."""
    found = re.search(rb"sfi-run: (?!refused earlier)(.*)", outcome.stderr)
    return first_line(found[1]) if found else ""


def refused_calls(traced: Outcome) -> str:
    """The C library tries two as it starts, and does as well without."""
    calls = re.findall(
        rb"sfi-run: (\w+)\((.*)\) = -1 E\w+ \((?:the |a domain|dlopen)", traced.stderr
    )
    names = {
        name.decode()
        for name, details in calls
        if name != b"rseq" and b"/proc/self/exe" not in details
    }
    return ", ".join(sorted(names))


def difference(native: Outcome, sandboxed: Outcome) -> str:
    def lines(outcome: Outcome) -> list[bytes]:
        return [
            *outcome.stderr.splitlines(),
            *outcome.stdout.splitlines(),
            b"status %d" % outcome.status,
            b"",
        ]

    pairs = zip(lines(native), lines(sandboxed), strict=False)
    return next(
        (f"{one[:100]!r} became {other[:100]!r}" for one, other in pairs if one != other),
        "line ends",
    )
