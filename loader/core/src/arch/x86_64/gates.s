# The loader's page of a gate area. It is position-independent, holds no host address and no legal
# target, and is copied to end where the jump table starts, so that `\name\()_end` is the return gate.
#
# Operands on %fs are private words, or fields of `GateState` whose offsets gates.rs fills in.
# %fs:{FRAME} is the innermost call's frame on the host's stack.
# Code here that runs on the module's stack may fault, which counts as a fault of the module.

.macro ZERO_SSE level, numbers:vararg
  .irp n, \numbers
    .if \level == 0
      pxor %xmm\n, %xmm\n
    .else
      vpxor %xmm7, %xmm7, %xmm\n      # zeroes all 512 bits, and is shortest with a low source
    .endif
  .endr
.endm

.macro ZERO_HIGH_VECTORS level, zero
  .if \level == 2
    .irp n, 0,1,2,3                   # each zeroes all 64 bits, and the two kinds run side by side
      kxorw %k\n, %k\n, %k\n
    .endr
    .irp n, 4,5,6,7
      kmovw \zero, %k\n
    .endr
    .irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
      vpxord %xmm\n, %xmm\n, %xmm\n
    .endr
  .endif
  ZERO_SSE \level, 8,9,10,11,12,13,14,15
.endm

.macro ZERO registers:vararg
  .irp register, \registers
    xor %\register, %\register
  .endr
.endm

# Both apply masks from a `Stub`.
.macro MASK_INTEGERS
  .set .Lat, 0
  .irp register, rdi,rsi,rdx,rcx,r8,r9
    and {STUB_INTEGERS} + .Lat(%rbx), %\register
    .set .Lat, .Lat + 8
  .endr
.endm

.macro MASK_VECTOR level, n, mask:vararg
  .if \level == 0
    pand \mask, %xmm\n
  .else
    vpand \mask, %xmm\n, %xmm\n
  .endif
.endm

# Makes %gs \base, and leaves a secret in \scratch. `rdgsbase` would take a third of the time of a call.
# The thread remembers what it last wrote, and a probe shows that nobody else has written since: only
# with the right %gs does it find the domain's secret. If it faults, the handler goes on as for a mismatch.
# A module that reads its host could plant the secret in its own domain, but not its neighbour's base.
.macro CHECK_GS name, context, base, scratch
  cmp %fs:{KNOWN_GS}, \base
  jne \name\()_set
  mov \context, \scratch
  sub \base, \scratch
\name\()_probe:
  mov %gs:{CONTEXT_SECRET}(\scratch), \scratch
  cmp {CONTEXT_SECRET}(\context), \scratch
  jne \name\()_foreign
  cmp %gs:{BASE_SLOT}, \base
  jne \name\()_foreign
\name\()_done:
.endm

# The out-of-line part. A thread that shares %gs with other code writes it every time from then on.
.macro FIX_GS name, base, scratch
\name\()_foreign:
  movb $1, %fs:{SHARES_GS}
\name\()_set:
  wrgsbase \base
  mov %fs:{SHARES_GS}, \scratch
  or \base, \scratch
  mov \scratch, %fs:{KNOWN_GS}
  jmp \name\()_done
.endm

# For a module with threads, sets the private words. %xmm8 must be zero.
.macro SET_PRIVATE_WORDS context, scratch
  mov {CONTEXT_THREAD_POINTER}(\context), \scratch
  mov \scratch, %fs:{THREAD_POINTER}
  mov %fs:0, \scratch
  add ${PRIVATE_TARGET}, \scratch
  mov \scratch, %fs:{HOP_STACK}
  mov %fs:{FRAME}, \scratch
  mov \scratch, %fs:{HOST_STACK}
  .set .Lat, 0
  .rept {SPILL_SIZE} / 16
    movups %xmm8, %fs:{SPILL} + .Lat
    .set .Lat, .Lat + 16
  .endr
.endm

# level: 0 for SSE, 1 for AVX, 2 for AVX-512.
.macro GATE_PAGE name, level, threads=0
  .globl \name
  .hidden \name
  .balign 64
\name:
  .long \name\()_end - \name\()_start
  .irp label, enter_integers, enter_general, import, syscall, enter_probe, enter_foreign, import_probe, import_foreign
    .long \name\()_\label - \name\()_start
  .endr
