/* The library that gdb and perf look into. Tests find a line by the comment at its end. */
#include <stdio.h>
#include <unistd.h>

struct point {
  int x, y;
};

int calls = 40;

static __attribute__((noinline)) long square(long side) {
  long area = side * side; /* square */
  return area;
}

long measure(long x, long y) {
  struct point corner = {x, y};
  calls++;
  long total = square(corner.x); /* measure */
  total += square(corner.y);     /* second */
  return total;
}

long visit(long (*callback)(long), long depth) {
  return callback(depth) + 1; /* visit */
}

/* printf lies on the pages that are not executable at first. */
long format(long number) {
  char text[32];
  int length = snprintf(text, sizeof text, "%.2Lf", number / 8.0L);
  return length; /* format */
}

long crash(long *pointer) {
  return *pointer; /* crash */
}

long nap(long seconds) { return sleep(seconds); }

#define SPIN(name)                                         \
  __attribute__((noinline)) long name(long rounds) {       \
    for (volatile long round = 0; round < rounds; round++) \
      ;                                                    \
    return __LINE__;                                       \
  }

SPIN(spin_long)
SPIN(spin_short)

long nothing(void) { return 0; }
