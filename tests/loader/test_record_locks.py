"""The host's `fcntl` locks outlast whatever a domain does with the same file."""

import errno
import fcntl
import os
import re
import shlex
import sqlite3
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path

import pytest
from calls import descriptors, syscall

import sfi
from support import run


@pytest.fixture(autouse=True)
def leave_no_descriptor_waiting(module, tmp_path):
    yield
    with granted(module, tmp_path / "file") as domain:
        syscall(domain, "open", tmp_path)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "file"
    path.write_text("content")
    with path.open("r+") as opened:
        fcntl.lockf(opened, fcntl.LOCK_SH, 3, 2)
        yield opened


def locks(path):
    """The kinds of lock on a file. To open it here would release them."""
    lines = Path("/proc/locks").read_text().splitlines()
    return {line.split()[1] for line in lines if f":{Path(path).stat().st_ino} " in line}


def granted(module, path):
    return sfi.Domain(module, directories={Path(path).parent: "rw"})


@pytest.mark.parametrize(
    "act",
    [
        lambda domain, path: syscall(domain, "close", syscall(domain, "open", path)),
        lambda domain, path: syscall(domain, "close", syscall(domain, "open", path, os.O_RDWR)),
        lambda domain, path: syscall(
            domain, "dup2", syscall(domain, "open", path), syscall(domain, "open", path)
        ),
        lambda domain, path: syscall(domain, "truncate", path, 7),
        lambda domain, path: syscall(domain, "chmod", path, 0o600),
        lambda domain, path: syscall(domain, "open", path),
    ],
)
def test_no_close_releases_the_lock(module, file, act):
    with granted(module, file.name) as domain:
        for _ in range(2):
            assert act(domain, file.name) >= 0
            domain.reset()
        act(domain, file.name)
    assert locks(file.name) == {"POSIX"}


def test_a_granted_descriptor_keeps_both_kinds_of_lock(module, file):
    fcntl.flock(file, fcntl.LOCK_EX)
    sfi.Domain(module, descriptors={3: file}).close()
    with pytest.raises(sfi.Error):
        sfi.Domain(module, descriptors={999: file})
    assert locks(file.name) == {"POSIX", "FLOCK"}


def test_the_domain_s_own_locks_still_go(module, file):
    domain = granted(module, file.name)
    number = syscall(domain, "open", file.name)
    assert syscall(domain, "flock", number, fcntl.LOCK_EX) == 0
    assert syscall(domain, "fcntl", number, fcntl.F_SETLK, struct.pack("h30x", fcntl.F_RDLCK)) == 0
    assert locks(file.name) == {"POSIX", "FLOCK", "OFDLCK"}
    syscall(domain, "close", number)
    assert locks(file.name) == {"POSIX"}


def test_a_descriptor_that_stays_open_serves_again_as_new(module, file):
    domain = granted(module, file.name)
    buffer = domain.allocate(20)

    def use(flags, call, *arguments):
        number = syscall(domain, "open", file.name, flags, 0o600)
        result = syscall(domain, call, number, *arguments)
        syscall(domain, "close", number)
        return result

    for _ in range(300):
        assert use(os.O_RDONLY, "read", buffer, 20) == 7
    assert use(os.O_WRONLY | os.O_APPEND, "write", b"!", 1) == 1
    assert use(os.O_WRONLY | os.O_CREAT, "write", b"C", 1) == 1
    assert os.pread(file.fileno(), 20, 0) == b"Content!"
    assert use(os.O_RDONLY, "write", b"x", 1) == -errno.EBADF
    assert use(os.O_WRONLY | os.O_TRUNC, "write", b"x", 1) == 1
    assert os.pread(file.fileno(), 20, 0) == b"x"
    assert syscall(domain, "open", file.name, os.O_CREAT | os.O_EXCL, 0) == -errno.EEXIST
    reader = sfi.Domain(module, directories={Path(file.name).parent: "ro"})
    assert syscall(reader, "open", file.name, os.O_WRONLY) == -errno.EROFS
    assert descriptors(file.name) == 3
    fcntl.lockf(file, fcntl.LOCK_UN)
    use(os.O_RDONLY, "read", buffer, 20)
    assert descriptors(file.name) == 1


def test_resets_do_not_use_up_the_host_s_descriptors(module, file):
    domain = granted(module, file.name)
    for flags in (os.O_RDONLY, os.O_WRONLY, os.O_RDWR):
        fill(domain, file.name, flags)
        domain.reset()
    assert descriptors(file.name) <= 257
    fcntl.lockf(file, fcntl.LOCK_UN)
    syscall(domain, "close", syscall(domain, "open", file.name))
    assert descriptors(file.name) == 1


def fill(domain, path, flags=os.O_RDONLY):
    return list(
        takewhile(lambda n: n >= 0, (syscall(domain, "open", path, flags) for _ in count()))
    )