\name\()_start:

# From the system call gate, with the address to go on at in %rcx and anything in the other registers. Builds a
# `SyscallFrame`: 16 registers from 0, %rip at 128, %cs at 136, the flags at 144, %rsp again at 152, and %ss at 160.
\name\()_syscall:
  mov %rsp, %r11                      # `syscall` destroys %r11 too. It is saved as itself and as %rsp.
  mov %fs:{FRAME}, %rsp
  lea -16(%rsp), %rsp
  pushfq
  lea -144(%rsp), %rsp
  .set .Lat, 0
  .irp register, rax,rcx,rdx,rbx,r11,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15
    mov %\register, .Lat(%rsp)
    .set .Lat, .Lat + 8
  .endr
  cld
  mov %rsp, %rbx
  mov {SYSCALL_FRAME_SIZE} + {FRAME_CONTEXT}(%rsp), %r12

  # Saving the vector registers would take longer than these two answers do.
  cmp ${CLOCK_SYSCALL}, %rax
  je .Lquick\@
  cmp ${CPUID_SYSCALL}, %rax
  jne .Lsave_vectors\@
.Lquick\@:
  and $-16, %rsp
  call *{CONTEXT_ON_QUICK_SYSCALL}(%r12)
  test %eax, %eax
  jnz .Lresume\@

.Lsave_vectors\@:
  sub ${XSAVE_SIZE}, %rsp
  and $-64, %rsp
  ZERO edx
  .irp at, 512,520,528,536,544,552,560,568  # the header, which `xrstor` checks
    mov %rdx, \at(%rsp)
  .endr
  mov ${XSAVE_MASK}, %eax
  .if \level == 2
    xsavec64 (%rsp)
  .else
    xsave64 (%rsp)
  .endif
  mov %r12, %rdi
  mov %rbx, %rsi
  call *{CONTEXT_ON_SYSCALL}(%r12)
  test %eax, %eax
  jz \name\()_end                     # `Resume::Never`: on to the return gate
  mov %eax, %ebp
  ZERO edx
  mov ${XSAVE_MASK}, %eax
  xrstor64 (%rsp)
  mov {CONTEXT_BASE}(%r12), %rcx
  rdgsbase %rax
  cmp %rax, %rcx
  je 2f
  wrgsbase %rcx
  movq $0, %fs:{KNOWN_GS}
2:
  mov %ebp, %eax
.Lresume\@:
  mov %rbx, %rsp
  cmp ${RESUME_AT_RCX}, %eax           # for the `jne`, as the moves leave the flags
  mov 32(%rsp), %rax                  # the saved %rsp
  mov %rax, 152(%rsp)
  .set .Lat, 0
  .irp register, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15
    .ifnc \register, rsp
      mov .Lat(%rsp), %\register
    .endif
    .set .Lat, .Lat + 8
  .endr
  jne .Lresume_at_rip\@
  lea 144(%rsp), %rsp
  popfq
  pop %rsp
  jmp *%rcx
.Lresume_at_rip\@:                    # A paused domain has no register to spare for its %rip.
  lea 128(%rsp), %rsp
  mov %cs, 8(%rsp)
  mov %ss, 32(%rsp)
  iretq

.Lwild_return\@:
  ud1 (%r11), %r10d
  FIX_GS \name\()_import, %rcx, %rsi

# From gate number %r11d. Builds an `ImportFrame`.
  .balign 64, 0xcc
\name\()_import:
  mov %rsp, %r10
  mov %fs:{FRAME}, %rsp
  sub ${IMPORT_FRAME_SIZE}, %rsp
  mov %r10, {IMPORT_STACK}(%rsp)
  mov %r11, {IMPORT_NUMBER}(%rsp)
  movzbl %al, %eax
  mov %rax, {ARGUMENTS_SSE_COUNT}(%rsp)
  mov {IMPORT_FRAME_SIZE} + {FRAME_CONTEXT}(%rsp), %r10
  cmp {CONTEXT_TABLE_LENGTH}(%r10), %r11
  jae .Lunlisted\@
.Llisted\@:
  shl $5, %r11
  add {CONTEXT_TABLE}(%r10), %r11
  mov {SLOT_STUB}(%r11), %rax
  test %rax, %rax
  jnz .Lstub\@
