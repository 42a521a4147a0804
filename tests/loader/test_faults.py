import random
import signal
import struct
import sys
from itertools import pairwise

import pytest
from calls import PAGE, READ, gate, mappings, mmap
from elftools.elf.elffile import ELFFile

import sfi
from support import GUEST, build_module, compile_file, link_module, run


def fault_of(domain, name, *arguments):
    with pytest.raises(sfi.Fault) as caught:
        domain.function(name)(*arguments)
    return caught.value


def functions(fault):
    return [frame.function for frame in fault.backtrace]


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "number"),
    [
        ("store", [0], "wild access", signal.SIGSEGV),
        ("recurse", [], "stack overflow", signal.SIGSEGV),
        ("misaligned", [], "protection fault", signal.SIGSEGV),
        ("apply", [0], "wild branch", signal.SIGSEGV),
        ("divide", [1, 0], "division by zero", signal.SIGFPE),
        ("illegal", [], "illegal instruction", signal.SIGILL),
        ("forbidden", [], "forbidden instruction", signal.SIGILL),
        ("aborts", [], "abort", signal.SIGABRT),
        ("raises", [signal.SIGTERM], "signal", signal.SIGTERM),
    ],
)
def test_each_fault_ends_the_call(domain, name, arguments, kind, number):
    for _ in range(2):
        fault = fault_of(domain, name, *arguments)
        assert (fault.kind, fault.signal) == (kind, number)
        assert name == "raises" or name in functions(fault)
        with pytest.raises(sfi.NeedsReset):
            domain.function("add")()
        domain.reset()
        assert domain.function("add")(1, 2) == 3


def test_exit_ends_the_call(domain):
    fault = fault_of(domain, "exits", 3)
    assert (fault.kind, fault.exit_status, fault.signal) == ("exit", 3, None)
    assert "exits" in functions(fault)


def test_a_wild_access_is_described(domain):
    fault = fault_of(domain, "store_from_caller", 0x1234)
    assert (fault.access, fault.address) == ("write", domain.base + 0x1234)
    assert functions(fault) == ["store", "store_from_caller"]
    lines = (GUEST / "library.c").read_text().splitlines()
    for frame in fault.backtrace:
        assert frame.file.endswith("library.c")
        assert f" {frame.function}(" in lines[frame.line - 1]
    domain.reset()
    assert fault_of(domain, "load", 8).access == "read"


def test_the_symbol_at_the_address_is_named(domain):
    assert "(constant+0x1) in store" in str(
        fault_of(domain, "store", domain.variable("constant") + 1)
    )
    domain.reset()
    assert "(counter) in apply" in str(fault_of(domain, "apply", domain.variable("counter")))


def test_an_uncaught_exception(tmp_path):
    compiled = compile_file(GUEST / "throws.cpp", tmp_path / "throws.o", "-O2")
    module = sfi.Module(link_module(tmp_path / "throws.sfi", compiled, "-lstdc++"))
    fault = fault_of(sfi.Domain(module), "uncaught")
    assert fault.kind == "abort"
    assert functions(fault)[-3:] == ["__cxa_throw", "space::thrower(int)", "uncaught"]


def test_the_target_map_ends_with_the_image(domain):
    beyond = domain.base + 0x10000000
    with pytest.raises(sfi.BadRange):
        domain.read(beyond, 1)
    assert fault_of(domain, "load", beyond).kind == "wild access"
    domain.reset()
    fault = fault_of(domain, "apply", domain.variable("counter"))
    assert (fault.kind, fault.address) == ("wild branch", domain.variable("counter"))


def test_a_branch_to_data_says_that_there_is_no_new_code(domain):
    data = domain.allocate(16)
    fault = fault_of(domain, "apply", data)
    assert (fault.kind, fault.address) == ("wild branch", data)
    assert "code at run time" in str(fault)


@pytest.mark.parametrize("offset", [0, 8, 0x3FFFF8, 0xFFF008, 0x11000008, 2**32 - 8])
@pytest.mark.parametrize("entry", [2, 100])
def test_a_gate_with_a_stack_that_cannot_be_used(domain, entry, offset):
    fault = fault_of(domain, "jump_with_stack", gate(domain, entry), domain.base + offset)
    assert fault.kind in ("wild access", "stack overflow", "wild branch", "unbound callback")


@pytest.mark.parametrize("offset", [0, 0x11000008, 2**32 - 8])
def test_the_return_and_system_call_gates_need_no_stack(domain, offset):
    domain.function("jump_with_stack")(gate(domain, 0), domain.base + offset)
    assert domain.function("syscall_with_stack")(domain.base + offset) > 0


@pytest.mark.parametrize("offset", [0, 8, 0x11000008])
def test_a_nested_call_on_a_stack_that_cannot_be_used(domain, offset):
    pointer = domain.add_callback(lambda: domain.function("add")(1, 2))
    assert fault_of(domain, "jump_with_stack", pointer, domain.base + offset).access == "write"


@pytest.mark.parametrize(("name", "entry"), [("jump_with_return", 2), ("syscall_with_resume", 1)])
def test_the_way_back_into_a_domain_is_checked(domain, name, entry):
    add, table = domain.function("address_of_add")(), gate(domain, 0)
    in_the_loader_page = [table - 3, table - 64, table + 3]
    for target in [add + 1, domain.base, domain.variable("counter"), *in_the_loader_page]:
        domain.reset()
        fault = fault_of(domain, name, gate(domain, entry), target)
        assert (fault.kind, fault.address) == ("wild branch", target)
    domain.reset()
    # Only the low half counts, so this ends the call at the return gate.
    domain.function(name)(gate(domain, entry), table + 2**40)


