"""The numbers that need more than one register: `long double`, and integers of 128 bits."""

from __future__ import annotations

import ctypes
import operator
import struct
from typing import TYPE_CHECKING, Any

from sfi.stubs.model import BOOL, Float, Int

if TYPE_CHECKING:
    from typing_extensions import Self

_X87_BYTES = 10


class LongDouble(float):
    """The nearest float. It keeps all 80 bits, for when it is passed back."""

    bits: bytes

    def __new__(cls, bits: bytes) -> Self:
        bits = bits[:_X87_BYTES].ljust(16, b"\0")
        self = super().__new__(cls, ctypes.c_longdouble.from_buffer_copy(bits).value)
        self.bits = bits
        return self


def in_range(type: Int, value: Any) -> int:
    number, bits = operator.index(value), 1 if type == BOOL else type.size * 8
    low = -(1 << bits - 1) if type.signed else 0
    if not low <= number < low + (1 << bits):
        raise OverflowError(f"{number} does not fit {bits} bits of {type.name}")
    return number


def encode_wide(type: Int | Float, value: Any) -> bytes:
    if isinstance(type, Int):
        return in_range(type, value).to_bytes(type.size, "little", signed=type.signed)
    if not hasattr(value, "__float__"):
        raise TypeError(f"a {type.name} needs a number, not {value.__class__.__name__}")
    if isinstance(value, LongDouble):
        return value.bits
    if isinstance(value, int) and 0 < (bits := abs(value).bit_length()) <= 64:
        exponent = 16382 + bits | (value < 0) << 15
        return struct.pack("<QH6x", abs(value) << 64 - bits, exponent)
    return LongDouble(bytes(ctypes.c_longdouble(float(value)))).bits


def decode_wide(type: Int | Float, data: bytes) -> int | float:
    if isinstance(type, Int):
        return int.from_bytes(data, "little", signed=type.signed)
    return LongDouble(data)
