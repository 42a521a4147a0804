"""Kept sections, split DWARF, fault reports, and debug information that cannot be moved."""

import random
import re
from pathlib import Path

import pytest
from pairing import Pairing, link, read_elf
from test_debug_information import check_addr2line

from support import (
    DEFAULT,
    Policy,
    build_module,
    compile_file,
    compile_text,
    refusal,
    run,
    run_module,
)

SAMPLE = Path(__file__).parent / "sources" / "sample.c"
MATCH = Policy("match")
COMPILERS = ["gcc", "clang"]

WILD_STORE = """
static inline __attribute__((always_inline)) void put(volatile long *at) {
    at[1] = 7;
}
__attribute__((noinline)) long store(volatile long *near, volatile long *far) {
    for (int i = 0; i < 4; i++)
        near[i] += near[i + 1];
    put(far);
    return near[0];
}
long (*volatile pointer)(volatile long *, volatile long *) = store;
int main(void) {
    long near[5] = {0};
    near[0] = pointer(near, near);
    near[1] = pointer(near, (long *)0x1230);
    return near[1] + 1;
}
"""

TABLE_AMONG_CODE = """
__attribute__((section(".text.mixed,\\"ax\\",@progbits#"))) static const int table[] = {11, 22, 33};
__attribute__((section(".text.mixed"))) int pick(const int *index) {
    return table[index[0]] + index[1];
}
"""


def section_names(path):
    return {section.name for section in read_elf(path).iter_sections()}


@pytest.mark.parametrize("flags", ["-O0 -g", "-O2 -g", "-O2 -gdwarf-4 -gz", "-O2 -g -gsplit-dwarf"])
def test_a_fault_report_has_the_lines(flags, tmp_path):
    module = build_module(tmp_path / "wild.c", WILD_STORE, policy=MATCH, flags=flags.split())
    report = run_module(module, policy=MATCH, status=139).stderr
    assert re.search(r"#0 .*store.*wild\.c:3\b.*\n.*#1 .*main.*wild\.c:15\b", report), report


@pytest.mark.parametrize("version", [4, 5])
def test_a_variable_among_code_is_where_the_program_sees_it(version, tmp_path):
    original = compile_text(tmp_path / "mixed.c", TABLE_AMONG_CODE, "-O1", f"-gdwarf-{version}")
    run("sfi-rewrite", original)
    link(tmp_path / "mixed.sfi.o", tmp_path / "image")
    elf = read_elf(tmp_path / "image")
    [unit] = elf.get_dwarf_info().iter_CUs()
    named = (die.attributes for die in unit.iter_DIEs() if "DW_AT_name" in die.attributes)
    entries = {attributes["DW_AT_name"].value: attributes for attributes in named}

    def bytes_at(name, address, size):
        section = elf.get_section_by_name(name)
        assert 0 <= address - section["sh_addr"] < section["sh_size"]
        return section.data()[address - section["sh_addr"] :][:size]

    table = int.from_bytes(bytes(entries[b"table"]["DW_AT_location"].value[1:]), "little")
    assert bytes_at(".sfi.kept", table, 12)[::4] == bytes([11, 22, 33])
    code = (entries[b"pick"][name].value for name in ("DW_AT_low_pc", "DW_AT_high_pc"))
    assert b"\x65\x67" in bytes_at(".text", *code)


@pytest.mark.parametrize("cc", COMPILERS)
@pytest.mark.parametrize("version", [4, 5])
def test_split_dwarf_keeps_its_lines_and_disowns_the_other_half(cc, version, tmp_path):
    flags = ["-O2", f"-gdwarf-{version}", "-gsplit-dwarf"]
    pairing = Pairing(compile_file(SAMPLE, tmp_path / "split.o", *flags, cc=cc), DEFAULT)

    def identifier(path):
        listing = run("llvm-dwarfdump", "--recurse-depth=0", path, status=None).stdout
        return re.search(r"dwo.id.*?(0x\w+)", listing, re.IGNORECASE)[1]

    assert identifier(pairing.before) == identifier(tmp_path / "split.dwo")
    assert identifier(pairing.after) != identifier(tmp_path / "split.dwo")
    (tmp_path / "split.dwo").unlink()
    check_addr2line(pairing, "llvm-addr2line")


