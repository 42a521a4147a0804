# The code that guards share. It runs inside the domain and is verified like any other, so it is
# written with its guards. sfi-link supplies the .L constants.

        .file "sfi-runtime"

.macro function name
        .globl \name
        .hidden \name
        .type \name, @function
        .p2align 4, 0xcc
\name:
        .cfi_startproc
.endm

.macro end name
        .cfi_endproc
        .size \name, . - \name
.endm

# `put` and `get` reach the guards' slots, and `own` the memory that cpuid's stand-in uses.
.if .LTHREADS
.macro put register, slot
        mov \register, %fs:.L\slot\()_SLOT
.endm
.macro get slot, register
        mov %fs:.L\slot\()_SLOT, \register
.endm
.macro own before, offset, after=
        \before .LOWN_SLOTS+\offset(%rsp) \after
.endm
.macro jump_to_target
        jmp *%fs:.LTARGET_SLOT
.endm
.else
.macro put register, slot
        mov \register, __sfi_base+.L\slot\()_SLOT(%rip)
.endm
.macro get slot, register
        mov __sfi_base+.L\slot\()_SLOT(%rip), \register
.endm
.macro own before, offset, after=
        \before __sfi_base+.LOWN_SLOTS+\offset(%rip) \after
.endm
.macro jump_to_target
        jmp *__sfi_base+.LTARGET_SLOT(%rip)
.endm
.endif

# Follows an instruction that writes %r11d. `least=%spl` is quicker, but `miss` must then check again.
.macro check miss, least=$0
.if .LTHREADS
        cmpb $.LRETURN_SITE, %gs:-.LMAP_DISTANCE(%r11d)
.else
        cmpb \least, %gs:-.LMAP_DISTANCE(%r11d)
.endif
        jbe \miss
        add __sfi_base(%rip), %r11
.endm

# A return with threads.
.macro hop miss
        mov (%rsp), %r11d
        cmpb $.LRETURN_SITE, %gs:-.LMAP_DISTANCE(%r11d)
        jne \miss
        add __sfi_base(%rip), %r11
        put %r11, TARGET
        lea 8(%rsp), %r11
        .cfi_remember_state
        .cfi_def_cfa r11, 0
        mov %fs:.LHOST_STACK, %rsp
        push %fs:.LTARGET_SLOT
        ret
        .cfi_restore_state
.endm

# Turns the address of a kept original instruction, in %r11d, into that of the rewritten one, and checks it.
# Any other address is checked as it is. A branch to a return site, as by `longjmp`, goes past its one instruction.
.macro translate
        put %r11d, TARGET
        sub __sfi_kept(%rip), %r11d
        cmp __sfi_kept+4(%rip), %r11d
        jae 7f
        shl $2, %r11d
        add __sfi_kept+8(%rip), %r11d
        add %gs:(%r11d), %r11d
8:
.if .LTHREADS
        cmpb $.LRETURN_SITE, %gs:-.LMAP_DISTANCE(%r11d)
        jne 5f
        add $3, %r11d
5:
.endif
        mov %r11d, %r11d
        check 9f
.endm

# The rest of `translate`. write/image_table.rs describes the tables of shared objects.
.macro trap_untranslated
7:
.if .LLIBRARIES
        put %rax, RAX
        get TARGET, %r11d
        lea __sfi_code_end(%rip), %eax
        cmp %eax, %r11d                 # Rewritten code lies below the images, and need not try each.
        jb 6f
        .set .Lrange, __sfi_kept
.rept .LLIBRARIES
        .set .Lrange, .Lrange + 12
        get TARGET, %r11d
        mov .Lrange+8(%rip), %eax
        sub .Lrange(%rip), %r11d
        cmp .Lrange+4(%rip), %r11d
        jb 4f
.endr
6:      get RAX, %rax
.endif
        get TARGET, %r11d
        jmp 8b
.if .LLIBRARIES
4:      shr $8, %r11d
        lea (%rax,%r11,4), %eax
        add %gs:(%eax), %eax            # The block's first group.
41:     mov %gs:(%eax), %r11d
        add %eax, %r11d
        put %r11d, TRANSLATED           # Its base.
        get TARGET, %r11d
        inc %eax
