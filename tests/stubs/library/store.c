#include "store.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct account {
  long balance;
};

long version(void) { return VERSION; }
double mix(float a, int b, double c) { return a * b + c; }
long double halve(long double value) { return value / 2; }
long eighth(long a, long b, long c, long d, long e, long f, int g, const char *h) {
  return a + b + c + d + e + f + g + strlen(h);
}
wide spread(long first) { return (wide){{first, first + 1, first + 2, first + 3, first + 4}}; }
__attribute__((naked)) long padding_of(point value) { __asm__("mov %rdi, %rax; shr $8, %rax; ret"); }
long sum(const int *values, int count) { return count ? values[0] + sum(values + 1, count - 1) : values ? 0 : -1; }
void count_up(unsigned char *out, size_t *size) {
  for (size_t at = 0; at + 1 < *size; at++) out[at] = at + 1;
  --*size;
}
void negate(int *values, size_t count) {
  while (count--) values[count] *= -1;
}
void move_point(point *where) { where->tag++, where->x++; }
size_t length_of(const char *text) { return strlen(text); }
const char *find(const char *text, char wanted) { return strchr(text, wanted); }
const char *name_of(int number) {
  static char name[40];
  return sprintf(name, "number %d", number), name;
}
char *shout(const char *text) {
  char *loud = strdup(text);
  for (char *at = loud; *at; at++) *at = toupper(*at);
  return loud;
}
long where_is(const void *pointer) { return (long)pointer; }
long walk(const item *head) { return head ? head->value + walk(head->next) : 0; }

account *open_account(long balance) { return memcpy(malloc(sizeof balance), &balance, sizeof balance); }
int open_into(account **made, long balance) { return *made = open_account(balance), 0; }
long deposit(account *to, long amount) { return to->balance += amount; }
void close_account(account *closed) { free(closed); }
long read_label(const label *given) { return strlen(given->text) + given->owner->balance; }

// As zlib does, it insists that the stream stays at one address.
void stream_start(stream *s) { s->state = s, s->total = 0, s->message = NULL; }
int stream_pump(stream *s, int lie) {
  if (s->state != s) return s->message = "not started", -1;
  for (; s->in_left && s->out_left; s->in_left--, s->out_left--, s->total++) *s->out++ = toupper(*s->in++);
  if (lie == 1) s->out_left++;
  if (lie == 2) s->out += s->out_left + 1;
  if (lie == 3) s->out = (unsigned char *)s->in;
  if (lie == 4) s->in_left = -1;
  return 0;
}
long stream_end(stream *s) { return s->state == s ? s->total : -1; }

void crash(void) { abort(); }
void spin(void) {
  for (;;) __asm__ volatile("");
}

int print(const char *format, ...) { return 0; }
void each(void (*visit)(int)) {}
void guess(int *values) {}
void remember(const int *value) {}
long first_x(const point *points, int count) { return 0; }
long by_value(label given) { return 0; }
void *anything(void) { return "thing"; }
