"""Inlining when a module is linked changes nothing that a program, a debugger or a fault report can see."""

import re

import pytest

from support import compile_text, link_module, link_native, run, run_module, run_native

MAIN = r"""
#include <stdio.h>
int fetch(int *);
int value = 41;
__attribute__((noipa)) int outer(int *place) { return fetch(place) * 2; }
int main(int count, char **words) { printf("%d\n", outer(count > 1 ? (int *)8 : &value)); }
"""
FETCH = "int fetch(int *place) { int got = *place; return got + place[got - 41] - 40; }"


def build(folder, *texts, flags=("-O2",)):
    return [compile_text(folder / f"{n}.c", text, *flags) for n, text in enumerate(texts)]


def archive(path, *objects):
    run("ar", "rcs", path, *objects)
    return path


def calls_in(module, function):
    listing = run("objdump", f"--disassemble={function}", module).stdout
    return set(re.findall(r"\bcall +\w+ <(\w+)>", listing))


def agreeing_module(folder, *inputs):
    expected = run_native(link_native(folder / "native", *inputs)).stdout
    module = link_module(folder / "module.sfi", *inputs)
    assert run_module(module).stdout == expected
    return module


@pytest.mark.parametrize("form", ["object", "archive", "rewritten"])
def test_a_leaf_is_inlined_from(form, tmp_path):
    inputs = build(tmp_path, MAIN, FETCH)
    if form == "archive":
        inputs[1] = archive(tmp_path / "libfetch.a", inputs[1])
    if form == "rewritten":
        for each in inputs:
            run("sfi-rewrite", each)
        inputs = [each.with_suffix(".sfi.o") for each in inputs]
    module = link_module(tmp_path / "module.sfi", *inputs)
    assert run_module(module).stdout == "84\n"
    assert not calls_in(module, "outer")


def test_a_leaf_of_the_c_library_is_inlined_with_its_thread_local_variable(tmp_path):
    text = """
        #include <errno.h>
        #include <stdio.h>
        __attribute__((noipa)) int cause(void) { return errno; }
        int main(void) { errno = 0, remove(""), printf("%d\\n", cause() != 0); }
    """
    assert not calls_in(agreeing_module(tmp_path, *build(tmp_path, text)), "cause")


@pytest.mark.parametrize("flags", ["-fPIE", "-fPIC", "-fno-pic", "-fdata-sections"])
def test_leaves_take_their_static_data_and_constants_with_them(flags, tmp_path):
    leaves = """
        static int unrelated = 3, counts[4] = {1, 2, 3, 4};
        int *other(void) { return &unrelated; }
        int count(int which) { return ++counts[which]; }
        const char *first(void) { return "first"; }
        const char *second(void) { return "second"; }
        double scaled(double by) { return by * 1.5 + 0.25; }
    """
    main = """
        #include <stdio.h>
        int count(int), *other(void);
        const char *first(void), *second(void);
        double scaled(double);
        int (*volatile pointer)(int) = count;
        int main(void) {
          count(2), pointer(2);
          printf("%d %d %s %s %g\\n", count(2), *other(), second(), first(), scaled(3));
        }
    """
    caller, callees = build(tmp_path, main, leaves, flags=["-O2", flags])
    module = agreeing_module(tmp_path, caller, archive(tmp_path / "libleaves.a", callees))
    assert calls_in(module, "main").isdisjoint({"count", "other", "first", "second", "scaled"})


def test_the_member_of_an_inlined_function_still_runs_its_constructor(tmp_path):
    constructor = (
        "extern int value; __attribute__((constructor)) static void f(void) { value = 5; }"
    )
    main, fetch = build(tmp_path, MAIN, constructor + "int fetch(int *place) { return *place; }")
    module = agreeing_module(tmp_path, main, archive(tmp_path / "libfetch.a", fetch))
    assert not calls_in(module, "outer")


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_definitions_the_linker_s_choice_is_called(order, tmp_path):
    main, *fetches = build(tmp_path, MAIN, FETCH, "int fetch(int *place) { return 3; }")
    archives = [archive(each.with_suffix(".a"), each) for each in fetches]
    agreeing_module(tmp_path, main, *archives[::order])


def test_an_import_is_not_replaced_by_an_archive_s_function(tmp_path):
    outer = "int fetch(int *); int outer(int *place) { return fetch(place) * 2; }"
    caller, fetch = build(tmp_path, outer, FETCH)
    inputs = caller, archive(tmp_path / "libfetch.a", fetch), "--import=fetch", "--export=outer"
    assert calls_in(link_module(tmp_path / "module.sfi", *inputs), "outer") == {"fetch"}


def test_a_change_to_a_callee_reaches_a_cached_caller(tmp_path):
    [main] = build(tmp_path, MAIN)
    library = archive(tmp_path / "libmain.a", main)
    for result in 1, 2:
        text = f"int fetch(int *place) {{ return {result}; }}"
        agreeing_module(tmp_path, library, compile_text(tmp_path / "fetch.c", text, "-O2"))


def test_a_fault_report_names_an_inlined_function(tmp_path):
    module = link_module(tmp_path / "module.sfi", *build(tmp_path, MAIN, FETCH))
    report = run_module(module, "wild", status=139).stderr
    assert re.findall(r"#\d+ +\w+ (\w+)", report)[:3] == ["fetch", "outer", "main"], report


@pytest.mark.parametrize("flags", [["-O2"], ["-O2", "-g"]], ids=" ".join)
def test_gdb_stops_in_a_small_function(flags, tmp_path):
    module = link_module(tmp_path / "module.sfi", *build(tmp_path, MAIN, FETCH, flags=flags))
    assert bool(calls_in(module, "outer")) == ("-g" in flags)
    commands = ["set breakpoint pending on", "break fetch", "run", "bt"]
    gdb = ["gdb", "--batch", "--nx", *(f"--eval-command={each}" for each in commands)]
    output = run(*gdb, "--args", "sfi-run", module).stdout
    frames = re.findall(r"^#\d+ +(?:\w+ in )?(\w+) ", output, re.MULTILINE)
    assert frames[:3] == ["fetch", "outer", "main"], output
