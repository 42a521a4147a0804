/* What the author of a user-defined function is told. It needs none of PostgreSQL's headers. */
#include <stdbool.h>
#include <stdint.h>

struct point {
  double x, y;
};

/* PostgreSQL's own layout. */
struct polygon {
  int32_t header, count;
  struct point high, low; /* the bounding box */
  struct point corners[];
};

bool overlap(const struct polygon *a, const struct polygon *b);
