/* The C API, used as it is meant to be and as it is not. */
#include "host.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/syscall.h>
#include <ucontext.h>

static long guest_syscall(sfi_domain *domain, long which, long a, long b, long c) {
  sfi_function raw = function("raw_syscall");
  uint64_t result;
  OK(sfi_call(domain, &raw, (uint64_t[7]){which, a, b, c}, 7, &result));
  return result;
}

static uint64_t text(sfi_domain *domain, const char *string) {
  uint64_t address;
  OK(sfi_allocate(domain, strlen(string) + 1, &address));
  OK(sfi_write(domain, address, string, strlen(string) + 1));
  return address;
}

TEST(memory_is_checked) {
  sfi_domain *domain = new_domain(NULL);
  uint64_t address = text(domain, "hello"), base, constant;
  char copy[6];
  const char *string;
  void *view;
  OK(sfi_read(domain, address, copy, 6));
  CHECK(strcmp(copy, "hello") == 0);
  OK(sfi_view_string(domain, address, 6, &string));
  CHECK(strcmp(string, "hello") == 0);
  CHECK(sfi_view_string(domain, address, 5, &string) == SFI_BAD_RANGE);
  CHECK(sfi_view(domain, address, -address + 1, false, &view) == SFI_BAD_RANGE);
  CHECK(sfi_view(domain, (uint64_t)copy, 1, false, &view) == SFI_BAD_RANGE);
  OK(sfi_base(domain, &base));
  CHECK(address >> 32 == base >> 32 && sfi_read(domain, base, copy, 1) == SFI_BAD_RANGE);
  OK(sfi_variable(domain, "constant", &constant));
  OK(sfi_view(domain, constant, 1, false, &view));
  CHECK(*(char *)view == 'c' && sfi_write(domain, constant, "x", 1) == SFI_BAD_RANGE);
  CHECK(sfi_read(domain, constant, NULL, 1) == SFI_INVALID && sfi_write(domain, constant, NULL, 1) == SFI_INVALID);
  CHECK(sfi_allocate(domain, 3ul << 30, &base) == SFI_OUT_OF_MEMORY);
  OK(sfi_free(domain, address));
  OK(sfi_flush(domain));
  OK(sfi_domain_free(domain));
}

TEST(files_are_granted_by_any_name_and_given_later) {
  sfi_config *config = sfi_config_new();
  OK(sfi_config_directory_as(config, "/usr/share/zoneinfo", "/zones", false));
  OK(sfi_config_file_as(config, module_path, "/self", false));
  OK(sfi_config_file(config, "/dev/full", true));
  OK(sfi_config_system(config));
  CHECK(sfi_config_directory_as(config, ".", "relative", false) == SFI_INVALID);
  sfi_domain *domain = new_domain(config);
  int ends[2], number;
  CHECK(pipe(ends) == 0);
  OK(sfi_add_file(domain, "/out", ends[1], &number));
  OK(sfi_add_bytes(domain, "/in", "bytes", 5, NULL));
  for (const char **path = (const char *[]){"/zones/UTC", "/self", "/dev/full", "/usr/lib", NULL}; *path; path++)
    CHECK(guest_syscall(domain, SYS_open, text(domain, *path), O_RDONLY, 0) >= 0);
  uint64_t buffer = text(domain, "/in");
  CHECK(guest_syscall(domain, SYS_read, guest_syscall(domain, SYS_open, buffer, O_RDONLY, 0), buffer, 3) == 3);
  CHECK(guest_syscall(domain, SYS_write, number, buffer, 3) == 3);
  OK(sfi_remove_file(domain, "/out"));
  CHECK(sfi_remove_file(domain, "/out") == SFI_INVALID && sfi_add_file(domain, "/out", -1, NULL) == SFI_SYSTEM_ERROR);
  char copy[200] = "";
  CHECK(close(ends[1]) == 0 && read(ends[0], copy, 9) == 3 && !strcmp(copy, "byt") && read(ends[0], copy, 9) == 0);
  CHECK(guest_syscall(domain, SYS_write, number, buffer, 3) == -EBADF);
  OK(sfi_refusals(domain, copy, sizeof copy));
  CHECK(strstr(copy, "EBADF"));
  OK(sfi_domain_close(domain));
  CHECK(try_call(domain, "add", 1, 2) == SFI_INVALID);
  OK(sfi_domain_free(domain));
}

