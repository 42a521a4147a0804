// Jump tables that share a word, with no check of either index, and cases that read the flags of their jump's sum.
#include "show.h"

long overlapping(long index, long is_second), carries(long), carries_in_r11(long), carries_after_spill(long);

int main(void) {
    for (long i = 0; i < 3; i++) SHOW(overlapping(i, 0)), SHOW(overlapping(i - 1, 1));
    for (long i = 0; i < 2; i++) SHOW(carries(i)), SHOW(carries_in_r11(i)), SHOW(carries_after_spill(i));
}
//--- tables.S
#include "asm.h"
// The second table starts eight bytes into the first, and each case takes eight. So a shared word leads from the two
// starts to neighbouring cases, which guards move further apart. A branch leads to each case too.
.section .text.overlapping, "ax"
fn overlapping
    .cfi_startproc
    xor %eax, %eax
.irp n, 0, 1, 2, 3, 4, 5
    cmp $100 + \n, %rsi
    je .Lcase\n
.endr
    test %rsi, %rsi
    jnz 1f
    lea .Lfirst(%rip), %rdx
    movslq (%rdx,%rdi,4), %rcx
    add %rdx, %rcx
    jmp *%rcx
1:  lea .Lsecond(%rip), %rdx
    movslq (%rdx,%rdi,4), %rcx
    add %rdx, %rcx
    jmp *%rcx
.irp n, 0, 1, 2, 3, 4, 5
.Lcase\n:
    mov $\n, %eax
    cmp (%rdx), %ecx
    ret
.endr
    .cfi_endproc
endfn overlapping

.section .rodata.overlapping, "a"
.p2align 2
.Lfirst:
    .long .Lcase0 - .Lfirst, .Lcase1 - .Lfirst
.Lsecond:
    .long .Lcase3 - .Lfirst, .Lcase5 - .Lsecond

// The tables come after their cases, so each sum carries.
.macro carrying name, target
    .section .text.\name, "ax"
fn \name
    lea 3f(%rip), %rcx
    movswq (%rcx,%rdi,2), %\target
    xor %eax, %eax
    add %rcx, %\target
    jmp *%\target
1:  mov $5, %eax
2:  adc $10, %eax
    ret
3:  .short 1b - 3b, 2b - 3b
endfn \name
.endm
carrying carries, rdx
carrying carries_in_r11, r11

// This section is exact, though the jump's table is not known. No address is negative or zero.
.section .text.spill, "ax"
fn carries_after_spill
    .cfi_startproc
    lea .Lspilled(%rip), %rcx
    mov %rcx, -8(%rsp)
    mov -8(%rsp), %rsi
    movslq (%rsi,%rdi,4), %rdx
    xor %eax, %eax
    add %rsi, %rdx
    jmp *%rdx
1:  setg %al
    ret
2:  setnz %ah
    ret
    .cfi_endproc
endfn carries_after_spill

.section .rodata.spill, "a"
.p2align 2
.Lspilled: .long 1b - .Lspilled, 2b - .Lspilled
