// Entries that lie before their table's base, straight after another table, and a base that lies in the table before.
#include "show.h"

long first(long), displaced(long), second(long), negative(int), third(long), from_one(long);

int main(void) {
    for (long i = 0; i < 3; i++) SHOW(first(i)), SHOW(second(i)), SHOW(third(i));
    for (long i = 0; i < 3; i++) SHOW(displaced(i)), SHOW(negative(i - 1)), SHOW(from_one(i + 1));
}
//--- tables.S
// Every instruction of a case takes four bytes, so an entry that is read against the wrong base still names one.
// Some of them grow, so that the mistake shows.
.macro cases name, exit
.irp n, 0, 1, 2
.L\name\n:
        .rept 2
        add $\n + 1, %rax
        cmp -4(%rdx), %rcx
        .endr
        \exit
.endr
        ret
.endm

.macro dispatch name, displacement=0, prepare=
        .globl \name
        .type \name, @function
\name:
        .cfi_startproc
        \prepare
        lea .L\name\()_base(%rip), %rdx
        movslq \displacement(%rdx,%rdi,4), %rcx
        add %rdx, %rcx
        xor %eax, %eax
        jmp *%rcx
.endm

.macro end name
        .cfi_endproc
        .size \name, . - \name
.endm

.macro entries name, numbers:vararg
.irp n, \numbers
        .long .L\name\n - .L\name\()_base
.endr
.endm

        .section .text.displaced, "ax"
dispatch first
cases first, ret
end first
dispatch displaced, -4
        // Its first case is fallen into, so nothing seems to be missing.
.Ldisplaced_lead:
        .rept 4
        add $9, %rax
        cmp -4(%rdx), %rcx
        .endr
cases displaced
end displaced

        .section .text.negative, "ax"
dispatch second
cases second, ret
end second
dispatch negative, 0, "movslq %edi, %rdi"
.Lnegative_lead:
        .rept 4
        add $9, %rax
        cmp -4(%rdx), %rcx
        .endr
cases negative
end negative

        .section .text.from_one, "ax"
dispatch third
cases third, ".byte 0xc3, 0x0f, 0x1f, 0x00"
        .byte 0x0f, 0x1f, 0x00
end third
dispatch from_one
cases from_one, ret
end from_one

        .section .rodata.displaced, "a"
        .p2align 2
.Lfirst_base:
entries first, 0, 1, 2
entries displaced, 0
.Ldisplaced_base:
entries displaced, 1, 2, _lead
        .long 0

        .section .rodata.negative, "a"
        .p2align 2
.Lsecond_base:
entries second, 0, 1, 2
entries negative, 0
.Lnegative_base:
entries negative, 1, 2, _lead
        .long 0

        .section .rodata.from_one, "a"
        .p2align 2
.Lthird_base:
entries third, 0, 1
.Lfrom_one_base:
entries third, 2
entries from_one, 0, 1, 2

        .section .note.GNU-stack, "", @progbits
