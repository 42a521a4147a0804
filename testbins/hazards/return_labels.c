// Labels that directly follow a call, and whose address is taken in code.
#include "show.h"

extern void *seen;
long marked(long), marked_through_pointer(long), marked_in_kept_code(long), marked_from_cold(long);
long marked_beside_arithmetic(long);
const char *text_after_call(long);

struct task {
    void *resume;
};
static int ticks;

#define AWAIT(label, ready)   \
    label:                    \
    task->resume = &&label;   \
    if (!(ready)) return 0

static NOINLINE int coroutine(struct task *task) {
    if (task->resume) goto *task->resume;
    puts("first");
    AWAIT(one, ticks > 2);
    puts("second");
    AWAIT(two, ticks > 5);
    return 1;
}

int main(void) {
    for (struct task task = {0}; !coroutine(&task);) SHOW(++ticks);
    for (long skips = 0; skips < 2; skips++) {
        SHOW((seen = 0, marked(skips)));
        SHOW((seen = 0, marked_through_pointer(skips)));
        SHOW((seen = 0, marked_in_kept_code(skips)));
        SHOW((seen = 0, marked_from_cold(skips)));
        SHOW((seen = 0, marked_beside_arithmetic(skips)));
    }
    SHOW_TEXT(text_after_call(0));
}
//--- mark.c
void *seen;
void mark(void) { seen = __builtin_return_address(0); }
void (*const mark_pointer)(void) = mark;
//--- sites.S
#include "asm.h"
.macro site name, skip, call:vararg
    .section .text.\name, "ax"
fn \name
    push %rdi
    test %rdi, %rdi
    jnz \skip
    \call
.L\name:
    lea .L\name(%rip), %rcx
    xor %eax, %eax
    cmp seen(%rip), %rcx
    sete %al
    pop %rdi
    ret
endfn \name
.endm

.hidden seen, mark_pointer
site marked, .Lmarked, call mark
site marked_through_pointer, .Lmarked_through_pointer, call *mark_pointer(%rip)
site marked_in_kept_code, .Lmarked_in_kept_code, call *mark@GOTPCREL(%rip)
    .ascii "not code"
site marked_from_cold, .Lcold, call mark
    .section .text.unlikely, "ax"
.Lcold:
    jmp .Lmarked_from_cold

// Here the label is also the base of a computed jump.
.section .text.arithmetic, "ax"
local_fn own_mark
    push %rbp
    mov %rsp, %rbp
    mov 8(%rbp), %rax
    mov %rax, seen(%rip)
    pop %rbp
    ret
endfn own_mark

fn marked_beside_arithmetic
    call own_mark
1:  lea 1b(%rip), %rcx
    imul $3f - 2f, %rdi
    lea 2f - 1b(%rcx,%rdi), %rdx
    xor %eax, %eax
    jmp *%rdx
2:  add $2, %eax
3:  sub seen(%rip), %rcx
    add %rcx, %rax
    ret
endfn marked_beside_arithmetic

// This label is no return address, though the function's size covers it.
.section .text.text, "ax"
fn text_after_call
    lea 1f(%rip), %rax
    test %rdi, %rdi
    jnz 2f
    ret
2:  call abort
1:  .asciz "PQRST text"
endfn text_after_call
