/* Sharing signals, threads and forks with a host. */
#include "host.h"

#include <errno.h>
#include <setjmp.h>
#include <sys/personality.h>

static atomic_long handled, handled_in_domain;
static atomic_bool done;
static uint64_t base;

static void on_storm(int signal) {
  handled++;
  handled_in_domain += (uint64_t)__builtin_frame_address(0) >> 32 == base >> 32;
}

static void handle_storm(int flags) { sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_storm, .sa_flags = flags}, NULL); }

/* The C library's own, which the loader does not define again. */
int __sigaction(int, const struct sigaction *, struct sigaction *);

static void handle_storm_unseen(void) { __sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_storm}, NULL); }

static void *send_storm(void *thread) {
  while (!done) pthread_kill(*(pthread_t *)thread, SIGUSR1), usleep(20);
  return NULL;
}

HOST_FUNCTION(doubles) { return results->integer[0] = 2 * arguments->integer[0], SFI_OK; }

/* Calls, callbacks, system calls and faults all give the right answers. */
static void weather(sfi_domain *domain) {
  uint64_t expected = call(domain, "churn", 200, 0);
  OK(sfi_base(domain, &base));
  pthread_t self = pthread_self(), sender;
  done = false;
  handled = 0;
  pthread_create(&sender, NULL, send_storm, &self);
  while (handled < 2000) {
    CHECK(call(domain, "churn", 200, 0) == expected);
    uint64_t pointer = callback(domain, doubles, NULL);
    for (uint64_t i = 0; i < 100; i++) {
      CHECK(call(domain, "apply", pointer, i) == 2 * i + 1);
      CHECK(call(domain, "syscall_keeps_state", 0, 0) == 1);
    }
    call(domain, "sleeps", 10, 0);
    CHECK(try_call(domain, "divide", 1, 0) == SFI_FAULT);
    OK(sfi_domain_reset(domain));
  }
  done = true;
  pthread_join(sender, NULL);
}

TEST(a_storm_with_sa_onstack) {
  sfi_domain *domain = new_domain(NULL);
  handle_storm(SA_ONSTACK);
  weather(domain);
  CHECK(handled_in_domain == 0);
}

TEST(a_storm_without_sa_onstack) {
  handle_storm(0);
  weather(new_domain(NULL));
  CHECK(handled_in_domain == 0);
}

TEST(a_storm_for_a_late_handler) {
  sfi_domain *domain = new_domain(NULL);
  handle_storm(0);
  weather(domain);
  CHECK(handled_in_domain == 0);
}

TEST(a_storm_for_a_late_handler_from_signal) {
  sfi_domain *domain = new_domain(NULL);
  CHECK(signal(SIGUSR1, on_storm) == SIG_DFL);
  weather(domain);
  CHECK(handled_in_domain == 0);
}

TEST(a_storm_for_an_unseen_handler_that_is_claimed) {
  sfi_domain *domain = new_domain(NULL);
  handle_storm_unseen();
  OK(sfi_claim_signals());
  weather(domain);
  CHECK(handled_in_domain == 0);
}

TEST(a_storm_for_an_unseen_handler_that_is_held_back) {
  sfi_config *config = sfi_config_new();
  sfi_config_block_signals(config);
  sfi_domain *domain = new_domain(config);
  handle_storm_unseen();
  weather(domain);
  CHECK(handled_in_domain == 0);
}

/* The answers are still right, and this shows that the tests above can see such a handler. */
TEST(a_storm_for_an_unseen_handler_that_nobody_announced) {
  sfi_domain *domain = new_domain(NULL);
  handle_storm_unseen();
  for (int storms = 0; handled_in_domain == 0; storms++) CHECK(storms < 100), weather(domain);
}

static int flags_of(int signal) {
  struct sigaction action;
  CHECK(sigaction(signal, NULL, &action) == 0);
  return action.sa_flags & (SA_ONSTACK | SA_RESTART | SA_RESETHAND | SA_NODEFER);
}

TEST(the_watchdog_finds_an_unseen_handler) {
  sfi_domain *domain = new_domain(with_timeout(0.5));
  handle_storm_unseen();
  CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT && flags_of(SIGUSR1) == SA_ONSTACK);
}

static sfi_domain *trusting_domain(double seconds) {
  sfi_config *config = with_timeout(seconds);
  sfi_config_trust_signal_handlers(config);
  return new_domain(config);
}

/* Calls for long enough that the watchdog ticks, and says whether it found a handler. */
static bool finds_an_unseen_handler(sfi_domain *domain, int rounds) {
  handle_storm_unseen();
  while (rounds-- && !flags_of(SIGUSR1)) call(domain, "churn", 1, 0), usleep(1000);
  return flags_of(SIGUSR1) == SA_ONSTACK;
}

