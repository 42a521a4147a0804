"""The memory that Python's pointers and structs refer to."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from sfi import _native
from sfi._domain import Domain
from sfi._errors import BadRange, Error
from sfi.stubs.model import Signature, Type
from sfi.stubs.runtime import host_objects

if TYPE_CHECKING:
    from typing_extensions import Self

DOMAIN_SIZE = 1 << 32
_MALLOC_ALIGNMENT = 16
_ZEROS = memoryview(bytes(1 << 16))


class Context(Protocol):
    """What values in a domain need of their library: its types, and function pointers both ways."""

    @property
    def memory(self) -> Memory: ...

    def type_named(self, name: str) -> Type: ...

    def callback(self, function: Callable[..., object]) -> Any: ...

    def function_at(self, address: int, signature: Signature) -> Callable[..., Any]: ...

    def callback_pointer(self, function: Callable[..., object], signature: Signature) -> int: ...


class Text(bytes):
    """A string from a library. While the library still has it, it goes back as that very pointer."""

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (self[:],)


class Allocation(_native.Owner):
    """A block from the module's `malloc`, freed when Python has no more use for it."""

    __slots__ = ("_garbage", "block")
    _garbage: list[int]
    block: int

    def __new__(cls, garbage: list[int], block: int, address: int, size: int) -> Self:
        self = super().__new__(cls, address, size)
        self._garbage, self.block = garbage, block
        return self

    def give_up(self) -> int:
        """Returns the block, or 0 if it has gone already."""
        block, self.block = self.block, 0
        self.mark_freed()
        return block

    def free(self) -> None:
        # Only listed here: the collector may run while another thread is in the domain.
        if block := self.give_up():
            self._garbage.append(block)

    __del__ = free


class Memory(_native.Memory):
    """A domain's memory, from one reset to the next. Native code calls the methods that it lacks."""

    Text = Text
    parent_of = staticmethod(host_objects.parent_of)

    def __new__(cls, domain: Domain, context: Callable[[], Context]) -> Self:
        return super().__new__(cls, domain)

    def __init__(self, domain: Domain, context: Callable[[], Context]) -> None:
        self.context = context
        self.held: set[_native.Owner] = set()
        """What the library may use until the next reset."""
        self.callables: dict[object, Any] = {}
        """The callback for each plain callable that has been passed."""
        self.callbacks: set[int] = set()
        """The function pointers that the stubs have made."""
        _ALL[id(self)] = self
        self._garbage: list[int] = []
        self._views: weakref.WeakValueDictionary[int, memoryview] = weakref.WeakValueDictionary()

    def end(self) -> None:
        super().end()
        self.held.clear()
        self.callables.clear()

    def hold(self, owner: _native.Owner | None) -> None:
        if owner is not None:
            self.held.add(owner)

    def brief_callback(self, function: Callable[..., object]) -> Any:
        return self.context().callback(function)

    def view(self, address: int, size: int, owner: _native.Owner | None) -> memoryview:
        """The view, and any view or array made from it, keeps `owner` alive."""
        pinned = self.domain.view(address, checked_size(size))
        holder: Any = (ctypes.c_ubyte * size).from_buffer(pinned)
        holder.sfi_tenant, holder.sfi_owner = self.tenant, owner
        view = memoryview(holder).cast("B") if size else memoryview(bytearray())
        self._views[id(view)] = view
        return view

    def release_views(self) -> None:
        for view in [*self._views.values()]:
            with contextlib.suppress(BufferError):
                view.release()

    def owner_of(self, view: object) -> _native.Owner | None:
        """For a buffer that was made from a `view`."""
        while view is not None and not hasattr(view, "sfi_tenant"):
            view = view.obj if isinstance(view, memoryview) else self.parent_of(view)
        holder: Any = view
        return holder.sfi_owner if holder is not None and holder.sfi_tenant == self.tenant else None

    def collect(self) -> None:
        # Another thread may take the last block first.
        with contextlib.suppress(IndexError):
            while self._garbage:
                self.domain.free(self._garbage.pop())

    def allocate(self, size: int, align: int) -> Allocation:
        """Zeroed."""
        slack, domain = align if align > _MALLOC_ALIGNMENT else 0, self.domain
        self.collect()
        block = domain.allocate(checked_size(max(checked_size(size), 1) + slack))
        owner = Allocation(self._garbage, block, block + (-block % align if slack else 0), size)
        for done in range(0, size, len(_ZEROS)):
            domain.write(owner.address + done, _ZEROS[: size - done])
        return owner


def _sweep_all(phase: str, collection: dict[str, int]) -> None:
    """Nothing tells of the death of a `bytes` or a `bytearray`, and no later call may come to look."""
    if (phase, collection["generation"]) == ("start", 2):
        for memory in [each() for each in _ALL.valuerefs()]:
            with contextlib.suppress(Error):
                if memory is not None:
                    memory.sweep()


_ALL: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()
gc.callbacks.append(_sweep_all)


def checked_size(size: int) -> int:
    if not 0 <= size < DOMAIN_SIZE:
        raise BadRange(f"{size} bytes do not fit a domain")
    return size
