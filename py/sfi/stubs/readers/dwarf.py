"""A module's DWARF, as an interface. The module chose all of it, so every layout is checked."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elftools.dwarf.die import DIE
from elftools.elf.elffile import ELFFile

from sfi._errors import StubError
from sfi.stubs import model
from sfi.stubs.model import (
    Array,
    Constant,
    Field,
    Float,
    Function,
    Int,
    Interface,
    Pointer,
    Record,
    Signature,
    Type,
    Variable,
)
from sfi.stubs.readers.exports import Exports
from sfi.stubs.readers.types import TypeTable, integer, signature
from sfi.stubs.text import Scope, identifier, is_identifier

DEEPEST = 128
MOST_PARTS = 1 << 16
"""The fields in a record, counting those of its anonymous members."""
_QUALIFIERS = ("const_type", "volatile_type", "restrict_type", "atomic_type")
_BOOLEAN, _COMPLEX, _FLOAT, _SIGNED, _SIGNED_CHAR = 2, 3, 4, 5, 6
_C_LANGUAGES = (0x01, 0x02, 0x0C, 0x1D, 0x2C)
_FLOATS = {4: model.FLOAT, 8: model.DOUBLE, 16: model.LDOUBLE}


class _Unusable(Exception):
    """Says why a declaration gets no stub."""


def _tag(die: DIE) -> str:
    return str(die.tag).removeprefix("DW_TAG_")


def _get(die: DIE, name: str, default: Any = None) -> Any:
    found = die.attributes.get(f"DW_AT_{name}")
    return default if found is None else found.value


def _number(die: DIE, name: str, default: int = 0) -> int:
    value = _get(die, name, default)
    if not isinstance(value, int) or not 0 <= value < 1 << 35:
        raise _Unusable(f"its DWARF has an unusable {name}")
    return value


def _name(die: DIE, attribute: str = "name") -> str:
    return bytes(_get(die, attribute, b"")).decode(errors="backslashreplace")


def _type_of(die: DIE) -> DIE | None:
    return die.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in die.attributes else None


def _is_const(die: DIE | None) -> bool:
    for _ in range(DEEPEST):
        if die is None or _tag(die) not in (*_QUALIFIERS, "typedef", "array_type"):
            break
        if _tag(die) == "const_type":
            return True
        die = _type_of(die)
    return False


def _alignment(size: int, fields: list[Field]) -> int:
    """DWARF does not say that a record is packed, but its offsets or its size may show it."""

    def is_misplaced_record(field: Field) -> bool:
        type = model.innermost(field.type)
        return isinstance(type, Record) and field.offset % type.align != 0

    # A record with gaps is not packed, so one that is out of place in it must be.
    if sum(each.end_bit - each.bit for each in fields) + 8 <= size * 8:
        fields = [each for each in fields if not is_misplaced_record(each)]
    align = max((each.type.align for each in fields), default=1)
    whole = [each for each in fields if each.width is None]
    while size % align or any(each.offset % min(each.type.align, align) for each in whole):
        align //= 2
    return align


class _Types(TypeTable):
    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface = interface
        self.constants: dict[str, Constant] = {}
        self._by_offset: dict[int, Type] = {}
        self._by_name: dict[tuple[str, int, tuple[str, ...]], Record] = {}
        # A plain dict is slow to find its first key once many have been removed.
        self._unfilled: OrderedDict[Record, DIE] = OrderedDict()
        self._filling: set[Record] = set()
        self._extent: dict[Type, tuple[int, int]] = {}

    def convert(self, die: DIE | None, hint: str, depth: int = 0) -> Type:
        if die is None:
            return model.VOID
        if depth > DEEPEST:
            raise _Unusable(f"its types nest more than {DEEPEST} deep")
        if die.offset not in self._by_offset:
            type = self._convert(die, hint, depth + 1)
            if isinstance(type, Pointer):
                self._measure(type, [type.target])
            self._by_offset[die.offset] = type
        return self._by_offset[die.offset]

    def by_value(self, die: DIE | None, hint: str, depth: int) -> Type:
        type = self.convert(die, hint, depth)
        if isinstance(type, Record):
            self._fill(type, depth)
        return type

    def finish(self) -> None:
        while self._unfilled:
            try:
                self._fill(next(iter(self._unfilled)), 0)
            except _Unusable:
                continue

    def _measure(self, type: Type, parts: list[Type], anonymous: Iterable[Type] = ()) -> None:
        """Bounds the work of anything that walks the type. Only anonymous parts are walked again."""
        if isinstance(type, Pointer) and isinstance(type.target, Record):
            return
        depth = 1 + max((self._extent.get(each, (1, 1))[0] for each in parts), default=0)
        count = len(parts) + sum(self._extent.get(each, (1, 1))[1] for each in anonymous)
        if depth > DEEPEST or count > MOST_PARTS or type.size >= 1 << 32:
            raise _Unusable("its types are too large or too deep")
        self._extent[type] = depth, count

    def _convert(self, die: DIE, hint: str, depth: int) -> Type:
        tag, name = _tag(die), _name(die)
        match tag:
            case "typedef":
                type = self.convert(_type_of(die), name, depth)
                if is_identifier(name) and not name.startswith("_"):
                    self.interface.typedefs.setdefault(name, type)
                return type
            case _ if tag in _QUALIFIERS:
                return self.convert(_type_of(die), hint, depth)
            case "base_type":
                return self._base(name, _number(die, "encoding"), _number(die, "byte_size"))
            case "pointer_type" | "reference_type":
                return Pointer(self.convert(_type_of(die), hint, depth), _is_const(_type_of(die)))
            case "enumeration_type":
                return self._enumeration(die, depth)
            case "array_type":
                return self._array(die, hint, depth)
            case "subroutine_type":
                return self.signature(die, self.names.claim(hint), depth)
            case "structure_type" | "union_type":
                members = tuple(_name(each) for each in die.iter_children())
                key = (name or f"{hint} {die.offset}", _number(die, "byte_size"), members)
                if key not in self._by_name:
                    record = self._by_name[key] = Record(self.names.claim(name or hint), "opaque")
                    if not _get(die, "declaration"):
                        self._unfilled[record] = die
                return self._by_name[key]
        return self.opaque(name or tag)

    def _base(self, name: str, encoding: int, size: int) -> Type:
        if encoding == _FLOAT and size == 16 and "128" in name:
            return self.float_bits(size)
        if encoding == _FLOAT:
            return _FLOATS.get(size) or self.opaque(name)
        if encoding == _COMPLEX:
            part = _FLOATS.get(size // 2) if "128" not in name else None
            return self.complex(part) if part else self.opaque(name)
        if size == 1 and (encoding == _BOOLEAN or name == "char"):
            return model.BOOL if encoding == _BOOLEAN else model.CHAR
        is_integer = encoding in (_SIGNED, _SIGNED_CHAR, 7, 8, 0x10)
        found = integer(size, encoding in (_SIGNED, _SIGNED_CHAR)) if is_integer else None
        return found or self.opaque(name)

    def _enumeration(self, die: DIE, depth: int) -> Type:
        type = self.convert(_type_of(die), "", depth)
        if not isinstance(type, Int):
            type = integer(_number(die, "byte_size"), True) or model.INT
        for each in die.iter_children():
            value, name = _get(each, "const_value"), _name(each)
            if isinstance(value, int) and is_identifier(name) and type.size <= 8:
                raw = (value % (1 << type.size * 8)).to_bytes(type.size, "little")
                value = int.from_bytes(raw, "little", signed=type.signed)
                self.constants.setdefault(name, Constant(name, type, value))
        return type

    def _array(self, die: DIE, hint: str, depth: int) -> Type:
        type = self.by_value(_type_of(die), hint, depth)
        if isinstance(type, Signature | model.Void):
            raise _Unusable("it has an array of what has no size")
        for each in reversed(list(die.iter_children())):
            bound = _get(each, "upper_bound")
            count = (
                bound + 1
                if isinstance(bound, int) and 0 <= bound < 1 << 32
                else _number(each, "count")
            )
            if _get(die, "GNU_vector") and isinstance(type, Int | Float) and count.bit_count() == 1:
                return self.vector(type, count) if count <= 64 else self.opaque("vector")
            type = Array(element := type, count)
            self._measure(type, [element])
        return type

    def _fill(self, record: Record, depth: int) -> None:
        """Leaves it opaque if its layout makes no sense."""
        if record in self._filling:
            raise _Unusable(f"{record.name} holds itself")
        if (die := self._unfilled.pop(record, None)) is None:
            return
        self._filling.add(record)
        try:
            size, fields = _number(die, "byte_size"), self._fields(record.name, die, depth + 1)
            is_union, end = _tag(die) == "union_type", 0
            for each in fields:
                if each.bit < end or each.end_bit > size * 8 or (is_union and each.bit):
                    raise _Unusable(f"{record.name} has a field outside its place")
                end = 0 if is_union else each.end_bit
            stated = [_number(each, "alignment", 1) for each in (die, *die.iter_children())]
            align = max(_alignment(size, fields), *stated)
            if align.bit_count() != 1 or align > 4096 or size % align or size >= 1 << 32:
                raise _Unusable(f"{record.name} has an impossible size or alignment")
            anonymous = (each.type for each in fields if not each.name)
            self._measure(record, [each.type for each in fields], anonymous)
            record.kind = "union" if is_union else "struct"
            record.size, record.align, record.fields = size, align, fields
        finally:
            self._filling.remove(record)

    def _fields(self, owner: str, die: DIE, depth: int) -> list[Field]:
        fields, names = [], Scope()
        for each in die.iter_children():
            if _tag(each) in ("inheritance", "subprogram", "variant_part"):
                raise _Unusable(f"{owner} is not a C type")
            if _tag(each) != "member":
                continue
            name = _name(each) and names.claim(identifier(_name(each)))
            type = self.by_value(_type_of(each), f"{owner}_{name or 'part'}", depth)
            bit = _number(each, "data_bit_offset") + 8 * _number(each, "data_member_location")
            width = _number(each, "bit_size") or None
            if width and (from_top := _get(each, "bit_offset")) is not None:
                from_top -= (from_top >> 63 > 0) << 64
                bit += _number(each, "byte_size", type.size) * 8 - from_top - width
            fits = isinstance(type, Int) and width <= type.size * 8 if width else bit % 8 == 0
            is_opaque = isinstance(type, Record) and type.kind == "opaque"
            if not fits or is_opaque or isinstance(type, Signature | model.Void):
                raise _Unusable(f"{owner} has a field of no known layout")
            if name or width or isinstance(type, Record):
                fields.append(Field(name, type, bit, width))
        return fields

    def signature(self, die: DIE, name: str, depth: int = 0) -> Signature:
        parameters: list[tuple[str, Type, int | None]] = []
        variadic = False
        for each in die.iter_children():
            variadic |= _tag(each) == "unspecified_parameters"
            if _tag(each) == "formal_parameter":
                hint = f"{name}_{_name(each) or f'arg{len(parameters) + 1}'}"
                type = self.convert(_type_of(each), hint, depth)
                parameters.append((_name(each), type, None))
        result = self.convert(_type_of(die), f"{name}_result", depth)
        found = signature(name, result, parameters, variadic)
        self._measure(found, [result, *(each.type for each in found.parameters)])
        return found


def _read(elf: ELFFile, exports: Exports, interface: Interface) -> None:
    types = _Types(interface)
    wanted = exports.symbols
    for unit in elf.get_dwarf_info().iter_CUs():
        unread = len(wanted)
        for die in unit.get_top_DIE().iter_children():
            name = _name(die, "linkage_name") or _name(die)
            is_declaration = _get(die, "declaration") and _tag(die) == "subprogram"
            if name not in wanted or not _get(die, "external") or not is_identifier(name):
                continue
            try:
                if _tag(die) == "variable" and name in exports.variables:
                    type = types.by_value(_type_of(die), name, 0)
                    if isinstance(type, Signature):
                        raise _Unusable("its DWARF says that it is a function")
                    interface.variables.append(Variable(name, name, type, _is_const(_type_of(die))))
                elif _tag(die) == "subprogram" and (name in exports.imports or not is_declaration):
                    found = types.signature(die, name)
                    is_c = _number(unit.get_top_DIE(), "language") in _C_LANGUAGES
                    has_float = any(each.type == model.FLOAT for each in found.parameters)
                    if is_c and has_float and not _get(die, "prototyped"):
                        raise _Unusable("it has a float parameter and no prototype")
                    interface.functions.append(Function(name, name, found, f"{name}, from DWARF"))
                else:
                    continue
            except _Unusable as reason:
                interface.left_out[name] = str(reason)
            wanted.remove(name)
        for die in unit.get_top_DIE().iter_children() if len(wanted) < unread else ():
            if _tag(die) in ("typedef", "enumeration_type") and not _name(die).startswith("_"):
                with contextlib.suppress(_Unusable):
                    types.convert(die, "")
    types.finish()
    interface.constants = list(types.constants.values())
    for name in wanted:
        if not name.startswith("__sfi_"):
            interface.left_out[name] = "the module has no DWARF for it"


def read_dwarf(path: Path, exports: Exports, shown_as: str) -> Interface:
    interface = Interface()
    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
            if elf.has_section(".debug_info"):
                _read(elf, exports, interface)
        except Exception as error:  # pyelftools raises all kinds on damaged input.
            raise StubError(f"{shown_as}: its DWARF is damaged: {error!r}") from error
    if not interface.functions and not interface.variables:
        raise StubError(
            f"{shown_as}: no DWARF describes its exports; name a header, or compile with -g"
        )
    return interface
