"""What is recovered from a stripped library's code, and what happens when that cannot be done."""

import random
import re

import pytest

from support import refusal, run, run_module

MAIN = (
    'long answer(long); int main(void) { for (int i = 0; i < 3; i++) printf("%ld\\n", answer(i)); }'
)
NO_STACK = '\n.section .note.GNU-stack, "", @progbits\n'

COMPILED = """
static int twice(int n) { return 2 * n; }
static int square(int n) { return n * n; }
int (*volatile table[])(int) = {twice, square};
__attribute__((noipa)) int (*choose(int n))(int) { return n ? square : twice; }
long answer(long n) {
    if (choose(n) != table[n != 0]) abort();
    switch (n + rand() % 2) {
    case 0: return table[0](n);
    case 1: return puts("one");
    case 2: return choose(n)(5);
    case 3: return putchar('3') + 1;
    case 4: return rand() + 4;
    case 5: exit(1);
    default: return 0;
    }
}"""


def kept_bytes(library):
    """Why each piece is kept, but for the PLT, whose lazy half nothing reaches."""
    run("sfi-rewrite", library, "-o", library.with_suffix(".o"))
    report = run("sfi-inspect", library.with_suffix(".o")).stdout
    [start] = re.findall(
        r" \.text +PROGBITS +(\w+) \w+ (\w+)", run("readelf", "-SW", library).stdout
    )
    text = range(int(start[0], 16), int(start[0], 16) + int(start[1], 16))
    reasons = re.findall(r"^  \S+: (.*) \(\.text\.(0x\w+)\+", report, re.MULTILINE)
    return [reason for reason, address in reasons if int(address, 16) in text]


@pytest.mark.parametrize("flags", ["", "-O0", "-fno-asynchronous-unwind-tables", "-fcf-protection"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_compiled_code_needs_no_translation(shop, cc, flags):
    library = shop.library("a.c", COMPILED, flags=flags.split(), cc=cc)
    assert kept_bytes(library) == []
    shop.agree(shop.compile("main.c", MAIN), library)


def test_a_function_in_a_table_of_distances_has_one_address(shop):
    source = """
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea distances(%rip), %rdx
        movslq (%rdx), %rax
        add %rdx, %rax
        sub pointer(%rip), %rax
        ret
        .cfi_endproc
    other: .cfi_startproc
        ret
        .cfi_endproc
    .section .rodata
    distances: .long other - .
    .data
    pointer: .quad other"""
    library = shop.library("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", MAIN), library) == "0\n" * 3


def test_a_table_that_ends_where_a_function_starts(shop):
    source = """
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea table(%rip), %rdi
        lea next(%rip), %rsi
        jmp length@PLT
        .cfi_endproc
    table: .byte 0x31, 0xc0, 0xc3
    next: .cfi_startproc
        ret
        .cfi_endproc"""
    main = (
        MAIN
        + "long length(unsigned char *p, unsigned char *end) { return (end - p) * 1000 + p[1]; }"
    )
    library = shop.library("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", main), library) == "3192\n" * 3


@pytest.mark.parametrize("is_described", [False, True])
def test_a_register_survives_a_call_through_a_table_that_nothing_names(shop, is_described):
    begin, end = (".cfi_startproc", ".cfi_endproc") if is_described else ("", "")
    source = f"""
    .globl answer
    .type answer, @function
    answer: {begin}
        call helper
        lea 40(%rdi), %r11
        lea base(%rip), %rdx
        add $8, %rdx
        movslq (%rdx), %rax
        add %rdx, %rax
        call *%rax
        {"" if is_described else "1: dec %edi; jns 1b"}
        add %r11, %rax
        ret
        {end}
    helper: {begin}
        mov $2, %eax
        ret
        {end}
    .section .rodata
    base: .quad 0
        .long helper - ."""
    library = shop.library("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", MAIN), library) == "42\n43\n44\n"


