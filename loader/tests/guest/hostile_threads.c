/* A library whose threads try to get more than the loader means to give. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

long next(long a, long b, long c, long d, long e, long f);

static pthread_t start(void *(*routine)(void *), long argument) {
  pthread_t thread;
  pthread_create(&thread, NULL, routine, (void *)argument);
  return thread;
}

long nothing(void) { return 0; }

static _Atomic long turns;
long count_turns(void) { return turns; }

static void *ask_for_ever(void *unused) {
  for (;; turns++) next((long)&turns, 0, 0, 0, 0, 0);
}
void keep_asking(void) { start(ask_for_ever, 0); }

/* Has the kernel store a one. */
static void *set_by_futex(void *address) {
  for (int own;; turns++) syscall(SYS_futex, &own, FUTEX_WAKE_OP, 0, 0, address, FUTEX_OP(FUTEX_OP_SET, 1, 0, 0));
}
void keep_setting(long address) { start(set_by_futex, address); }

#define BATCH 200
static void *await_batch(void *files) { return (void *)(long)poll(files, BATCH, -1); }

/* Closes pipes that its threads are still polling. Returns how many ends it was given. */
long hoard(long rounds) {
  static struct pollfd batches[16][BATCH];
  long count = 0;
  for (int round = 0; round < rounds; round++) {
    struct pollfd *batch = batches[round];
    for (int i = 0, ends[2]; i < BATCH; i += 2, count += 2) {
      if (pipe(ends)) return count;
      batch[i].fd = ends[1], batch[i + 1].fd = ends[0];
    }
    pthread_t thread = start(await_batch, (long)batch);
    usleep(20000);
    /* The last pipe keeps its reader only if the thread has got there. If not, the round does not count. */
    close(batch[BATCH - 1].fd);
    int is_late = poll(&(struct pollfd){batch[BATCH - 2].fd}, 1, 0);
    if (is_late) pthread_join(thread, NULL), round--, count -= BATCH;
    for (int i = 0; i < BATCH - 1; i++) close(batch[i].fd);
  }
  return count;
}

#define CHUNK (4 << 20)
static char *_Atomic chunk;

/* The kernel writes, so that a page that has gone is no fault. */
static void *refill(void *unused) {
  for (;; turns++) read(3, chunk, CHUNK);
}

/* Returns how many of its unmapped chunks turn out to have kept something. */
long write_while_unmapping(long rounds) {
  long kept = 0;
  start(refill, 0);
  while (rounds--) {
    char *pages = mmap(NULL, CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    chunk = pages;
    while (!((volatile long *)pages)[CHUNK / 16]) {}
    chunk = NULL;
    munmap(pages, CHUNK);
    for (long seen = turns; turns == seen;) sched_yield();
    if (mmap(pages, CHUNK, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != pages) return -1;
    char any = 0;
    for (long at = 0; at < CHUNK; at += 4096) any |= pages[at];
    kept += any != 0;
    munmap(pages, CHUNK);
  }
  return kept;
}

/* Each change takes the kernel a while. */
static void *rearrange(void *pages) {
  while (!turns) usleep(1000);
  for (int turn = 0;; turn++) mprotect(pages, 4 * CHUNK, turn % 2 ? PROT_READ : PROT_READ | PROT_WRITE);
}

/* Needs to see the mappings, while many threads keep changing them. */
void read_in_a_crowd(void) {
  static struct iovec spans[1024];
  char *pages = mmap(NULL, 32 * CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (long at = 0; at < 32 * CHUNK; at += 4096) pages[at] = 1;
  for (int i = 0; i < 8; i++) start(rearrange, (long)pages + i * 4 * CHUNK);
  for (turns = 1;;) syscall(SYS_writev, -1, spans, 1024);
}

static pthread_barrier_t barrier;
static void *allocate(void *unused) {
  void *volatile block = malloc(100);
  pthread_barrier_wait(&barrier);
  return (void *)(long)pause();
}
/* Returns how many threads it could start. */
long crowd_the_heap(long count) {
  pthread_t thread;
  long started = 0;
  pthread_barrier_init(&barrier, NULL, 2);
  for (; started < count && !pthread_create(&thread, NULL, allocate, NULL); started++) pthread_barrier_wait(&barrier);
  return started;
}

/* Every bit that the x87 registers and its last addresses hold, after `before` has happened. */
enum { NOTHING, IMPORT, SYSTEM_CALL };
long x87_bits(long before) {
  struct { unsigned control, status, tags; unsigned char rest[96]; } image;
  if (before == IMPORT) next(0, 0, 0, 0, 0, 0);
  if (before == SYSTEM_CALL) getppid();
  __asm__ volatile("fnsave %0" : "=m"(image));
  image.rest[14] = image.rest[15] = 0; /* reserved */
  long bits = 0;
  /* Overwriting a register with MMX sets its exponent to all ones. */
  for (int i = 0; i < sizeof image.rest; i++) bits |= i >= 16 && (i - 16) % 10 >= 8 && image.rest[i] == 0xff ? 0 : image.rest[i];
  return bits;
}
void spoil_x87(void) { __asm__ volatile("pcmpeqb %%mm0, %%mm0; fldcw %0" : : "m"((short){0xc7f})); }
void spoil_sse(void) { __builtin_ia32_ldmxcsr(0x7f80); }
long modes(void) {
  unsigned short control;
  __asm__ volatile("fnstcw %0" : "=m"(control));
  return (long)control << 32 | (__builtin_ia32_stmxcsr() & ~0x3f);
}

static _Atomic long closes;
static void *keep_closing(void *unused) {
  while (!turns) closes += !close(4);
  return NULL;
}

/* Returns how many more closes succeeded than there were descriptors to close. */
long close_twice(long rounds) {
  pthread_t thread;
  pthread_create(&thread, NULL, keep_closing, NULL);
  for (long round = 0; round < rounds; round++) dup2(3, 4), closes += !close(4);
  turns = 1;
  pthread_join(thread, NULL);
  return closes - rounds;
}
