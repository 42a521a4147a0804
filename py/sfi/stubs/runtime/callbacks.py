"""Calls out of a domain, to Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sfi._targets import Arguments, General, Results
from sfi.stubs import abi, model
from sfi.stubs.abi import X87_COUNTS, classes
from sfi.stubs.model import Signature, Void
from sfi.stubs.runtime import values
from sfi.stubs.runtime.calls import CallContext, fetch, length_of
from sfi.stubs.runtime.frames import Incoming, Outgoing
from sfi.stubs.runtime.memory import Memory

if TYPE_CHECKING:
    from typing_extensions import Self


class Rest:
    """The last argument of a variadic callback. It is good until the callback returns."""

    def __init__(self, frame: Incoming) -> None:
        self._frame = frame

    def next(self, type: str) -> Any:
        """The next argument, which has this C type."""
        memory = self._frame.memory
        found = memory.resolver.type_named(type)
        passed = model.DOUBLE if found == model.FLOAT else found
        return values.decode(memory, passed, self._frame.take(passed))


def _arguments(frame: Incoming, signature: Signature) -> list[Any]:
    memory = frame.memory
    given = [
        values.decode(memory, each.type, frame.take(each.type)) for each in signature.parameters
    ]
    for index, each in enumerate(signature.parameters):
        is_copied = each.transfer.string or (
            each.transfer.length is not None and each.transfer.direction == "in"
        )
        is_sized = each.transfer.length is not None
        if isinstance(each.type, model.Pointer) and given[index] is not None:
            count = length_of(memory, signature, each.transfer, given)
            if is_copied:
                given[index] = fetch(memory, each.type.target, int(given[index]), count)
            elif is_sized:
                place = given[index]._sfi_place
                place.span(count)
                given[index] = values.refer(place._replace(length=count))
    return [*given, Rest(frame)] if signature.variadic else given


def host_function(
    session: CallContext, function: Callable[..., object], signature: Signature
) -> General:
    if obstacle := abi.obstacle(signature):
        raise TypeError(f"{signature.name}: {obstacle}")
    result, letters = signature.result, classes(signature.result)

    def run(registers: Arguments) -> Results:
        memory = session.memory
        frame = Incoming(memory, registers)
        room = int.from_bytes(frame.take(model.ULONG), "little") if letters == "M" else 0
        returned = function(*_arguments(frame, signature))
        if isinstance(result, Void):
            return Results()
        copy = values.encode(memory, result, returned)
        # Nothing says when the library has done with a pointer that it was given.
        memory.held.update(copy.kept.values())
        if letters == "M":
            memory.write(room, bytes(copy.data))
            return Results([room])
        if letters in X87_COUNTS:
            return Results(x87=bytes(copy.data))
        out = Outgoing()
        out.put(result, copy.data)
        return Results(out.integer, out.sse)

    return General(run)


class Callback:
    """A callable that the domain can call until `close`, the end of a `with`, or a reset."""

    def __init__(self, session: CallContext, function: Callable[..., object]) -> None:
        self._session = session
        self._function = function
        self._pointers: dict[tuple[Memory, Signature], int] | None = {}

    def pointer(self, session: CallContext, signature: Signature) -> int:
        if self._pointers is None or session is not self._session:
            raise ValueError("this callback is closed, or is another domain's")
        key = session.memory, signature
        pointers = self._pointers
        if key not in pointers:
            for old in [each for each in [*pointers] if not each[0].is_live]:
                pointers.pop(old, None)
            made = session.domain.add_callback(host_function(session, self._function, signature))
            if pointers.setdefault(key, made) != made:  # another thread was first
                session.domain.remove_callback(made)
            session.memory.callbacks.add(pointers[key])
        return pointers[key]

    def close(self) -> None:
        pointers, self._pointers = self._pointers or {}, None
        for (memory, _), pointer in pointers.items():
            if memory.is_live:
                memory.callbacks.discard(pointer)
                memory.domain.remove_callback(pointer)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