TEST(errors_say_what_is_wrong) {
  sfi_module *other;
  sfi_function found;
  CHECK(sfi_module_open("/no/such.sfi", SFI_PROTECT_ALL, &other) == SFI_SYSTEM_ERROR);
  CHECK(strstr(sfi_last_error(), "/no/such.sfi") && !sfi_last_fault());
  CHECK(sfi_module_from_bytes("junk", "junk", 4, SFI_PROTECT_ALL, &other) == SFI_REJECTED);
  CHECK(sfi_module_function(module, "absent", &found) == SFI_NOT_FOUND && strstr(sfi_last_error(), "absent"));
  int status;
  CHECK(sfi_run(module, NULL, &status) == SFI_INVALID && strstr(sfi_last_error(), "library"));
  sfi_config *config = sfi_config_new();
  CHECK(sfi_config_timeout(config, -1) == SFI_INVALID);
  CHECK(sfi_config_descriptor(config, 3, -1) == SFI_SYSTEM_ERROR);
  sfi_config_free(config);
}

TEST(a_fault_is_described) {
  sfi_domain *domain = new_domain(NULL);
  uint64_t base;
  OK(sfi_base(domain, &base));
  CHECK(try_call(domain, "store_from_caller", 16, 0) == SFI_FAULT);
  const sfi_fault *fault = sfi_last_fault();
  CHECK(!strcmp(fault->kind, "wild access") && !strcmp(fault->access, "write"));
  CHECK(fault->has_address && fault->address == base + 16 && fault->signal == SIGSEGV && fault->exit_status == -1);
  CHECK(fault->frame_count == 2 && !strcmp(fault->frames[0].function, "store"));
  CHECK(strstr(fault->report, "store_from_caller"));
  CHECK(try_call(domain, "add", 1, 2) == SFI_NEEDS_RESET);
  sfi_function add = function("add");
  sfi_module_free(module);
  OK(sfi_domain_reset(domain));
  uint64_t sum;
  OK(sfi_call(domain, &add, (uint64_t[]){1, 2}, 2, &sum));
  CHECK(sum == 3);
}

HOST_FUNCTION(returns_mixed) {
  long big[3];
  OK(sfi_read(domain, stack, big, sizeof big));
  results->sse[0].f64[0] = arguments->sse[0].f64[0] * 2;
  results->integer[0] = arguments->integer[0] + big[2];
  return SFI_OK;
}

TEST(general_calls) {
  sfi_domain *domain = new_domain(NULL);
  sfi_function scale = function("scale"), third = function("third"), add;
  sfi_arguments arguments = {.integer = {3}, .sse = {{.f64 = {1.5}}, {.f32 = {0.25}}}};
  sfi_results results;
  OK(sfi_call_with(domain, &scale, &arguments, NULL, 0, 0, &results));
  CHECK(results.sse[0].f64[0] == 4.75);
  OK(sfi_call_with(domain, &third, &(sfi_arguments){.integer = {1}}, NULL, 0, 1, &results));
  long double value;
  memcpy(&value, results.x87[0], sizeof value);
  CHECK(value == 1 / 3.0L);
  CHECK(call(domain, "apply_general", callback(domain, returns_mixed, NULL), 0) == 314);
  OK(sfi_module_function_at(module, call(domain, "address_of_add", 0, 0), &add));
  OK(sfi_call_with(domain, &add, &(sfi_arguments){.integer = {1, 2}}, NULL, 0, 0, &results));
  CHECK(results.integer[0] == 3);
}