def test_many_locked_files_do_not_use_them_up_either(module, tmp_path):
    paths = [tmp_path / str(number) for number in range(5)]
    domain = granted(module, paths[0])
    with ExitStack() as files:
        for path in paths:
            fcntl.lockf(files.enter_context(path.open("w")), fcntl.LOCK_EX)
            fill(domain, path)
            domain.reset()
        assert sum(map(descriptors, paths)) <= 512 + len(paths)
    assert syscall(domain, "open", paths[0], os.O_RDWR) >= 0
    assert sum(map(descriptors, paths)) == 1


def test_a_domain_at_its_limit_can_open_again_what_it_has_closed(module, file):
    domain = granted(module, file.name)
    numbers = fill(domain, file.name)
    for number in numbers:
        syscall(domain, "close", number)
    assert fill(domain, file.name) == numbers


def test_opening_to_read_can_truncate(module, file):
    domain = granted(module, file.name)
    for flags in (os.O_RDONLY, os.O_RDONLY | os.O_TRUNC):
        assert syscall(domain, "close", syscall(domain, "open", file.name, flags)) == 0
    assert os.fstat(file.fileno()).st_size == 0


FORKING_HOST = """
import fcntl, os, sys, sfi
from calls import syscall
module, path = sfi.Module(sys.argv[1]), sys.argv[2]
fcntl.lockf(file := open(path), fcntl.LOCK_SH)
first, second = (sfi.Domain(module, directories={os.path.dirname(path): "ro"}) for _ in range(2))
number, (reader, writer) = syscall(first, "open", path), os.pipe()
if os.fork() == 0:
    os.close(writer)
    os.read(reader, 1)
    os._exit(syscall(first, "lseek", number, 3, os.SEEK_SET))
syscall(first, "close", number)
number = syscall(second, "open", path)
os.close(writer)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
assert syscall(second, "lseek", number, 0, os.SEEK_CUR) == 0
syscall(second, "close", number)
for _ in range(3):
    before = len(os.listdir("/proc/self/fd"))
    os.wait() if os.fork() else os._exit(0)
    syscall(second, "close", syscall(second, "open", path))
    assert len(os.listdir("/proc/self/fd")) == before
"""


def test_a_descriptor_that_a_child_s_domain_has_too_serves_no_other(guest_path, file):
    run(sys.executable, "-B", "-c", FORKING_HOST, guest_path, file.name, cwd=Path(__file__).parent)


MOUNTING_HOST = """
import errno, fcntl, os, subprocess, sys, sfi
from calls import syscall
module, path, view = sfi.Module(sys.argv[1]), sys.argv[2], sys.argv[3]
subprocess.run(["mount", "--bind", "-o", "ro", os.path.dirname(path), view], check=True)
fcntl.lockf(file := open(path), fcntl.LOCK_SH)
first, second = (sfi.Domain(module, directories={it: "rw"}) for it in (os.path.dirname(path), view))
syscall(first, "close", syscall(first, "open", path))
assert syscall(second, "fchmod", syscall(second, "open", f"{view}/file"), 0) == -errno.EROFS
"""


def test_a_descriptor_does_not_serve_through_another_mount(guest_path, file, tmp_path_factory):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine does not allow a mount namespace")
    arguments = [guest_path, file.name, tmp_path_factory.mktemp("view")]
    run(*isolated, sys.executable, "-B", "-c", MOUNTING_HOST, *arguments, cwd=Path(__file__).parent)


def test_a_host_s_sqlite_transaction_keeps_its_lock(module, tmp_path):
    path = tmp_path / "data.db"
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript("create table t(x); begin exclusive; insert into t values (1)")
    with granted(module, path) as domain:
        assert syscall(domain, "close", syscall(domain, "open", path)) == 0
    assert locks(path) == {"POSIX"}
    database.close()


