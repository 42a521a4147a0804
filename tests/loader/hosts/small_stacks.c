/* The loader on a stack with little room: a small thread's, and a coroutine's. */
#include "host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

/* What docs/hosts.md says that the loader needs. */
#define ROOM (10 << 10)

static sfi_domain *domain;
static const char *failure;

#define EXPECT(condition) (failure = failure || (condition) ? failure : #condition)

static int64_t system_call(long number, uint64_t a, uint64_t b, uint64_t c) {
  sfi_function raw = function("raw_syscall");
  uint64_t result = -1;
  EXPECT(sfi_call(domain, &raw, (uint64_t[]){number, a, b, c}, 4, &result) == SFI_OK);
  return result;
}

static uint64_t text(const char *string) {
  uint64_t address = 0;
  EXPECT(sfi_allocate(domain, 256, &address) == SFI_OK);
  EXPECT(sfi_write(domain, address, string, strlen(string) + 1) == SFI_OK);
  return address;
}

static void use_the_domain(void) {
  EXPECT(try_call(domain, "churn", 1, 0) == SFI_OK);
  EXPECT(system_call(SYS_mkdir, text("a"), 0700, 0) == 0 && system_call(SYS_mkdir, text("a/b"), 0700, 0) == 0);
  EXPECT(system_call(SYS_symlink, text(".."), text("a/b/link"), 0) == 0);
  EXPECT(system_call(SYS_rename, text("a/b"), text("b"), 0) == 0);
  EXPECT(system_call(SYS_chdir, text("b"), 0, 0) == 0);
  EXPECT(system_call(SYS_open, text("."), O_RDONLY, 0) >= 0);
  int64_t file = system_call(SYS_open, text("file"), O_RDWR | O_CREAT, 0600);
  EXPECT(system_call(SYS_write, file, text("x"), 1) == 1 && system_call(SYS_fstat, file, text(""), 0) == 0);
  EXPECT(system_call(SYS_close, file, 0, 0) == 0 && system_call(SYS_uname, text("") & -4096, 0, 0) == 0);
  const char *faults[] = {"store_from_caller", "recurse", "aborts", "illegal", "divide"};
  for (size_t i = 0; i < COUNT(faults); i++) {
    EXPECT(sfi_domain_reset(domain) == SFI_OK);
    EXPECT(try_call(domain, faults[i], 16, 0) == SFI_FAULT);
    EXPECT(strstr(sfi_last_error(), " in ") && sfi_last_fault()->frame_count > 0);
  }
}

static void start(void) {
  sfi_config *config = sfi_config_new();
  EXPECT(sfi_config_directory(config, ".", true) == SFI_OK);
  EXPECT(sfi_domain_new(module, config, &domain) == SFI_OK);
}

static void on_coroutine(void (*body)(void), size_t size) {
  static ucontext_t outside, inside;
  size_t guard = 1 << 20;
  char *stack = mmap(NULL, guard + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mprotect(stack + guard, size, PROT_READ | PROT_WRITE) == 0 && getcontext(&inside) == 0);
  inside.uc_stack = (stack_t){.ss_sp = stack + guard, .ss_size = size};
  inside.uc_link = &outside;
  makecontext(&inside, body, 0);
  CHECK(swapcontext(&outside, &inside) == 0);
  if (failure) fprintf(stderr, "%s\n", failure);
  CHECK(!failure);
}

TEST(a_coroutine) {
  start();
  on_coroutine(use_the_domain, ROOM);
}

static void *run_on_thread(void *body) { return ((void (*)(void))body)(), NULL; }

static void on_thread(void (*body)(void), size_t size) {
  pthread_attr_t attributes;
  pthread_t thread;
  CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, size));
  CHECK(!pthread_create(&thread, &attributes, run_on_thread, body) && !pthread_join(thread, NULL));
  if (failure) fprintf(stderr, "%s\n", failure);
  CHECK(!failure);
}

static void load(void) { EXPECT(sfi_module_open(module_path, SFI_PROTECT_ALL, &module) == SFI_OK); }

TEST(small_threads) {
  on_thread(load, 16 << 10);
  on_thread(start, 32 << 10);
  on_thread(use_the_domain, 32 << 10);
}

static char *coroutine_s_frame;

static sfi_status note_stack(void *data) {
  EXPECT((size_t)(coroutine_s_frame - (char *)__builtin_frame_address(0)) < 2 * ROOM);
  return SFI_HOST_ERROR;
}

static void sleep_in_the_domain(void) {
  coroutine_s_frame = __builtin_frame_address(0);
  EXPECT(try_call(domain, "sleeps", 1 << 30, 0) == SFI_HOST_ERROR);
}

static sfi_status poll_once_started(void *data) { return coroutine_s_frame ? note_stack(data) : SFI_OK; }

TEST(a_poll_stays_on_the_host_s_stack) {
  sfi_config *config = sfi_config_new();
  sfi_config_poll(config, poll_once_started, NULL);
  domain = new_domain(config);
  on_coroutine(sleep_in_the_domain, 2 * ROOM);
}
