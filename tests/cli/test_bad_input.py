"""Bad input gets one line that names the file and the cause, and leaves nothing behind."""

import random
import re

import pytest

from support import compile_text, refusal, run

SOURCE = "int add(int *total, int amount) { return *total += amount; }"


def compiled(path, *flags, cc="gcc", text=SOURCE):
    return compile_text(path.with_suffix(".c"), text, *flags, cc=cc)


def truncated(path, size):
    path.write_bytes(compiled(path).read_bytes()[:size])


def in_archive(path, make_member):
    member = path.with_name("member.o")
    make_member(member)
    run("ar", "rc", path, member)


def truncated_archive(path):
    in_archive(path, compiled)
    path.write_bytes(path.read_bytes()[:-200])


def thin_archive_without_member(path):
    member = compiled(path.with_name("member.o"))
    run("ar", "rcT", path, member)
    member.unlink()


def linked(path, *flags):
    run("gcc", *flags, "-o", path, compiled(path.with_name("part.o"), text="int main() {}"))


def truncated_executable(path):
    linked(path, "-pie")
    path.write_bytes(path.read_bytes()[:5000])


def for_target(triple):
    return lambda path: compiled(path, f"--target={triple}", cc="clang")


DAMAGED = "truncated|damaged|malformed|invalid"
BAD_INPUTS = {
    "missing": (lambda path: None, "no such file"),
    "directory": (lambda path: path.mkdir(), "directory"),
    "not_elf": (lambda path: path.write_bytes(bytes(range(256))), "not an? .*(ELF|object)"),
    "source_text": (lambda path: path.write_text(SOURCE), "not an? .*(ELF|object)"),
    "cut_in_header": (lambda path: truncated(path, 30), DAMAGED),
    "cut_in_sections": (lambda path: truncated(path, -100), DAMAGED),
    "aarch64": (for_target("aarch64-linux-gnu"), "x86-64|architecture"),
    "big_endian": (for_target("powerpc64-linux-gnu"), "x86-64|architecture|endian"),
    "i386": (for_target("i386-linux-gnu"), "32-bit"),
    "x32": (for_target("x86_64-linux-gnux32"), "32-bit"),
    "windows": (for_target("x86_64-windows-msvc"), "not an? .*(ELF|object)"),
    "gcc_slim_lto": (lambda path: compiled(path, "-flto", "-fno-fat-lto-objects"), "LTO"),
    "llvm_bitcode": (lambda path: compiled(path, "-flto", cc="clang"), "LTO|bitcode"),
    "executable": (lambda path: linked(path, "-no-pie"), "executable|relocatable"),
    "cut_pie": (truncated_executable, DAMAGED),
    "cut_archive": (truncated_archive, DAMAGED),
    "foreign_member": (
        lambda path: in_archive(path, for_target("aarch64-linux-gnu")),
        r"\(member\.o\).*(x86-64|architecture)",
    ),
    "lost_member": (thin_archive_without_member, r"member\.o.*no such file"),
}


@pytest.mark.parametrize("tool", ["sfi-rewrite", "sfi-link"])
@pytest.mark.parametrize("kind", BAD_INPUTS)
def test_refused_in_one_line(tool, kind, tmp_path):
    make, cause = BAD_INPUTS[kind]
    make(tmp_path / "input.o")
    output = tmp_path / "output"
    output.write_text("the last good build")
    before = set(tmp_path.iterdir())

    message = refusal(tool, "input.o", "-o", "output", cwd=tmp_path)

    assert "input.o" in message
    assert re.search(cause, message, re.IGNORECASE)
    assert output.read_text() == "the last good build"
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("tool", ["sfi-rewrite", "sfi-link"])
def test_control_characters_in_a_name_are_escaped(tool, tmp_path):
    name = "two\nlines\x1b[2J.o"
    (tmp_path / name).write_bytes(bytes(range(256)))
    message = refusal(tool, name, "-o", "output", cwd=tmp_path)
    assert "\x1b" not in message
    assert "lines" in message


@pytest.mark.parametrize("tool", ["sfi-rewrite", "sfi-link"])
def test_output_folder_is_missing(tool, add_object, tmp_path):
    assert "nowhere/out" in refusal(tool, add_object, "-o", "nowhere/out", cwd=tmp_path)


@pytest.mark.parametrize("option", [["--mode", "lax"], ["--protect", "nothing"]])
@pytest.mark.parametrize("tool", ["sfi-rewrite", "sfi-link"])
def test_unknown_policy(tool, option, add_object, tmp_path):
    done = run(tool, add_object, "-o", tmp_path / "output", *option, status=2)
    assert option[1] in done.stderr
    assert not (tmp_path / "output").exists()


def test_damaged_objects_never_crash_the_rewriter(tmp_path, pytestconfig):
    text = """
        __thread int calls;
        int pick(int n, int (*f)(int)) {
            switch (n) { case 0: return f(1) + 1; case 1: return calls++; case 2: return f(7) * 3;
                         case 3: return n << calls; case 4: return -calls; default: return f(n); }
        }"""
    good = compile_text(tmp_path / "good.c", text, "-O2", "-g", "-fPIC").read_bytes()
    for seed in range(5000 if pytestconfig.getoption("long") else 200):
        generator = random.Random(seed)
        damaged = bytearray(good)
        for _ in range(generator.randint(1, 8)):
            damaged[generator.randrange(len(good))] = generator.choice([0, 1, 0x7F, 0x80, 0xFF])
        (tmp_path / "damaged.o").write_bytes(damaged)
        done = run("sfi-rewrite", "damaged.o", cwd=tmp_path, status=None)
        assert done.returncode in (0, 1), f"seed {seed}: {done.stderr}"
        if done.returncode:
            assert re.fullmatch(r".*damaged\.o.*\n", done.stderr), f"seed {seed}"
