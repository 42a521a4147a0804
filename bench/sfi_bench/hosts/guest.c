#include "guest.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// The C library has about 32 KiB of data, so this gives the module SCALE times as much.
char ballast[(SCALE - 1) * 32768 + 1] = {1};

long empty(void) { return 0; }

void call_back(long (*function)(void), long count) {
    while (count--) function();
}

long identity(long value) { return value; }

long last(const void *bytes, long size) { return ((const char *)bytes)[size - 1]; }

void call_stamp(long (*function)(unsigned char *, long), unsigned char *bytes, long size, long count) {
    while (count--) function(bytes, size);
}

long stamp(unsigned char *bytes, long size) { return ++bytes[size - 1]; }

long dirty(long pages) { return (long)memset(malloc(pages * 4096), 1, pages * 4096); }

// Updates a table at random, with a load and a store in each step.
long work(long steps, long seed) {
    static unsigned table[256];
    unsigned state = seed;
    while (steps--) state = state * 1664525 + 1013904223, table[state >> 24] += state;
    return table[state >> 24];
}

// Whether a point is in a polygon: it is if a ray from it crosses an odd number of edges.
long is_inside(long x, long y) {
    static const long corners[][2] = {{100, 100}, {500, 250}, {900, 50}, {750, 500}, {950, 900}, {450, 700}, {50, 950}, {300, 500}};
    enum { CORNERS = sizeof corners / sizeof *corners };
    long inside = 0;
    for (int i = 0; i < CORNERS; i++) {
        const long *a = corners[i], *b = corners[(i + 1) % CORNERS];
        long side = (b[0] - a[0]) * (y - a[1]) - (x - a[0]) * (b[1] - a[1]);
        inside ^= ((a[1] > y) != (b[1] > y)) & ((side > 0) == (b[1] > a[1]));
    }
    return inside;
}

long read_clock(long count) {
    long worked = 0;
    for (struct timespec time; count--;) worked += clock_gettime(CLOCK_MONOTONIC, &time) == 0;
    return worked;
}

long write_bytes(long count, long descriptor, long size) {
    char *bytes = calloc(size, 1);
    long worked = 0;
    while (count--) worked += pwrite(descriptor, bytes, size, 0) == size;
    free(bytes);
    return worked;
}

long map_pages(long count, long size) {
    long worked = 0;
    while (count--) {
        char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages != MAP_FAILED) worked += munmap(memset(pages, 1, size), size) == 0;
    }
    return worked;
}

long open_file(long count, const char *path) {
    long worked = 0;
    while (count--) worked += close(open(path, O_RDONLY)) == 0;
    return worked;
}

struct node *chain(long count) {
  struct node *nodes = calloc(count, sizeof *nodes);
  for (long i = 0; i < count; i++) nodes[i] = (struct node){i, i + 1 < count ? &nodes[i + 1] : 0};
  return nodes;
}

long increment(long *number) { return ++*number; }

void invert(void *words, long size) {
  for (long i = 0; i < size / 8; i++) ((long *)words)[i] ^= -1;
}
