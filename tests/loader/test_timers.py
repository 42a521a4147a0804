"""Timers in a library, and handlers that interrupt a module with no threads.

test_system_calls.py compares the calls themselves with the kernel's.
"""

import ctypes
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
#include <time.h>
#include <unistd.h>
static volatile long ticks;
static void tick(int signal) { ticks++; }
long start(void) { return signal(SIGALRM, tick), setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, 0); }
long spin_until_tick(void) { for (long before = ticks; ticks == before;); return 1; }
long flood(void) {
  sigset_t all;
  sigfillset(&all), sigprocmask(SIG_BLOCK, &all, 0);
  while (raise(SIGRTMIN + 1) == 0);
  timer_t timers[256];
  long count = 0;
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN};
  while (count < 256 && timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timers[count]) == 0) count++;
  for (long i = 0; i < count; i++) timer_settime(timers[i], 0, &(struct itimerspec){{0, 1}, {0, 1}}, 0);
  return count;
}
"""

# The handler uses the registers, the flags and the guards' own words that the loop is using.
INTERRUPTED = r"""
#include <fenv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
static volatile long ticks, sink;
// With no register or flag to spare, the guards borrow some.
long keep_all_live(long seed, long rounds);
__asm__(".text; .type keep_all_live, @function; keep_all_live:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; push %rsi; push $0\n"
        ".irp r, rax, rbx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14, r15; mov %rdi, %\\r; .endr\n"
        "1: mov %rsp, %rdi; mov $1, %ecx; cmp %rbx, %rax; rep stosq; lea 2f(%rip), %rcx; jmp *%rcx\n"
        "2: .irp r, rbx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14, r15, rax; adc %\\r, %rax; inc %\\r; .endr\n"
        "decq 8(%rsp); jnz 1b\n"
        "pop %rsi; pop %rsi; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret\n"
        ".size keep_all_live, . - keep_all_live");
static long work(long rounds) {
  long double wide = 1;
  double narrow = 1;
  for (long i = 0; i < rounds; i++) wide = wide / 1.0001L + i % 3, narrow = narrow / 1.0001 + i % 5;
  return keep_all_live(rounds, rounds) ^ (long)(wide * 1e12) ^ (long)(narrow * 1e12);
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

# Start-up ends inside a handler, which returns in a later call to code that had changed the rounding mode.
LATE_RETURN = r"""
#undef _FORTIFY_SOURCE
#include <fenv.h>
#include <setjmp.h>
#include <signal.h>
static jmp_buf in_start, in_handler, in_call;
static void handler(int signal) {
  fesetround(FE_TONEAREST);
  if (!setjmp(in_handler)) longjmp(in_start, 1);
}
__attribute__((noinline)) static void far_down_the_stack(void) {
  char room[1 << 16];
  __asm__ volatile("" : : "r"(room) : "memory");
  signal(SIGUSR1, handler), fesetround(FE_UPWARD), raise(SIGUSR1);
  longjmp(in_call, 1);
}
__attribute__((constructor)) static void start(void) {
  if (!setjmp(in_start)) far_down_the_stack();
}
long return_from_handler(void) {
  if (!setjmp(in_call)) longjmp(in_handler, 1);
  return 1;
}
"""


@pytest.fixture(scope="module", params=["", "--threads"])
def library(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("timers") / "library.c"
    return sfi.Module(build_module(source, LIBRARY, *request.param.split()))


def timer_threads():
    found = []
    for thread in Path("/proc/self/task").iterdir():
        # It may have just ended.
        with suppress(OSError):
            if (thread / "comm").read_text() == "sfi-timers\n":
                found.append(int(thread.name))
    return found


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
    assert len(timer_threads()) == 1
    getattr(domain, end)()
    # The kernel lists a thread for a moment after it has been joined.
    assert any(time.sleep(0.01) or not timer_threads() for _ in range(1000))


def test_timers_cannot_keep_a_processor_busy_between_calls(library):
    with sfi.Domain(library, timeout=100) as domain:
        assert domain.function("flood")() == 256
        [thread] = timer_threads()
        # This is how Linux names a thread's clock of processor time. Other load only lowers its share.
        clock = ~thread << 3 | 6
        start, used = time.monotonic(), time.clock_gettime(clock)
        time.sleep(1)
        assert time.clock_gettime(clock) - used < (time.monotonic() - start) / 4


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


def test_a_handler_that_outlives_start_up_cannot_change_the_host_s_modes(tmp_path):
    libm = ctypes.CDLL("libm.so.6")
    module = sfi.Module(build_module(tmp_path / "late.c", LATE_RETURN, "-lm"))
    with sfi.Domain(module, timeout=100) as domain:
        try:
            assert domain.function("return_from_handler")() == 1
            assert libm.fegetround() == 0
        finally:
            libm.fesetround(0)