.Lhost\@:
  .set .Lat, 0
  .irp register, rdi,rsi,rdx,rcx,r8,r9
    mov %\register, .Lat(%rsp)
    .set .Lat, .Lat + 8
  .endr
  .irp n, 0,1,2,3,4,5,6,7
    movups %xmm\n, {ARGUMENTS_SSE} + 16 * \n(%rsp)
  .endr
  testb ${FLOAT_LIVE}, {CONTEXT_FLAGS}(%r10)
  jnz .Lclear_direction\@
.Ldirection_clear\@:
  mov %r10, %rdi
  mov %rsp, %rsi
  mov {SLOT_CLOSURE}(%r11), %rdx
  call *(%r11)
.Lserved\@:
  test %al, %al
  jz \name\()_end
  mov {IMPORT_FRAME_SIZE} + {FRAME_CONTEXT}(%rsp), %rdi
  mov {RESULTS_INTEGER}(%rsp), %rax
  mov {RESULTS_INTEGER} + 8(%rsp), %rdx
  .irp n, 0,1
    .if \level == 0
      movups {RESULTS_SSE} + 16 * \n(%rsp), %xmm\n
    .else
      vmovups {RESULTS_SSE} + 16 * \n(%rsp), %xmm\n
    .endif
  .endr
# Every kind of entry ends here, so the caller cannot tell them apart. %rdi is its `Context`.
.Lreturn\@:
  mov {CONTEXT_BASE}(%rdi), %rcx
  CHECK_GS \name\()_import, %rdi, %rcx, %rsi
  ZERO_SSE \level, 2,3,4,5,6,7
  .if \threads
    ZERO_SSE \level, 8
    SET_PRIVATE_WORDS %rdi, %rsi
    movzbl {CONTEXT_FLAGS}(%rdi), %r11d
  .endif
  ZERO esi, edi, r8d, r9d, r10d
  ZERO_HIGH_VECTORS \level, %esi
  mov {IMPORT_STACK}(%rsp), %rsp
  .if \threads                        # The address is read once, and never goes back to the module's stack.
    test ${PAUSED}, %r11b
    jnz .Lpause\@
    mov (%rsp), %r11d
    cmpb ${RETURN_SITE}, %gs:-{MAP_DISTANCE}(%r11d)
    lea (%rcx,%r11), %r11
    jb .Lwild_return\@
    lea 8(%rsp), %rsp
    je 1f
    jmp *%r11
1:
    mov %r11, %rcx
    mov %rsp, %r11
    mov %fs:{HOST_STACK}, %rsp
    push %rcx
  .else
    mov (%rsp), %r11d
    cmpb $0, %gs:-{MAP_DISTANCE}(%r11d)
    lea (%rcx,%r11), %r11
    je .Lwild_return\@
    cmpb $0, %gs:{RETURNS_BY_JUMP}
    jne .Lreturn_by_jump\@
    mov %r11, (%rsp)
  .endif
  ret
  .if \threads
.Lpause\@:
    lea 8(%rsp), %rsp
    jmp \name\()_syscall
  .else
.Lreturn_by_jump\@:                   # Others may be able to write the stack.
    lea 8(%rsp), %rsp
    jmp *%r11
  .endif
.Lclear_direction\@:
  cld
  jmp .Ldirection_clear\@
.Lunlisted\@:
  ZERO r11d
  jmp .Llisted\@

.Lconstant\@:
  mov {STUB_CONSTANT}(%rax), %rax
  ZERO edx
  ZERO_SSE \level, 0,1
  mov %r10, %rdi
  jmp .Lreturn\@

# A direct call to another domain. %r10 is the caller's `Context`, and %rax the `Stub`. Until it has the
# callee's lock it changes no argument, so that it can leave any case to the slot's function.
  .balign 16, 0xcc
.Lstub\@:
  cmpb $0, {CONTEXT_FLAGS}(%r10)
  jne .Lflagged\@
