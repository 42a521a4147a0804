// Labels that are also return addresses, and are branched to from near and far.
#include "snippets.h"
//--- labels.S
#include "snippets.h"

// With a pointer to the label in data, the section need not keep its original bytes.
.macro address_of label
    .pushsection .data.rel.ro, "aw"
    .p2align 3
.Lpointer\@: .quad \label
    .popsection
    mov .Lpointer\@(%rip), %rsi
.endm

snippet "address_of 1f; call compares; 1: sete %al; settle_flags", rsi
snippet "address_of 1f; mov $3, %ecx; call plain; 1: not %r11; loop 1b", rsi
snippet "address_of 1f; jnc 2f; jmp *%rsi; 2: call never; 1: not %r11", rsi
snippet "address_of 1f; call *%rsi; jc 2f; call never; 1: not %r11; ret; 2:", rsi
snippet "call after_global"
snippet "call through_hidden"
snippet "call from_elsewhere"
snippet "call from_cold"
snippet "lea after_global(%rip), %rsi; call *%rsi", rsi
snippet "call before_global"

local_fn plain
    ret
local_fn never
    ud2
local_fn compares
    cmp (%rsp), %rsi
    ret
local_fn hot
    address_of .Lwarm
    call plain
.Lwarm:
    not %r11
    ret
endfn hot

    .section .text.unlikely, "ax"
local_fn from_cold
    jmp .Lwarm

    // Global labels have their section's bytes kept, which must not happen to the rest.
    .section .text.global, "ax"
local_fn before_global
    call plain
    .globl after_global
after_global:
    not %rax
    ret
local_fn through_hidden
    jc after_hidden
    call plain
    .globl after_hidden
    .hidden after_hidden
after_hidden:
    not %rbx
    ret
//--- elsewhere.S
#include "asm.h"
fn from_elsewhere
    jmp after_global
