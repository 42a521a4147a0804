"""Reads the records of `.debug_sfi`. docs/format.md has their layout."""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

# The versions of records. Those of pieces name the original bytes by their address in a shared
# object's image, and a bundle holds such records, compressed.
PLAIN, PIECE, BUNDLE, PACKED_PIECE = 1, 2, 3, 4
LARGEST_BUNDLE = 256 << 20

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

    def packed_steps(self) -> list[int]:
        steps: list[int] = []
        for _ in range(self.number()):
            length, growth = divmod(self.take(1)[0], 16)
            steps += (length, length + growth) if length else (self.number(), self.number())
        return steps


def decompress(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        records = stream.decompress(data, LARGEST_BUNDLE)
    except zlib.error as error:
        raise BadInput(f".debug_sfi is damaged: {error}") from None
    if not stream.eof:
        raise BadInput(".debug_sfi is damaged: a bundle is cut short or too large")
    return records


def read_records(
    data: bytes,
    relocated: dict[int, int],
    image_at: Callable[[int, int], bytes],
    bases: tuple[int, int] | None = None,
) -> Iterator[Record]:
    """`relocated` has the addresses that an object's relocations would put in, by position.

    In a bundle, addresses count from `bases`: that of the code, and that of the image.
    """
    code_base, image_base = bases or (0, 0)
    reader = Reader(data)

    def take_address() -> int:
        position = reader.position
        return relocated.get(position, int.from_bytes(reader.take(8), "little"))

    while reader.position < len(data):
        [version] = reader.take(1)
        if version == BUNDLE and bases is None:
            own_bases = take_address(), take_address()
            yield from read_records(decompress(reader.string()), {}, image_at, own_bases)
            continue
        if version not in (PLAIN, PIECE, PACKED_PIECE):
            raise BadInput(f".debug_sfi has version {version}, and this tool reads 1 to 4")
        address = code_base + take_address()
        name, why_kept, length = text(reader.string()), text(reader.string()), reader.number()
        if version == PLAIN:
            original = reader.take(length)
        else:
            start = take_address()
            original, name = image_at(image_base + start, length), name or f".text.{start:#x}"
        size = reader.number()
        guards = dict(zip(GUARD_KINDS, reader.numbers(), strict=False))
        traps = reader.numbers()
        steps = reader.packed_steps() if version == PACKED_PIECE else reader.numbers(each=2)
        old = [*accumulate(steps[::2]), len(original)]
        new = [*accumulate([*steps[1::2], reader.number()])]
        yield Record(address, name, why_kept, original, size, guards, traps, old, new)