HOST_FUNCTION(fails) {
  CHECK(sfi_domain_reset(domain) == SFI_BUSY && sfi_domain_free(domain) == SFI_BUSY);
  return SFI_INVALID;
}

TEST(a_callback_can_end_the_call) {
  sfi_domain *domain = new_domain(NULL);
  uint64_t pointer = callback(domain, fails, NULL);
  CHECK(try_call(domain, "apply", pointer, 0) == SFI_HOST_ERROR);
  OK(sfi_domain_reset(domain));
  CHECK(sfi_remove_callback(domain, pointer) == SFI_INVALID);
}

static uint64_t itself;
static int too_deep;

HOST_FUNCTION(calls_again) {
  sfi_status status = try_call(domain, "apply", itself, 0);
  too_deep += status == SFI_TOO_DEEP;
  return status;
}

static void recurse_across(void) {
  sfi_domain *domain = new_domain(NULL);
  itself = callback(domain, calls_again, NULL);
  too_deep = 0;
  CHECK(try_call(domain, "apply", itself, 0) == SFI_HOST_ERROR && too_deep == 1);
}

TEST(endless_nesting_is_an_error) { recurse_across(); }

TEST(endless_nesting_on_a_coroutine_is_an_error) {
  ucontext_t caller, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = (stack_t){.ss_sp = malloc(256 << 10), .ss_size = 256 << 10};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, recurse_across, 0);
  swapcontext(&caller, &coroutine);
  CHECK(too_deep == 1);
}

static sfi_verdict hook(void *data, const sfi_syscall *call, sfi_memory *memory, uint64_t *value) {
  switch (call->number) {
    case SYS_getuid: return *value = 1234, SFI_ANSWER;
    case SYS_getgid: return *value = EROFS, SFI_REFUSE;
    case SYS_sync: return SFI_STOP;
    case SYS_unlink:
      memcpy(data, sfi_memory_view(memory, call->arguments[0], 5, false), 5);
      CHECK(!sfi_memory_view(memory, (uint64_t)data, 1, false));
  }
  return SFI_PASS;
}

static void keep_line(void *data, const char *line) { snprintf(data, 200, "%s", line); }

TEST(hooks_and_grants) {
  char seen[5], line[200];
  sfi_config *config = sfi_config_new();
  sfi_config_hook(config, hook, seen);
  sfi_config_trace(config, keep_line, line);
  sfi_config_memory_limit(config, 16 << 20);
  sfi_config_mapping_limit(config, 100);
  sfi_config_argument(config, "name");
  sfi_config_standard_streams(config);
  OK(sfi_config_env(config, "KEY", "value"));
  OK(sfi_config_directory(config, ".", false));
  sfi_domain *domain = new_domain(config);
  CHECK(guest_syscall(domain, SYS_getuid, 0, 0, 0) == 1234);
  CHECK(guest_syscall(domain, SYS_getgid, 0, 0, 0) == -EROFS);
  CHECK(guest_syscall(domain, SYS_unlink, text(domain, "file"), 0, 0) == -EROFS);
  CHECK(!strcmp(seen, "file") && strstr(line, "unlink(\"file\")") && strstr(line, "read-only"));
  CHECK(!strcmp((char *)call(domain, "environment", text(domain, "KEY"), 0), "value"));
  uint64_t address;
  CHECK(sfi_allocate(domain, 16 << 20, &address) == SFI_OUT_OF_MEMORY);
  CHECK(try_call(domain, "raw_syscall", SYS_sync, 0) == SFI_HOST_ERROR);
}

