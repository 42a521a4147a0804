"""Reads the records of `.debug_sfi`. docs/format.md has their layout."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

# The second names the original bytes by their address in a shared object's image.
VERSIONS = (1, 2)

GUARD_KINDS = (
    "load",
    "store",
    "thread-local",
    "string",
    "jump",
    "call",
    "return",
    "return that saves %r11 or the flags",
    "stack pointer",
    "stack probe",
    "system call or cpuid",
    "absolute address",
    "segment match",
)


class BadInput(Exception):
    """The file cannot be inspected. The message says why."""


@dataclass(frozen=True)
class Record:
    """What became of one code section."""

    address: int
    name: str
    why_kept: str
    original: bytes
    size: int
    guards: dict[str, int]
    traps: list[int]
    # The offset of each instruction before and after. The last of each is where the code ends.
    old_offsets: list[int]
    new_offsets: list[int]

    @property
    def original_start(self) -> int:
        """The rewriter cuts a section by function, and names each piece after its offset."""
        found = re.fullmatch(r"\.text(?:\..*)?\.(0x[0-9a-f]{1,8})", self.name)
        return int(found[1], 16) if found else 0


def text(raw: bytes | str) -> str:
    return raw if isinstance(raw, str) else raw.decode(errors="backslashreplace")


class Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise BadInput(".debug_sfi is truncated")
        return self.data[start : self.position]

    def number(self) -> int:
        value = 0
        for shift in range(0, 35, 7):
            [byte] = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadInput(".debug_sfi is damaged: a number is too long")

    def string(self) -> bytes:
        return self.take(self.number())

    def numbers(self, each: int = 1) -> list[int]:
        return [self.number() for _ in range(each * self.number())]


def read_records(
    data: bytes, relocated: dict[int, int], image_at: Callable[[int, int], bytes]
) -> Iterator[Record]:
    """`relocated` has the addresses that an object's relocations would put in, by position."""
    reader = Reader(data)

    def take_address() -> int:
        position = reader.position
        return relocated.get(position, int.from_bytes(reader.take(8), "little"))

    while reader.position < len(data):
        [version] = reader.take(1)
        if version not in VERSIONS:
            raise BadInput(f".debug_sfi has version {version}, and this tool reads 1 and 2")
        address = take_address()
        name, why_kept, length = text(reader.string()), text(reader.string()), reader.number()
        original = reader.take(length) if version == 1 else image_at(take_address(), length)
        size = reader.number()
        guards = dict(zip(GUARD_KINDS, reader.numbers(), strict=False))
        traps = reader.numbers()
        steps = reader.numbers(each=2)
        old = [*accumulate(steps[::2]), len(original)]
        new = [*accumulate([*steps[1::2], reader.number()])]
        yield Record(address, name, why_kept, original, size, guards, traps, old, new)