.Lsettled\@:
  movb $1, {CONTEXT_HAS_MET_HOST}(%r10)
  cmpq $0, {STUB_LOCK}(%rax)
  je .Lconstant\@
  .irp register, rbx,rbp,r12,r13,r14,r15
    push %\register
  .endr
  mov %rax, %rbx
  mov %rsp, %rax
  sub %fs:{STACK_FLOOR}, %rax
  cmp %fs:{STACK_SPAN}, %rax
  jae .Ldecline\@
  mov {STUB_LOCK}(%rbx), %rbp         # as `BiasedLock::lock_biased` does
  mov %fs:{THREAD_ID}, %r12
  cmp {LOCK_BIAS}(%rbp), %r12
  jne .Ldecline\@
  cmpq $0, {LOCK_INSIDE}(%rbp)
  jne .Ldecline\@
  mov %r12, {LOCK_INSIDE}(%rbp)
  cmp {LOCK_BIAS}(%rbp), %r12
  jne .Lunlock_and_decline\@
  mov {STUB_CONTEXT}(%rbx), %r15
  movzbl {CONTEXT_FLAGS}(%r15), %eax
  or {CONTEXT_FLAGS}(%r10), %al
  or {STUB_EXTRAS}(%rbx), %al
  jnz .Lwith_limits\@
  MASK_INTEGERS
.Lcross\@:
  mov 48 + {IMPORT_STACK}(%rsp), %r13  # A cycle comes back in below the caller's frames.
  push {CONTEXT_STACK}(%r10)
  mov %r13, {CONTEXT_STACK}(%r10)
  push %rbx
  push %r10
  push %r10                           # again, to keep the stack aligned
  decl {CONTEXT_USERS}(%r10)            # The caller lends itself, for a cycle to borrow.
  push %r15                           # a `CallFrame`
  push %fs:{FRAME}
  mov {CONTEXT_BASE}(%r15), %r13
  mov {CONTEXT_STACK}(%r15), %r12d
  and $-16, %r12d
  add %r13, %r12
  mov {STUB_TARGET}(%rbx), %r10
  mov {STUB_R11}(%rbx), %r11
  mov {STUB_ENTRY}(%rbx), %r14
  call *%r14
  mov (%rsp), %rcx
  mov %rcx, %fs:{FRAME}
  mov 8(%rsp), %r9                    # the callee
  mov 16(%rsp), %rdi                  # the caller
  mov 32(%rsp), %r8                   # the stub
  mov 40(%rsp), %rsi
  mov %rsi, {CONTEXT_STACK}(%rdi)
  mov {CONTEXT_USERS}(%rdi), %ecx       # not zero if another coroutine may still have the caller
  incl {CONTEXT_USERS}(%rdi)
  add $48, %rsp
  .irp register, r15,r14,r13,r12,rbp,rbx
    pop %\register
  .endr
  and {STUB_INTEGER_RESULTS}(%r8), %rax
  and {STUB_INTEGER_RESULTS} + 8(%r8), %rdx
  MASK_VECTOR \level, 0, {STUB_VECTOR_RESULTS}(%r8)
  MASK_VECTOR \level, 1, {STUB_VECTOR_RESULTS} + 16(%r8)
  mov {STUB_LOCK}(%r8), %r11
  movzbl {CONTEXT_FLAGS}(%r9), %esi
  or {CONTEXT_FLAGS}(%rdi), %sil
  or %ecx, %esi
  jnz .Lafter_limits\@
.Lunlock\@:
  testb ${HAS_BORROWERS}, {LOCK_INSIDE}(%r11)
  jnz .Lsettle\@
  movq $0, {LOCK_INSIDE}(%r11)
  jmp .Lreturn\@

# A module can return from one gate straight to another, and so never be where a wake signal can pause it.
.Lflagged\@:
  testb ${UNSETTLED}, {CONTEXT_FLAGS}(%r10)
  jnz .Lhost\@
  cmpb $0, %fs:{ATTENTION}
  je .Lsettled\@
  jmp .Lhost\@

# The callee's time limit, poll and canceller are served by the ticks of the call that is in progress.
.Lwith_limits\@:
  testb ${DECLINES}, {STUB_EXTRAS}(%rbx)
  jnz .Lunlock_and_decline\@
  movzbl {CONTEXT_FLAGS}(%r15), %eax
  test ${SHARING}, %al
  jz 2f
  mov {CONTEXT_HAS_VIEWS}(%r15), %r13
  cmpb $0, (%r13)
  jne .Lunlock_and_decline\@
