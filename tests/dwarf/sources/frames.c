// Frames of every shape. The test steps from the first int3 to the second.

#include <alloca.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noinline))

long by_hand(long);
long beside_data(long);
long (*volatile target)(long);
volatile long size = 40;

APART static long use(volatile char *bytes) {
    return bytes[0] = 1;
}

APART static long leaf(long value) {
    return value + size;
}

APART static long small(long value) {
    char bytes[200];
    return use(bytes) + value;
}

APART static long probed(long value) {
    char bytes[40000];
    return use(bytes) + value;
}

APART static long huge(long value) {
    char bytes[1100000];
    return use(bytes) + value;
}

APART static long variable(long value) {
    long total = use(alloca(value));
    for (int i = 1; i < 3; i++) {
        char bytes[value * i];
        total += use(bytes);
    }
    return total;
}

APART static long aligned(long value) {
    _Alignas(128) char bytes[64];
    return use(bytes) + value;
}

APART long realigned(long a, long b, long c, long d, long e, long f, long on_stack) {
    _Alignas(64) char bytes[64];
    return use(bytes) + use(alloca(a)) + snprintf(bytes, 64, "%ld %ld %ld %ld %ld %lx", b, c, d, e, f, on_stack);
}

APART static long switched(long value) {
    switch (value & 7) {
    case 0: return small(value) + 1;
    case 1: return leaf(value) * 3;
    case 2: return aligned(value) - 1;
    case 3: return target(value);
    case 4: return variable(value) ^ 5;
    default: return 0;
    }
}

APART static int compare(const void *left, const void *right) {
    return strcmp(left, right);
}

int main(int count, char **arguments) {
    char words[3][8] = {"one", "two", "four"};
    long total = 0;
    if (count == 1)
        __asm__ volatile("int3" ::: "memory");
    target = leaf;
    for (long value = size; value < size + 6; value++)
        total += switched(value);
    total += probed(size) + huge(size) + realigned(size, 2, 3, 4, 5, 6, size) + by_hand(size);
    // Its address is that of its original bytes, so this call takes the cold stub.
    target = beside_data;
    total += target(size);
    qsort(words, 3, sizeof *words, compare);
    size = total;
    if (count == 1)
        __asm__ volatile("int3" ::: "memory");
}
