#define SIDES 4
struct box { int width, height; };
extern long calls;
double area(struct box box);
long apply(long (*function)(long), long value);
long total(const int *values, long count);
void fill(unsigned char *bytes, long size);
const char *name(void);
