"""Calls out of a domain, to Python."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any

from sfi._errors import BadRange, labelled
from sfi._native import Count, Place, Registers
from sfi._targets import Arguments, General, Results
from sfi.stubs import abi, model
from sfi.stubs.abi import X87_COUNTS, classes
from sfi.stubs.links.operands import Names
from sfi.stubs.model import Int, Interface, Parameter, Signature, Type, Void
from sfi.stubs.runtime import values
from sfi.stubs.runtime.calls import count_json
from sfi.stubs.runtime.memory import Context, Memory

if TYPE_CHECKING:
    from typing_extensions import Self

_NOTHING = Results()
_WORD = (1 << 64) - 1


class Incoming:
    """Arguments, in the order in which they are taken."""

    def __init__(self, memory: Memory, given: Arguments) -> None:
        self.memory, self._stack, self._cursor = memory, given.stack, abi.Cursor()
        self._registers = Registers(given.integer, given.sse)

    def take(self, type: Type) -> bytes:
        slots = self._cursor.next(type)
        if isinstance(slots, int):
            return self.memory.domain.read(self._stack + slots, type.size)
        return self._registers.take(slots)[: type.size]


class Rest:
    """The last argument of a variadic callback. It is good until the callback returns."""

    def __init__(self, frame: Incoming) -> None:
        self._frame = frame

    def next(self, type: str) -> Any:
        """The next argument, which has this C type."""
        memory = self._frame.memory
        found = memory.context().type_named(type)
        passed = model.DOUBLE if found == model.FLOAT else found
        return values.decode(memory, passed, self._frame.take(passed))


def _in_registers(type: Type, data: bytes) -> Results:
    """For a result that is neither in memory nor on the x87 stack."""
    # Clang's code counts on a narrow integer being extended.
    if isinstance(type, Int) and type.signed and data[-1] >= 0x80:
        data = data.ljust(8, b"\xff")
    slots = abi.Cursor().next(type)
    assert not isinstance(slots, int)
    return Results(*Registers.returning(slots, data))


def _ruled(signature: Signature) -> dict[int, Count | None]:
    """The position of each pointer that has a rule, with its length unless it is a string."""
    names = Names(Interface(), signature, tuple(range(len(signature.parameters))))
    rules = (each.transfer for each in signature.parameters)
    return {
        index: None if rule.length is None else Count(count_json(names, rule.length))
        for index, rule in enumerate(rules)
        if rule.has_length
    }


def _described(parameter: Parameter, length: Count | None, given: list[Any], place: Place) -> Any:
    """A pointer that has a rule becomes bytes, or an array."""
    if length is None:
        return place.read_text()
    count = length.evaluate([each & _WORD if isinstance(each, int) else 0 for each in given])
    if count is None:
        raise BadRange("its length is negative, overflows, or divides by zero")
    size = values.size_of(place, count)
    is_input = parameter.transfer.is_only_input
    return place.read(size) if is_input else place.cast(place.ctype, count).refer()


def _apply_rules(signature: Signature, ruled: dict[int, Count | None], given: list[Any]) -> None:
    for index, length in ruled.items():
        if given[index] is not None:
            each = signature.parameters[index]
            with labelled(f"{signature.name}: argument {each.name}"):
                given[index] = _described(each, length, given, given[index]._sfi_place)


def _through_ctypes(function: Callable[..., object], signature: Signature) -> Callable[..., object]:
    def call(*arguments: object) -> object:
        if any(isinstance(each, values.Reference) for each in arguments):
            raise TypeError(
                f"{signature.name}: ctypes cannot follow a pointer into a domain, so pass the"
                " Python function itself, with no CFUNCTYPE"
            )
        return function(*arguments)

    return call


def host_function(
    context: Callable[[], Context], function: Callable[..., object], signature: Signature
) -> General:
    if obstacle := abi.obstacle(signature):
        raise TypeError(f"{signature.name}: {obstacle}")
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        function = _through_ctypes(function, signature)
    result, letters = signature.result, classes(signature.result)
    label, types = f"{signature.name}: its result", [each.type for each in signature.parameters]
    naming, result_type = labelled(label), values.ctype_of(result)
    ruled = _ruled(signature)
    # Most callbacks need no frame: each argument is in the next integer register.
    is_simple = abi.is_all_words(signature) and len(types) <= abi.INTEGER_REGISTERS
    word_types = [*map(values.ctype_of, types)]

    def run(registers: Arguments) -> Results:
        memory, room = context().memory, 0
        if is_simple:
            given = [*map(Place.from_word, repeat(memory), word_types, registers.integer)]
        else:
            frame = Incoming(memory, registers)
            room = int.from_bytes(frame.take(model.ULONG), "little") if letters == "M" else 0
            given = [values.decode(memory, each, frame.take(each)) for each in types]
            if signature.variadic:
                given.append(Rest(frame))
        if ruled:
            _apply_rules(signature, ruled, given)
        returned = function(*given)
        if isinstance(result, Void):
            return _NOTHING
        with naming:
            if is_simple and isinstance(result, Int):
                return Results([Place.to_word(result_type, returned)])
            copy = values.encode(memory, result, returned, label)
        # Nothing says when the library has done with a pointer that it was given.
        memory.held.update(owner for _, owner in copy.keeper.kept if owner.original is None)
        data = copy.read(result.size)
        if letters == "M":
            memory.domain.write(room, data)
            return Results([room])
        return Results(x87=data) if letters in X87_COUNTS else _in_registers(result, data)

    return General(run)


class Callback:
    """A callable that the domain can call until `close`, the end of a `with`, or a reset."""

    def __init__(self, context: Callable[[], Context], function: Callable[..., object]) -> None:
        self._context = context
        self._function = function
        self._pointers: weakref.WeakKeyDictionary[Memory, dict[Signature, int]] | None
        self._pointers = weakref.WeakKeyDictionary()

    def pointer(self, memory: Memory, signature: Signature) -> int:
        if self._pointers is None or memory.context is not self._context:
            raise ValueError("this callback is closed, or is another domain's")
        pointers = self._pointers.setdefault(memory, {})
        if signature not in pointers:
            made = memory.domain.add_callback(
                host_function(self._context, self._function, signature)
            )
            if pointers.setdefault(signature, made) != made:  # another thread was first
                memory.domain.remove_callback(made)
            memory.callbacks.add(pointers[signature])
        return pointers[signature]

    def close(self) -> None:
        known, self._pointers = self._pointers, None
        for memory, pointers in [*known.items()] if known else []:
            # A reset may have removed them.
            with contextlib.suppress(BadRange):
                for pointer in pointers.values():
                    memory.callbacks.discard(pointer)
                    memory.domain.remove_callback(pointer)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
