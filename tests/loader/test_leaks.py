"""What a domain or a pool was given goes when nothing can call it any more."""

import contextlib
import gc
import itertools
import threading
import weakref
from pathlib import Path

import pytest

import sfi
from support import build_module

SOURCE = """
#include <pthread.h>
long next(long);
long forward(long value) { return next(value); }
long call(long (*function)(long), long value) { return function(value); }
long load(long *at) { return *at; }
long start(void *(*function)(void *)) { return pthread_create(&(pthread_t){0}, 0, function, 0); }
"""
IMPORTS = {"next": sfi.constant(7)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build_module(tmp_path_factory.mktemp("leaks") / "it.c", SOURCE, "--import=next")


@pytest.fixture(scope="module")
def threads_path(tmp_path_factory):
    source = tmp_path_factory.mktemp("leaks") / "it.c"
    return build_module(source, SOURCE, "--import=next", "--threads")


@pytest.fixture(params=["path", "threads_path"])
def modules(request):
    return [sfi.Module(request.getfixturevalue(request.param)) for _ in range(2)]


class Request:
    """It refers to its domain, as a host's objects often do."""

    def __init__(self, alive, domain=None):
        self.domain = domain
        alive.add(self)

    def visit(self, _):
        return 1

    def fail(self, _):
        raise ValueError(self)


def count(alive):
    gc.collect()
    return len(alive)


def give_server(domain, request):
    request.domain = sfi.Domain(domain.module, imports={"next": request.visit})
    domain.rebind("next", request.domain.function("forward"))


def give_error(domain, request):
    with contextlib.suppress(ValueError):
        domain.function("call")(domain.add_callback(request.fail), 0)


GIFTS = {
    "callback": lambda domain, request: domain.add_callback(request.visit),
    "import": lambda domain, request: domain.rebind("next", request.visit),
    "wrapper": lambda domain, request: domain.wrap(request.visit),
    "server": give_server,
    "error": give_error,
}


@pytest.mark.parametrize("is_circular", [False, True])
@pytest.mark.parametrize("give", GIFTS.values(), ids=GIFTS)
def test_a_pool_keeps_only_what_its_present_tenants_were_given(modules, give, is_circular):
    alive, pool = weakref.WeakSet(), sfi.Pool(2, imports=IMPORTS)

    def serve(module, origin):
        with pool.get(module, origin) as domain:
            give(domain, Request(alive, domain if is_circular else None))

    for origin in range(30):
        serve(modules[origin % 3 == 0], str(origin))
    assert count(alive) == 2
    assert pool.evict(modules[0], "29") and count(alive) == 1
    pool.close()
    assert count(alive) == 0


@pytest.mark.parametrize("give", GIFTS.values(), ids=GIFTS)
def test_a_forgotten_pool_is_collected(modules, give):
    alive, pool = weakref.WeakSet(), sfi.Pool(2, imports=IMPORTS)
    with pool.get(modules[0], "a") as domain:
        give(domain, Request(alive, domain))
    del pool, domain
    assert count(alive) == 0


def test_a_pool_s_reset_of_a_stopped_domain_drops_its_callbacks(modules):
    alive = weakref.WeakSet()
    with sfi.Pool(1, imports=IMPORTS) as pool:
        for callbacks in (5, 1):
            with pool.get(modules[0], "a") as domain, pytest.raises(sfi.Fault):
                for _ in range(callbacks):
                    domain.add_callback(Request(alive).visit)
                domain.function("load")(0)
        assert count(alive) == 1


@pytest.mark.parametrize("give", GIFTS.values(), ids=GIFTS)
def test_a_closed_domain_keeps_nothing(modules, give):
    alive = weakref.WeakSet()
    with sfi.Domain(modules[0], imports=IMPORTS) as domain:
        give(domain, Request(alive))
    assert count(alive) == 0


def swap_callback(domain, request):
    pointer = domain.add_callback(request.visit)
    assert domain.function("call")(pointer, 0) == 1
    domain.remove_callback(pointer)


def swap_wrapper(domain, request):
    domain.wrap(request.visit)
    assert domain.unwrap(request.visit)


def swap_import(domain, request):
    domain.rebind("next", request.visit)
    domain.rebind("next", IMPORTS["next"])


@pytest.mark.parametrize("swap", [swap_callback, swap_wrapper, swap_import])
def test_what_is_removed_during_a_call_does_not_pile_up(modules, swap):
    alive, domain = weakref.WeakSet(), sfi.Domain(modules[0], imports=IMPORTS)

    def event_loop(_):
        for _ in range(50):
            swap(domain, Request(alive))
        return count(alive)

    pointer = domain.add_callback(event_loop)
    for _ in range(3):
        assert domain.function("call")(pointer, 0) <= 1
        assert count(alive) == 0
    assert domain.function("forward")(0) == 7


def test_an_exception_that_no_call_collects_does_not_keep_its_domain(threads_path):
    alive, may_fail, is_failing = weakref.WeakSet(), threading.Event(), threading.Event()
    requests = [Request(alive, sfi.Domain(sfi.Module(threads_path), imports=IMPORTS))]

    def fail():
        may_fail.wait()
        is_failing.set()
        requests[0].fail(0)

    domain = requests[0].domain
    assert domain.function("start")(domain.add_callback(fail)) == 0
    may_fail.set()
    is_failing.wait()
    while not domain.needs_reset:
        pass
    del domain
    requests.clear()
    assert count(alive) == 0


def resources():
    gc.collect()
    mappings = Path("/proc/self/maps").read_text()
    descriptors = len([*Path("/proc/self/fd").iterdir()])
    return descriptors, mappings.count("sfi-module"), mappings.count("sfi-region")


def test_descriptors_and_mappings_are_given_back(modules, path, tmp_path):
    def use_everything():
        module, region = sfi.Module.from_bytes("it", path.read_bytes()), sfi.Region(1)
        with (tmp_path / "file").open("w") as file:
            grants = {"descriptors": {3: file}, "directories": {tmp_path: "rw"}}
            pool = sfi.Pool(2, imports=IMPORTS, share={region: "ro"}, timeout=100, **grants)
        for each, give in itertools.product([module, *modules], GIFTS.values()):
            with pool.get(each, str(give)) as domain, contextlib.suppress(sfi.Fault):
                give(domain, Request(set(), domain))
                domain.function("load")(0)

    before = resources()
    for _ in range(3):
        use_everything()
    assert resources() == before
