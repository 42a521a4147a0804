// A table's case adds to the address that it was reached by, as the SSSE3 memmove of glibc 2.35 and older does.
#include "show.h"

long choose_loop(long kind, long *counter, long is_long);

int main(void) {
    long counter = 0;
    for (long i = 0; i < 6; i++) SHOW(choose_loop(i / 2, &counter, i % 2));
}
//--- loops.S
#include "asm.h"
fn choose_loop
    mov $3, %ecx
    lea .Ltable(%rip), %r8
    movslq (%r8,%rdi,4), %r9
    lea (%r8,%r9), %r9
    jmp *%r9
.irp n, 1, 2, 3
.Lcase\n:
    lea .Lshort\n - .Lcase\n(%r9), %r9
    growing \n, %rsi, %rax
    test %rdx, %rdx
    jz 1f
    lea .Llong\n - .Lshort\n(%r9), %r9
1:  jmp *%r9
.Llong\n:
    growing 2, %rsi, %rax
.Lshort\n:
    growing \n, %rsi, %rax
    dec %ecx
    jz 1f
    jmp *%r9
1:  ret
.endr
endfn choose_loop

.section .rodata
.p2align 2
.Ltable: .long .Lcase1 - .Ltable, .Lcase2 - .Ltable, .Lcase3 - .Ltable
