#define SIDES 4
struct box { int width, height; unsigned is_open : 1; };
extern long calls;
double area(struct box box);
long apply(long (*function)(long), long value);
const char *name(void);
void not_linked(void);
