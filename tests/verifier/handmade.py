"""Modules that never went near the rewriter, written from docs/format.md."""

import json
import struct
from dataclasses import astuple, dataclass, field

from assembler import assemble

from support import run

PAGE = 0x1000
PT_LOAD, PT_NOTE = 1, 4
R, W, X = 4, 2, 1

# Virtual addresses: domain offsets less IMAGE_START.
IMAGE_START = 0x1100_0000
CODE = 0x11000
DATA = 0x200_0000
SYMBOLS = {
    "BASE": 0xFFF000 - IMAGE_START,
    "LIMIT": 0xFFF008 - IMAGE_START,
    "TARGET": 0xFFEFF8 - IMAGE_START,
    "SPILL": 0xFFE000 - IMAGE_START,
    "DOMAIN": -IMAGE_START,
    "BELOW_DOMAIN": -IMAGE_START - 1,
    "AFTER_BASE": 0xFFF008 - IMAGE_START,
    "GATES": CODE - 0xF000,
    "DATA": DATA,
}


def note(kind, description, owner=b"SFI\0"):
    padding = bytes(-len(description) % 4)
    return struct.pack("<III", len(owner), len(description), kind) + owner + description + padding


def module_note(version=2, mode=0, protect=0, threads=0, kind=0):
    return note(1, struct.pack("<IBBBB", version, mode, protect, threads, kind))


@dataclass
class Segment:
    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    memory_size: int
    align: int


@dataclass
class Module:
    """A sound module by default. `lay_out` gives its parts, for a test to change."""

    code: bytes = b""
    notes: bytes = module_note()
    exports: list = field(default_factory=list)  # (name, address, kind)
    symbols: dict = field(default_factory=dict)

    def lay_out(self):
        notes_at, notes = 0x800, bytearray(self.notes)
        for name, address, kind in self.exports:
            distance = address - (notes_at + len(notes) + 16)
            notes += note(2, struct.pack("<iI", distance, kind) + name + b"\0")
        read_only = bytes(notes_at) + notes
        read_only += bytes(-len(read_only) % PAGE)
        code = self.code + b"\xcc" * (-len(self.code) % PAGE if self.code else PAGE)
        size, start = len(read_only), CODE + len(read_only) - PAGE
        file = File(
            body=read_only + code + bytes(16),
            entry=start,
            segments=[
                Segment(PT_LOAD, R, 0, 0, 0, size, size, PAGE),
                Segment(PT_LOAD, R | X, size, start, 0, len(code), len(code), PAGE),
                Segment(PT_LOAD, R | W, size + len(code), DATA + size, 0, 16, PAGE, PAGE),
                Segment(PT_NOTE, R, notes_at, notes_at, 0, len(notes), len(notes), 4),
            ],
        )
        if self.symbols:
            file.add_symbols(self.symbols)
        return file

    def __bytes__(self):
        return bytes(self.lay_out())


@dataclass
class File:
    body: bytes
    entry: int
    segments: list
    ident: bytes = b"\x7fELF\2\1\1"
    type: int = 3
    machine: int = 62
    version: int = 1
    segments_at: int = 64
    header_size: int = 64
    segment_size: int = 56
    sections: list = field(default_factory=list)  # (type, offset, size, link)
    section_size: int = 64

    def add_symbols(self, symbols):
        names, table = b"\0", bytes(24)
        for name, address in symbols.items():
            table += struct.pack("<IBBHQQ", len(names), 0x12, 0, 1, address, 0)
            names += name + b"\0"
        at = len(self.body)
        self.sections = [(0, 0, 0, 0), (3, at + len(table), len(names), 0), (2, at, len(table), 1)]
        self.body += table + names

    def __bytes__(self):
        file = bytearray(self.body)
        sections_at = len(file) if self.sections else 0
        for kind, offset, size, link in self.sections:
            file += struct.pack("<IIQQQQIIQQ", 0, kind, 0, 0, offset, size, link, 0, 1, 0)
        file[:64] = struct.pack(
            "<16sHHIQQQIHHHHHH",
            *(self.ident, self.type, self.machine, self.version, self.entry),
            *(self.segments_at, sections_at, 0, self.header_size),
            *(self.segment_size, len(self.segments)),
            *(self.section_size, len(self.sections), 1 if self.sections else 0),
        )
        headers = b"".join(struct.pack("<IIQQQQQQ", *astuple(s)) for s in self.segments)
        file[self.segments_at : self.segments_at + len(headers)] = headers
        return bytes(file)


def from_source(source, protect="all"):
    code, labels = assemble(source, CODE, SYMBOLS)
    symbols = {name.encode(): at for name, at in labels.items() if name not in SYMBOLS}
    return Module(code, module_note(protect=["all", "writes"].index(protect)), symbols=symbols)


def verdict(directory, module, *options):
    """What `sfi-verify --json` says, once its exit status is seen to agree."""
    path = directory / "module.sfi"
    path.write_bytes(bytes(module))
    done = run("sfi-verify", "--json", *options, path, status=None)
    result = json.loads(done.stdout)
    assert done.returncode == ["accepted", "rejected", "not-a-module"].index(result["verdict"])
    assert bool(result["violations"]) == (result["verdict"] == "rejected")
    return result


def broken_rules(directory, module, *options):
    """The names of the rules that fire, sorted and separated by spaces."""
    result = verdict(directory, module, *options)
    assert result["verdict"] != "not-a-module", result["cause"]
    return " ".join(sorted({violation["rule"] for violation in result["violations"]}))
