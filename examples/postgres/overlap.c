/* The user-defined function. The server's side is given only overlap.o. */
#include "overlap.h"

/* Positive if `p` is to the left of the line from `a` to `b`. */
static double side(struct point a, struct point b, struct point p) {
  return (b.x - a.x) * (p.y - a.y) - (b.y - a.y) * (p.x - a.x);
}

static double least(double a, double b) { return a < b ? a : b; }
static double most(double a, double b) { return a > b ? a : b; }

static bool misses_box(struct point a, struct point b, struct point low, struct point high) {
  return most(a.x, b.x) < low.x || least(a.x, b.x) > high.x || most(a.y, b.y) < low.y ||
         least(a.y, b.y) > high.y;
}

static bool meets_border(struct point a, struct point b, const struct polygon *polygon) {
  struct point low = {least(a.x, b.x), least(a.y, b.y)}, high = {most(a.x, b.x), most(a.y, b.y)};
  for (int i = 0, last = polygon->count - 1; i < polygon->count; last = i++) {
    struct point c = polygon->corners[last], d = polygon->corners[i];
    if (!misses_box(c, d, low, high) && side(a, b, c) * side(a, b, d) <= 0 &&
        side(c, d, a) * side(c, d, b) <= 0)
      return true;
  }
  return false;
}

/* A ray from a point inside crosses the border an odd number of times. */
static bool contains(const struct polygon *polygon, struct point p) {
  bool inside = false;
  for (int i = 0, last = polygon->count - 1; i < polygon->count; last = i++) {
    struct point a = polygon->corners[last], b = polygon->corners[i];
    if ((a.y > p.y) != (b.y > p.y) && (side(a, b, p) > 0) == (b.y > a.y)) inside = !inside;
  }
  return inside;
}

bool overlap(const struct polygon *a, const struct polygon *b) {
  if (a->high.x < b->low.x || a->low.x > b->high.x || a->high.y < b->low.y || a->low.y > b->high.y)
    return false;
  for (int i = 0, last = a->count - 1; i < a->count; last = i++) {
    struct point from = a->corners[last], to = a->corners[i];
    if (!misses_box(from, to, b->low, b->high) && meets_border(from, to, b)) return true;
  }
  return contains(b, a->corners[0]) || contains(a, b->corners[0]);
}
