"""The base of each generated class, and the attributes that it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, cast

from sfi._domain import Domain
from sfi._errors import NotFound
from sfi._native import Module
from sfi.stubs.model import Array, Function, Signature, Type
from sfi.stubs.runtime import values
from sfi.stubs.runtime.quick import bind
from sfi.stubs.runtime.session import Session
from sfi.stubs.runtime.values import Given, Got, Place

if TYPE_CHECKING:
    from _typeshed import StrPath
    from typing_extensions import Self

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
        self.sfi = Session(self, source, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.sfi.close()

    def _sfi_bind(self, function: Function) -> Callable[..., Any]:
        return bind(self.sfi, function, function.symbol)

    def _sfi_value(self, function: Function) -> Any:
        return self._sfi_bind(function)()

    def _sfi_maker(self, name: str) -> Callable[..., Any]:
        if isinstance(self._sfi_types[name], Array):
            return lambda: self.sfi.new(name)[0]
        return lambda **fields: self.sfi.new(name, [fields])


class Global(Generic[Got, Given]):
    """A variable of the library."""

    def __init__(self, symbol: str, type: Type) -> None:
        self._symbol, self._type = symbol, type

    def _place(self, library: Library) -> Place:
        return Place(library.sfi.memory, library.sfi.domain.variable(self._symbol), self._type, 1)

    def __get__(self, library: Library | None, _: object = None) -> Got:
        return cast(Got, self if library is None else values.load(self._place(library)))

    def __set__(self, library: Library, value: Given) -> None:
        values.store(self._place(library), value)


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