def test_an_address_far_before_its_array(shop):
    source = """
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea numbers-8000000(%rip), %rax
        add $1000000, %rdi
        mov (%rax,%rdi,8), %rax
        ret
        .cfi_endproc
    .data
    numbers: .quad 5, 6, 7"""
    library = shop.library("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", MAIN), library) == "5\n6\n7\n"


def test_a_jump_that_cannot_be_translated_names_the_library_and_offset(shop):
    source = """
    .globl answer, inside
    .type answer, @function
    answer: .cfi_startproc
        lea 1f(%rip), %rax
        add $2, %rax
        jmp *%rax
    1:  movabs $0xc30000002ab8, %rax
        ret
        .cfi_endproc
        .size answer, . - answer"""
    library = shop.library("hidden.s", source + NO_STACK)
    [address] = re.findall(r"(\w+):.*movabs", run("objdump", "-d", library).stdout)
    done = run_module(shop.link(shop.compile("main.c", MAIN), library), status=139)
    assert done.stdout == ""
    assert re.search(
        rf"wild branch to \w+ \(libhidden.so\+{int(address, 16) + 2:#x}\)", done.stderr
    )


def test_what_is_no_library_is_refused(shop):
    program = shop.folder / "program"
    run("gcc", "-pie", "-o", program, shop.compile("main.c", "int main(void) {}"))
    assert "an executable" in refusal("sfi-rewrite", program)

    library = shop.library("a.s", '.section .both, "awx"\nret' + NO_STACK)
    assert "both writable and executable" in refusal("sfi-rewrite", library)

    assert "a filter" in refusal("sfi-rewrite", shop.library("f.c", "", "-Wl,-F,libreal.so"))

    run("ar", "rc", shop.folder / "liba.a", library)
    assert "liba.a(liba.so): a shared object" in refusal("sfi-rewrite", shop.folder / "liba.a")


def test_a_damaged_library_gives_one_line_or_a_result(shop, request):
    source = """#include <stdexcept>
    thread_local int calls = 1;
    extern "C" long answer(long n) try {
        switch (n) { case 0: return rand(); case 1: return puts("a"); case 2: throw 2; case 3: return calls++;
                     case 4: return getchar(); default: throw std::range_error("n"); }
    } catch (std::exception &) { return -1; }"""
    link_flags = ["-lstdc++", "-Wl,-z,noseparate-code,-z,norelro,-z,pack-relative-relocs"]
    whole = shop.library("a.cc", source, *link_flags, versions="V1 { answer; };").read_bytes()
    damaged, chance = shop.folder / "damaged.so", random.Random(1)
    refusals = 0
    for turn in range(20_000 if request.config.getoption("long") else 300):
        content = bytearray(whole[: chance.randrange(len(whole))] if turn % 10 == 0 else whole)
        for _ in range(chance.choice([1, 2, 8]) * bool(content)):
            at = chance.randrange(len(content))
            new = chance.choice([chance.randbytes(1), b"\0", b"\xff" * 8, b"\xff\xff\xff\x7f"])
            content[at : at + len(new)] = new
        damaged.write_bytes(content)
        done = run("sfi-rewrite", damaged, status=None, timeout=60)
        assert done.returncode in (0, 1), (turn, done.stderr)
        assert re.fullmatch(rf"sfi-rewrite: {damaged}: .+\n" * done.returncode, done.stderr), turn
        refusals += done.returncode
    assert refusals > 30


@pytest.mark.parametrize("check", ["cmp $2, %edi; ja 9f", ""])
@pytest.mark.parametrize("bias", [0, 4])
def test_a_number_after_a_jump_table_is_no_case(shop, check, bias):
    source = f"""
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        {check}
        lea table(%rip), %rdx
        movslq (%rdx,%rdi,4), %rax
        add %rdx, %rax
        jmp *%rax
    0:  call rand@PLT
    1:  call rand@PLT
    2:  lea number-{bias}(%rip), %rax
    3:  movslq {bias}(%rax), %rax
    9:  ret
        .cfi_endproc
    .section .rodata
    table: .long 0b - table, 1b - table, 2b - table
    number: .long 3b - table"""
    shop.agree(shop.compile("main.c", MAIN), shop.library("a.s", source + NO_STACK))


