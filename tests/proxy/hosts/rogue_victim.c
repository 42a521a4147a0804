// Asks a hostile library for one lie. It is built with AddressSanitizer. Usage: rogue_victim LIE
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../hostile/rogue.h"

#define IS(asked) (!strcmp(lie, asked))

static int has_data(void *data) { return data != NULL; }
static int fill(struct item *items, unsigned long count) { abort(); }
static void *allocate(unsigned long size) { return malloc(size); }

static int pull(const char **bytes) {
  enum { SIZE = 32 << 10 };
  static int count;
  static char *block;
  free(block);
  if (count++ == 200) return *bytes = NULL, 0;
  return *bytes = block = memset(malloc(SIZE), 1, SIZE), SIZE;
}

static jmp_buf out;
static void jump(void) { longjmp(out, 1); }

static int ends[2];
static void *linger(void *unused) { return printf("%d", rogue_linger(ends[1])), NULL; }

int main(int count, char **words) {
  const char *lie = words[1];
  if (IS("new member") || IS("wild member")) {
    struct value value = {0};
    printf("%d", rogue_value(lie, &value));
    if (value.is_text) printf(" %s", value.text);
  } else if (IS("taken back")) {
    struct listener listener = {NULL, has_data, &count};
    printf("%d", rogue_listen(&listener));
    listener.data = NULL;
    printf(" %d", rogue_listen(&listener));
    listener.hear = NULL;
    printf(" %d", rogue_listen(&listener));
  } else if (IS("vast array")) {
    printf("%d", rogue_fill(fill));
  } else if (IS("many answers") || IS("old answer") || IS("struct as bytes")) {
    printf("%ld", rogue_pull(lie, pull, &(struct cursor){0}));
  } else if (IS("slow malloc")) {
    printf("%d", rogue_allocate(lie, allocate));
  } else if (IS("left stream")) {
    FILE *file = tmpfile();
    if (!setjmp(out)) rogue_open(file, jump);
    printf("%d", rogue_write());
    printf(" %ld", ftell(file));
  } else if (IS("failed call's buffer")) {
    enum { SIZE = 1 << 20 };
    char byte, *bytes = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_t other;
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    pthread_create(&other, NULL, linger, NULL);
    read(ends[0], &byte, 1);
    printf("%d ", rogue_glance(bytes, SIZE));
    mprotect(bytes, SIZE, PROT_NONE);
    write(ends[0], "", 1);
    pthread_join(other, NULL);
  } else {
    struct job job = {&(struct hook){has_data}, "title", NULL, calloc(1, 8), 8, &(struct item){"item"}, 1};
    char *output = strcpy(calloc(1, 32), "output");
    printf("%d", rogue_work(lie, &job, output, 32));
    free(output), free(job.room);
    printf(" %s %d", job.message ? job.message : job.title, job.item_count);
  }
}
