"""libclang's types, as the model's."""

from clang import cindex
from clang.cindex import Cursor

from sfi.stubs import model
from sfi.stubs.model import Array, Field, Float, Int, Pointer, Record, Signature, Type
from sfi.stubs.readers.clang_layout import Layouts
from sfi.stubs.readers.clang_library import is_kind, kind_of
from sfi.stubs.readers.types import TypeTable, integer, signature
from sfi.stubs.text import identifier, is_identifier

_SIGNED = {"SCHAR", "SHORT", "INT", "LONG", "LONGLONG", "INT128", "WCHAR"}
_UNSIGNED = {"UCHAR", "CHAR_U", "USHORT", "UINT", "ULONG", "ULONGLONG", "UINT128"}
_FIXED: dict[str, Type] = {
    "VOID": model.VOID,
    "BOOL": model.BOOL,
    "CHAR_S": model.CHAR,
    "FLOAT": model.FLOAT,
    "DOUBLE": model.DOUBLE,
    "LONGDOUBLE": model.LDOUBLE,
}
_ARRAYS = {"CONSTANTARRAY", "INCOMPLETEARRAY", "VARIABLEARRAY"}
_FUNCTIONS = {"FUNCTIONPROTO", "FUNCTIONNOPROTO"}
# A type with no name is named after each place that uses it. Past these, the places share one,
# as the number of places can double with each level of nesting.
_MOST_NAMESAKES = 8
_DEEPEST_NAMED_CALLBACK = 3


def is_const(type: cindex.Type) -> bool:
    return bool(type.get_canonical().is_const_qualified())


class Types(TypeTable):
    """In each method, `place` is the declaration, which names parameters, and `hint` a name to use."""

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[str, Record] = {}
        self._typedefs: dict[str, Type] = {}
        self._unfilled: list[tuple[Record, cindex.Type]] = []
        self._layouts = Layouts()
        self._unnamed: dict[str, dict[str, Record]] = {}
        self._deep_callbacks: dict[int, Signature] = {}
        self._callback_depth = 0

    def convert(self, type: cindex.Type, place: Cursor | None = None, hint: str = "") -> Type:
        return self._filled(self._convert(type, place, hint))

    def function(self, cursor: Cursor) -> Signature:
        found = self._signature(cursor.type, cursor, cursor.spelling)
        self._filled(found)
        return found

    def _filled(self, type: Type) -> Type:
        # Records are filled from a list, as a chain of pointers can be longer than Python's stack.
        while self._unfilled:
            record, source = self._unfilled.pop()
            fields = [*source.get_fields()]
            for each, bit in zip(fields, self._layouts.offsets(source, fields), strict=True):
                name = (
                    identifier(each.spelling) if each.spelling and "(" not in each.spelling else ""
                )
                member = self._convert(each.type, each, f"{record.name}_{name or 'part'}")
                width = each.get_bitfield_width() if each.is_bitfield() else None
                if width != 0:
                    record.fields.append(Field(name, member, bit, width))
        # Its keys are addresses, which a later parse may use again.
        self._deep_callbacks.clear()
        return type

    def _convert(self, type: cindex.Type, place: Cursor | None, hint: str) -> Type:
        kind = kind_of(type)
        if kind in _FIXED:
            return _FIXED[kind]
        if kind in _SIGNED | _UNSIGNED and (found := integer(type.get_size(), kind in _SIGNED)):
            return found
        if kind in _FUNCTIONS:
            return self._callback(type, place, hint)
        if kind in _ARRAYS:
            element = self._convert(type.element_type, place, hint)
            return Array(element, type.element_count if kind == "CONSTANTARRAY" else 0)
        match kind:
            case "ELABORATED":
                return self._convert(type.get_named_type(), place, hint)
            case "TYPEDEF":
                declaration = type.get_declaration()
                name = declaration.spelling
                if name not in self._typedefs:
                    underlying = declaration.underlying_typedef_type
                    self._typedefs[name] = self._convert(underlying, declaration, name)
                return self._typedefs[name]
            case "POINTER":
                target = type.get_pointee()
                return Pointer(self._convert(target, place, hint), is_const(target))
            case "ENUM":
                return self._convert(type.get_declaration().enum_type, None, hint)
            case "RECORD":
                return self._record(type, hint)
            case "FLOAT128":
                return self.float_bits(16)
            case "COMPLEX":
                if isinstance(part := self._convert(type.element_type, None, hint), Float):
                    return self.complex(part)
            case "VECTOR":
                if isinstance(lane := self._convert(type.element_type, None, hint), Int | Float):
                    return self.vector(lane, type.element_count)
        canonical = type.get_canonical()
        if kind_of(canonical) != kind:
            return self._convert(canonical, place, hint)
        return self.opaque(type.spelling, type.get_size(), type.get_align())

    def _record(self, type: cindex.Type, hint: str) -> Record:
        cursor = type.get_declaration()
        if is_identifier(name := cursor.spelling):
            known, key = self._records, cursor.get_usr()
        else:
            # Anonymous records in one macro expansion, or in one record, share a USR.
            known = self._unnamed.setdefault(f"{cursor.get_usr()} {cursor.hash}", {})
            key = name = (
                hint if hint in known or len(known) < _MOST_NAMESAKES else next(iter(known))
            )
        if key not in known:
            record = known[key] = Record(self.names.claim(name), "opaque")
            if type.get_size() >= 0:
                record.kind = "union" if is_kind(cursor, "UNION_DECL") else "struct"
                record.size, record.align = type.get_size(), type.get_align()
                self._unfilled.append((record, type))
        return known[key]

    def _callback(self, type: cindex.Type, place: Cursor | None, hint: str) -> Signature:
        identity = type.data[0]
        is_shared = place is None and self._callback_depth >= _DEEPEST_NAMED_CALLBACK
        if is_shared and identity in self._deep_callbacks:
            return self._deep_callbacks[identity]
        self._callback_depth += 1
        found = self._signature(type, place, self.names.claim(hint))
        self._callback_depth -= 1
        if is_shared:
            self._deep_callbacks[identity] = found
        return found

    def _signature(self, type: cindex.Type, place: Cursor | None, name: str) -> Signature:
        if kind_of(type) not in _FUNCTIONS:
            type = type.get_canonical()
        result = self._convert(type.get_result(), None, f"{name}_result")
        if kind_of(type) == "FUNCTIONNOPROTO":
            return signature(name, result, [], variadic=True)
        given = list(type.argument_types())
        children = place.get_children() if place is not None else ()
        declared = [each for each in children if is_kind(each, "PARM_DECL")]
        # Those of a function pointer that it returns come first.
        places = declared[len(declared) - len(given) :] if len(declared) >= len(given) else []
        parameters = []
        for index, each in enumerate(given):
            at = places[index] if places else None
            called = at.spelling if at is not None else ""
            parameter = self._convert(each, at, f"{name}_{called or f'arg{index + 1}'}")
            count = None
            if isinstance(parameter, Array):
                if parameter.count > 1 and isinstance(parameter.element, Int | Float):
                    count = parameter.count
                parameter = Pointer(parameter.element, is_const(each))
            elif isinstance(parameter, Signature):
                parameter = Pointer(parameter)
            parameters.append((called, parameter, count))
        return signature(name, result, parameters, type.is_function_variadic())
