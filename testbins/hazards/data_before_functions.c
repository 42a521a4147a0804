// Words that lie before a function, and are read through pointers to it.
#include "show.h"

typedef long function(long);
function typed, patchable, tabled, marked_as_data, *continuation(void);
extern function *const hidden_typed;

static NOINLINE int word_before(function *callee, int index) { return ((const int *)OPAQUE(callee))[index]; }

int main(void) {
    function *volatile typed_ones[] = {typed, hidden_typed};
    for (int i = 0; i < 2; i++) SHOW(word_before(typed_ones[i], -1)), SHOW(typed_ones[i](i));
    function *volatile other = patchable;
    SHOW(word_before(other, -2)), SHOW(other(3));

    function *volatile tabled_ones[] = {tabled, marked_as_data, continuation()};
    for (int i = 0; i < 3; i++) {
        function *callee = tabled_ones[i];
        SHOW(word_before(callee, -2));
        SHOW(*(const long *)((const char *)callee + word_before(callee, -1)));
        SHOW(callee(i));
    }
}
//--- types.S
// As kcfi writes them.
#include "asm.h"
.macro typed name, type, spare=0
    .section .text.\name, "ax"
fn __cfi_\name
    .fill 11 - \spare, 1, 0x90
    mov $\type, %eax
    .fill \spare, 1, 0x90
endfn __cfi_\name
    .type \name, @function
\name:
    lea \type % 100(%rdi), %rax
    ret
endfn \name
.endm

.globl typed, patchable, hidden_typed
typed typed, 0x12345678
typed patchable, 0x23456789, 4
typed local, 0x3456789a

.data
hidden_typed: .quad local
//--- tables.S
// As GHC writes them. Read as code, a table runs on into its function out of step, and its relocation fits nothing.
#include "asm.h"
.macro table name, number
    .p2align 3
    .quad 3
    .long \number, shared - \name
\name:
.endm

.globl tabled, marked_as_data
.section .text.tabled, "ax"
.type tabled, @function
table tabled, 14
    lea 1(%rdi), %rax
    ret
endfn tabled

.section .text.marked, "ax"
.type marked_as_data, @object
table marked_as_data, 15
    mov shared(%rip), %rax
    ret
endfn marked_as_data

.section .text.continuation, "ax"
fn continuation
    lea .Lcontinuation(%rip), %rax
    ret
table .Lcontinuation, 30
    lea 3(%rdi), %rax
    ret
endfn continuation

.data
shared: .quad 77
