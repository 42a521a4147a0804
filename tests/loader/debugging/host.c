/* Runs one scene on guest.c, for gdb or perf to watch. Usage: host MODULE SCENE */
#include <pthread.h>
#include <sfi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static sfi_module *module;
static sfi_domain *domain;
static uint64_t callback;

static void check(sfi_status status) {
  if (status) printf("error: %s\n", sfi_last_error()), exit(1);
}

static uint64_t call(const char *name, uint64_t first, uint64_t second) {
  sfi_function function;
  uint64_t result;
  check(sfi_module_function(module, name, &function));
  check(sfi_call(domain, &function, (uint64_t[]){first, second}, 2, &result));
  return result;
}

static sfi_status descend(sfi_domain *caller, void *data, const sfi_arguments *arguments,
                          uint64_t stack, sfi_results *results) {
  uint64_t depth = arguments->integer[0];
  results->integer[0] = depth ? call("visit", callback, depth - 1) : call("measure", 3, 4);
  return SFI_OK;
}

static void *nest(void *unused) {
  check(sfi_add_callback(domain, descend, NULL, &callback));
  printf("result %lu\n", call("visit", callback, 1));
  return NULL;
}

static sfi_verdict on_system_call(void *data, const sfi_syscall *request, sfi_memory *memory,
                                  uint64_t *value) {
  return SFI_PASS;
}

static void open_from_memory(const char *path) {
  static char bytes[16 << 20];
  size_t size = fread(bytes, 1, sizeof bytes, fopen(path, "rb"));
  check(sfi_module_from_bytes("embedded", bytes, size, SFI_PROTECT_ALL, &module));
}

/* By the clock that perf samples, so that any processor gives as many samples. */
static void spend(long milliseconds, const char *name, uint64_t argument, int calls) {
  sfi_function function;
  check(sfi_module_function(module, name, &function));
  for (clock_t end = clock() + milliseconds * CLOCKS_PER_SEC / 1000; clock() < end;)
    for (int i = 0; i < calls; i++) check(sfi_call(domain, &function, &argument, 1, NULL));
}

#define IS(scene) (strcmp(argv[2], scene) == 0)

int main(int argc, char **argv) {
  int marker = 1234;
  setlinebuf(stdout);
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  sfi_config *config = sfi_config_new();
  if (IS("hook")) sfi_config_hook(config, on_system_call, NULL);
  if (IS("zero")) sfi_config_at_address_zero(config);
  if (IS("memory"))
    open_from_memory(argv[1]);
  else
    check(sfi_module_open(argv[1], SFI_PROTECT_WRITES, &module));
  check(sfi_domain_new(module, config, &domain));

  if (IS("nest")) {
    nest(NULL);
  } else if (IS("thread")) {
    pthread_t thread;
    pthread_create(&thread, NULL, nest, NULL);
    pthread_join(thread, NULL);
  } else if (IS("hook")) {
    call("nap", 0, 0);
  } else if (IS("format")) {
    for (int round = 0; round < 5000; round++) call("format", round, 0);
    check(sfi_domain_reset(domain));
    printf("result %lu\n", call("format", 100, 0));
  } else if (IS("crash")) {
    call("crash", 0, 0);
  } else if (IS("several")) {
    sfi_domain *first = domain;
    check(sfi_domain_new(module, config, &domain));
    check(sfi_domain_free(first));
    call("measure", 1, 2);
    check(sfi_domain_free(domain));
    check(sfi_domain_new(module, config, &domain));
    printf("result %lu\n", call("measure", 5, 6));
  } else if (IS("wait")) {
    puts("ready");
    for (;;) call("measure", 3, 4), call("nap", 1, 0);
  } else if (IS("link")) {
    sfi_domain *callee;
    sfi_function measure;
    sfi_target *target;
    check(sfi_domain_new(module, config, &callee));
    check(sfi_module_function(module, "measure", &measure));
    check(sfi_target_link(callee, &measure, NULL, &target));
    check(sfi_add_target(domain, target, &callback));
    for (long round = 0;; round++) {
      if (round == 1000) puts("ready"); /* by now the call is a direct one */
      call("visit", callback, 7);
    }
  } else if (IS("busy")) {
    puts("ready");
    for (;;) call("spin_long", 1000000, 0);
  } else if (IS("spin")) {
    spend(400, "spin_long", 1000000, 1);
    call("format", 1, 0);
    check(sfi_domain_new(module, config, &domain));
    spend(100, "spin_short", 1000000, 1);
    spend(200, "nothing", 0, 10000);
  } else {
    printf("result %lu\n", call("measure", 3, 4));
  }
  return marker != 1234;
}
