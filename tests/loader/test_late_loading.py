"""A host that gets the loader by `dlopen`, as Python does, has its later handlers seen too."""

import subprocess
import sys

import pytest

from support import run

INSTALLER = r"""
#define _GNU_SOURCE
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
static void handle(int number) {}
typedef int (*installer)(int, const struct sigaction *, struct sigaction *);
installer kept = sigaction;
static const installer constant = sigaction;
static void *page(const void *address) { return (void *)((long)address & -4096); }
int open_constants(void) { return mprotect(page(&constant), 4096, PROT_READ | PROT_WRITE); }
void change_constant(void) { *(volatile installer *)&constant = 0; }
int protect_data(int protection) { return mprotect(page(&kept), 4096, protection); }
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


@pytest.mark.parametrize(
    "order",
    [
        "load(); library.open_constants(); make(); library.change_constant()",
        "load(); library.protect_data(1); make(); library.protect_data(3)",
    ],
)
def test_pages_keep_the_protection_that_the_host_gave_them(guest_path, installer, order):
    run(sys.executable, "-c", HOST.format(order=order), guest_path, installer)


def test_a_loader_that_prefers_its_own_symbols_still_takes_their_place(installer, libsfi_path):
    host = """
import ctypes, os, signal, sys
assert ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND).sfi_claim_signals() == 0
assert ctypes.CDLL(sys.argv[2]).install(0, signal.SIGUSR1)
"""
    run(sys.executable, "-c", host, libsfi_path, installer)


def test_a_process_that_denies_write_execute(guest_path, installer):
    deny = "import ctypes; assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0"  # PR_SET_MDWE
    if subprocess.run([sys.executable, "-c", deny], capture_output=True, check=False).returncode:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    # The x87 code is on a page that becomes executable only when it runs.
    order = f"{deny}; load(); make(); assert not faults('third', 1)"
    run(sys.executable, "-c", HOST.format(order=order), guest_path, installer)
