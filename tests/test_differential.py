"""Every program in testbins/ does in a domain what the same objects do natively."""

import functools
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from support import DEFAULT, each_link, link_native, need_cpu, run, run_module, run_native
from support.glibcs import OLD, OTHER_GLIBCS
from support.testbin import Build, Case, programs

# What a quick run tries with another C library too.
CLOSE_TO_GLIBC = ("threads/", "languages/", "corpus/libm", "corpus/libstdcxx", "corpus/sqlite")
CLOSE_TO_GLIBC += ("hazards/setjmp", "hazards/tls_models", "hazards/ucontext")

# The programs take it that these are in libc.a.
OLD_PARTS = ["-lrt", "-ldl", "-lutil"]


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("long")
    parameters = []
    for program in programs():
        cases = program.cases(full)
        # A profile takes two more links, so a quick run has one for a single case of each program.
        profiled = cases[zlib.crc32(program.name.encode()) // 7 % len(cases)]
        for case in cases:
            with_profile = full or case is profiled
            name = f"{case}:profile" if with_profile else str(case)
            parameters.append(pytest.param(case, with_profile, None, id=name))
        for glibc in OTHER_GLIBCS:
            for case in cases_for(glibc, program, full):
                with_profile = full or program.name == "threads/signals.c"
                parameters.append(pytest.param(case, with_profile, glibc, id=f"{case}:{glibc}"))
    metafunc.parametrize(("case", "with_profile", "glibc"), parameters, indirect=["glibc"])


def cases_for(glibc, program, full):
    # The machine's libraries need a C library that is no older than its own.
    if glibc == OLD and program.in_corpus and set(program.words("link")) - {"-lm", "-lstdc++"}:
        return []
    # Its libstdc++ has little of C++20.
    if glibc == OLD and "-std=c++20" in program.words("flags"):
        return []
    if full:
        return program.cases(full=False)
    if not program.name.startswith(CLOSE_TO_GLIBC):
        return []
    # Each policy costs a rewrite of the C library.
    cc, variant = program.toolchains()[0]
    return [Case(program, Build(cc, "-O2", variant), replace(DEFAULT, threads=program.has_threads))]


@dataclass
class Reference:
    objects: list[Path]
    outcome: CompletedProcess


def with_scratch(words, folder):
    folder.mkdir(exist_ok=True)
    return [word.replace("{scratch}", str(folder)) for word in words]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.cache
    def build_and_run(program, build, glibc):
        folder = tmp_path_factory.mktemp("native")
        objects = program.compile(build, folder)
        # A static link takes too little of an old libpthread by itself.
        whole = [*OLD_PARTS, "-Wl,--whole-archive,-lpthread,--no-whole-archive"] * (glibc == OLD)
        native = link_native(folder / "native", *objects, *program.words("link"), *whole)
        [status] = program.words("status") or [0]
        arguments = with_scratch(program.words("args"), folder / "scratch")
        outcome = run_native(native, *arguments, status=int(status))
        assert outcome.stdout, "a program that prints nothing shows nothing"
        native.unlink()
        return Reference(objects, outcome)

    return build_and_run


def rewrite(source, folder, policy):
    output = folder / source.name
    run("sfi-rewrite", source, "-o", output, *policy.build_flags)
    return output


def test_agrees_with_native(case, with_profile, glibc, reference, tmp_path):
    program, policy = case.program, case.policy
    need_cpu(*program.words("cpu"))
    native = reference(program, case.build, glibc)

    # sfi-link takes objects that are rewritten and objects that are not. Use both roads.
    objects = native.objects
    if case.build.level in ("-O2", "-Os"):
        objects = [rewrite(source, tmp_path, policy) for source in objects]
    module, inputs = tmp_path / "test.sfi", [*objects, *program.words("link")]
    if glibc == OLD:
        inputs += OLD_PARTS if program.has_threads else [*OLD_PARTS, "-lpthread"]
    links = each_link(module, *inputs, policy=policy, with_profile=with_profile)
    for index, options in enumerate(links):
        scratch = tmp_path / f"scratch{index}"
        sandboxed = run_module(
            module,
            *with_scratch(program.words("args"), scratch),
            options=[*options, *with_scratch(program.words("run"), scratch)],
            policy=policy,
            status=native.outcome.returncode,
        )
        assert sandboxed.stdout == native.outcome.stdout
        assert sandboxed.stderr == native.outcome.stderr
