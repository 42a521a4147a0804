// Saving, editing and restoring the flags through the stack.
#include "snippets.h"
//--- flags.S
#include "snippets.h"
snippet "pushf; pop %rax; and $0xcd5, %eax; settle_flags"
snippet "pushf; xor %eax, %eax; popf"
snippet "xor %eax, %eax; pushf; odd_flags bl; popf"
snippet "pushf; xorl $0x8c5, (%rsp); popf"
.irp bits, 0x1, 0x4, 0x10, 0x40, 0x80, 0x800
snippet "push $\bits; popf; lahf"
.endr
snippet "pushf; std; stosb; popf; stosw; stosb"
snippet "pushf; orl $0x400, (%rsp); popf; stosb; stosb; cld"
snippet "movq $77, -16(%rsp); movq $88, -24(%rsp); pushf; popf; mov -16(%rsp), %rax; mov -24(%rsp), %rbx"
snippet "lahf; add %ebx, %ecx; mov (%rdi), %edx; sahf"
// The test for cpuid: whether the identification flag can be changed.
snippet "pushf; pushf; pop %rax; mov %eax, %ecx; xor $0x200000, %eax; push %rax; popf; pushf; pop %rax; popf; xor %ecx, %eax; xor %ecx, %ecx; settle_flags"
