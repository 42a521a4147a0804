/* A library for several threads at once. */
#include <stddef.h>

typedef long (*job)(long);

/* Returns when `count` threads are inside. */
int meet(int count);
/* Counts the calling thread's calls. */
long my_calls(void);
long sum(const int *values, size_t count);
void upper(char *out, const char *text);
long apply(job function, long value);
/* Runs function(0) to function(count - 1), each on a thread of the library's, and adds the results. */
long on_workers(job function, int count);
/* Starts a thread that calls the function until the domain ends. */
void pester(job function);
/* A thread keeps moving its end, from 1 to 2,000 characters in. */
const char *shifting_text(void);
void crash(void);
