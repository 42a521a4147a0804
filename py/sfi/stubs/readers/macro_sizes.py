"""How far each macro expands, found without expanding it.

Thirty macros that each use the one before twice make a valid header, and a billion tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sfi.stubs.readers.macro_types import Macro

_MOST_TOKENS = 1 << 14
_DEEPEST = 200
"""Clang stops reading the file at 256 brackets."""
_WORTH_NAMING = 128


@dataclass(frozen=True)
class Size:
    tokens: int = 1
    depth: int = 0
    uses: tuple[int, ...] = ()
    """How many times each argument appears."""

    @property
    def fits(self) -> bool:
        return self.tokens <= _MOST_TOKENS and self.depth <= _DEEPEST


@dataclass
class _Bracket:
    """One that is open. `repeats` is how often the bracket itself appears in the expansion."""

    repeats: int = 1
    depth: int = 0
    uses: tuple[int, ...] = ()
    argument: int = 0

    @property
    def inner_repeats(self) -> int:
        uses = self.uses[min(self.argument, len(self.uses) - 1)] if self.uses else 1
        return self.repeats * max(uses, 1)


def _used_first(macros: Mapping[str, Macro]) -> Iterator[str]:
    """Each macro after those that it uses, apart from any that lead back to it."""
    seen = set()
    path = [("", iter(macros))]
    while path:
        name, tokens = path[-1]
        used = next((each for each in tokens if each in macros and each not in seen), None)
        if used is not None:
            seen.add(used)
            path.append((used, iter(macros[used].body)))
        else:
            path.pop()
            if path:
                yield name


def _measure(macro: Macro, known: Mapping[str, Size]) -> Size:
    uses = dict.fromkeys((it.replace("...", "__VA_ARGS__") for it in macro.parameters or ()), 0)
    brackets, tokens, depth, plain = [_Bracket()], 1, 0, Size()
    previous = plain
    for token in macro.body:
        inside = brackets[-1]
        size = plain if token in uses else known.get(token, plain)
        tokens += inside.inner_repeats * size.tokens
        depth = max(depth, inside.depth + size.depth)
        if token in uses:
            uses[token] = min(uses[token] + inside.inner_repeats, _MOST_TOKENS)
        elif token == "(":
            deeper = previous.depth if previous.uses else 1
            brackets.append(_Bracket(inside.inner_repeats, inside.depth + deeper, previous.uses))
        elif token == ",":
            inside.argument += 1
        elif token == ")" and len(brackets) > 1:
            brackets.pop()
        previous = size
    # One with no parameters may be another name for one that has some.
    passed = previous.uses if macro.parameters is None else tuple(uses.values())
    return Size(min(tokens, _MOST_TOKENS + 1), min(depth, _DEEPEST + 1), passed)


def too_large(macros: Mapping[str, Macro]) -> set[str]:
    sizes: dict[str, Size] = {}
    for name in _used_first(macros):
        sizes[name] = _measure(macros[name], sizes)
    return {name for name, size in sizes.items() if not size.fits}


def in_steps(macros: Mapping[str, Macro]) -> Iterator[tuple[str, bool]]:
    """The macros that fit if the long values that they use are computed first, and then named.

    They come in the order to do that in, each with whether it is such a value.
    """
    sizes: dict[str, Size] = {}
    for name in _used_first(macros):
        size = sizes[name] = _measure(macro := macros[name], sizes)
        if size.fits and macro.parameters is None and macro.is_expression:
            is_named = size.tokens > _WORTH_NAMING and macro.is_parenthesised
            if is_named:
                sizes[name] = Size()
            yield name, is_named
