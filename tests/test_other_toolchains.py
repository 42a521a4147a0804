"""What other compilers, post-link optimisers and language runtimes put in their objects."""

import re
import struct

import pytest

from support import DEFAULT, Policy, build_module, compile_text, link_module, run, run_module

THREADS = Policy(threads=True)
NO_STACK = '\n.section .note.GNU-stack, "", @progbits\n'
SHT_RELA, SHT_CREL = 4, 0x40000014
SECTION_HEADER, RELA = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<QIIq")


def edit_relocations(path, edit):
    """`edit` takes a table's entries, and gives its new section type and bytes, which must be no longer."""
    data = bytearray(path.read_bytes())
    [start], [count] = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    for at in range(start, start + count * SECTION_HEADER.size, SECTION_HEADER.size):
        header = list(SECTION_HEADER.unpack_from(data, at))
        if header[1] == SHT_RELA:
            offset, size = header[4:6]
            header[1], new = edit(list(RELA.iter_unpack(data[offset : offset + size])))
            data[offset : offset + len(new)], header[5] = new, len(new)
            SECTION_HEADER.pack_into(data, at, *header)
    path.write_bytes(data)


def leb128(value, is_signed):
    out = bytearray()
    while not (-64 <= value < 64 if is_signed else value < 128):
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value & 0x7F])


def as_crel(entries, has_addends=True):
    out, last = leb128(len(entries) << 3 | has_addends << 2, False), (0, 0, 0, 0)
    for offset, kind, symbol, addend in sorted(entries):
        steps = [symbol - last[2], kind - last[1], addend - last[3]]
        changed = sum(bool(step) << bit for bit, step in enumerate(steps))
        out += leb128((offset - last[0]) << 3 | changed, False)
        out += b"".join(leb128(step, True) for step in steps if step)
        last = (offset, kind, symbol, addend)
    return SHT_CREL, out


SWITCH = """#include <stdio.h>
const char *words[] = {"zero", "one"};
int main(int count, char **arguments) {
    switch (count) {
    case 0: return 4; case 1: return puts(words[count]) < 0; case 2: return putchar(1);
    case 3: return printf("%s", *arguments); case 4: return getchar(); default: return 9;
    }
}"""


def test_compact_relocations(tmp_path):
    compiled = compile_text(tmp_path / "a.c", SWITCH, "-O2", "-g")
    edit_relocations(compiled, as_crel)
    assert run_module(link_module(tmp_path / "a.sfi", compiled)).stdout == "one\n"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda entries: as_crel(entries, has_addends=False), "no addends"),
        (lambda entries: (SHT_CREL, as_crel(entries)[1][:-1]), "CREL"),
    ],
)
def test_damaged_compact_relocations(edit, cause, tmp_path):
    compiled = compile_text(tmp_path / "a.c", SWITCH, "-O2")
    edit_relocations(compiled, edit)
    assert cause in run("sfi-rewrite", compiled, status=1).stderr


# Each was checked against LLVM 19's assembler. The older ones cannot write these.
APX = {
    "mov number@GOTPCREL(%rip), %r16": ".byte 0xd5, 0x48, 0x8b, 0x05; .long number@GOTPCREL - 4",
    "mov $number, %r17d": ".byte 0xd5, 0x10, 0xb9; .long number",
    "imul %r16, %rax": ".byte 0xd5, 0x98, 0xaf, 0xc0",
    "add %r16, %r17, %r18": ".byte 0x62, 0xec, 0xec, 0x10, 0x01, 0xc1",
    "add $1000, 8(%r20,%r21), %r19": ".byte 0x62, 0xfc, 0xe0, 0x10, 0x81, 0x44, 0x2c, 8; .long 1000",
    "shl $3, %rax, %rcx": ".byte 0x62, 0xf4, 0xf4, 0x18, 0xc1, 0xe0, 3",
}


