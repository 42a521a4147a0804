"""`sfi.load`, and the modules of `--lang python`."""

import array
import ctypes
import gc
import runpy
import sys
import zlib

import numpy as np
import pytest

import sfi
from support import ROOT, compile_text, run


def host_scale(value, unit):
    return value * {b"cm": 10}[unit]


@pytest.fixture
def lib(kit):
    with sfi.load(
        kit.object, header=kit.header, marshalling=kit.rules, imports={"host_scale": host_scale}
    ) as lib:
        yield lib


def test_zlib_needs_no_other_step():
    z, data = sfi.load("-lz", header="zlib.h"), b"so it goes. " * 500
    assert z.crc32(0, data, len(data)) == zlib.crc32(data)
    assert z.crc32(0, np.arange(9.0), 72) == zlib.crc32(np.arange(9.0))
    assert z.zlibVersion() == z.ZLIB_VERSION
    packed, size = bytearray(z.compressBound(len(data))), [999]
    assert z.compress(packed, size, data, len(data)) == z.Z_OK
    assert zlib.decompress(packed[: size[0]]) == data

    out = z.sfi.buffer(999)
    stream = z.z_stream(next_in=data, avail_in=len(data), next_out=out, avail_out=len(out))
    assert z.deflateInit(stream, z.Z_BEST_SPEED) == z.Z_OK
    assert z.deflate(stream, z.Z_FINISH) == z.Z_STREAM_END
    assert zlib.decompress(out[: stream.total_out]) == data


def test_the_cache_serves_until_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner.h").write_text("#define N 1\n")
    (tmp_path / "one.h").write_text('#include "inner.h"\nint one(void);\n')
    compile_text(tmp_path / "one.c", "int one(void) { return 1; }")
    first, second = (sfi.load("one.o", header="one.h") for _ in range(2))
    assert type(first) is type(second) and first.sfi.domain is not second.sfi.domain
    script = (
        "import sfi, sys; print(sfi.load('one.o', header='one.h').one(), 'clang' in sys.modules)"
    )
    assert run(sys.executable, "-c", script).stdout == "1 False\n"
    (tmp_path / "inner.h").write_text("#define N 2\n")
    assert sfi.load("one.o", header="one.h").N == 2
    compile_text(tmp_path / "one.c", "int one(void) { return 3; }")
    assert sfi.load("one.o", header="one.h").one() == 3


def test_shared_objects_load_and_the_cache_follows_what_they_need(tmp_path, monkeypatch):
    (folder := tmp_path / "a $b#").mkdir()
    monkeypatch.chdir(folder)

    def shared(name, source, *more):
        compiled = compile_text(folder / f"{name}.c", source, "-fPIC")
        run("gcc", "-shared", compiled, "-o", f"lib{name}.so", *more, cwd=folder)

    (header := folder / "top.h").write_text(
        "int top(void), absent(void);\n#define TWICE() top() * 2"
    )
    shared("base", "int base(void) { return 1; }")
    shared("top", "int base(void); int top(void) { return base() + 10; }", "-L.", "-lbase")
    assert sfi.load("libtop.so", header=header).top() == 11
    assert sfi.load("-L. -ltop", header=header).TWICE() == 22
    shared("base", "int base(void) { return 2; }")
    assert sfi.load("libtop.so", header=header).top() == 12
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    assert sfi.load("libtop.so", header=header).top() == 12
    assert sfi.load("libz.so.1", header="zlib.h").crc32(0, b"abc", 3) == zlib.crc32(b"abc")


