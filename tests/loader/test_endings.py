"""Deadlines, what a domain says of its refusals, and what becomes of its output at the end."""

import errno
import math
import os
import re
import threading
import time

import pytest
from calls import syscall

import sfi
from support import build_module, run_module

LIBRARY = r"""
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
long host(void);
long nothing(void) { return 0; }
long spin(void) { for (;;); }
long spin_by_way_of_host(void) { return host(); }
long note(const char *path) { return fputs("kept", fopen(path, "w")); }
long chatter(void) { return puts("lost"); }
long give_up(const char *path) { return fopen(path, "r") ? 0 : (abort(), 0); }
static ssize_t write_by(void *function, const char *bytes, size_t size) { return ((long (*)(void))function)(), size; }
static long at_flush(long (*function)(void)) {
  return fputs("x", fopencookie(function, "w", (cookie_io_functions_t){.write = write_by}));
}
static long make_file(void) { return !fopen("late", "w"); }
long spin_at_flush(void) { return at_flush(spin); }
long call_host_at_flush(void) { return at_flush(host); }
long make_file_at_flush(void) { return at_flush(make_file); }
static sem_t done;
static void *work(void *unused) { return sem_post(&done), NULL; }
long wait_for_worker(void) {
  pthread_t thread;
  return sem_init(&done, 0, 0), pthread_create(&thread, NULL, work, NULL), sem_wait(&done);
}
"""


