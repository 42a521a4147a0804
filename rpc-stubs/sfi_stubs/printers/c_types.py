"""The library's types in C. They have its layouts, but each pointer is a struct that holds an address."""

import re
from collections.abc import Iterator
from itertools import pairwise

from sfi.stubs import abi, model
from sfi.stubs.model import Array, Float, Int, Interface, Pointer, Record, Signature, Type, Void
from sfi.stubs.text import Scope
from sfi_stubs.printers.common import C_KEYWORDS, c_shape, is_sized

_SPELLINGS: dict[Type, str] = {
    # A domain can put any byte in a _Bool, which the host's compiler assumes to be 0 or 1.
    model.BOOL: "unsigned char",
    model.INT128: "__int128_t",
    model.UINT128: "__uint128_t",
    model.VOID: "void",
}

# P_write needs a mask of the element's padding, which is as large as the element.
LARGEST_WRITTEN = 4096


def _is_natural(record: Record) -> bool:
    """Whether a plain declaration has the record's layout."""
    end = 0
    for each in record.fields:
        offset = 0 if record.kind == "union" else end + -end % each.type.align
        if each.width is not None or each.offset != offset:
            return False
        end = max(end, offset + each.type.size)
    align = max((each.type.align for each in record.fields), default=1)
    return (record.size, record.align) == (end + -end % align, align)