@pytest.mark.parametrize(
    ("source", "flags", "stale"),
    [
        (SAMPLE, ["-g", "-gsplit-dwarf=single"], ".debug_info.dwo"),
        (SAMPLE.with_suffix(".asm"), ["-g", "-Fstabs"], ".stab"),
    ],
)
def test_what_cannot_be_moved_is_removed(source, flags, stale, tmp_path):
    original = compile_file(source, tmp_path / "a.o", *flags, cc="clang")
    run("sfi-rewrite", original)
    assert stale in section_names(original) - section_names(tmp_path / "a.sfi.o")


def overwrite(path, section, offset, replacement):
    data = bytearray(path.read_bytes())
    start = read_elf(path).get_section_by_name(section)["sh_offset"] + offset
    data[start : start + len(replacement)] = replacement
    damaged = path.with_name("damaged.o")
    damaged.write_bytes(data)
    return damaged


@pytest.mark.parametrize(
    ("section", "offset", "replacement", "cause"),
    [
        (".debug_info", 4, b"\6", "unsupported version 6"),
        (".debug_info", 0, b"\xff\xff\xff\x7f", "end of input"),
        (".debug_line", 16, b"\0", "line range"),
        (".debug_rnglists", 12, b"\x20", "unsupported range entry 0x20"),
    ],
)
def test_damage_is_refused_with_a_way_out(section, offset, replacement, cause, tmp_path):
    original = compile_file(SAMPLE, tmp_path / "a.o", "-O2", "-g")
    damaged = overwrite(original, section, offset, replacement)
    message = refusal("sfi-rewrite", damaged)
    for part in ("damaged.o", section, cause, "strip --strip-debug"):
        assert part in message
    run("strip", "--strip-debug", damaged)
    run("sfi-rewrite", damaged)


@pytest.mark.parametrize("cc", COMPILERS)
@pytest.mark.parametrize("version", [4, 5])
def test_random_damage_gives_an_object_or_one_line(cc, version, tmp_path, pytestconfig):
    flags = ["-O2", f"-gdwarf-{version}", "-fno-asynchronous-unwind-tables"]
    original = compile_file(SAMPLE, tmp_path / "a.o", *flags, cc=cc)
    sections = [it for it in read_elf(original).iter_sections() if ".debug_" in it.name]
    data, damaged = original.read_bytes(), tmp_path / "damaged.o"
    chance = random.Random(version)
    statuses = set()
    for _ in range(1000 if pytestconfig.getoption("long") else 60):
        copy = bytearray(data)
        section = chance.choice(sections)
        for _ in range(chance.choice([1, 2, 20])):
            value = chance.choice([0, 1, 0x7F, 0x80, 0xFF, chance.randrange(256)])
            copy[section["sh_offset"] + chance.randrange(section["sh_size"])] = value
        damaged.write_bytes(copy)
        done = run("sfi-rewrite", damaged, status=None, timeout=60)
        assert (done.returncode, done.stderr.count("\n")) in [(0, 0), (1, 1)], done.stderr
        statuses.add(done.returncode)
    assert statuses == {0, 1}


WILD_JUMPS = """
static char data[64];
long (*volatile target)(void) = (void *)data;
__attribute__((noinline)) long tail(void) { return target(); }
__attribute__((noinline)) void within(void) { asm("push %0; jmp *%1" : : "r"(tail), "r"(target)); }
int main(int count, char **words) {
    if (count > 1) within();
    return tail() + 1;
}
"""


@pytest.mark.parametrize("policy", [DEFAULT, Policy(threads=True)], ids=str)
def test_a_wild_tail_call_has_its_callers_and_another_jump_no_false_ones(policy, tmp_path):
    module = build_module(tmp_path / "wild.c", WILD_JUMPS, policy=policy, flags=["-O2", "-g"])
    report = run_module(module, status=139).stderr
    assert re.search(r"#0 .*__sfi_miss_jump.*\n.*#1 .*main.*wild\.c:8\b", report), report
    report = run_module(module, "within", status=139).stderr
    assert "#0" in report and "#1" not in report
