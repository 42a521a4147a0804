"""The gate answers `clock_gettime` itself, which must look just like the arbiter's answer."""

import errno
import time

import pytest

import sfi
from support import Policy, build_module

SOURCE = r"""
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>

long now(long clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? -errno : time.tv_sec * 1000000000 + time.tv_nsec;
}

long into_another_domain(void) {
    struct timespec time;
    return clock_gettime(CLOCK_MONOTONIC, (void *)((long)&time + (1L << 32))) ? -errno : 0;
}

void watch_for_ever(void) { for (;;) now(CLOCK_MONOTONIC); }

long keeps_registers(void) {
    struct timespec time;
    long number = SYS_clock_gettime;
    register long r8 __asm__("r8") = 1, r13 __asm__("r13") = 2, r15 __asm__("r15") = 3;
    register double first __asm__("xmm0") = 4, last __asm__("xmm15") = 5;
    _Bool carry;
    __asm__ volatile("stc; syscall"
                     : "+a"(number), "+r"(r8), "+r"(r13), "+r"(r15), "+x"(first), "+x"(last), "=@ccc"(carry), "=m"(time)
                     : "D"(CLOCK_REALTIME), "S"(&time)
                     : "rcx", "r11");
    return number == 0 && r8 == 1 && r13 == 2 && r15 == 3 && first == 4 && last == 5 && carry;
}
"""


@pytest.fixture(scope="module", params=[Policy(), Policy(threads=True)], ids=str)
def module(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("clock") / "clock.c"
    return sfi.Module(build_module(source, SOURCE, policy=request.param))


@pytest.mark.parametrize(
    "clock", [time.CLOCK_REALTIME, time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME, time.CLOCK_TAI]
)
def test_it_is_the_hosts_time(module, clock):
    now = sfi.Domain(module).function("now")
    assert time.clock_gettime_ns(clock) <= now(clock) <= time.clock_gettime_ns(clock)


def test_bad_arguments_are_refused(module):
    domain = sfi.Domain(module)
    assert domain.function("now", returns="i64")(-6) == -errno.EINVAL
    assert domain.function("into_another_domain", returns="i64")() == -errno.EFAULT


def test_it_changes_only_what_a_system_call_does(module):
    assert sfi.Domain(module).function("keeps_registers")() == 1


def test_a_wrapper_that_comes_later_sees_it(module):
    domain = sfi.Domain(module)
    now = domain.function("now", returns="i64")
    assert now(time.CLOCK_MONOTONIC) > 0
    domain.wrap(lambda crossing: crossing.refuse(errno.EPERM), syscalls="clock_gettime")
    assert now(time.CLOCK_MONOTONIC) == -errno.EPERM


def test_a_loop_on_the_clock_keeps_its_time_limit(module):
    with pytest.raises(sfi.Timeout):
        sfi.Domain(module, timeout=0.5).function("watch_for_ever")()
