# kept.sfi.o is this file as a shared object with no start-up files, rewritten while images had the table of format 1.

# Each is kept for its constant, so a pointer to it goes through the table.
.macro kept name, value
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
    mov 1f(%rip), %eax
    .rept \value
    inc %eax
    .endr
    ret
1:  .long \value
    .cfi_endproc
.endm

    .text
    kept one, 1
    kept two, 2
    kept many, 200
    kept three, 3

    .section .note.GNU-stack, "", @progbits
