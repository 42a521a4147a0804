"""The real gdb and perf, on hosts that do nothing for them."""

import contextlib
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from support import DEFAULT, build_module, compile_file, compile_text, link_module, run

SOURCES = Path(__file__).with_name("debugging")
GDB = ["gdb", "--batch", "--nx", "-iex", "set debuginfod enabled off"]
OWN = {"measure", "square", "visit", "nap", "crash", "sfi_gate", "descend", "nest", "main"}
NESTED = ["measure", "sfi_gate", *["descend", "sfi_gate", "visit", "sfi_gate"] * 2, "nest"]


def line(mark):
    lines = (SOURCES / "guest.c").read_text().splitlines()
    [number] = [number for number, text in enumerate(lines, 1) if f"/* {mark} */" in text]
    return f"guest.c:{number}"


def gdb(target, *commands):
    options = [word for command in commands for word in ("-ex", command)]
    done = run(*GDB, "-ex", "set breakpoint pending on", *options, *target, status=None)
    return done.stdout + done.stderr


def debug(program, *commands):
    return gdb(["--args", *program], *commands)


def callers(output, names=OWN):
    """The functions of a backtrace, less the loader's and the C library's."""
    assert "Backtrace stopped" not in output, output
    frames = re.findall(r"^#\d+ +(?:0x\w+ in )?(\S+)", output, re.MULTILINE)
    return [name for name in frames if name in names]


@contextlib.contextmanager
def waiting(host, guest, scene="wait", env=None):
    with subprocess.Popen([host, guest, scene], stdout=subprocess.PIPE, env=env) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def build_guest(folder, flag, *options, policy=DEFAULT):
    flags = [flag, "-g", "-ffunction-sections"]
    compiled = compile_file(SOURCES / "guest.c", folder / "guest.o", *flags)
    return link_module(folder / "guest é.sfi", compiled, *options, policy=policy)


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return build_guest(tmp_path_factory.mktemp("debugged"), "-O0")


@pytest.fixture(scope="module")
def build_host(tmp_path_factory, sfi_flags):
    def build(*options):
        host = tmp_path_factory.mktemp("debugged") / "host"
        run("gcc", "-g", "-pthread", *options, SOURCES / "host.c", "-o", host, *sfi_flags)
        return host

    return build


@pytest.fixture(scope="module")
def host(build_host):
    return build_host()


@pytest.mark.parametrize("scene", ["plain", "memory", "zero"])
def test_a_pending_breakpoint_locals_and_steps(host, guest, scene):
    steps = ["step", "next", "print area", "finish", "next", "set var total = 100", "continue"]
    commands = [f"break {line('measure')}", "run", "info locals", "print calls", "bt", *steps]
    output = debug([host, guest, scene], *commands)
    assert f"{line('measure')}) pending" in output
    assert re.search(rf"Breakpoint 1, measure \(x=3, y=4\) at \S*{line('measure')}", output)
    assert "corner = {x = 3, y = 4}" in output
    assert "$1 = 41" in output
    assert callers(output) == ["measure", "sfi_gate", "main"]
    assert re.search(rf"square \(side=3\) at \S*{line('square')}", output)
    assert "$2 = 9" in output
    assert "Value returned is $3 = 9" in output
    assert "result 116" in output


@pytest.mark.parametrize("kind", ["-pie", "-no-pie"])
def test_a_host_with_the_loader_inside(guest, pkg_config_environment, tmp_path, kind):
    flags = run("pkg-config", "--cflags", "--libs", "sfi-static", env=pkg_config_environment).stdout
    run("gcc", "-g", kind, SOURCES / "host.c", "-o", tmp_path / "host", *flags.split())
    output = debug([tmp_path / "host", guest, "plain"], "break measure", "run", "bt")
    assert callers(output) == ["measure", "sfi_gate", "main"]
    assert "JIT" not in output
    with waiting(tmp_path / "host", guest) as process:
        assert "guest.c" in gdb(["-p", process.pid], "info line measure")


@pytest.mark.parametrize("scene", ["nest", "thread"])
def test_a_backtrace_crosses_each_gate(host, guest, scene):
    commands = ["break measure", "run", "bt"]
    output = debug([host, guest, scene], *commands)
    assert callers(output)[: len(NESTED)] == NESTED
    assert re.findall(r" visit \(.*depth=(\d)", output) == ["0", "1"]
    assert ("main" in callers(output)) == (scene == "nest")


