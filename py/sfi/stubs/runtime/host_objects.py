"""Which of Python's objects can stand for a pointer, and the ways in which ctypes spells one."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterator
from typing import Any

from sfi._native import extent
from sfi.stubs import model
from sfi.stubs.model import Float, Record, Signature, Type

_INTEGER_FORMATS, _FLOAT_FORMATS, _WIDE_TEXT_FORMATS = "?hHiIlLqQnN", "fdg", "uw"
_Reference = type(ctypes.byref(ctypes.c_int()))
_POINTERS = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer
_MAY_BE_CELLS = ctypes.c_void_p, ctypes.Array
_RECORDS = ctypes.Structure, ctypes.Union
_HOST_ADDRESSES = range(1 << 16, 1 << 47)
"""What lies outside is null, or a sentinel such as -1."""
_INSTEAD = (
    "pass the object itself, or a struct that the library's own type has made; to receive a"
    " pointer, pass `[None]` or `byref(c_void_p())`"
)


@functools.lru_cache(maxsize=256)
def _class_holds_pointers(kind: Any) -> bool:
    """A ctypes object's format hides its unions, and the fields of its base classes."""
    if issubclass(kind, _RECORDS):
        fields = [field for each in kind.__mro__ for field in vars(each).get("_fields_", ())]
        return any(_class_holds_pointers(field[1]) for field in fields)
    if issubclass(kind, ctypes.Array):
        return _class_holds_pointers(kind._type_)
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in "OPXzZ"


def _holds_host_pointers(view: memoryview) -> bool:
    """A domain must neither see nor choose them."""
    if hasattr(view.obj, "_b_needsfree_"):
        return _class_holds_pointers(view.obj.__class__)
    if view.format == "B":
        return view.itemsize != 1
    return re.search("[OPXz&]|Z(?![fdg])", re.sub(":[^:]*:", "::", view.format)) is not None


def as_buffer(target: Type, value: Any) -> memoryview | None:
    """Bytes and anything else without pointers stand for each other. Other elements must match."""
    try:
        view = memoryview(value.encode() if isinstance(value, str) else value)
    except TypeError:
        return None
    target, code = model.innermost(target), view.format.lstrip("@=<")
    if _holds_host_pointers(view):
        raise TypeError(
            f"this {type(value).__name__} may hold the host's pointers, so it cannot stand for"
            f" {model.describe(target)}; {_INSTEAD}"
        )
    if isinstance(target, Signature | model.Pointer):
        fits = False
    elif isinstance(target, Record):
        is_room = view.itemsize == 1 and not view.readonly
        is_plain = target.kind != "opaque" and not model.holds_pointers(target)
        fits = is_room or (is_plain and view.itemsize in (1, target.size))
    elif target in (model.VOID, model.CHAR, model.UCHAR):
        fits = True
    elif code in ("B", "b", "c"):
        fits = target.size == 1 or not hasattr(value, "dtype")
    elif code.startswith("Z"):  # complex numbers, as pairs
        fits = isinstance(target, Float) and view.itemsize == 2 * target.size
    else:
        integers = _INTEGER_FORMATS + _WIDE_TEXT_FORMATS
        codes = _FLOAT_FORMATS if isinstance(target, Float) else integers
        fits = len(code) == 1 and code in codes and view.itemsize == target.size
    if not fits or (isinstance(value, str) and target.size > 1):
        kind = (
            "a str"
            if isinstance(value, str)
            else f"a buffer of {getattr(value, 'dtype', view.format)}"
        )
        hint = "; put it in a list" if isinstance(target, model.Pointer) else ""
        raise TypeError(f"{kind} cannot stand for {model.describe(target)}{hint}")
    return view


def _referents(value: Any) -> Iterator[Any]:
    """The objects that a ctypes object keeps alive, among which is any that has its memory."""
    pending, seen = [value], {id(value)}
    for each in pending:
        if isinstance(each, dict):
            found = [*each.values()]
        else:
            # numpy's `data_as` sets `_arr`, which a `cast` of its result reaches this way.
            found = [getattr(each, name, None) for name in ("_b_base_", "_objects", "_arr")]
        for new in found:
            if new is not None and id(new) not in seen:
                seen.add(id(new))
                pending.append(new)
                yield new


def _holder(value: object, start: int, end: int) -> tuple[Any, int] | None:
    """The one of those that has these addresses, and where they start in it."""
    for each in _referents(value):
        if (span := extent(each)) and span[0] <= start and end <= span[1]:
            return each, start - span[0]
    return None


def parent_of(value: Any) -> object:
    """The object whose memory a buffer shows, if that is another."""
    if not hasattr(value, "_b_needsfree_"):
        return getattr(value, "base", None)
    span = None if value._b_needsfree_ else extent(value)
    return ((span and _holder(value, *span)) or [None])[0]


