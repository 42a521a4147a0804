import contextlib
import os
import signal
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from calls import ANONYMOUS, EXEC, PAGE, PRIVATE, gate, put, syscall

import sfi
from support import build_module, run
from support.timing import in_time, timeouts

LIMIT = 0.3


def limited(module, **options):
    return in_time(sfi.Domain, module, timeout=LIMIT, **options)


def cancel_when_running(domain):
    while not domain.cancel():
        time.sleep(0.01)


def spin_in_the_gate(domain):
    domain.function("syscall_with_resume")(*[gate(domain, 1)] * 2)


ENDLESS = {
    "loop": lambda domain: domain.function("spin")(),
    "loop with no stack": lambda domain: domain.function("spin_with_stack")(0),
    "system calls": lambda domain: domain.function("spin_on_syscalls")(),
    "callbacks": lambda domain: domain.function("apply_for_ever")(domain.add_callback(lambda: 0)),
    "nested": lambda domain: domain.function("apply")(domain.add_callback(domain.function("spin"))),
    "gate to gate": spin_in_the_gate,
    "sleep": lambda domain: domain.function("sleeps")(2**31),
    "pause": lambda domain: (syscall(domain, "alarm", 1000), syscall(domain, "pause")),
    "futex": lambda domain: syscall(domain, "futex", bytes(4), 0, 0, struct.pack("2q", 1000, 0)),
    "read": lambda domain: syscall(domain, "read", 3, b"x", 1),
    "poll": lambda domain: syscall(domain, "poll", b"\3\0\0\0\1\0\0\0", 1, -1),
}


@pytest.fixture
def silent_pipe():
    reader, writer = os.pipe()
    yield {3: reader}
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("way", ENDLESS)
def test_a_time_limit_ends_the_call(module, way, silent_pipe):
    domain = limited(module, descriptors=silent_pipe)
    start = time.monotonic()
    with pytest.raises(sfi.Timeout):
        ENDLESS[way](domain)
    assert time.monotonic() - start >= LIMIT
    assert in_time(lambda: (domain.reset(), domain.function("add")(1, 2))[1]) == 3


def test_a_time_limit_ends_the_opening_of_a_fifo(module, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    domain = limited(module, directories={tmp_path: "ro"})
    with pytest.raises(sfi.Timeout):
        syscall(domain, "open", tmp_path / "fifo", os.O_RDONLY)


def test_a_timeout_says_where(module):
    errors = timeouts(lambda: limited(module), ENDLESS["loop"])
    assert any(error.backtrace[0].function == "spin" for error in errors)


def test_a_refusal_to_make_code_is_not_blamed_for_a_call_that_was_ended(module):
    def ask_for_code(domain):
        assert syscall(domain, "mmap", 0, PAGE, EXEC, PRIVATE | ANONYMOUS, -1) < 0
        return domain

    cancelled = ask_for_code(sfi.Domain(module))
    threading.Thread(target=cancel_when_running, args=[cancelled]).start()
    for domain in cancelled, in_time(lambda: ask_for_code(limited(module))):
        with pytest.raises((sfi.Cancelled, sfi.Timeout)) as caught:
            domain.function("spin")()
        assert "code at run time" not in str(caught.value).splitlines()[0]


def test_each_call_has_its_own_time(module):
    domain = in_time(sfi.Domain, module, timeout=1)
    time.sleep(1.1)
    assert domain.function("add")(1, 2) == 3


def test_a_time_limit_covers_start_up(tmp_path):
    text = "__attribute__((constructor)) void start(void) { for (;;); }"
    with pytest.raises(sfi.Timeout):
        sfi.Domain(sfi.Module(build_module(tmp_path / "slow.c", text)), timeout=LIMIT)


def test_a_time_limit_covers_calls_to_other_domains(module, domain):
    outer = limited(module)
    with pytest.raises(sfi.Timeout):
        outer.function("apply")(outer.add_callback(domain.function("spin")))
    assert outer.needs_reset


def test_an_inner_time_limit_spares_the_outer_domain(module, domain):
    def guarded():
        inner = limited(module)
        with pytest.raises(sfi.Timeout):
            inner.function("spin")()
        return 1

    assert domain.function("apply")(domain.add_callback(guarded)) == 2


def test_cancelling_reaches_into_another_domain(module, domain):
    inner = sfi.Domain(module)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(domain.function("apply"), domain.add_callback(inner.function("spin")))
        cancel_when_running(domain)
        assert isinstance(call.exception(), sfi.Cancelled)


def test_a_call_that_used_to_be_short_lets_other_threads_run(domain):
    churn = domain.function("churn")
    for _ in range(1000):
        churn(0)
    threading.Timer(0.3, cancel_when_running, [domain]).start()
    with pytest.raises(sfi.Cancelled):
        churn(2**60)


def test_pauses_do_not_change_results_or_shorten_sleeps(domain):
    def on_alarm(*_):
        alarms.append(1)

    alarms, state = [], 1
    for _ in range(300_000):
        for byte in f"{state:x} {state % 1000 / 8:f}".encode():
            state = (state * 31 + byte) % 2**64
    previous = signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        assert domain.function("churn", returns="u64")(300_000) == state
        start = time.monotonic()
        domain.function("sleeps")(200_000)
        assert time.monotonic() - start >= 0.2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert alarms


def test_pauses_do_not_shorten_writes_or_random_bytes(module):
    def read_slowly():
        time.sleep(0.2)
        return reader.read(len(data))

    data, (reading, writing) = os.urandom(1 << 20), os.pipe()
    with open(reading, "rb") as reader, ThreadPoolExecutor(1) as pool:  # noqa: PTH123
        domain = sfi.Domain(module, descriptors={3: writing})
        os.close(writing)
        with domain:
            received, start = pool.submit(read_slowly), put(domain, data)
            spans = struct.pack("4q", start, 1000, start + 1000, len(data) - 1000)
            assert syscall(domain, "writev", 3, spans, 2) == len(data)
            assert syscall(domain, "getrandom", domain.allocate(32 << 20), 32 << 20) == 32 << 20
        assert received.result() == data


def test_python_can_exit_while_daemon_threads_are_in_domains(guest_path):
    script = """
import sfi, sys, threading, time
def stay():
    while True:
        pass
def work(name):
    domain = sfi.Domain(sfi.Module(sys.argv[1]))
    argument = 50 if name == "churn" else domain.add_callback(stay if name == "apply" else lambda: 0)
    started.wait()
    while True:
        domain.function(name)(argument)
started = threading.Barrier(5)
for name in ("churn", "spin", "apply_for_ever", "apply"):
    threading.Thread(target=work, args=[name], daemon=True).start()
started.wait()
time.sleep(0.1)
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)
sys.modules["keeps shutdown going"] = Slow()
"""
    for _ in range(3):
        assert run(sys.executable, "-c", script, guest_path).stderr == ""


@pytest.mark.parametrize("name", ["spin", "sleeps"])
def test_ctrl_c(domain, name, request):
    # A shell starts background jobs with SIGINT ignored, and Python then leaves it so.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def press():
        # Only a call that is in progress makes the domain busy.
        with contextlib.suppress(sfi.Busy):
            while True:
                time.sleep(0.1)
                domain.function("add")()
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        while True:
            with contextlib.suppress(sfi.Busy):
                domain.function(name)(2**31)
    assert domain.needs_reset
    domain.reset()
    assert put(domain, "still works")
