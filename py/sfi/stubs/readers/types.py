"""What the two readers share in making types."""

from collections.abc import Sequence

from sfi.stubs.model import (
    INTEGERS,
    UCHAR,
    Array,
    Field,
    Float,
    Int,
    Parameter,
    Record,
    Signature,
    Transfer,
    Type,
)
from sfi.stubs.text import Scope, identifier, is_identifier


def integer(size: int, signed: bool) -> Int | None:
    return next((each for each in INTEGERS if (each.size, each.signed) == (size, signed)), None)


class TypeTable:
    """Keeps the names of records and callbacks distinct."""

    def __init__(self) -> None:
        self.names = Scope()
        self._made: dict[str, Record] = {}

    def _once(self, record: Record) -> Record:
        if record.name not in self._made:
            self._made[record.name] = record
            record.name = self.names.claim(record.name)
            return record
        return self._made[record.name]

    def complex(self, part: Float) -> Record:
        fields = [Field("real", part, 0), Field("imag", part, part.size * 8)]
        name = identifier(f"complex {part.name}")
        return self._once(Record(name, "complex", 2 * part.size, part.align, fields))

    def vector(self, lane: Int | Float, count: int) -> Record:
        lanes = Array(lane, count)
        name = identifier(f"vector {count} {lane.name}")
        return self._once(
            Record(name, "vector", lanes.size, lanes.size, [Field("lanes", lanes, 0)])
        )

    def float_bits(self, size: int) -> Record:
        """A floating type that the host's languages lack. It travels as a vector does."""
        fields = [Field("bytes", Array(UCHAR, size), 0)]
        return self._once(Record(f"float{size * 8}", "vector", size, size, fields))

    def opaque(self, name: str, size: int = 0, align: int = 1) -> Record:
        return self._once(Record(identifier(name), "opaque", max(size, 0), max(align, 1)))


def signature(
    name: str,
    result: Type,
    parameters: Sequence[tuple[str, Type, int | None]],
    variadic: bool,
) -> Signature:
    """Each parameter is its name, its type, and its count if it was written as an array."""
    names = Scope()
    named = [
        Parameter(
            names.claim(given if is_identifier(given) else f"arg{index}"),
            type,
            Transfer(length=count),
        )
        for index, (given, type, count) in enumerate(parameters, 1)
    ]
    return Signature(name, result, named, variadic)
