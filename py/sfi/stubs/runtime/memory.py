"""The memory that Python's pointers and structs refer to."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, Protocol

from sfi._domain import Domain
from sfi._errors import BadRange
from sfi.stubs.model import Signature, Type

DOMAIN_SIZE = 1 << 32
_MALLOC_ALIGNMENT = 16
_ZEROS = memoryview(bytes(1 << 16))


class Resolver(Protocol):
    """What values in a domain need of their library: its types, and function pointers both ways."""

    def type_named(self, name: str) -> Type: ...

    def function_at(self, address: int, signature: Signature) -> Callable[..., Any]: ...

    def callback_pointer(self, function: Callable[..., object], signature: Signature) -> int: ...


class Memory:
    """A domain's memory, from one reset to the next."""

    def __init__(self, resolver: Resolver, domain: Domain) -> None:
        self.resolver = resolver
        self.kept: dict[int, Allocation] = {}
        """What pointers in the library's own memory refer to, by the address of the pointer."""
        self.held: set[Allocation] = set()
        """What the library may use until the next reset."""
        self.garbage: list[int] = []
        self.callbacks: set[int] = set()
        """The function pointers that the stubs have made."""
        self._domain: Domain | None = domain

    @property
    def is_live(self) -> bool:
        return self._domain is not None

    def end(self) -> None:
        self._domain = None

    @property
    def domain(self) -> Domain:
        if self._domain is None:
            raise BadRange(
                "this points into the domain as it was before a reset, or in a past lease"
            )
        return self._domain

    def read(self, address: int, size: int) -> bytes:
        return self.domain.read(*checked(address, size))

    def write(self, address: int, data: bytes | memoryview) -> None:
        self.domain.write(checked(address, 0)[0], data)

    def view(self, address: int, size: int, owner: Allocation | None) -> memoryview:
        """The view, and any view or array made from it, keeps `owner` alive."""
        pinned = self.domain.view(*checked(address, size))
        holder: Any = (ctypes.c_ubyte * size).from_buffer(pinned)
        holder.sfi_memory, holder.sfi_owner = self, owner
        return memoryview(holder).cast("B") if size else memoryview(bytearray())

    def collect(self) -> None:
        # Another thread may take the last block first.
        with contextlib.suppress(IndexError):
            while self.garbage:
                self.domain.free(self.garbage.pop())

    def allocate(self, size: int, align: int = 1) -> Allocation:
        slack = align if align > _MALLOC_ALIGNMENT else 0
        self.collect()
        block = self.domain.allocate(checked(0, max(size, 1) + slack)[1])
        return Allocation(self, block, block + (-block % align if slack else 0), size)

    def zeroed(self, size: int, align: int) -> Allocation:
        owner = self.allocate(size, align)
        for done in range(0, size, len(_ZEROS)):
            self.write(owner.address + done, _ZEROS[: size - done])
        return owner


class Copy:
    """A struct that came by value. It is on the host's side, where the domain cannot change it."""

    def __init__(self, origin: Memory, data: bytes) -> None:
        self.origin = origin
        self.data = bytearray(data)
        self.kept: dict[int, Allocation] = {}

    def read(self, address: int, size: int) -> bytes:
        if not 0 <= address <= address + size <= len(self.data):
            raise BadRange("this is past the end of a struct that was passed by value")
        return bytes(self.data[address : address + size])

    def write(self, address: int, data: bytes | memoryview) -> None:
        self.data[address : address + len(self.read(address, len(data)))] = data


class Allocation:
    """A block from the module's `malloc`, freed when Python has no more use for it."""

    __slots__ = ("address", "block", "kept", "memory", "size")

    def __init__(self, memory: Memory, block: int, address: int, size: int) -> None:
        self.memory, self.block, self.address, self.size = memory, block, address, size
        self.kept: dict[int, Allocation] = {}

    def holds(self, address: int) -> bool:
        return self.address <= address <= self.address + self.size

    def free(self) -> None:
        # Only listed here: the collector may run while another thread is in the domain.
        if self.block:
            self.memory.garbage.append(self.block)
            self.block = 0

    __del__ = free


def checked(address: int, size: int) -> tuple[int, int]:
    if not 0 <= size < DOMAIN_SIZE or not 0 <= address < 1 << 64:
        raise BadRange(f"{size} bytes at {address:#x} do not fit a domain")
    return address, size


def located(memory: Memory, view: memoryview) -> tuple[int, Allocation | None] | None:
    """The address and owner of a buffer that is already in the domain."""
    base: Any = view.obj
    while base is not None and not hasattr(base, "sfi_memory"):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    if base is None or base.sfi_memory is not memory:
        return None
    if view.readonly or not view.c_contiguous or not view.nbytes:
        return None
    return ctypes.addressof(ctypes.c_char.from_buffer(view)), base.sfi_owner
