"""Large code is checked in pieces, which must change no verdict.

The verifier looks for a `ret` after each MiB of the code. These modules put their details there.
"""

import pytest
from assembler import assemble
from handmade import CODE, SYMBOLS, Module, verdict

MIB = 1 << 20
# A cut is at the first `ret` that is far enough past a multiple.
PLACE = MIB + 0x100
LAST = 4 * MIB + 0x8000

CHECK = (
    "mov r11d, [rsp]; cmp byte ptr gs:[r11d - 0x10000000], 0; jbe @GATES; add r11, [rip + @BASE]"
)
RETURN = f"{CHECK}; mov [rsp], r11; ret"
CONFINE = "mov edi, edi; add rdi, [rip + @BASE]"


def large(parts):
    """5 MiB of `int3`, with a return after each MiB and with each source at its offset."""
    code = bytearray(b"\xcc" * 5 * MIB)
    returns = {index * MIB + 0x4000: RETURN for index in range(1, 5)}
    symbols = SYMBOLS | {"PLACE": CODE + PLACE, "LAST": CODE + LAST}
    symbols |= {"IN_PLACE": symbols["PLACE"] + 2, "IN_LAST": symbols["LAST"] + 2}
    for offset, source in (returns | parts).items():
        part = source if isinstance(source, bytes) else assemble(source, CODE + offset, symbols)[0]
        code[offset : offset + len(part)] = part
    return Module(bytes(code))


GUARD = f"{CONFINE}; mov rsp, rdi"

CASES = {
    "nothing wrong": ({}, []),
    "no return to cut at": ({i * MIB + 0x4000: b"\xcc" * 64 for i in range(1, 5)}, []),
    "branches between pieces": ({0: "jmp @LAST", LAST: f"{GUARD}; jmp @PLACE"}, []),
    "a branch into a later piece's guard": ({0: "jmp @IN_LAST", LAST: GUARD}, ["branch-target"]),
    "a branch into an earlier piece's guard": (
        {PLACE: GUARD, LAST: "jmp @IN_PLACE"},
        ["branch-target"],
    ),
    "a bare return at the cut": ({PLACE: "ret"}, ["unguarded-return"]),
    "a fault just after the cut": ({PLACE: f"{RETURN}; syscall"}, ["forbidden-instruction"]),
    "a fault at the very end": ({5 * MIB - 2: "syscall"}, ["forbidden-instruction"]),
    "an instruction off the end": ({5 * MIB - 1: b"\xb8"}, ["undecodable"]),
    "half a guard on each side": ({PLACE: f"{RETURN}; mov rsp, r11"}, ["stack-pointer"]),
    "faults in two pieces": (
        {0: "mov [rax], al", LAST: "mov al, [rax]"},
        ["unguarded-write", "unguarded-read"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(tmp_path, name):
    parts, rules = CASES[name]
    assert [each["rule"] for each in verdict(tmp_path, large(parts))["violations"]] == rules


def out_of_step(*tail):
    """Instructions that look like others from a MiB on, until a `ret` that is part of an immediate."""
    # `mov $0xb0,%al` reads the same from its second byte.
    return {MIB - 1: b"\xb0\xb0" * 0x100 + b"\xb0" + bytes([0xB0, *tail])}


def test_a_cut_inside_an_instruction_is_harmless(tmp_path):
    # In step these end `mov $0xb0,%al; mov $0x90050fc3,%eax`. Out of step, a `ret` and a `syscall`.
    parts = out_of_step(0xB8, 0xC3, 0x0F, 0x05, 0x90)
    assert verdict(tmp_path, large(parts))["verdict"] == "accepted"


def test_a_cut_inside_an_instruction_hides_nothing(tmp_path):
    # In step: `mov $0xb89090c3,%eax; syscall`. After the cut: two `nop`, and a `mov` that swallows it.
    parts = out_of_step(0xB8, 0xC3, 0x90, 0x90, 0xB8, 0x0F, 0x05, 0x90, 0x90)
    [violation] = verdict(tmp_path, large(parts))["violations"]
    assert violation["disassembly"] == "syscall"


def test_a_cut_after_what_is_no_return_leaves_nothing_open(tmp_path):
    # In step: `mov $0xb8,%al; nop; add $-0x3d,%rsp; jmp`. Out of step the `add` ends in a `ret`.
    parts = {MIB - 1: b"\xb0\xb0" * 0x100 + bytes.fromhex("b0b8 90 4883c4c3 eb00")}
    rules = [each["rule"] for each in verdict(tmp_path, large(parts))["violations"]]
    assert rules == ["stack-touch"]


@pytest.mark.parametrize("offset", [None, 0x100, 2 * MIB + 0x8000, LAST])
def test_a_stack_pointer_with_no_limit_counts_in_any_piece(tmp_path, offset):
    result = verdict(tmp_path, large({offset: GUARD} if offset else {}))
    assert (result["verdict"], result["heeds_stack_limit"]) == ("accepted", not offset)
