"""What a module holds of shared objects, and how that lies in it."""

from pathlib import Path

import pytest

from support import refusal, run, run_module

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


@pytest.mark.parametrize("kind", ["const", ""])
@pytest.mark.parametrize("runs", [4, 300])
def test_zeros_among_other_data(shop, kind, runs):
    """They are left out too, unless that would take many segments."""
    step = 24 * MIB // runs
    marks = ", ".join(f"[{index * step}] = 1" for index in range(runs))
    library = shop.library("sparse.c", f"{kind} char sparse[{24 * MIB}] = {{{marks}}};")
    main = f"""
        extern {kind} char sparse[];
        int main(void) {{
            long sum = 0;
            for (long i = 0; i < {24 * MIB}; i++) sum += i * sparse[i];
            printf("%ld", sum);
        }}"""
    assert shop.agree(shop.compile("main.c", main), library) == str(sum(range(runs)) * step)
    module = shop.folder / "module.sfi"
    assert run("readelf", "-lW", module).stdout.count("  LOAD ") < 16
    assert runs > 8 or module.stat().st_size < 2 * MIB


def test_sections_that_the_script_does_not_name_stay_out_of_images(shop):
    library = shop.library("count.c", "static int count = 5; int next(void) { return count++; }")
    kinds = ['"a", @note', '"a", @progbits', '"aw", @progbits', '"aw", @nobits', '"a", @nobits']
    sections = (
        f".section own{index}, {kind}; .p2align 2; .zero 12" for index, kind in enumerate(kinds)
    )
    odd = shop.compile("odd.s", "\n".join([*sections, '.section .note.GNU-stack, "", @progbits\n']))
    main = 'int next(void); int main(void) { next(); printf("%d", next()); }'
    assert run_module(shop.link(shop.compile("main.c", main), odd, library)).stdout == "6"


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


@pytest.mark.parametrize("options", [[], ["--threads"]])
def test_neighbours_whose_new_code_lies_far_apart(shop, options):
    """Those that use the x87 go to the module's end, and the table must lead to each."""
    names = [f"f{number}" for number in range(40)]
    bodies = [KEPT.format(name, number) for number, name in enumerate(names)]
    bodies[1::3] = [body.replace("    ret", "fldz; fstp %st; ret") for body in bodies[1::3]]
    described = (
        ".text"
        + body.replace("mov 1f", ".cfi_startproc; mov 1f").replace("\n1:", "\n.cfi_endproc; 1:")
        for body in bodies
    )
    library = shop.library("many.s", "".join(described))
    main = f"""
        int {", ".join(f"{name}(void)" for name in names)};
        int (*volatile all[])(void) = {{{", ".join(names)}}};
        int main(void) {{
            for (int i = 0; i < 40; i++) printf("%d ", all[i]());
            printf("%d %d", f1(), f38());
        }}"""
    output = run_module(shop.link(shop.compile("main.c", main), library, *options)).stdout
    assert output.split() == [*map(str, range(40)), "1", "38"]


def test_an_object_with_the_table_of_format_1(shop):
    old = Path(__file__).with_name("old_table") / "kept.sfi.o"
    assert ".sfi.image.blocks" in run("readelf", "-SW", old).stdout
    main = """
        int one(void), two(void), many(void), three(void);
        int (*volatile all[])(void) = {one, two, many, three};
        int main(void) { for (int i = 0; i < 4; i++) printf("%d ", all[i]()); printf("%d", two()); }"""
    module = shop.link(shop.compile("main.c", main), old)
    assert run_module(module).stdout == "2 4 400 6 4"
    assert "program module" in run("sfi-inspect", module).stdout


def test_a_module_is_not_much_larger_than_its_libraries(shop):
    listing = run("ldd", run("cc", "-print-file-name=libarchive.so.13").stdout.strip()).stdout
    libraries = [Path(word) for word in listing.split() if word.startswith("/")]
    module = shop.link("-l:libarchive.so.13")
    assert module.stat().st_size < 1.5 * sum(path.stat().st_size for path in libraries)


@pytest.fixture
def chain(shop):
    """The program needs `top`, which needs `heavy`, which needs `deep`."""
    # Zeros would take no room in the module.
    filling = ".section .rodata; .globl filling; filling: .fill 4 << 20, 1, 1; .text"
    deep = shop.library("deep.c", f'asm("{filling}");')
    text = """
        extern const char filling[];
        int heavy_count = 5;
        int heavy(void) { return filling[0]; }
        int heavy_weak(void) { return 2; }
        __attribute__((constructor)) static void start(void) { puts("heavy starts"); }"""
    heavy = shop.library("heavy.c", text, deep, versions="HEAVY_1 { global: *; };")
    text = """
        extern int heavy_count;
        int heavy(void), heavy_weak(void) __attribute__((weak));
        int top(char which) {
            if (which == 'f') return heavy();
            if (which == 'v') return heavy_count;
            if (which == 'w') return heavy_weak ? heavy_weak() : 0;
            return 7;
        }"""
    main = 'int top(char); int main(int n, char **words) { printf("%d", top(*words[1])); }'
    return shop.compile("main.c", main), shop.library("top.c", text, heavy)


@pytest.mark.parametrize("name", ["libheavy", "libheavy.so"])
def test_a_library_that_is_left_out(shop, chain, name):
    assert shop.link(*chain).stat().st_size > 4 * MIB
    module = shop.link(*chain, "--without", name)
    assert module.stat().st_size < 2 * MIB
    assert run_module(module, "-").stdout == "7"
    for which, symbol in [("f", "heavy"), ("v", "heavy_count"), ("w", "heavy_weak")]:
        done = run_module(module, which, status=None)
        assert done.returncode and not done.stdout and f"{symbol} (version HEAVY_1)" in done.stderr


def test_leaving_one_out_excuses_no_other_symbol(shop, chain):
    other = shop.compile("other.c", "int absent(void); int (*volatile keep)(void) = absent;")
    command = ["sfi-link", "-o", shop.folder / "m.sfi", *chain]
    done = run(*command, other, "--without=libheavy", status=1)
    assert "undefined symbol: absent" in done.stderr
    assert "part of the C runtime" in refusal(*command, "--without=libc")
    assert "--without libheav: nothing here needs" in run(*command, "--without=libheav").stderr


def test_an_executable_without_a_library(shop, chain):
    program = shop.folder / "program"
    run("gcc", "-o", program, *chain, f"-Wl,-rpath,{shop.folder},--disable-new-dtags")
    assert run("sfi-run", program, "-").stdout == "heavy starts\n7"
    assert run("sfi-run", "--without=libheavy", program, "-").stdout == "7"


def test_an_executable_needs_the_library_whose_variable_it_copies(shop):
    library = shop.library("counted.c", "int count = 3;")
    text = "extern int count; int main(void) { return count; }"
    program = shop.executable("main.c", text, library)
    done = run("sfi-run", "--without=libcounted", program, status=125)
    assert "variable count, so --without cannot leave out libcounted.so" in done.stderr
