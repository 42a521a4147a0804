import array
import contextlib
import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from calls import PAGE, mappings, mmap, put, syscall, word

import sfi
from support import Policy, build_module


def test_integer_calls(domain):
    add = domain.function("add")
    assert [add(2, 3), add(-2, -3), add(2**64 - 1, 0), add(True, 1)] == [5, -5, -1, 2]
    assert domain.function("weigh")(*[1] * 7, -1) == 20
    assert domain.function("minus_one", returns="i32")() == -1
    assert domain.function("minus_one", returns="u8")() == 255
    assert domain.function("add", returns="u64")(-1, 0) == 2**64 - 1
    assert domain.function(domain.function("address_of_add")())(4, 5) == 9


@pytest.mark.parametrize(
    ("value", "error"),
    [(2**64, OverflowError), (-(2**63) - 1, OverflowError), (1.0, TypeError), (b"", TypeError)],
)
def test_a_bad_argument_does_not_reach_the_domain(domain, value, error):
    with pytest.raises(error):
        domain.function("increment")(value)
    assert domain.function("increment")() == 8


def test_typed_calls(domain):
    add = domain.function("add", takes=["i8", "u32"], returns="i16")
    assert [add(-128, 0), add(127, 2**32 - 1)] == [-128, 126]
    for arguments in [(128, 0), (-129, 0), (0, -1), (0, 2**32)]:
        with pytest.raises(OverflowError, match="must be from"):
            add(*arguments)
    with pytest.raises(TypeError, match="takes 2"):
        add(1)
    is_set = domain.function("add", takes=["bool", "u64"], returns="bool")
    assert is_set(True, 0) is True
    assert is_set(True, 2**64 - 1) is is_set(0, 256) is False
    assert domain.function("increment", takes=[], returns="void")() is None
    with pytest.raises(ValueError, match="i7"):
        domain.function("add", takes=["i7"])


def vectors(*values):
    return b"".join(struct.pack("d8x", value) for value in values)


def long_double(number):
    """A positive integer in the x87's format."""
    return struct.pack("QH6x", number << (64 - number.bit_length()), 16382 + number.bit_length())


def test_general_calls(domain):
    call = domain.call_with
    assert call("scale", [3], vectors(1.5) + struct.pack("f", 0.25)).sse[:8] == vectors(4.75)[:8]
    assert call("sum_big", stack=struct.pack("3q", 1, 2, 3)).integer[0] == 321
    assert call("widen", [2**40, 2**40]).integer == [0, 2**16]
    assert call("third", [15], x87_count=1).x87 == long_double(5)
    assert call("pair", [6, 7], x87_count=2).x87 == long_double(6) + long_double(7)
    total = call("sum_doubles", [9], vectors(*range(8)), struct.pack("d", 100))
    assert total.sse[:8] == vectors(128)[:8]


def test_general_callbacks(domain):
    def mixed(arguments):
        assert (arguments.integer[0], arguments.sse[:8]) == (5, vectors(1.5)[:8])
        return sfi.Results([word(domain, arguments.stack + 16)], vectors(2.5))

    def complex_long_double(_):
        return sfi.Results(x87=long_double(3) + long_double(4))

    assert domain.function("apply_general")(domain.add_callback(sfi.General(mixed))) == 259
    pointer = domain.add_callback(sfi.General(complex_long_double))
    assert [domain.function("apply_long_double")(pointer) for _ in range(10)] == [304] * 10


def test_callbacks_get_the_arguments_that_they_require(domain):
    def eight(a, b, c, d, e, f, g, h, unused=0):
        return a + 10 * g + 100 * h + unused

    assert domain.function("apply_eight")(domain.add_callback(eight)) == -728
    assert domain.function("apply_eight")(domain.add_callback(lambda *six: sum(six))) == 22
    assert domain.function("apply")(domain.add_callback(lambda: None), 5) == 1


def test_calls_nest(domain):
    apply = domain.function("apply")
    pointer = domain.add_callback(lambda depth: depth and apply(pointer, depth - 1))
    assert apply(pointer, 50) == 51