def _with_neighbours(part: Any, address: int) -> tuple[Any, int] | None:
    """The array that an element or a numpy view is in, and where the address is in that.

    A pointer has no length, and C may go on from it to the array's end.
    """
    found = None
    while part is not None and (found is None or not isinstance(part, _RECORDS)):
        if (span := extent(part)) and span[0] <= address <= span[1]:
            if found and _holds_host_pointers(memoryview(part)):
                break
            found = part, address - span[0]
        part = None if isinstance(part, memoryview) else parent_of(part)
    return found


def _from(whole: Any, offset: int) -> object:
    view = memoryview(whole)
    if not 0 <= offset <= view.nbytes:
        raise ValueError("it points outside its object")
    if view.c_contiguous and not offset:
        return whole
    return (view if view.c_contiguous else memoryview(whole.T)).cast("B")[offset:]


def _checked_address(address: int, base: int) -> int:
    if address in _HOST_ADDRESSES and address >> 32 != base >> 32:
        raise TypeError(f"it holds an address of the host's, which no domain can reach; {_INSTEAD}")
    return address


def _cells(value: Any, base: int) -> memoryview | None:
    """A `c_void_p` can receive a domain's pointer, as ctypes never follows one."""
    if not isinstance(value, _MAY_BE_CELLS) or memoryview(value).format != "<P":
        return None
    view = memoryview(value).cast("B")
    for address in view.cast("Q"):
        _checked_address(address, base)
    return view


@functools.lru_cache(maxsize=256)
def _check_class(target: Type, kind: Any) -> None:
    """All objects of one ctypes class have the same format."""
    as_buffer(target, kind.from_buffer(bytearray(ctypes.sizeof(kind))))


def _pointed_to(target: Type, whole: Any, offset: int, base: int, is_cast: bool) -> object:
    if (cells := _cells(whole, base)) is not None:
        return cells[offset:]
    if not is_cast:
        _check_class(target, whole.__class__)
    else:
        as_buffer(model.VOID, whole)
    is_element = not getattr(whole, "_b_needsfree_", True) and not isinstance(whole, ctypes.Array)
    if is_element:
        whole, offset = _with_neighbours(whole, ctypes.addressof(whole) + offset) or (whole, offset)
    return _from(whole, offset)


def from_ctypes(target: Type, value: Any, base: int) -> object:
    """What a ctypes pointer stands for: a buffer that has been checked, or an address in the domain.

    Any other value is returned as it is.
    """
    if isinstance(value, _Reference):
        whole: Any = value._obj  # type: ignore[attr-defined]
        offset = (ctypes.cast(value, ctypes.c_void_p).value or 0) - ctypes.addressof(whole)
        return _pointed_to(target, whole, offset, base, is_cast=False)
    if not isinstance(value, _POINTERS):
        cells = _cells(value, base)
        return value if cells is None else cells
    address = ctypes.c_size_t.from_buffer_copy(value).value
    is_untyped = isinstance(value, ctypes.c_void_p)
    if isinstance(target, model.Pointer) and not (address and isinstance(value, ctypes._Pointer)):
        if is_untyped and not address:
            return _cells(value, base)
        raise TypeError(
            "for a pointer to a pointer, pass a list such as `[None]`, or `byref` of a `c_void_p`"
        )
    if (array := getattr(value, "_arr", None)) is not None:  # from numpy's `data_as`
        found = _with_neighbours(array, address) if min(array.strides, default=0) >= 0 else None
        if found is None:
            raise TypeError(
                "this array's strides are negative, or lead outside any buffer; copy it"
            )
        return _pointed_to(target, *found, base, is_cast=True)
    if found := _holder(value, address, address):
        return _pointed_to(target, *found, base, is_cast=True)
    return _checked_address(address, base)


def gathered(view: memoryview, may_gather: bool) -> memoryview:
    """A copy in C's order, of a buffer that is not contiguous in it."""
    if view.f_contiguous:
        raise TypeError(
            "it is in Fortran's order; pass its `.T` for the bytes as they lie, or"
            " `numpy.ascontiguousarray` of it for C's order"
        )
    if not may_gather:
        raise TypeError(
            "a buffer that may be written to or kept must be contiguous; if the library is given"
            " its strides, pass its `.ctypes`"
        )
    return memoryview(bytearray(view)).toreadonly()


def refusal(target: Type, value: object) -> TypeError:
    hint = ""
    if type(value) is int:
        hint = "; pass the object itself, or for an address in the domain use `sfi.cast` of the library"
    elif type(value).__module__ == "_cffi_backend":
        hint = "; pass `ffi.buffer` of it"
    return TypeError(
        f"a pointer to {model.describe(target)} cannot be {type(value).__name__}{hint}"
    )
