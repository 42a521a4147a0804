// Speculative load hardening compares each return address and jump target with a label, and poisons pointers if they differ.
// @variant: clang -mspeculative-load-hardening
// @variant: clang -mspeculative-load-hardening -fno-pic
// @flags: -O2
#include "show.h"

static NOINLINE long next(const long *values, long index) { return values[index] + 1; }

static NOINLINE long choose(const long *values, long index) {
    switch (index) {
    case 0: return values[1] * 3;
    case 1: return values[2] ^ 5;
    case 2: return values[next(values, 0)];
    case 3: return values[0] << 4;
    case 4: return values[3] / 3;
    default: return -1;
    }
}

int main(void) {
    static const long values[] = {2, 20, 200, 2000};
    for (long i = 0; i < 6; i++) SHOW(choose(OPAQUE(&values[0]), OPAQUE(i)));
}
