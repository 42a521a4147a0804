# Answers cpuid and clock_gettime for the system call gate, if the answer goes to the stack or the spill page,
# which are always writable. %rbx is the `SyscallFrame`, %r12 the `Context`, and the other registers are the module's.
# Returns 0 to decline.
.pushsection .text.sfi_quick_syscall, "ax", @progbits
.globl sfi_quick_syscall
.hidden sfi_quick_syscall
.type sfi_quick_syscall, @function
sfi_quick_syscall:
  .cfi_startproc
  .cfi_undefined %rip
  testb ${PAUSED}, {CONTEXT_FLAGS}(%r12)
  jnz .Ldecline
  mov {CONTEXT_BASE}(%r12), %r14
  mov %ecx, %r13d                     # where the module goes on
  cmp {CONTEXT_CODE}(%r12), %r13d
  jb .Ldecline
  cmp {CONTEXT_CODE} + 4(%r12), %r13d
  jae .Ldecline
  add %r14, %r13
  cmpb ${RETURN_SITE}, -{MAP_DISTANCE}(%r13)
  jbe .Ldecline
  mov %edx, %r15d                     # where the answer goes
  cmp ${CPUID_SYSCALL}, %rax
  cmovne %esi, %r15d
  lea -{STACK_BOTTOM}(%r15), %ecx
  cmp ${BASE_SLOT} - {STACK_BOTTOM} - 16, %ecx
  ja .Ldecline
  add %r14, %r15
  cmp ${CPUID_SYSCALL}, %rax
  jne .Lclock

  cmp ${CPUID_LEAVES}, %edi
  jae .Ldecline
  cmp ${CPUID_SUBLEAVES}, %esi
  jb 1f
  mov ${CPUID_SUBLEAVES} - 1, %esi
1:
  imul ${CPUID_SUBLEAVES}, %edi, %eax
  add %esi, %eax
  imul ${CPUID_ENTRY_SIZE}, %eax, %eax
  mov {CPUID_TABLE}@GOTPCREL(%rip), %rsi
  add %rax, %rsi
  cmpb $0, 16(%rsi)
  je .Ldecline
.Lanswer:                             # It is the 16 bytes at %rsi.
  mov (%rsi), %rax
  mov %rax, (%r15)
  mov 8(%rsi), %rax
  mov %rax, 8(%r15)
  movq $0, (%rbx)
  mov %r13, 8(%rbx)
  mov ${RESUME_AT_RCX}, %eax
  ret

.Lclock:
  cmp %rsi, %r15
  jne .Ldecline
  cmp ${LAST_CLOCK}, %edi
  ja .Ldecline
  mov {CONTEXT_CLOCK_WRAPPERS}(%r12), %rax
  btq ${CLOCK_SYSCALL} % 64, (%rax)
  jc .Ldecline
  # A loop on the clock is seldom where a wake signal can pause it.
  mov sfi_thread@gottpoff(%rip), %rax
  cmpb $0, %fs:{ATTENTION}(%rax)
  jne .Ldecline
  mov {READ_CLOCK}@GOTPCREL(%rip), %rax
  mov (%rax), %rax
  test %rax, %rax
  jz .Ldecline
  movb $1, {CONTEXT_HAS_MET_HOST}(%r12)
  sub $16 * 17 + 8, %rsp
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    movaps %xmm\n, 16 * \n(%rsp)
  .endr
  lea 16 * 16(%rsp), %rsi
  call *%rax
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    movaps 16 * \n(%rsp), %xmm\n
  .endr
  lea 16 * 16(%rsp), %rsi             # It stays in the red zone.
  add $16 * 17 + 8, %rsp
  test %eax, %eax
  jz .Lanswer

.Ldecline:
  xor %eax, %eax
  ret
  .cfi_endproc
.size sfi_quick_syscall, . - sfi_quick_syscall
.popsection
