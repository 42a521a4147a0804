#include "crew.h"

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t all_here = PTHREAD_COND_INITIALIZER;

int meet(int count) {
  static int arrived;
  pthread_mutex_lock(&mutex);
  int goal = (arrived++ / count + 1) * count;
  pthread_cond_broadcast(&all_here);
  while (arrived < goal) pthread_cond_wait(&all_here, &mutex);
  pthread_mutex_unlock(&mutex);
  return count;
}

long my_calls(void) {
  static _Thread_local long calls;
  return ++calls;
}

long sum(const int *values, size_t count) {
  long total = 0;
  while (count--) total += values[count];
  return total;
}

void upper(char *out, const char *text) {
  while ((*out++ = toupper(*text++))) {}
}

long apply(job function, long value) { return function(value); }

struct task {
  pthread_t thread;
  job function;
  long value;
};

static void *work(void *task) { return (void *)((struct task *)task)->function(((struct task *)task)->value); }

long on_workers(job function, int count) {
  struct task tasks[count];
  long total = 0;
  int started = 0;
  for (; started < count; started++) {
    tasks[started] = (struct task){.function = function, .value = started};
    if (pthread_create(&tasks[started].thread, NULL, work, &tasks[started])) break;
  }
  for (int at = 0; at < started; at++) {
    void *result;
    pthread_join(tasks[at].thread, &result);
    total += (long)result;
  }
  return started == count ? total : -1;
}

static void *call_for_ever(void *function) {
  for (;;) ((job)function)(0);
}

void pester(job function) { pthread_create(&(pthread_t){0}, NULL, call_for_ever, (void *)function); }

static void *shift(void *text) {
  for (volatile char *end = (char *)text + 1;; *end ^= 'x') {}
  return NULL;
}

const char *shifting_text(void) {
  static char text[2001];
  if (!*text) pthread_create(&(pthread_t){0}, NULL, shift, memset(text, 'x', 2000));
  return text;
}

void crash(void) { abort(); }
