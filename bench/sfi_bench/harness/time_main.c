// Times a program that has its own `main`, from its first constructor to its last destructor.
#include <stdio.h>
#include <time.h>

static struct timespec start, end;

__attribute__((constructor(101))) static void start_clock(void) { clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &start); }

__attribute__((destructor(101))) static void stop_clock(void) {
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &end);
    fprintf(stderr, "\nsfi-bench %ld\n", (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec);
}
