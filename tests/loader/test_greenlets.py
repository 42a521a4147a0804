"""Calls that interleave on one thread, because a callback switches to another greenlet."""

import gc
import threading
import time
from pathlib import Path

import gevent
import greenlet
import pytest

import sfi
from support import Policy, build_module
from support.timing import in_time

SOURCE = """
long each(long (*visit)(long), long count) {
    long sum = 0;
    for (long i = 0; i < count; i++) sum += visit(i);
    return sum;
}

long read_twice(void (*read)(char *buffer), long depth) {
    volatile char padding[depth + 1];
    char buffer[2];
    read(buffer), read(buffer + 1);
    return buffer[0] + buffer[1] + (padding[0] = 0);
}

void spin(void) { for (;;) __asm__ volatile(""); }
"""
HEADER = """
long each(long (*visit)(long), long count);
long read_twice(void (*read)(char *buffer), long depth);
void spin(void);
"""


@pytest.fixture(scope="module", params=[Policy(), Policy(threads=True)], ids=str)
def load(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("greenlets")
    module = build_module(folder / "visits.c", SOURCE, policy=request.param)
    (folder / "visits.h").write_text(HEADER)
    return lambda **options: sfi.load(module, header=folder / "visits.h", **options)


def deeper(depth, work):
    """Greenlets that wait at different depths overwrite each other's frames in different ways."""
    return next(map(deeper, [depth - 1], [work])) if depth else work()


def run_all(jobs):
    spawned = [gevent.spawn(deeper, index % 5, job) for index, job in enumerate(jobs)]
    gevent.joinall(spawned, raise_error=True)
    return [each.value for each in spawned]


def pause_and_answer(value):
    gevent.sleep(0.001 * (value % 3))
    return value


def suspended(call):
    """A greenlet that waits in the first callback of `call`, which is given that callback."""
    waiting = greenlet.greenlet(lambda: call(lambda value: waiting.parent.switch() or value))
    waiting.switch()
    return waiting


@pytest.mark.parametrize("library_count", [30, 1])
def test_callbacks_block(load, library_count):
    libraries = [load() for _ in range(library_count)]
    jobs = [
        lambda count=count: libraries[count % library_count].each(pause_and_answer, count)
        for count in range(30)
    ]
    assert run_all(jobs) == [sum(range(count)) for count in range(30)]
    for library in libraries:
        library.sfi.reset()


def test_each_call_has_its_own_stack_in_the_domain(load):
    library = load()

    def job(number):
        def read(buffer):
            pause_and_answer(number)
            buffer[0] = number
            assert library.each(pause_and_answer, 3) == 3

        return library.read_twice(read, 100 * (number % 4))

    assert run_all([lambda it=it: job(it) for it in range(20)]) == [2 * it for it in range(20)]


def test_a_time_limit_binds_only_its_own_greenlet(load):
    hasty, patient, nested = in_time(lambda: load(timeout=0.2)), load(), load()
    waiting = suspended(lambda visit: hasty.each(lambda value: visit(value) or nested.spin(), 1))
    time.sleep(0.25)
    for depth in range(8):
        assert deeper(depth, lambda: patient.each(lambda value: value, 3)) == 3
    with pytest.raises(sfi.Timeout):
        waiting.switch()


def test_a_greenlet_that_is_killed_or_dropped_ends_only_its_own_call(load):
    killed, dropped, bystander = load(), load(), load()
    waiting = [suspended(lambda visit, it=it: it.each(visit, 1)) for it in (killed, dropped)]
    last = suspended(lambda visit: bystander.each(visit, 1))
    with pytest.raises(KeyError):
        waiting[0].throw(KeyError)
    with pytest.raises(sfi.Busy):
        dropped.sfi.reset()
    waiting[1].throw()
    del waiting
    gc.collect()
    assert last.switch() == 0
    for library in killed, dropped:
        library.sfi.reset()
        assert library.each(lambda value: value, 3) == 3


def test_an_exception_is_raised_in_its_own_greenlet_alone(load):
    library = load()
    first, failing, last = (suspended(lambda visit: library.each(visit, 1)) for _ in range(3))
    with pytest.raises(KeyError):
        failing.throw(KeyError)
    for bystander in first, last:
        with pytest.raises(sfi.NeedsReset):
            bystander.switch()


def test_a_reset_gives_up_the_greenlets_of_a_thread_that_has_ended(load):
    library, left = load(), []
    thread = threading.Thread(
        target=lambda: left.append(suspended(lambda visit: library.each(visit, 1)))
    )
    thread.start()
    thread.join()
    # `join` returns a moment before the thread has gone.
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        time.sleep(0.001)
    library.sfi.reset()
    assert library.each(lambda value: value, 3) == 3


def test_a_crossing_is_of_no_use_to_another_greenlet(load):
    domain, kept = load().sfi.domain, []

    def call(switch):
        domain.wrap(lambda it: (kept.append(it), switch(0), it.answer(7)), callbacks=True)
        return domain.function("each")(domain.add_callback(lambda: 0), 1)

    waiting = suspended(call)
    with pytest.raises(sfi.Error, match="only by its own wrapper"):
        deeper(20, lambda: kept[0].name)
    assert waiting.switch() == 7


def test_programs_whose_hooks_block(tmp_path):
    source = "#include <unistd.h>\nint main(void) { return getpid() + getpid(); }"
    module = sfi.Module(build_module(tmp_path / "main.c", source))
    assert run_all([lambda: sfi.run(module, hook=lambda _: gevent.sleep(0))] * 5) == [4] * 5
