"""A host that gets the loader by `dlopen`, as Python does, has its later handlers seen too."""

import sys

import pytest

from support import run

INSTALLER = r"""
#define _GNU_SOURCE
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>
static void handle(int number) {}
int (*kept)(int, const struct sigaction *, struct sigaction *) = sigaction;
int install(int way, int number) {
  struct sigaction action = {.sa_handler = handle};
  long seen[4];
  if (way == 0) sigaction(number, &action, 0);
  if (way == 1) signal(number, handle);
  if (way == 2) sysv_signal(number, handle);
  if (way == 3) kept(number, &action, 0);
  syscall(SYS_rt_sigaction, number, 0, seen, 8);
  return (seen[1] & SA_ONSTACK) != 0;
}
void lose_signal_stack(void) { sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, 0); }
void block_everything(void) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, 0);
}
"""

HOST = """
import ctypes, os, re, signal, sys, sfi
def load():
    global library
    library = ctypes.CDLL(sys.argv[2], os.RTLD_LAZY)
def use():
    assert not library.install(0, signal.SIGUSR1)
def make():
    global domain
    domain = sfi.Domain(sfi.Module(sys.argv[1]))
def writable():
    maps = open("/proc/self/maps").read()
    return re.findall(r"(?m)^(\\S+) .w.. .*/libc.so.6$", maps)
def faults(name, *arguments):
    try:
        domain.function(name)(*arguments)
    except sfi.Fault:
        domain.reset()
        return True
before = writable()
{order}
assert writable() == before != []
assert all(library.install(way, signal.SIGRTMIN + way) for way in range(4))
library.install(0, signal.SIGFPE)
assert faults("divide", 1, 0)
library.lose_signal_stack()
assert faults("recurse", 0)
library.block_everything()
assert faults("store", 0)
"""


@pytest.fixture(scope="module", params=["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt"])
def installer(request, tmp_path_factory):
    work = tmp_path_factory.mktemp("installer")
    (work / "installer.c").write_text(INSTALLER)
    run("gcc", "-shared", "-fPIC", request.param, "installer.c", "-o", "installer.so", cwd=work)
    return work / "installer.so"


@pytest.mark.parametrize("order", ["load(); make()", "load(); use(); make()", "make(); load()"])
def test_a_library_s_later_changes_are_seen(guest_path, installer, order):
    run(sys.executable, "-c", HOST.format(order=order), guest_path, installer)


def test_a_second_copy_of_the_loader_leaves_the_first_in_place(guest_path, installer, libsfi_path):
    order = f"make(); load(); assert ctypes.CDLL({str(libsfi_path)!r}).sfi_claim_signals() == 0"
    run(sys.executable, "-c", HOST.format(order=order), guest_path, installer)