42:     add $3, %eax                    # The next entry.
        cmpw $1, %gs:(%eax)
        ja 43f
        jb 6b
        add $2, %eax
        jmp 41b
43:     cmp %r11b, %gs:2(%eax)
        jne 42b
        movzwl %gs:(%eax), %eax
        get TRANSLATED, %r11d
        add %eax, %r11d
        get RAX, %rax
        jmp 8b
.endif
9:      get TARGET, %r11d
        add __sfi_base(%rip), %r11
.if .LTHREADS
        cmp .Lreturn_gate(%rip), %r11
        je __sfi_jump_table
.endif
        ud1 (%r11), %r10d
.endm

.macro restore_flags
        get FLAGS, %eax
        add $0x7f, %al
        sahf
        get RAX, %rax
.endm

.macro restore_r11
        get R11, %r11
.endm

        .section .rodata
# A trap names this, and the loader then tells the user why.
        .globl __sfi_moved_return_address
        .hidden __sfi_moved_return_address
        .type __sfi_moved_return_address, @object
        .size __sfi_moved_return_address, 1
__sfi_moved_return_address:
        .byte 0

        .p2align 2
        .globl __sfi_kept
        .hidden __sfi_kept
# The offset and size of the kept bytes, and the offset of their forwarding table. The same follows for
# each shared object. sfi-link fills these in.
__sfi_kept:
        .fill 3 * (1 + .LLIBRARIES), 4, 0

        .text

.if .LTHREADS

        .pushsection .data.rel.ro, "aw"
        .p2align 3
.Lreturn_gate:
        .quad __sfi_jump_table
        .weak mallopt
.Lmallopt:
        .quad mallopt
        .popsection

        .pushsection .preinit_array, "aw"
        .p2align 3
        .quad __sfi_limit_arenas
        .popsection

# Each arena of glibc's malloc takes 64 MiB of the domain, and it would make eight for each processor.
function __sfi_limit_arenas
        mov $-8, %edi                   # M_ARENA_MAX
        mov $16, %esi
        mov .Lmallopt(%rip), %r11
        test %r11, %r11
        jnz __sfi_call
        jmp __sfi_return
end __sfi_limit_arenas

function __sfi_translate
        translate
        put %r11, TRANSLATED
        hop 9f
        trap_untranslated
end __sfi_translate

        .p2align 6, 0xcc
function __sfi_return
        hop __sfi_miss_return
end __sfi_return

.else

function __sfi_translate
        translate
        put %r11, TRANSLATED
        mov (%rsp), %r11d
        check 1f
        mov %r11, (%rsp)
        get TRANSLATED, %r11
        ret
        trap_untranslated
1:      pop %r11
        .cfi_def_cfa_offset 0
        .cfi_undefined rip
        mov %r11d, %r11d
        check 9b
        put %r11, TARGET
        get TRANSLATED, %r11
        jump_to_target
end __sfi_translate

        .p2align 5, 0xcc
function __sfi_return
        mov (%rsp), %r11d
        check __sfi_miss_return, least=%spl
        mov %r11, (%rsp)
        ret
end __sfi_return

# Has the loader lift the stack limit, and goes on at %rcx. Changes only the flags.
function __sfi_other_stacks
        .cfi_def_cfa_offset 0
        .cfi_register rip, rcx
        own "mov %rax,", 0
        own "mov %r11,", 8
        own "mov %ecx,", 16
        mov $.LOTHER_STACKS_SYSCALL, %eax
        .cfi_undefined rip
        lea 1f(%rip), %rcx
        jmp __sfi_syscall
1:      own mov, 16, ", %r11d"
        check 9f
        put %r11, TARGET
        own mov, 0, ", %rax"
        own mov, 8, ", %r11"
        get BORROWED, %rcx
        jump_to_target
9:      ud1 (%r11), %r10d
end __sfi_other_stacks

.endif

# A return that fails its check is made by a jump. With threads that reaches what is not a return site. Without
# them every return comes here while others can write the stack, so the address must be read only once.
function __sfi_miss_return
        pop %r11
        .cfi_def_cfa_offset 0
        .cfi_register rip, r11
        mov %r11d, %r11d
        .cfi_undefined rip
        check __sfi_miss_jump_r11
        jmp *%r11
end __sfi_miss_return

function __sfi_miss_return_saved
        pop %r11
        .cfi_undefined rip
        jmp __sfi_miss_jump_saved
