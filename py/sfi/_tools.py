"""What the tools that are written in Python share."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from sfi._errors import StubError

GLUE_OBJECT = "sfi-glue.o"
"""What a module's record of its inputs calls the glue that sfi has compiled for it."""
PACKAGED_MODULE = "module.sfi"
"""The module's name in a package that sfi-package writes."""


def tool(name: str) -> str:
    """One that was installed with this package comes before any on PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name) or name


def printable(text: str) -> str:
    """Names come from files, and must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """A failed read or write does not say of which file, so this adds that."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def run(
    command: Sequence[str | Path],
    env: Mapping[str, str] = {},
    stdout: int = subprocess.PIPE,
    stdin: bytes = b"",
) -> subprocess.CompletedProcess[bytes]:
    """`env` adds variables. On an exception the child may still remove its files, as it is not killed."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        env={**os.environ, **env},
    ) as child:
        try:
            output, errors = child.communicate(stdin or None)
        except BaseException:
            child.terminate()
            child.wait()
            raise
    return subprocess.CompletedProcess(command, child.returncode, output or b"", errors)


def run_to_success(*command: str | Path, work: Path | None = None) -> tuple[str, list[str]]:
    """Returns the tool's output, and any warnings of sfi-link's. `work` is for its temporary files."""
    done = run(command, {"TMPDIR": str(work)} if work else {})
    said = [printable(line) for line in os.fsdecode(done.stderr).splitlines()]
    if done.returncode != 0:
        raise StubError("\n".join(said) or f"{command[0]} ended with status {done.returncode}")
    return os.fsdecode(done.stdout), [it for it in said if it.startswith("sfi-link: warning: ")]


def die_on_interrupt() -> None:
    """For a tool with no files to remove. A KeyboardInterrupt would wait for native code, or be lost in it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Makes each signal that would end the tool a SystemExit, so that temporary files are removed."""

    def ignore(*_: object) -> None:
        pass

    def leave(number: int, _: object) -> NoReturn:
        # A second signal must not cut the removal short.
        for each in caught:
            signal.signal(each, ignore)
        sys.exit(128 + number)

    ending = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    caught = {it: signal.getsignal(it) for it in ending if signal.getsignal(it) != signal.SIG_IGN}
    try:
        for each in caught:
            signal.signal(each, leave)
        yield
    finally:
        for each, handler in caught.items():
            signal.signal(each, handler)
