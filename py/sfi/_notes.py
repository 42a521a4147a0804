"""A module's notes, for the tools. docs/format.md has their layout. Nothing here is verified."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import lief

_FORMAT_VERSION = 2
_MODULE, _EXPORT, _IMPORT = 1, 2, 3
_HEADER = struct.Struct("<3I")


class OtherVersion(Exception):
    """The module is of a format that this release does not read."""


@dataclass
class Notes:
    policy: str | None = None
    """As options of sfi-link. None if the file is not a module."""
    is_library: bool = False
    functions: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)


def _name(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def without_notes() -> lief.ELF.ParserConfig:
    """LIEF's time grows with the square of their number, and each export has one."""
    config = lief.ELF.ParserConfig()
    config.parse_notes = False
    return config


def _own_notes(segment: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _HEADER.size <= len(segment):
        owner_size, size, type = _HEADER.unpack_from(segment, at)
        owner = at + _HEADER.size
        start = owner + owner_size + -owner_size % 4
        at = start + size + -size % 4
        if segment[owner : owner + owner_size] == b"SFI\0":
            yield type, segment[start : start + size]


def read_notes(elf: lief.ELF.Binary) -> Notes:
    notes = Notes()
    segments = (bytes(it.content) for it in elf.segments if it.type == lief.ELF.Segment.TYPE.NOTE)
    for type, content in (note for each in segments for note in _own_notes(each)):
        if type == _MODULE and len(content) == 8:
            version, matches, writes, threads, notes.is_library = struct.unpack("<I4?", content)
            if not 1 <= version <= _FORMAT_VERSION:
                raise OtherVersion(
                    f"format version {version}; this tool reads up to {_FORMAT_VERSION}"
                )
            mode, protect = "match" if matches else "sandbox", "writes" if writes else "all"
            notes.policy = f"--mode {mode} --protect {protect}"
            if threads:
                notes.policy += " --threads"
        elif type == _EXPORT:
            (notes.variables if any(content[4:8]) else notes.functions).append(_name(content[8:]))
        elif type == _IMPORT:
            notes.imports.append(_name(content))
    return notes
