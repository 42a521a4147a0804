"""A callback's arguments and result, in the places that `abi.Cursor` gives them."""

from sfi._targets import Arguments, Results
from sfi.stubs import abi
from sfi.stubs.model import Int, Type
from sfi.stubs.runtime.memory import Memory


class Incoming:
    """Arguments, in the order in which they are taken."""

    def __init__(self, memory: Memory, registers: Arguments) -> None:
        self.memory, self._registers, self._cursor = memory, registers, abi.Cursor()

    def take(self, type: Type) -> bytes:
        places, registers = self._cursor.next(type), self._registers
        if isinstance(places, int):
            return self.memory.domain.read(registers.stack + places, type.size)
        data = b""
        for letter, number in places:
            if letter == "I":
                data += registers.integer[number].to_bytes(8, "little")
            else:
                data += bytes(8) if letter == "N" else registers.sse[8 * number : 8 * number + 8]
        return data[: type.size]


def in_registers(type: Type, data: bytes) -> Results:
    """For a result that is neither in memory nor on the x87 stack."""
    # Clang's code counts on a narrow integer being extended.
    is_negative = isinstance(type, Int) and type.signed and data[-1] >= 0x80
    data += (b"\xff" if is_negative else b"\0") * (-len(data) % 8)
    places, integer, sse = abi.Cursor().next(type), [], b""
    assert not isinstance(places, int)
    for index, (letter, number) in enumerate(places):
        eightbyte = data[8 * index : 8 * index + 8]
        if letter == "I":
            integer.append(int.from_bytes(eightbyte, "little"))
        elif letter != "N":
            sse = sse.ljust(8 * number, b"\0") + eightbyte
    return Results(integer, sse)
