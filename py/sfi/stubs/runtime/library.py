"""The base of each generated class, and the attributes that it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from sfi._domain import Domain
from sfi._errors import NotFound, labelled
from sfi._native import Module, Place
from sfi.stubs.model import Array, Function, Signature, Type
from sfi.stubs.runtime.calls import bind
from sfi.stubs.runtime.session import Session
from sfi.stubs.runtime.values import ctype_of

if TYPE_CHECKING:
    from _typeshed import StrPath
    from typing_extensions import Self

Got = TypeVar("Got")
Given = TypeVar("Given")

VERSION = 1
"""Of the interface between generated modules and this package."""


def require_version(version: int) -> None:
    if version != VERSION:
        raise ImportError(
            f"these stubs are of version {version}, not {VERSION}; run sfi-stubs again"
        )


class Library:
    """A library in a domain of its own. The options are those of `sfi.Domain`."""

    sfi: Session
    _sfi_types: ClassVar[dict[str, Type]] = {}
    _sfi_imports: ClassVar[dict[str, Signature]] = {}
    _sfi_links: ClassVar[str] = ""

    def __init__(self, module: Module | Domain | StrPath, **options: Any) -> None:
        if isinstance(module, Domain) and options:
            raise TypeError("a domain that exists takes no options")
        source = module if isinstance(module, Module | Domain) else Module(module)
        self.sfi = Session(type(self), source, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.sfi.close()

    def _sfi_bind(self, function: Function) -> Callable[..., Any]:
        return bind(self.sfi, function, function.symbol)

    def _sfi_value(self, function: Function) -> Any:
        return self._sfi_bind(function)()

    def _sfi_maker(self, name: str) -> Callable[..., Any]:
        # The library keeps the result, which must not keep the library in turn.
        session, type = self.sfi, self._sfi_types[name]

        def make_array(*elements: object) -> Any:
            return session.new(name, [elements])[0]

        def make_struct(*first: object, **fields: object) -> Any:
            named = ctype_of(type).named(first)
            if twice := named.keys() & fields.keys():
                raise TypeError(f"{name}.{min(twice)} is given twice")
            return session.new(name, [named | fields])

        return make_array if isinstance(type, Array) else make_struct


class Global(Generic[Got, Given]):
    """A variable of the library."""

    def __init__(self, symbol: str, type: Type) -> None:
        self._symbol, self._type = symbol, type

    def _place(self, library: Library) -> Place:
        address = library.sfi.domain.variable(self._symbol)
        return Place(library.sfi.memory, address, ctype_of(self._type), 1)

    def __get__(self, library: Library | None, _: object = None) -> Got:
        return cast(Got, self if library is None else self._place(library).load())

    def __set__(self, library: Library, value: Given) -> None:
        with labelled(self._symbol):
            self._place(library).store(value, self._symbol)


class Missing:
    """A declaration with no stub. Using it says why."""

    def __init__(self, name: str, reason: str) -> None:
        self._message = f"{name}: {reason}"

    def __get__(self, library: Library | None, _: object = None) -> Any:
        if library is None:
            return self
        raise NotExported(self._message)

    def __set__(self, library: Library, value: object) -> None:
        raise NotExported(self._message)


class NotExported(NotFound, AttributeError):
    """The header declares it, but there is no stub."""


def mark_missing(library: type[Library], reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        if not hasattr(library, name) and not name.startswith("__") and name != "sfi":
            setattr(library, name, Missing(name, reason))
