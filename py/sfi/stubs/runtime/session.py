"""A library in its domain: the tools in the `sfi` attribute of each generated class."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, cast

from sfi import _native
from sfi._domain import Domain
from sfi._errors import Busy, Error, Fault, NotFound
from sfi._native import Module, Place
from sfi._pool import Pool
from sfi._targets import Description, HostFunction, Link, as_link
from sfi.stubs import abi, model
from sfi.stubs.model import Function, Signature, Type
from sfi.stubs.runtime import values
from sfi.stubs.runtime.cached import cached_property
from sfi.stubs.runtime.callbacks import Callback, host_function
from sfi.stubs.runtime.calls import Typed, bind
from sfi.stubs.runtime.host_objects import as_buffer
from sfi.stubs.runtime.memory import Allocation, Memory
from sfi.stubs.runtime.values import Reference, ctype_of
from sfi.stubs.type_names import type_named


class Generated(Protocol):
    """What a session needs of the generated class that it belongs to."""

    sfi: Session
    _sfi_types: ClassVar[dict[str, Type]]
    _sfi_imports: ClassVar[dict[str, Signature]]
    _sfi_links: ClassVar[str]

    def __init__(self, module: Domain) -> None: ...


@functools.lru_cache(maxsize=1024)
def _type_named(library: Any, name: str) -> Type:
    if (type := type_named(name, library._sfi_types)) is None:
        raise NotFound(f"the library has no type named {name!r}")
    return type


class _WeakSession:
    """For what the domain has, such as its callbacks. Were it strong, no library would be freed at once."""

    def __init__(self, session: Session) -> None:
        self._session, self._class = weakref.ref(session), session._class
        self.domain: Callable[[], Domain | None] = lambda: None

    def __call__(self) -> Session:
        """A pointer or the domain itself may outlive its library, and then gets a new session."""
        if (session := self._session()) is not None:
            return session
        if (domain := self.domain()) is None:
            raise Error("the library has been freed")
        return Session(self._class, domain, {})


def _clear_tracebacks() -> None:
    """Drops the variables of the calls that the exceptions being handled have ended."""
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Session(_native.Attachment):
    """A type is named as in C: `"int"`, `"z_stream"`, `"struct point"` or `"const char *"`."""

    def __init__(
        self, library: type[Generated], source: Module | Domain, options: dict[str, Any]
    ) -> None:
        self._class = library
        self._weak = _WeakSession(self)
        if isinstance(source, Domain):
            domain = source
        else:
            imports = options.pop("imports", None) or {}
            typed = {name: self._typed(name, function) for name, function in imports.items()}
            domain = Domain._unstarted(source, imports=typed, **options)
        self._weak.domain = weakref.ref(domain)
        self._attach(domain)
        # The module's start-up code may call an import, which needs this session.
        if domain is not source:
            domain.reset()

    def __del__(self) -> None:
        if (memory := self._last_memory) is not None:
            with contextlib.suppress(Error):
                _native.release_lists(memory)

    def _new_memory(self) -> Memory:
        return Memory(self.domain, self._weak)

    def _typed(self, name: str, function: HostFunction) -> HostFunction:
        """Gives a Python callable the types that the header declares for the import."""
        signature = self._class._sfi_imports.get(name)
        if signature is None or not callable(function):
            return function
        if as_link(function) is None:
            return host_function(self._weak, function, signature)
        types = [signature.result, *(each.type for each in signature.parameters)]
        takes_integers = abi.is_all_words(signature) and not any(map(model.holds_pointers, types))
        owner = getattr(function, "__self__", None)
        is_stub_of_integers = (
            isinstance(owner, _native.Stub) and owner.described.takes_only_integers
        )
        if (isinstance(owner, _native.Function) or is_stub_of_integers) and not takes_integers:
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
        if (memory := self._last_memory) is not None:
            with contextlib.suppress(Error):
                for pointer in memory.callbacks.copy():
                    self.domain.remove_callback(pointer)
            with contextlib.suppress(Error):
                _native.release_lists(memory)
                memory.collect()
        self._attach(None)

    def reset(self) -> None:
        """Starts the library afresh. Earlier pointers, structs and callbacks stop working.

        A `buffer` or a `view` that is alive prevents that. After a fault, those are released.
        """
        domain, memory = self.domain, self._last_memory
        for let_go in (_clear_tracebacks, memory.release_views, None) if memory else (None,):
            try:
                domain.reset()
                break
            except Error as error:
                if let_go is None or isinstance(error, Fault) or not domain.needs_reset:
                    raise
            let_go()
        # This ends the old one, and so lets go of what it held.
        _ = self.memory

    def close(self) -> None:
        """Frees the domain now."""
        is_busy = False
        try:
            self.domain.close()
        except Busy:
            is_busy = True
            raise
        finally:
            # After any other error it has closed all the same.
            if not is_busy:
                self._attach(self.domain)

    def new(self, type: str, content: object = 1) -> Any:
        """Allocates a number of zeroed elements, or a copy of a sequence or a buffer."""
        element = self.type_named(type)
        step = model.step_of(element)
        if not step:
            raise TypeError(f"the size of {type} is not known")
        if isinstance(content, int):
            count = content
        elif (view := as_buffer(element, content)) is not None:
            count = -(-view.nbytes // step) + (element == model.CHAR)
        else:
            count = len(cast(Any, content))
        memory = self.memory
        owner = memory.allocate(count * step, element.align)
        place = Place(memory, owner.address, ctype_of(element), count, owner)
        if not isinstance(content, int):
            values.fill(place, content, f"an element of {type}")
        return place.refer()

    def buffer(self, size: int) -> memoryview:
        """Allocates zeroed bytes. Passing them, a slice, or a numpy array over them copies nothing."""
        owner = self.memory.allocate(size, 1)
        return self.memory.view(owner.address, size, owner)

    def callback(self, function: Callable[..., object]) -> Callback:
        """Wraps a callable so that it can be withdrawn. A plain one stays until a reset."""
        return Callback(self._weak, function)

    def cast(self, type: str, value: object) -> Any:
        """Gives a pointer, a buffer or an address another pointer type."""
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
        self.memory.held.update(kept for _, kept in owner.kept)
        return self.pointer_to(model.VOID, owner.give_up())

    def free(self, value: Reference | memoryview | bytes) -> None:
        """Frees an allocation now, or a block that the library got from `malloc`."""
        place = self._place(value)
        if place.owner is None and not isinstance(value, memoryview):
            self.domain.free(place.address)
            return
        owner = self._owner(value)
        self.memory.held.discard(owner)
        owner.free()

    def _place(self, value: object) -> Place:
        return Place.of(self.memory, ctype_of(model.VOID), value, "a cast")

    def _owner(self, value: object) -> Allocation:
        owner = self._place(value).owner
        if not isinstance(owner, Allocation):
            raise TypeError("this did not come from `new` or `buffer`")
        return owner

    # The rest serves the stubs.

    def type_named(self, name: str) -> Type:
        return _type_named(cast(Any, self._class), name)

    def pointer_to(self, target: Type, value: object) -> Any:
        if isinstance(value, int):
            place = Place(self.memory, value % (1 << 64), ctype_of(target))
        else:
            place = self._place(value).cast(ctype_of(target))
        return place.refer() if place.address else None

    def callback_pointer(self, function: Callable[..., object], signature: Signature) -> int:
        if not isinstance(function, Callback):
            # Each `object.method` is a new object, but they are equal.
            owner = getattr(function, "__self__", None)
            key = id(function) if owner is None else function
            known = self.memory.callables
            function = known.get(key) or known.setdefault(key, self.callback(function))
        return cast(Callback, function).pointer(self.memory, signature)

    def function_at(self, address: int, signature: Signature) -> Callable[..., Any]:
        return bind(self, Function(signature.name, "", signature), address)
