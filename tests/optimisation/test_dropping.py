"""The linker drops the functions that nothing reaches, and nothing else."""

from support import compile_text, link_module, link_native, run, run_module, run_native


def symbols(module):
    return {line.split()[-1] for line in run("nm", module).stdout.splitlines()}


def agreeing_module(folder, *inputs):
    expected = run_native(link_native(folder / "native", *inputs)).stdout
    module = link_module(folder / "module.sfi", *inputs)
    assert run_module(module).stdout == expected
    return module


def test_what_pointers_tables_and_options_name_stays(tmp_path):
    text = r"""
        #include <stdio.h>
        #include <stdlib.h>
        #define APART __attribute__((noipa))
        APART int before(int n) { if (n) abort(); return puts("before"); }
        APART static int stored(int n) { return printf("stored %d\n", n) + 1; }
        APART int unused(int n) { if (n) abort(); return puts("unused") + 1; }
        APART static int taken(int n) { return printf("taken %d\n", n) + 1; }
        APART int wanted(int n) { return puts("wanted") + n; }
        APART int exported(int n) { return puts("exported") + n; }
        __attribute__((constructor)) static void first(void) { puts("first"); }
        int (*volatile pointer)(int) = stored;
        int spare_variable = 5;
        APART static int choose(int n) {
          switch (n) {
          case 0: return pointer(1);
          case 1: pointer = taken; return 2;
          case 2: return pointer(3) + 1;
          case 3: return before(0);
          case 4: return n * 9;
          default: return 0;
          }
        }
        int main(void) { for (int n = 0; n < 6; n++) printf("%d\n", choose(n)); }
    """
    compiled = compile_text(tmp_path / "program.c", text, "-O2", "-fno-toplevel-reorder")
    assert {"unused", "wanted", "exported"}.isdisjoint(symbols(agreeing_module(tmp_path, compiled)))
    module = link_module(tmp_path / "more.sfi", compiled, "-uwanted", "--export=exported")
    assert {"wanted", "exported", "spare_variable"} <= symbols(module)
    assert "unused" in symbols(link_module(tmp_path / "whole.sfi", "--whole-archive", compiled))


def test_a_section_that_is_found_by_its_neighbours_stays(tmp_path):
    entry = '__attribute__((section(".entries"), used)) {}int {} = {};\n'
    reader = r"""
        #include <stdio.h>
        extern int first[], last[];
        int main(void) { for (int *volatile it = first; it != last; it++) printf("%d\n", *it); }
    """
    texts = [entry.format(*it) for it in [("", "first", 1), ("static ", "it", 2), ("", "last", 3)]]
    texts.append(reader)
    agreeing_module(
        tmp_path, *(compile_text(tmp_path / f"{n}.c", it) for n, it in enumerate(texts))
    )


def test_a_function_that_a_call_comes_back_into_stays(tmp_path):
    text = r"""
        .text
        .globl main
        .type main, @function
main:   .cfi_startproc
        call quiet
        .cfi_endproc
        .size main, . - main
        .type rest, @function
rest:   .cfi_startproc
        lea text(%rip), %rdi
        push %rax
        .cfi_adjust_cfa_offset 8
        call puts
        pop %rax
        .cfi_adjust_cfa_offset -8
        ret
        .cfi_endproc
        .size rest, . - rest
        .type quiet, @function
quiet:  push $0
        pop %rax
        ret
        .section .rodata
text:   .string "went on"
        .section .note.GNU-stack, "", @progbits
    """
    assert "rest" in symbols(agreeing_module(tmp_path, compile_text(tmp_path / "on.s", text)))
