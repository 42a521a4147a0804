/* Calls that interleave on one thread, because a host function switches to another coroutine. */
#include "host.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK = 64 << 10 };

struct task {
  ucontext_t context;
  void *stack;
  sfi_domain *domain;
  const char *function;
  uint64_t callback, argument, result;
  sfi_status status;
  bool is_done;
};

static ucontext_t scheduler;
static struct task *running;

static void run_task(void) {
  struct task *task = running;
  sfi_function found = function(task->function);
  task->status = sfi_call(task->domain, &found, (uint64_t[]){task->callback, task->argument}, 2, &task->result);
  task->is_done = true;
}

static void step(struct task *task) {
  running = task;
  CHECK(swapcontext(&scheduler, &task->context) == 0);
}

static void yield(void) { CHECK(swapcontext(&running->context, &scheduler) == 0); }

HOST_FUNCTION(yields) {
  yield();
  results->integer[0] = arguments->integer[0];
  return SFI_OK;
}

static void put_on_stack(struct task *task, void *stack, size_t size) {
  getcontext(&task->context);
  task->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
  task->context.uc_link = &scheduler;
  makecontext(&task->context, run_task, 0);
}

static void prepare(struct task *task, sfi_domain *domain, const char *name, uint64_t callback, long argument) {
  *task = (struct task){.domain = domain, .function = name, .callback = callback, .argument = argument};
  task->stack = mmap(NULL, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  put_on_stack(task, task->stack, STACK);
}

/* Runs the task up to its first yield. */
static void start(struct task *task, sfi_domain *domain, const char *name, sfi_host_function function, long argument) {
  prepare(task, domain, name, callback(domain, function, NULL), argument);
  step(task);
}

static void finish(struct task *task) {
  while (!task->is_done) step(task);
  munmap(task->stack, STACK);
}

/* Far more tasks than may nest on a coroutine's stack, each at another depth of its domain's, in a shuffled order. */
static void interleave(int domain_count, sfi_config *(*configure)(void)) {
  static struct task tasks[40];
  sfi_domain *domains[domain_count];
  for (int i = 0; i < domain_count; i++) domains[i] = new_domain(configure());
  for (int i = 0; i < COUNT(tasks); i++) start(&tasks[i], domains[i % domain_count], "sum_of_visits", yields, 1 + i % 7);
  unsigned seed = 1;
  for (int left = COUNT(tasks); left;) {
    struct task *task = &tasks[rand_r(&seed) % COUNT(tasks)];
    if (task->is_done) continue;
    step(task);
    left -= task->is_done;
  }
  for (int i = 0; i < COUNT(tasks); i++) {
    OK(tasks[i].status);
    CHECK(tasks[i].result == tasks[i].argument * (tasks[i].argument + 1));
  }
  for (int i = 0; i < domain_count; i++) {
    CHECK(call(domains[i], "add", 1, 2) == 3);
    OK(sfi_domain_free(domains[i]));
  }
}

static sfi_config *plain(void) { return NULL; }
static sfi_config *timed(void) { return with_timeout(600); }

static sfi_config *blocking(void) {
  sfi_config *config = sfi_config_new();
  sfi_config_block_signals(config);
  return config;
}

static bool is_blocked(int signal) {
  sigset_t set;
  pthread_sigmask(SIG_BLOCK, NULL, &set);
  return sigismember(&set, signal);
}

TEST(calls_of_different_domains_interleave) { interleave(40, plain), interleave(40, timed); }

TEST(calls_of_one_domain_interleave) { interleave(1, plain), interleave(3, timed); }

static void try_every_order(char *stacks, size_t size) {
  sfi_domain *domain = new_domain(NULL);
  uint64_t visit = callback(domain, yields, NULL);
  for (int order = 0; order < 3 * 3 * 3 * 3 * 3; order++) {
    struct task tasks[3];
    for (int i = 0; i < 3; i++) {
      tasks[i] = (struct task){.domain = domain, .function = "sum_of_visits", .callback = visit, .argument = 2 + i};
      put_on_stack(&tasks[i], stacks + i * size, size);
    }
    for (int turn = 0, rest = order; turn < 60; turn++, rest /= 3) {
      struct task *task = &tasks[(turn < 5 ? rest : turn) % 3];
      if (!task->is_done) step(task);
    }
    for (int i = 0; i < 3; i++) CHECK(tasks[i].is_done && tasks[i].status == SFI_OK && tasks[i].result == (2 + i) * (3 + i));
  }
  OK(sfi_domain_free(domain));
}

TEST(stacks_may_be_local_arrays_or_close_together) {
  char local[3 * STACK];
  static char small[3 * (11 << 10)];
  try_every_order(local, STACK), try_every_order(small, sizeof small / 3);
}

HOST_FUNCTION(calls_back_from_a_large_frame) {
  volatile char frame[STACK];
  frame[0] = 1;
  results->integer[0] = call(domain, "add", arguments->integer[0], frame[0]) - 1;
  return SFI_OK;
}

TEST(a_call_may_nest_far_down_the_stack) {
  sfi_domain *domain = new_domain(NULL);
  for (int round = 0; round < 2; round++) {
    CHECK(call(domain, "sum_of_visits", callback(domain, calls_back_from_a_large_frame, NULL), 5) == 5 * 6);
    OK(sfi_domain_reset(domain));
  }
}

TEST(calls_that_block_signals_interleave) {
  interleave(3, blocking);
  CHECK(!is_blocked(SIGUSR1));
}

static void *expect_add(void *domain) { return (void *)(long)try_call(domain, "add", 1, 2); }

static sfi_status from_another_thread(sfi_domain *domain) {
  pthread_t thread;
  void *status;
  CHECK(pthread_create(&thread, NULL, expect_add, domain) == 0 && pthread_join(thread, &status) == 0);
  return (long)status;
}

TEST(the_domain_is_this_thread_s_until_its_last_call_ends) {
  sfi_domain *domain = new_domain(NULL);
  /* The second time, the lock is biased to this thread. */
  for (int round = 0; round < 2; round++) {
    struct task first, second;
    start(&first, domain, "apply", yields, 1);
    start(&second, domain, "apply", yields, 2);
    finish(&first);
    CHECK(from_another_thread(domain) == SFI_BUSY && sfi_domain_reset(domain) == SFI_BUSY);
    CHECK(call(domain, "add", 1, 2) == 3);
    finish(&second);
    CHECK(first.result == 2 && second.result == 3);
    OK(from_another_thread(domain));
    for (int i = 0; i < 600; i++) call(domain, "add", 1, 2);
  }
}

TEST(each_call_keeps_its_own_time_limit) {
  struct task hasty, patient, endless;
  start(&hasty, new_domain(with_timeout(0.2)), "apply", yields, 1);
  usleep(250000);
  start(&patient, new_domain(NULL), "sum_of_visits", yields, 3);
  start(&endless, new_domain(with_timeout(0.2)), "apply_then_spin", yields, 1);
  finish(&patient);
  OK(patient.status);
  finish(&hasty), finish(&endless);
  CHECK(hasty.status == SFI_TIMEOUT && endless.status == SFI_TIMEOUT);
}

static sfi_domain *other;

HOST_FUNCTION(yields_then_calls_on) {
  yield();
  return try_call(other, "spin", 0, 0);
}

TEST(a_time_limit_covers_what_is_nested_after_a_switch) {
  struct task outer, bystander;
  other = new_domain(NULL);
  start(&outer, new_domain(with_timeout(0.2)), "apply", yields_then_calls_on, 1);
  start(&bystander, new_domain(NULL), "apply", yields, 1);
  finish(&outer), finish(&bystander);
  CHECK(outer.status != SFI_OK && sfi_needs_reset(other));
  OK(bystander.status);
}

TEST(a_waiting_call_can_be_cancelled_and_the_others_go_on) {
  sfi_domain *domain = new_domain(NULL);
  sfi_canceller *canceller;
  struct task doomed, bystander;
  OK(sfi_canceller_new(domain, &canceller));
  start(&doomed, domain, "apply_then_spin", yields, 1);
  start(&bystander, new_domain(timed()), "sum_of_visits", yields, 2);
  CHECK(sfi_cancel(canceller));
  finish(&bystander), finish(&doomed);
  CHECK(bystander.status == SFI_OK && doomed.status == SFI_CANCELLED && !sfi_cancel(canceller));
}

TEST(a_fault_ends_the_calls_of_its_own_domain) {
  sfi_domain *domain = new_domain(NULL);
  struct task same, bystander;
  start(&same, domain, "apply", yields, 1);
  start(&bystander, new_domain(NULL), "apply", yields, 1);
  CHECK(try_call(domain, "apply", 16, 0) == SFI_FAULT);
  finish(&same), finish(&bystander);
  CHECK(same.status == SFI_FAULT && bystander.status == SFI_OK);
  OK(sfi_domain_reset(domain));
}

static void others_work(void) {
  sfi_domain *domain = new_domain(with_timeout(0.2));
  CHECK(try_call(domain, "apply", 16, 0) == SFI_FAULT);
  IN_TIME(sfi_domain_reset(domain));
  CHECK(try_call(domain, "spin", 0, 0) == SFI_TIMEOUT);
  OK(sfi_domain_free(domain));
  interleave(2, plain);
}

static void recover(sfi_domain *domain) {
  CHECK(sfi_domain_reset(domain) == SFI_BUSY);
  OK(sfi_abandon(domain));
  CHECK(try_call(domain, "add", 1, 2) == SFI_NEEDS_RESET);
  IN_TIME(sfi_domain_reset(domain));
  IN_TIME(from_another_thread(domain));
  OK(sfi_domain_free(domain));
}

TEST(a_coroutine_may_be_freed_in_mid_call) {
  struct task lost;
  start(&lost, new_domain(with_timeout(0.2)), "apply", yields, 1);
  munmap(lost.stack, STACK);
  others_work();
  recover(lost.domain);
  others_work();
}

static jmp_buf landing;

HOST_FUNCTION(jumps_out) { longjmp(landing, 1); }

TEST(a_host_function_may_be_left_by_longjmp) {
  sfi_domain *domain = new_domain(timed());
  if (!setjmp(landing)) CHECK(!call(domain, "apply", callback(domain, jumps_out, NULL), 0));
  CHECK(call(domain, "add", 1, 2) == 3);
  others_work();
  recover(domain);
}

static void *leave_a_call_behind(void *domain) {
  static struct task lost;
  start(&lost, domain, "apply", yields, 1);
  return NULL;
}

TEST(a_thread_may_end_with_a_call_waiting) {
  sfi_domain *domain = new_domain(NULL);
  on_threads(1, leave_a_call_behind, domain);
  recover(domain);
}

static sfi_status yields_in_wrapper(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  yield();
  OK(sfi_crossing_proceed(crossing));
  yield();
  return sfi_crossing_answer(crossing, crossing->results.integer[0] + 10);
}

TEST(wrappers_and_links_interleave) {
  sfi_domain *client = new_domain(NULL), *server = new_domain(NULL);
  sfi_function apply = function("apply");
  sfi_target *link;
  uint64_t linked;
  OK(sfi_target_link(server, &apply, NULL, &link));
  OK(sfi_target_with_constant(link, callback(server, yields, NULL)));
  OK(sfi_add_target(client, link, &linked));
  OK(sfi_wrap(server, SFI_CALLBACKS, NULL, yields_in_wrapper, NULL, NULL));
  for (int i = 0; i < 600; i++) call(server, "add", 1, 2);
  struct task tasks[3];
  for (int i = 0; i < COUNT(tasks); i++) {
    prepare(&tasks[i], client, "apply", linked, i);
    step(&tasks[i]);
  }
  for (int i = 0; i < COUNT(tasks); i++) {
    finish(&tasks[i]);
    CHECK(tasks[i].status == SFI_OK && tasks[i].result == i + 12);
  }
  OK(from_another_thread(client));
  OK(from_another_thread(server));
}

static struct task latecomer;

static sfi_status lets_another_call_start(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  if (!latecomer.stack) start(&latecomer, domain, "apply", yields, 1);
  return sfi_crossing_answer(crossing, 1);
}

TEST(a_call_that_starts_during_the_last_flush_keeps_the_domain_open) {
  sfi_domain *domain = new_domain(NULL);
  uint64_t text;
  OK(sfi_allocate(domain, 2, &text));
  OK(sfi_write(domain, text, "x", 2));
  call(domain, "say", text, 0);
  OK(sfi_wrap(domain, SFI_SYSCALLS, "write", lets_another_call_start, NULL, NULL));
  CHECK(sfi_domain_close(domain) == SFI_BUSY && latecomer.stack && !latecomer.is_done);
  CHECK(sfi_domain_free(domain) == SFI_BUSY);
  finish(&latecomer);
  OK(sfi_domain_close(domain));
  OK(sfi_domain_free(domain));
}
