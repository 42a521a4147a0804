"""Defences for copied arguments, as a header says neither how much is used nor for how long."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
import sys
import threading
import weakref
from collections.abc import Sequence

from sfi._errors import BadRange, OutOfMemory
from sfi.stubs.model import Function, Pointer, Record, Signature, Void
from sfi.stubs.runtime.memory import Allocation, Memory

CANARY = b"\0" + bytes(range(0xE1, 0xF0))
"""It follows each copy, to end a string and to show a write past the end."""

_SWEEP_AFTER = 4 << 20
_LEAST_WEIGHT = 1 << 10
_SETTING_UP = {"attach", "create", "init", "initialize", "open", "set", "setup"}
_MOST_OBJECTS, _OBJECT_SIZE, _PAGE_SIZE = 48, 512, 4096


def may_keep(signature: Signature) -> bool:
    """Whether it is given an object to keep a pointer in, makes one, or works only by its effects."""
    return isinstance(signature.result, Void | Pointer) or any(
        isinstance(each.type, Pointer) and isinstance(each.type.target, Record | Pointer)
        for each in signature.parameters
    )


def may_adopt(function: Function) -> bool:
    """Whether it looks like one that makes or sets up an object, perhaps around a buffer."""
    result = function.signature.result
    words = {each.lower() for each in re.findall("[A-Z]?[a-z]+", function.name)}
    is_maker = isinstance(result, Pointer) and isinstance(result.target, Record | Void)
    return is_maker or (may_keep(function.signature) and bool(words & _SETTING_UP))


def _words(memory: Memory, start: int) -> Sequence[int]:
    """The start of an object. Its size is not known, and the next page may not be there."""
    for size in (_OBJECT_SIZE, min(_OBJECT_SIZE, -start % _PAGE_SIZE)):
        with contextlib.suppress(BadRange):
            return struct.unpack_from(f"<{size // 8}Q", memory.read(start, size))
    return ()


def is_reachable(memory: Memory, roots: list[int], address: int) -> bool:
    """Searches the objects nearest to `roots` for a pointer."""
    pending = [*filter(None, roots)]
    seen = set(pending)
    for start in itertools.islice(pending, _MOST_OBJECTS):
        for word in _words(memory, start):
            if word == address:
                return True
            if word >> 32 == address >> 32 and word % 8 == 0 and word not in seen:
                seen.add(word)
                pending.append(word)
    return False


def _references(entry: tuple[object, object]) -> int:
    return sys.getrefcount(entry[0])


class Retained:
    """Copies that last as long as their originals, which is what C asks of a caller.

    `bytes` and `str` have no weak references, so a sweep looks for what is held only here.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._entries: dict[int, tuple[object, Allocation]] = {}
        self._orphans: list[Allocation] = []
        """They get until the next sweep, as a temporary is often used by the calls that follow."""
        self._allowance = _SWEEP_AFTER
        self._lock = threading.RLock()
        _ALL.add(self)

    def unlock_in_child(self) -> None:
        """Its tables are sound between any two steps, so only the lock has to be replaced."""
        self._lock = threading.RLock()

    def room(self, original: object, size: int, align: int) -> Allocation:
        entry = self._entries.get(id(original))
        if entry is not None and entry[1].size == size and entry[1].address % align == 0:
            return entry[1]
        return self.fresh_room(original, size, align)

    def fresh_room(self, original: object, size: int, align: int) -> Allocation:
        with self._lock:
            return self._add(original, size, align)

    def _add(self, original: object, size: int, align: int) -> Allocation:
        if (entry := self._entries.get(id(original))) is not None:
            nobody = object()
            self._entries[id(nobody)] = nobody, entry[1]
        self._allowance -= size + _LEAST_WEIGHT
        if self._allowance < 0:
            self._sweep()
        try:
            copy = self._memory.allocate(size, align)
        except OutOfMemory:
            self._sweep()
            self._orphans = []
            copy = self._memory.allocate(size, align)
        self._entries[id(original)] = original, copy
        return copy

    def release(self) -> None:
        self._entries, self._orphans = {}, []

    def _sweep(self) -> None:
        alone = _references((object(), None))
        unused = [key for key, entry in self._entries.items() if _references(entry) <= alone]
        self._orphans = [self._entries.pop(key)[1] for key in unused]
        self._allowance = max(_SWEEP_AFTER, len(self._entries) * _LEAST_WEIGHT)


def _unlock_all() -> None:
    for each in _ALL:
        each.unlock_in_child()


_ALL: weakref.WeakSet[Retained] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_all)