end __sfi_miss_return_saved

# A jump may come from the middle of any frame, so a backtrace cannot go on from these.
function __sfi_miss_jump_saved
        .cfi_undefined rip
        put %rax, RAX
        translate
        put %r11, TARGET
        restore_flags
        restore_r11
        jump_to_target
        trap_untranslated
end __sfi_miss_jump_saved

# The register keeps the original address: the code at the target may do more arithmetic on it.
.macro miss_jump register, low
function __sfi_miss_jump_\register
        .cfi_undefined rip
        add __sfi_base(%rip), %\register
        put %r11, R11
        mov %\low, %r11d
        translate
        put %r11, TARGET
        restore_r11
        jump_to_target
        trap_untranslated
end __sfi_miss_jump_\register
.endm

.irp name, ax, cx, dx, bx, bp, si, di
        miss_jump r\name, e\name
.endr
.irp number, 8, 9, 10, 11, 12, 13, 14, 15
        miss_jump r\number, r\number\()d
.endr

# The host calls function pointers through this.
function __sfi_call
        mov %r11d, %r11d
        check __sfi_miss_jump_r11
        jmp *%r11
end __sfi_call

# Stands in for cpuid, and resumes at %rbx. Changes nothing that cpuid does not.
function __sfi_cpuid
        .cfi_def_cfa_offset 0
        .cfi_register rip, rbx
        own "mov %r11,", 16
        own "mov %rdi,", 24
        own "mov %rsi,", 32
        mov %eax, %edi
        mov %ecx, %esi
        lahf
        seto %al
        own "mov %eax,", 40
        own lea, 0, ", %rdx"
        mov $.LCPUID_SYSCALL, %eax
        lea 1f(%rip), %rcx
        jmp __sfi_syscall
1:      own mov, 24, ", %rdi"
        own mov, 32, ", %rsi"
        own mov, 8, ", %ecx"
        own mov, 12, ", %edx"
        # Restores can load only from the guards' slots.
        own mov, 40, ", %eax"
        put %eax, FLAGS
        own mov, 0, ", %eax"
        put %rax, RAX
        own mov, 16, ", %r11"
        put %r11, R11
        mov %ebx, %r11d
        .cfi_undefined rip
        own mov, 4, ", %ebx"
        mov %r11d, %r11d
        check 9f
        put %r11, TARGET
        restore_flags
        restore_r11
        jump_to_target
9:      ud1 (%r11), %r10d
end __sfi_cpuid

# Compilers' calls of this are lowered, so it serves only code that calls it by hand, as D's runtime does. The module
# is one object, whatever number the argument gives. This file comes first, so its label starts the thread-local block.
        .pushsection .tdata, "awT", @progbits
.Lthread_local_block:
        .popsection
        .pushsection .text.__tls_get_addr, "ax", @progbits
function __tls_get_addr
        .weak __tls_get_addr
.if .LTHREADS
        mov %fs:.LTHREAD_POINTER, %rax
.else
        mov __sfi_base+.LTHREAD_POINTER(%rip), %rax
.endif
        add %gs:8(%edi), %rax
        add $.Lthread_local_block@tpoff, %rax
        jmp __sfi_return
end __tls_get_addr
        .popsection

.if .LSTUBS_PRESERVE
# Jumps to %r11d, whose own value is in its slot, and leaves the flags as they are.
function __sfi_jump_preserving
        put %rax, RAX
        lahf
        seto %al
        put %eax, FLAGS
        get RAX, %rax
        jmp __sfi_miss_jump_saved
end __sfi_jump_preserving
.endif

# The guarded form of each PLT entry. sfi-link points its load at the entry's GOT slot.
# It turns spare ones into traps, for direct branches to what is not code.
        .p2align 5, 0xcc
function __sfi_stubs
.rept .LSTUBS
1:
.if .LSTUBS_PRESERVE
        put %r11, R11
        mov 0(%rip), %r11d
        jmp __sfi_jump_preserving
.else
        mov 0(%rip), %r11d
        check __sfi_miss_jump_r11, least=%spl
        jmp *%r11
.endif
        .org 1b + .LSTUB_SIZE, 0xcc
.endr
end __sfi_stubs

        .section .note.GNU-stack, "", @progbits
