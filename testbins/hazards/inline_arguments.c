// Functions that find their arguments after their call, and do so far from their entry.
#include "show.h"

long near(void), by_frame_pointer(void), by_tail_call(void), in_another_object(void), by_c(void);
unsigned char seen;

NOINLINE void peek(void) { seen = *(const volatile unsigned char *)__builtin_return_address(0); }

int main(void) {
    SHOW(near());
    SHOW(by_frame_pointer());
    SHOW(by_tail_call());
    SHOW(in_another_object());
    by_c();
    SHOW(seen);
}
//--- callers.S
#include "asm.h"
.macro caller name, callee, number
    .section .text.\name, "ax"
fn \name
    call \callee
    .long \number
    inc %rax
    ret
endfn \name
.endm

caller near, deep, 0x10203040
caller by_frame_pointer, framed, 0x20304050
caller by_tail_call, forwarder, 0x30405060
caller in_another_object, elsewhere, 0x40506070

.text
fn by_c
    push %rdi
    call peek
    mov (%rsp), %rax
    pop %rdi
    ret
endfn by_c

local_fn deep
    push %rbx
    sub $24, %rsp
    mov $3, %ecx
1:  loop 1b
    mov 32(%rsp), %rbx
    mov (%rbx), %eax
    add $24, %rsp
    pop %rbx
    addq $4, (%rsp)
    ret
endfn deep

local_fn framed
    push %rbp
    mov %rsp, %rbp
    and $-64, %rsp
    mov 8(%rbp), %rdx
    mov %rdx, -8(%rsp)
    mov -8(%rsp), %rsi
    lodsl
    mov %rsi, 8(%rbp)
    leave
    ret
endfn framed

local_fn forwarder
    xor %eax, %eax
    jmp deep
endfn forwarder
//--- elsewhere.S
#include "asm.h"
fn elsewhere
    pop %rdx
    mov (%rdx), %eax
    add $4, %rdx
    jmp *%rdx
endfn elsewhere