def test_a_system_call_changes_nothing_else(domain):
    assert [domain.function("syscall_keeps_state")() for _ in range(2)] == [1, 1]


def test_an_instruction_may_straddle_the_first_lazy_page(tmp_path):
    text = r"""
        long straddle(void) {
          long sum;
          __asm__(".rept 1000\n movabs $0x1111111111111111, %%rcx\n .endr\n"
                  "fld1; fistpll %0" : "=m"(sum) :: "rcx");
          return sum;
        }
        long shifted(void) { return straddle() + 1; }
    """
    straddled = 0
    for shift in (0, 1):
        source = text.replace('".rept', f'"{"cmc;" * shift} .rept')
        path = build_module(tmp_path / f"s{shift}.c", source)
        domain = sfi.Domain(sfi.Module(path))
        lazy = [
            start
            for (_, end, before), (start, _, after) in pairwise(mappings())
            if start >> 32 == domain.base >> 32 and (before, after, end) == ("r-xp", "r--p", start)
        ]
        around = domain.read(lazy[0] - 1, 2)
        straddled += b"\x11" in around and around[1] != 0x48
        assert domain.function("shifted")() == 2
    assert straddled


def test_the_layout(domain):
    mmap(domain, PAGE, READ)
    guard = 4 << 20
    near = [
        m for m in mappings() if m[1] > domain.base - guard and m[0] < domain.base + 2**32 + guard
    ]
    assert all(first[1] == second[0] for first, second in pairwise(near))
    assert near[0][2] == near[-1][2] == "---p"
    assert near[0][0] <= domain.base - guard and near[0][1] >= domain.base + guard
    assert near[-1][0] <= domain.base + 2**32 - guard and near[-1][1] >= domain.base + 2**32 + guard
    assert {permissions for _, _, permissions in near} == {"---p", "rw-p", "r--p", "r-xp"}


PRINT_GATES = f"""
import sfi, sys
domain = sfi.Domain(sfi.Module(sys.argv[1]))
print(domain.read(domain.add_callback(lambda: 0) - 32 - {PAGE}, 2 * {PAGE}).hex())
"""


def unaligned_words(data):
    return {struct.unpack_from("Q", data, at)[0] for at in range(len(data) - 7)}


def test_no_host_address_is_in_the_stack_or_the_gates(domain, guest_path):
    domain.function("apply")(domain.add_callback(lambda: domain.function("sleeps")(20_000)))
    domain.function("churn")(50_000)
    host = [
        (start, end)
        for start, end, access in mappings()
        if start >> 32 != domain.base >> 32 and access != "---p"
    ]
    stack = domain.read(domain.base + 0xFFF000 - 2**16, 2**16 + PAGE)
    gates = domain.read(domain.add_callback(lambda: 0) - 48 - PAGE, 2 * PAGE)
    words = {word for (word,) in struct.iter_unpack("Q", stack)}
    # Some runs of code read as addresses. Unlike a real one, they are the same in another process.
    others = bytes.fromhex(run(sys.executable, "-c", PRINT_GATES, guest_path).stdout)
    words |= unaligned_words(gates) - unaligned_words(others)
    assert not [
        hex(word)
        for word in words
        if any(start <= word < end for start, end in host) and word >> 32
    ]


def test_damaged_symbols_and_tables_do_no_harm(guest_path, tmp_path):
    with guest_path.open("rb") as file:
        names = (".symtab", ".strtab", ".eh_frame", ".debug_line", ".debug_info", ".debug_abbrev")
        sections = [s for s in ELFFile(file).iter_sections() if s.name.startswith(names)]
    generator, reports = random.Random(1), 0
    for section in sections * 5:
        data = bytearray(guest_path.read_bytes())
        for _ in range(generator.choice([1, 10, 1000])):
            at = section["sh_offset"] + generator.randrange(section["sh_size"])
            data[at] = generator.choice([0, 0x1B, 0x7F, 0x80, 0xFF])
        (tmp_path / "damaged.sfi").write_bytes(data)
        try:
            module = sfi.Module(tmp_path / "damaged.sfi")
        except sfi.Rejected:
            continue
        report = str(fault_of(sfi.Domain(module), "aborts"))
        assert "abort" in report
        assert all(line.isprintable() for line in report.split("\n"))
        reports += 1
    assert reports > 20


def test_a_name_that_would_take_days_to_demangle_stays_mangled(tmp_path):
    name = "_Z1aDt" + "nw" * 40
    text = f'int deep(void) __asm__("{name}");'
    text += "__attribute__((noipa)) int deep(void) { __builtin_trap(); }"
    module = build_module(tmp_path / "name.c", text + "int main(void) { return deep(); }")
    assert f"in {name}" in run("sfi-run", module, status=132).stderr


@pytest.mark.parametrize(
    "order", ["enable(); make()", "make(); enable()", "make(); enable(); sfi.claim_signals()"]
)
def test_faulthandler_sees_only_the_host_faults(guest_path, order):
    script = f"""
import ctypes, sfi, sys
from faulthandler import enable
def make():
    global domain
    domain = sfi.Domain(sfi.Module(sys.argv[1]))
{order}
try:
    domain.function("store")(0)
except sfi.Fault:
    print("contained", flush=True)
ctypes.string_at(8)
"""
    done = run(sys.executable, "-c", script, guest_path, status=-signal.SIGSEGV)
    assert done.stdout == "contained\n"
    assert done.stderr.count("Fatal Python error") == 1
    assert "string_at" in done.stderr