RACING_HOST = r"""
#include "host.h"
#include <fcntl.h>
#include <sys/syscall.h>

static atomic_long closes;
static int flags, command = F_SETLK;

static void *open_and_close(void *unused) {
  uint64_t path, number;
  sfi_domain *domain = domain_with_file("file", &path);
  sfi_function raw = function("raw_syscall");
  for (;; closes++) {
    OK(sfi_call(domain, &raw, (uint64_t[]){SYS_open, path, flags}, 3, &number));
    call(domain, "raw_syscall", SYS_close, number);
  }
}

static void race(int domain_s_flags, short kind) {
  // SQLite too calls it through a table.
  static int (*volatile table[])(int, int, ...) = {fcntl, fcntl64};
  int file = open("file", O_RDWR | O_CREAT, 0600);
  pthread_t thread;
  flags = domain_s_flags;
  CHECK(pthread_create(&thread, NULL, open_and_close, NULL) == 0);
  while (closes < 50000) {
    struct flock lock = {.l_type = kind}, seen = {.l_type = F_WRLCK};
    if (table[rand() % 2](file, command, &lock) != 0) continue;
    for (int i = 0; i < 8; i++) sched_yield();
    CHECK(fcntl(file, F_OFD_GETLK, &seen) == 0 && seen.l_type == kind && seen.l_pid == getpid());
    lock.l_type = F_UNLCK;
    CHECK(fcntl(file, F_SETLK, &lock) == 0);
    for (int i = rand() % 32; i > 0; i--) sched_yield();
  }
  _exit(0);
}

TEST(read_lock) { race(O_RDWR, F_RDLCK); }
TEST(write_lock) { race(O_RDONLY, F_WRLCK); }
TEST(both_read) { race(O_RDONLY, F_RDLCK); }
TEST(both_read_and_the_host_waits) { command = F_SETLKW, race(O_RDONLY, F_RDLCK); }

TEST(both_read_in_a_child) {
  int status;
  if (fork() == 0) race(O_RDONLY, F_RDLCK);
  CHECK(wait(&status) > 0 && status == 0);
}

static int locked_file;

static void lock_and_unlock(int number) {
  CHECK(fcntl(locked_file, F_SETLKW, &(struct flock){.l_type = F_RDLCK}) == 0);
  CHECK(fcntl(locked_file, F_SETLK, &(struct flock){.l_type = F_UNLCK}) == 0);
}

TEST(in_a_handler_on_the_thread_that_closes) {
  pthread_t thread;
  locked_file = open("file", O_RDWR | O_CREAT, 0600), flags = O_RDWR;
  signal(SIGUSR1, lock_and_unlock);
  CHECK(pthread_create(&thread, NULL, open_and_close, NULL) == 0);
  while (closes < 20000) pthread_kill(thread, SIGUSR1), usleep(20);
  _exit(0);
}

static void *wait_for_lock(void *unused) {
  pthread_cancel(pthread_self());
  fcntl(locked_file, F_SETLKW, &(struct flock){.l_type = F_RDLCK});
  return NULL;
}

TEST(a_wait_can_be_cancelled) {
  pthread_t thread;
  void *result;
  locked_file = open("file", O_RDWR | O_CREAT, 0600);
  CHECK(fcntl(locked_file, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0);
  CHECK(pthread_create(&thread, NULL, wait_for_lock, NULL) == 0);
  CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}
"""


@pytest.fixture(scope="module")
def racing_host(sfi_flags, tmp_path_factory):
    work = tmp_path_factory.mktemp("racing")
    (work / "host.c").write_text(RACING_HOST)
    headers = f"-I{Path(__file__).with_name('hosts')}"
    run("gcc", "-pthread", headers, "host.c", "-o", "host", *sfi_flags, cwd=work)
    return work / "host"


@pytest.mark.parametrize("kind", re.findall(r"TEST\((\w+)\)", RACING_HOST))
def test_a_lock_that_is_taken_as_a_domain_closes_the_file(guest_path, racing_host, tmp_path, kind):
    run(racing_host, guest_path, kind, cwd=tmp_path)


def test_sqlite_keeps_a_read_lock_that_it_takes_as_a_domain_closes_the_file(module, tmp_path):
    path = tmp_path / "data.db"
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("create table t(x)")
    domain, query = granted(module, path), struct.pack("h30x", fcntl.F_WRLCK)

    def open_and_close():
        for _ in range(20000):
            assert syscall(domain, "close", syscall(domain, "open", path)) == 0

    with path.open() as probe, ThreadPoolExecutor() as pool:
        closer = pool.submit(open_and_close)
        while not closer.done():
            database.executescript("begin; select * from t")
            assert fcntl.fcntl(probe, fcntl.F_OFD_GETLK, query)[0] == fcntl.F_RDLCK
            database.execute("commit")
        closer.result()
    database.close()


def test_a_preloaded_fcntl_still_gets_the_calls_of_a_program_that_contains_the_loader(
    guest_path, pkg_config_environment, tmp_path
):
    (tmp_path / "preload.c").write_text("int fcntl(int number) { return number == 1 ? 1001 : -1; }")
    (tmp_path / "host.c").write_text(
        '#include "host.h"\n#include <fcntl.h>\nTEST(it) { CHECK(fcntl(1, F_GETFD) == 1001); }'
    )
    run("gcc", "-shared", "-fPIC", "preload.c", "-o", "preload.so", cwd=tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", "sfi-static", env=pkg_config_environment).stdout
    headers = f"-I{Path(__file__).with_name('hosts')}"
    run("gcc", "-pthread", headers, "host.c", "-o", "host", *shlex.split(flags), cwd=tmp_path)
    run(tmp_path / "host", guest_path, "it", env={"LD_PRELOAD": tmp_path / "preload.so"})


def test_a_file_that_would_land_on_a_closed_stream(guest_path, tmp_path):
    host = """
import fcntl, os, struct, sys, sfi
from calls import syscall
domain = sfi.Domain(sfi.Module(sys.argv[1]), directories={os.path.dirname(sys.argv[2]): "ro"})
fcntl.lockf(file := open(sys.argv[2], "w"), fcntl.LOCK_EX)
os.close(0)
assert syscall(domain, "open", sys.argv[2]) >= 0
query = struct.pack("h30x", fcntl.F_WRLCK)
assert fcntl.fcntl(file, fcntl.F_OFD_GETLK, query)[0] == fcntl.F_WRLCK
"""
    run(sys.executable, "-B", "-c", host, guest_path, tmp_path / "file", cwd=Path(__file__).parent)
