// A library that keeps the pointers that it is given, and uses them in later calls.
#include <stddef.h>

typedef struct cursor {
  unsigned char *next;
  const char *name;
  long *total;
} cursor;
typedef struct {
  int x, y;
} point;
typedef struct token token;

void keep(int slot, void *data);
void keep_input(int slot, const void *data);
void keep_long(int slot, long *number);
void keep_rows(int slot, unsigned char **rows);
unsigned char *kept(int slot);
unsigned long address_of(const void *data);
int peek(int slot, long index);
void poke(int slot, long index, int value);
void poke_row(int slot, long row, int value);
int peek_row(int slot, const void *unused);
long sum_of(const unsigned char *data, long count, long stride);
long sum(int slot, long start, long count, long stride);
void fill(int slot, long start, long count, int value);
void add_to(int slot, long amount);
void stamp(void *out, size_t size, int value);
void put(cursor *at, int value);
void advance(unsigned char **next, size_t *left);
void shift(point *points, int count);
point *keep_points(point *points);
void fill_rows(unsigned char **rows, long count, int value);
long write_out(int slot, int descriptor, long size);
long read_in(int slot, int descriptor, long size);
int open_named(int slot);
long around(int slot, long (*visit)(unsigned char *at), int times);
int nothing(int number);
int crash_after(char *out);

const char *name_of(int which);
int is_own(const char *name);
const char *scribble(const char *text);
int make_token(token **out);
int check_token(token *it);
double mixed(const char *kinds, ...);

// These need threads.
int start_counting(int slot);
long stop_counting(void);
