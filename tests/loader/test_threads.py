"""Threads as a user of sfi-run and Python meets them. loader/tests/threads.rs has the rest."""

import os
import re
import signal
import sys
import threading
import time

import pytest

import sfi
from sfi_bench import threads as codecs
from sfi_bench.build_dir import BuildDir
from sfi_bench.suite import choose_libraries
from support import (
    GUEST,
    Policy,
    build_module,
    compile_file,
    link_module,
    run,
    run_module,
    run_native,
)

THREADS = Policy(threads=True)
SPIN, ASK = 1, 8

STARTS_THREADS = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
static void *idle(void *unused) { for (;;) pause(); }
int main(int count, char **words) {
  pthread_t thread;
  int started = 0, error = 0;
  while (started < 10 && !(error = pthread_create(&thread, NULL, idle, NULL))) started++;
  printf("%d %s\n", started, strerror(error));
  if (count > 1) idle(NULL);
}
"""


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    return build_module(tmp_path_factory.mktemp("starter") / "a.c", STARTS_THREADS, policy=THREADS)


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    work = tmp_path_factory.mktemp("threads")
    compiled = compile_file(GUEST / "threads.c", work / "threads.o", "-O2")
    return link_module(work / "threads.sfi", compiled, "--import=next", policy=THREADS)


@pytest.fixture(scope="module")
def library(library_path):
    return sfi.Module(library_path)


def test_the_limit_counts_the_first_thread(starter):
    assert run_module(starter).stdout == "10 Success\n"
    done = run_module(starter, options=["--max-threads=4", "--trace"])
    assert done.stdout == "3 Resource temporarily unavailable\n"
    assert "EAGAIN (the domain is at its limit of threads)" in done.stderr


def test_a_time_limit_ends_blocked_threads(starter):
    done = run_module(starter, "wait", options=["--timeout=0.3"], status=124)
    assert done.stderr.count("the time limit ran out") == 1


def test_without_threads_the_trace_says_why(tmp_path):
    done = run_module(build_module(tmp_path / "a.c", STARTS_THREADS), options=["--trace"])
    assert done.stdout == "0 Resource temporarily unavailable\n"
    assert "EAGAIN (the module was not built with --threads)" in done.stderr


@pytest.mark.parametrize("name", ["vpx", "x264", "zstd"])
def test_codecs_with_workers_agree_with_native(name, tmp_path):
    [library] = codecs.counterparts(choose_libraries([name]))
    program = codecs.build(BuildDir(tmp_path), library, 4)
    native, domain = (side.command for side in program.sides)
    request = f"{library.kernels[0]} 4 1\n"
    done = run_module(domain[-1], options=["--trace"], stdin=request)
    assert done.stdout.split()[1] == run_native(*native, stdin=request).stdout.split()[1]
    assert len(re.findall(r"clone3?\(.*\) = \d+", done.stderr)) >= 3


def test_python_threads_are_inside_at_once(library):
    with sfi.Domain(library, imports={"next": lambda a, b: a + b}, timeout=60) as domain:
        stacks = []
        threads = [
            threading.Thread(target=lambda: stacks.append(domain.function("meet")(3)))
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(set(stacks)) == 3
        assert domain.function("run")(ASK) == 22


def test_a_signal_waits_for_the_host_s_stack_but_is_not_lost(library):
    class Alarm(Exception):
        pass

    def ring(*_):
        raise Alarm

    def masks():
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    seen, before = [], masks()
    old = signal.signal(signal.SIGUSR1, ring)
    imports = {"next": lambda: seen.append(signal.SIGUSR1 in masks())}
    with sfi.Domain(library, imports=imports, timeout=60) as domain:
        domain.function("ask")()
        me = threading.get_ident()
        sender = threading.Thread(
            target=lambda: (time.sleep(0.05), signal.pthread_kill(me, signal.SIGUSR1))
        )
        with pytest.raises(Alarm):
            sender.start()
            domain.function("act")(SPIN)
        sender.join()
    signal.signal(signal.SIGUSR1, old)
    assert seen == [False] and masks() == before


IN_FRONT = """
import ctypes, os, sys, threading, sfi
assert ctypes.CDLL(None).sfi_call
module = sfi.Module(sys.argv[1])
domain = sfi.Domain(module, imports={"next": lambda: 0}, trust_signal_handlers=True)
def await_a_mask():
    while "SigBlk:\\tfffffffeff" not in open(f"/proc/self/task/{os.getpid()}/status").read():
        pass
    print("held")
    while not domain.cancel():
        pass
domain.function("ask")()
threading.Thread(target=await_a_mask).start()
for name, argument in [("act", int(sys.argv[2])), ("run", 5)]:
    try:
        domain.function(name)(argument)
    except sfi.Error as error:
        print(type(error).__name__)
        domain.reset()
"""


def test_another_copy_of_the_loader_in_front_is_not_relied_on(library_path, libsfi_path):
    """That copy gets the process's `sigaction` calls, but has no domain to keep them safe for."""
    environment = {**os.environ, "LD_PRELOAD": str(libsfi_path)}
    done = run(sys.executable, "-c", IN_FRONT, library_path, str(SPIN), env=environment)
    assert done.stdout == "held\nCancelled\nFault\n"
