// Each way that position-dependent code puts an address in 32 bits.
// @flags: -fno-pic
#include "snippets.h"
//--- absolute.S
#include "snippets.h"
snippet "mov $memory + 512, %esi; mov (%rsi), %rax; cmp %rsi, %rdi", rsi
snippet "movq $memory + 512, %rsi; cmp %rsi, %rdi", rsi
snippet "movabs $memory + 512, %rsi; cmp %rsi, %rdi", rsi
snippet "movq $memory + 512, (%rdi); cmp %rdi, (%rdi); movq $0, (%rdi)"
snippet "movq $memory + 512, -8(%rsp); cmp %rdi, -8(%rsp)"
snippet "movq $memory + 512, memory(%rip); cmp %rdi, memory; movq $0, memory"
snippet "push $memory + 512; pop %rsi; cmp %rsi, %rdi", rsi
snippet "cmp $memory + 512, %rdi"
snippet "cmp $memory + 513, %rdi; setb %al; setl %bl; settle_flags"
snippet "mov %rdi, -8(%rsp); cmpq $memory + 512, -8(%rsp)"
snippet "mov $512, %esi; add $memory, %rsi; cmp %rsi, %rdi", rsi
snippet "mov %rdi, %rax; sub $memory, %rax"
snippet "mov $64, %ecx; lea memory(,%rcx,8), %rsi; cmp %rsi, %rdi", rsi
snippet "mov $512, %ecx; lea memory(%rcx), %rsi; cmp %rsi, %rdi", rsi
snippet "mov $-3, %rcx; mov memory + 100(,%rcx,8), %rax; mov %rbx, memory + 9(%rcx,%rcx,2); incb memory + 5(%rcx)"
snippet "mov $3, %eax; mov $-5, %edx; movzbl memory + 512(%eax,%edx,2), %edx; mov %ah, memory + 7(%edx)"
snippet "movabs $0x700000002, %rcx; add memory(,%ecx,8), %rbx; btc %rcx, %rax; btsl %ecx, memory(%ecx); settle_flags"
snippet "mov $-1, %ecx; jmp *narrow_table + 8(,%ecx,8); narrow_target: call *table + 17(%ecx)"
snippet "mov memory + 8, %rbx; movabs memory + 16, %rax; movabs %al, memory + 24"
snippet "mov $1, %ecx; jmp *table(,%rcx,8); wrong: not %rax; right:"
snippet "mov $callee, %esi; call *%rsi; call *table + 16", rsi
snippet "push $1f; ret; 1:"

local_fn callee
    lea 1(%r11), %r11
    ret

.section .rodata
.p2align 3
table: .quad wrong, right, callee
narrow_table: .quad narrow_target
