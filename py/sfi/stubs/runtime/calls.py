"""Calls into a domain: what is copied in, the call, and what is copied out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Number, Real
from typing import Any, NamedTuple, NoReturn, Protocol

from sfi import _native
from sfi._domain import Domain
from sfi._errors import BadRange
from sfi._targets import Description
from sfi.stubs import abi, model
from sfi.stubs.abi import X87_COUNTS, classes
from sfi.stubs.lengths import likely_bounds
from sfi.stubs.model import Function, Int, Parameter, Record, Signature, Transfer, Type
from sfi.stubs.runtime import values
from sfi.stubs.runtime.copies import CANARY, Retained, is_reachable, may_adopt, may_keep
from sfi.stubs.runtime.frames import Incoming, Outgoing
from sfi.stubs.runtime.memory import Allocation, Copy, Memory, checked, located
from sfi.stubs.runtime.numbers import in_range
from sfi.stubs.runtime.values import Place, Reference

_WORD = (1 << 64) - 1


class CallContext(Protocol):
    """What calls in either direction need of a library's session. A reset replaces its memory."""

    domain: Domain
    memory: Memory
    retained: Retained

    @property
    def description(self) -> Description: ...

    def callback(self, function: Callable[..., object]) -> Any: ...


class Typed(NamedTuple):
    """An argument of a variadic function, with its C type."""

    type: Type
    value: object


def _promoted(value: object) -> Typed:
    if isinstance(value, Typed):
        if isinstance(value.type, Int) and value.type.size < 4:
            return Typed(model.INT, in_range(value.type, value.value))
        return Typed(model.DOUBLE, value.value) if value.type == model.FLOAT else value
    # numpy's numbers are buffers too.
    if isinstance(value, Integral):
        return Typed(model.LONG if int(value) < 0 else model.ULONG, value)
    return Typed(model.DOUBLE if isinstance(value, Real) else model.Pointer(model.VOID), value)


