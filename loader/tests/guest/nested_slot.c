/* Calls the host before a host's thread has reached its start routine, and gets there in the nested call. */
#include <pthread.h>

long next(long a, long b, long c, long d, long e, long f);

static void *(*start_routine)(void *), *start_argument;

long nothing(void) { return 0; }
long start_early(void) { return (long)start_routine(start_argument); }

static void *detour(void *unused) {
  next(0, 0, 0, 0, 0, 0);
  return start_routine(start_argument);
}

int __pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *), void *argument) {
  start_routine = routine, start_argument = argument;
  return __pthread_create(thread, attributes, detour, NULL);
}
