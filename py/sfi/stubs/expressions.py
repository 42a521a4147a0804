"""Lengths in a marshalling file, such as `(width + 7) / 8 * height`.

The arithmetic is that of whole numbers below 2**64, and `/` rounds down. An operand or a step that is
negative or too large, or a division by zero, gives no length at all.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from sfi._errors import StubError

Expression: TypeAlias = "int | str | tuple[str, Expression, Expression]"
"""A number, a name, or an operator with its left and right operands."""

_Folded = TypeVar("_Folded")

RESULT = "return"
"""The name of the function's result."""

_TOKEN = r"[A-Za-z_]\w*|\d+|0[xX][\da-fA-F]+|[()*/+-]"
_MOST_TOKENS = 64
"""This bounds the depth too."""
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
}


def _converted(node: ast.expr) -> Expression:
    match node:
        case ast.Constant(int(number)) if number < 1 << 63:
            return number
        case ast.Name(name):
            return name[1:]
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)], _converted(left), _converted(right)
    raise SyntaxError


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    tokens = re.findall(r"\w+|\S", text, re.ASCII)
    if len(tokens) > _MOST_TOKENS:
        raise StubError(f"a length may have at most {_MOST_TOKENS} names, numbers and signs")
    try:
        if not all(re.fullmatch(_TOKEN, each, re.ASCII) for each in tokens):
            raise SyntaxError
        # A parameter may be called `in` or `lambda`, so each name gets a prefix.
        source = " ".join(f"_{each}" if each.isidentifier() else each for each in tokens)
        return _converted(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError):
        raise StubError(
            f"{text[:200]!r} is not a length: it may have numbers, names, + - * / and parentheses,"
            " and a pointer to an integer goes by its name alone"
        ) from None


def fold(
    length: int | str,
    leaf: Callable[[int | str], _Folded],
    operation: Callable[[str, _Folded, _Folded], _Folded],
) -> _Folded:
    """Translates a length, from its numbers and names upwards."""

    def visit(part: Expression) -> _Folded:
        if isinstance(part, tuple):
            return operation(part[0], visit(part[1]), visit(part[2]))
        return leaf(part)

    return visit(parse(length) if isinstance(length, str) else length)


def _apply(sign: str, left: int, right: int) -> int:
    if min(left, right) < 0 or (sign, right) == ("/", 0):
        return -1
    result = _ARITHMETIC[sign](left, right)
    return result if result < 1 << 64 else -1


def evaluate(length: int | str, value_of: Callable[[str], int]) -> int:
    """For a callback's arguments. It is negative where there is no length."""
    return fold(length, lambda leaf: value_of(leaf) if isinstance(leaf, str) else leaf, _apply)


def names(text: str) -> list[str]:
    """Each name in it, once."""
    leaves = fold(text, lambda leaf: [leaf], lambda _, left, right: left + right)
    return [each for each in dict.fromkeys(leaves) if isinstance(each, str)]
