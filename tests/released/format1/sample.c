// sample.sfi.o is this file, compiled by gcc -O2 and rewritten by the release that wrote format 1.
// sample-threads.sfi.o is the same, with --threads.
#include <string.h>

// Its frame has a variable size, so it writes %rsp.
long sum_of_copy(const unsigned char *bytes, long count) {
    unsigned char copy[count];
    memcpy(copy, bytes, count);
    __asm__ volatile("" : : "r"(copy) : "memory");
    long sum = 0;
    for (long i = 0; i < count; i++) sum += copy[i];
    return sum;
}

void fill(unsigned char *bytes, long count, int value) {
    while (count--) bytes[count] = value + count;
}
