"""What the tools leave behind, and what they say, when a signal or a full disk stops them."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import HANG_SECONDS, link_module, refusal, run

LOAD = "import sfi; sfi.load('add.o', header='add.h')"
COMMANDS = {
    "link": ["sfi-link", "-o", "add.sfi", "add.o"],
    "load": [sys.executable, "-c", LOAD],
    "bench": ["sfi-bench", "--parts=suite", "--kernels=zlib", "-o", "../results"],
}


@pytest.fixture
def stalled(add_object, tmp_path):
    """Starts a command in a folder that is its TMPDIR too, and waits until it is in the linker."""
    work, started = tmp_path / "work", tmp_path / "started"
    work.mkdir()
    shutil.copy(add_object, work)
    (work / "add.h").write_text("int add(int *, int);")
    os.mkfifo(started)
    os.mkfifo(tmp_path / "resume")
    linker = tmp_path / "ld.bfd"
    linker.write_text(
        f"#!/bin/sh\necho > {started}; read _ < {tmp_path}/resume\n"
        f'exec {shutil.which("ld.bfd")} "$@"\n'
    )
    linker.chmod(0o755)

    def start(*command, handling="--default-signal"):
        variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(work)}
        process = subprocess.Popen(
            ["env", handling, *command],
            cwd=work,
            env=variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        started.read_text()
        return process, work

    return start


@pytest.mark.parametrize(
    ("name", "send", "number"),
    [
        ("link", os.killpg, signal.SIGINT),
        ("link", os.kill, signal.SIGTERM),
        ("link", os.kill, signal.SIGHUP),
        ("load", os.kill, signal.SIGINT),
        ("load", os.killpg, signal.SIGTERM),
        ("bench", os.kill, signal.SIGTERM),
    ],
)
def test_a_signal_leaves_no_files(stalled, name, send, number):
    process, work = stalled(*COMMANDS[name])
    send(process.pid, number)
    _, errors = process.communicate(timeout=HANG_SECONDS)
    assert process.returncode in (-number, 128 + number)
    assert sorted(each.name for each in work.iterdir()) == ["add.h", "add.o"]
    assert name == "load" or errors == b""


def test_an_ignored_signal_stays_ignored(stalled, tmp_path):
    process, work = stalled(*COMMANDS["link"], handling="--ignore-signal=HUP")
    os.killpg(process.pid, signal.SIGHUP)
    (tmp_path / "resume").write_text("\n")
    process.communicate(timeout=HANG_SECONDS)
    assert process.returncode == 0 and (work / "add.sfi").exists()


@pytest.mark.parametrize(
    ("limit", "command", "place"),
    [
        (100, "sfi-link -o out.sfi add.o", "{tmp}/sfi-link"),
        (300_000, "sfi-link -o out.sfi add.o", "{tmp}/sfi-link"),
        (100, "sfi-rewrite add.o", "add.sfi.o"),
        (100, "sfi-embed add.sfi", "add_module.h"),
        (100, "sfi-stubs add.sfi --header add.h --lang python -o .", "add_stubs.py"),
    ],
)
def test_a_failed_write_names_its_place(add_object, tmp_path, limit, command, place):
    link_module(tmp_path / "add.sfi", add_object)
    (tmp_path / "add.h").write_text("int add(int *, int);")
    before = set(tmp_path.iterdir())
    limited = ["prlimit", f"--fsize={limit}", *command.split()]
    assert place.format(tmp=tmp_path) in refusal(*limited, cwd=tmp_path, env={"TMPDIR": tmp_path})
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    "command",
    ["sfi-cache", "sfi-config --prefix", "sfi-link --list-files add.o", "sfi-inspect add.o"],
)
def test_a_full_standard_output(add_object, tmp_path, command):
    done = run("sh", "-c", f"{command} > /dev/full", cwd=tmp_path, status=1)
    assert "cannot write to standard output: No space left on device" in done.stderr
