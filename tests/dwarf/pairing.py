"""Links an object before and after rewriting, and pairs the instructions of the two images."""

import io
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import capstone
from elftools.common.construct_utils import ULEB128
from elftools.elf.elffile import ELFFile

from support import run

DECODER = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)

# What the rewriter drops, or writes as other instructions.
PADDING = {"nop", "int3"}
REPLACED = {*PADDING, "endbr64", "leave", "xchg", "movabs"}
# The sum that makes a jump's target becomes the `lea` that starts its guard.
STAND_INS = {"add": "lea", "mov": "lea", "ret": "jmp"}


@dataclass
class Pair:
    """An original instruction, and the new code from its guard to the next instruction's."""

    mnemonic: str
    old: range
    new: range
    # Where the instruction itself ends, inside its guard.
    new_end: int
    # Where the guard ends, and any padding starts.
    guard_end: int


def link(source, image):
    """Returns the address of each input section. Nothing will run, so nothing need be defined."""
    flags = ["--unresolved-symbols=ignore-all", "--entry=0", "--no-relax", "--print-map"]
    listing = run("ld.bfd", *flags, source, "-o", image).stdout.split("memory map")[1]
    rows = re.findall(r"^ (\S+)\s+0x(\w+)\s+0x(\w+) /", listing, re.MULTILINE)
    return {(name, int(size, 16)): int(address, 16) for name, address, size in rows}


def read_elf(path):
    return ELFFile(io.BytesIO(path.read_bytes()))


def records(elf):
    """Reads .debug_sfi, as docs/format.md lays it out."""
    data = elf.get_section_by_name(".debug_sfi").data()
    stream, parser = io.BytesIO(data), ULEB128("")

    def numbers(count):
        return [parser.parse_stream(stream) for _ in range(count)]

    def size():
        return numbers(1)[0]

    while stream.tell() < len(data):
        assert stream.read(1) == b"\1"
        address = int.from_bytes(stream.read(8), "little")
        name, _, code = (stream.read(size()) for _ in range(3))
        size(), numbers(size()), numbers(size())
        steps = numbers(2 * size())
        old = [*itertools.accumulate(steps[::2]), len(code)]
        new = list(itertools.accumulate([*steps[1::2], size()], initial=address))[1:]
        yield name.decode(), code, old, new


class Pairing:
    def __init__(self, original, policy):
        rewritten = original.with_suffix(".sfi.o")
        run("sfi-rewrite", original, "-o", rewritten, *policy.build_flags)
        self.before, self.after = original.with_suffix(".before"), original.with_suffix(".after")
        sections = link(original, self.before)
        link(rewritten, self.after)
        elf = read_elf(self.after)
        text = elf.get_section_by_name(".text")
        self.text, self.text_address = text.data(), text["sh_addr"]
        self.pairs = []
        for name, code, old, new in records(elf):
            base = sections[name, len(code)]
            for (start, end), span in zip(*map(itertools.pairwise, (old, new)), strict=True):
                self.pair(code[start:end], range(base + start, base + end), range(*span))
        assert sum(len(pair.new) > len(pair.old) for pair in self.pairs) > 3

        # One section's end may be the next one's start, so an address can have two answers.
        self.moved = defaultdict(set)
        for pair in self.pairs:
            self.moved[pair.old.start].add(pair.new.start)
            self.moved[pair.old.stop].add(pair.new.stop)
            if pair.mnemonic in ("call", "jmp"):
                # gcc's way to say "at the call, but not during it".
                self.moved[pair.old.stop - 1].add(pair.new_end - 1)

    def pair(self, code, old, new):
        """The list comes from the rewriter, so hold it against the bytes on both sides."""
        [(_, size, mnemonic, _)] = DECODER.disasm_lite(code, old.start)
        assert size == len(code)
        mnemonic = mnemonic.split()[-1]
        new_code = self.text[new.start - self.text_address : new.stop - self.text_address]
        decoded = DECODER.disasm_lite(new_code, new.start)
        ends = {name.split()[-1]: address + size for address, size, name, _ in decoded}
        is_there = mnemonic in ends or STAND_INS.get(mnemonic) in ends
        assert is_there or mnemonic in REPLACED, f"{old.start:#x} {mnemonic} {ends}"
        guard_end = max((ends[name] for name in ends.keys() - PADDING), default=new.stop)
        self.pairs.append(Pair(mnemonic, old, new, ends.get(mnemonic, new.stop), guard_end))

    def follows(self, old, new):
        """Whether an address in the debug information went where its instruction did."""
        return new in self.moved[old] or old == new == 0
