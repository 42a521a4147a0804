"""The habits of C libraries that `sfi.load` has to cope with, given only a header."""

import ctypes

import numpy as np
import pytest

import sfi
from support import compile_text, run

HEADER = """
#include <stddef.h>
typedef struct { int kind, only_here, shared; } item;
struct other { long first; int shared; };
struct digest { char tag; long words[2]; unsigned odd : 3; };
extern item default_item, *current_item;
extern int counter, absent;
int *level(void);
double add(int unused, ...);

#define KIND(it) ((it)->kind)
#define IS_KIND(it, k) ((it) && KIND(it) == (k))
#define BOTH(/* item */ a, b) ((a)->only_here + (b)->first)
#define SHARED(it) ((it)->shared)
#define DEFAULT_ITEM (&default_item)
#define CURRENT_ITEM current_item
#define TWICE (counter * 2)
#define LEVEL \\
(*level())
#define NEXT (++counter)
#define WHOLE_ITEM default_item

struct digest digest_of(long word, int padding);
int language(const char code[3]);
void widen(wchar_t *out);
void remember(const char *const *words, const int *numbers);
const char *recall(int index, short *number);
void churn(item *unused, const char *text);
int mix(const short *const *in, short **out);
typedef item boxed[1];
int unbox(const boxed it);
double imaginary(const double (*pairs)[2]);
"""

