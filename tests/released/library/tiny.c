#include "tiny.h"

long calls;
double area(struct box box) { return box.width * box.height; }
long apply(long (*function)(long), long value) { return calls++, function(value); }
const char *name(void) { return "tiny"; }

long total(const int *values, long count) {
  long sum = 0;
  while (count--) sum += values[count];
  return sum;
}

void fill(unsigned char *bytes, long size) {
  while (size--) bytes[size] = 'a' + size;
}