def test_a_pointer_far_before_its_array_may_fall_in_a_function(shop):
    source = """
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea biased(%rip), %rax
        mov (%rax), %rax
    1:  sub bias(%rip), %rax
        mov (%rax,%rdi,8), %rax
        ret
        .cfi_endproc
    .data
    numbers: .quad 5, 6, 7
    biased: .quad 1b
    bias: .quad 1b - . + 32"""
    library = shop.library("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", MAIN), library) == "5\n6\n7\n"


def test_inspect_shows_the_original_code_of_a_library(shop):
    library = shop.library("a.c", "int third(int *p) { return p[3]; }")
    for file in library, shop.link(library):
        [line] = [
            it
            for it in run("sfi-inspect", file, "-f", "third").stdout.splitlines()
            if "%gs:0xc" in it
        ]
        assert "0xc(%rdi)" in line


def test_a_module_does_not_grow_by_a_word_for_each_byte_of_code(shop):
    def size(count):
        source = f'void work(void) {{ __asm__(".rept {count}; add $1000,%r8; .endr"); }}'
        return shop.link(shop.library("a.c", source)).stat().st_size

    # The original, the rewritten code, the table and what sfi-inspect reads.
    assert size(100_001) - size(1) < 3 * 700_000


@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize("first", ["0", "1b - one"])
@pytest.mark.parametrize("limit, is_spilled", [(None, False), (1, False), (2, False), (1, True)])
def test_tables_whose_index_does_not_start_at_zero(shop, is_described, first, limit, is_spilled):
    """The second's start lies in the first, whose last entry names an instruction from either start."""
    begin, end = (".cfi_startproc", ".cfi_endproc") if is_described else ("", "")
    # One jump's check of its index says nothing of another's.
    checked = f"""test %edi, %edi; jnz 8f; lea 1(%rdi), %ecx; cmp ${limit}, %ecx; ja 8f
        lea one(%rip), %rdx; movslq (%rdx,%rcx,4), %rax; add %rdx, %rax; jmp *%rax; 8:"""
    source = f"""
    .macro dispatch table, is_spilled=0
        lea \\table(%rip), %rdx
        .if \\is_spilled; mov %rdx, -8(%rsp); mov -8(%rsp), %rdx; .endif
        lea 1(%rdi), %ecx
        movslq (%rdx,%rcx,4), %rcx
        add %rdx, %rcx
        xor %eax, %eax
        jmp *%rcx
    .endm
    .macro work
        .rept 4; add $3, %rax; cmp -4(%rdx), %rcx; .endr
    .endm
    .globl answer, other
    .type answer, @function
    .type other, @function
    answer: {begin}
        {checked if limit else ""}
        dispatch one, {is_spilled:d}
    1:  xor %eax, %eax
        work
        ret
    2:  work
    3:  add $1, %rax
        cmp -4(%rdx), %rcx
        nopl (%rax)
        ret
        {end}
    other: {begin}
        jmp 9f
        .p2align 2
    4:  work
    5:  work
    6:  work
        ret
    9:  dispatch two
        {end}
    .section .rodata
    one: .long {first}, 1b - one, 2b - one
    two: .long 3b - one, 4b - two, 5b - two, 6b - two"""
    main = MAIN.replace("answer(i)", "answer(i) * 100 + other(i)")
    shop.agree(
        shop.compile("main.c", "long other(long);" + main), shop.library("a.s", source + NO_STACK)
    )


