# Frames that compilers do not make, each with right unwind rules.

.macro function name
        .globl \name
        .type \name, @function
\name:
        .cfi_startproc
.endm

.macro end name
        .cfi_endproc
        .size \name, . - \name
.endm

        .text
function by_hand
        push %rbx
        .cfi_adjust_cfa_offset 8
        .cfi_offset %rbx, -16
        mov %rdi, %rbx
        call flags_live
        call frame_in_rax
        call frame_in_r11
        call frame_in_memory
        call left
        call entered
        call in_two_parts
        push %rbx
        .cfi_adjust_cfa_offset 8
        call pops_argument
        .cfi_adjust_cfa_offset -8
        call own_address
        call dispatches
        pop %rbx
        .cfi_adjust_cfa_offset -8
        .cfi_restore %rbx
        ret
end by_hand

function flags_live
        cmp $1, %rdi
        lea -64(%rsp), %rsp
.ifndef WRONG_RULE
        .cfi_adjust_cfa_offset 64
.endif
        jz 1f
        pushf
        .cfi_adjust_cfa_offset 8
        popf
        .cfi_adjust_cfa_offset -8
1:      lea 64(%rsp), %rsp
        .cfi_def_cfa_offset 8
        setz %al
        ret
end flags_live

# Saving the flags goes through %rax.
function frame_in_rax
        mov %rsp, %rax
        .cfi_def_cfa_register %rax
        and $-64, %rsp
        cmp $1, %rdi
        mov (%rax), %rcx
        mov %rax, %rsp
        .cfi_def_cfa_register %rsp
        setz %al
        xor %ecx, %ecx
        ret
end frame_in_rax

function frame_in_r11
        lea 8(%rsp), %r11
        .cfi_def_cfa %r11, 0
        sub %rdi, %rsp
        mov -8(%r11), %rax
        lea -8(%r11), %rsp
        .cfi_def_cfa %rsp, 8
        ret
end frame_in_r11

function frame_in_memory
        mov %rsp, %rcx
        .cfi_def_cfa_register %rcx
        sub $64, %rsp
        and $-32, %rsp
        mov %rcx, (%rsp)
        # DW_CFA_def_cfa_expression: *%rsp + 8
        .cfi_escape 0x0f, 5, 0x77, 0, 0x06, 0x23, 8
        call flags_live
        xor %ecx, %ecx
        pop %rsp
        .cfi_def_cfa %rsp, 8
        ret
end frame_in_memory

function left
        push %rbp
        .cfi_def_cfa_offset 16
        .cfi_offset %rbp, -16
        mov %rsp, %rbp
        .cfi_def_cfa_register %rbp
        sub %rdi, %rsp
        cmp $1, %rdi
        leave
        .cfi_def_cfa %rsp, 8
        .cfi_restore %rbp
        setz %al
        ret
end left

function entered
        enter $32, $0
        .cfi_def_cfa %rbp, 16
        .cfi_offset %rbp, -16
        leave
        .cfi_def_cfa %rsp, 8
        .cfi_restore %rbp
        ret
end entered

function in_two_parts
        push %rbp
        .cfi_def_cfa_offset 16
        .cfi_offset %rbp, -16
        mov %rsp, %rbp
        .cfi_def_cfa_register %rbp
        sub $32, %rsp
        jmp second_part
end in_two_parts

# The assembler puts these first rules in a CIE.
        .type second_part, @function
second_part:
        .cfi_startproc simple
        .cfi_def_cfa %rbp, 16
        .cfi_offset %rip, -8
        .cfi_offset %rbp, -16
        call flags_live
        leave
        .cfi_def_cfa %rsp, 8
        .cfi_same_value %rbp
        ret
end second_part

function pops_argument
        mov 8(%rsp), %rax
        ret $8
end pops_argument

        .section .text.own, "ax"
function own_address
        call 1f
        .cfi_adjust_cfa_offset 8
1:      pop %rax
        .cfi_adjust_cfa_offset -8
        ret
end own_address

        .section .text.kept, "ax"
function beside_data
        sub $24, %rsp
        .cfi_adjust_cfa_offset 24
        mov table(%rip), %rax
        add $24, %rsp
        .cfi_adjust_cfa_offset -24
        ret
end beside_data

# Its jumps reach a reload of %r11 in a cold stub, one in line, and one that is fallen through.
function dispatches
        push %rbx
        .cfi_adjust_cfa_offset 8
        .cfi_offset %rbx, -16
        lea dispatches(%rip), %rbx
        lea 1f - dispatches(%rbx), %rax
        mov $1, %r11d
        jmp *%rax
        jz 2f
1:      lea 2f - dispatches(%rbx), %rax
        lea 3f(%rip), %rcx
        shr $1, %edx
        jmp *%rax
2:      pop %rbx
        .cfi_adjust_cfa_offset -8
        .cfi_restore %rbx
3:      mov %r11, %rax
        ret
end dispatches

        .type table, @object
table:  .quad 5
        .size table, 8

        .section .note.GNU-stack, "", @progbits
