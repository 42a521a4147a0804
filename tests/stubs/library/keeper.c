#include "keeper.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static unsigned char *slots[8];
static char names[2][8] = {"first", "second"};
struct token {
  int secret;
};

void keep(int slot, void *data) { slots[slot] = data; }
void keep_input(int slot, const void *data) { slots[slot] = (void *)data; }
void keep_long(int slot, long *number) { slots[slot] = (void *)number; }
void keep_rows(int slot, unsigned char **rows) { slots[slot] = (void *)rows; }
unsigned char *kept(int slot) { return slots[slot]; }
unsigned long address_of(const void *data) { return (unsigned long)data; }
int peek(int slot, long index) { return slots[slot][index]; }
void poke(int slot, long index, int value) { slots[slot][index] = value; }
void poke_row(int slot, long row, int value) { *((unsigned char **)slots[slot])[row] = value; }
int peek_row(int slot, const void *unused) { return **(unsigned char **)slots[slot]; }
void fill(int slot, long start, long count, int value) { memset(slots[slot] + start, value, count); }
void add_to(int slot, long amount) { *(long *)slots[slot] += amount; }
void stamp(void *out, size_t size, int value) { memset(out, value, size); }
void put(cursor *at, int value) { *at->next++ = value, ++*at->total; }
void advance(unsigned char **next, size_t *left) { *(*next)++ = --*left; }
long write_out(int slot, int descriptor, long size) { return write(descriptor, slots[slot], size); }
long read_in(int slot, int descriptor, long size) { return read(descriptor, slots[slot], size); }
int open_named(int slot) { return open((char *)slots[slot], O_RDONLY); }
int nothing(int number) { return number; }
int crash_after(char *out) { *(volatile char *)out = 1, abort(); }
const char *name_of(int which) { return names[which]; }
int is_own(const char *name) { return name == names[0] || name == names[1]; }
const char *scribble(const char *text) { return memmove(names[1], text, strlen(text) + 1); }
int check_token(token *it) { return it->secret; }

int make_token(token **out) {
  *out = malloc(sizeof **out);
  return (*out)->secret = 77;
}

long sum_of(const unsigned char *data, long count, long stride) {
  long total = 0;
  for (long i = 0; i < count; i++) total += data[i * stride];
  return total;
}

long sum(int slot, long start, long count, long stride) { return sum_of(slots[slot] + start, count, stride); }

void shift(point *points, int count) {
  while (count--) points[count].x++;
}

point *keep_points(point *points) { return points; }

void fill_rows(unsigned char **rows, long count, int value) {
  for (int pass = 0; pass < 2; pass++)
    for (long row = 0; row < count; row++) rows[row][pass] = value + pass;
}

long around(int slot, long (*visit)(unsigned char *at), int times) {
  long total = 0;
  while (times--) {
    slots[slot][0]++;
    total += visit(slots[slot]);
    total += slots[slot][1];
  }
  return total;
}

double mixed(const char *kinds, ...) {
  va_list rest;
  va_start(rest, kinds);
  double total = 0;
  for (; *kinds; kinds++) {
    if (*kinds == 'i') total += va_arg(rest, int);
    if (*kinds == 'l') total += va_arg(rest, long);
    if (*kinds == 'd') total += va_arg(rest, double);
    if (*kinds == 'g') total += va_arg(rest, long double);
    if (*kinds == 's') total += strlen(va_arg(rest, char *));
    if (*kinds == 'p') total += ++*va_arg(rest, int *);
  }
  va_end(rest);
  return total;
}

static pthread_t counter;
static atomic_int must_stop;

static void *count(void *number) {
  long steps = 0;
  for (; !must_stop; steps++) ++*(volatile long *)number;
  return (void *)steps;
}

int start_counting(int slot) { return must_stop = 0, pthread_create(&counter, 0, count, slots[slot]); }

long stop_counting(void) {
  void *steps;
  must_stop = 1;
  pthread_join(counter, &steps);
  return (long)steps;
}
