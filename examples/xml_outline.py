"""Prints the outline of an XML file, with expat in a fault domain.

python xml_outline.py FILE
"""

import itertools
import sys
from pathlib import Path

import sfi
from sfi.stubs.runtime import Pointer

CHUNK_SIZE = 1 << 16


def shown(text: bytes) -> str:
    return ascii(text.decode(errors="replace"))


def outline(path: Path) -> None:
    expat = sfi.load("-lexpat", header="expat.h")
    depth, text = 0, bytearray()

    def flush() -> None:
        if text.strip():
            print("  " * depth + shown(bytes(text.strip())))
        text.clear()

    def start(_: object, name: bytes, attributes: Pointer[Pointer[int] | None]) -> None:
        nonlocal depth
        flush()
        pointers = itertools.takewhile(bool, (attributes[index] for index in itertools.count()))
        words = [name, *(each.read_string() for each in pointers if each)]
        print("  " * depth + " ".join(map(shown, words)))
        depth += 1

    def end(_: object, name: bytes) -> None:
        nonlocal depth
        flush()
        depth -= 1

    def characters(_: object, piece: Pointer[int], size: int) -> None:
        text.extend(piece.read(size))

    parser = expat.XML_ParserCreate(None)
    expat.XML_SetElementHandler(parser, start, end)
    expat.XML_SetCharacterDataHandler(parser, characters)
    with path.open("rb") as file:
        while True:
            chunk = file.read(CHUNK_SIZE)
            if expat.XML_Parse(parser, chunk, len(chunk), not chunk) != expat.XML_STATUS_OK:
                problem = expat.XML_ErrorString(expat.XML_GetErrorCode(parser))
                sys.exit(f"{path}:{expat.XML_GetCurrentLineNumber(parser)}: {shown(problem)}")
            if not chunk:
                return


if __name__ == "__main__":
    outline(Path(sys.argv[1]))