def test_a_computed_call_that_keeps_a_register_slows_no_other_code(shop):
    source = """
    .globl answer
    .type answer, @function
    answer: lea 7(%rdi), %r11
        lea 1f(%rip), %rax
        lea (%rax,%rdi,4), %rax
        call *%rax
        lea (%rdi,%r11), %rax
        ret
    1:  .rept 3; add $5, %edi; ret; .endr"""
    shop.agree(shop.compile("main.c", MAIN), shop.library("a.s", source + NO_STACK))
    run("sfi-rewrite", shop.folder / "liba.so")
    assert ".sfi.needs" not in run("readelf", "-SW", shop.folder / "liba.sfi.so").stdout


@pytest.mark.parametrize("call", ["call nothing@PLT", "call *pointer(%rip)"])
def test_a_register_survives_a_call_to_another_library(shop, call):
    source = f"""
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea 7(%rdi), %r11
        {call}
        mov %r11, %rax
        ret
        .cfi_endproc
    .data
    pointer: .quad nothing"""
    other = shop.library("b.c", "void nothing(void) {}")
    library = shop.library("a.s", source + NO_STACK, other, "-Wl,-z,now")
    assert shop.agree(shop.compile("main.c", MAIN), library) == "7\n8\n9\n"


@pytest.mark.parametrize(
    ("section", "pointee", "asks_all"),
    [(".data.rel.ro", "own", False), (".data", "own", True), (".data.rel.ro", "nothing", True)],
)
def test_only_a_pointer_that_may_lead_out_slows_other_libraries(shop, section, pointee, asks_all):
    source = f"""
    .globl answer
    .type answer, @function
    answer: .cfi_startproc
        lea 7(%rdi), %r11
        mov %r11, %rsi
        call *pointer(%rip)
        mov %r11, %rax
        ret
        .cfi_endproc
    own: .cfi_startproc
        ret
        .cfi_endproc
    .section {section}, "aw"
    pointer: .quad {pointee}"""
    other = shop.library("b.c", "void nothing(void) {}")
    library = shop.library("a.s", source + NO_STACK, other, "-Wl,-z,now,-z,relro")
    assert shop.agree(shop.compile("main.c", MAIN), library) == "7\n8\n9\n"
    run("sfi-rewrite", library)
    assert (".sfi.needs" in run("readelf", "-SW", shop.folder / "liba.sfi.so").stdout) == asks_all


def test_a_register_survives_a_call_to_a_member_that_the_index_omits(shop):
    source = """
    .globl answer
    answer: lea 7(%rdi), %r11
        call first
        call second
        mov %r11, %rax
        ret"""
    member = shop.compile("b.s", ".globl first; first: ret" + NO_STACK)
    run("ar", "rcT", shop.folder / "libb.a", member)
    shop.compile("b.s", ".globl first, second; first: ret; second: ret" + NO_STACK)
    caller = shop.compile("a.s", source + NO_STACK)
    assert shop.agree(shop.compile("main.c", MAIN), caller, shop.folder / "libb.a") == "7\n8\n9\n"


@pytest.mark.parametrize("carried", ["add %r11, %rax", "adc $40, %rax"])
@pytest.mark.parametrize("call", ["call other@PLT", "call *pointer(%rip)", "call forwarder"])
def test_a_register_or_a_flag_is_read_long_after_a_call(shop, call, carried):
    def function(name, body):
        return f".type {name}, @function\n{name}: .cfi_startproc\n{body}\nret\n.cfi_endproc\n"

    other = shop.library("other.s", ".globl other\n" + function("other", "stc") + NO_STACK)
    answer = f"lea 40(%rdi), %r11; mov %r11, %rax; {call}; .rept 40; not %rax; .endr; {carried}"
    source = (
        ".globl answer\n" + function("answer", answer) + function("forwarder", "call other@PLT")
    )
    library = shop.library(
        "a.s", source + ".data\npointer: .quad other" + NO_STACK, other, "-Wl,-z,now"
    )
    shop.agree(shop.compile("main.c", MAIN), library, other)