class CTypes:
    def __init__(self, interface: Interface, prefix: str, scope: Scope) -> None:
        self.interface, self.prefix, self.scope = interface, prefix, scope
        self.types = interface.types()
        self._fallible: dict[str, str] = {}
        self.records = [each for each in self.types if isinstance(each, Record)]
        self.tags = {each: self.claim(each.name) for each in self.records}
        self.typedefs = {
            self.claim(name): type
            for name, type in interface.typedefs.items()
            if not isinstance(type, Signature)
            and not (isinstance(type, Record) and type.name == name)
        }
        self.pointers: dict[Type, str] = {}
        targets = [each.target for each in self.types if isinstance(each, Pointer)]
        for target in (model.CHAR, *targets, *(each.type for each in interface.variables)):
            if target not in self.pointers:
                self.pointers[target] = self.claim(f"{self.stem(target)}_ptr")
        self.shapes: dict[Type, str] = {}
        for type in (*self.records, *self.pointers):
            if isinstance(type, Record | Array) and type not in self.shapes:
                self.shapes[type] = self.claim(f"{self.stem(type)}_shape")

    def claim(self, name: str) -> str:
        return self.scope.claim(f"{self.prefix}_{name}")

    def heading(self, name: str, parameters: str) -> str:
        """The start of a function that returns a status. `try_forms` will have its other form."""
        self._fallible[name] = parameters
        return f"static inline sfi_status {name}({parameters}) {{"

    def try_forms(self) -> Iterator[str]:
        """Their names are claimed last, so that no other has to change for one."""
        yield "\n// Each of these is the function without `try_`, but returns an sfi_error: null for a success."
        for name, parameters in self._fallible.items():
            own_name = self.claim(f"try_{name.removeprefix(f'{self.prefix}_')}")
            # No parameter has parameters of its own, so the last word in each is its name.
            names = (re.findall(r"[A-Za-z_]\w*", each)[-1] for each in parameters.split(","))
            yield f"static inline sfi_error *{own_name}({parameters}) {{"
            yield f"  return sfi_outcome({name}({', '.join(names)}));\n}}"

    def stem(self, type: Type) -> str:
        match type:
            case Pointer(target):
                return f"{self.stem(target)}_ptr"
            case Array(element, count):
                return f"{self.stem(element)}_{count}"
            case Void():
                return "void"
        return (
            type.name.replace("unsigned ", "u").replace("signed ", "s")
            if isinstance(type, Int)
            else type.name
        )

    def declare(self, type: Type, name: str = "") -> str:
        match type:
            case Array(element, count):
                return self.declare(element, f"{f'({name})' if '*' in name else name}[{count}]")
            case Pointer(target):
                spelling = self.pointers[target]
            case Record():
                spelling = self.tags[type]
            case Int() | Float():
                spelling = _SPELLINGS.get(type, type.name)
            case _:
                spelling = "void"
        return f"{spelling} {name}".strip()

    def shape(self, type: Type) -> str:
        if type in self.shapes:
            return f"&{self.shapes[type]}"
        if isinstance(type, Void):
            return "&sfi_void_shape"
        letter = (
            "f"
            if isinstance(type, Float)
            else "i"
            if isinstance(type, Int) and type.signed
            else "u"
        )
        return f"&sfi_{letter}{type.size * 8}_shape"

    def element_shape(self, target: Type) -> str:
        return self.shape(model.UCHAR if isinstance(target, Void) else target)

    def _body(self, record: Record, names: Scope, indent: str) -> Iterator[str]:
        is_natural, end = _is_natural(record), 0
        for each in record.fields:
            if not is_natural and record.kind != "union":
                yield from self._padding(end, each.bit, names, indent)
            end = each.end_bit
            if each.name or each.width is not None:
                width = "" if each.width is None else f" : {each.width}"
                yield f"{indent}{self.declare(each.type, each.name and names.claim(each.name))}{width};"
            elif isinstance(each.type, Record):
                yield f"{indent}__extension__ {self._head(each.type)} {{"
                yield from self._body(each.type, names, indent + "  ")
                yield f"{indent}}};"
        if not is_natural:
            yield from self._padding(
                0 if record.kind == "union" else end, record.size * 8, names, indent
            )

    def _padding(self, start: int, end: int, names: Scope, indent: str) -> Iterator[str]:
        whole = min(start + -start % 8, end)
        for low, high in pairwise((start, whole, max(end - end % 8, whole), end)):
            if high - low >= 8:
                yield f"{indent}unsigned char {names.claim(f'sfi_padding{low // 8}')}[{(high - low) // 8}];"
            elif high > low:
                yield f"{indent}unsigned : {high - low};"

    def _head(self, record: Record) -> str:
        layout = "" if _is_natural(record) else f" __attribute__((packed, aligned({record.align})))"
        return f"{'union' if record.kind == 'union' else 'struct'}{layout}"

    def definitions(self) -> Iterator[str]:
        # gcc warns of a stated alignment inside a packed struct, which is how the library has it.
        yield "#pragma GCC diagnostic push\n#ifndef __clang__"
        yield '#pragma GCC diagnostic ignored "-Wpacked-not-aligned"\n#endif\n'
        yield "// Pointers into the domain."
        yield from (
            f"typedef struct {{ uint64_t address; }} {name};" for name in self.pointers.values()
        )
        for record, tag in self.tags.items():
            if record.kind == "opaque":
                size = f" {{ unsigned char bytes[{record.size}]; }} __attribute__((aligned({record.align})))"
                yield f"\ntypedef struct {tag}{size if record.size else ''} {tag};"
                continue
            yield f"\n__extension__ typedef {self._head(record)} {tag} {{"
            yield from self._body(record, Scope(C_KEYWORDS), "  ")
            yield f"}} {tag};"
            yield f'static_assert(sizeof({tag}) == {record.size}, "the layout is the library\'s");'
        yield "#pragma GCC diagnostic pop\n"
        yield from (f"typedef {self.declare(type, name)};" for name, type in self.typedefs.items())
        parameters = [it for each in self.interface.functions for it in each.signature.parameters]
        copied = {
            each.type.target
            for each in parameters
            if isinstance(each.type, Pointer) and each.transfer.has_length
        }
        copied |= {it for it in self.pointers if is_sized(it) and it.size <= LARGEST_WRITTEN}
        for type, name in self.shapes.items():
            masked = type in copied or (
                isinstance(type, Record) and type.size <= abi.LARGEST_BY_VALUE
            )
            yield f"SFI_SHAPE {name} = {c_shape(type, 'NULL', masked)};"

    def accessors(self, library: str) -> Iterator[str]:
        yield "\n// For each pointer type P: P_new allocates zeroed elements, and P_view and P_edit check"
        yield "// a range and give a host pointer to it, which is good until the domain next runs."
        yield "// P_read copies elements out, so that no other thread can change them once they are checked."
        yield f"// P_write copies them in, without their padding, if each has at most {LARGEST_WRITTEN} bytes."
        for target, pointer in self.pointers.items():
            if not is_sized(target):
                continue
            shape = self.element_shape(target)
            verbs = "new", "view", "edit", "read", "write"
            new, view, edit, read, write = (self.scope.claim(f"{pointer}_{it}") for it in verbs)
            yield self.heading(new, f"const {library} *library, uint64_t count, {pointer} *made")
            yield f"  return sfi_new_array(library->domain, count, {shape}, &made->address);\n}}"
            start = f"const {library} *library, {pointer} pointer, uint64_t count"
            yield self.heading(read, f"{start}, {self.declare(target, '*host')}")
            yield f"  return sfi_read(library->domain, pointer.address, host, sfi_size_of(count, ({shape})->size));\n}}"
            if target.size <= LARGEST_WRITTEN:
                yield self.heading(write, f"{start}, const {self.declare(target, '*host')}")
                yield f"  return sfi_write_array(library->domain, pointer.address, host, count, {shape});\n}}"
            for name, const in ((view, "const "), (edit, "")):
                yield self.heading(name, f"{start}, {const}{self.declare(target, '**host')}")
                yield "  void *view = NULL;"
                checked = f"library->domain, pointer.address, count, {shape}, {str(not const).lower()}, &view"
                yield f"  sfi_status status = sfi_view_array({checked});"
                yield f"  *host = ({const}{self.declare(target, '*')})view;\n  return status;\n}}"