TEST(single_files_the_system_and_refusals) {
  sfi_config *config = sfi_config_new();
  OK(sfi_config_file(config, "/etc/passwd", false));
  OK(sfi_config_system(config));
  sfi_domain *domain = new_domain(config);
  CHECK(guest_syscall(domain, SYS_open, text(domain, "/etc/passwd"), O_RDONLY, 0) >= 0);
  CHECK(guest_syscall(domain, SYS_open, text(domain, "/usr/share"), O_RDONLY, 0) >= 0);
  CHECK(guest_syscall(domain, SYS_open, text(domain, "/etc/group"), O_RDONLY, 0) == -EACCES);
  char lines[300];
  OK(sfi_refusals(domain, lines, sizeof lines));
  CHECK(strstr(lines, "/etc/group") && strchr(lines, '\n')[1] == 0);
  OK(sfi_refusals(domain, lines, 5));
  CHECK(!strcmp(lines, "open"));
  OK(sfi_refusals(domain, NULL, 0));
}

TEST(a_deadline_covers_many_calls) {
  sfi_domain *domain = new_domain(sfi_config_new());
  OK(sfi_set_deadline(domain, 0));
  OK(sfi_set_deadline(domain, INFINITY));
  CHECK(try_call(domain, "raw_syscall", SYS_getpid, 0) == SFI_OK);
  OK(sfi_set_deadline(domain, 0.02));
  sfi_status status;
  do status = try_call(domain, "raw_syscall", SYS_getpid, 0);
  while (status == SFI_OK);
  CHECK(status == SFI_TIMEOUT);
}

TEST(a_closed_pipe_does_not_kill_the_host) {
  int ends[2];
  CHECK(pipe(ends) == 0 && close(ends[0]) == 0);
  signal(SIGPIPE, SIG_DFL);
  sfi_config *config = sfi_config_new();
  OK(sfi_config_descriptor(config, 5, ends[1]));
  sfi_domain *domain = new_domain(config);
  sfi_function raw = function("raw_syscall");
  CHECK(sfi_call(domain, &raw, (uint64_t[]){SYS_write, 5, text(domain, "x"), 1}, 4, NULL) == SFI_FAULT);
  CHECK(sfi_last_fault()->signal == SIGPIPE);
}

TEST(a_configuration_shares_a_region) {
  sfi_region *region;
  sfi_domain *sharers[2];
  uint64_t word = 7;
  OK(sfi_region_new(8, &region));
  OK(sfi_region_write(region, 0, &word, 8));
  for (int writable = 0; writable < 2; writable++) {
    sfi_config *config = sfi_config_new();
    sfi_config_share(config, region, writable);
    sharers[writable] = new_domain(config);
  }
  uint64_t place = sfi_region_offset(region);
  CHECK(try_call(sharers[0], "store", place, 0) == SFI_FAULT && call(sharers[1], "load", place, 0) == 7);
  call(sharers[1], "store", place, 0);
  CHECK(sfi_region_read(region, 0, &word, 8) == SFI_OK && word == 1);
  sfi_region_free(region);
  OK(sfi_domain_reset(sharers[0]));
  CHECK(call(sharers[0], "load", place, 0) == 1 && try_call(new_domain(NULL), "load", place, 0) == SFI_FAULT);
}

static void *cancel_when_running(void *canceller) {
  while (!sfi_cancel(canceller)) usleep(100);
  return NULL;
}

TEST(cancelling) {
  sfi_domain *domain = new_domain(NULL);
  sfi_canceller *canceller;
  OK(sfi_canceller_new(domain, &canceller));
  CHECK(!sfi_cancel(canceller) && call(domain, "add", 1, 2) == 3);
  const char *endless[] = {"spin", "spin_on_syscalls", "sleeps"};
  for (size_t i = 0; i < 30; i++) {
    pthread_t thread;
    pthread_create(&thread, NULL, cancel_when_running, canceller);
    CHECK(try_call(domain, endless[i % COUNT(endless)], 1u << 31, 0) == SFI_CANCELLED);
    pthread_join(thread, NULL);
    OK(sfi_domain_reset(domain));
  }
  OK(sfi_domain_free(domain));
  CHECK(!sfi_cancel(canceller));
  sfi_canceller_free(canceller);
}
