# Runs a library inside a proxy's domain. `loader/proxy/src/tenant.rs` is the other half.
#
# Each call has a stack of its own, with a record at its top. To make a callback, the library saves its place
# there and returns to the proxy, which later resumes it. A call that is never resumed leaves nothing behind.

	.set ENTRY_STACK, 0
	.set LIBRARY_STACK, 8
	.set FUNCTION, 16
	.set ERRNO, 24
	.set STACK_ARGUMENTS, 32
	.set INTEGERS, 40
	.set VECTORS, INTEGERS + 48
	.set RESULTS, VECTORS + 128
	.set RECORD_SIZE, RESULTS + 48
	.set THUNK_COUNT, 256

	.macro function name
	.type \name, @function
\name:
	.cfi_startproc
	.endm

	.macro end name
	.cfi_endproc
	.size \name, . - \name
	.endm

	# Applies `move` to each register, with its place in the record at %rbx.
	.macro each_argument move, move_vector
	.set .Loffset, INTEGERS
	.irp name, rdi, rsi, rdx, rcx, r8, r9
	\move %\name, .Loffset(%rbx)
	.set .Loffset, .Loffset + 8
	.endr
	.irp number, 0, 1, 2, 3, 4, 5, 6, 7
	\move_vector %xmm\number, VECTORS+16*\number(%rbx)
	.endr
	.endm

	.macro each_result move, move_vector
	\move %rax, RESULTS(%rbx)
	\move %rdx, RESULTS+8(%rbx)
	\move_vector %xmm0, RESULTS+16(%rbx)
	\move_vector %xmm1, RESULTS+32(%rbx)
	.endm

	.macro load register, place
	mov \place, \register
	.endm

	.macro load_vector register, place
	movups \place, \register
	.endm

	.macro load_errno
	call __errno_location@PLT
	mov ERRNO(%rbx), %ecx
	mov %ecx, (%rax)
	.endm

	.macro store_errno
	call __errno_location@PLT
	mov (%rax), %ecx
	mov %rcx, ERRNO(%rbx)
	.endm

	.macro return_to_proxy
	movq $0, %fs:running@tpoff
	mov ENTRY_STACK(%rbx), %rsp
	ret
	.endm

	.section .tbss, "awT", @nobits
	.p2align 3
# The record of the call that this thread is running. The library's own threads have none.
running:
	.zero 8

	.text
# Takes a record and a stack pointer. Gives 0 once the function has returned, or a callback's number plus 1.
	.globl sfi_proxy_start
	function sfi_proxy_start
	.cfi_undefined rip
	mov %rdi, %rbx
	mov %rsp, ENTRY_STACK(%rbx)
	mov %rsi, %rsp
	mov %rbx, %fs:running@tpoff
	load_errno
	mov FUNCTION(%rbx), %rax
	lea sfi_proxy_functions(%rip), %r10
	mov (%r10,%rax,8), %r10
	each_argument load, load_vector
	mov $8, %eax
	call *%r10
	each_result mov, movups
	store_errno
	xor %eax, %eax
	return_to_proxy
	end sfi_proxy_start

# Each thunk comes here, with its number in %eax. The seven pushes leave the stack aligned.
	function call_back
	.cfi_undefined rip
	.irp name, rbp, rbx, r12, r13, r14, r15, rax
	push %\name
	.endr
	mov %eax, %r12d
	mov %rsp, %rbp
	mov %fs:running@tpoff, %rbx
	mov %rbx, %r13
	test %r13, %r13
	jnz 1f
	sub $(RECORD_SIZE + 15) & -16, %rsp
	mov %rsp, %rbx
1:	each_argument mov, movups
	lea 64(%rbp), %rax
	mov %rax, STACK_ARGUMENTS(%rbx)
	mov %rbp, LIBRARY_STACK(%rbx)
	store_errno
	test %r13, %r13
	jz 2f
	lea 1(%r12), %eax
	return_to_proxy
2:	mov %rbx, %rdi
	mov %r12d, %esi
	call sfi_proxy_call_back@PLT
	jmp return_to_library
	end call_back

# Takes the record of a call that has asked for a callback, and gives what `sfi_proxy_start` does.
	.globl sfi_proxy_resume
	function sfi_proxy_resume
	.cfi_undefined rip
	mov %rdi, %rbx
	mov %rsp, ENTRY_STACK(%rbx)
	mov %rbx, %fs:running@tpoff
	mov LIBRARY_STACK(%rbx), %rsp
	jmp return_to_library
	end sfi_proxy_resume

	function return_to_library
	.cfi_undefined rip
	load_errno
	each_result load, load_vector
	mov LIBRARY_STACK(%rbx), %rsp
	.irp name, rcx, r15, r14, r13, r12, rbx, rbp
	pop %\name
	.endr
	ret
	end return_to_library

	.section .data.rel.ro, "aw"
	.p2align 3
	.globl sfi_proxy_thunks
	.type sfi_proxy_thunks, @object
	.size sfi_proxy_thunks, 8 * THUNK_COUNT
sfi_proxy_thunks:

	.macro thunk
	.quad thunk\@
	.text
	function thunk\@
	mov $.Lnumber, %eax
	jmp call_back
	end thunk\@
	.section .data.rel.ro
	.set .Lnumber, .Lnumber + 1
	.endm

	.set .Lnumber, 0
	.rept THUNK_COUNT
	thunk
	.endr

	.section .note.GNU-stack, "", @progbits
