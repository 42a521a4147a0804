"""How the System V x86-64 ABI passes each type (its section 3.2.3).

A type's *classes* are a letter for each of its eightbytes: I integer, S the low half of a vector
register, U the high half, N nothing but padding. Three stand alone: M memory, X a long double, and
C a complex one. The run-time support of each language hands out registers from these.
"""

import functools

from sfi.stubs.model import (
    LDOUBLE,
    Array,
    Field,
    Float,
    Int,
    Pointer,
    Record,
    Signature,
    Type,
    Void,
    innermost,
    once_per_record,
)

INTEGER_REGISTERS = 6
SSE_REGISTERS = 8
LARGEST_BY_VALUE = 1 << 16
X87_COUNTS = {"X": 1, "C": 2}

_X87_UP = "Y"
_WIDE_VECTOR = "it passes a vector of more than 16 bytes"


def _merge(one: str, other: str) -> str:
    both = {one, other} - {"N"}
    if len(both) < 2:
        return both.pop() if both else "N"
    if "M" not in both and "I" in both:
        return "I"
    return "S" if both == {"S", "U"} else "M"


def _bit_field_alignment(record: Record, field: Field, width: int) -> int:
    """gcc takes some bit-fields for plain integers, which go in memory if they are misaligned."""
    bits = max(8, 1 << (width - 1).bit_length())
    is_whole = width == bits and field.bit % bits == 0 and record.align * 8 >= bits
    return bits if record.kind == "union" or is_whole else 1


@functools.lru_cache(maxsize=4096)
def _classify(type: Type, bit: int) -> list[str]:
    """The classes of the two eightbytes of an argument, as far as its part at `bit` decides them."""
    found = ["N", "N"]
    if not type.size:
        return found
    if isinstance(type, Array):
        # gcc looks at the first element only, and repeats its classes.
        found = _classify(type.element, bit)
        reaches_second = bit + type.element.size * 8 <= 64 < bit + type.size * 8
        return [found[0], found[0]] if reaches_second else found
    if isinstance(type, Record) and type.kind != "vector":
        fields = type.fields
    elif bit % (type.size * 8):
        return ["M", "M"]
    else:
        if type == LDOUBLE:
            return ["X", _X87_UP]
        is_sse = isinstance(type, Float) or (isinstance(type, Record) and type.size >= 8)
        if type.size == 16:
            return ["S", "U"] if is_sse else ["I", "I"]
        found[bit // 64] = "S" if is_sse else "I"
        return found

    for each in fields:
        start, end = bit + each.bit, bit + each.end_bit
        if each.width is None:
            part = _classify(each.type, start)
        elif isinstance(type, Record) and start % _bit_field_alignment(type, each, each.width):
            part = ["M", "M"]
        else:
            part = ["I" if max(start, low) < min(end, low + 64) else "N" for low in (0, 64)]
        found = list(map(_merge, found, part))
    if "M" in found or (found[1] == _X87_UP and found[0] != "X"):
        return ["M", "M"]
    return [found[0], "S"] if found[1] == "U" and found[0] != "S" else found


@functools.lru_cache(maxsize=4096)
def classes(type: Type) -> str:
    if isinstance(type, Record) and type.kind == "complex" and type.size == 32:
        return "C"
    if type.size > 16:
        return "M"
    found = _classify(type, 0)
    return found[0] if found[0] in "MX" else "".join(found[: -(-type.size // 8)])


class Cursor:
    """Hands out registers and stack, to arguments or to results."""

    def __init__(self) -> None:
        self._integers = self._vectors = self._stack = 0

    def next(self, type: Type) -> list[tuple[str, int]] | int:
        """For each eightbyte, its class and its number among the halves of that class's registers.

        Or else the offset on the stack.
        """
        letters = classes(type)
        if (
            letters in ("M", "X", "C")
            or self._integers + letters.count("I") > INTEGER_REGISTERS
            or self._vectors + letters.count("S") > SSE_REGISTERS
        ):
            offset = self._stack + -self._stack % max(type.align, 8)
            self._stack = offset + type.size
            return offset
        places = []
        for letter in letters:
            self._integers += letter == "I"
            self._vectors += letter == "S"
            half = 0 if letter == "N" else 2 * self._vectors - 1 - (letter == "S")
            places.append((letter, self._integers - 1 if letter == "I" else half))
        return places


def data_bits(type: Type) -> int:
    """A mask of the bits that are not padding. A host's padding may hold its secrets."""
    if isinstance(type, Array):
        size = type.element.size
        return int.from_bytes(
            data_bits(type.element).to_bytes(size, "little") * type.count, "little"
        )
    if not isinstance(type, Record):
        return (1 << (80 if type == LDOUBLE else type.size * 8)) - 1
    return _record_data_bits(type)


@once_per_record
def _record_data_bits(record: Record) -> int:
    mask = 0
    for each in record.members():
        mask |= (data_bits(each.type) if each.width is None else (1 << each.width) - 1) << each.bit
    return mask


def _obstacle_by_value(type: Type) -> str | None:
    part = innermost(type)
    if not isinstance(part, Record):
        return None
    found = _record_obstacle(part)
    return None if found == _WIDE_VECTOR and part.size != type.size else found


@once_per_record
def _record_obstacle(record: Record) -> str | None:
    if record.kind == "opaque":
        return f"it passes {record.name} by value, whose layout is not known"
    if record.kind == "vector" and record.size > 16:
        return _WIDE_VECTOR
    for each in record.fields:
        found = _obstacle_by_value(each.type)
        # Beside anything else, a vector goes in memory like any struct.
        if found and (found != _WIDE_VECTOR or each.type.size == record.size):
            return found
    return None


def obstacle(signature: Signature) -> str | None:
    """Why a call with this signature cannot cross, if it cannot."""
    given = [each.type for each in signature.parameters]
    if any(isinstance(type, Void) for type in given):
        return "it has a void parameter"
    for type in (signature.result, *given):
        if isinstance(type, Array | Signature):
            return "it passes an array or a function by value"
        if type.size > LARGEST_BY_VALUE or type.align > 64:
            return f"it passes more than {LARGEST_BY_VALUE} bytes by value, or aligns them past 64"
        if found := _obstacle_by_value(type):
            return found
    return None


def is_all_words(signature: Signature) -> bool:
    """Whether it takes and returns nothing but what one integer register holds."""
    types = [signature.result, *(each.type for each in signature.parameters)]
    are_words = all(isinstance(each, Int | Pointer | Void) and each.size <= 8 for each in types)
    return are_words and not signature.variadic
