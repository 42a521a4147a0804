"""Each prototype in sfi.h passes what the Rust function of that name takes."""

import re

import pytest
from clang import cindex

from support import ROOT

Kind = cindex.TypeKind
RUST_NUMBERS = {
    "bool": "bool",
    "c_int": "4 bytes",
    "Status": "4 bytes",
    "c_uint": "4 bytes",
    "u32": "4 bytes",
    "u64": "8 bytes",
    "usize": "8 bytes",
    "f64": "double",
}
RUST_FUNCTIONS = ("extern ", "CFunction", "CWrapper", "Hook", "Release")
RUST_POINTERS = ("&", "*", "Box<", "Out<", "Data", "Handle", "Outcome", "Text")


def c_passing(declared):
    canonical = declared.get_canonical()
    if canonical.kind == Kind.POINTER:
        is_function = canonical.get_pointee().kind == Kind.FUNCTIONPROTO
        return "function" if is_function else "pointer"
    if canonical.kind in (Kind.INT, Kind.UINT, Kind.LONG, Kind.ULONG, Kind.ENUM):
        return f"{canonical.get_size()} bytes"
    return {Kind.BOOL: "bool", Kind.DOUBLE: "double", Kind.VOID: "void"}[canonical.kind]


def rust_passing(written):
    written = written.strip().removeprefix("Option<")
    if written.startswith(RUST_FUNCTIONS):
        return "function"
    return "pointer" if written.startswith(RUST_POINTERS) else RUST_NUMBERS[written]


def c_signatures(header):
    # The compiler's own headers are not libclang's to find, and the types from them are few.
    basics = """
        typedef unsigned long size_t, uint64_t; typedef unsigned uint32_t; typedef unsigned char uint8_t;
        #define bool _Bool
    """
    text = basics + re.sub(r"#include <.*>", "", header)
    unit = cindex.Index.create().parse("sfi.c", unsaved_files=[("sfi.c", text)])
    assert not list(unit.diagnostics)
    return {
        each.spelling: [*map(c_passing, each.type.argument_types()), c_passing(each.result_type)]
        for each in unit.cursor.get_children()
        if each.kind == cindex.CursorKind.FUNCTION_DECL
    }


def rust_signatures(source):
    nested = r"((?:[^()]|\([^()]*\))*)"
    plain = re.findall(
        rf'extern "C[-\w]*" fn (sfi_\w+)(?:<[^>]*>)?\({nested}\)(?: -> ([^{{]*))? {{', source
    )
    trying = re.findall(rf"(sfi_try_\w+) = [\w:]+\({nested}\);", source)
    signatures = {}
    for name, parameters, result in plain + [(*each, "Outcome") for each in trying]:
        types = re.split(r"(?:^|,)\s*\w+: ", parameters.rstrip(", \n"))[1:]
        signatures[name] = [*map(rust_passing, types), rust_passing(result) if result else "void"]
    return signatures


@pytest.fixture(scope="module")
def header():
    return (ROOT / "loader/include/sfi.h").read_text()


@pytest.fixture(scope="module")
def defined():
    sources = (ROOT / "loader/capi/src").glob("*.rs")
    return rust_signatures("\n".join(path.read_text() for path in sources))


def test_the_header_agrees_with_the_library(header, defined):
    assert c_signatures(header) == defined


@pytest.mark.parametrize(
    "wrong", ["unsigned size, uint64_t *address", "uint64_t *address, size_t size"]
)
def test_a_changed_parameter_is_noticed(header, defined, wrong):
    changed = header.replace("size_t size, uint64_t *address", wrong, 1)
    assert c_signatures(changed).keys() == defined.keys()
    assert c_signatures(changed) != defined
