"""How the images of shared objects lie in a module."""

import pytest

from support import run, run_module

MIB = 1 << 20


def test_zeros_take_no_room_in_the_file(shop):
    text = "char {0}[100 << 20]; int {0}_at(int i) {{ return {0}[i]++; }}"
    # The second has its segments 2 MiB apart, as older linkers put them.
    libraries = [
        shop.library("one.c", text.format("one")),
        shop.library("two.c", text.format("two"), "-Wl,-z,max-page-size=0x200000,-z,separate-code"),
    ]
    main = """
        int one_at(int), two_at(int);
        int main(void) {
            int last = (100 << 20) - 1;
            one_at(last);
            printf("%d %d %d", one_at(last), two_at(0), two_at(last));
        }"""
    assert shop.agree(shop.compile("main.c", main), *libraries) == "1 0 0"
    assert (shop.folder / "module.sfi").stat().st_size < 4 * MIB


KEPT = """
    .globl {0}
    .type {0}, @function
{0}:
    mov 1f(%rip), %eax
    ret
1:  .long {1}
    .section .note.GNU-stack, "", @progbits
"""


@pytest.mark.parametrize("options", [[], ["--threads"]])
def test_original_code_beyond_the_target_map_can_be_called(shop, options):
    """Without a gap, each one's byte of the map would be another's filling."""
    filling = "const char {0}_filling[2 << 20] = {{[0 ... (2 << 20) - 1] = -1}};"
    libraries = []
    for number, (name, zeros) in enumerate([("near", 255), ("far", 1)]):
        kept = shop.compile(f"{name}_kept.s", KEPT.format(name, 10 + number))
        text = filling.format(name) + f"char {name}_zeros[{zeros} << 20];"
        libraries.append(shop.library(f"{name}.c", text, kept))
    main = """
        int near(void), far(void);
        int (*volatile both[])(void) = {near, far};
        int main(void) { printf("%d %d", both[0](), both[1]()); }"""
    module = shop.link(shop.compile("main.c", main), *libraries, *options)
    assert run_module(module).stdout == "10 11"
    assert module.stat().st_size < 8 * MIB


def test_a_stripped_module_keeps_its_segments(shop):
    text = "const int seven = 7; int nine = 9, zeros[9999]; int sum(void) { return nine + zeros[9998]; }"
    main = 'extern const int seven; int sum(void); int main(void) { printf("%d", seven + sum()); }'
    module = shop.link(shop.compile("main.c", main), shop.library("sum.c", text))
    run("strip", module)
    assert run_module(module).stdout == "16"