class Call:
    """The copies and callbacks that last for one call."""

    def __init__(self, memory: Memory, stub: Stub) -> None:
        self.memory, self.stub = memory, stub
        self.sizes: dict[str, int] = {}
        """Of each copy, by its parameter's name."""
        self._structs: list[Place] = []
        self.untouched: list[tuple[Parameter, int]] = []
        """The copies of writable buffers that the library may be saving for later."""
        self.owners: list[Allocation] = []
        self.afterwards: list[Callable[[], object]] = []
        self.always: list[Callable[[], object]] = []
        self._copies: dict[int, tuple[Allocation, int, object]] = {}

    def pointer(self, parameter: Parameter, target: Type, value: Any, count: int | None) -> int:
        transfer, memory = parameter.transfer, self.memory
        is_brief = transfer.kept is False and isinstance(target, Signature)
        if is_brief and callable(value) and not isinstance(value, Reference):
            value = self.stub.session.callback(value)
            self.always.append(value.close)
        place = values.in_domain(memory, target, value)
        if place is None and transfer.kept:
            place = values.lasting(memory, target, value)
        if place is None:
            return self._copied(parameter, target, value, count)
        if (
            place.address
            and isinstance(target, Record)
            and self.stub.signature.result == model.VOID
        ):
            self._structs.append(place._replace(type=target))
        if count is not None and place.address:
            size = checked(0, count * model.step_of(target))[1]
            if place.length is not None and size > place.length * place.step:
                raise BadRange(
                    f"its length is {size} bytes, and it has {place.length * place.step}"
                )
            memory.read(place.address + size - 1, size > 0)
        if place.owner is not None:
            self.owners.append(place.owner)
            if transfer.kept:
                memory.held.add(place.owner)
        return place.address

    def _copied(self, parameter: Parameter, target: Type, value: Any, count: int | None) -> int:
        transfer = parameter.transfer
        step = model.step_of(target)
        if isinstance(value, list | tuple):
            return self._sequence(parameter, target, value, count)
        if isinstance(value, Reference) and isinstance(value._sfi_place.memory, Copy):
            address, size = value._sfi_place.span(None)
            value = memoryview(value._sfi_place.memory.data)[address : address + size]
            target = model.VOID
        if transfer.string and isinstance(value, str) and "\0" in value:
            raise ValueError("a C string cannot hold a zero")
        view = values.as_buffer(target, value)
        if view is None:
            hint = "; for an address, use `sfi.cast` of the library" if type(value) is int else ""
            raise TypeError(
                f"a pointer to {values.describe(target)} cannot be {type(value).__name__}{hint}"
            )
        is_text = target == model.CHAR and isinstance(value, str | bytes)
        if is_text and isinstance(transfer.length, int) and transfer.length == view.nbytes + 1:
            view = memoryview(view.tobytes() + b"\0")
        size = view.nbytes if count is None else checked(0, count * step)[1]
        if size > view.nbytes or (count is None and 0 < size < step):
            raise BadRange(f"it needs {max(size, step)} bytes, and has {view.nbytes}")
        if found := located(self.memory, view):
            self.owners += filter(None, found[1:])
            return found[0]
        is_output = transfer.direction != "in" and not view.readonly
        if transfer.direction in ("out", "inout") and view.readonly:
            raise TypeError("it is output, so it needs a writable buffer")
        if is_output and not view.c_contiguous:
            raise TypeError("a buffer that may be written to must be contiguous, in C's order")

        # One object passed twice is one copy, as the library may work in place.
        copy, copied, _ = self._copies.get(id(value), (None, 0, None))
        if copy is None or copied < size:
            room = size + len(CANARY)
            if transfer.direction == "out":
                copy = self.memory.zeroed(room, target.align)
            else:
                if self.stub.may_keep and transfer.kept is None and count is None:
                    copy = self.stub.retain(value, room, target.align)
                else:
                    copy = self.memory.allocate(room, target.align)
                values.copy_in(copy, view, size)
                self._copies[id(value)] = copy, size, value
        self._set_canary(parameter, copy)
        self.sizes[parameter.name] = size
        if not transfer.is_only_input and size:
            self.afterwards.append(lambda: self._copy_out(parameter, copy.address, size, view))
        return copy.address

    def _set_canary(self, parameter: Parameter, copy: Allocation) -> None:
        end = copy.address + copy.size - len(CANARY)
        self.memory.write(end, CANARY)
        self.owners.append(copy)
        if parameter.transfer.direction != "in":
            self.afterwards.append(lambda: self._check_canary(parameter, end))

    def _check_canary(self, parameter: Parameter, address: int) -> None:
        if self.memory.read(address, len(CANARY)) != CANARY:
            self.stub.refuse_overrun(parameter)

    def _copy_out(self, parameter: Parameter, address: int, size: int, view: memoryview) -> None:
        pointer = address.to_bytes(8, "little")
        is_held = parameter.transfer.kept is None and any(
            pointer in self.memory.read(each.address, each.type.size) for each in self._structs
        )
        if view.readonly:
            if self.memory.read(address, size) != view.tobytes()[:size]:
                self.stub.refuse_write(parameter)
        elif is_held and self.memory.read(address, size) == view.tobytes()[:size]:
            raise TypeError(
                f"{self.stub.naming(parameter)}: the library kept it for later, so it needs"
                " a pointer into the domain, as from `sfi.buffer` of the library"
            )
        else:
            transfer = parameter.transfer
            is_suspect = self.stub.may_adopt and transfer.kept is None and not transfer.has_length
            if is_suspect and self.memory.read(address, size) == view.tobytes()[:size]:
                self.untouched.append((parameter, address))
            self.memory.domain._read_into(address, view.cast("B")[:size])

    def _sequence(self, parameter: Parameter, target: Type, items: Any, count: int | None) -> int:
        transfer = parameter.transfer
        if count is not None and not 0 <= count <= len(items):
            raise BadRange(f"its length is {count}, and it has {len(items)} elements")
        if transfer.direction in ("out", "inout") and not isinstance(items, list):
            raise TypeError("it is output, so it needs a list")
        if isinstance(target, model.Void):
            raise TypeError(
                "the type of this list's elements is not known; pass an array, or use `sfi.new`"
                " of the library"
            )
        size = self.sizes[parameter.name] = len(items) * target.size
        room = size + len(CANARY)
        is_cell = len(items) == 1 and not _is_data(items[0])
        if self.stub.may_keep and transfer.kept is None and count is None and not is_cell:
            copy = self.stub.session.retained.fresh_room(items, room, target.align)
            self.memory.write(copy.address, bytes(size))
        else:
            copy = self.memory.zeroed(room, target.align)
        place = Place(self.memory, copy.address, target, len(items), copy)
        self._set_canary(parameter, copy)
        passed = items
        if transfer.direction != "out":
            if isinstance(target, model.Pointer):
                passed = [self._row(parameter, target, *each) for each in enumerate(items)]
            values.fill(place, passed)
        if transfer.direction != "in" and isinstance(items, list):
            self.afterwards.append(lambda: _update(items, passed, place, count))
        return copy.address

    def _row(self, parameter: Parameter, type: model.Pointer, index: int, item: object) -> object:
        """Host data in a list of pointers is copied as an argument would be."""
        if not _is_data(item):
            return item
        is_input = type.const or isinstance(item, str | bytes)
        transfer = Transfer(direction="in" if is_input else None, kept=parameter.transfer.kept)
        row = Parameter(f"{parameter.name}[{index}]", type, transfer)
        known = len(self.owners)
        address = self._copied(row, type.target, item, None)
        owner = self.owners[known] if len(self.owners) > known else None
        return values.refer(Place(self.memory, address, type.target, None, owner))


