/* A library with threads that signal each other, for a host that has signals of its own. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

long next(long);

static _Atomic long handled, is_looping;
static long forged_register, forged_value;

long ask(void) { return next(0); }

long get_parent(void) { return getppid(); }

void count_down(volatile long count) {
  while (count--) {}
}

void sleep_for_ever(void) { sleep(1000000); }

void store(volatile char *at) { *at = 1; }

static volatile char is_spinning;
volatile char *spin_flag(void) { return &is_spinning; }

long spin_and_ask(void) {
  for (is_spinning = 1; is_spinning;) {}
  return next(0);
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
    if (way == ASKING) next(0), count_down(100);
  __asm__ volatile("mov %%rsp, %0" : "=r"(stack));
  return stack;
}

static void count(int signal) { handled++; }

static void *send_many(void *thread) {
  for (long sent = 0; sent < 200; sent++) {
    pthread_kill((pthread_t)thread, SIGUSR1);
    while (handled == sent) sched_yield();
  }
  return NULL;
}

/* Does nothing but call the host, and counts the calls whose results a handler spoiled. */
long ask_under_signals(void) {
  pthread_t sender;
  long spoiled = 0;
  handled = 0;
  signal(SIGUSR1, count);
  pthread_create(&sender, NULL, send_many, (void *)pthread_self());
  for (long asked = 0; handled < 200; asked++) spoiled += next(asked) != asked + 1;
  return spoiled;
}

/* Claims to have interrupted code, whose registers the loader would have kept. */
void resume_nothing(void) {
  ucontext_t frame[2] = {{.uc_mcontext.gregs = {[REG_TRAPNO] = 2, [REG_RIP] = (long)ask}}};
  __asm__ volatile("mov %0, %%rsp; syscall" ::"r"(frame), "a"(SYS_rt_sigreturn) : "memory");
}

static void *await_lock(void *file) {
  return (void *)(long)fcntl((long)file, F_SETLKW, &(struct flock){.l_type = F_WRLCK});
}

long cancel_a_wait_for_a_lock(const char *path) {
  pthread_t thread;
  void *result;
  fcntl(open(path, O_RDWR), F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK});
  pthread_create(&thread, NULL, await_lock, (void *)(long)open(path, O_RDWR));
  usleep(20000);
  pthread_cancel(thread);
  pthread_join(thread, &result);
  return result == PTHREAD_CANCELED;
}

static void clobber(int signal) { __asm__ volatile("pxor %%xmm5, %%xmm5" ::: "xmm5"); }

/* Compilers keep values in vector registers across a system call, after which a handler may run. */
long keep_a_vector(long value) {
  long number = SYS_kill;
  signal(SIGUSR1, clobber);
  __asm__ volatile("movq %1, %%xmm5; syscall; movq %%xmm5, %1"
                   : "+a"(number), "+b"(value)
                   : "D"(0L), "S"((long)SIGUSR1)
                   : "rcx", "r11", "xmm5", "memory");
  return value;
}

/* What each thread of `overlook_a_signal` tells the host. */
enum { CHOSEN, READY_TO_SEND, SENT, RECEIVED };

static void receive(int signal) { next(RECEIVED); }

static void *await_signal(void *unused) {
  for (;;) pause();
}

static void *send_to_process(void *unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  next(READY_TO_SEND);
  kill(getpid(), SIGUSR1);
  return (void *)next(SENT);
}

/* This thread is the first that could take a signal, but returns or blocks it before it has. */
void overlook_a_signal(long suspends) {
  pthread_t thread;
  sigset_t all;
  sigfillset(&all);
  signal(SIGUSR1, receive);
  pthread_create(&thread, NULL, await_signal, NULL);
  pthread_create(&thread, NULL, send_to_process, NULL);
  usleep(20000);
  next(CHOSEN);
  if (suspends) sigsuspend(&all);
}

static void *count_interruptions(void *unused) {
  long count = 0;
  int word = 0;
  for (is_looping = 1; !handled;) count += syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 1, NULL) && errno == EINTR;
  return (void *)count;
}

/* Returns how often a call that should restart failed, while two threads could take each signal. */
long compete_for_signals(long rounds) {
  pthread_t thread;
  void *count;
  signal(SIGUSR1, clobber);
  pthread_create(&thread, NULL, count_interruptions, NULL);
  while (!is_looping) sched_yield();
  while (rounds--) kill(getpid(), SIGUSR1);
  handled = 1;
  pthread_join(thread, &count);
  return (long)count;
}

/* Returns whether a wait let in a signal that is blocked before and after. */
long wait_with_a_mask(long selects) {
  sigset_t none, all;
  sigemptyset(&none), sigfillset(&all);
  signal(SIGUSR1, clobber);
  sigprocmask(SIG_BLOCK, &all, NULL);
  raise(SIGUSR1);
  long result = selects ? pselect(0, NULL, NULL, NULL, NULL, &none) : ppoll(NULL, 0, NULL, &none);
  sigprocmask(SIG_BLOCK, NULL, &all);
  return result == -1 && errno == EINTR && sigismember(&all, SIGUSR1);
}
