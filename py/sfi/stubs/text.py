"""Names and text from a header or a module, made safe to print."""

import re
from collections.abc import Iterable

LONGEST_NAME = 200


def is_identifier(name: str) -> bool:
    return len(name) <= LONGEST_NAME and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name[:LONGEST_NAME])
    return name if is_identifier(name) else f"n{name}"[:LONGEST_NAME]


def comment(text: str) -> str:
    """Keeps only what can neither end nor extend a comment or a docstring, in any of the languages."""
    return re.sub(r"[^A-Za-z0-9_ ,.:;*()\[\]'+-]", "_", text)


class Scope:
    """Gives out identifiers that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        # A frozen set is not copied, so many scopes can share a large one.
        self._reserved = frozenset(reserved)
        self._taken: set[str] = set()
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted = identifier(wanted)
        while name in self._taken or name in self._reserved:
            repeat = self._repeats[wanted] = self._repeats.get(wanted, 0) + 1
            name = f"{wanted}_{repeat if repeat > 1 else ''}"
        self._taken.add(name)
        return name