def _is_data(item: object) -> bool:
    return not (item is None or isinstance(item, Number | Reference) or callable(item))


def _update(items: list[Any], passed: Sequence[Any], place: Place, count: int | None) -> None:
    """A row that was copied back stays in the list, unless the library moved its pointer."""
    now = [*values.refer(place)][:count]
    if passed is not items:
        for index, (item, before, after) in enumerate(zip(items, passed, now, strict=False)):
            if after == before and _is_data(item) and not isinstance(item, str | bytes):
                now[index] = item
    items[:count] = now


def length_of(
    memory: Memory, signature: Signature, transfer: Transfer, given: list[Any]
) -> int | None:
    """`given` has an integer for each integer or pointer parameter."""
    if not isinstance(transfer.length, str):
        return transfer.length
    index = signature.position(transfer.length)
    type = signature.parameters[index].type
    if isinstance(type, model.Pointer):
        return int(values.load(Place(memory, given[index], type.target)))
    return int(given[index])


def fetch(memory: Memory, target: Type, address: int, count: int | None) -> bytes:
    """Copies out `count` elements, or a string."""
    if count is None:
        return memory.domain.read_string(address)
    return memory.read(*Place(memory, address, target).span(count))


class Stub:
    def __init__(self, session: CallContext, function: Function, target: str | int) -> None:
        self.session, self.function, self.target = session, function, target
        self.signature = signature = function.signature
        self.order = (
            [*range(len(signature.parameters))] if function.order is None else function.order
        )
        self.steps = signature.in_length_order()
        self.bounds, self.may_keep = likely_bounds(signature), may_keep(signature)
        self.may_adopt = may_adopt(function)
        self.by_words: Callable[..., int] | None = None
        if abi.is_all_words(signature):
            self.by_words = session.domain.function(target, returns="u64")

    def naming(self, parameter: Parameter | int) -> str:
        found = self.signature.parameters[parameter] if isinstance(parameter, int) else parameter
        return f"{self.function.name}: argument {found.name}"

    def refuse_overrun(self, parameter: Parameter | int) -> NoReturn:
        name = self.naming(parameter)
        raise BadRange(f"{name}: it is too short, and the library wrote past its end; reset it")

    def refuse_write(self, parameter: Parameter | int) -> NoReturn:
        name = self.naming(parameter)
        raise TypeError(f"{name}: the library wrote to it, so it needs a writable buffer")

    def retain(self, original: object, size: int, align: int) -> Allocation:
        return self.session.retained.room(original, size, align)

    def _sfi_link(self, constants: list[int]) -> _native.Link:
        """`sfi.Domain` looks for this, to bind an import with no detour through Python."""
        name = self.function.name
        if self.function.order is not None or not isinstance(self.target, str):
            raise TypeError(f"another domain cannot call {name}: it is a macro or a pointer")
        return self.session.description._link(self.session.domain, self.target, constants)

    def _check_bounds(self, call: Call, given: list[Any]) -> None:
        parameters = self.signature.parameters
        for index, (position, step, slack) in self.bounds.items():
            size, name = call.sizes.get(parameters[index].name), parameters[position].name
            if size is None or not given[position]:
                continue
            count = length_of(call.memory, self.signature, Transfer(length=name), given) or 0
            if count * step > size + slack:
                raise BadRange(
                    f"{self.naming(parameters[index])}: it has {size} bytes, and {name} is {count};"
                    " if that is not its length, pass a pointer into the domain"
                )

    def __call__(self, *arguments: object) -> Any:
        signature, count = self.signature, len(self.order)
        if len(arguments) < count or (len(arguments) > count and not signature.variadic):
            raise TypeError(f"{self.function.name} takes {count} arguments, not {len(arguments)}")
        given: list[Any] = [each.fixed for each in signature.parameters]
        for index, argument in zip(self.order, arguments, strict=False):
            given[index] = argument
        steps = self.steps
        if extras := [_promoted(each) for each in arguments[count:]]:
            named = [Parameter(f"#{at}", each.type) for at, each in enumerate(extras, count + 1)]
            steps = [*steps, *enumerate(named, len(given))]
            given += [each.value for each in extras]

        call = Call(self.session.memory, self)
        try:
            for index, parameter in steps:
                try:
                    given[index] = self._convert(call, parameter, given, given[index])
                except (TypeError, ValueError, OverflowError) as error:
                    error.args = (f"{self.naming(parameter)}: {error}",)
                    raise
            self._check_bounds(call, given)
            if self.by_words is not None:
                data = self.by_words(*given).to_bytes(8, "little")[: signature.result.size]
            else:
                types = [each.type for each in signature.parameters] + [it.type for it in extras]
                data = self._call(call.memory, types, given)
            for copy_out in call.afterwards:
                copy_out()
            if call.untouched:
                self._warn_of_kept(call, given, data)
            return self._result(call, data, given)
        finally:
            for action in call.always:
                action()

    def _warn_of_kept(self, call: Call, given: list[Any], result: bytes) -> None:
        """This is no error, as the pointer may be stale, or the buffer only room to work in."""
        types = [self.signature.result, *(each.type for each in self.signature.parameters)]
        roots = [
            address
            for type, address in zip(
                types, [int.from_bytes(result, "little"), *given], strict=False
            )
            if isinstance(type, model.Pointer) and isinstance(type.target, Record | model.Void)
        ]
        for parameter, address in call.untouched:
            if is_reachable(call.memory, [each for each in roots if each != address], address):
                warnings.warn(
                    f"{self.naming(parameter)}: the library seems to have kept its copy, and later"
                    " writes will not be shared; pass `sfi.buffer` of the library instead",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def _convert(
        self, call: Call, parameter: Parameter, given: list[Any], value: Any
    ) -> int | Copy:
        type = parameter.type
        if isinstance(type, model.Pointer):
            if parameter.fixed is not None and isinstance(value, int):
                return value & _WORD
            count = length_of(call.memory, self.signature, parameter.transfer, given)
            return call.pointer(parameter, type.target, value, count)
        if isinstance(type, Int) and type.size <= 8:
            return in_range(type, value)
        return values.encode(call.memory, type, value)

    def _call(self, memory: Memory, types: list[Type], given: list[int | Copy]) -> bytes:
        frame, result = Outgoing(), self.signature.result
        room = memory.allocate(result.size, result.align) if classes(result) == "M" else None
        if room is not None:
            frame.put(model.ULONG, room.address.to_bytes(8, "little"))
        for type, value in zip(types, given, strict=True):
            if isinstance(value, Copy):
                frame.put(type, value.data)
            else:
                frame.put(model.ULONG, (value & _WORD).to_bytes(8, "little"))
        x87 = X87_COUNTS.get(classes(result), 0)
        results = memory.domain.call_with(self.target, frame.integer, frame.sse, frame.stack, x87)
        if room is not None:
            return memory.read(room.address, result.size)
        return results.x87 if x87 else Incoming(memory, results).take(result)

    def _result(self, call: Call, data: bytes, given: list[Any]) -> Any:
        type, transfer, memory = self.signature.result, self.signature.returned, call.memory
        if not isinstance(type, model.Pointer):
            return values.decode(memory, type, data)
        address = int.from_bytes(data, "little")
        if address and transfer.has_length:
            copy = fetch(
                memory, type.target, address, length_of(memory, self.signature, transfer, given)
            )
            if transfer.free is not None:
                memory.domain.function(transfer.free)(address)
            return copy
        owner = next((each for each in call.owners if each.holds(address)), None)
        return values.decode(memory, type, data, owner)
