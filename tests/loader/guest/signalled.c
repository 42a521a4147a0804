/* A library with threads that signal each other, for a host that has signals of its own. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <ucontext.h>
#include <unistd.h>

long next(void);

static _Atomic long handled, is_looping;
static long forged_register, forged_value;

long ask(void) { return next(); }

void count_down(volatile long count) {
  while (count--) {}
}

void write_for_ever(void) {
  static char bytes[1 << 20];
  for (;;) write(3, bytes, sizeof bytes);
}

static void forge(int signal, siginfo_t *info, void *context) {
  ((ucontext_t *)context)->uc_mcontext.gregs[forged_register] = forged_value;
  handled = 1;
}

static void *send(void *thread) {
  while (!is_looping) sched_yield();
  return (void *)(long)pthread_kill((pthread_t)thread, SIGUSR1);
}

enum { IN_A_SYSTEM_CALL, SPINNING, ASKING };

/* Has a handler change one register of what it interrupts, and returns the stack pointer afterwards. */
long return_with(long way, long which, long value) {
  pthread_t sender;
  long stack;
  forged_register = which, forged_value = value, handled = 0;
  sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = forge, .sa_flags = SA_SIGINFO}, NULL);
  if (way == IN_A_SYSTEM_CALL) return raise(SIGUSR1);
  pthread_create(&sender, NULL, send, (void *)pthread_self());
  for (is_looping = 1; !handled;)
    if (way == ASKING) next(), count_down(100);
  __asm__ volatile("mov %%rsp, %0" : "=r"(stack));
  return stack;
}

static void *await_lock(void *file) {
  return (void *)(long)fcntl((long)file, F_SETLKW, &(struct flock){.l_type = F_WRLCK});
}

long cancel_a_wait_for_a_lock(const char *path) {
  pthread_t thread;
  void *result;
  await_lock((void *)(long)open(path, O_RDWR));
  pthread_create(&thread, NULL, await_lock, (void *)(long)open(path, O_RDWR));
  usleep(20000);
  pthread_cancel(thread);
  pthread_join(thread, &result);
  return result == PTHREAD_CANCELED;
}
