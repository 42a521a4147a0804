// Sections that count from their own addresses still give each function one address, which all its uses agree with.
#include "show.h"

typedef long function(long);
function at_start, square, taken, in_table, past_taken, blocks, block_base, beside_blocks, after_prefix, looked_into;
function *address_of_start(void), *address_taken(void), *counted_from_taken(void), *address_of_base(void);
extern function *const table[];

// Nothing shows that the address which it reads through is a function's.
static NOINLINE long word_at(const void *place, long index) { return ((const int *)place)[index]; }

int main(void) {
    function *all[] = {at_start, square, taken, in_table, past_taken, blocks, beside_blocks, after_prefix};
    for (size_t i = 0; i < COUNT(all); i++)
        for (long x = 0; x < 3; x++) SHOW(OPAQUE(all[i])(x));
    CHECK(address_of_start() == OPAQUE(at_start));
    CHECK(address_taken() == OPAQUE(taken));
    CHECK(counted_from_taken() == OPAQUE(past_taken));
    CHECK(address_of_base() == OPAQUE(block_base));
    CHECK(table[0] == OPAQUE(in_table));
    SHOW(word_at(OPAQUE((const void *)after_prefix), OPAQUE(-1)));
    SHOW(((const unsigned char *)looked_into)[OPAQUE(0)]);
}
//--- common.h
#include "asm.h"
// As nasm's `[r8 + rdi * 4 + squares - $$]`.
.macro look_up name, start
fn \name
    lea \start(%rip), %r8
    movslq squares - \start(%r8,%rdi,4), %rax
    ret
endfn \name
.endm

.macro address name, of
fn \name
    lea \of(%rip), %rax
    ret
endfn \name
.endm

.pushsection .rodata
squares: .long 0, 1, 4
.popsection
//--- positional.S
#include "common.h"
.Lstart:
    look_up at_start, .Lstart
    look_up square, .Lstart
    look_up taken, .Lstart
    look_up in_table, .Lstart
    address address_of_start, .Lstart
    address address_taken, taken

.data
.globl table
table: .quad in_table
//--- counted.S
#include "common.h"
.Lstart:
    look_up counted_first, .Lstart
.p2align 4
.Lbase:
    look_up counted_base, .Lstart
    look_up past_taken, .Lstart
fn counted_from_taken
    lea .Lbase(%rip), %rax
    add $past_taken - .Lbase, %rax
    ret
endfn counted_from_taken
//--- blocks.S
#include "common.h"
fn blocks
    lea .Lblocks(%rip), %rax
    shl $4, %rdi
    add %rdi, %rax
    jmp *%rax
endfn blocks

fn block_base
.Lblocks:
.irp number, 5, 6, 7
    .p2align 4
    mov $\number, %eax
    ret
.endr
endfn block_base

fn beside_blocks
    jmp blocks
endfn beside_blocks
    address address_of_base, .Lblocks
//--- prefix.S
#include "common.h"
.Lstart:
    look_up prefix_first, .Lstart
.p2align 4
    .long 0xc031c031, 0xc031c031, 0xc031c031, 0xd231c931
    look_up after_prefix, .Lstart
//--- read.S
#include "common.h"
.Lstart:
    look_up read_first, .Lstart
fn looked_into
    mov (%rdi), %rax
    ret
endfn looked_into