TEST(the_watchdog_stops_looking_only_while_every_domain_trusts_the_handlers) {
  sfi_domain *domain = trusting_domain(1000);
  if (!sfi_module_has_threads(module)) {
    /* A watchdog looks as it starts, which a stall of a second would make it do again. */
    for (int tries = 0; finds_an_unseen_handler(domain, 50); tries++) CHECK(tries < 5);
    new_domain(NULL);
  }
  CHECK(finds_an_unseen_handler(domain, 50000));
}

TEST(a_time_limit_holds_even_if_trust_in_the_handlers_was_misplaced) {
  sfi_domain *domain = trusting_domain(0.5);
  __sigaction(SIGURG, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
  CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

TEST(the_interposed_functions_keep_their_meanings) {
  CHECK(signal(SIGUSR1, on_storm) == SIG_DFL && flags_of(SIGUSR1) == SA_RESTART);
  new_domain(NULL);
  CHECK(siginterrupt(SIGUSR1, 1) == 0 && flags_of(SIGUSR1) == SA_ONSTACK);
  CHECK(signal(SIGUSR1, on_storm) == on_storm && flags_of(SIGUSR1) == SA_ONSTACK);
  CHECK(siginterrupt(SIGUSR1, 0) == 0 && flags_of(SIGUSR1) == (SA_ONSTACK | SA_RESTART));
  CHECK(__sysv_signal(SIGUSR1, on_storm) == on_storm);
  CHECK(flags_of(SIGUSR1) == (int)(SA_ONSTACK | SA_RESETHAND | SA_NODEFER));
  CHECK(signal(SIGFPE, on_storm) == SIG_DFL && signal(SIGFPE, SIG_DFL) == on_storm);
  const int invalid[] = {-1, 0, SIGKILL, 32, 65};
  for (size_t i = 0; i < COUNT(invalid); i++) CHECK(signal(invalid[i], on_storm) == SIG_ERR && errno == EINVAL);
  sigset_t all;
  memset(&all, 0xff, sizeof all);
  CHECK(pthread_sigmask(-1, &all, NULL) == EINVAL && sigprocmask(-1, &all, NULL) == -1);
  CHECK(sigprocmask(SIG_SETMASK, &all, NULL) == 0 && pthread_sigmask(SIG_BLOCK, NULL, &all) == 0);
  CHECK(sigismember(&all, SIGUSR1) && !(*(uint64_t *)&all >> 31 & 3));
}

TEST(a_late_fault_handler_gets_only_the_host_signals) {
  sfi_domain *domain = new_domain(NULL);
  __sysv_signal(SIGFPE, on_storm);
  for (int round = 0; round < 2; round++) {
    CHECK(try_call(domain, "divide", 1, 0) == SFI_FAULT && handled == round);
    OK(sfi_domain_reset(domain));
    /* This uses the handler up. */
    if (round == 0) raise(SIGFPE);
  }
}

TEST(a_thread_may_block_signals_after_its_first_call) {
  sfi_domain *domain = new_domain(NULL);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT);
}

TEST(a_thread_may_lose_its_signal_stack) {
  sfi_domain *domain = new_domain(NULL);
  CHECK(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0);
  CHECK(try_call(domain, "recurse", 0, 0) == SFI_FAULT);
}

TEST(a_storm_while_the_stack_is_unmapped) {
  handle_storm(0);
  pthread_t self = pthread_self(), sender;
  pthread_create(&sender, NULL, send_storm, &self);
  for (long during = 0; during < 10;) {
    sfi_domain *domain = new_domain(with_timeout(0.5));
    long before = handled;
    CHECK(try_call(domain, "spin_with_stack", 64, 0) == SFI_TIMEOUT);
    during += handled - before;
  }
  done = true;
  pthread_join(sender, NULL);
}

static sigjmp_buf recovery;
static struct sigaction displaced;
static volatile int first_saw, second_saw;

static void first_handler(int signal, siginfo_t *info, void *context) {
  CHECK(info->si_addr == (void *)24);
  first_saw++;
  siglongjmp(recovery, 1);
}

static void second_handler(int signal, siginfo_t *info, void *context) {
  second_saw++;
  displaced.sa_sigaction(signal, info, context);
}

static void fault_in_host(void) {
  volatile long address = 24;
  if (!sigsetjmp(recovery, 1)) *(volatile char *)address = 0;
}

HOST_FUNCTION(faults_in_host) { return fault_in_host(), SFI_OK; }

TEST(the_host_faults_reach_its_handlers) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = first_handler, .sa_flags = SA_SIGINFO}, NULL);
  sfi_domain *domain = new_domain(NULL);
  fault_in_host();
  call(domain, "apply", callback(domain, faults_in_host, NULL), 0);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT && first_saw == 2);

  __sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = second_handler, .sa_flags = SA_SIGINFO}, &displaced);
  CHECK(try_call(new_domain(NULL), "store", 0, 0) == SFI_FAULT && second_saw == 0);
  fault_in_host();
  CHECK(first_saw == 3 && second_saw == 1);
}

