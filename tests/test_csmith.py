"""Csmith's random programs print the same checksum in a domain."""

import random

from support import (
    POLICIES,
    compile_file,
    each_link,
    link_native,
    run,
    run_module,
    thread_policies,
)

QUICK_CASES, LONG_CASES = 12, 3000

LEVELS = ["-O0", "-O1", "-O2", "-O3", "-Os"]
CODE_MODELS = ["-fPIE", "-fPIC", "-fno-pic"]
EXTRAS = [
    "-march=native",
    "-g",
    "-fno-inline",
    "-fno-plt",
    "-fcf-protection",
    "-fstack-protector-all",
    "-fstack-clash-protection",
    "-ffunction-sections",
    "-fno-omit-frame-pointer",
    "-funroll-loops",
]


def pytest_generate_tests(metafunc):
    long = metafunc.config.getoption("long")
    metafunc.parametrize("seed", range(LONG_CASES if long else QUICK_CASES))


def test_same_checksum(seed, tmp_path, pytestconfig):
    generator = random.Random(seed)
    policies = POLICIES + thread_policies(pytestconfig.getoption("long"))
    policy = policies[seed % len(policies)]
    cc = generator.choice(["gcc", "clang"])
    flags = [generator.choice(LEVELS), generator.choice(CODE_MODELS)]
    flags += generator.sample(EXTRAS, generator.randint(0, 4))

    # Some of Csmith's programs never end, and a few crash natively. Take the first that ends well.
    for csmith_seed in range(seed, 20_000_000, 1_000_000):
        run("csmith", "--seed", csmith_seed, "--output", "random.c", cwd=tmp_path)
        compiled = tmp_path / "random.o"
        compile_file(tmp_path / "random.c", compiled, "-w", "-I/usr/include/csmith", *flags, cc=cc)
        # The argument makes it print a checksum after each variable.
        program = link_native(tmp_path / "native", compiled)
        native = run("prlimit", "--cpu=1", program, "1", status=None)
        if native.returncode == 0:
            break
    print(f"csmith --seed {csmith_seed}; {cc} {' '.join(flags)}; {policy}")
    assert native.returncode == 0
    assert "checksum = " in native.stdout

    module = tmp_path / "random.sfi"
    for options in each_link(module, compiled, policy=policy):
        assert run_module(module, "1", options=options, policy=policy).stdout == native.stdout
