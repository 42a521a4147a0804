"""SFI_INLINE_CALL, held to the tests of the ordinary call."""

import re
from pathlib import Path

import pytest

from support import build_module, run

HOSTS = Path(__file__).with_name("hosts")

# It keeps values of each kind alive across calls, and counts the calls that took the slow way.
BUSY_CALLER = """
#include "host.h"

static int slow_calls;
sfi_status __real_sfi_call_slowly(sfi_domain *, const sfi_function *, const uint64_t *, size_t, uint64_t *);
sfi_status __wrap_sfi_call_slowly(sfi_domain *d, const sfi_function *f, const uint64_t *a, size_t n, uint64_t *r) {
  return slow_calls++, __real_sfi_call_slowly(d, f, a, n, r);
}

TEST(values_survive) {
  sfi_domain *domain = new_domain(NULL);
  sfi_function divide = function("divide");
  uint64_t sum = 0, squares = 0, result = 0;
  double real = 0;
  long double wide = 0;
  for (uint64_t at = 1; at <= 100; at++) {
    OK(sfi_call(domain, &divide, (uint64_t[]){6 * at, 2, 3, 4, 5, 6}, 6, &result));
    sum += result, squares += at * at, real += at / 2.0, wide += at / 4.0L;
  }
  CHECK(sum == 15150 && squares == 338350 && real == 2525 && wide == 1262.5L && slow_calls == 0);
  CHECK(sfi_call(domain, &divide, (uint64_t[]){1, 0}, 2, &result) == SFI_FAULT && result == 300);
  CHECK(sfi_call(domain, &divide, (uint64_t[]){1, 1}, 2, &result) == SFI_NEEDS_RESET);
  OK(sfi_domain_reset(domain));
  CHECK(sfi_call(domain, &divide, (uint64_t[]){8, 2, 0, 0, 0, 0, 0}, 7, &result) == SFI_OK && result == 4);
}
"""


@pytest.fixture(scope="module")
def divider(tmp_path_factory):
    """It has no x87 code, which would send every call the slow way."""
    source = tmp_path_factory.mktemp("divider") / "divider.c"
    return build_module(source, "long divide(long a, long b) { return a / b; }")


@pytest.fixture
def build(tmp_path, sfi_flags):
    def build(source, compiler, *more):
        options = ["-O2", "-Wall", "-Werror", "-pthread", f"-I{HOSTS}", "-include", "inline.h"]
        host = tmp_path / "host"
        run(compiler, *options, *more, source, "-o", host, *sfi_flags, "-lm")
        return host

    return build


@pytest.mark.parametrize("name", ["api.c", "state.c"])
def test_the_c_hosts_pass_with_it(build, name, guest_path, tmp_path):
    host = build(HOSTS / name, "gcc", "-frounding-math")
    for test in re.findall(r"^TEST\((\w+)\)", (HOSTS / name).read_text(), re.MULTILINE):
        run(host, guest_path, test, cwd=tmp_path)


@pytest.mark.parametrize("compiler", ["gcc", "gcc -O0", "gcc -march=native -masm=intel", "clang"])
def test_the_caller_s_values_survive(build, compiler, divider, tmp_path):
    (source := tmp_path / "busy.c").write_text(BUSY_CALLER)
    host = build(source, *compiler.split(), "-Wl,--wrap=sfi_call_slowly")
    run(host, divider, "values_survive")
