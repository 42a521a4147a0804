"""Headers that nest deeply. Work that doubled with each level would never end."""

import random

import pytest
from stub_tools import WARNINGS, generate, pkg_config

import sfi
from sfi.stubs import python_printer
from sfi.stubs.marshalling import Rules
from sfi.stubs.readers import clang_layout, fit
from sfi.stubs.readers.clang_library import is_kind
from sfi.stubs.readers.clang_source import Headers
from sfi.stubs.readers.dwarf import read_dwarf
from sfi.stubs.readers.exports import read_exports
from sfi.stubs.readers.header import read_headers
from sfi_stubs.printers import c, cxx, rust
from support import build_module, compile_text, link_module, run

LEVELS = 40


def chain(first, step, levels=LEVELS):
    """In `step`, N is the level and M the one before."""
    steps = (step.replace("N", str(it)).replace("M", str(it - 1)) for it in range(1, levels + 1))
    return "\n".join([first, *steps, ""])


def typed(first, step, levels=LEVELS):
    return chain(f"typedef {first};", f"typedef {step};", levels) + f"typedef t{levels} top;\n"


NESTS = {
    "unions": typed("union { int a; } t0", "union { tM a, b; } tN"),
    "pointers": typed("union { char *a; } t0", "union { tM a, b; } tN"),
    "structs": typed("struct { int a; } t0", "struct { union { tM a, b; }; char c; } tN"),
    "packed": "#pragma pack(2)\n"
    + typed("struct { char a; } t0", "struct { char c:3; int d; union { tM a, b; } u; } tN"),
    "empty": typed("struct {} t0", "struct { tM a, b; } tN"),
    "arrays": typed("float t0[1]", "union { tM a[1], b[1][1]; } tN", 30),
    "unnamed": f"typedef {'union { ' * LEVELS} int a; {'} a, b; ' * (LEVELS - 1)} }} top;\n",
    "callbacks": typed("int (*t0)(int)", "void (*tN)(tM, tM)", 30),
}


@pytest.mark.parametrize("nest", NESTS)
def test_nested_types(nest, tmp_path):
    functions = ["int by_pointer(top *it, int number)", "int by_value(top it, int number)"]
    (header := tmp_path / "deep.h").write_text(NESTS[nest] + "".join(f"{it};" for it in functions))
    # Compilers have such walks of their own, so they are spared the value, and gcc the empty structs.
    source = NESTS[nest] + f"{functions[0]} {{ return number; }} void by_value(void) {{}}"
    compiler = "clang" if nest == "empty" else "gcc"
    compiled = compile_text(tmp_path / "deep.c", source, "-g", cc=compiler)
    module = link_module(tmp_path / "deep.sfi", compiled)
    exports = read_exports(module)
    declared = read_headers(Headers([str(header)]), set(), {})
    for found in (declared.interface, read_dwarf(module, exports, "deep.sfi")):
        interface = fit(found, exports, Rules())
        assert len(interface.functions) == 2 and len(interface.types()) > 30
        assert not any(getattr(each, "kind", "") == "opaque" for each in interface.types())
        assert c.files(interface, "deep") and cxx.files(interface, "deep", False)
        assert rust.files(interface, "deep", False) and python_printer.files(interface, "deep")
    assert sfi.load(module, header=header).by_pointer(None, 7) == 7


def test_cxx_names_the_callbacks_of_callbacks(tmp_path):
    source = typed("int (*t0)(int)", "void (*tN)(tM, tM)", 3) + "int take(top it) { return !it; }"
    generate(build_module(tmp_path / "deep.c", source, flags=["-g"]), "c++")
    check = ["g++", "-fsyntax-only", *WARNINGS, *pkg_config("--cflags")]
    run(*check, "-include", tmp_path / "deep_stubs.hpp", "-xc++", "/dev/null")


def test_nested_macros(kit, tmp_path):
    (header := tmp_path / "deep.h").write_text(
        "int add(int, int);\n"
        + chain("#define twice0 1l", "#define twiceN (twiceM + twiceM)")
        + chain("#define __hidden0 1l", "#define __hiddenN (__hiddenM + __hiddenM)")
        + f"#define shown __hidden{LEVELS}\n"
        + chain("#define next0 0", "#define nextN (nextM + 1)", 1000)
        + chain("#define bare0 1", "#define bareN bareM + bareM")
        + chain("#define call0(x) ((x) + (x))", "#define callN(x) callM(callM(x))")
        + "#define small call2(1)\n#define large call9(1)\n#define last 5\n"
    )
    lib = sfi.load(kit.module, header=header, imports={"host_scale": max})
    assert getattr(lib, f"twice{LEVELS}") == lib.shown == 2**LEVELS
    assert (lib.next1000, lib.bare8, lib.small, lib.last) == (1000, 256, 16, 5)
    for name in (f"bare{LEVELS}", f"call{LEVELS}", "large"):
        with pytest.raises(sfi.NotFound, match="expansion is too long"):
            getattr(lib, name)


def random_struct(pick, name):
    def field(number):
        type, bits = pick.choice([("char", 8), ("short", 16), ("int", 32), ("long", 64)])
        return pick.choice(
            [
                f"{type} f{number}",
                f"{type} f{number}[{pick.randrange(4)}]",
                f"{type} f{number} : {pick.randint(1, bits)}",
                f"{type} : {pick.randint(0, bits)}",
                f"{pick.choice(['long double', 'loose', 'strict'])} f{number}",
                f"union {{ {type} f{number}; }}",
            ]
        )

    fields = "".join(f"{field(number)}; " for number in range(pick.randint(1, 8)))
    attributes = pick.choice(["", "", "packed", "aligned(32)", "packed, aligned(4)"])
    pack = pick.choice(["", "", "", 1, 2, 4, 8, 16])
    return f"#pragma pack({pack})\nstruct __attribute__(({attributes})) {name} {{ {fields} }};\n"


def test_deduced_layouts_are_libclang_s(tmp_path):
    pick, deduced = random.Random(1), 0
    (header := tmp_path / "structs.h").write_text(
        "typedef long loose __attribute__((aligned(2)));\n"
        "typedef int strict __attribute__((aligned(16)));\n"
        + "".join(random_struct(pick, f"s{number}") for number in range(1000))
    )
    for cursor in Headers([str(header)]).parse().cursor.get_children():
        if is_kind(cursor, "STRUCT_DECL"):
            fields = [*cursor.type.get_fields()]
            if offsets := clang_layout.deduced_offsets(cursor.type, fields):
                assert offsets == tuple(it.get_field_offsetof() for it in fields), cursor.spelling
                deduced += 1
    assert deduced > 700
