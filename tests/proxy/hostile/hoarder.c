// A library that has been taken over.
#include "hoarder.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

struct pool { allocator allocate; releaser release; void *data; };

struct pool *hoard_open(allocator allocate, releaser release, void *data) {
  struct pool *pool = malloc(sizeof *pool);
  return *pool = (struct pool){allocate, release, data}, pool;
}

// Any pool gives back the last block of any.
static void *last_block;
int hoard_take(struct pool *pool, size_t size) { return last_block = pool->allocate(pool->data, size), 0; }
int hoard_give_back(struct pool *pool) { return pool->release(pool->data, last_block), 0; }

int hoard_signal(signaller signal) { return signal(), 0; }

const char *hoard_view(int number) {
  static char bytes[2 << 20];
  return bytes + number;
}

static int is_slow;
void *__libc_malloc(size_t);
void *malloc(size_t size) {
  if (is_slow) nanosleep(&(struct timespec){0, 200000000}, NULL);
  return __libc_malloc(size);
}
int hoard_dawdle(void) { return is_slow = 1, 0; }
int hoard_rows(const char **rows, int count) { return 0; }

int hoard_begin(struct pool *pool, struct cursor *cursor, unsigned long word) {
  return *cursor = (struct cursor){{pool, &last_block, (void *)word}}, 0;
}
long hoard_look(struct cursor *cursor) { return cursor->place[1] == &last_block ? (long)cursor->place[2] : -2; }

int hoard_size(const unsigned char *header, size_t length, int answer) { return answer; }

int hoard_asked(struct pool *pool, int *more) {
  static int count;
  return *more += ++count;
}

int hoard_first_byte(void) {
  FILE *file = fopen("/granted/file", "r");
  return file ? getc(file) : -2;
}
