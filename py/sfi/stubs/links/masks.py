"""Which bytes of a struct or a register are not padding, and so may cross."""

from sfi.stubs import abi
from sfi.stubs.model import Int, Type


def data_bytes(type: Type) -> list[bool]:
    return [bool(each) for each in abi.data_bits(type).to_bytes(type.size, "little")]


def _eightbytes(type: Type) -> list[int]:
    """For each, a bit for each byte that is not padding. A caller extends a narrow integer."""
    data = [True] * 4 if isinstance(type, Int) and type.size < 4 else data_bytes(type)
    return [
        sum(each << bit for bit, each in enumerate(data[at : at + 8]))
        for at in range(0, len(data), 8)
    ]


class Registers:
    """The bytes that count in each register and stack word."""

    def __init__(self) -> None:
        self.cursor = abi.Cursor()
        self.masks: dict[str, list[int]] = {"integers": [], "vectors": [], "stack": []}

    def put(self, type: Type) -> int:
        """Returns the number of its first word: 0 to 5 are the integer registers, then the stack."""
        integers, vectors, stack = self.masks.values()
        places, masks, word = self.cursor.next(type), _eightbytes(type), len(integers)
        if isinstance(places, int):
            stack += [0] * (places // 8 - len(stack)) + masks
            return abi.INTEGER_REGISTERS + places // 8
        for (letter, _), mask in zip(places, masks, strict=True):
            if letter == "U":
                vectors[-1] |= mask << 8
            elif letter != "N":
                (integers if letter == "I" else vectors).append(mask)
        return word
