"""Compile, link and run, natively and in a domain."""

import functools
import os
import re
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
GUEST = ROOT / "loader/tests/guest"
TESTBINS = ROOT / "testbins"

# Only there so that a hang fails one test and not the whole run.
HANG_SECONDS = 600


@dataclass(frozen=True)
class Policy:
    mode: str = "sandbox"
    protect: str = "all"
    threads: bool = False

    def __str__(self):
        return f"{self.mode}-{self.protect}" + "-threads" * self.threads

    @property
    def build_flags(self):
        """For sfi-rewrite and sfi-link."""
        return ["--mode", self.mode, "--protect", self.protect, *["--threads"] * self.threads]

    @property
    def host_flags(self):
        """For sfi-verify and sfi-run."""
        return ["--protect", "writes"] if self.protect == "writes" else []


DEFAULT = Policy()
POLICIES = [DEFAULT, Policy("match", "all"), Policy(protect="writes"), Policy("match", "writes")]


def thread_policies(long):
    """Each policy costs a rewrite of the C library, so a quick run has only those that guard reads."""
    return [replace(it, threads=True) for it in POLICIES if long or it.protect == "all"]


def run(*command, status=0, env=None, stdin="", cwd=None, timeout=HANG_SECONDS):
    """Run a command and assert its exit status, unless that is None. `env` adds variables."""
    command = [str(word) for word in command]
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        timeout=timeout,
        check=False,
    )
    assert status in (None, done.returncode), (
        f"{shlex.join(command)}\nexited with {done.returncode}, not {status}\n"
        f"{done.stderr[-4000:]}\n{done.stdout[-1000:]}"
    )
    return done


def refusal(*command, **run_options):
    """Run a command that must fail with one line on standard error, and return that line."""
    done = run(*command, status=1, **run_options)
    assert done.stdout == ""
    assert re.fullmatch(r".+\n", done.stderr), done.stderr
    return done.stderr


def compile_file(source, output, *flags, cc="gcc"):
    """Make an object from C, C++, gas or nasm (.asm) source, or a static library from Rust."""
    match Path(source).suffix:
        case ".asm":
            run("nasm", "-felf64", *flags, source, "-o", output)
        case ".rs":
            run("rustc", "--edition=2024", "--crate-type=staticlib", *flags, source, "-o", output)
        case _:
            run(cc, "-c", *flags, source, "-o", output)
    return output


def compile_text(source, text, *flags, cc="gcc"):
    """Write `text` to the path `source`, and compile it to an object beside it."""
    source.write_text(text)
    return compile_file(source, source.with_suffix(".o"), *flags, cc=cc)


def link_native(output, *arguments):
    """Link statically, so that the reference runs the very code that a module is made from."""
    run("gcc", "-static", "-o", output, *arguments)
    return output


def link_module(output, *arguments, policy=DEFAULT):
    run("sfi-link", "-o", output, *arguments, *policy.build_flags)
    return output


def each_link(output, *arguments, policy=DEFAULT, with_profile=True):
    """Link a module plainly, then instrumented, then with the profile of that one's runs.

    After each, yield the options for sfi-run. The caller must run the module with them.
    """
    link_module(output, *arguments, policy=policy)
    yield []
    if with_profile:
        profile = output.with_suffix(".profile")
        link_module(output, *arguments, "--instrument", policy=policy)
        yield ["--profile-out", profile]
        command = ["sfi-link", "-o", output, *arguments, "--profile", profile, *policy.build_flags]
        assert run(*command).stderr == ""
        yield []


def build_module(source, text, *link_arguments, policy=DEFAULT, flags=("-O2",)):
    """Write `text` to the path `source`, and make a module beside it."""
    compiled = compile_text(source, text, *flags)
    return link_module(source.with_suffix(".sfi"), compiled, *link_arguments, policy=policy)


def run_module(module, *arguments, policy=DEFAULT, options=(), **run_options):
    """`options` go to sfi-run, and `arguments` to the program.

    The domain goes anywhere, since at address 0 a pointer that has lost its upper half would do.
    """
    options = [*policy.host_flags, "--anywhere", *options]
    return run("sfi-run", *options, module, *arguments, **run_options)


def run_native(program, *arguments, **run_options):
    """Run with no environment, as sfi-run does."""
    return run("env", "-i", program, *arguments, **run_options)


@functools.cache
def cpu_features():
    flags = re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return frozenset(flags[1].split())


def need_cpu(*features):
    """Skip the test on a processor that lacks one of these flags of /proc/cpuinfo."""
    if missing := set(features) - cpu_features():
        pytest.skip(f"this processor has no {', '.join(sorted(missing))}")
