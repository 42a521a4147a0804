/* A library that does, on request, each thing that the loader has to cope with. */
#define _GNU_SOURCE
#include <complex.h>
#include <fenv.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

long counter = 7;
char zeroed[1 << 20];
const char constant[] = "constant";

long add(long a, long b) { return a + b; }
int minus_one(void) { return -1; }
long increment(void) { return ++*(volatile long *)&counter; }
long weigh(long a, long b, long c, long d, long e, long f, long g, long h) {
  return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}
void *address_of_add(void) { return add; }
char *environment(const char *name) { return getenv(name); }
void say(const char *text) { fputs(text, stdout); }

uint64_t churn(long rounds) {
  uint64_t state = 1;
  char text[64];
  while (rounds--) {
    snprintf(text, sizeof text, "%lx %Lf", state, (long double)(state % 1000) / 8);
    for (char *at = text; *at; at++) state = state * 31 + *at;
  }
  return state;
}

long raw_syscall(long number, long a, long b, long c, long d, long e, long f) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}

/* Signatures */

struct big {
  long a, b, c;
};
struct mixed {
  double x;
  long n;
};
double scale(long n, double x, float y) { return n * x + y; }
long sum_big(struct big big) { return big.a + 10 * big.b + 100 * big.c; }
__int128 widen(long a, long b) { return (__int128)a * b; }
long double third(long n) { return n / 3.0L; }
complex long double pair(long a, long b) { return CMPLXL(a, b); }
double sum_doubles(int count, ...) {
  va_list list;
  double sum = 0;
  va_start(list, count);
  while (count--) sum += va_arg(list, double);
  va_end(list);
  return sum;
}

/* Callbacks */

long apply(long (*function)(long), long value) { return function(value) + 1; }
void spin(void);
void apply_then_spin(long (*function)(long), long value) { function(value), spin(); }
/* Twice the sum from 1 to `count`. Each level keeps its half on the stack across a call of `visit`. */
long sum_of_visits(long (*visit)(long), long count) {
  volatile long kept = count;
  return count ? visit(count) + sum_of_visits(visit, count - 1) + kept : 0;
}
long apply_eight(long (*function)(long, long, long, long, long, long, long, long)) {
  return function(1, 2, 3, 4, 5, 6, 7, -8) + 1;
}
long apply_general(struct mixed (*function)(long, double, struct big)) {
  struct mixed result = function(5, 1.5, (struct big){7, 8, 9});
  return result.x * 100 + result.n;
}
long apply_long_double(complex long double (*function)(void)) {
  complex long double result = function();
  return creall(result) * 100 + cimagl(result);
}
long load_after(void (*function)(void), volatile long *address) { return function(), *address; }
void apply_for_ever(long (*function)(void)) {
  for (;;) function();
}

/* Faults */

KEEP void store(volatile long *address) { *address = 1; }
long load(volatile long *address) { return *address; }
long store_from_caller(long *address) { return store(address), 1; }
long divide(long a, long b) { return a / b; }
KEEP long recurse(long depth) {
  volatile char room[200];
  room[0] = depth;
  return recurse(depth + 1) + room[0];
}
void illegal(void) { __builtin_trap(); }
void forbidden(void) { __asm__ volatile("wrpkru"); }
void misaligned(void) { __asm__ volatile("movaps (%0), %%xmm0" ::"r"((uintptr_t)zeroed | 1) : "xmm0"); }
void aborts(void) { abort(); }
void exits(int status) { exit(status); }
void raises(int signal) { raise(signal); }
void spin(void) {
  for (;;) __asm__ volatile("");
}
void spin_on_syscalls(void) {
  for (;;) getppid();
}
void sleeps(long microseconds) { usleep(microseconds); }

void set_rounding(int mode) { fesetround(mode); }
int rounding(void) { return fegetround(); }
