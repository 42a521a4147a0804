// A prologue that finds its stack short calls for another, and is resumed just past the `ret` after that call.
// @flags: -fsplit-stack
// @cc: gcc
#include "show.h"

__attribute__((noinline)) long descend(long depth, long a, long b, long c, long d, long e, long on_stack) {
    volatile char frame[3000];
    frame[depth] = depth;
    return depth ? descend(depth - 1, b, c, d, e, on_stack, a + 1) * 3 % 1000003 + frame[depth] : a + on_stack;
}

// A new stack has only the room that split functions asked for, so the C library is called from the first.
int main(void) { SHOW(descend(2000, 1, 2, 3, 4, 5, 6)); }
