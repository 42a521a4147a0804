"""Programs do in a domain what they do natively, when their libraries are shared objects."""

import zlib
from dataclasses import replace

from support import DEFAULT, POLICIES, TESTBINS, each_link, need_cpu, run, run_module, run_native
from support.testbin import LEVELS, Build, Program, programs

# These stay as they are: sfi-link takes the archives in any case.
RUNTIME = {"-lm", "-lstdc++", "-lpthread", "-ldl", "-lrt", "-lutil", "-lmcheck"}

# Those outside hazards/ that run without `--long`.
QUICK = {"ffi", "gcrypt", "gmp", "jpeg", "lua_cxx", "luajit", "nettle", "png", "re2", "sqlite"}
QUICK |= {"call_pop", "classes", "exceptions", "flavours", "function_identity", "locks"}
QUICK |= {"labels_after_calls"}

# Code that no linker accepts for a shared object, or that looks at how it was linked.
ONLY_STATIC = {
    "symbols",
    "addresses_without_pic",
    "absolute_addresses",
    "narrow_addresses",
    "fs_operands",
    "contended_guards",
    "odd_system_archives",
    "kept_for_own_use",
}

# The ways to link a program into a shared object of its own.
FORMS = {
    "bfd": ["-s"],
    "bfd-now-relr": ["-Wl,-z,now,-z,pack-relative-relocs,-z,ibtplt,-Bsymbolic"],
    "lld": ["-s", "-fuse-ld=lld", "-Wl,-z,notext"],
    "gold": ["-s", "-fuse-ld=gold", "-Wl,--hash-style=sysv"],
    "no-sections": ["-s"],
}


def turn(program):
    return zlib.crc32(program.name.encode())


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("long")
    if metafunc.function is test_a_program_with_shared_libraries:
        chosen = [Program(path) for path in sorted((TESTBINS / "shared").iterdir())]
        chosen += [
            program
            for program in programs()
            if program.in_corpus and set(program.words("link")) - RUNTIME
            if full or stem(program) in QUICK
        ]
        cases = [(each, policy) for each in chosen for policy in (POLICIES if full else [DEFAULT])]
        metafunc.parametrize("program, policy", cases, ids=describe)
    else:
        cases = []
        for program in programs():
            if program.in_corpus or stem(program) in ONLY_STATIC:
                continue
            if not (full or program.name.startswith("hazards/") or stem(program) in QUICK):
                continue
            toolchains = [
                (cc, (*variant, "-fPIC"))
                for cc, variant in program.toolchains()
                if not {"-fno-pic", "-fno-pie"} & set(variant)
            ]
            forms = list(FORMS) if full else [list(FORMS)[turn(program) % len(FORMS)]]
            for n, form in enumerate(forms, turn(program) // len(FORMS)):
                cc, variant = toolchains[n % len(toolchains)]
                build = Build(cc, LEVELS[(n + 1) // 2 % len(LEVELS)], variant)
                policy = POLICIES[n // 2 % len(POLICIES)]
                cases.append((program, build, form, replace(policy, threads=program.has_threads)))
        metafunc.parametrize("program, build, form, policy", cases, ids=describe)


def stem(program):
    return program.name.split("/")[-1].split(".")[0]


def describe(value):
    if isinstance(value, Build):
        return value.cc + value.level
    return value.name if isinstance(value, Program) else str(value)


def compare(program, inputs, policy, folder, between_links=lambda: None):
    need_cpu(*program.words("cpu"))

    def words(directive, side):
        (folder / side).mkdir(exist_ok=True)
        return [word.replace("{scratch}", str(folder / side)) for word in program.words(directive)]

    run("gcc", "-o", folder / "program", *inputs)
    between_links()
    [status] = map(int, program.words("status") or [0])
    native = run_native(folder / "program", *words("args", "native"), status=status)
    assert native.stdout, "a program that prints nothing shows nothing"

    module = folder / "program.sfi"
    for index, profiling in enumerate(each_link(module, *inputs, policy=policy)):
        arguments, options = (words(directive, f"domain{index}") for directive in ("args", "run"))
        done = run_module(
            module, *arguments, options=[*profiling, *options], policy=policy, status=status
        )
        assert (done.stdout, done.stderr) == (native.stdout, native.stderr)


def test_a_program_with_shared_libraries(program, policy, tmp_path):
    # Some look at the internals of their archive, which a shared object hides.
    objects = program.compile(Build("gcc", "-O2", ("-DSHARED",)), tmp_path)
    libraries = [
        f"-l:lib{word[2:]}.so" if program.in_corpus and word not in RUNTIME else word
        for word in program.words("link")
    ]
    compare(program, [*objects, *libraries], policy, tmp_path)


def test_a_program_that_is_a_shared_object(program, build, form, policy, tmp_path):
    """The hazards of real objects are all still there once the linker has used up the relocations."""
    objects = program.compile(build, tmp_path)
    (tmp_path / "exports").write_text("{ global: main; local: *; };")
    flags = [*FORMS[form], f"-Wl,--version-script={tmp_path}/exports"]
    library = tmp_path / "libprogram.so"
    run("gcc", "-shared", "-o", library, *objects, *flags, *program.words("link"))

    def strip_sections():
        # GNU ld cannot read such a file, though the dynamic linker can.
        if form == "no-sections":
            run("llvm-objcopy", "--strip-sections", library)

    compare(program, [library], policy, tmp_path, strip_sections)