TEST(a_late_handler_chains_to_the_host_handler_before_it) {
  sfi_domain *domain = new_domain(NULL);
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = first_handler, .sa_flags = SA_SIGINFO}, NULL);
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = second_handler, .sa_flags = SA_SIGINFO}, &displaced);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT && displaced.sa_sigaction == first_handler);
  fault_in_host();
  CHECK(first_saw == 1 && second_saw == 1);
}

TEST(a_host_with_no_handler_still_dies) {
  new_domain(NULL);
  for (int sent = 0; sent < 2; sent++) {
    int status;
    if (fork() == 0) sent ? (void)raise(SIGSEGV) : fault_in_host(), _exit(0);
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
  }
}

static void *call_with_all_blocked(void *domain) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT);
  CHECK(try_call(new_domain(with_timeout(0.5)), "spin", 0, 0) == SFI_TIMEOUT);
  pthread_sigmask(SIG_BLOCK, NULL, &all);
  CHECK(sigismember(&all, SIGSEGV) && sigismember(&all, SIGURG));
  return NULL;
}

TEST(a_thread_that_blocks_every_signal) { on_threads(1, call_with_all_blocked, new_domain(NULL)); }

static sfi_domain *idle;
static volatile sfi_status from_handler;
static void calls_a_domain(int signal) { from_handler = try_call(idle, "add", 1, 2); }

TEST(a_signal_handler_cannot_call_in) {
  signal(SIGUSR1, calls_a_domain);
  idle = new_domain(NULL);
  raise(SIGUSR1);
  CHECK(from_handler == SFI_INVALID);
}

static void wait_for_success(void) {
  int status;
  CHECK(wait(&status) > 0 && status == 0);
}

static pid_t child = -1;

HOST_FUNCTION(forks_once) {
  if (child == -1) child = fork();
  return SFI_OK;
}

TEST(a_forked_child_has_its_own_domains_and_time_limits) {
  sfi_domain *domain = new_domain(with_timeout(0.5));
  CHECK(call(domain, "increment", 0, 0) == 8);
  if (fork() == 0) {
    CHECK(call(domain, "increment", 0, 0) == 9);
    CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT);
    CHECK(try_call(new_domain(NULL), "store", 0, 0) == SFI_FAULT);
    _exit(0);
  }
  wait_for_success();
  CHECK(call(domain, "increment", 0, 0) == 9);

  CHECK(try_call(domain, "apply_for_ever", callback(domain, forks_once, NULL), 0) == SFI_TIMEOUT);
  if (child == 0) _exit(0);
  wait_for_success();
}

static void *make_domains(void *unused) {
  while (!done) OK(sfi_domain_free(new_domain(with_timeout(60))));
  return NULL;
}

TEST(a_fork_while_another_thread_makes_domains) {
  pthread_t maker;
  OK(sfi_domain_free(new_domain(NULL)));
  pthread_create(&maker, NULL, make_domains, NULL);
  for (int i = 0; i < 100; i++) {
    if (fork() == 0) _exit(call(new_domain(with_timeout(60)), "add", 1, -1));
    wait_for_success();
  }
  done = true;
  pthread_join(maker, NULL);
}

TEST(the_watchdog_comes_back_after_a_rest) {
  sfi_domain *domain = new_domain(with_timeout(0.5));
  usleep(1500000);
  CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT);
}

TEST(a_time_limit_survives_the_loss_of_its_signal) {
  sfi_domain *domain = new_domain(with_timeout(0.5));
  __sigaction(SIGURG, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
  CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT);
}

HOST_FUNCTION(sleeps_past_the_limit) { return usleep(700000) == 0 ? SFI_OK : SFI_SYSTEM_ERROR; }

TEST(a_time_limit_does_not_disturb_a_host_function) {
  sfi_domain *domain = new_domain(with_timeout(0.5));
  CHECK(try_call(domain, "apply_for_ever", callback(domain, sleeps_past_the_limit, NULL), 0) == SFI_TIMEOUT);
}

TEST(read_implies_exec_is_refused) {
  sfi_domain *domain;
  CHECK(personality(READ_IMPLIES_EXEC) != -1);
  CHECK(sfi_domain_new(module, NULL, &domain) == SFI_INVALID && strstr(sfi_last_error(), "READ_IMPLIES_EXEC"));
}
