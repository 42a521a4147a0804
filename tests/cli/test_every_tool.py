"""What all the tools have in common."""

import os
import pty
import re
import shutil
import subprocess
import termios

import pytest

from support import ROOT, link_module, refusal, run

MANUAL = (ROOT / "docs/commands.md").read_text()
TOOLS = re.findall(r"^\| `(sfi-\w+)` \|", MANUAL, re.MULTILINE)
[VERSION] = re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)


@pytest.mark.parametrize("tool", TOOLS)
def test_help_and_version(tool):
    assert re.search(rf"\n[Ee]xamples:\n.*{tool}", run(tool, "--help").stdout)
    assert run(tool, "--version").stdout == f"{tool} {VERSION}\n"


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text))


@pytest.mark.parametrize("tool", TOOLS)
def test_the_manual_has_every_option(tool):
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", MANUAL, re.MULTILINE))
    manual = sections[tool] + (sections["Policies"] if "[POLICY]" in sections[tool] else "")
    names = re.findall(r"^ {2,6}(-.*?)(?:  |$)", run(tool, "--help").stdout, re.MULTILINE)
    missing = options_in(" ".join(names)) - options_in(manual)
    assert missing - {"-V"} == {"-h", "--help", "--version"}


def slow_link(add_object, tmp_path, delay):
    """A command and its environment, in which the linker starts only after a shell command."""
    (tmp_path / "ld.bfd").write_text(f'#!/bin/sh\n{delay}\nexec {shutil.which("ld.bfd")} "$@"\n')
    (tmp_path / "ld.bfd").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TERM": "xterm"}
    return ["sfi-link", "-o", tmp_path / "m.sfi", add_object], variables


def test_long_work_shows_on_a_terminal_and_is_then_erased(add_object, tmp_path):
    seen, progress = tmp_path / "seen", rb"\[\d+/\d+\] linking"
    delay = f"for _ in $(seq 600); do test -e {seen} || sleep 0.1; done"
    command, variables = slow_link(add_object, tmp_path, delay)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | variables) as link:
        os.close(terminal)
        # Reading fails once the other side is closed.
        with pytest.raises(OSError):
            while True:
                shown += os.read(screen, 4096)
                if re.search(progress, shown):
                    seen.touch()
    os.close(screen)
    assert link.returncode == 0
    assert seen.exists()
    assert shown.endswith(b"\r\x1b[2K")


def test_long_work_is_quiet_in_a_pipe(add_object, tmp_path):
    command, variables = slow_link(add_object, tmp_path, "sleep 1")
    done = run(*command, env=variables)
    assert done.stdout + done.stderr == ""


def test_outputs_depend_on_the_inputs_alone(main_object, add_object, tmp_path):
    """Not on the folder, the dates, the locale, the number of threads or Python's hash seed."""
    script = """
        ar rcU libadd.a add.o
        sfi-rewrite libadd.a
        sfi-link -o out/m.sfi "$PWD/main.o" -L "$PWD" -ladd --export add
        mv libadd.sfi.a out
        sfi-embed out/m.sfi -o out
        for language in c c++ rust python; do
            sfi-stubs out/m.sfi --header "$PWD/add.h" --lang $language -o out
        done
    """

    def build(name, number, locale):
        folder = tmp_path / name
        (folder / "out").mkdir(parents=True)
        (folder / "add.h").write_text("enum { A, B };\n#define C 3\nint add(int *total, int n);\n")
        for source in (main_object, add_object):
            os.utime(shutil.copy(source, folder), (0, number * 10**8))
        variables = dict.fromkeys(["PYTHONHASHSEED", "RAYON_NUM_THREADS"], number)
        run("sh", "-ec", script, cwd=folder, env=variables | {"LC_ALL": locale, "TMPDIR": folder})
        return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}

    assert build("one", 1, "C") == build("an öther/deeper", 3, "C.UTF-8")


def test_embedding_refuses_what_is_not_a_module(add_object, tmp_path):
    assert "add.o: " in refusal("sfi-embed", add_object, cwd=tmp_path)
    module = link_module(tmp_path / "7 up.sfi", add_object)
    assert "--name" in refusal("sfi-embed", module, cwd=tmp_path)
    assert not list(tmp_path.glob("*_module.*"))
