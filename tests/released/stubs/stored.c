#include "stored.h"

long calls;
double area(struct box box) { return box.width * box.height; }
long apply(long (*function)(long), long value) { return calls++, function(value); }
const char *name(void) { return "stored"; }
