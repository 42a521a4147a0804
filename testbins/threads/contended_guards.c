// Threads that run the same guards at once must not share what those guards put aside.
#include <pthread.h>

#include "show.h"

enum { THREADS = 4, ROUNDS = 1000000 };

// Neighbouring bits belong to different threads, so a lost update shows.
static uint64_t bits[3];
long flip_own_bits(uint64_t *bits, long bit, long rounds), keep_scratch(long seed, long rounds);

// Threads start with the same canary, but each has a word of its own for it.
static long canary_is_shared(long number) {
    long old, seen;
    __asm__ volatile("mov %%fs:0x28, %0; mov %2, %%fs:0x28; mov %%fs:0x28, %1; mov %0, %%fs:0x28"
                     : "=&r"(old), "=&r"(seen)
                     : "r"(number));
    return seen != number;
}

static void *work(void *number) {
    long lost = flip_own_bits(bits, 64 + (long)number, ROUNDS);
    return (void *)(lost + canary_is_shared((long)number) + keep_scratch((long)number, ROUNDS));
}

int main(void) {
    pthread_t threads[THREADS];
    for (long n = 0; n < THREADS; n++) CHECK(pthread_create(&threads[n], NULL, work, (void *)n) == 0);
    for (int n = 0; n < THREADS; n++) {
        void *result;
        CHECK(pthread_join(threads[n], &result) == 0);
        SHOW(result);
    }
    SHOW_BYTES(bits, sizeof bits);
}
//--- guards.S
#include "asm.h"

// Counts the times that the bit was not as this thread left it.
fn flip_own_bits
    xor %eax, %eax
1:  lock bts %rsi, (%rdi)
    adc $0, %rax
    lock btc %esi, (%rdi)
    cmc
    adc $0, %rax
    lock btc %si, (%rdi)
    adc $0, %rax
    lock btr %rsi, (%rdi)
    cmc
    adc $0, %rax
    dec %rdx
    jnz 1b
    ret
endfn flip_own_bits

// A chain of carries through %r11, across calls, returns, jumps and thread-local accesses.
fn keep_scratch
    mov %rdi, %r11
    mov %rsi, %rcx
    lea step(%rip), %rdx
    lea 2f(%rip), %rsi
    clc
1:  call *%rdx
    jmp *%rsi
2:  adc %r11, %fs:sum@tpoff
    loop 1b
    mov %fs:sum@tpoff, %rax
    ret
endfn keep_scratch

local_fn step
    adc %fs:sum@tpoff, %r11
    rcl %r11
    ret
endfn step

    .section .tdata, "awT", @progbits
    .p2align 3
sum: .quad 0x9e3779b97f4a7c15
