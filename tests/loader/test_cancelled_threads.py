"""`pthread_cancel` of a thread that is inside the C API, and other unwinding out of the host's functions."""

from pathlib import Path

import pytest

from support import GUEST, Policy, compile_file, link_module, run

HERE = Path(__file__).parent

HOST = r"""
#include "host.h"
#include <fcntl.h>
#include <sys/syscall.h>

static sfi_domain *domain;
static int step, cleanups;

static void cancelled(void *(*body)(void *)) {
  pthread_t thread;
  void *result;
  CHECK(!pthread_create(&thread, NULL, body, NULL) && !pthread_join(thread, &result));
  CHECK(result == PTHREAD_CANCELED);
}

/* The request is there from the start, so any cancellation point in the loader would act on it. */
static void *use_everything(void *unused) {
  int file = open(module_path, O_RDONLY);
  pthread_cancel(pthread_self());
  sfi_config *config = sfi_config_new();
  sfi_region *region;
  sfi_lease *lease;
  OK(sfi_module_open(module_path, SFI_PROTECT_ALL, &module));
  OK(sfi_config_directory(config, ".", true));
  OK(sfi_config_descriptor(config, 3, file));
  OK(sfi_config_timeout(config, 600));
  OK(sfi_region_new(4096, &region));
  sfi_config_share(config, region, false);
  OK(sfi_domain_new(module, config, &domain));
  uint64_t path;
  OK(sfi_allocate_copy(domain, ".", 2, &path));
  call(domain, "raw_syscall", SYS_close, call(domain, "raw_syscall", SYS_chdir, path));
  call(domain, "raw_syscall", SYS_open, path);
  call(domain, "start_a_thread", 0, 0);
  CHECK(try_call(domain, "aborts", 0, 0) == SFI_FAULT && sfi_last_fault()->frame_count > 0);
  OK(sfi_domain_reset(domain));
  call(domain, "start_a_thread", 0, 0);
  OK(sfi_domain_free(domain));
  sfi_pool *pool = sfi_pool_new(1, config);
  OK(sfi_pool_get(pool, module, "a", 1, &lease));
  sfi_lease_free(lease);
  sfi_pool_free(pool), sfi_config_free(config), sfi_region_free(region), sfi_module_free(module);
  step = 1;
  pthread_testcancel();
  return NULL;
}

TEST(in_the_loader) {
  cancelled(use_everything);
  CHECK(step == 1);
}

static void be_cancelled(void) {
  if (!domain) return;
  pthread_cancel(pthread_self());
  pause();
}

static void clean_up(void *unused) { cleanups++; }
static const char *name;
static uint64_t argument;

static void *make_the_call(void *unused) {
  pthread_cleanup_push(clean_up, NULL);
  try_call(domain, name, argument, 0);
  pthread_cleanup_pop(0);
  return NULL;
}

static void check_cancelled_call(const char *function, uint64_t value, int expected_cleanups) {
  name = function, argument = value;
  cancelled(make_the_call);
  CHECK(cleanups == expected_cleanups && sfi_needs_reset(domain));
  sfi_domain *same = domain;
  domain = NULL;
  OK(sfi_domain_reset(same));
  CHECK(call(same, "add", 1, 2) == 3);
}

HOST_FUNCTION(inner) { return be_cancelled(), SFI_OK; }
HOST_FUNCTION(outer) {
  argument = callback(domain, inner, NULL);
  return make_the_call(NULL), SFI_OK;
}

TEST(in_a_host_function) {
  domain = new_domain(NULL);
  check_cancelled_call("apply", callback(domain, outer, NULL), 2);
}

static sfi_status poll_function(void *data) { return be_cancelled(), SFI_OK; }
static void tracer(void *data, const char *line) { be_cancelled(); }

TEST(in_a_poll) {
  sfi_config *config = sfi_config_new();
  sfi_config_poll(config, poll_function, NULL);
  domain = new_domain(config);
  check_cancelled_call("spin", 0, 1);
}

TEST(in_a_tracer) {
  sfi_config *config = sfi_config_new();
  sfi_config_trace(config, tracer, NULL);
  domain = new_domain(config);
  check_cancelled_call("spin_on_syscalls", 0, 1);
}
"""

THROWING_HOST = r"""
#include <sfi.h>
#include <stdexcept>
int main(int, char **arguments) {
  sfi_module *module;
  sfi_domain *domain;
  sfi_function apply;
  uint64_t pointer;
  auto thrower = [](sfi_domain *, void *, const sfi_arguments *, uint64_t, sfi_results *) -> sfi_status {
    throw std::runtime_error("thrown");
  };
  if (sfi_module_open(arguments[1], SFI_PROTECT_ALL, &module) || sfi_domain_new(module, nullptr, &domain) ||
      sfi_module_function(module, "apply", &apply) || sfi_add_callback(domain, thrower, nullptr, &pointer))
    return 2;
  try {
    sfi_call(domain, &apply, &pointer, 1, nullptr);
  } catch (const std::runtime_error &) {
    return sfi_domain_reset(domain);
  }
  return 1;
}
"""

STARTER = """
#include <pthread.h>
#include <unistd.h>
static void *wait_for_ever(void *unused) { for (;;) pause(); }
int start_a_thread(void) { return pthread_create(&(pthread_t){0}, 0, wait_for_ever, 0); }
"""


@pytest.fixture(scope="module", params=[False, True], ids=["alone", "threads"])
def library(request, tmp_path_factory):
    work = tmp_path_factory.mktemp("cancelled")
    (work / "starter.c").write_text(STARTER)
    sources = [GUEST / "library.c", work / "starter.c"]
    objects = [compile_file(source, work / f"{source.stem}.o", "-O2") for source in sources]
    return link_module(work / "m.sfi", *objects, "-lm", policy=Policy(threads=request.param))


@pytest.fixture(scope="module")
def host(tmp_path_factory, sfi_flags):
    work = tmp_path_factory.mktemp("cancelling")
    (work / "host.c").write_text(HOST)
    run("gcc", "-pthread", f"-I{HERE}/hosts", "host.c", "-o", "host", *sfi_flags, cwd=work)
    return work / "host"


@pytest.mark.parametrize("place", ["the_loader", "a_host_function", "a_poll", "a_tracer"])
def test_a_thread_is_cancelled_in(host, library, tmp_path, place):
    run(host, library, f"in_{place}", cwd=tmp_path)


def test_a_cxx_exception_passes_through_a_call(library, sfi_flags, tmp_path):
    (tmp_path / "host.cc").write_text(THROWING_HOST)
    run("g++", "-O2", "host.cc", "-o", "host", *sfi_flags, cwd=tmp_path)
    run(tmp_path / "host", library)