@pytest.mark.parametrize("r_type", [43, 44, 50])
def test_apx_costs_only_the_function_that_has_it(r_type, tmp_path):
    body = "\n".join(APX.values())
    source = f"""
    .globl with_apx, plain
    .type with_apx, @function; .type plain, @function
    with_apx: {body}
        ret
    plain: mov number(%rip), %eax
        ret"""
    library = compile_text(tmp_path / "apx.s", source + NO_STACK)
    got_entry = 9

    def retype(entries):
        assert got_entry in [kind for _, kind, _, _ in entries]
        changed = [
            (at, r_type if kind == got_entry else kind, *rest) for at, kind, *rest in entries
        ]
        return SHT_RELA, b"".join(RELA.pack(*entry) for entry in changed)

    edit_relocations(library, retype)
    run("sfi-rewrite", library, "-o", tmp_path / "rewritten.o")
    report = run("sfi-inspect", tmp_path / "rewritten.o").stdout
    assert "keep their original bytes: 0 of" in report
    assert f"turned into traps: {len(APX)}" in report

    main = "int number = 7, plain(), with_apx(); int main(int n) { return n > 1 ? with_apx() : plain(); }"
    module = build_module(tmp_path / "main.c", main, library)
    run_module(module, status=7)
    assert "forbidden instruction in with_apx" in run_module(module, "x", status=132).stderr


CATCHER = """#include <cstdio>
struct Noisy { ~Noisy() { puts("unwound"); } };
__attribute__((noipa)) void thrower(int n) { Noisy noisy; if (n) throw n; }
int main() { for (int n = 0; n < 2; n++) try { thrower(n); } catch (int) { puts("caught"); } }"""


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("encoding", "directive"), [(0xB, ".long"), (0xA, ".short"), (0x4, ".quad"), (0x9, ".sleb128")]
)
def test_call_sites_in_any_encoding(encoding, directive, is_shared, tmp_path):
    (tmp_path / "a.cc").write_text(CATCHER)
    text = run("g++", "-O1", "-fPIC", "-S", "-o", "-", tmp_path / "a.cc").stdout

    def encode(table):
        lines = table["sites"].splitlines(keepends=True)
        # Each fourth field is the action, which has one encoding.
        fields = [
            it if n % 4 == 3 else it.replace(".uleb128", directive) for n, it in enumerate(lines)
        ]
        return f".byte {encoding}\n{table['head']}{''.join(fields)}"

    pattern = (
        r"\.byte\s+0x1\n(?P<head>\s+\.uleb128 \.LLSDACSE.*\n.*:\n)(?P<sites>(\s+\.uleb128.*\n)+)"
    )
    text, count = re.subn(pattern, encode, text)
    assert count == 2
    linked = compile_text(tmp_path / "a.s", text)
    if is_shared:
        run("g++", "-shared", linked, "-o", linked := tmp_path / "liba.so")
    module = link_module(tmp_path / "a.sfi", linked, "-lstdc++")
    assert run_module(module).stdout == "unwound\nunwound\ncaught\n"


def test_unwind_entries_after_a_terminator(tmp_path):
    """BOLT puts the old table after its own, terminator and all."""
    source = "int unused() { return 0; }\n" + CATCHER
    compiled = compile_text(tmp_path / "a.cc", source, "-O1", "-fPIC", "-fno-toplevel-reorder")
    run("g++", "-shared", compiled, "-o", library := tmp_path / "liba.so")
    table = re.search(r" \.eh_frame +\w+ +\w+ (\w+)", run("readelf", "-SW", library).stdout)
    unused = re.search(r"(\w+) T _Z6unusedv", run("nm", library).stdout)
    entry = re.search(
        rf"(\w+) (\w+) \w+ FDE .* pc={unused[1]}", run("readelf", "-wf", library).stdout
    )
    with library.open("r+b") as file:
        file.seek(int(table[1], 16) + int(entry[1], 16))
        file.write(bytes(4 + int(entry[2], 16)))
    module = link_module(tmp_path / "a.sfi", library, "-lstdc++")
    assert run_module(module).stdout == "unwound\nunwound\ncaught\n"


