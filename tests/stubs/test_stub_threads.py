"""Several of the host's threads in one domain, and the domain's own threads in the host's code."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stub_tools import HERE, build_host, generate

import sfi
from support import compile_file, link_module, run

HEADER, RULES = HERE / "library/crew.h", HERE / "library/crew.toml"


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crew")
    return compile_file(HERE / "library/crew.c", folder / "crew.o", "-O2")


@pytest.fixture
def load(crew):
    return lambda **options: sfi.load(
        crew, header=HEADER, marshalling=RULES, threads=True, **{"timeout": 60, **options}
    )


def in_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return [*pool.map(function, range(count))]


def test_python_threads_are_inside_together_each_with_its_own_state(load):
    lib = load(memory_limit=200 << 20)

    def work(number):
        assert lib.meet(4) == 4
        for turn in range(1, 301):
            assert lib.sum(np.full(20_000 * (turn % 2) + 1, number, np.int32), 1) == number
            assert lib.sum([turn, number], 2) == lib.apply(lambda it: it + number, turn)
            lib.upper(out := bytearray(20), f"t{number} {turn}".encode())
            assert out.rstrip(b"\0") == f"T{number} {turn}".encode() and lib.my_calls() == turn
        return lib.meet(4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert in_threads(4, work) == [4] * 4
    finally:
        sys.setswitchinterval(interval)


def test_a_call_that_kept_the_interpreter_s_lock_lets_it_go(load):
    meet = load().meet
    assert all(meet(1) for _ in range(20))
    assert in_threads(2, lambda _: meet(2)) == [2, 2]


def test_without_threads_a_second_caller_is_refused_and_no_worker_starts(crew):
    lib = sfi.load(crew, header=HEADER)
    assert not lib.sfi.domain.module.has_threads and lib.on_workers(abs, 1) == -1
    with pytest.raises(sfi.Busy):
        lib.apply(lambda _: in_threads(1, lambda _: lib.my_calls()), 0)


def test_workers_run_python_callbacks_and_wrappers(load):
    lib, seen = load(), set()
    lib.sfi.domain.wrap(lambda _: seen.add(threading.get_ident()), callbacks=True)
    assert lib.on_workers(lambda value: lib.meet(4) + lib.sum([value], 1), 4) == 22
    assert len(seen - {threading.get_ident()}) == 4
    with pytest.raises(ZeroDivisionError):
        lib.on_workers(lambda value: 1 // value, 4)
    lib.sfi.reset()
    assert lib.on_workers(abs, 3) == 3


def test_the_thread_limit(load):
    lib = load(thread_limit=3)
    assert lib.on_workers(lambda _: lib.sfi.domain.thread_count, 1) == 2
    lib = load(thread_limit=1)
    assert lib.on_workers(abs, 1) == -1
    with pytest.raises(sfi.TooManyThreads):
        in_threads(1, lambda _: lib.my_calls())
    assert lib.my_calls() == 1


def test_a_fault_on_one_thread_ends_the_others_calls(load):
    lib = load()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: lib.meet(2) and lib.meet(2))
        lib.meet(2)
        with pytest.raises(sfi.Fault, match="abort"):
            lib.crash()
        assert isinstance(waiting.exception(), sfi.Fault)
    lib.sfi.reset()
    assert lib.my_calls() == 1


def test_text_that_changes_is_read_once(load):
    with load() as lib:
        assert {lib.shifting_text() for _ in range(2000)} <= {b"x", b"x" * 2000}


@pytest.mark.parametrize("ending", ["reset", "close", "crash", "raise"])
def test_a_domain_ends_while_its_threads_want_the_interpreter(load, ending):
    lib, calls, busy = load(), itertools.count(), threading.Event()
    for _ in range(3):
        lib.pester(lambda _: (next(calls) > 100 and busy.set()) or 0)
    assert busy.wait(60)
    if ending == "crash":
        with pytest.raises(sfi.Fault):
            lib.crash()
    if ending == "raise":
        with pytest.raises(ZeroDivisionError):
            lib.apply(lambda value: 1 // value, 0)
    lib.sfi.close() if ending == "close" else lib.sfi.reset()
    assert next(calls) + 1 == next(calls)


@pytest.mark.parametrize("ending", ["", "del lib; gc.collect()"])
def test_python_exits_while_workers_call_it(crew, load, ending):
    script = f"""
import gc, sfi, time
lib = sfi.load({str(crew)!r}, header={str(HEADER)!r}, marshalling={str(RULES)!r}, threads=True)
lib.pester(lambda _: time.sleep(0.0001) or 0), lib.pester(abs)
time.sleep(0.02)
{ending}
"""
    load()
    assert run(sys.executable, "-c", script, timeout=60).stderr == ""


def test_a_worker_drops_the_library_while_another_wants_the_interpreter(crew, load):
    script = f"""
import gc, os, sfi, threading, time
for _ in range(8):
    lib = sfi.load({str(crew)!r}, header={str(HEADER)!r}, marshalling={str(RULES)!r}, threads=True)
    inside, dropped = threading.Event(), threading.Event()
    lib.pester(lambda _: inside.set() or dropped.wait()), lib.pester(abs)
    inside.wait()
    del lib
    gc.collect()
    dropped.set()
    while "sfi-domain" in os.popen(f"cat /proc/{{os.getpid()}}/task/*/comm 2>&1").read():
        time.sleep(0.01)
        gc.collect()
"""
    load()
    assert run(sys.executable, "-c", script, timeout=60).stderr == ""


@pytest.mark.parametrize(("language", "suffix"), [("c", "c"), ("c++", "cc"), ("rust", "rs")])
def test_a_compiled_host(crew, tmp_path, language, suffix):
    module = link_module(tmp_path / "crew.sfi", crew, "--threads")
    generate(module, language, "--header", HEADER, "--marshalling", RULES)
    assert run(build_host(HERE / f"hosts/crew_host.{suffix}", tmp_path), module).stdout == "done\n"
