// Jumps from kept code, as an interpreter's, carry every register and flag: to kept code, to the middle of it, and out of it.
#include "state.h"

int main(void) {
    EACH_CASE(test) test->run(), show_state(test->title);
}
//--- kept.S
#include "asm.h"
.type marker, @object
marker: .byte 0xcc

// `last` comes just before the jump, which goes through (%rsi,%rdi,8) or a register.
.macro dispatch title, destination, last, through="(%rsi,%rdi,8)"
    list_case case\@, "\title"
    greedy_fn case\@
    seed
    lea \destination(%rip), %rsi
    mov %rsi, handlers+8(%rip)
    lea handlers(%rip), %rsi
    mov $1, %edi
    odd_flags al
    \last
    jmp *\through
    endfn case\@
.endm

.irp destination, kept_handler, kept_handler+3, fallen_into, branching+2, without_r11, exact_handler, other_section
    dispatch "a shift", \destination, "shr $1, %eax"
    dispatch "a sum in r11", \destination, "add %r15, %r11"
    dispatch "a sum of r11", \destination, "add %r11, %r15"
    dispatch "a comparison", \destination, "cmp %rbx, %r11"
    dispatch "earlier flags", \destination, "nop"
    dispatch "some earlier flags", \destination, "inc %rbx"
    dispatch "a shift by nothing", \destination, "shl $0, %ebx"
    dispatch "a sum that is the index", \destination, "mov $0, %edi; add $1, %rdi"
    dispatch "an index in r11", \destination, "mov $8, %r11d; xor %rbx, %rcx", "(%rsi,%r11)"
    dispatch "a register", \destination, "mov 8(%rsi), %rsi; and %rbx, %rcx", "%rsi"
.endr

// The jump itself is the destination of another, which skips the arithmetic before it.
    list_case skipping, "past the arithmetic"
greedy_fn skipping
    seed
    lea 1f(%rip), %rsi
    lea 3(%rsi), %rsi
    mov %rsi, handlers(%rip)
    lea kept_handler(%rip), %rsi
    odd_flags al
    jmp *handlers(%rip)
1:  add %rbx, %rcx
    jmp *%rsi
endfn skipping

// Ways into a handler that do not leave %r11 where such a jump does.
.macro enter title, how
    list_case case\@, "\title"
    greedy_fn case\@
    seed
    not %r11
    odd_flags al
    \how
    endfn case\@
.endm
    enter "a direct jump", "jmp kept_handler"
    enter "by way of another section", "jmp other_section"
    enter "by way of another object", "jmp by_name"
    enter "by a pointer from another object", "jmp by_pointer"
    enter "a return", "lea kept_handler(%rip), %rsi; push %rsi; ret"

local_fn branching
    jrcxz 1f
    lea 3(%r11), %r11
1:  jmp kept_handler

local_fn without_r11
    mov $7, %r11d
fn fallen_into
    lea 1(%r11), %r11
local_fn kept_handler
    mov %rbx, %rdx
    dump rsi
    greedy_ret
endfn kept_handler

.section .text.other, "ax"
    .type other_marker, @object
other_marker: .byte 0xcc
local_fn other_section
    lea 2(%r11), %r11
    jmp kept_handler

.lcomm handlers, 16
//--- exact.S
#include "asm.h"
fn exact_handler
    mov $0, %r11d
    cmp %rbx, %rcx
    dump rsi
    greedy_ret
endfn exact_handler

fn by_name
    jmp fallen_into
endfn by_name

// It has no typed symbol, so any register may be wanted where its jump goes.
.section .text.by_pointer, "ax"
.globl by_pointer
by_pointer:
    lea fallen_into(%rip), %rsi
    jmp *%rsi