def test_optimised_code_from_a_callback(host, tmp_path, policy):
    guest = build_guest(tmp_path, "-O2", policy=policy)
    commands = ["break descend", "run", "bt", "frame function main", "print marker"]
    output = debug([host, guest, "nest"], *commands)
    assert callers(output) == ["descend", "sfi_gate", "visit", "sfi_gate", "nest", "main", "main"]
    assert "$1 = 1234" in output


@pytest.mark.parametrize("frames", ["-fno-omit-frame-pointer", "-fomit-frame-pointer"])
def test_a_module_with_threads(host, tmp_path, frames):
    guest = build_guest(tmp_path, frames, "--threads")
    steps = ["next", "print total", "finish", "up", "continue"]
    output = debug([host, guest, "thread"], f"break {line('measure')}", "run", "bt", *steps)
    assert callers(output)[: len(NESTED)] == NESTED
    assert "$1 = 9" in output
    assert "Value returned is $2 = 25" in output
    assert "result 27" in output


def test_a_backtrace_from_a_system_call(host, guest):
    commands = ["break nap", "run", "break on_system_call", "continue", "bt"]
    output = debug([host, guest, "hook"], *commands)
    names = OWN | {"on_system_call", "sleep"}
    assert callers(output, names) == [
        "on_system_call",
        "sfi_gate",
        "sleep",
        "nap",
        "sfi_gate",
        "main",
    ]


def test_finish_leaves_the_domain(host, guest):
    output = debug([host, guest, "plain"], "break measure", "run", "finish", "finish", "bt")
    assert "Value returned is $1 = 25" in output
    assert callers(output) == ["main"]
    assert "result" not in output


def test_each_instruction_of_a_return_has_a_backtrace(host, guest, tmp_path):
    script = tmp_path / "steps.gdb"
    script.write_text(
        'while !$_any_caller_is("sfi_gate", 0)\nstepi\nbt -1\nend\n'
        'while $_any_caller_is("sfi_gate", 0)\nbt -1\nstepi\nend\n'
    )
    output = debug([host, guest, "plain"], "break square", "run", "delete", f"source {script}")
    outermost = re.findall(r"^#\d+ +(?:0x\w+ in )?(\S+)", output, re.MULTILINE)
    assert len(outermost) > 40
    assert set(outermost) == {"main"}


def test_the_loaders_own_faults_do_not_stop_it(host, guest):
    output = debug([host, guest, "format"], "run")
    assert "SIGSEGV" not in output
    assert "result 5" in output


def test_a_real_fault_stops_it_and_then_becomes_an_error(host, guest):
    output = debug([host, guest, "crash"], "run", "bt", "continue")
    assert re.search(rf"SIGSEGV.*\n.*crash \(pointer=0x0\) at \S*{line('crash')}", output)
    assert callers(output) == ["crash", "sfi_gate", "main"]
    assert re.search("error: .*wild access", output)


def test_breakpoints_follow_domains_as_they_come_and_go(host, guest):
    output = debug([host, guest, "several"], "break measure", "run", "continue", "continue")
    assert re.findall(r"Breakpoint [\d.]+, measure \((.*?)\)", output) == ["x=1, y=2", "x=5, y=6"]
    assert "result 61" in output
    assert "warning" not in output


def test_attaching(host, guest):
    with waiting(host, guest) as process:
        commands = [f"break {line('second')}", "continue", "print total", "bt"]
        output = gdb(["-p", process.pid], *commands)
        assert process.poll() is None
    assert "$1 = 9" in output
    assert callers(output) == ["measure", "sfi_gate", "main"]


def test_a_direct_call_between_domains(host, guest):
    with waiting(host, guest, "link") as process:
        output = gdb(["-p", process.pid], "break measure", "continue", "bt")
    assert callers(output) == ["measure", "sfi_gate", "sfi_gate", "visit", "sfi_gate", "main"]
    assert re.search(r"^#3 .* visit \(.*depth=7\)", output, re.MULTILINE)


def test_a_breakpoint_changes_only_its_own_mapping(host, guest):
    """The other mappings of the code, and the sealed file, keep the verified bytes."""
    with waiting(host, guest) as process:
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        [sealed] = [path for path in descriptors if "sfi-module" in str(path.readlink())]
        before = sealed.read_bytes()
        inserted = ["set breakpoint always-inserted on", "break measure", "continue"]
        looks = [f"shell cksum < {sealed}", f"shell cat /proc/{process.pid}/maps"]
        output = gdb(["-p", process.pid], *inserted, *looks)
        assert sealed.read_bytes() == before
        assert run("cksum", sealed).stdout.split()[0] in output
    assert "Breakpoint 1, measure" in output
    assert set(re.findall(r" (\S{4}) .*sfi-module", output)) == {"r--p", "r-xp"}


