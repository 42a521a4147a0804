// What the hosts call: in a domain, and linked in plainly as the baseline.
#pragma once

long empty(void);
void call_back(long (*function)(void), long count);
long identity(long value);
long last(const void *bytes, long size);
void call_stamp(long (*function)(unsigned char *, long), unsigned char *bytes, long size, long count);
long stamp(unsigned char *bytes, long size);
long dirty(long pages);
long work(long steps, long seed);
long is_inside(long x, long y);

struct node {
  long value;
  struct node *next;
};
struct node *chain(long count);
long increment(long *number);
void invert(void *words, long size);

// Each makes its system calls `count` times, and returns how often they worked.
long read_clock(long count);
long write_bytes(long count, long descriptor, long size);
long map_pages(long count, long size);
long open_file(long count, const char *path);
