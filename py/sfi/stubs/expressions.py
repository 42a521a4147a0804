"""Lengths and conditions in a marshalling file, such as `(width + 7) / 8 * height`.

The arithmetic is that of whole numbers below 2**64, and `/` rounds down. An operand or a step that is
negative or too large, or a division by zero, gives no value at all. Comparisons take any number.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from sfi._errors import StubError

Expression: TypeAlias = int | str | tuple[Any, ...]
"""A number, a name, or one of these with its operands: an operator, `?`, or a function's name."""

_Folded = TypeVar("_Folded")

RESULT = "return"
"""The name of the function's result."""
OPERATORS = {"+", "-", "*", "/", "&", "|", "<<", "==", "<", "min", "max", "distance", "?"}
"""Those that the loader has. The parser writes the rest with these."""

_NAME = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
_TOKEN = rf"{_NAME}|\w+|&&|\|\||[=!<>]=|<<|>>|\S"
_MOST_TOKENS = 4096
_DEEPEST = 48
_LEVELS = ("||", "&&", "|", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* /")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_ARITHMETIC = ("+", "-", "*", "/")


def _negation(operand: Expression) -> Expression:
    return "==", operand, 0


def _binary(sign: str, left: Expression, right: Expression) -> Expression:
    truth = _negation(_negation(right))
    return {
        "||": ("?", left, 1, truth),
        "&&": ("?", left, truth, 0),
        "!=": _negation(("==", left, right)),
        ">": ("<", right, left),
        "<=": _negation(("<", right, left)),
        ">=": _negation(("<", left, right)),
        ">>": ("/", left, ("<<", 1, right)),
    }.get(sign, (sign, left, right))


class _Parser:
    """C's grammar and precedence. It raises SyntaxError, ValueError or IndexError for anything else."""

    def __init__(self, tokens: list[str]) -> None:
        self.left = ["", *reversed(tokens)]

    def take(self, token: str) -> bool:
        return self.left[-1] == token and self.left.pop() == token

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise SyntaxError

    def expression(self) -> Expression:
        condition = self.binary(0)
        if not self.take("?"):
            return condition
        chosen = self.expression()
        self.expect(":")
        return "?", condition, chosen, self.expression()

    def binary(self, least: int) -> Expression:
        left = self.unary()
        while (level := _PRECEDENCE.get(self.left[-1], -1)) >= least:
            left = _binary(self.left.pop(), left, self.binary(level + 1))
        return left

    def number(self, token: str) -> int:
        if not re.fullmatch(r"\d+|0[xX][\da-fA-F]+", token, re.ASCII) or int(token, 0) >> 64:
            raise SyntaxError
        return int(token, 0)

    def unary(self) -> Expression:
        match self.left.pop():
            case "!":
                return _negation(self.unary())
            case "-" if (number := self.number(self.left.pop())) <= 1 << 63:
                return -number
            case "(":
                inner = self.expression()
                self.expect(")")
                return inner
            case name if re.fullmatch(_NAME, name, re.ASCII):
                return self.call(name) if self.take("(") else name
            case token:
                return self.number(token)

    def call(self, name: str) -> Expression:
        arguments: list[Expression] = []
        while not self.take(")"):
            if arguments:
                self.expect(",")
            arguments.append(self.expression())
        match name, arguments:
            case "abs", [operand]:
                return "distance", operand, 0
            case "min" | "max", [_, _, *_]:
                return functools.reduce(lambda left, right: (name, left, right), arguments)
            case "abs" | "min" | "max" | "distance", _:
                raise SyntaxError
        return name, *arguments


def _depth(part: Expression) -> int:
    return 1 + max(map(_depth, part[1:]), default=0) if isinstance(part, tuple) else 0


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    tokens = re.findall(_TOKEN, text, re.ASCII)
    limit = f"an expression may have {_MOST_TOKENS} names, numbers and signs, {_DEEPEST} deep"
    if len(tokens) > _MOST_TOKENS:
        raise StubError(limit)
    try:
        parser = _Parser(tokens)
        expression = parser.expression()
        parser.expect("")
        if _depth(expression) > _DEEPEST:
            raise RecursionError
    except RecursionError:
        raise StubError(limit) from None
    except (SyntaxError, ValueError, IndexError):
        raise StubError(
            f"{text[:200]!r} is not a length or a condition: it may have numbers, names and most"
            " of C's operators, and a pointer to an integer goes by its name alone"
        ) from None
    return expression


def tree(length: int | str) -> Expression:
    return parse(length) if isinstance(length, str) else length


def substitute(text: str, meaning_of: Callable[[str], str | None]) -> str:
    """Puts each name's meaning in its place, if it has one."""

    def replaced(name: re.Match[str]) -> str:
        meaning = meaning_of(name[0])
        return name[0] if meaning is None else f"({meaning})"

    parse(text)
    whole = re.sub(rf"\b{_NAME}", replaced, " ".join(text.split()), flags=re.ASCII)
    parse(whole)
    return whole


def fold(
    length: int | str,
    leaf: Callable[[int | str], _Folded],
    operation: Callable[[str, _Folded, _Folded], _Folded],
) -> _Folded:
    """Translates a length that `is_arithmetic`, from its numbers and names upwards."""

    def visit(part: Expression) -> _Folded:
        if isinstance(part, tuple):
            return operation(part[0], visit(part[1]), visit(part[2]))
        return leaf(part)

    return visit(tree(length))


def _parts(part: Expression) -> Iterator[Expression]:
    yield part
    if isinstance(part, tuple):
        for operand in part[1:]:
            yield from _parts(operand)


def is_summed(name: str, length: int | str | None) -> bool:
    return length is not None and ("sum_of", name) in _parts(tree(length))


def operations(length: int | str) -> list[tuple[Any, ...]]:
    """Each operator or function in it, with its operands."""
    return [part for part in _parts(tree(length)) if isinstance(part, tuple)]


def is_arithmetic(length: int | str) -> bool:
    """Whether it has only names, numbers that a `long` holds, and `+ - * /`."""
    return all(
        part[0] in _ARITHMETIC
        if isinstance(part, tuple)
        else isinstance(part, str) or 0 <= part < 1 << 63
        for part in _parts(tree(length))
    )


def names(length: int | str | None) -> list[str]:
    """Each name of a number in it, once. The arguments of `given` and of the library's functions are left out."""

    def visit(part: Expression) -> Iterator[str]:
        if isinstance(part, str):
            yield part
        elif isinstance(part, tuple) and (part[0] in OPERATORS or part[0] == "old"):
            for operand in part[1:]:
                yield from visit(operand)

    return [] if length is None else [*dict.fromkeys(visit(tree(length)))]
