"""Timers in a library, and handlers that interrupt a module with no threads.

test_system_calls.py compares the calls themselves with the kernel's.
"""

import os
import signal
import struct
import time
from contextlib import suppress
from pathlib import Path

import pytest
from calls import syscall

import sfi
from support import build_module, link_native, run_module, run_native

LIBRARY = r"""
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>
static volatile long ticks;
static void tick(int signal) { ticks++; }
long start(void) { return signal(SIGALRM, tick), setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, 0); }
long spin_until_tick(void) { for (long before = ticks; ticks == before;); return 1; }
"""

# The handler uses the registers, the flags and the guards' own words that the loop is using.
INTERRUPTED = r"""
#include <fenv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
static volatile long ticks, sink;
static long twice(long x) { return 2 * x; }
static long (*volatile function)(long) = twice;
static long work(long rounds) {
  long double wide = 1;
  double narrow = 1;
  long words[64] = {0}, sum = 0;
  for (long i = 0; i < rounds; i++) {
    long *word = words + i % 64, carry;
    wide = wide * 1.0001L + i % 3, narrow = narrow / 1.0001 + i % 5, wide -= wide > 1e6 ? 1e6 : 0;
    __asm__("cmp %2, %3; rep stosq; sbb %0, %0" : "=r"(carry), "+D"(word) : "r"(i % 7), "r"(3L), "c"(0L), "a"(i) : "memory");
    sum += function(i) + carry + words[i % 64]++;
  }
  return sum + wide + narrow;
}
static void tick(int signal) { sink = work(10), ticks++; }
int main(int count, char **words) {
  sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, 0);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = atoi(words[1]) ? SA_ONSTACK : 0}, 0);
  fesetround(FE_UPWARD);
  long expected = work(5000);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0);
  while (ticks < 300)
    if (work(5000) != expected) return 1;
}
"""


@pytest.fixture(scope="module", params=["", "--threads"])
def library(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("timers") / "library.c"
    return sfi.Module(build_module(source, LIBRARY, *request.param.split()))


def timer_threads():
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        # It may have just ended.
        with suppress(OSError):
            count += (thread / "comm").read_text() == "sfi-timers\n"
    return count


def test_a_timer_goes_on_between_calls(library):
    with sfi.Domain(library, timeout=100) as domain:
        assert domain.function("start")() == 0
        for _ in range(3):
            time.sleep(0.01)
            assert domain.function("spin_until_tick")() == 1


@pytest.mark.parametrize("end", ["reset", "close"])
def test_its_thread_ends_with_the_domain(library, end):
    domain = sfi.Domain(library, timeout=100)
    domain.function("start")(), domain.function("spin_until_tick")()
    assert timer_threads() == 1
    getattr(domain, end)()
    # The kernel lists a thread for a moment after it has been joined.
    assert any(time.sleep(0.01) or timer_threads() == 0 for _ in range(1000))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_goes_on_in_the_child_of_a_fork(module):
    with sfi.Domain(module, timeout=100) as domain:
        assert syscall(domain, "rt_sigprocmask", 0, b"\xff" * 8, 0, 8) == 0
        assert syscall(domain, "setitimer", 0, struct.pack("4q", 0, 1000, 0, 1000)) == 0
        child = os.fork()
        if child == 0:
            try:
                taken = [syscall(domain, "rt_sigtimedwait", b"\xff" * 8, 0, 0, 8) for _ in range(3)]
                domain.close()
                os._exit(taken != [signal.SIGALRM] * 3)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("wait", ["for (;;)", "sem_wait(&never)"])
def test_an_alarm_ends_a_program_that_hangs(tmp_path, wait):
    text = f"""
        #include <semaphore.h>
        #include <unistd.h>
        int main(void) {{ sem_t never; sem_init(&never, 0, 0), ualarm(50000, 0); {wait}; }}
    """
    module = build_module(tmp_path / "alarm.c", text)
    run_module(module, options=["--timeout", 100], status=128 + signal.SIGALRM)


def test_a_handler_disturbs_nothing_of_the_code_that_it_interrupts(tmp_path):
    module = build_module(tmp_path / "interrupted.c", INTERRUPTED, "-lm")
    native = link_native(tmp_path / "native", tmp_path / "interrupted.o", "-lm")
    for on_own_stack in (0, 1):
        run_native(native, on_own_stack)
        run_module(module, on_own_stack, options=["--timeout", 100])


def test_a_signal_that_another_thread_takes_does_not_lengthen_a_wait(tmp_path):
    """Each signal wakes the sleeper, who mostly finds it gone, and must then wait only for what is left."""
    text = r"""
        #define _GNU_SOURCE
        #include <linux/futex.h>
        #include <poll.h>
        #include <pthread.h>
        #include <signal.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        static void handle(int signal) {}
        static void *sleep_in_each_way(void *unused) {
          struct timespec time = {0, 200000000};
          sigset_t none = {0};
          int word = 0;
          nanosleep(&time, 0), poll(0, 0, 200), sigtimedwait(&none, 0, &time);
          return (void *)syscall(SYS_futex, &word, FUTEX_WAIT, 0, &time);
        }
        int main(void) {
          pthread_t sleeper;
          sigset_t set;
          signal(SIGUSR1, handle), pthread_create(&sleeper, 0, sleep_in_each_way, 0);
          sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, 0);
          while (pthread_tryjoin_np(sleeper, 0))
            kill(getpid(), SIGUSR1), sigtimedwait(&set, 0, &(struct timespec){0}), usleep(20000);
        }
    """
    run_module(build_module(tmp_path / "waits.c", text, "--threads"), options=["--timeout", 30])
