"""What people give `sfi.load` first: declarations in a string, C++, and Python's own extensions."""

import re
import subprocess
import zlib

import pytest

import sfi
from support import compile_file, compile_text, link_module, run

CRC = "unsigned long crc32(unsigned long crc, const unsigned char *data, unsigned size);"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    source = """
    long add(long a, long b) { return a + b; }
    int is_null(void *file) { return !file; }
    int remove(int a) { return -a; }"""
    compiled = compile_text(tmp_path_factory.mktemp("plain") / "plain.c", source)
    exports = (f"--export={name}" for name in ("add", "is_null", "remove"))
    return link_module(compiled.with_suffix(".sfi"), compiled, *exports)


def test_declarations_are_cached_by_their_content(monkeypatch):
    assert sfi.load("-lz", declarations=CRC).crc32(0, b"abc", 3) == zlib.crc32(b"abc")
    other = sfi.load("-lz", declarations=f"{CRC}\n#define OF(text) crc32(0, text, 3) + 1")
    assert other.OF(b"abc") == zlib.crc32(b"abc") + 1
    monkeypatch.setattr(subprocess, "Popen", None)
    for again in (sfi.load("-lz", declarations=CRC), sfi.load("-lz", header=CRC)):
        assert again.crc32(0, b"", 0) == 0 and not hasattr(again, "OF")


def test_the_usual_types_need_no_include(plain):
    text = """
    ssize_t add(size_t, const int64_t);
    bool is_null(FILE *file);
    wchar_t remove(int32_t);"""
    lib = sfi.load(plain, declarations=text)
    assert (lib.add(1 << 40, -1 << 41), lib.remove(3)) == (-1 << 40, -3)
    assert lib.is_null(None) is True
    own = sfi.load(plain, declarations="typedef long bool; bool add(size_t, bool)")
    assert own.add(2, 3) == 5
    assert sfi.load(plain, declarations="long add(...);").add(2, 3) == 5


def test_strings_and_headers_are_read_in_order(plain, tmp_path):
    (header := tmp_path / "odd;(name)").write_text("typedef NUMBER number;")
    headers = ["#define NUMBER long", str(header)]
    assert (
        sfi.load(plain, header=headers, declarations="number add(number, number);").add(1, 2) == 3
    )
    with pytest.raises(TypeError, match="for a file, use `header`"):
        sfi.load(plain, declarations=header)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bool add(size_t);\n\nuLong f(void);", ":3: unknown type name 'uLong'; define it first"),
        ("typedef int bool;\nsize_t add(int;", ":2: expected ')'"),
        ("typedef ... thing;", "write `typedef struct name name;`"),
    ],
)
def test_an_error_in_declarations_gives_its_line(plain, text, message):
    with pytest.raises(sfi.StubError, match=f"^<declarations>.*{re.escape(message)}"):
        sfi.load(plain, header=text)


SENTINELS = {
    "(~(length)0)": 2**64 - 1,
    "((size_t)-1)": 2**64 - 1,
    "SIZE_MAX": 2**64 - 1,
    "(0ULL - 2)": 2**64 - 2,
    "UINT64_C(1) << 63": 2**63,
    "(~0)": -1,
    "~0u": 2**32 - 1,
    "((uint16_t)~0)": 2**16 - 1,
    "(ssize_t)-1": -1,
}


def test_sentinels_are_constants_that_can_be_passed(plain):
    macros = "".join(f"#define END{at} {text}\n" for at, text in enumerate(SENTINELS))
    lib = sfi.load(
        plain, declarations=f"typedef size_t length; length add(length, long);\n{macros}"
    )
    assert [getattr(lib, f"END{at}") for at in range(len(SENTINELS))] == [*SENTINELS.values()]
    assert lib.add(lib.END0, 2) == 1


@pytest.mark.parametrize(
    "text",
    [
        "#include <string>\nstd::string name();",
        "#include <cstddef>\n#include <nowhere.h>",
        "namespace geometry { long add(long, long); }",
        "class shape { public: size_t sides; };",
        "long add(long a, long b = 1);",
        'extern "C" long add(long, long);',
    ],
)
def test_a_cxx_header_is_called_that(plain, tmp_path, text):
    (header := tmp_path / "shapes.h").write_text(text)
    with pytest.raises(sfi.StubError, match=r'(?s)shapes.h:1: .*this is C\+\+.*\n +extern "C" {\n'):
        sfi.load(plain, header=header)


MANGLED = 'long add(long a, long b) { return a + b; }\nextern "C" long twice(long a) { return add(a, a); }'


def test_functions_that_are_only_found_mangled(tmp_path):
    (source := tmp_path / "sums.cc").write_text(MANGLED)
    compiled, add = compile_file(source, tmp_path / "sums.o", "-O0"), "long add(long, long);"
    with pytest.raises(sfi.StubError, match=r'(?s)`add` is compiled as C\+\+.*extern "C" {'):
        sfi.load(compiled, declarations=add)
    lib = sfi.load(compiled, declarations=f"{add} long twice(long);")
    assert lib.twice(2) == 4
    with pytest.raises(AttributeError, match=r"compiled as C\+\+"):
        lib.add(1, 2)

    module, header = link_module(tmp_path / "sums.sfi", compiled), tmp_path / "sums.h"
    for text, cause in [(add, "`add` is compiled as C++"), ("class sum;", "this is C++")]:
        header.write_text(text)
        said = run("sfi-stubs", module, "--header", header, "--lang=c", "-o", tmp_path, status=1)
        assert cause in said.stderr and '\n    extern "C" {\n' in said.stderr


EXTENSION = """
void *PyModule_Create2(void *, int);
void *PyInit_fast(void) { return PyModule_Create2(0, 3); }
long add(long a, long b) { return a + b; }
"""


@pytest.mark.parametrize("declarations", [None, "long add(long, long);"])
def test_a_cpython_extension_is_refused_with_the_reason(tmp_path, declarations):
    compiled = compile_text(tmp_path / "fast.c", EXTENSION, "-fPIC")
    run("gcc", "-shared", compiled, "-o", extension := tmp_path / "fast.abi3.so")
    with pytest.raises(sfi.StubError, match="is a CPython extension module"):
        sfi.load(extension, declarations=declarations)