def test_a_changed_file_is_not_believed(host, guest, tmp_path):
    copy = Path(shutil.copy(guest, tmp_path))
    with waiting(host, copy) as process:
        copy.write_bytes(copy.read_bytes() + b"\0")
        output = gdb(["-p", process.pid], "info line measure")
    assert "CRC mismatch" in output
    assert 'Function "measure" not defined' in output


@pytest.mark.parametrize("ending", [b"", b"SFI CRC\0 and more"])
def test_a_file_that_does_not_end_with_its_checksum(host, guest, tmp_path, ending):
    content = guest.read_bytes()
    assert content[-12:] == b"SFI CRC\0" + zlib.crc32(content[:-12]).to_bytes(4, "little")
    copy = tmp_path / guest.name
    copy.write_bytes(content[:-12] + ending)
    with waiting(host, copy) as process:
        assert "starts at address" in gdb(["-p", process.pid], "info line measure")


def test_python_as_the_host(guest):
    program = (
        "import sfi, sys; print(sfi.Domain(sfi.Module(sys.argv[1])).function('measure')(3, 4))"
    )
    steps = ["shell sleep 0.1", "next", "next", "next", "next", "print total", "bt", "continue"]
    output = debug([sys.executable, "-c", program, guest], "break measure", "run", *steps)
    assert "$1 = 25" in output
    assert callers(output)[:2] == ["measure", "sfi_gate"]
    assert "Py_RunMain" in output
    assert "\n25\n" in output


def test_a_program_under_sfi_run(tmp_path):
    text = "int main(int count, char **words) {\n  int twice = 2 * count;\n  return twice;\n}\n"
    program = build_module(tmp_path / "program.c", text, flags=["-g"])
    commands = ["break program.c:3", "run", "print twice", "print words[1]", "continue"]
    output = debug([shutil.which("sfi-run"), program, "word"], *commands)
    assert "$1 = 4" in output
    assert '"word"' in output
    assert "exited with code 04" in output


THREAD_LOCAL = """
extern __thread long bare;
static __thread struct { char name[8]; int count; } own = {"first", 41};
__thread _Alignas(64) int zeroed;
int main(void) {
  own.count++, zeroed = 7, bare++;
  return own.count;
}
"""


def debug_thread_locals(folder, cc, flag, *options):
    """`bare` has a symbol and no DWARF."""
    bare = compile_text(folder / "bare.c", "__thread long bare = 99;")
    main = compile_text(folder / "main.c", THREAD_LOCAL, flag, cc=cc)
    program = link_module(folder / "program.sfi", main, bare, *options)
    prints = ["own", "zeroed", "(long) bare"]
    commands = ["break main.c:7", "run", *(f"print {each}" for each in prints)]
    return debug([shutil.which("sfi-run"), program], *commands, "set var own.count = 5", "continue")


@pytest.mark.parametrize(("cc", "flag"), [("gcc", "-g"), ("gcc", "-gdwarf-3"), ("clang", "-g")])
def test_thread_local_variables(cc, flag, tmp_path):
    output = debug_thread_locals(tmp_path, cc, flag)
    values = re.findall(r"^\$\d = (.*)", output, re.MULTILINE)
    assert values == [r'{name = "first\000\000", count = 42}', "7", "100"], output
    assert "exited with code 05" in output


def test_with_threads_they_have_no_value_rather_than_a_wrong_one(tmp_path):
    output = debug_thread_locals(tmp_path, "gcc", "-g", "--threads")
    assert re.findall(r"^\$\d = (.*)", output, re.MULTILINE) == ["<optimized out>"] * 2, output
    assert "Cannot access memory at address" in output


def test_a_modules_script_does_not_run(host, guest, tmp_path):
    script = b"\4inline.py\nprint('sc' + 'ripted')\n\0"
    scripted = tmp_path / "with-script.sfi"
    scripted.write_bytes(with_comment_as_script(guest, script))
    output = debug([host, scripted, "plain"], "break measure", "run")
    assert "Breakpoint 1, measure" in output
    assert "auto-loading has been declined" in output
    assert "scripted" not in output


def with_comment_as_script(module, script):
    """Gives the header of .comment a new name and new contents, both at the end of the file."""
    data = bytearray(module.read_bytes())
    with module.open("rb") as file:
        elf = ELFFile(file)
        comment, names = elf.get_section_index(".comment"), elf["e_shstrndx"]
        old_names, table = elf.get_section(names).data(), elf["e_shoff"]
    struct.pack_into("<IIQ", data, table + 64 * comment, len(old_names), 1, 0)
    for index, contents in (comment, script), (names, old_names + b".debug_gdb_scripts\0"):
        struct.pack_into("<QQ", data, table + 64 * index + 24, len(data), len(contents))
        data += contents
    return data


