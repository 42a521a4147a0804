"""Guards keep every register, flag and red-zone byte that the program goes on to read.

Each case loads random state, runs one guarded instruction, overwrites a random part of the state
so that the rewriter may borrow it, and records the rest.
"""

from pathlib import Path
from random import Random

import pytest
from snippets import KINDS, REGISTERS, Snippet, sized

from support import (
    POLICIES,
    TESTBINS,
    compile_file,
    compile_text,
    link_module,
    link_native,
    run_module,
    run_native,
    thread_policies,
)

CASES_OF_EACH_KIND = 30
QUICK_SEEDS, LONG_SEEDS = 2, 50

# Offsets in the driver's `struct state`.
FLAGS, RED_ZONE, VECTORS = 120, 128, 256

PRELUDE = """
#include "asm.h"
local_fn returns_here
    ret
local_fn pops_two
    ret $16
"""


def load_state():
    # With the stack aligned, arithmetic on %rsp sets the same flags wherever the stack is.
    yield from ["mov %rsp, saved_stack(%rip)", "and $-4096, %rsp"]
    for n in range(16):
        yield f"movdqa before+{VECTORS + 16 * n}(%rip), %xmm{n}"
        yield from [f"mov before+{RED_ZONE + 8 * n}(%rip), %rax", f"mov %rax, {-8 * n - 8}(%rsp)"]
    yield from [f"mov before+{FLAGS}(%rip), %ax", "add %al, %al", "sahf"]
    yield from (f"mov before+{8 * n}(%rip), %{register}" for n, register in enumerate(REGISTERS))


def overwrite_some(snippet):
    """Full writes, which end a value's life, among partial and conditional ones, which do not."""
    random = snippet.random
    if not snippet.flags_are_defined or random.random() < 0.3:
        yield f"cmpq $0, before+{FLAGS}(%rip)"
    for register in random.sample(REGISTERS, random.choice([0, 0, 1, 1, 2, 4, 15])):
        low = sized(register, 32)
        if snippet.addresses.pop(register, None) or random.random() < 0.6:
            yield f"mov $5, {low}"
        else:
            yield snippet.pick(
                f"mov $5, {sized(register, 8)}",
                f"mov $5, {sized(register, 16)}",
                f"cmovs before(%rip), %{register}",
                f"jc 9f; mov $5, {low}; 9:",
                f"inc %{register}",
                f"shl $0, %{register}",
                f"sbb {low}, {low}",
            )


def record_state(snippet):
    yield from (f"mov %{register}, after+{8 * n}(%rip)" for n, register in enumerate(REGISTERS))
    yield from ["lahf", "seto %al", f"mov %ax, after+{FLAGS}(%rip)"]
    for register, origin in snippet.addresses.items():
        yield from [f"lea {origin}, %rax", f"sub %rax, after+{8 * REGISTERS.index(register)}(%rip)"]
    for n in range(16):
        yield f"movdqa %xmm{n}, after+{VECTORS + 16 * n}(%rip)"
        yield from [f"mov {-8 * n - 8}(%rsp), %rax", f"mov %rax, after+{RED_ZONE + 8 * n}(%rip)"]
    yield "mov saved_stack(%rip), %rsp"


def generate(seed):
    """Returns the assembly, and the part of each case that is worth showing if it fails."""
    random = Random(seed)
    lines, names, listings = [PRELUDE], [], []
    for number, kind in enumerate(KINDS * CASES_OF_EACH_KIND):
        snippet = Snippet(random, f"{kind.__name__}_{number}")
        kind(snippet)
        heart = [*snippet.setup, *snippet.body, *overwrite_some(snippet)]
        # A section each, so that one case's idioms do not change how the next is rewritten.
        lines += [f'.section .text.{snippet.name}, "ax"', f"greedy_fn {snippet.name}"]
        lines += [*load_state(), *heart, *record_state(snippet), "greedy_ret", *snippet.functions]
        if random.random() < 0.15:
            # Data among the code has the section's original bytes kept, and its pointers translated.
            lines += [f".type {snippet.name}_data, @object", f"{snippet.name}_data: .quad 1"]
        lines += ['.section .data.rel.ro, "aw"', ".p2align 3", *snippet.data]
        names.append(snippet.name)
        listings.append("\n".join([snippet.name, *heart]))
    lines += [".p2align 3", ".globl cases", f"cases: .quad {', '.join(names)}, 0", ""]
    return "\n".join(lines), listings


def pytest_generate_tests(metafunc):
    long = metafunc.config.getoption("long")
    seeds = LONG_SEEDS if long else QUICK_SEEDS
    metafunc.parametrize("policy", POLICIES + thread_policies(long), ids=str)
    metafunc.parametrize("generated", range(seeds), indirect=True, scope="module")


@pytest.fixture(scope="module")
def generated(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    include = ["-I", TESTBINS / "include"]
    assembly, listings = generate(request.param)
    objects = [
        compile_file(Path(__file__).with_name("driver.c"), folder / "driver.o", "-O1", *include),
        compile_text(folder / "cases.S", assembly, *include),
    ]
    expected = run_native(link_native(folder / "native", *objects)).stdout.splitlines()
    return objects, listings, expected


def test_state_is_preserved(generated, policy, tmp_path):
    objects, listings, expected = generated
    module = link_module(tmp_path / "cases.sfi", *objects, policy=policy)
    actual = run_module(module, policy=policy).stdout.splitlines()

    failures = [
        f"{listing}\n" + "\n".join(f"  {got}, not {want}" for want, got in pairs if want != got)
        for listing, native, sandboxed in zip(listings, expected, actual, strict=True)
        if native != sandboxed
        for pairs in [zip(native.split(), sandboxed.split(), strict=True)]
    ]
    assert not failures, f"{len(failures)} cases differ:\n\n" + "\n\n".join(failures[:8])