def test_an_exception_in_a_callback_comes_out_of_the_call(domain):
    with pytest.raises(ZeroDivisionError):
        domain.function("apply")(domain.add_callback(lambda value: 1 // value), 0)
    assert domain.needs_reset


def test_a_nested_fault_ends_the_outer_call_even_if_it_is_caught(domain):
    def swallow():
        with pytest.raises(sfi.Fault):
            domain.function("divide")(1, 0)

    with pytest.raises(sfi.Fault, match="division by zero"):
        domain.function("apply")(domain.add_callback(swallow))


def test_a_removed_callback_is_dead(domain):
    pointer = domain.add_callback(lambda: domain.remove_callback(pointer))
    assert domain.function("apply")(pointer) == 1
    assert domain.add_callback(lambda: 0) != pointer
    with pytest.raises(sfi.Error, match="not one of"):
        domain.remove_callback(pointer)
    with pytest.raises(sfi.Fault, match=r"unbound callback in apply\+"):
        domain.function("apply")(pointer)


def test_the_jump_table_fills_up(domain):
    function = sfi.General(lambda _: sfi.Results([41]))
    pointers = [domain.add_callback(function) for _ in range(3838)]
    with pytest.raises(sfi.Error, match="in use"):
        domain.add_callback(function)
    assert domain.function("apply")(pointers[-1]) == 42
    domain.remove_callback(pointers[5])
    assert domain.add_callback(function) == pointers[5]


def test_imports(imports_path, domain):
    module = sfi.Module(imports_path)
    assert module.imports == ["host_value"]
    assert "ask" in module.functions
    assert module.variables == ["at_start"]
    client = sfi.Domain(module, imports={"host_value": lambda question: question + 40})
    assert word(client, client.variable("at_start")) == 40
    assert client.function("ask")(1) == 42
    client = sfi.Domain(module, imports={"host_value": domain.function("increment")})
    assert client.function("ask")() == 10
    with pytest.raises(sfi.NotFound, match="host_value"):
        sfi.Domain(module)


def test_a_fault_in_another_domain_names_that_one(imports_path, domain):
    server = domain.function("divide")
    imports = {"host_value": lambda divisor: server(6, divisor - 1)}
    client = sfi.Domain(sfi.Module(imports_path), imports=imports)
    with pytest.raises(sfi.Fault, match=r"guest\.sfi: division by zero"):
        client.function("ask")(1)


def test_memory(domain):
    address = put(domain, "hello")
    assert (domain.read(address, 4), domain.read_string(address)) == (b"hell", b"hello")
    domain.write(address, array.array("H", [0x4241]))
    assert domain.read_string(address, 6) == b"ABllo"
    assert domain.read_string(domain.variable("constant")) == b"constant"
    assert domain.read(0, 0) == b""
    domain.free(address)
    with pytest.raises(sfi.OutOfMemory):
        domain.allocate(2**31)


def test_ranges_are_checked(domain):
    page = mmap(domain, 2 * PAGE)
    assert syscall(domain, "munmap", page + PAGE, PAGE) == 0
    domain.write(page, b"x" * PAGE)
    for attempt in [
        lambda: domain.read(page, PAGE + 1),
        lambda: domain.read(page, 2**64 - 1),
        lambda: domain.read(page, 2**32 + 1),
        lambda: domain.read(page - 2**32, 1),
        lambda: domain.read(page + 2**32, 1),
        lambda: domain.read(id(domain), 1),
        lambda: domain.read_string(page),
        lambda: domain.write(domain.variable("constant"), b"x"),
        lambda: domain.view(domain.function("address_of_add")(), 1),
    ]:
        with pytest.raises(sfi.BadRange):
            attempt()


def test_a_view_keeps_its_memory_mapped(module):
    domain = sfi.Domain(module)
    page = mmap(domain, PAGE)
    view = domain.view(page, 8)
    view[0] = 9
    assert domain.function("load")(page) == 9
    assert syscall(domain, "munmap", page, PAGE) < 0
    assert syscall(domain, "mprotect", page, PAGE, 0) < 0
    with pytest.raises(sfi.Error, match="view"):
        domain.reset()
    domain.close()
    assert view[0] == 9
    view.release()
    assert not any(start <= page < end for start, end, _ in mappings())


def test_a_closed_domain_refuses_everything(module):
    with sfi.Domain(module) as domain:
        add = domain.function("add")
    for attempt in [add, domain.reset, lambda: domain.read(domain.base, 1)]:
        with pytest.raises(sfi.Error, match="closed"):
            attempt()


def test_a_domain_in_a_cycle_is_collected(module):
    def make():
        domain = sfi.Domain(module)
        add = domain.function("add")
        domain.add_callback(lambda: add(1, 2))
        return weakref.ref(domain), domain.variable("counter")

    domain, address = make()
    gc.collect()
    assert domain() is None
    assert not any(start <= address < end for start, end, _ in mappings())


def test_a_domain_that_an_exception_stopped_is_collected(module):
    def make():
        domain = sfi.Domain(module)
        with contextlib.suppress(ZeroDivisionError):
            domain.function("apply")(domain.add_callback(lambda: 1 // 0))
        return weakref.ref(domain)

    domain = make()
    gc.collect()
    assert domain() is None


def test_domains_are_apart_and_move_between_threads(module):
    first, second = (sfi.Domain(module).function("increment") for _ in range(2))
    assert [first() for _ in range(1000)][-1] == 1007
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(first).result(), pool.submit(second).result()) == (1008, 8)
    assert first() == 1009


def test_a_second_thread_is_refused(domain):
    def intrude():
        with ThreadPoolExecutor(1) as pool:
            return isinstance(pool.submit(domain.function("add")).exception(), sfi.Busy)

    assert domain.function("apply")(domain.add_callback(intrude)) == 2


def test_bad_modules(tmp_path, domain):
    with pytest.raises(FileNotFoundError):
        sfi.Module(tmp_path / "absent.sfi")
    with pytest.raises(sfi.Rejected, match="not a module"):
        sfi.Module("/bin/sh")
    with pytest.raises(sfi.NotFound, match="counter"):
        domain.function("counter")
    program = build_module(tmp_path / "p.c", "int main(){}", policy=Policy(protect="writes"))
    with pytest.raises(sfi.Rejected, match="only writes") as rejected:
        sfi.Module(program)
    assert len(rejected.value.violations) == 1
    with pytest.raises(sfi.Error, match="a program"):
        sfi.Domain(sfi.Module(program, protect="writes"))