def test_a_damaged_section_table_does_no_harm(host, guest, tmp_path):
    original, chooser = guest.read_bytes(), random.Random(1)
    [table] = struct.unpack_from("<Q", original, 40)
    outcomes = []
    for _ in range(30):
        data = bytearray(original)
        for _ in range(6):
            value = chooser.choice([0, 1, 8, 0xFFFF, 2**31, 2**32 - 1, len(data) - 1])
            struct.pack_into("<I", data, chooser.randrange(table, len(data), 4), value)
        (tmp_path / "damaged.sfi").write_bytes(data)
        environment = {"SFI_PERF": 1, "TMPDIR": tmp_path}
        done = run(host, tmp_path / "damaged.sfi", "plain", env=environment, status=None)
        assert done.stderr == ""
        assert done.stdout == "result 25\n" or "rejected" in done.stdout
        outcomes.append(done.returncode)
    assert outcomes.count(0) >= 3


def profile(folder, *command):
    """The share of the samples that each symbol has."""
    record = ["perf", "record", "--no-buildid-cache", "-e", "cpu-clock:u", "-o", folder / "data"]
    done = run(*record, *command, env={"TMPDIR": folder}, status=None)
    if done.returncode != 0 and re.search("perf_event_paranoid|not found for kernel", done.stderr):
        pytest.skip("perf cannot sample on this machine")
    assert done.returncode == 0, done.stderr
    report = run("perf", "report", "--stdio", "--sort=symbol", "-i", folder / "data").stdout
    shares = re.findall(r"([\d.]+)% +\[\.\] (\S+)", report)
    return {name: float(share) for share, name in reversed(shares)}


def test_perf_names_the_functions_of_each_domain(host, guest, tmp_path):
    shares = profile(tmp_path, host, guest, "spin")
    assert shares["spin_long"] > shares["spin_short"] > 3
    assert "sfi_gate" in shares
    annotate = ["perf", "annotate", "--stdio", "-l", "-i", tmp_path / "data", "spin_long"]
    assert "guest.c:" in run(*annotate).stdout


def test_perf_attaches_to_a_host_that_asked_for_it(host, guest, tmp_path):
    with waiting(host, guest, "busy", {"SFI_PERF": "1", "TMPDIR": tmp_path}) as process:
        ticks = f"$(cut -d' ' -f14 /proc/{process.pid}/stat)"
        until_it_has_run = f"end=$(({ticks} + 20)); while [ {ticks} -lt $end ]; do sleep 0.1; done"
        shares = profile(tmp_path, "-p", process.pid, "--", "sh", "-c", until_it_has_run)
    assert shares["spin_long"] > 50


@pytest.mark.parametrize(("setting", "folders"), [({}, 0), ({"SFI_PERF": "1"}, 1)])
def test_the_codes_file_has_no_name_and_no_writer(host, guest, tmp_path, setting, folders):
    with waiting(host, guest, env={"TMPDIR": tmp_path} | setting) as process:
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        files = [path for path in descriptors if path.readlink().is_relative_to(tmp_path)]
        # The link's own mode is that of the open file.
        states = [(path.stat().st_nlink, path.lstat().st_mode & 0o200) for path in files]
    assert states == [(0, 0)] * folders
    assert len(list(tmp_path.iterdir())) == folders


def test_perf_s_files_do_not_pile_up(host, guest, tmp_path):
    def load(status=0):
        return run(host, guest, "plain", env={"SFI_PERF": 1, "TMPDIR": tmp_path}, status=status)

    store = tmp_path / f"sfi-perf-{os.geteuid()}"
    load()
    [own] = store.iterdir()
    recent, stale = store / "recent", store / "stale"
    for folder in recent, stale:
        folder.mkdir()
        (folder / "module").touch()
    for folder in own, stale:
        os.utime(folder, (0, 0))
    load(), load()
    assert [*tmp_path.iterdir()] == [store] and {*store.iterdir()} == {own, recent}
    assert len({path.stat().st_ino for path in own.iterdir()}) == 1

    store.chmod(0o770)
    assert "is not a private folder of this user's" in load(status=1).stdout
    store.chmod(0o700)
    store.symlink_to(store.rename(tmp_path / "elsewhere"))
    assert "is not a private folder of this user's" in load(status=1).stdout