def test_constants_macros_and_variables(lib):
    assert (lib.ANSWER, lib.MOST, lib.HALF, lib.SAD, lib.LIMIT) == (42, 2**64 - 1, 0.5, -1, 9)
    assert lib.GREETING == b'hi\n"there" */ \xff' and int(lib.NO_NODE) == 2**64 - 1
    assert (lib.add_alias(1, 2), lib.add_ten(1), lib.subtract_from(1, 10)) == (3, 11, 9)
    assert (lib.greeting_length(), lib.twice_plus_one(4), lib.square(5)) == (5, 9, 25)
    assert lib.node_value(lib.list()) == 1 and lib.ask_host() == 15
    lib.counter += 1
    assert lib.add(1, 1) == 3 and list(lib.primes) == [2, 3, 5, 7]
    with pytest.raises(sfi.BadRange):
        lib.primes[0] = 1
    with pytest.raises(AttributeError, match="absent: the module does not export it"):
        lib.absent()
    with pytest.raises(sfi.NotFound, match="STATEMENT: it is a macro"):
        lib.STATEMENT(1)


def test_buffers_are_copied_in_and_out(lib):
    assert lib.sum(array.array("i", [1, 2, 3]), 3) == lib.sum([1, 2, 3, 4], 3) == 6
    assert lib.total(np.arange(8.0)[::2], 4) == 12
    values, out = np.arange(1, 4, dtype=np.int32), np.zeros(2)
    lib.negate(values, 2)
    lib.scale(out, np.ones(2), 2)
    lib.scale(out, out, 1)
    assert values.tolist() == [-1, -2, 3] and out.tolist() == [6, 2]
    text, size = bytearray(b"12345"), [4]
    lib.fill(text, size)
    assert (text, size) == (b"abc\x005", [3])
    lib.fill(text, size := ctypes.c_size_t(5))
    assert size.value == 3
    assert lib.text_length("é") == lib.text_length(b"ab") == 2 and lib.text_length(None) == 99
    assert (lib.find("a-b", ord("-")), lib.find("ab", 1)) == (b"-b", None)
    assert (lib.shout("hey"), lib.released()) == (b"HEY", 1)
    assert lib.joined_length(["ab", b"cde"], 2) == 5
    text = bytearray(40)
    lib.format(text, 40, "%d %ld %s %.1f", -1, 2**40, "x", 2.5)
    lib.format(whole := bytearray(21), 21, "%.0Lf", lib.sfi.typed("long double", 2**64 - 1))
    assert text[:22] == b"-1 1099511627776 x 2.5" and whole == b"18446744073709551615\0"


def test_buffers_in_the_domain_are_not_copied(lib):
    buffer = lib.sfi.buffer(64)
    values = np.frombuffer(buffer, np.int32)
    assert lib.address_of(values[1:]) == lib.address_of(buffer) + 4 == values.ctypes.data + 4
    lib.remember(values)
    del buffer
    gc.collect()
    values[0] = 7
    assert lib.recall() == 7


def test_copies_are_freed(lib):
    data = bytes(1000)
    assert len({lib.address_of(data) for _ in range(100)}) <= 2


def test_structs(lib):
    head = lib.list()
    second = head.next
    assert (head.whole, head.right, head.class_, second.next) == (0x20001, 2, 8, None)
    assert (second.name.read_string(), list(second.cells), second.low, second.high) == (
        b"second",
        [4, 5, 6],
        5,
        -3,
    )
    made = lib.node(value=10, high=-16, next=lib.node(value=5, next=head), name="made")
    gc.collect()
    lib.sfi.new("node", 2)
    assert lib.walk(made) == 10 - 16 + 5 + 1 + 2 - 3 and made.name.read_string() == b"made"
    pair = lib.sfi.new("node", [{"value": 3}, {"value": 4, "flag": True}])
    assert [each.value for each in pair] == [3, 4] and pair[1].flag is True
    assert lib.padding_of({"first": -1, "second": -1}) == 0


