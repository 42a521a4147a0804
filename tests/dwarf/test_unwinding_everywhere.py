"""Unwinding works from every instruction that runs, inside guards too."""

from pathlib import Path

import pytest
from stepper import step_through

from support import DEFAULT, POLICIES, Policy, compile_file, link_module, link_native

SOURCES = Path(__file__).parent / "sources"

BUILDS = ["gcc -O2 -fstack-clash-protection", "clang -O2", "gcc -O0", "clang -O0"]
MUST_RUN = {"probed", "realigned", "compare", "frame_in_memory", "beside_data", "__sfi_cold"}

# Functions in frames.s whose rules are wrong for a few instructions inside one guard.
KNOWN_GAPS = {"frame_in_rax"}


def build(folder, compiler, *assembler_flags):
    cc, *flags = compiler.split()
    return [
        compile_file(SOURCES / "frames.c", folder / "c.o", *flags, cc=cc),
        compile_file(SOURCES / "frames.s", folder / "s.o", *assembler_flags),
    ]


def step_module(folder, objects, policy):
    module = link_module(folder / "frames.sfi", *objects, policy=policy)
    return step_through(["sfi-run", *policy.host_flags, module], module)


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
    assert failures.keys() == KNOWN_GAPS, failures


def test_the_originals_unwind(tmp_path):
    program = link_native(tmp_path / "native", *build(tmp_path, BUILDS[0]))
    _, failures = step_through([program], program)
    # A static program's PLT, which follows _init, has no rules.
    assert failures.keys() <= {"_init"}, failures


def test_a_wrong_rule_is_noticed(tmp_path):
    objects = build(tmp_path, BUILDS[1], "-Wa,--defsym,WRONG_RULE=1")
    _, failures = step_module(tmp_path, objects, DEFAULT)
    assert "flags_live" in failures
