// A function that is reached by a sum or a distance has the same address as it has by name. Data keeps its bytes.
#include "show.h"

typedef long function(long *);
function stub0, stub1, stub2, after_constant, by_field, by_table;
function *nth(long), *by_constant(void), *from_field(void), *from_table(void);
function based0, based1, *based(long);
long computes(long *, long);
const unsigned char *template(void);
long passes_template(void);

long sum_bytes(const unsigned char *bytes) { return (long)digest(bytes, 67); }

int main(void) {
    function *volatile stubs[] = {stub0, stub1, stub2}, *volatile bases[] = {based0, based1};
    long counter = 0;
    for (int i = 0; i < 3; i++) SHOW(nth(i) == stubs[i]), SHOW(nth(i)(&counter));
    for (int i = 0; i < 2; i++) SHOW(based(i) == bases[i]), SHOW(computes(&counter, i));
    SHOW(by_constant() == OPAQUE(after_constant));
    SHOW(from_field() == OPAQUE(by_field));
    SHOW(from_table() == OPAQUE(by_table));
    SHOW_BYTES(template(), 67);
    SHOW(passes_template());
}
//--- stubs.S
#include "asm.h"
.macro stub name, number
    .balign 32
fn \name
.L\name:
    .cfi_startproc
    addq $\number, (%rdi)
    mov (%rdi), %rax
    ret
    .cfi_endproc
endfn \name
.endm

.macro described name, body:vararg
fn \name
    .cfi_startproc
    \body
    ret
    .cfi_endproc
endfn \name
.endm

// So that the sums of one part are out of the others' reach.
.macro far_from_here name
    .section .text.\name, "ax"
    .fill 20000, 1, 0xcc
.endm

.macro nth_after base
    lea .L\base(%rip), %rax
    shl $5, %rdi
    add %rdi, %rax
.endm

stub stub0, 1
stub stub1, 2
stub stub2, 3
described nth, nth_after stub0

far_from_here based
stub based0, 4
stub based1, 5
described based, nth_after based0
fn computes
    lea .Lbased0(%rip), %rax
    shl $5, %rsi
    add %rsi, %rax
    jmp *%rax
endfn computes

far_from_here constant
stub before_constant, 6
stub after_constant, 7
fn by_constant
    lea .Lbefore_constant(%rip), %rax
    add $32, %rax
    ret
endfn by_constant

far_from_here distances
stub by_field, 8
stub by_table, 9
fn from_field
    lea .Lstructure(%rip), %rdx
    movslq 8(%rdx), %rax
    lea 8(%rdx,%rax), %rax
    ret
endfn from_field
fn from_table
    lea .Lstructure(%rip), %rdx
    movslq 16(%rdx), %rax
    add %rdx, %rax
    ret
endfn from_table

.section .rodata
.p2align 2
.Lstructure: .long 1, 2, .Lby_field - ., 3, .Lby_table - .Lstructure
//--- templates.S
#include "asm.h"
.macro looks_like_code
    .rept 22
    mov (%rdi), %rax
    .endr
    ret
.endm

fn template
    lea 1f(%rip), %rax
    ret
endfn template
1:  looks_like_code

fn passes_template
    lea 2f(%rip), %rdi
    jmp sum_bytes
endfn passes_template
2:  looks_like_code
fn after_templates
    ret
endfn after_templates