MISTAKES = {
    "lib.add(1)": (TypeError, "2"),
    "lib.add(2**31, 0)": (OverflowError, "add: argument a"),
    "lib.add(1.0, 0)": (TypeError, ""),
    "lib.add_ten(2**31)": (OverflowError, "add_ten: argument a"),
    "lib.sum([1], 2)": (sfi.BadRange, "sum: argument values"),
    "lib.sum(bytes(4), 2**62 + 1)": (sfi.BadRange, "do not fit"),
    "lib.sum(lib.sfi.new('int', 2), 3)": (sfi.BadRange, "12 bytes"),
    "lib.negate(bytearray(4), -1)": (sfi.BadRange, "do not fit"),
    "lib.last_of(b'abc')": (sfi.BadRange, "needs 4 bytes"),
    "lib.total(np.ones(2, np.float32), 1)": (TypeError, "cannot stand for double"),
    "lib.scale(np.ones(4)[::2], None, 0)": (TypeError, "contiguous"),
    "lib.fill(b'abc', [3])": (TypeError, "writable"),
    "lib.text_length('a\\0b')": (ValueError, "zero"),
    "lib.text_length(5)": (TypeError, "cannot be int"),
    "lib.node(name=5)": (TypeError, "node.name: a pointer to char cannot be int"),
    "lib.walk(lib.padded())": (TypeError, "pointer to node"),
    "lib.node(low=8)": (OverflowError, "3 bits"),
    "lib.node(valeu=8)": (AttributeError, "valeu"),
    "lib.list().cells[3]": (IndexError, "3"),
    "lib.endless()": (sfi.BadRange, "zero-terminated"),
    "lib.wild()[0]": (sfi.BadRange, "0x10000"),
    "lib.overlong([0])": (sfi.BadRange, "do not fit"),
    "lib.tell(print, -1)": (sfi.BadRange, "-1"),
    "lib.tell(print, 2**31 - 1)": (sfi.BadRange, "readable"),
    "lib.crash()": (sfi.Fault, "abort"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_and_lies(lib, mistake):
    error, message = MISTAKES[mistake]
    with pytest.raises(error, match=message or None):
        eval(mistake)


def test_callbacks(lib):
    heard = []
    lib.tell(lambda text, _: heard.append(text), 4)
    assert heard == [b"told"] and lib.adder()(2, 3) == 5
    # There are more of these than entries in the jump table.
    assert all(lib.apply(lambda a, b: lib.add(a * b, 0), n, 2) == 2 * n for n in range(4000))
    with pytest.raises(ZeroDivisionError):
        lib.apply(lambda a, b: a // b, 1, 0)
    lib.sfi.reset()
    with lib.sfi.callback(max) as larger:
        lib.keep_operation(larger)
        assert lib.use_operation() == 4
    with pytest.raises(sfi.Fault):
        lib.use_operation()


def test_a_reset_makes_pointers_stale(lib, kit):
    node, buffer = lib.node(value=1), lib.sfi.buffer(8)
    other = sfi.load(
        kit.object, header=kit.header, marshalling=kit.rules, imports={"host_scale": host_scale}
    )
    with pytest.raises(TypeError, match="another domain"):
        other.walk(node)
    with pytest.raises(sfi.Error, match="holds a view"):
        lib.sfi.reset()
    assert lib.walk(node) == 1
    buffer.release()
    lib.sfi.domain.reset()
    for use in (lambda: node.value, lambda: lib.walk(node)):
        with pytest.raises(sfi.BadRange, match="before a reset"):
            use()
    assert lib.walk(lib.node(value=2)) == 2


def test_the_generated_module_has_types(kit_stubs, tmp_path):
    kit_stubs("python")
    library = runpy.run_path(tmp_path / "kit_stubs.py")["Library"]
    assert library(tmp_path / "kit.sfi", imports={"host_scale": host_scale}).add_ten(1) == 11
    (tmp_path / "user.py").write_text(
        "from kit_stubs import Library\n"
        "lib = Library('kit.sfi')\n"
        "total: int = lib.add(lib.node().value, lib.counter) + lib.apply(lambda a, b: a, 1, 2)\n"
        "lib.add('one', 2)\n"
    )
    source = {"MYPYPATH": f"{ROOT}/py:{ROOT}/rpc-stubs", "PYTHONPATH": ""}
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    report = run(*mypy, "user.py", "kit_stubs.py", cwd=tmp_path, env=source, status=1).stdout
    assert report.startswith("user.py:4: error") and "Found 1 error" in report, report
