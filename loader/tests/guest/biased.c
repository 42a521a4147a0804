/* A library with threads, whose calls a second thread disturbs. */
#include <pthread.h>
#include <semaphore.h>

long next(long);

static volatile char is_spinning;
static sem_t work, started;

volatile char *spin_flag(void) { return &is_spinning; }

long nothing(void) { return 0; }

long count_calls_of_thread(void) {
  static __thread long calls;
  return ++calls;
}

__attribute__((noipa)) static long depth(long count) {
  volatile long below = count ? depth(count - 1) : 0;
  return below + 1;
}

/* Spends most of its time in returns. */
long recurse(long rounds) {
  long sum = 0;
  while (rounds--) sum += depth(8);
  return sum;
}

/* Tells the host that it has started, and goes on until someone clears the flag. */
long spin(void) {
  is_spinning = 1;
  next(0);
  while (is_spinning) depth(8);
  return 0;
}

static void *wait_for_work(void *unused) {
  for (sem_post(&started);; is_spinning = 0) {
    sem_wait(&work);
    next(1);
  }
}

long start_worker(void) {
  pthread_t worker;
  return sem_init(&work, 0, 0) || sem_init(&started, 0, 0) || pthread_create(&worker, 0, wait_for_work, 0) ||
         sem_wait(&started);
}

long spin_and_wake_worker(void) {
  is_spinning = 1;
  sem_post(&work);
  while (is_spinning) depth(8);
  return 0;
}

/* Returns what is left in the x87 registers, and leaves another rounding mode. */
__attribute__((noipa)) long meddle_with_floats(void) {
  static const unsigned upwards = 0x5f80;
  long bits;
  __asm__ volatile(".irp n,1,2,3,4,5,6,7; por %%mm\\n,%%mm0; .endr; movq %%mm0,%0; emms; ldmxcsr %1"
                   : "=r"(bits) : "m"(upwards));
  return bits;
}

long spin_and_meddle(void) { return spin() | meddle_with_floats(); }
