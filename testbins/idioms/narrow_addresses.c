// Addresses that go through 32-bit arithmetic, and are then used whole.
// @variant: -fno-pic
#include "show.h"

char array[64], other[8];
char *by_lea(int), *by_add(int), *by_copy(int), *by_choice(int), *or_null(int), *aligned(int);
unsigned long eighth_of(int), keeps_carry(unsigned);

int main(void) {
    char *volatile start = array;
    for (int i = 0; i < 2; i++) {
        SHOW(by_lea(i) - start);
        SHOW(by_add(i) - start);
        SHOW(by_copy(i) - start);
        SHOW(by_choice(i) == (i ? other : start));
        SHOW(or_null(i) == (i ? start : NULL));
        SHOW(aligned(i + 16) == (char *)((uintptr_t)(start + i + 16) & -16));
        SHOW(eighth_of(i) == (uint32_t)(uintptr_t)(start + i) / 8);
        SHOW(keeps_carry(-i));
    }
}
//--- narrow.S
#include "asm.h"
.macro function name, body
fn \name
    \body
    ret
endfn \name
.endm

function by_lea, "lea array(,%rdi,4), %eax"
function by_add, "mov %edi, %eax; add $array, %eax"
function by_copy, "mov $array, %edx; mov %edx, %eax; add %edi, %eax; inc %eax"
function by_choice, "mov $array, %eax; mov $other, %edx; test %edi, %edi; cmovnz %edx, %eax"
function or_null, "xor %eax, %eax; mov $array, %edx; test %edi, %edi; cmovnz %edx, %eax"
function aligned, "lea array(%rdi), %eax; and $-16, %eax"
// This one is a number.
function eighth_of, "lea array(%rdi), %eax; shr $3, %rax"
function keeps_carry, "add $array, %edi; setc %al; movzbl %al, %eax"
