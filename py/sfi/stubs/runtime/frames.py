"""Hands out registers and stack, from each value's classes."""

from sfi._targets import Arguments, Results
from sfi.stubs import abi
from sfi.stubs.model import Int, Type
from sfi.stubs.runtime.memory import Memory


class Frame:
    """Arguments or results, in the order in which they are put or taken."""

    def __init__(self) -> None:
        self.integer: list[int] = []
        self.sse = b""
        self.stack = b""
        self._cursor = abi.Cursor()


class Outgoing(Frame):
    def put(self, type: Type, data: bytes | bytearray) -> None:
        # Clang's code counts on its caller to extend a narrow integer.
        is_negative = isinstance(type, Int) and type.signed and data[-1] >= 0x80
        data = bytes(data) + (b"\xff" if is_negative else b"\0") * (-len(data) % 8)
        places = self._cursor.next(type)
        if isinstance(places, int):
            self.stack = self.stack.ljust(places, b"\0") + data
            return
        for index, (letter, number) in enumerate(places):
            eightbyte = data[8 * index : 8 * index + 8]
            if letter == "I":
                self.integer.append(int.from_bytes(eightbyte, "little"))
            elif letter != "N":
                self.sse = self.sse.ljust(8 * number, b"\0") + eightbyte


class Incoming(Frame):
    def __init__(self, memory: Memory, registers: Arguments | Results) -> None:
        super().__init__()
        self.memory = memory
        self.integer, self.sse = list(registers.integer), registers.sse
        self.address = registers.stack if isinstance(registers, Arguments) else 0

    def take(self, type: Type) -> bytes:
        places = self._cursor.next(type)
        if isinstance(places, int):
            return self.memory.read(self.address + places, type.size)
        data = b""
        for letter, number in places:
            if letter == "I":
                data += self.integer[number].to_bytes(8, "little")
            else:
                data += bytes(8) if letter == "N" else self.sse[8 * number : 8 * number + 8]
        return data[: type.size]
