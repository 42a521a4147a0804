"""A function's instructions before and after, side by side."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import capstone

from sfi.inspect.binary import SECTION_SPACING, Binary, Symbol
from sfi.inspect.records import Record

LONGEST_INSTRUCTION = 15
COLUMN = 56

DECODER = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
DECODER.syntax = capstone.CS_OPT_SYNTAX_ATT
DECODER.skipdata = True

DIRECT_BRANCH = re.compile(r"(?:j\w+|callq|loop\w*) (0x[0-9a-f]+)")
RIP_RELATIVE = re.compile(r"(-?(?:0x)?[0-9a-f]+)\(%rip\)")


class Instruction(NamedTuple):
    address: int
    size: int
    text: str


def decode(code: bytes, address: int) -> list[Instruction]:
    """The text has the addresses that objdump would show: in an object, offsets in the section."""
    base = address - address % SECTION_SPACING
    return [
        Instruction(base + start, size, f"{mnemonic} {operands}".strip())
        for start, size, mnemonic, operands in DECODER.disasm_lite(code, address - base)
    ]


def original_instructions(record: Record, start: int, end: int) -> list[Instruction]:
    """Those that start in a range. The last may run past it, as when a branch skips a prefix."""
    base = record.original_start
    decoded = decode(record.original[start : end + LONGEST_INSTRUCTION], base + start)
    return [instruction for instruction in decoded if instruction.address < base + end]


class Names:
    """Finds the symbol that a rewritten instruction refers to."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self.relocations = binary.relocations()

    def of(self, instruction: Instruction) -> str:
        end = instruction.address + instruction.size
        for place in range(instruction.address, end):
            if (relocation := self.relocations.get(place)) and (symbol := relocation.symbol):
                section = symbol.section
                return str(symbol.name or (section.name if section else ""))
        if branch := DIRECT_BRANCH.fullmatch(instruction.text):
            target = end - end % SECTION_SPACING + int(branch[1], 16)
        elif operand := RIP_RELATIVE.search(instruction.text):
            target = end + int(operand[1], 16)
        else:
            return ""
        found = self.binary.symbol_at(target)
        if found is None:
            return ""
        return found.name + (f"+{target - found.address:#x}" if target != found.address else "")


def cell(instruction: Instruction | None, name: str = "") -> str:
    if instruction is None:
        return ""
    line = f"{instruction.address % SECTION_SPACING:8x}  {instruction.text}"
    return f"{line}  <{name}>" if name else line


def function_end(binary: Binary, function: Symbol, record: Record) -> int:
    if function.size:
        return function.address + function.size
    later = (each.address for each in binary.symbols if each.address > function.address)
    return next(later, record.address + record.size)


def side_by_side(binary: Binary, function: Symbol, record: Record) -> Iterator[str]:
    names = Names(binary)
    old, new = record.old_offsets, record.new_offsets
    first = bisect_left(new, function.address - record.address)
    last = bisect_left(new, function_end(binary, function, record) - record.address)

    yield f"{'':10}{'before (not relocated)':{COLUMN - 10}} | {'':10}after"
    for index in range(first, min(last, len(new) - 1)):
        start, end = record.address + new[index], record.address + new[index + 1]
        before = original_instructions(record, old[index], old[index + 1])
        after = decode(binary.code_at(start, end), start)
        for left, right in zip_longest(before, after):
            name = names.of(right) if right else ""
            yield f"{cell(left):{COLUMN}} | {cell(right, name)}".rstrip()


def listings(binaries: list[Binary], name: str) -> Iterator[str]:
    """One for each function of that name."""
    for binary in binaries:
        functions = [symbol for symbol in binary.symbols if symbol.name == name]
        for record in binary.records() if functions else []:
            for function in functions:
                if 0 <= function.address - record.address < record.size:
                    yield f"{name} in {' '.join(filter(None, [binary.member, record.name]))}:"
                    yield from side_by_side(binary, function, record)
