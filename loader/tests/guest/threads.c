/* A library with threads, and one that attacks its own. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

long next(long a, long b, long c, long d, long e, long f);

static __thread long own = 42;
static pthread_key_t key;
static _Atomic long arrived, destroyed;

static void destroy(void *value) { destroyed++; }
__attribute__((constructor)) static void prepare(void) { pthread_key_create(&key, destroy); }

long nothing(void) { return 0; }
long ask(long a, long b) { return next(a, b, 0, 0, 0, 0) + 1; }
long destructors(void) { return destroyed; }
long swap_own(long value) {
  long old = own;
  own = value;
  pthread_setspecific(key, &own);
  free(malloc(100));
  return old;
}
/* Returns only once `count` threads are in it together. */
void *meet(long count) {
  for (arrived++; arrived < count;) sched_yield();
  return __builtin_frame_address(0);
}
void meet_and_crash(long count) {
  meet(count);
  *(volatile int *)8 = 0;
}
void await_arrivals(long count) {
  while (arrived < count) usleep(100);
}

static void add_one(void) { own++; }
/* Through a pointer, so that linking cannot inline it and leave no return. */
static void (*volatile step)(void) = add_one;
long count_to(long count) {
  for (own = 0; count--;) step();
  return own;
}

/* Starts a thread that ends at once, with `address` for everything that the kernel would write or trust. */
long clone_at(long address, long stack) {
  long flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SETTLS | CLONE_PARENT_SETTID |
               CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
  register long child __asm__("r10") = address, storage __asm__("r8") = address;
  long result = SYS_clone;
  __asm__ volatile("syscall; test %%rax, %%rax; jnz 1f; push %%rdx; mov %2, %%eax; syscall; 1:"
                   : "+a"(result), "+d"(address)
                   : "i"(SYS_exit), "D"(flags), "S"(stack), "r"(child), "r"(storage)
                   : "rcx", "r11", "memory");
  return result;
}
long futex_at(long address, long operation) {
  return syscall(SYS_futex, &arrived, operation, 1, 1, address, 1 << 12) < 0 && syscall(SYS_futex, address, FUTEX_WAKE, 1) < 0;
}

enum { RETURN, SPIN, LOCK, SLEEP, READ, CRASH, EXIT, ABORT, ASK, RECURSE, REMAP };

static long recurse(volatile long *above) { return recurse(&(volatile long){*above}) + *above; }

static char *pages;
char *new_pages(void) { return pages = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

void *act(void *what) {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  char byte;
  arrived++;
  switch ((long)what) {
    case SPIN: for (;;) __asm__ volatile("");
    case LOCK: for (;;) pthread_mutex_lock(&mutex);
    case SLEEP: for (;;) sleep(1000);
    case READ: for (;;) read(3, &byte, 1);
    case CRASH: *(volatile int *)8 = 0;
    case EXIT: exit(5);
    case ABORT: abort();
    case ASK: return (void *)ask(20, 1);
    case RECURSE: return (void *)recurse(&(volatile long){0});
    case REMAP:
      for (;;) {
        munmap(pages, 1 << 16);
        if (mmap(pages, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == pages)
          memset(pages, 'x', 1 << 15);
      }
  }
  return NULL;
}

long start(long what) {
  pthread_t thread;
  int error = pthread_create(&thread, NULL, act, (void *)what);
  return error ? error : pthread_detach(thread);
}
long run(long what) {
  pthread_t thread;
  void *result;
  int error = pthread_create(&thread, NULL, act, (void *)what);
  return error || pthread_join(thread, &result) ? -error : (long)result;
}
long come_and_go(long count) {
  for (; count; count--)
    if (count % 2 ? run(RETURN) : start(RETURN)) usleep(100), count++;
  return 0;
}

/* The attack. `victim` makes calls, imports and system calls on a stack whose words `vandalise` keeps replacing. */

#define STACK_WORDS 64
static long stack[STACK_WORDS + 512], bait;
static struct iovec vector;
static char path[256], message[] = "innocent";
/* A file that is not granted, and an empty one that is. The host fills them in. */
static char paths[2][sizeof path];
char *path_places(void) { return paths[0]; }

static void *vandalise(void *what) {
  for (long turn = 0;; turn++) {
    volatile long *word = &stack[512 + STACK_WORDS - 1];
    if (what) {
      long was = *word;
      /* Putting it back lets the victim last long enough to be caught between a check and a use. */
      if (turn % 64 == 0) *word = bait, *word = was;
      /* On one processor the victim sees the bait only if this thread sleeps on it. */
      if (turn % (1 << 20) == (1 << 20) - 1) *word = bait, usleep(1);
    } else {
      *(void *volatile *)&vector.iov_base = turn % 2 ? (void *)bait : message;
      for (int i = 0; i < sizeof path; i++) ((volatile char *)path)[i] = (turn % 2 ? paths[0] : paths[1])[i];
    }
  }
}

static void attack(long address, long on_stack) {
  pthread_t thread;
  bait = address;
  pthread_create(&thread, NULL, vandalise, (void *)on_stack);
}

void call_on(long *top, void *function, long count);
__asm__(
    ".text\n"
    ".type call_on, @function\n"
    "call_on:\n"
    "  push %rbp; push %rbx; push %r12; mov %rsp, %rbp; mov %rdi, %rsp; mov %rsi, %r12; mov %rdx, %rbx\n"
    "1: call *%r12; dec %rbx; jnz 1b\n"
    "  mov %rbp, %rsp; pop %r12; pop %rbx; pop %rbp; ret\n");

/* The bait keeps the low half of the true return address, so that the check on it passes. */
static void *mimic(void *unused) {
  for (volatile long *word = &stack[512 + STACK_WORDS - 1];;) *word = (bait & ~0xffffffffL) | (*word & 0xffffffff);
}

void race_returns(long address, long is_import, long is_subtle, long count) {
  pthread_t thread;
  bait = address;
  call_on(&stack[512 + STACK_WORDS], is_import ? (void *)next : (void *)nothing, 1);
  if (is_subtle) pthread_create(&thread, NULL, mimic, NULL);
  else attack(address, 1);
  call_on(&stack[512 + STACK_WORDS], is_import ? (void *)next : (void *)nothing, count);
}

/* Returns how many of its system calls succeeded, or -1 if it got a file that it should not have. */
long race_arguments(long address, long count) {
  long successes = 0;
  vector = (struct iovec){message, 8};
  attack(address, 0);
  while (count--) {
    char byte;
    successes += writev(3, &vector, 1) > 0;
    successes += readv(4, &vector, 1) > 0;
    int file = open(path, O_RDONLY);
    if (file >= 0 && read(file, &byte, 1) == 1) return -1;
    close(file);
  }
  return successes;
}
