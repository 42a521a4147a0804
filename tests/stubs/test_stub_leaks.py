"""What Python's stubs were given goes with its lease or its library."""

import gc
import weakref

import pytest

import sfi

IMPORTS = {"host_scale": sfi.constant(1)}


@pytest.fixture
def library(kit):
    return sfi.load(kit.module, header=kit.header, marshalling=kit.rules, imports=IMPORTS)


def give_callbacks(library, alive):
    plain, wrapped = (lambda a, b: a + b), (lambda a, b: a * b)
    alive |= {plain, wrapped}
    assert library.apply(plain, 2, 3) == 5
    assert library.apply(library.sfi.callback(wrapped), 2, 3) == 6


def test_a_lease_s_callbacks_end_with_it(library):
    alive = weakref.WeakSet()
    with sfi.Pool(1, imports=IMPORTS) as pool:
        for _ in range(5):
            with library.sfi.lease(pool, "a") as tenant:
                give_callbacks(tenant, alive)
        gc.collect()
        assert not alive


@pytest.mark.parametrize("end", ["reset", "close"])
def test_a_library_s_callbacks_end_with_its_domain(library, end):
    alive = weakref.WeakSet()
    give_callbacks(library, alive)
    getattr(library.sfi, end)()
    gc.collect()
    assert not alive