2:
  and $~{SHARING}, %eax
  jz 1f
  cmp ${SUPERVISED}, %eax
  jne .Lunlock_and_decline\@
  cmpb $0, %fs:{TICKS}
  je .Lunlock_and_decline\@
  movq ${UNSTAMPED}, {CONTEXT_DEADLINE}(%r15)
  mov {CONTEXT_CANCEL_WORD}(%r15), %rax
  test %rax, %rax
  jz 1f
  mov %fs:0, %r12
  lea {WATCH}(%r12), %r12
  mov %r12, (%rax)
1:
  orb ${CAREFUL}, {CONTEXT_FLAGS}(%r15)
  MASK_INTEGERS
  cmpb $0, {STUB_EXTRAS}(%rbx)
  je .Lcross\@
  testb ${PREPENDS}, {STUB_EXTRAS}(%rbx)
  jz 1f
  mov %r8, %r9
  mov %rcx, %r8
  mov %rdx, %rcx
  mov %rsi, %rdx
  mov %rdi, %rsi
  mov {STUB_CONSTANT}(%rbx), %rdi
1:
  testb ${HAS_VECTORS}, {STUB_EXTRAS}(%rbx)
  jz .Lcross\@
  .irp n, 0,1,2,3,4,5,6,7
    MASK_VECTOR \level, \n, {STUB_VECTORS} + 16 * \n(%rbx)
  .endr
  mov {STUB_VECTOR_COUNT}(%rbx), %rax
  jmp .Lcross\@

.Lafter_limits\@:
  andb $~{CAREFUL}, {CONTEXT_FLAGS}(%r9)
  movq $0, {CONTEXT_DEADLINE}(%r9)
  mov {CONTEXT_CANCEL_WORD}(%r9), %r10
  test %r10, %r10
  jz 1f
  movq $0, (%r10)
1:
  and ${UNSETTLED}, %esi
  or %ecx, %esi
  jz .Lunlock\@
.Lsettle\@:
  cld
  mov %rax, {RESULTS_INTEGER}(%rsp)
  mov %rdx, {RESULTS_INTEGER} + 8(%rsp)
  movups %xmm0, {RESULTS_SSE}(%rsp)
  movups %xmm1, {RESULTS_SSE} + 16(%rsp)
  .irp at, {RESULTS_X87}, {RESULTS_X87}+8, {RESULTS_X87}+16, {RESULTS_X87}+24, {RESULTS_X87_COUNT}
    movq $0, \at(%rsp)
  .endr
  mov %rsp, %rsi
  mov %r8, %rdx
  call *{CONTEXT_ON_DIRECT_RETURN}(%rdi)
  jmp .Lserved\@

.Lunlock_and_decline\@:
  movq $0, {LOCK_INSIDE}(%rbp)
.Ldecline\@:
  .irp register, r15,r14,r13,r12,rbp,rbx
    pop %\register
  .endr
  jmp .Lhost\@

  FIX_GS \name\()_enter, %r13, %rbx

# From the host, which has pushed a `CallFrame`. %r10 is the target, %r12 the module's stack pointer and
# %r13 the base. Those, %r11 and %r14 are addresses in the domain, so they may stay.
\name\()_enter_general:
  .if \level > 0
    vzeroupper
  .endif
  jmp .Lenter\@
\name\()_enter_integers:
  ZERO_SSE \level, 0,1,2,3,4,5,6,7
  ZERO eax
.Lenter\@:
  mov %rsp, %fs:{FRAME}
  CHECK_GS \name\()_enter, %r15, %r13, %rbx
  .if \threads
    pxor %xmm8, %xmm8
    SET_PRIVATE_WORDS %r15, %rbx
  .endif
  ZERO ebx, ebp, r15d
  ZERO_HIGH_VECTORS \level, %ebx
  mov %r12, %rsp
  call *%r10                          # It returns to entry 0 of the jump table, which comes next.
\name\()_end:
.endm

.pushsection .rodata.sfi_gate_pages, "a", @progbits
GATE_PAGE sfi_gate_page_sse, 0
GATE_PAGE sfi_gate_page_avx, 1
GATE_PAGE sfi_gate_page_avx512, 2
GATE_PAGE sfi_gate_page_sse_threads, 0, threads=1
GATE_PAGE sfi_gate_page_avx_threads, 1, threads=1
GATE_PAGE sfi_gate_page_avx512_threads, 2, threads=1
.popsection
