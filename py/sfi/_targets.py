"""What an entry of a domain's jump table can lead to."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsInt, TypeAlias

from sfi import _native

_INTEGER_REGISTERS = 6


class Arguments(NamedTuple):
    """What a `General` host function was called with."""

    integer: Sequence[int]
    """%rdi, %rsi, %rdx, %rcx, %r8 and %r9, unsigned."""
    sse: bytes
    """%xmm0 to %xmm7, 16 bytes each."""
    sse_count: int
    """%al, which matters to a variadic function."""
    stack: int
    """The address of the stack arguments."""


class Results(NamedTuple):
    """The result registers."""

    integer: Sequence[int] = ()
    """%rax and %rdx."""
    sse: bytes = b""
    """%xmm0 and %xmm1, 16 bytes each."""
    x87: bytes = b""
    """%st(0) and %st(1), 16 bytes each, if they hold results."""


@dataclass(frozen=True)
class General:
    """Marks a host function that takes and returns registers, for any System V signature."""

    function: Callable[[Arguments], Results]


@dataclass(frozen=True)
class Link:
    """An entry that the loader serves by itself. It keeps the domain that it calls alive."""

    make: Callable[[list[int]], _native.Link]
    constants: tuple[SupportsInt, ...] = ()


class Description(_native.Description):
    """How a library's functions pass between domains, from `sfi-stubs --lang links`."""

    def link(self, callee: _native.Domain, name: str) -> Link:
        """Return an entry for another domain, which calls this export with its arguments copied."""
        link = Link(functools.partial(self._link, callee, name))
        describe(link)
        return link

    def link_all(self, callee: _native.Domain, caller: _native.Module) -> dict[str, Link]:
        """Return, for `imports`, an entry for each import of `caller` that the library declares."""
        return {name: self.link(callee, name) for name in self._imports_of(caller)}


HostFunction: TypeAlias = Callable[..., object] | General | Link
Described: TypeAlias = tuple[_native.Link, Link] | tuple[Callable[..., object], int | None]


def as_link(function: HostFunction) -> Link | None:
    """Find out whether it is a constant or another domain's function."""
    if isinstance(function, Link):
        return function
    owner = getattr(function, "__self__", None)
    if isinstance(owner, _native.Function):
        return Link(owner.link)
    if isinstance(owner, _native.Stub):
        return Link(functools.partial(owner.described.link, owner.attachment))
    return None


def constant(value: int) -> Link:
    """Return an entry that answers every call with `value`, from the gate itself."""
    answer = _native.Link.constant(value)
    return Link(lambda _: answer)


def with_constant(function: HostFunction, value: SupportsInt) -> HostFunction:
    """Put `value` ahead of the caller's arguments, where it can neither see nor forge it.

    For another domain's function it is an integer, or a pointer of that domain's.
    """
    if (link := as_link(function)) is not None:
        return Link(link.make, (*link.constants, value))
    if not callable(function):
        raise TypeError("a `General` function can hold its own constants")
    return functools.partial(function, value)


def describe(function: HostFunction) -> Described:
    """A callable comes with how many integers it takes: those that it requires, or all six."""
    if isinstance(function, General):
        return lambda *registers: function.function(Arguments(*registers)), None
    if (link := as_link(function)) is not None:
        return link.make([*map(int, link.constants)]), link
    assert not isinstance(function, Link)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions
        return function, _INTEGER_REGISTERS
    required = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return function, max(required, _INTEGER_REGISTERS) if takes_any else required