SOURCE = """
#include <stdarg.h>
#include <string.h>
item default_item = {7}, *current_item;
int counter = 4;
int *level(void) { return &counter; }
double add(int unused, ...) {
  va_list rest;
  va_start(rest, unused);
  int whole = va_arg(rest, int);
  return whole + va_arg(rest, double);
}
static const char *const *kept_words;
static const int *kept_numbers;
struct digest digest_of(long word, int padding) {
  struct digest made;
  memset(&made, padding, sizeof made);
  made.tag = 1, made.words[0] = 2, made.words[1] = word, made.odd = 3;
  return made;
}
int language(const char code[3]) { return code[1] + code[2]; }
void widen(wchar_t *out) { out[0] = 0x20ac; }
void remember(const char *const *words, const int *numbers) {
  kept_words = words, kept_numbers = numbers;
}
const char *recall(int index, short *number) {
  *number = kept_numbers[index];
  return kept_words[index];
}
void churn(item *unused, const char *text) {}
int mix(const short *const *in, short **out) {
  out[0][1] = in[0][1] + in[1][1], out[1][0] = in[1][0];
  return 0;
}
int unbox(const boxed it) { return it->kind; }
double imaginary(const double (*pairs)[2]) { return pairs[1][1]; }
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idioms")
    (header := folder / "idioms.h").write_text(HEADER)
    compiled = compile_text(folder / "idioms.c", HEADER + SOURCE)
    return lambda **options: sfi.load(compiled, header=header, **options)


def test_a_macro_takes_the_one_struct_that_has_its_fields(load):
    lib = load()
    item = lib.item(kind=3, only_here=20)
    assert (lib.KIND(item), lib.IS_KIND(item, 3), lib.IS_KIND(None, 3)) == (3, 1, 0)
    assert lib.BOTH(item, lib.other(first=1)) == 21
    with pytest.raises(sfi.NotFound, match="marshalling file"):
        lib.SHARED(item)


def test_a_macro_may_stand_for_a_variable(load):
    lib = load()
    assert (lib.DEFAULT_ITEM.kind, lib.CURRENT_ITEM, lib.TWICE) == (7, None, 8)
    lib.current_item, lib.counter = lib.DEFAULT_ITEM, 5
    assert (lib.CURRENT_ITEM.kind, lib.TWICE, lib.LEVEL) == (7, 10, 5)
    for name in ("LEVEL", "absent"):
        with pytest.raises(AttributeError):
            setattr(lib, name, 1)
    assert not hasattr(lib, "NEXT") and not hasattr(lib, "WHOLE_ITEM")


def test_structs_by_value_are_equal_if_their_fields_are(load):
    lib = load()
    one, same, other = lib.digest_of(5, 0), lib.digest_of(5, 0xFF), lib.digest_of(6, 0)
    assert one == same and one != other and len({one, same, other}) == 2
    assert lib.item() != lib.item()
    assert bytes(lib.item(kind=1)) == b"\1" + bytes(11)


def test_numpy_numbers_are_numbers_to_a_variadic_function(load):
    assert load().add(0, np.int32(-3), np.float32(0.5)) == -2.5


def test_arrays_decay_and_complex_numbers_are_pairs(load):
    lib = load()
    made, allocated = lib.boxed(), lib.sfi.new("boxed")
    made.kind, allocated[0].kind = 1, 2
    assert (lib.unbox(made), lib.unbox(allocated)) == (1, 2)
    assert lib.imaginary(np.array([1 + 2j, 3 + 4j])) == 4
    with pytest.raises(TypeError):
        lib.imaginary(np.zeros(4, np.complex64))
    assert [*map(lib.sfi.sizeof, ["unsigned short int", "uintptr_t"])] == [2, 8]


def test_pointers_slice_subtract_and_write(load):
    lib = load()
    numbers = lib.sfi.new("short", 4)
    (numbers + 1).write([5, -6])
    unsized = lib.sfi.cast("short *", numbers)
    assert (numbers[-3:], unsized[1:3]) == ([5, -6, 0], [5, -6])
    assert ((unsized + 3) - numbers, (unsized + 3 - 2)[0]) == (3, 5)
    assert bytes(lib.sfi.new("signed char", [-1])) == b"\xff"
    with pytest.raises(TypeError, match="give an end"):
        unsized[1:]
    with pytest.raises(sfi.BadRange):
        numbers.write(bytes(9))


def test_text_fills_an_array_with_its_zero_and_may_be_wide(load):
    lib = load()
    assert lib.language("en") == lib.language(b"en") == ord("n")
    with pytest.raises(sfi.BadRange):
        lib.language("e")
    lib.widen(wide := ctypes.create_unicode_buffer(2))
    assert wide.value == "€"


def test_kept_lists_last_as_long_as_their_originals(load):
    lib = load(memory_limit=32 << 20)
    lib.remember(words := ["first", b"second"], numbers := [10, 20])
    for size in range(300):
        lib.churn(None, "x" * (size % 40 if size % 3 else 200_000 + size))
    for index in range(2):
        assert lib.recall(index, number := [0]) == [b"first", b"second"][index]
        assert number == [numbers[index]]
    assert words == ["first", b"second"]


def test_a_list_of_pointers_takes_rows(load):
    lib, left, right = load(), np.zeros(2, np.int16), [0, 0]
    lib.mix([[1, 2], np.array([3, 4], np.int16)], out := [left, right])
    assert (left.tolist(), right) == ([0, 6], [3, 0])
    assert out[0] is left and out[1] is right
    with pytest.raises(sfi.BadRange, match="mix: argument out: it is too short"):
        lib.mix([[1, 2], [3, 4]], [[0], [0]])


@pytest.mark.parametrize("option", [{"memory_limit": "64M"}, {"timeout": "2"}])
def test_a_limit_as_text_is_refused_by_name(load, option):
    with pytest.raises(TypeError, match=f"{min(option)} must be a number of"):
        load(**option)


def test_a_list_of_directories_is_refused_by_name(load):
    with pytest.raises(TypeError, match="directories must be a dict"):
        load(directories=["."])


def test_hidden_functions_are_found_and_static_ones_are_not(tmp_path):
    (header := tmp_path / "veiled.h").write_text("int inner(int), outer(int), own(int);")
    sources = {
        "inner": "static int own(int x) { return x + 1; } int inner(int x) { return own(x); }",
        "outer": "int inner(int); int outer(int x) { return 2 * inner(x); }",
    }
    objects = [
        compile_text(tmp_path / f"{name}.c", text, "-O0", "-fPIC", "-fvisibility=hidden")
        for name, text in sources.items()
    ]
    lib = sfi.load(*objects, header=header)
    assert (lib.inner(1), lib.outer(1), hasattr(lib, "own")) == (2, 4, False)


def test_what_an_archive_needs_is_found(tmp_path):
    (header := tmp_path / "top.h").write_text("double top(double);")
    text = "#include <math.h>\nint base(void); double top(double x) { return cbrt(x) + base(); }"
    top = compile_text(tmp_path / "top.c", text, "-fPIC")
    base = compile_text(tmp_path / "base.c", "int base(void) { return 10; }", "-fPIC")
    run("ar", "rc", tmp_path / "libtop.a", top)
    inputs = f"-L{tmp_path}", "-ltop"
    assert sfi.load(*inputs, base, header=header).top(8) == 12
    with pytest.raises(sfi.StubError, match=r"undefined symbols?: base"):
        sfi.load(*inputs, header=header)
    run("gcc", "-shared", "-o", tmp_path / "libbase.so", base)
    run("gcc", "-shared", "-o", tmp_path / "libtop.so", top, inputs[0], "-lbase", "-lm")
    assert sfi.load(*inputs, header=header).top(8) == 12
