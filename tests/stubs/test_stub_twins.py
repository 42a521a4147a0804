"""Objects that Python passes to a library stay in step with it, for as long as they live."""

import array
import copy
import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import pydoc
import resource
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gevent
import numpy as np
import pytest
from stub_tools import HERE

import sfi
from support import compile_file, compile_text

MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("keeper"), HERE / "library"
    compiled = compile_file(source / "keeper.c", folder / "keeper.o", "-O1")
    return lambda **options: sfi.load(compiled, header=source / "keeper.h", timeout=120, **options)


@pytest.fixture(params=[{}, {"threads": True}, {"mode": "match"}], ids=str)
def lib(load, request):
    with load(**request.param) as lib:
        yield lib


def idle(lib):
    """Makes enough calls for every twin to be closed."""
    for number in range(100):
        lib.nothing(number)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


MAKERS = {
    "bytearray": bytearray,
    "numpy": lambda size: np.zeros(size, np.uint8),
    "ctypes": ctypes.create_string_buffer,
    "array": lambda size: array.array("B", bytes(size)),
    "mmap": lambda size: mmap.mmap(-1, size),
}


@pytest.mark.parametrize("size", [3, 4096, 3 * MEGABYTE + 5])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_kept_buffer_stays_in_step(lib, kind, size):
    lib.keep(0, buffer := MAKERS[kind](size))
    address = lib.address_of(buffer)
    for turn in range(1, 5):
        with memoryview(buffer).cast("B") as view:
            view[-1] = turn
            assert lib.peek(0, size - 1) == turn
            lib.poke(0, size // 2, 10 * turn)
            assert view[size // 2] == 10 * turn
        if turn % 2:
            idle(lib)
    assert lib.address_of(buffer) == address == int(lib.kept(0))


@pytest.mark.parametrize("stride", [1, -1, 4099, -70001])
def test_a_large_buffer_is_right_in_any_order(lib, stride):
    data = np.random.default_rng(1).integers(0, 256, 9 * MEGABYTE, np.uint8)
    lib.keep(0, data)
    for _ in range(2):
        part = data[::stride]
        assert lib.sum(0, 0 if stride > 0 else len(data) - 1, len(part), stride) == part.sum()
        data += 1
        idle(lib)


def test_slices_keep_their_distances_and_show_nothing_else(lib):
    whole = np.full(50 * 4096, 7, np.uint8)
    lib.keep(0, whole[100:110])
    assert lib.address_of(memoryview(whole)[9000:9001]) - int(lib.kept(0)) == 8900
    assert lib.address_of(whole.reshape(50, -1)[4][8:9]) - int(lib.kept(0)) == 4 * 4096 - 92
    assert [lib.peek(0, index) == 7 for index in (-1, 0, 9, 10, 11)] == [0, 1, 1, 0, 0]
    with pytest.raises(sfi.BadRange, match=r"keep: argument data.*wrote outside"):
        lib.poke(0, 12, 1)
    assert (whole == 7).all()
    with pytest.raises(sfi.Fault, match=r"keep: argument data.*went outside"):
        lib.peek(0, 100_000)


def test_ctypes_parts_keep_their_distances(lib):
    class Pair(ctypes.Structure):
        _fields_ = (("left", ctypes.c_char * 8), ("right", ctypes.c_int * 2))

    pairs, data = (Pair * 2)(), bytearray(32)
    assert lib.address_of(pairs[1].right) - lib.address_of(pairs) == 24
    assert lib.address_of((ctypes.c_char * 4).from_buffer(data, 5)) - lib.address_of(data) == 5
    lib.keep(0, pairs[1].right)
    lib.poke(0, 4, 9)
    assert pairs[1].right[1] == 9


def test_a_twin_is_aligned_as_its_original_is(lib):
    whole = mmap.mmap(-1, 8192)
    assert lib.address_of(whole) % 4096 == 0
    for data in (np.zeros(size, np.uint8) for size in range(1, 200, 7)):
        assert lib.address_of(data) % 64 == data.ctypes.data % 64


def test_a_pointer_that_comes_back_is_a_window_on_the_original(lib):
    lib.keep(0, data := bytearray(b"abcdef"))
    pointer = lib.kept(0) + 2
    idle(lib)
    data[2] = ord("C")
    pointer[1] = ord("D")
    assert (pointer.read(2), pointer.read_string(), data) == (b"CD", b"CDef", b"abCDef")
    lib.stamp(pointer, 2, ord("x"))
    pointer.view(1)[0] = ord("y")
    assert data == b"abyxef" and lib.peek(0, 2) == ord("y")
    with pytest.raises(sfi.BadRange, match="past its end"):
        pointer.read(5)
    del data
    assert pointer[0] == lib.peek(0, 2) == ord("y")


def test_fields_take_any_object(lib):
    at = lib.cursor(out := bytearray(3), "name", total := [5])
    for value in b"abc":
        lib.put(at, value)
        total[0] += 10
    assert (out, total, at.next - lib.sfi.cast("unsigned char *", out)) == (b"abc", [38], 3)
    at.next, at.total = np.zeros(2, np.uint8), ctypes.c_long(1)
    lib.put(at, 9)
    assert ((at.next - 1)[0], at.total[0], at.name.read_string()) == (9, 2, b"name")


def test_lists_stay_in_step(lib):
    lib.keep_long(0, number := [1])
    for expected in (3, 15, 27):
        lib.add_to(0, 2)
        assert number == [expected]
        number[0] += 10
        idle(lib)
    next, left = [out := bytearray(3)], [3]
    while left[0]:
        lib.advance(next, left)
    assert out == b"\2\1\0" and (next[0] - 3).read(3) == out
    lib.keep_rows(1, rows := [first := bytearray(1), second := [0]])
    idle(lib)
    rows[0] = third = np.zeros(1, np.uint8)
    lib.poke_row(1, 0, 4), lib.poke_row(1, 1, 5)
    assert (first, second, third[0]) == (b"\0", [5], 4)
    lib.shift(points := [{"x": 1}, (2, 3), lib.point(4, y=5)], 3)
    assert [(each.x, each.y) for each in points] == [(2, 0), (3, 3), (5, 5)]


def test_a_kept_list_s_new_row_may_be_part_of_an_open_twin(lib):
    lib.keep_rows(1, rows := [None])
    idle(lib)
    whole = np.arange(8, dtype=np.uint8)
    rows[0] = whole[5:]
    assert lib.peek_row(1, whole[:1]) == 5


def test_a_list_that_is_put_to_another_use_matters_only_if_it_is_touched(lib):
    lib.keep_long(0, number := [1])
    lib.add_to(0, 1)
    number[0] = "text"
    assert lib.nothing(1) == 1
    with pytest.raises(sfi.Fault, match=r"keep_long: argument number: item 0: .* not str"):
        lib.add_to(0, 1)


def test_one_call_may_touch_very_many_buffers(load):
    lib, whole = load(), np.zeros((10_000, 3 * 4096), np.uint8)
    for rows in (
        [bytearray(2) for _ in range(300)],
        [bytearray(2) for _ in whole],
        [*whole[:, :2]],
    ):
        lib.fill_rows(rows, len(rows), 7)
        assert set(map(bytes, rows)) == {b"\7\10"}
        assert len(Path("/proc/self/maps").read_text().splitlines()) < 10_000


def test_a_list_of_structs_can_be_reordered_and_changed(lib):
    lib.shift(points := [(10, 0), (20, 0), (30, 0)], 3)
    points.reverse()
    lib.shift(points, 2)
    assert [each.x for each in points] == [32, 22, 11]
    lib.keep(0, lib.keep_points(points))
    points[1].y = 5
    assert lib.peek(0, 12) == 5


def test_the_untyped_api_sees_twins_too(lib):
    lib.keep(0, data := bytearray(2))
    assert (
        lib.around(0, lambda at: lib.sfi.domain.write(int(at) + 1, b"\7") or 0, 1) == 7 == data[1]
    )
    data[0] = 9
    assert lib.sfi.domain.read(int(lib.kept(0)), 2) == b"\t\7"


def test_a_collection_frees_what_has_died(load):
    lib = load()
    lib.keep(0, data := bytearray(b"x") * (100 * MEGABYTE))
    before = resident()
    del data
    gc.collect()
    assert resident() < before - 90 * MEGABYTE


def test_hidden_host_pointers_are_refused(load):
    class Either(ctypes.Union):
        _fields_ = (("text", ctypes.c_char_p), ("number", ctypes.c_long))

    class Base(ctypes.Structure):
        _fields_ = (("either", Either * 2),)

    class Derived(Base):
        _fields_ = (("number", ctypes.c_long),)

    for value in (Base(), Derived(), ctypes.byref(Derived()), ctypes.pointer(Base())):
        with pytest.raises(TypeError, match="host's pointers"):
            load().keep(0, value)


def test_only_what_the_library_changed_is_written_back(lib):
    lib.keep(0, data := bytearray(64))

    def visit(_):
        assert data[0] == 1
        data[1] = 5
        return 0

    assert lib.around(0, visit, 1) == 5 and data[:3] == b"\1\5\0"


def test_threads_fill_one_array_byte_by_byte(load):
    canvas = np.zeros(200_000, np.uint8)

    def paint(number):
        lib = load()
        lib.keep(0, canvas)
        for turn in range(1, 40):
            lib.fill(0, 50_001 * number, 50_001 - 4 * (number == 3), turn + number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(paint, range(4)))
    assert (canvas == 39 + np.arange(len(canvas)) // 50_001).all()


def test_a_callback_may_call_the_library(lib):
    lib.keep(0, data := bytearray(2))

    def visit(at):
        lib.poke(0, 1, at[0] + 100)
        idle(lib)
        return data[1]

    assert lib.around(0, visit, 3) == 2 * (101 + 102 + 103)


def test_greenlets_that_wait_in_callbacks_lose_nothing(lib):
    def count(slot):
        lib.keep(slot, data := bytearray(2))

        def visit(_):
            gevent.sleep(0)
            data[1] += 1
            return 0

        return lib.around(slot, visit, 10), data

    done = [each.get() for each in [gevent.spawn(count, slot) for slot in range(4)]]
    assert done == [(55, b"\n\n")] * 4


def test_many_threads_share_one_library(load):
    lib = load(threads=True)

    def work(slot):
        lib.keep(slot, data := np.zeros(300_000, np.uint8))
        for turn in range(1, 100):
            data[-1] = turn
            lib.fill(slot, 0, len(data) - 1, turn)
            lib.stamp(small := bytearray(5000), len(small), turn)
            assert lib.sum(slot, 0, len(data), 1) == turn * len(data) and set(small) == {turn}
        return set(data)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{99}] * 4


def test_the_child_of_a_fork_has_twins_of_its_own(load):
    lib = load()
    lib.keep(0, data := bytearray(b"a"))
    idle(lib)

    def in_child():
        lib.poke(0, 0, lib.peek(0, 0) + 1)
        assert data == b"b"

    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join()
    assert (child.exitcode, lib.peek(0, 0), data) == (0, ord("a"), b"a")


def test_a_wrapper_s_call_loses_nothing(load):
    lib = load()
    lib.keep(0, data := bytearray(2))
    lib.sfi.domain.wrap(lambda _: idle(lib), callbacks=True)
    assert lib.around(0, lambda _: 0, 3) == 0 and data[0] == 3


def test_a_library_s_own_thread_loses_no_write(load):
    lib = load(threads=True)
    lib.keep(0, number := np.zeros(1, np.int64))
    assert lib.start_counting(0) == 0
    others = [bytearray(1) for _ in range(3000)]
    for other in others:
        lib.stamp(other, 1, 1)
    assert lib.stop_counting() == number[0]


def test_system_calls_reach_closed_pages(load, tmp_path):
    (path := tmp_path / "file").write_bytes(content := os.urandom(MEGABYTE))
    for threads in (False, True):
        with (tmp_path / "out").open("wb") as out:
            lib = load(files={path: "ro"}, descriptors={9: out}, threads=threads)
        lib.keep(0, name := bytearray(os.fsencode(path)))
        lib.keep(1, data := bytearray(MEGABYTE))
        idle(lib)
        assert lib.read_in(1, lib.open_named(0), len(data)) == len(data) and data == content
        data.reverse()
        idle(lib)
        assert lib.write_out(1, 9, len(data)) == len(data)
        assert (tmp_path / "out").read_bytes() == data
        del name
        with pytest.raises(sfi.BadRange, match=r"keep: argument data: .* freed"):
            lib.open_named(0)


def test_a_call_from_another_domain_keeps_them_in_step(load, tmp_path):
    source = "void poke(int, long, int); int peek(int, long); void next(void) { poke(0, 0, peek(0, 0) + 1); }"
    compiled = compile_text(tmp_path / "caller.c", source)
    (header := tmp_path / "caller.h").write_text("void next(void);")
    lib = load()
    lib.keep(0, data := bytearray(1))
    caller = sfi.load(compiled, header=header, imports={"poke": lib.poke, "peek": lib.peek})
    for expected in (1, 12, 23):
        caller.next()
        assert data[0] == expected == lib.peek(0, 0)
        data[0] += 10


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("kind", [*MAKERS, "list"])
def test_use_after_death_is_a_fault_that_names_the_argument(lib, kind, waits):
    lib.keep_long(0, doomed := [0] if kind == "list" else np.frombuffer(MAKERS[kind](8), int))
    lib.add_to(0, 1)
    del doomed
    # Their twins must not take its address.
    for _ in range(2000 * waits):
        lib.stamp(bytearray(8), 8, 1)
    with pytest.raises(sfi.Fault, match=r"keep_long: argument number: .* after it had been freed"):
        lib.add_to(0, 1)


def test_two_libraries_keep_nothing_alive_for_each_other(load):
    first, second = load(), load()
    first.keep(0, data := bytearray(8)), second.keep(0, data)
    first.poke(0, 0, 3)
    assert second.peek(0, 0) == 3
    del data
    for lib in (first, second):
        with pytest.raises(sfi.Fault, match="freed"):
            lib.peek(0, 0)


def test_a_buffer_can_be_resized_and_is_then_another(lib):
    lib.keep(0, data := bytearray(b"a"))
    data += b"b"
    lib.keep(1, data)
    assert lib.peek(1, 1) == ord("b")
    with pytest.raises(sfi.Fault, match="changed its size"):
        lib.peek(0, 0)


def test_input_is_never_written_to(lib):
    for data in (bytearray(b"ab"), np.frombuffer(b"ab", np.uint8)):
        lib.keep_input(0, data)
        with pytest.raises(TypeError, match="keep_input: argument data: the library wrote to it"):
            lib.poke(0, 0, 1)
        assert bytes(data) == b"ab" and lib.peek(0, 0) == ord("a")
    with pytest.raises(TypeError, match="stamp: argument out: the library wrote to it"):
        lib.stamp(text := b"ab", 1, 0)
    lib.keep_input(0, text)
    assert lib.peek(0, 0) == ord("a")


def test_a_fault_leaves_buffers_as_they_were(lib):
    with pytest.raises(sfi.Fault, match="abort"):
        lib.crash_after(out := bytearray(1))
    lib.sfi.reset()
    assert lib.nothing(1) == 1 and out == b"\0"
    lib.stamp(out, 1, 2)
    assert out == b"\2"


def test_unrelated_views_of_one_memory_are_refused(tmp_path):
    (header := tmp_path / "two.h").write_text("void two(char *a, char *b);")
    lib = sfi.load(compile_text(tmp_path / "two.c", "void two() {}"), header=header)
    data = ctypes.create_string_buffer(8)
    with pytest.raises(TypeError, match="shares memory"):
        lib.two(data, (ctypes.c_char * 4).from_address(ctypes.addressof(data)))


@pytest.mark.parametrize("make", [bytes, str, bytearray])
def test_what_is_kept_outlasts_any_amount_of_other_data(load, make):
    lib, start = load(memory_limit=32 * MEGABYTE), resident()
    lib.keep_input(0, kept := make("kept") if make is str else make(b"kept"))
    for number in range(3000):
        size = 1 + number % 50 if number % 5 else 1_000_000 + number
        lib.keep_input(1, "x" * size if make is str else make(size))
    assert lib.kept(0).read_string() == b"kept" and lib.peek(0, 3) == ord("t") and kept
    assert resident() - start < 200 * MEGABYTE


def test_more_may_be_alive_than_fits_a_domain(load):
    lib = load()
    lib.keep(0, kept := bytearray(1))
    arrays = [mmap.mmap(-1, 700 * MEGABYTE) for _ in range(8)]
    for number, each in enumerate(2 * arrays):
        lib.stamp(each, 1, number)
    assert [each[0] for each in arrays] == [*range(8, 16)]
    huge = memoryview(mmap.mmap(-1, 6 << 30, flags=mmap.MAP_PRIVATE | 0x4000))  # MAP_NORESERVE
    for start in range(0, len(huge), 1 << 29):
        lib.stamp(huge[start : start + 8], 8, 1)
    assert all(huge[:: 1 << 29])
    lib.poke(0, 0, 9)
    assert kept == b"\t"
    with pytest.raises(sfi.OutOfMemory):
        lib.stamp(huge, 1, 1)


def test_live_bytes_do_not_pile_up(load):
    lib, pieces = load(), [bytes(MEGABYTE + number) for number in range(500)]
    lib.keep_input(0, kept := b"kept" * 1000)
    addresses = {lib.address_of(each) >> 20 for each in pieces}
    assert len(addresses) < 300 and lib.kept(0).read_string() == kept


def test_a_string_goes_back_as_the_library_s_own_pointer(lib):
    name = lib.name_of(0)
    assert (name, repr(name), hash(name)) == (b"first", "b'first'", hash(b"first"))
    assert lib.is_own(name) and not lib.is_own(b"first")
    assert lib.is_own(lib.cursor(name=name).name)
    assert {type(pickle.loads(pickle.dumps(name))), type(copy.deepcopy(name))} == {bytes}
    # Once the library has changed it, or been reset, it is the bytes that count.
    second = lib.name_of(1)
    lib.scribble("other")
    assert lib.scribble(second) == b"second"
    lib.sfi.reset()
    assert not lib.is_own(name) and lib.scribble(name) == b"first"


def test_ctypes_pointers_lead_to_their_objects(lib):
    number, text, values = ctypes.c_long(1), ctypes.create_string_buffer(4), np.zeros(4, np.uint8)
    for pointer in (ctypes.byref(number), ctypes.pointer(number), number):
        lib.keep_long(0, pointer)
        lib.add_to(0, 1)
    lib.stamp(ctypes.byref(text, 2), ctypes.c_size_t(1), ctypes.c_int(65))
    lib.stamp(ctypes.cast(text, ctypes.c_void_p), 1, 66)
    lib.stamp(values[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_ubyte)), 1, 1)
    lib.stamp(values[2:].ctypes, 1, 2)
    assert (number.value, text.raw, values.tolist()) == (4, b"B\0A\0", [0, 1, 2, 0])
    assert lib.scribble(ctypes.c_char_p(b"abc")) == b"abc"
    assert lib.make_token(ctypes.byref(token := ctypes.c_void_p())) == lib.check_token(token)
    assert lib.address_of(ctypes.c_void_p()) == lib.address_of(ctypes.c_char_p()) == 0


def test_a_pointer_to_an_element_reaches_the_rest_of_its_array(lib):
    data, matrix = bytearray(range(9)), np.arange(12, dtype=np.uint8).reshape(3, 4)
    lib.keep(0, ctypes.byref(ctypes.c_ubyte.from_buffer(data, 2)))
    assert lib.sum(0, 0, 7, 1) == sum(data[2:])
    lib.keep(0, ctypes.byref(ctypes.c_ubyte.from_buffer(memoryview(text := bytearray(b"123"))[:2])))
    assert [lib.peek(0, index) for index in range(3)] == [*text[:2], 0]
    for column in (matrix.copy()[:, 1], matrix.copy()[0, 1:]):
        lib.keep(0, column.ctypes)
        assert lib.sum(0, 0, 3, 4) == 1 + 5 + 9
    lib.keep(0, (transposed := matrix.copy(order="F")).ctypes)
    assert lib.peek(0, 1) == transposed[1, 0]


def test_a_read_well_past_a_slice_is_a_fault(lib):
    lib.keep_input(0, part := np.ones(3000, np.uint8)[5:50])
    with pytest.raises(sfi.Fault, match="went outside"):
        lib.peek(0, len(part) + 80)


def test_a_gathered_copy_takes_no_strides_and_cannot_be_kept(load):
    column = np.arange(12, dtype=np.uint8).reshape(3, 4)[:, 1]
    assert load().sum_of(column, 3, 1) == 1 + 5 + 9
    with pytest.raises(sfi.Fault, match=r"sum_of: argument data \(not contiguous.*`.ctypes`"):
        load().sum_of(column, 2, 3)
    (lib := load()).keep_input(0, column)
    with pytest.raises(sfi.Fault, match="ended with its call"):
        lib.peek(0, 0)


def test_slices_of_a_pointer_can_be_set(lib):
    lib.keep(0, data := bytearray(6))
    lib.kept(0)[1:3], lib.kept(0)[3:6:2] = b"ab", [1, 2]
    assert data == b"\0ab\1\0\2"


def test_ctypes_numbers_go_by_value_to_a_variadic_function(lib):
    c, number = ctypes, ctypes.c_int(9)
    given = c.c_short(-3), c.c_char(b"a"), c.c_long(1 << 40), c.c_float(0.5), c.c_longdouble(2)
    total = lib.mixed("iildgsp", *given, c.c_char_p(b"abc"), c.byref(number))
    assert total == -3 + 97 + (1 << 40) + 0.5 + 2 + 3 + 10 and number.value == 10


MISTAKES = {
    "lib.stamp(np.zeros(4).ctypes.data, 1, 1)": "stamp: argument out: .* pass the object itself",
    "lib.stamp(ctypes.c_void_p(id(lib)), 1, 1)": "address of the host's.* pass the object itself",
    "lib.advance(ctypes.byref(ctypes.c_void_p(id(lib))), [1])": "address of the host's",
    "lib.advance(ctypes.byref(ctypes.c_char_p(b'')), [1])": r"argument next: .*`\[None\]`",
    "lib.advance(bytearray(8), [1])": "argument next: .* put it in a list",
    "lib.make_token(ctypes.c_void_p(8))": "byref",
    "lib.sum_of(np.ones((2, 2), 'B', order='F'), 4, 1)": "Fortran's order; pass its `.T`",
    "lib.cursor(name=np.ones(4, 'B')[::2])": "cursor.name: .* must be contiguous",
    "np.asarray(lib.sfi.cast('int *', bytearray(4)))": "frombuffer",
    "lib.keep(0, b := bytearray(2)), lib.around(0, ctypes.CFUNCTYPE(None)(int), 1)": "no CFUNCTYPE",
    "lib.nothing('1')": "nothing: argument number: int needs an integer, not str",
    "lib.nothing()": "nothing takes 1 arguments, not 0",
    "lib.point(1, 2, 3)": "point has 2 fields, not 3",
    "lib.point(1, x=2)": "point.x is given twice",
    "lib.point(y=0.5)": "point.y: int needs an integer",
    "lib.shift([{'x': None}], 1)": r"shift: argument points: item 0: point.x: ",
    "lib.mixed('i', [1])": "mixed: argument #2: the type of this list's elements",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors_say_where_and_what_to_type(load, mistake):
    with pytest.raises(TypeError, match=MISTAKES[mistake]):
        eval(mistake, globals(), {"lib": load()})


def test_help_shows_the_declaration(load):
    lib = load()
    assert "void stamp(void *out, size_t size, int value)" in pydoc.render_doc(lib.stamp)
    assert (lib.nothing.__name__, "..." in lib.mixed.__doc__) == ("nothing", True)


def test_a_dropped_library_is_freed_with_no_collection(load):
    def use(lib):
        lib.keep(0, data := bytearray(2))
        lib.around(0, lambda _: 0, 1), lib.mixed("s", "a"), lib.name_of(0), lib.sfi.buffer(8)
        lib.make_token(token := [None])
        lib.sfi.keep(lib.cursor(data, "name"))
        return weakref.ref(lib.sfi.domain), token

    load()
    gc.disable()
    try:
        domain, token = use(load())
        assert domain() is not None
        del token
        assert domain() is None
    finally:
        gc.enable()


def test_a_library_in_a_cycle_is_collected(load):
    lib = load()
    lib.keep_rows(0, rows := [None])
    rows.append(lib)
    lib.cursor_for_good = lib.cursor(total=[0])
    lib.make_token(token := [None])
    token.append(token)
    domain = weakref.ref(lib.sfi.domain)
    del lib, rows, token
    gc.collect()
    assert domain() is None


def test_a_library_holds_no_array(lib):
    lib.keep(0, data := np.zeros(8))
    gone = weakref.ref(data)
    del data
    assert gone() is None


def test_a_reset_after_a_fault_lets_buffers_go(lib):
    def request():
        values = np.frombuffer(lib.sfi.buffer(8), np.int8)
        lib.crash_after(values)

    own = lib.sfi.buffer(8)
    try:
        request()
    except sfi.Fault:
        lib.sfi.reset()
    assert lib.nothing(1) == 1
    with pytest.raises(ValueError, match="released"):
        own[0]


def test_the_commonest_arguments_need_no_python_code(load):
    lib, events = load(), []
    values, out, at = np.zeros(4, np.uint8), bytearray(4), lib.cursor(total=[0])
    stamp, keep_long, put, kept, address_of = (
        lib.stamp,
        lib.keep_long,
        lib.put,
        lib.kept,
        lib.address_of,
    )

    def calls():
        stamp(values[1:], 2, 1), stamp(memoryview(out)[1:], 1, 2), keep_long(0, cell := [1])
        at.next = out
        put(at, 3), address_of(b"text"), address_of("text"), address_of(None)
        return kept(0)[0], at.total[0], cell

    calls()
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_name))
    try:
        result = calls()
    finally:
        sys.setprofile(None)
    assert (result, events) == ((1, 2, [1]), ["calls"])
