// An interface with the forms that zlib's lacks.
#include <stdio.h>

struct hook { int (*call)(void *data); void *data; };
struct item { const char *name; };
struct job {
  struct hook *hook;
  const char *title;
  char *message;
  char *room;
  int room_size;
  struct item *items;
  int item_count;
};
struct value { int is_text; union { long number; char *text; }; };
struct listener { void *state; int (*hear)(void *data); void *data; };
struct cursor { const char *next; int left; };

typedef int (*filler)(struct item *items, unsigned long count);
typedef int (*source)(const char **bytes);
typedef void *(*allocator)(unsigned long size);
typedef void (*signaller)(void);

int rogue_work(const char *lie, struct job *job, char *output, int size);
int rogue_value(const char *lie, struct value *value);
int rogue_listen(struct listener *listener);
int rogue_fill(filler fill);
long rogue_pull(const char *lie, source pull, struct cursor *cursor);
int rogue_allocate(const char *lie, allocator allocate);
int rogue_open(FILE *file, signaller signal);
int rogue_write(void);
int rogue_glance(const char *bytes, long size);
int rogue_linger(int descriptor);