OWN_BLOCK = """#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <stdio.h>
void *__tls_get_addr(size_t *index);
__thread long first = 77;
_Alignas(256) __thread char zeroed[300];
static int visit(struct dl_phdr_info *object, size_t size, void *variable) {
    for (const ElfW(Phdr) *it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; it++) {
        if (it->p_type != PT_TLS) continue;
        char *block = __tls_get_addr((size_t[]){object->dlpi_tls_modid, 0});
        size_t offset = (char *)variable - block;
        if (offset >= it->p_memsz || __tls_get_addr((size_t[]){object->dlpi_tls_modid, offset}) != variable) continue;
        return variable == zeroed ? 1 : *(long *)(object->dlpi_addr + it->p_vaddr + offset);
    }
    return 0;
}
static void *report(void *unused) {
    printf("%d %d\\n", dl_iterate_phdr(visit, &first), dl_iterate_phdr(visit, zeroed));
    return 0;
}
int main(void) {
    pthread_t thread;
    report(0);
    return !pthread_create(&thread, 0, report, 0) && pthread_join(thread, 0);
}"""


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("policy", [DEFAULT, THREADS], ids=str)
def test_a_runtime_finds_its_own_thread_local_block(policy, is_shared, tmp_path):
    """D's does, for its collector."""
    linked = compile_text(tmp_path / "a.c", OWN_BLOCK, "-O2", "-fPIC")
    if is_shared:
        run("gcc", "-shared", linked, "-o", linked := tmp_path / "liba.so")
    module = link_module(tmp_path / "a.sfi", linked, policy=policy)
    assert run_module(module).stdout == "77 1\n" * (1 + policy.threads)


@pytest.mark.parametrize("policy", [DEFAULT, THREADS], ids=str)
def test_weak_references_find_the_c_library(policy, tmp_path):
    """Fortran's runtime tests one name, and then calls others. Without threads it must go on believing that."""
    source = """#include <pthread.h>
    #include <stdio.h>
    #include <string.h>
    #pragma weak pthread_create
    #pragma weak pthread_mutex_destroy
    #pragma weak strverscmp
    extern int strverscmp(), nobody_has_this() __attribute__((weak));
    int main(void) {
        pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        printf("%d %d %d %d", !!pthread_create, pthread_mutex_destroy(&mutex), !!strverscmp, !!nobody_has_this);
    }"""
    module = build_module(tmp_path / "a.c", source, policy=policy)
    assert run_module(module).stdout == f"{policy.threads:d} 0 1 0"


@pytest.mark.parametrize("use", ["mov 8(%rsp), %rdx; mov (%rdx), %eax", "addq $4, 8(%rsp)"])
def test_arguments_after_a_call_through_a_pointer_are_a_fault(use, tmp_path):
    source = f"""
    .globl main, callee
    .type main, @function; .type callee, @function
    main: lea callee(%rip), %rax
        call *%rax
        .long 0x90909090
        ret
    callee: push %rbx
        {use}
        pop %rbx
        ret
    .size callee, . - callee"""
    module = build_module(tmp_path / "a.s", source + NO_STACK)
    message = run_module(module, status=139).stderr
    assert re.search(r"in callee\+.*by its return address", message), message


@pytest.mark.parametrize(
    "call",
    [
        "call labs",
        "call *labs@GOTPCREL(%rip)",
        "call strlen",
        "mov pointer(%rip), %rax; call *%rax",
    ],
)
def test_a_register_survives_a_function_of_the_c_library(call, tmp_path):
    """`strlen` is an IFUNC, and none of its forms uses `%r11` for a short string."""
    source = f"""
    .globl main
    .type main, @function
    main: push %rbx
        mov $42, %r11d
        lea empty(%rip), %rdi
        {call}
        mov %r11d, %eax
        pop %rbx
        ret
    .data
    .balign 64
    empty: .quad 0
    pointer: .quad strlen"""
    run_module(build_module(tmp_path / "a.s", source + NO_STACK), status=42)
