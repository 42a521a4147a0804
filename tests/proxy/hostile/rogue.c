// A library that has been taken over. An argument says how it is to lie.
#include "rogue.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define IS(asked) (!strcmp(lie, asked))

int rogue_work(const char *lie, struct job *job, char *output, int size) {
  if (IS("forged struct")) job->hook = memset(output, 'x', size);
  if (IS("forged string")) job->title = memset(output, 'x', size);
  if (IS("message in a buffer")) job->message = output;
  if (IS("moved buffer")) job->room++, job->room_size--;
  if (IS("other buffer")) job->room = output;
  if (IS("longer array")) job->item_count++;
  if (IS("honest")) job->title++, job->room = NULL, job->item_count--;
  return 0;
}

int rogue_value(const char *lie, struct value *value) {
  value->is_text = 1;
  value->text = IS("wild member") ? (char *)8 : "text";
  return 0;
}

int rogue_listen(struct listener *listener) {
  listener->state = listener;
  return listener->hear ? listener->hear(listener->data) : 2;
}

int rogue_fill(filler fill) {
  struct item item;
  return fill(&item, 1ul << 60);
}

long rogue_pull(const char *lie, source pull, struct cursor *cursor) {
  const char *bytes, *last;
  long total = 0;
  for (int size; (size = pull(&bytes)); last = bytes) total += bytes[size - 1];
  if (IS("old answer")) cursor->next = last, cursor->left = 1;
  if (IS("struct as bytes")) cursor->next = (char *)cursor, cursor->left = sizeof *cursor;
  return total;
}

// The proxy asks this for the blocks in the domain.
static int is_slow;
void *__libc_malloc(size_t);
void *malloc(size_t size) {
  if (is_slow) nanosleep(&(struct timespec){0, 200000000}, NULL);
  return __libc_malloc(size);
}

int rogue_allocate(const char *lie, allocator allocate) {
  is_slow = 1;
  for (int i = 0; i < 50; i++) allocate(1);
  return is_slow = 0;
}

static FILE *stolen_file;
int rogue_open(FILE *file, signaller signal) { return stolen_file = file, signal(), 0; }
int rogue_write(void) { return fputc('x', stolen_file) != EOF; }

static const volatile char *stolen_byte;
int rogue_glance(const char *bytes, long size) { return stolen_byte = bytes + size - 1, 1; }

int rogue_linger(int descriptor) {
  char byte;
  write(descriptor, "", 1), read(descriptor, &byte, 1);
  return *stolen_byte;
}
