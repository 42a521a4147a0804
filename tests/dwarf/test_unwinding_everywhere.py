"""Unwinding works from every instruction that runs, inside guards too."""

from itertools import islice
from pathlib import Path

import pytest
from stepper import step_through

from support import (
    DEFAULT,
    POLICIES,
    Policy,
    compile_file,
    compile_text,
    each_link,
    link_module,
    link_native,
    refusal,
    run_module,
)

SOURCES = Path(__file__).parent / "sources"

BUILDS = ["gcc -O2 -fstack-clash-protection", "clang -O2", "gcc -O0", "clang -O0"]
MUST_RUN = {"probed", "realigned", "compare", "frame_in_memory", "beside_data", "__sfi_cold"}
MUST_RUN |= {"dispatches"}


def build(folder, compiler, *assembler_flags):
    cc, *flags = compiler.split()
    return [
        compile_file(SOURCES / "frames.c", folder / "c.o", *flags, cc=cc),
        compile_file(SOURCES / "frames.s", folder / "s.o", *assembler_flags),
    ]


def step_module(folder, objects, policy):
    module = link_module(folder / "frames.sfi", *objects, policy=policy)
    return step_through(["sfi-run", "--anywhere", *policy.host_flags, module], module)


def pytest_generate_tests(metafunc):
    if "compiler" in metafunc.fixturenames:
        cases = [
            pytest.param(compiler, policy, id=f"{compiler}:{policy}")
            for compiler, paired in zip(BUILDS, POLICIES, strict=True)
            for policy in (POLICIES if metafunc.config.getoption("long") else [paired])
        ]
        cases += [
            pytest.param(each, Policy(threads=True), id=f"{each}:threads") for each in BUILDS[:2]
        ]
        metafunc.parametrize(("compiler", "policy"), cases)


def test_every_step_unwinds(compiler, policy, tmp_path):
    functions, failures = step_module(tmp_path, build(tmp_path, compiler), policy)
    assert functions >= MUST_RUN
    # With threads, %rax waits in a private word, which no rule can name.
    gaps = {"frame_in_rax": {"ends"}} if policy.threads else {}
    if policy.mode == "match":
        # It has no dispatch tables, and nothing records where a jump to the slow path came from.
        gaps["__sfi_miss_jump_saved"] = {"ends"}
    assert {name: set(errors.values()) for name, errors in failures.items()} == gaps, failures


@pytest.mark.parametrize("policy", [DEFAULT, Policy(threads=True)], ids=str)
def test_every_step_of_the_copies_unwinds(policy, tmp_path):
    objects, module = build(tmp_path, BUILDS[0]), tmp_path / "frames.sfi"
    gaps = {"frame_in_rax": {"ends"}} if policy.threads else {}
    # The int3s would end a run that nothing traces, so an argument leaves them out.
    for options in islice(each_link(module, *objects, policy=policy), 1, None):
        run_module(module, "untraced", options=options, policy=policy)
        functions, failures = step_through(["sfi-run", "--anywhere", module], module)
        failed = {name.removesuffix(".part"): set(it.values()) for name, it in failures.items()}
        assert failed == gaps, failures
    assert {"switched.part", "leaf"} <= functions, "nothing was inlined"


def test_the_originals_unwind(tmp_path):
    program = link_native(tmp_path / "native", *build(tmp_path, BUILDS[0]))
    _, failures = step_through([program], program)
    # A static program's PLT, which follows _init, has no rules.
    assert failures.keys() <= {"_init"}, failures


def test_a_wrong_rule_is_noticed(tmp_path):
    objects = build(tmp_path, BUILDS[1], "-Wa,--defsym,WRONG_RULE=1")
    _, failures = step_module(tmp_path, objects, DEFAULT)
    assert "flags_live" in failures


# Each of its 200 entries covers all of the code, and names an exception table if there is a `tables`.
PILED = """
        .globl code
        .type code, @function
code:   .rept 100
        call code
        .endr
        ret
end:
        .section .eh_frame, "{flags}"
cie:    .long 1f - . - 4, 0
        .ascii "\\1zLR\\0"
        .byte 1, 0x78, 16, 2, {table_encoding}, 0x1b, 0x0c, 7, 8
1:      .set n, 0
        .rept 200
        .long 17
        .long . - cie, code - ., end - code
        .byte 4
        .long tables + 8 * n - .
        .set n, n + 1
        .endr

        # The call sites of each table are the bytes of the next 21.
        .section .gcc_except_table, "a"
tables: .rept 222
        .byte 0xff, 0xff, 1, 0xa8, 1, 0x80, 0, 0
        .endr
"""


@pytest.mark.parametrize(
    ("flags", "table_encoding", "cause"),
    [
        ("a", 0xFF, "too many entries cover the same code"),
        ("a", 0x1B, "overlaps another"),
        ("ax", 0xFF, "its .eh_frame is marked as code"),
    ],
)
def test_tables_that_would_take_quadratic_time_or_be_rewritten_twice(
    flags, table_encoding, cause, tmp_path
):
    text = PILED.format(flags=flags, table_encoding=table_encoding)
    assert cause in refusal("sfi-rewrite", "--threads", compile_text(tmp_path / "piled.s", text))
