// %r11 and the flags get through calls that have a label after them.
#include "show.h"

long at_loop(long), at_join(long), at_join_through_pointer(long), read_far_on(long);

int main(void) {
    for (long i = 0; i < 2; i++) {
        SHOW(at_loop(i));
        SHOW(at_join(i));
        SHOW(at_join_through_pointer(i));
        SHOW(read_far_on(i));
    }
}
//--- callers.S
#include "asm.h"
fn at_loop
    mov $2, %ecx
    xor %eax, %eax
    call carry_for_loop
1:  adc %r11, %rax
    loop 1b
    ret
endfn at_loop

.macro joining name, call:vararg
fn \name
    mov $7, %r11d
    mov %r11, %rax
    add %r11, %rax
    test %rdi, %rdi
    jz 1f
    \call
1:  adc %r11, %rax
    ret
endfn \name
.endm
joining at_join, call carry_for_join

fn read_far_on
    lea 40(%rdi), %r11
    mov %r11, %rax
    call neutral
    call neutral
    add %r11, %rax
    ret
endfn read_far_on

joining at_join_through_pointer, call *pointer(%rip)

.data
pointer: .quad carry_for_pointer
//--- callees.S
#include "asm.h"
.irp name, carry_for_loop, carry_for_join, carry_for_pointer
fn \name
    push %rbx
    lea 100(%rdi), %r11
    stc
    pop %rbx
    ret
endfn \name
.endr

fn neutral
    push %rbx
    pop %rbx
    ret
endfn neutral
