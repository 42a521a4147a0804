import random
import re

import pytest
from elftools.elf.elffile import ELFFile

from sfi.inspect import cli
from sfi.inspect.records import BadInput
from support import compile_text, link_module, refusal, run
from support.archives import system_library

SOURCE = """
.macro function name
    .section .text.\\name, "ax"
    .globl \\name
    .type \\name, @function
\\name:
.endm

function copy
    mov (%rsi), %rax
    mov 8(%rsi), %rdx
    mov %rax, (%rdi)
    jmp from_host
.size copy, . - copy

function privileged
    wrpkru
    ret
.size privileged, . - privileged

function with_table
    mov 1f(%rip), %rax
    ret
1:  .quad 0x9090909090909090
.size with_table, . - with_table

.section .note.GNU-stack, "", @progbits
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    plain = compile_text(folder / "sample.s", SOURCE)
    run("ar", "rc", folder / "sample.a", plain)
    run("sfi-rewrite", plain)
    run("sfi-rewrite", folder / "sample.a")
    link_module(folder / "sample.sfi", plain, "--import", "from_host")
    return folder


KINDS = ["sample.o", "sample.sfi.o", "sample.a", "sample.sfi.a", "sample.sfi"]


def parts(report):
    """Each heading's line and the indented lines under it, by the heading's words."""
    return {part.split(":")[0]: part for part in re.split(r"\n(?! )", report)}


def code_size(path):
    with path.open("rb") as file:
        return sum(
            each["sh_size"] for each in ELFFile(file).iter_sections() if each["sh_flags"] & 4
        )


@pytest.mark.parametrize("name", KINDS)
def test_summary(name, files):
    report = parts(run("sfi-inspect", name, "--symbols", cwd=files).stdout)
    assert "--mode sandbox --protect all" in report[name]
    assert ("would be" in report[name]) == (".sfi" not in name)
    assert re.search(r"with_table: \w+ .*\+0x", report["sections that keep their original bytes"])
    assert "privileged: wrpkru" in report["instructions turned into traps"]
    assert report["exports"].split()[1:] == ["3", "copy", "privileged", "with_table"]
    assert report["imports"].split()[1:] == ["1", "from_host"]


def test_the_places_of_the_c_library_are_only_counted(files):
    [module] = [name for name in KINDS if name.endswith(".sfi")]
    report = parts(run("sfi-inspect", module, cwd=files).stdout)
    assert report["instructions turned into traps"].endswith(" (--symbols lists them)")


def test_many_names_are_listed_only_when_asked_for():
    assert "deflateInit_" not in run("sfi-inspect", system_library("z")).stdout
    report = parts(run("sfi-inspect", system_library("z"), "--symbols").stdout)
    _, count, *names = report["exports"].split()
    assert "deflateInit_" in names and len(names) == int(count)


def test_counts_and_sizes(policy, files, tmp_path):
    output = tmp_path / "out.o"
    run("sfi-rewrite", files / "sample.o", "-o", output, *policy.build_flags)
    report = parts(run("sfi-inspect", output).stdout)

    assert " ".join(policy.build_flags) in report[str(output)]
    assert f" {code_size(files / 'sample.o')} -> {code_size(output)} bytes" in report["code"]
    guards = {kind: int(n) for n, kind in re.findall(r"\n +(\d+)  (.*)", report["guards"])}
    assert guards["store"] == 1
    assert guards.get("load", 0) == (2 if policy.protect == "all" else 0)
    assert ("segment match" in guards) == (policy.mode == "match")


@pytest.mark.parametrize("name", KINDS)
def test_listing(name, files):
    lines = run("sfi-inspect", files / name, "--function", "copy").stdout.splitlines()[2:]
    rows = [[side.split(maxsplit=1)[-1].strip() for side in line.split("|")] for line in lines]
    assert rows[:3] == [
        ["movq (%rsi), %rax", "movq %gs:(%esi), %rax"],
        ["movq 8(%rsi), %rdx", "movq %gs:8(%esi), %rdx"],
        ["movq %rax, (%rdi)", "movq %rax, %gs:(%edi)"],
    ]
    assert len(rows) == 4
    assert rows[3][1].endswith("<from_host>")


@pytest.mark.parametrize("name", ["sample.sfi.o", "sample.sfi"])
def test_listing_of_a_function_whose_bytes_are_kept(name, files):
    listing = run("sfi-inspect", files / name, "-f", "with_table").stdout
    assert re.search(r"retq +\|", listing)
    assert "%gs:-0x10000000(" in listing


def test_listing_has_every_instruction_that_objdump_shows(tmp_path):
    run("ar", "x", system_library("z"), "inflate.o", cwd=tmp_path)
    disassembly = run("objdump", "-w", "--disassemble=inflate", tmp_path / "inflate.o").stdout
    listing = run("sfi-inspect", system_library("z"), "-f", "inflate").stdout
    expected = re.findall(r"^ +([0-9a-f]+):\t", disassembly, re.MULTILINE)
    assert len(expected) > 1000
    assert re.findall(r"^ +([0-9a-f]+)  \w", listing, re.MULTILINE) == expected


def test_comdat_groups_are_counted_once_in_a_module(tmp_path):
    shared = '__attribute__((noinline)) inline void shared() { asm("wrpkru"); }\n'
    objects = [
        compile_text(tmp_path / f"{name}.cc", shared + f"void {name}() {{ shared(); }}")
        for name in ("first", "second")
    ]
    report = run("sfi-inspect", link_module(tmp_path / "m.sfi", *objects), "--symbols").stdout
    assert re.findall(r"_Z6sharedv: wrpkru.*", report) == ["_Z6sharedv: wrpkru"]


def test_names_cannot_drive_the_terminal(files, tmp_path):
    renamed = tmp_path / "renamed.o"
    run("objcopy", "--redefine-sym", "privileged=bell\a\x1b[2J", files / "sample.o", renamed)
    report = run("sfi-inspect", renamed).stdout
    assert r"bell\x07\x1b[2J: wrpkru" in report
    assert "\x1b" not in report


def test_bad_input(files, tmp_path):
    (tmp_path / "text").write_text("hello")
    (tmp_path / "cut.a").write_bytes((files / "sample.sfi.a").read_bytes()[:300])
    run("strip", "--strip-debug", "-o", tmp_path / "stripped.o", files / "sample.sfi.o")
    for path, cause in [
        ("missing", "No such file"),
        ("text", "not an ELF"),
        ("cut.a", "truncated"),
        ("stripped.o", "strip"),
        ("/bin/sh", "an executable, not a"),
    ]:
        message = refusal("sfi-inspect", path, cwd=tmp_path)
        assert message.startswith(f"sfi-inspect: {path}: ")
        assert "sfi-rewrite: " not in message
        assert cause in message.replace(path, "")
    assert "nothing" in refusal("sfi-inspect", files / "sample.sfi", "-f", "nothing")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_files_give_a_report_or_one_line(files, tmp_path):
    good = (files / "sample.sfi.o").read_bytes()
    refused = 0
    for seed in range(500):
        generator = random.Random(seed)
        damaged = bytearray(good)
        for _ in range(10):
            damaged[generator.randrange(len(good))] = generator.choice([0, 1, 0x7F, 0x80, 0xFF])
        (tmp_path / "damaged.o").write_bytes(damaged)
        try:
            cli.report(tmp_path / "damaged.o", generator.choice([None, "copy"]))
        except BadInput:
            refused += 1
    assert 0 < refused < 500
