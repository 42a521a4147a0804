"""Several domains from Python, with no header: links, wrappers, regions and pools."""

import errno
import gc
import threading
import weakref

import pytest

import sfi
from support import build_module

SOURCE = """
#include <unistd.h>
long next(long);
static long total;
long relay(long depth) { return depth ? next(depth - 1) + 1 : 0; }
long forward(long value) { return next(value); }
long call(long (*function)(long), long value) { return function(value); }
long subtract(long a, long b) { return a - b; }
long add_up(long value) { return total += value; }
long load(long *at) { return *at; }
long store(long *at, long value) { return *at = value; }
long process_id(void) { return getpid(); }
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    source = tmp_path_factory.mktemp("node") / "node.c"
    return sfi.Module(build_module(source, SOURCE, "--import=next"))


@pytest.fixture
def make(node):
    return lambda to=None, **options: sfi.Domain(
        node, imports={"next": to or sfi.constant(7)}, **options
    )


def test_what_an_entry_can_lead_to(make):
    client, subtract = make(), make().function("subtract")
    for target, expected in [
        (sfi.constant(-1), -1),
        (lambda value: value + 1, 9),
        (sfi.with_constant(subtract, 50), 42),
        (sfi.with_constant(sfi.with_constant(subtract, 50), 1), 49),
        (sfi.with_constant(lambda hidden, value: len(hidden) - value, "abc"), -5),
    ]:
        client.rebind("next", target)
        client.reset()
        assert client.function("forward")(8) == expected
        assert client.function("call")(client.add_callback(target), 8) == expected
    with pytest.raises(sfi.NotFound, match="no import is named `last`"):
        client.rebind("last", subtract)


def test_a_client_keeps_its_server_and_a_cycle_is_collected(make):
    first = make(make().function("add_up"))
    gc.collect()
    assert [first.function("forward")(2) for _ in range(2)] == [2, 4]
    second = make(first.function("relay"))
    first.rebind("next", second.function("relay"))
    assert first.function("relay")(100) == 100
    with pytest.raises(sfi.TooDeep):
        first.function("relay")(10**7)
    gone = weakref.ref(first)
    del first, second
    gc.collect()
    assert gone() is None


def test_wrappers_stack_and_come_off(make):
    client, log = make(make().function("add_up"), name="client"), []

    def double(crossing):
        crossing.arguments = [2 * crossing.arguments[0]]
        crossing.answer(crossing.proceed() + client.function("subtract")(1000, 0))

    class Logger:
        def note(self, crossing):
            log.append((crossing.caller, crossing.kind, crossing.name, crossing.arguments[0]))

    logger = Logger()
    client.wrap(double, imports="next")
    client.wrap(logger.note, imports=True, callbacks=True)
    assert client.function("forward")(3) == 1006
    assert client.unwrap(double) and not client.unwrap(double)
    assert client.function("call")(client.add_callback(sfi.constant(5)), 4) == 5
    assert client.function("process_id")() == 2
    assert log == [("client", "import", "next", 3), ("client", "callback", None, 4)]
    assert client.unwrap(logger.note) and client.function("forward")(1) == 7 and len(log) == 2
    with pytest.raises(sfi.NotFound, match="last"):
        client.wrap(logger.note, imports=["next", "last"])
    assert client.function("forward")(1) == 8 and len(log) == 2


def test_system_calls_are_wrapped_from_start_up_on(make):
    seen = []
    client = make(wrappers=[lambda crossing: seen.append((crossing.proceed(), crossing.trace))])
    assert any(line.startswith("brk(") for _, line in seen)
    client.wrap(lambda crossing: crossing.refuse(errno.EPERM), syscalls=["getpid"])
    assert client.function("process_id")() == -errno.EPERM
    client.wrap(lambda crossing: crossing.redirect(lambda: 39), syscalls=[39])
    assert client.function("process_id")() == 39
    with pytest.raises(sfi.Error, match="no system call is named `getpud`"):
        client.wrap(print, syscalls="getpud")


def test_a_wrapper_can_contain_a_fault_or_end_the_call(make):
    server = make(name="server")
    client, caught = make(server.function("load")), []

    def contain(crossing):
        try:
            crossing.proceed()
        except sfi.Fault as fault:
            caught.append(fault.domain)
            server.reset()
            crossing.answer(-1)

    client.wrap(contain, imports=True)
    assert (client.function("forward")(16), caught) == (-1, ["server"])
    client.wrap(lambda _: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        client.function("forward")(16)


def test_a_crossing_serves_only_its_own_wrapper(make):
    client, kept, errors = make(), [], []

    def misuse(_=None):
        try:
            kept[0].proceed()
        except sfi.Error as error:
            errors.append(error)

    def wrapper(crossing):
        kept.append(crossing)
        (thread := threading.Thread(target=misuse)).start()
        thread.join()
        client.function("call")(client.add_callback(misuse), 0)

    client.wrap(wrapper, imports=True)
    assert client.function("forward")(0) == 7
    misuse()
    assert len(errors) == 3 and all("its own wrapper" in str(each) for each in errors)


def test_regions(make):
    region = sfi.Region(5000)
    writer, reader = make(share={region: "rw"}), make()
    address = reader.share(region, "ro")
    assert (region.size, address) == (8192, reader.base + region.offset)
    writer.function("store")(address + 8, 5)
    region.view()[8] += 1
    assert reader.function("load")(region.offset + 8) == region.view()[8] == 6
    assert region.read(region.locate(address + 8), 1) == b"\6" and region.locate(0) is None
    with pytest.raises(sfi.Error, match="do not fit"):
        region.read(0, 2**40)
    with pytest.raises(sfi.Fault, match="write"):
        reader.function("store")(address, 1)

    writer.unshare(region)
    assert writer.lend(region, "rw", lambda at: writer.function("store")(at, 9), start=4096) == 9
    assert region.read(4096, 1) == b"\x09"
    with pytest.raises(sfi.Fault):
        writer.function("load")(region.offset + 4096)


def test_an_exclusive_pool_gives_each_lease_its_own_domain(node):
    with sfi.Pool(2, exclusive=True, imports={"next": lambda: 7}) as pool:
        with pool.get(node, "a") as first, pool.get(node, "a") as second:
            bases = {first.base, second.base}
            with pytest.raises(sfi.Fault):
                first.function("load")(0)
            assert second.function("forward")(0) == 7
        with pool.get(node, "a") as again:
            assert len(bases) == 2 and again.base in bases


def test_pools(node):
    def add(origin, value):
        with pool.get(node, origin) as domain:
            return domain.function("add_up")(value), domain.base

    with sfi.Pool(2, imports={"next": lambda: 7}) as pool:
        (_, first), (_, second) = add("a", 1), add(b"b", 10)
        assert add("a", 1) == (2, first) and add("c", 5) == (5, second) and len(pool) == 2
        with pool.get(node, "a") as domain, pool.get(node, "c"):
            assert domain.function("forward")(0) == 7 and not pool.evict(node, "a")
            with pytest.raises(sfi.PoolFull):
                add("d", 1)
            with pytest.raises(sfi.Fault):
                domain.function("load")(0)
        assert add("a", 1) == (1, first)
        # What is left of a lease never reaches another tenant.
        assert add("c", 0)[0] == 5 and add("d", 3)[0] == 3
        with pytest.raises(sfi.Error, match="closed"):
            domain.function("add_up")(1)
        assert pool.evict(node, "d") and len(pool) == 1


def test_what_a_tenant_binds_outlasts_its_lease(node, make):
    seen = []
    with sfi.Pool(1, imports={"next": sfi.constant(7)}) as pool:
        with pool.get(node, "a") as domain:
            domain.rebind("next", make().function("add_up"))
            domain.wrap(seen.append, imports=True)
        del domain
        gc.collect()
        with pool.get(node, "a") as domain:
            assert domain.function("forward")(2) == 2 and domain.unwrap(seen.append)
            assert domain.function("forward")(2) == 4 and len(seen) == 1
        del domain
        with pool.get(node, "b") as domain:
            assert domain.function("forward")(2) == 7


def test_a_program_runs_from_bytes(tmp_path):
    source = "int main(int argc, char **argv) { return argv[argc - 1][0]; }"
    module = sfi.Module.from_bytes("it", build_module(tmp_path / "it.c", source).read_bytes())
    assert (module.name, sfi.run(module), sfi.run(module, "A")) == ("it", ord("i"), ord("A"))