@pytest.fixture(scope="module", params=["", "--threads"])
def library(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("endings") / "library.c"
    return sfi.Module(build_module(source, LIBRARY, "--import=host", *request.param.split()))


@pytest.fixture
def make(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda host=lambda: 0, **options: sfi.Domain(library, imports={"host": host}, **options)


def with_path(domain, function, path):
    address = domain.allocate(100)
    domain.write(address, path.encode() + b"\0")
    return domain.function(function)(address)


def test_a_deadline_ends_a_long_call(make):
    domain = make()
    with domain.deadline(0.02), pytest.raises(sfi.Timeout):
        domain.function("spin")()


def test_a_deadline_refuses_a_short_call_that_comes_late(make):
    domain = make(timeout=1000)
    with domain.deadline(1000):
        assert domain.function("nothing")() == 0
    with domain.deadline(0.001):
        time.sleep(0.002)
        with pytest.raises(sfi.Timeout):
            domain.function("nothing")()
        assert domain.needs_reset
        domain.reset()
        assert domain.function("nothing")() == 0


def test_a_deadline_lasts_for_its_block_and_the_earlier_one_holds(make):
    domain = make()
    with domain.deadline(-1):
        pass
    assert domain.function("nothing")() == 0
    with domain.deadline(0):
        with domain.deadline(math.inf):
            pass
        with domain.deadline(1000), pytest.raises(sfi.Timeout):
            domain.function("nothing")()
    with pytest.raises(sfi.Error, match="number of seconds"), domain.deadline(math.nan):
        pass


def test_blocks_may_end_in_any_order(make):
    domain = make()
    first, second = domain.deadline(0), domain.deadline(1000)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert domain.function("nothing")() == 0


def test_the_deadline_of_a_thread_that_has_ended_stops_nothing(make, library):
    domain = make()

    def leave_one_behind():
        domain.function("nothing")()
        domain._set_deadline(0 if library.has_threads else math.inf)

    for _ in range(20):
        thread = threading.Thread(target=leave_one_behind)
        thread.start(), thread.join()
        assert domain.function("nothing")() == 0


def test_a_link_is_refused_once_its_callee_s_deadline_has_passed(make):
    callee = make()
    caller = make(callee.function("nothing"))
    for _ in range(1000):
        caller.function("spin_by_way_of_host")()
    with callee.deadline(0), pytest.raises(sfi.Timeout):
        caller.function("spin_by_way_of_host")()


@pytest.mark.parametrize("owner", ["caller", "callee"])
def test_a_deadline_holds_across_a_link(make, owner):
    callee = make()
    caller = make(callee.function("spin"))
    with {"caller": caller, "callee": callee}[owner].deadline(0.02), pytest.raises(sfi.Timeout):
        caller.function("spin_by_way_of_host")()


def test_a_fault_s_report_has_what_was_refused(make):
    domain = make()
    assert domain.refusals == []
    with pytest.raises(
        sfi.Fault, match=r'refused earlier: openat.*"/etc/passwd".*EACCES.*grant it'
    ):
        with_path(domain, "give_up", "/etc/passwd")
    domain.reset()
    assert domain.refusals == []


def test_only_the_last_few_refusals_are_kept_and_each_is_short(domain):
    for path in [*"abcdef", "\x1b" + "é" * 2000]:
        assert syscall(domain, "open", f"/{path}") == -errno.EACCES
    *short, long = domain.refusals
    assert [line[7] for line in short] == [*"cdef"]
    assert len(long.encode()) < 1100
    assert long.isprintable()
    assert "EACCES" in long


@pytest.mark.parametrize("status", [0, 3])
def test_sfi_run_mentions_refusals_if_the_program_fails(tmp_path, status):
    source = (
        f'#include <stdio.h>\nint main(void) {{ return fopen("/etc/passwd", "r") ? 1 : {status}; }}'
    )
    done = run_module(build_module(tmp_path / "program.c", source), status=status)
    assert [("/etc/passwd" in line) for line in done.stderr.splitlines()] == [True] * bool(status)


def test_a_wait_that_nothing_can_end_is_a_fault(make, request):
    wait = make().function("wait_for_worker")
    if "--threads" in request.node.name:
        assert wait() == 0
        return
    with pytest.raises(sfi.Fault, match=r"deadlock.*--threads(?s:.*)refused earlier: clone"):
        wait()


@pytest.mark.parametrize("call", ["read", "poll"])
def test_so_is_a_wait_for_a_pipe_of_its_own(module, call):
    domain = sfi.Domain(module, descriptors={9: 2}, timeout=100)
    assert syscall(domain, "pipe", bytes(8)) == 0
    arguments = {"read": (0, b"x", 1), "poll": (b"\0\0\0\0\1\0\0\0", 1, -1)}[call]
    assert syscall(domain, "write", 1, b"x", 1) == syscall(domain, call, *arguments) == 1
    with pytest.raises(sfi.Fault, match="deadlock"):
        syscall(domain, "read", 0, b"x", 1), syscall(domain, call, *arguments)


@pytest.mark.parametrize(
    "call",
    [
        ("pause",),
        ("rt_sigsuspend", bytes(8), 8),
        ("rt_sigtimedwait", b"\xff" * 8, 0, 0, 8),
        ("poll", 0, 0, -1),
        ("select",),
    ],
)
def test_so_is_a_wait_for_a_signal_with_no_timer(module, call):
    with pytest.raises(sfi.Fault, match="deadlock"):
        syscall(sfi.Domain(module, timeout=100), *call)


def test_a_message_to_an_absent_stream_pushes_no_refusal_out(domain):
    syscall(domain, "statfs", "/data", bytes(120))
    for size in range(1, 9):
        assert syscall(domain, "write", 2, bytes(8), size) == -errno.EBADF
    assert [line.split(",")[0] for line in domain.refusals] == ['statfs("/data"', "write(2"]


def test_system_is_suggested_only_where_it_would_help(module):
    for system, path, helps in [
        (False, "/usr/share/fonts", True),
        (False, "/etc/passwd", False),
        (True, "/etc/passwd", False),
        (True, "/usr/lib/../bin/env", False),
    ]:
        domain = sfi.Domain(module, system=system)
        assert syscall(domain, "open", path) == -errno.EACCES
        assert ("`system`" in domain.refusals[-1]) == helps


def test_closing_flushes(make, tmp_path):
    with make(directories={".": "rw"}) as domain:
        with_path(domain, "note", "log")
        assert (tmp_path / "log").read_text() == ""
    assert (tmp_path / "log").read_text() == "kept"


def test_a_pool_flushes_a_domain_for_its_last_tenant(library, tmp_path):
    pool = sfi.Pool(1, imports={"host": lambda: 0}, directories={tmp_path: "rw"})
    with pool.get(library, "a") as domain:
        path = domain.allocate(4096)
        domain.write(path, bytes(tmp_path / "log") + b"\0")
        domain.function("note")(path)
    del domain
    with pool.get(library, "b"):
        assert (tmp_path / "log").read_text() == "kept"


def test_a_stopped_domain_runs_no_more(make, tmp_path):
    with make(directories={".": "rw"}) as domain:
        with_path(domain, "note", "log")
        with pytest.raises(sfi.Fault):
            with_path(domain, "give_up", "absent")
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize("timeout", [0.5, None])
def test_a_module_cannot_hold_up_its_closing(make, timeout):
    domain = make(standard_streams=True, timeout=timeout)
    domain.function("spin_at_flush")()
    with pytest.raises(sfi.Timeout):
        domain.close()
    with pytest.raises(sfi.Error, match="closed"):
        domain.function("nothing")()


def test_closing_flushes_through_hooks_wrappers_and_host_functions(make, tmp_path):
    calls = []
    with make(lambda: calls.append("host") or 0) as domain:
        domain.function("call_host_at_flush")()
    assert calls == ["host"]
    options = {
        "hook": lambda call: calls.append(call.name),
        "wrappers": [lambda it: calls.append(it.name)],
    }
    with make(directories={".": "rw"}, **options) as domain:
        with_path(domain, "note", "log")
        calls.clear()
    assert (calls.count("write"), (tmp_path / "log").read_text()) == (2, "kept")


def test_a_given_file_is_flushed_too(make, tmp_path):
    domain = make()
    with (tmp_path / "log").open("w") as log:
        domain.add_file("/log", log)
    with_path(domain, "note", "/log")
    del domain
    assert (tmp_path / "log").read_text() == "kept"


def test_output_that_cannot_be_written_is_an_error(make, capfd):
    def with_output():
        domain = make(files={"/dev/full": "rw"})
        with_path(domain, "note", "/dev/full")
        return domain

    for end in (sfi.Domain.flush, sfi.Domain.close):
        with pytest.raises(sfi.Error, match="buffered: No space left"):
            end(with_output())
    assert capfd.readouterr().err == ""
    with_output()
    assert re.search("may have been lost.*No space left", capfd.readouterr().err)
    domain = make(
        directories={".": "rw"}, hook=lambda call: -errno.EIO if call.name == "write" else None
    )
    with_path(domain, "note", "log")
    with pytest.raises(sfi.Error, match="hook"):
        domain.close()


def test_printing_with_no_standard_output_is_no_error(make):
    with make(descriptors={9: 2}) as domain:
        domain.function("chatter")()


def test_a_drop_runs_none_of_the_host_s_code_and_passes_no_hook(make, tmp_path, capfd):
    calls = []
    make(lambda: calls.append(1) or 0, standard_streams=True).function("call_host_at_flush")()
    assert calls == []
    for option, is_made in ("hook", False), ("trace", True):
        domain = make(directories={".": "rw"}, **{option: calls.append})
        domain.function("make_file_at_flush")()
        calls.clear()
        del domain
        assert (calls, (tmp_path / "late").exists()) == ([], is_made)
    for wrapped, content in ("write", ""), ("read", "kept"):
        domain = make(directories={".": "rw"})
        domain.wrap(calls.append, imports=True, syscalls=wrapped)
        with_path(domain, "note", "log")
        capfd.readouterr()
        del domain
        assert (calls, (tmp_path / "log").read_text()) == ([], content)
        assert ("close a domain that has hooks" in capfd.readouterr().err) == (not content)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_does_not_write_its_parent_s_buffer_again(make, tmp_path):
    with make(directories={".": "rw"}) as domain:
        with_path(domain, "note", "log")
        child = os.fork()
        if child == 0:
            try:
                domain.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert (tmp_path / "log").read_text() == "kept"
