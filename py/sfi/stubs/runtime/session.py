"""A library in its domain: the tools in the `sfi` attribute of each generated class."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, cast

from sfi import _native
from sfi._domain import Domain
from sfi._errors import Error, Fault, NotFound
from sfi._native import Module
from sfi._pool import Pool
from sfi._targets import Description, HostFunction, Link, as_link
from sfi.stubs import abi, model
from sfi.stubs.model import Function, Signature, Type
from sfi.stubs.runtime import values
from sfi.stubs.runtime.cached import cached_property
from sfi.stubs.runtime.callbacks import Callback, host_function
from sfi.stubs.runtime.calls import Typed
from sfi.stubs.runtime.copies import Retained
from sfi.stubs.runtime.memory import Allocation, Memory, located
from sfi.stubs.runtime.quick import bind
from sfi.stubs.runtime.values import Place, Reference

_TYPES: dict[str, Type] = {**model.SCALARS, "void": model.VOID, "bool": model.BOOL}
_TYPES |= {f"{'' if it.signed else 'u'}int{it.size * 8}_t": it for it in model.INTEGERS}
_TYPES |= {"unsigned": model.UINT, "long long": model.LONG, "ssize_t": model.LONG}
_TYPES |= {"size_t": model.ULONG, "unsigned long long": model.ULONG}
_TYPES |= {f"{name} int": it for name, it in _TYPES.items() if name.endswith(("short", "long"))}
_TYPES |= dict.fromkeys(("intptr_t", "ptrdiff_t", "off_t", "time_t"), model.LONG)
_TYPES |= {"uintptr_t": model.ULONG, "wchar_t": model.INT}


class Generated(Protocol):
    """What a session needs of the generated class that it belongs to."""

    sfi: Session
    _sfi_types: ClassVar[dict[str, Type]]
    _sfi_imports: ClassVar[dict[str, Signature]]
    _sfi_links: ClassVar[str]

    def __init__(self, module: Domain) -> None: ...


class Session:
    """A type is named as in C: `"int"`, `"z_stream"`, `"struct point"` or `"const char *"`."""

    domain: Domain
    memory: Memory
    retained: Retained

    def __init__(
        self, library: Generated, source: Module | Domain, options: dict[str, Any]
    ) -> None:
        self._class = type(library)
        self._types = _TYPES | library._sfi_types
        self._callbacks: dict[object, Callback] = {}
        if isinstance(source, Domain):
            self._restart(source, lambda: None)
            return
        session = self

        class TrackedDomain(Domain):
            def reset(self) -> None:
                session._restart(self, super().reset)

        imports = options.pop("imports", None) or {}
        typed = {name: self._typed(name, function) for name, function in imports.items()}
        TrackedDomain(source, imports=typed, **options)

    def _typed(self, name: str, function: HostFunction) -> HostFunction:
        """Gives a Python callable the types that the header declares for the import."""
        signature = self._class._sfi_imports.get(name)
        if signature is None or not callable(function):
            return function
        if as_link(function) is None:
            return host_function(self, function, signature)
        types = [signature.result, *(each.type for each in signature.parameters)]
        takes_integers = abi.is_all_words(signature) and not any(map(model.holds_pointers, types))
        if isinstance(getattr(function, "__self__", None), _native.Function) and not takes_integers:
            raise TypeError(
                f"the import {name} passes more than integers, so it needs another domain's"
                " function from `sfi.load` or generated stubs"
            )
        return function

    @cached_property
    def description(self) -> Description:
        """How the library's functions pass between domains."""
        if not self._class._sfi_links:
            raise Error("these stubs describe no calls between domains; run sfi-stubs again")
        return Description(self._class._sfi_links)

    def link_all(self, caller: Module) -> dict[str, Link]:
        """For `imports`: links each import of `caller` that is one of this library's functions."""
        return self.description.link_all(self.domain, caller)

    def rebind(self, name: str, function: HostFunction) -> None:
        """Makes an import lead to a callable, typed from the header, or to another domain."""
        self.domain.rebind(name, self._typed(name, function))

    @contextlib.contextmanager
    def lease(self, pool: Pool, origin: str | bytes) -> Iterator[Any]:
        """The same library in the pool's domain for `origin`. Its pointers end with the block."""
        with pool.get(self.domain.module, origin) as domain:
            library = self._class(domain)
            try:
                yield library
            finally:
                library.sfi._leave()
                # So that nothing refers to the domain, and the pool can use it again.
                vars(library).clear()

    def _leave(self) -> None:
        with contextlib.suppress(Error):
            for pointer in self.memory.callbacks.copy():
                self.domain.remove_callback(pointer)
        self.retained.release()
        with contextlib.suppress(Error):
            self.memory.collect()
        self._end()
        del self.domain

    def _end(self) -> None:
        self.memory.end()
        self.retained.release()
        self._callbacks.clear()

    def _restart(self, domain: Domain, reset: Callable[[], None]) -> None:
        # The module's start-up code may call an import, which needs the new memory.
        fresh = Memory(self, domain)
        earlier = (self.memory, self.retained) if hasattr(self, "memory") else None
        self.domain, self.memory, self.retained = domain, fresh, Retained(fresh)
        try:
            reset()
        except Error as error:
            if earlier is not None and not isinstance(error, Fault):
                self.memory, self.retained = earlier
            raise
        finally:
            if earlier is not None and self.memory is fresh:
                earlier[0].end()
                self._callbacks.clear()

    def reset(self) -> None:
        """Starts the library afresh. Earlier pointers, structs and callbacks stop working.

        It fails while a `buffer` or a `view` is alive, so release those first.
        """
        if type(self.domain) is Domain:  # a pool's, which tells nobody of a reset
            self._restart(self.domain, self.domain.reset)
        else:
            self.domain.reset()

    def close(self) -> None:
        """Frees the domain now."""
        self.domain.close()
        self._end()

    def new(self, type: str, content: object = 1) -> Any:
        """Allocates a number of zeroed elements, or a copy of a sequence or a buffer."""
        element = self.type_named(type)
        step = model.step_of(element)
        if not step:
            raise TypeError(f"the size of {type} is not known")
        if isinstance(content, int):
            count = content
        elif (view := values.as_buffer(element, content)) is not None:
            count = -(-view.nbytes // step) + (element == model.CHAR)
        else:
            count = len(cast(Any, content))
        owner = self.memory.zeroed(count * step, element.align)
        place = Place(self.memory, owner.address, element, count, owner)
        if not isinstance(content, int):
            values.fill(place, content)
        return values.refer(place)

    def buffer(self, size: int) -> memoryview:
        """Allocates zeroed bytes. Passing them, a slice, or a numpy array over them copies nothing."""
        owner = self.memory.zeroed(size, 1)
        return self.memory.view(owner.address, size, owner)

    def callback(self, function: Callable[..., object]) -> Callback:
        """Wraps a callable so that it can be withdrawn. A plain one stays until a reset."""
        return Callback(self, function)

    def cast(self, type: str, value: Reference | memoryview | int | None) -> Any:
        """Gives a pointer or an address another pointer type."""
        pointer = self.type_named(type)
        if not isinstance(pointer, model.Pointer):
            raise TypeError(f"{type} is not a pointer type")
        return self.pointer_to(pointer.target, value)

    def typed(self, type: str, value: object) -> Typed:
        """For a variadic function. A bare int is a long, a float a double, and the rest pointers."""
        return Typed(self.type_named(type), value)

    def sizeof(self, type: str) -> int:
        return self.type_named(type).size

    def keep(self, value: Reference | memoryview) -> None:
        """Keeps an allocation until `free` or a reset, for a library that holds on to it."""
        self.memory.held.add(self._owner(value))

    def give(self, value: Reference | memoryview) -> Any:
        """Returns a pointer to an allocation that is now the library's to free."""
        owner = self._owner(value)
        pointer = self.pointer_to(model.VOID, owner.block)
        self.memory.held.update(owner.kept.values())
        owner.block = 0
        return pointer

    def free(self, value: Reference | memoryview) -> None:
        """Frees an allocation now, or a block that the library got from `malloc`."""
        if isinstance(value, Reference) and value._sfi_place.owner is None:
            self.domain.free(values.lasting(self.memory, model.VOID, value).address)
            return
        owner = self._owner(value)
        self.memory.held.discard(owner)
        owner.free()

    def _owner(self, value: Reference | memoryview) -> Allocation:
        is_foreign = isinstance(value, memoryview) and not located(self.memory, value)
        owner = None if is_foreign else values.lasting(self.memory, model.VOID, value).owner
        if owner is None:
            raise TypeError("this did not come from `new` or `buffer`")
        return owner

    # The rest serves the stubs.

    def type_named(self, name: str) -> Type:
        words = re.sub(r"\b(const|struct|union)\b|\*", " ", name).split()
        if (type := self._types.get(" ".join(words))) is None:
            raise NotFound(f"the library has no type named {name!r}")
        for _ in range(name.count("*")):
            type = model.Pointer(type)
        return type

    def pointer_to(self, target: Type, value: object) -> Any:
        if isinstance(value, int):
            place = Place(self.memory, value % (1 << 64), target)
        else:
            place = values.lasting(self.memory, model.VOID, value)
        return values.refer(place._replace(type=target, length=None)) if place.address else None

    def callback_pointer(self, function: Callable[..., object], signature: Signature) -> int:
        if not isinstance(function, Callback):
            # Each `object.method` is a new object, but they are equal.
            owner = getattr(function, "__self__", None)
            key = id(function) if owner is None else function
            function = self._callbacks.setdefault(key, Callback(self, function))
        return function.pointer(self, signature)

    def function_at(self, address: int, signature: Signature) -> Callable[..., Any]:
        return bind(self, Function(signature.name, "", signature), address)
