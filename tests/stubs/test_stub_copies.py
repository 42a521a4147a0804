"""What `sfi.load` does about lengths when no marshalling file states them."""

import ctypes

import numpy as np
import pytest

import sfi
from sfi.stubs.marshalling import Rules, annotate
from sfi.stubs.readers.header import Headers, read_headers
from support import compile_text

HEADER = """
#include <stddef.h>
struct sink { char *out; };
typedef struct sink sink;
size_t pack(const char *src, char *dst, int packedSize, int dstCapacity);
size_t squeeze(char *dest, size_t *destLen);
long add_up(const int *values, size_t count);
int keyed(const char *key, const void *data, size_t len, int level);
int begin(const char *version, int stream_size);
int stamp(void *out);
int stamp_ints(int *out);
void lessen(int *value);
int restamp(const void *in, void *out);
void hold(int slot, const char *text);
const char *held(int slot);
void aim(sink *to, char *out);
const char *counted(size_t *size);
void tell(void (*listener)(int length, const char *data));
"""

SOURCE = """
#include <string.h>
static const char *slots[2];
size_t pack(const char *src, char *dst, int n, int room) { memcpy(dst, src, n); return n; }
size_t squeeze(char *dest, size_t *destLen) { return *destLen; }
long add_up(const int *values, size_t n) { return n ? *values + add_up(values + 1, n - 1) : 0; }
int keyed(const char *key, const void *data, size_t len, int level) { return level; }
int begin(const char *version, int size) { return size; }
int stamp(void *out) { memcpy(out, "12345678", 8); return 0; }
void lessen(int *value) { --*value; }
int stamp_ints(int *out) { return stamp(out); }
int restamp(const void *in, void *out) { return stamp(out) + (in == out); }
void hold(int slot, const char *text) { slots[slot] = text; }
const char *held(int slot) { return slots[slot]; }
void aim(sink *to, char *out) { to->out = out; }
const char *counted(size_t *size) { *size = 3; return "a\\0b"; }
void tell(void (*listener)(int, const char *)) { listener(3, "a\\0b"); }
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    (header := folder / "copies.h").write_text(HEADER)
    compiled = compile_text(folder / "copies.c", HEADER + SOURCE)
    return lambda **options: sfi.load(compiled, header=header, **options)


class Linked(ctypes.Structure):
    _fields_ = (("next", ctypes.POINTER(ctypes.c_int)),)


class Either(ctypes.Union):
    _fields_ = (("text", ctypes.c_char_p), ("number", ctypes.c_long))


MISTAKES = {
    "lib.stamp(bytearray(7))": (sfi.BadRange, "stamp: argument out: it is too short"),
    "lib.stamp(np.zeros(7, np.uint8))": (sfi.BadRange, "too short"),
    "lib.stamp_ints([0])": (sfi.BadRange, "too short"),
    "lib.restamp(*[bytearray(7)] * 2)": (sfi.BadRange, "too short"),
    "lib.stamp(bytes(8))": (TypeError, "wrote to it"),
    "lib.stamp(np.zeros(1, [('a', 'i8'), ('b', 'O')]))": (TypeError, "cannot stand for"),
    "lib.stamp(ctypes.byref(ctypes.c_char_p()))": (TypeError, "cannot stand for"),
    "lib.stamp(Linked())": (TypeError, "cannot stand for"),
    "lib.stamp(Either())": (TypeError, "cannot stand for"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_errors(load, mistake):
    error, message = MISTAKES[mistake]
    with load() as lib, pytest.raises(error, match=message):
        eval(mistake, globals(), {"lib": lib})


def test_right_calls_are_not_refused(load):
    lib = load()
    for size in (0, 3, 65520, 65521):
        assert lib.pack(data := b"x" * size, out := bytearray(size), size, size) == size
        assert out == data
    assert lib.pack("abc", out := bytearray(b"....."), 4, 5) == 4 and out == b"abc\0."
    assert lib.keyed(b"k", b"abc", 3, 99) == 99 and lib.squeeze(bytes(9), [9]) == 9
    assert lib.begin(b"1.0", 112) == 112
    assert (
        lib.keyed(b"k", b"abc", 2**64 - 1, 5) == 5 and lib.add_up(np.arange(4, dtype="i"), 4) == 6
    )
    lib.lessen(cell := [0])
    assert cell == [-1]
    lib.lessen(cell)
    assert cell == [-2]
    assert lib.restamp(both := bytearray(8), both) == 1 and both == b"12345678"
    for numbers in (np.zeros(1, complex), np.zeros(1, [("Oz", "i8")]), ctypes.c_long()):
        lib.stamp(numbers)
        assert bytes(numbers)[:8] == b"12345678"
    lib.aim(sink := lib.sink(), buffer := lib.sfi.buffer(8))
    sink.out[0] = 1
    assert buffer[0] == 1


@pytest.mark.parametrize("text", [b"kept", "kept", np.frombuffer(b"kept", np.uint8)])
def test_a_kept_copy_lasts_as_long_as_its_original(load, text):
    lib = load(memory_limit=32 << 20)
    lib.hold(0, text)
    for number in range(2000):
        lib.hold(1, b"%d" % number * (1 if number % 2 else 20_000))
    for _ in range(4):
        lib.hold(1, b"x" * (number * 6000))
    lib.hold(1, changing := bytearray(b"a"))
    changing += b"b"
    lib.hold(1, changing)
    assert lib.held(1) == b"ab" and lib.held(0) == b"kept"


@pytest.mark.parametrize(
    ("parameters", "is_string"),
    [
        ("const char *s, const char *other", True),
        ("const char *s, void **made, int flags", True),
        ("const char *s, char *to, int first, int second", False),
        ("const char *s, size_t *used", False),
        ("const char *s, void **made, int s_len", False),
        ("int length, const char *s", False),
    ],
)
def test_what_may_have_a_length_is_no_string(tmp_path, parameters, is_string):
    """C would copy it only as far as its first zero."""
    (header := tmp_path / "one.h").write_text(f"#include <stddef.h>\nint f({parameters});")
    interface = read_headers(Headers([str(header)]), set(), {}).interface
    annotate(interface, Rules(), set())
    signature = interface.functions[0].signature
    assert signature.parameters[signature.position("s")].transfer.string == is_string


def test_text_with_a_length_is_not_cut_at_a_zero(load):
    lib, heard = load(), []
    assert lib.counted(size := [0]).read(size[0]) == b"a\0b"
    lib.tell(lambda length, data: heard.append(data.read(length)))
    assert heard == [b"a\0b"]
