"""A module's notes, for the tools. docs/format.md has their layout. Nothing here is verified."""

import struct
from dataclasses import dataclass, field

import lief

_FORMAT_VERSION = 1
_MODULE, _EXPORT, _IMPORT = 1, 2, 3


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


def read_notes(elf: lief.ELF.Binary) -> Notes:
    notes = Notes()
    for note in elf.notes:
        if note.name not in ("SFI", "SFI\0"):
            continue
        content = bytes(note.description)
        if note.original_type == _MODULE and len(content) == 8:
            version, matches, writes, threads, notes.is_library = struct.unpack("<I4?", content)
            if version != _FORMAT_VERSION:
                raise OtherVersion(f"format version {version}; this tool reads {_FORMAT_VERSION}")
            notes.policy = (
                f"--mode {'match' if matches else 'sandbox'}"
                f" --protect {'writes' if writes else 'all'}{' --threads' * threads}"
            )
        elif note.original_type == _EXPORT:
            (notes.variables if any(content[4:8]) else notes.functions).append(_name(content[8:]))
        elif note.original_type == _IMPORT:
            notes.imports.append(_name(content))
    return notes
