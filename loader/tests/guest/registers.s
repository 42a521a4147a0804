# What a compiler would not write: looking at every register, and leaving them all in a mess.

.macro FUNCTION name
  .globl \name
  .type \name, @function
\name:
.endm

.bss
.globl dump
.type dump, @object
.size dump, 4096
.balign 64
dump: .zero 4096

.text
# Stores the general and vector registers in `dump`, and then the x87 state. \width is 16, 32 or 64.
.macro DUMP width
  .set at, 0
  .irp register, rax,rbx,rcx,rdx,rsi,rdi,rbp,r8,r9,r10,r11,r12,r13,r14,r15
    mov %\register, dump + at(%rip)
    .set at, at + 8
  .endr
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    .if \width == 16
      movups %xmm\n, dump + 128 + 64 * \n(%rip)
    .elseif \width == 32
      vmovups %ymm\n, dump + 128 + 64 * \n(%rip)
    .else
      vmovups %zmm\n, dump + 128 + 64 * \n(%rip)
    .endif
  .endr
  .if \width == 64
    .irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
      vmovups %zmm\n, dump + 128 + 64 * \n(%rip)
    .endr
    .irp n, 0,1,2,3,4,5,6,7
      kmovq %k\n, dump + 2176 + 8 * \n(%rip)
    .endr
  .endif
.endm

.macro DUMPERS width
FUNCTION dump_at_entry_\width
  DUMP \width
  jmp dump_x87

FUNCTION dump_after_callback_\width
  push %rdi
  call *%rdi
  DUMP \width
  pop %rdi
  jmp dump_x87

FUNCTION dump_after_syscall_\width
  mov $39, %eax
  syscall
  DUMP \width
  jmp dump_x87
.endm
DUMPERS 16
DUMPERS 32
DUMPERS 64

# (target, stack pointer)
FUNCTION jump_with_stack
  mov %rsi, %rsp
  jmp *%rdi

# (target, return address)
FUNCTION jump_with_return
  push %rsi
  jmp *%rdi

# (the system call gate, resume address)
FUNCTION syscall_with_resume
  mov $39, %eax
  mov %rsi, %rcx
  jmp *%rdi

# (stack pointer)
FUNCTION syscall_with_stack
  mov %rsp, %rdx
  mov %rdi, %rsp
  mov $39, %eax
  syscall
  mov %rdx, %rsp
  ret

# (stack pointer)
FUNCTION spin_with_stack
  mov %rdi, %rsp
1:
  jmp 1b

.section .text.float, "ax"
# The last instruction's address and operand, and then what MMX finds in the registers.
dump_x87:
  fnstenv dump + 2240(%rip)
  movl $0, dump + 2240(%rip)
  movl $0, dump + 2244(%rip)
  movl $0, dump + 2248(%rip)
  movw $0, dump + 2266(%rip)
  .irp n, 0,1,2,3,4,5,6,7
    movq %mm\n, dump + 2304 + 8 * \n(%rip)
  .endr
  emms
  ret

# (how to leave, callback): 0 return, 1 fault, 2 callback, 3 system call, 4 never.
FUNCTION leave_a_mess
  push $0x7fc0
  ldmxcsr (%rsp)
  movw $0x0c00, (%rsp)
  fldcw (%rsp)
  .irp register, rbx,rbp,r12,r13,r14,r15
    mov $-1, %\register
  .endr
  movq %rbx, %mm0
  std
  cmp $1, %edi
  jne 1f
  ud2
1:
  cmp $2, %edi
  jne 2f
  call *%rsi
  jmp 4f
2:
  cmp $3, %edi
  jne 3f
  mov $39, %eax
  syscall
  jmp 4f
3:
  cmp $4, %edi
  je 3b
4:
  stmxcsr (%rsp)
  pop %rax
  ret

# (callback) Calls it with an unmasked x87 exception waiting to be raised.
FUNCTION call_with_exception_pending
  push $0x037b
  fld1
  fdivs 4(%rsp)
  fldcw (%rsp)
  call *%rdi
  fninit
  pop %rax
  ret

# Returns 1 if a system call keeps the flags, %xmm15, %st(0) and the red zone.
FUNCTION syscall_keeps_state
  fldpi
  pcmpeqd %xmm15, %xmm15
  movq $42, -8(%rsp)
  mov $39, %eax
  stc
  std
  syscall
  mov -8(%rsp), %rsi
  pushfq
  cld
  pop %rax
  and $0x401, %eax
  add %rsi, %rax
  movq %xmm15, %rdx
  add %rdx, %rax
  fldpi
  fucomip
  fstp %st(0)
  sete %cl
  setnp %dl
  and %dl, %cl
  cmp $0x401 + 42 - 1, %rax
  sete %al
  and %cl, %al
  movzbl %al, %eax
  ret

.section .note.GNU-stack, "", @progbits
