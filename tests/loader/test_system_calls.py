"""System calls do in a domain what they do outside."""

import errno
import fcntl
import os
import re
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from calls import NUMBERS, mmap, put, syscall

import sfi
from support import (
    build_module,
    compile_file,
    link_module,
    link_native,
    run,
    run_module,
    run_native,
)

TMPFILE = os.O_TMPFILE | os.O_RDWR | os.O_EXCL
MIB = 1 << 20


SUBJECTS = """descriptors events names memory mappings breaks futexes clocks timers expiries
    signals process"""
# Each subject, and whether its module has threads.
CASES = [(subject, False) for subject in SUBJECTS.split()]
CASES += [(subject, True) for subject in ("futexes", "expiries", "signals", "threads")]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    source = Path(__file__).with_name("system_calls.c")
    return compile_file(source, tmp_path_factory.mktemp("system_calls") / "calls.o", "-O1")


@pytest.fixture(scope="module")
def native(compiled):
    return link_native(compiled.with_name("native"), compiled)


@pytest.fixture(scope="module")
def modules(compiled):
    return {
        False: link_module(compiled.with_name("calls.sfi"), compiled),
        True: link_module(compiled.with_name("threads.sfi"), compiled, "--threads"),
    }


@pytest.fixture
def strict_umask():
    previous = os.umask(0o077)
    yield
    os.umask(previous)


@pytest.mark.usefixtures("strict_umask")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("subject", "has_threads"), CASES)
def test_generated_calls_agree_with_the_kernel(
    native, modules, tmp_path, subject, has_threads, seed
):
    outside, inside = tmp_path / "outside", tmp_path / "inside"
    outside.mkdir()
    inside.mkdir()
    want = run_native(native, subject, seed, cwd=outside).stdout.splitlines()
    # Every other seed has its directory under another name.
    options = ["--timeout", 100, "--dir", f"{inside}::/" if seed % 2 else inside]
    got = run_module(modules[has_threads], subject, seed, options=options, cwd=inside).stdout
    assert (
        min(sum(word in line for line in want) for word in (" fails ", " gives ")) > len(want) / 20
    )
    for number, (ours, theirs) in enumerate(zip(got.splitlines(), want, strict=True)):
        assert ours == theirs, want[max(number - 5, 0) : number]


def is_offered(module, name):
    lines = []
    domain = sfi.Domain(module, trace=lines.append)
    lines.clear()
    # It may wait for ever, or end the domain.
    with (
        suppress(sfi.Error),
        domain.deadline(1 if name in ("pause", "select", "pselect6", "ppoll") else 100),
    ):
        syscall(domain, name)
    return not any(
        re.search("ENOSYS|not offer this call|cannot run programs|no network", it) for it in lines
    )


def test_each_call_that_is_offered_is_compared_with_the_kernel(module, native, modules, tmp_path):
    compared = set()
    for subject in dict(CASES):
        (tmp_path / subject).mkdir()
        lines = run_native(native, subject, 0, cwd=tmp_path / subject).stdout.splitlines()
        compared |= {line.split()[0] for line in lines}
    # These print nothing, but the rest goes wrong if they do.
    trace = run_module(
        modules[True], "threads", 0, options=["--trace", "--dir", tmp_path], cwd=tmp_path
    )
    silent = {"clone3", "exit", "exit_group", "rt_sigreturn"}
    compared |= silent & set(re.findall(r"sfi-run: (\w+)", trace.stderr))
    offered = {name for name in NUMBERS if is_offered(module, name)}
    assert len(offered) > 100
    # These two always fail, as if at a limit on processes.
    assert offered - compared == {"fork", "vfork"}


def test_an_epoll_reaches_nothing_that_the_host_shares(module):
    reader, writer = os.pipe()
    with select.epoll() as hosts, os.fdopen(reader), os.fdopen(writer, "w"):
        hosts.register(writer, select.EPOLLOUT)
        domain = sfi.Domain(module, descriptors={3: hosts.fileno(), 4: writer})
        event = put(domain, struct.pack("=IQ", select.EPOLLOUT, 7))
        own, add, remove = syscall(domain, "epoll_create1", 0), 1, 2
        assert syscall(domain, "epoll_wait", 3, event, 1, 0) == -errno.EINVAL
        assert syscall(domain, "epoll_ctl", 3, remove, 4, event) == -errno.EINVAL
        assert syscall(domain, "epoll_ctl", own, add, 4, event) == -errno.EPERM
        with pytest.raises(sfi.Error, match="time"), domain.deadline(0.05):
            syscall(domain, "epoll_wait", own, event, 1, -1)


def test_statfs_tells_only_of_grants_and_which_are_read_only(module, tmp_path):
    for grant, flag in [("rw", 0), ("ro", os.ST_RDONLY)]:
        domain = sfi.Domain(module, directories={tmp_path: grant})
        buffer = domain.allocate(120)
        for call in [("statfs", tmp_path), ("fstatfs", syscall(domain, "open", tmp_path))]:
            assert syscall(domain, *call, buffer) == 0
            assert struct.unpack("15q", domain.read(buffer, 120))[10] & os.ST_RDONLY == flag
        above = syscall(domain, "open", tmp_path.parent, os.O_PATH)
        assert syscall(domain, "statfs", tmp_path.parent, buffer) == -errno.EACCES
        assert syscall(domain, "fstatfs", above, buffer) == -errno.EACCES


def test_a_domain_with_no_grant_cannot_watch_the_host_s_disk(domain):
    buffer, path = domain.allocate(120), "/usr/share/zoneinfo"
    for call in [("statfs", path), ("fstatfs", syscall(domain, "open", path))]:
        assert syscall(domain, *call, buffer) == 0
        assert not any(struct.unpack("15q", domain.read(buffer, 120))[2:8])


def test_chmod_needs_no_permission_to_read(tmp_path):
    text = """
        #include <fcntl.h>
        #include <sys/stat.h>
        int main(void) { return creat("file", 0) < 0 || chmod("file", 0640); }
    """
    module = build_module(tmp_path / "chmod.c", text)
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    run(*as_a_user, "sfi-run", "--dir", tmp_path, module, cwd=tmp_path)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_the_queue_of_signals_is_bounded(domain):
    assert syscall(domain, "rt_sigprocmask", 0, b"\xff" * 8, 0, 8) == 0
    results = [syscall(domain, "kill", 0, 40) for _ in range(1025)]
    assert results == [0] * 1024 + [-errno.EAGAIN]
    assert syscall(domain, "kill", 0, 41) == 0


@pytest.mark.parametrize(
    ("call", "option"), [("read", socket.SO_RCVTIMEO), ("write", socket.SO_SNDTIMEO)]
)
def test_wake_signals_do_not_restart_a_socket_s_time_limit(module, call, option):
    """A Python host's call gets one every 5 ms."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setsockopt(socket.SOL_SOCKET, option, struct.pack("2q", 0, 200_000))
        with suppress(BlockingIOError):
            while True:
                theirs.send(bytes(4096), socket.MSG_DONTWAIT)
        domain = sfi.Domain(module, descriptors={3: theirs}, timeout=30)
        assert syscall(domain, call, 3, bytes(4096), 4096) == -errno.EAGAIN


def test_pages_that_linux_would_read_in_again_are_not_zeroed(tmp_path):
    text = """
        #include <sys/mman.h>
        _Alignas(4096) volatile char data[4096] = {7}, zeros[4096];
        int main(void) {
          *zeros = 1;
          madvise((char *)data, 4096, MADV_DONTNEED), madvise((char *)zeros, 4096, MADV_DONTNEED);
          return *data + *zeros;
        }
    """
    run_module(build_module(tmp_path / "data.c", text), status=7)


def test_a_handler_sees_a_call_that_will_restart_as_not_yet_made(tmp_path):
    """From 2.41, glibc's cancellation depends on it."""
    text = r"""
        #define _GNU_SOURCE
        #include <pthread.h>
        #include <signal.h>
        #include <stdio.h>
        #include <ucontext.h>
        #include <unistd.h>
        static int ends[2];
        static _Atomic int interruptions;
        static void handle(int signal, siginfo_t *info, void *context) {
          greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
          if (registers[REG_RCX] - registers[REG_RIP] == 2 && ++interruptions == 2)
            registers[REG_RIP] += 2, registers[REG_RAX] = 77;
        }
        static void *await(void *byte) { return (void *)syscall(0, ends[0], byte, 1); }
        int main(void) {
          pthread_t thread;
          void *result;
          struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_RESTART};
          pipe(ends), sigaction(SIGUSR1, &action, 0), pthread_create(&thread, 0, await, &result);
          while (pthread_tryjoin_np(thread, &result)) pthread_kill(thread, SIGUSR1), usleep(1000);
          return (long)result;
        }
    """
    module = build_module(tmp_path / "restart.c", text, "--threads")
    run_native(link_native(tmp_path / "native", tmp_path / "restart.o"), status=77)
    run_module(module, options=["--timeout", 10], status=77)


def test_chown_changes_no_owner(module, tmp_path):
    (path := tmp_path / "file").touch()
    owner = path.stat().st_uid, path.stat().st_gid
    domain = sfi.Domain(module, directories={tmp_path: "rw"})
    assert syscall(domain, "chown", path, *owner) == 0
    assert syscall(domain, "chown", path, syscall(domain, "getuid"), -1) == 0
    assert syscall(domain, "chown", path, owner[0] + 7, -1) == -errno.EPERM
    assert syscall(domain, "chown", path, -1, owner[1] + 7) == -errno.EPERM
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    domain = sfi.Domain(module, directories={tmp_path: "ro"})
    assert syscall(domain, "chown", path, *owner) == -errno.EROFS


def test_posix_fallocate_agrees_with_the_kernel(tmp_path):
    text = r"""
        #include <fcntl.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
          int log = open("log", O_CREAT | O_TRUNC | O_WRONLY | O_APPEND, 0600), temporary = fileno(tmpfile());
          int files[] = {log, temporary, open("log", O_RDONLY), 99};
          long ranges[][2] = {{0, 10}, {2, 3}, {5, 17 << 20}, {-1, 1}, {0, 0}, {0, -1}};
          fcntl(temporary, F_SETFL, O_APPEND);
          for (int i = 0; i < 4; i++)
            for (int j = 0; j < 6; j++) {
              printf("%d ", posix_fallocate(files[i], ranges[j][0], ranges[j][1]));
              printf("%ld ", write(files[i], "x", 1)), printf("%ld\n", lseek(files[i], 0, SEEK_END));
            }
        }
    """
    module = build_module(tmp_path / "allocate.c", text)
    native = link_native(tmp_path / "native", tmp_path / "allocate.o")
    want = run_native(native, cwd=tmp_path).stdout
    assert run_module(module, options=["--dir", tmp_path], cwd=tmp_path).stdout == want


class TestTemporaryFiles:
    def test_tmpfile_needs_no_grant(self, tmp_path):
        text = """
            #include <stdio.h>
            int main(void) {
              FILE *file = tmpfile();
              int number = 0;
              fprintf(file, "%9000d", 42), rewind(file), fscanf(file, "%d", &number);
              return number + fclose(file);
            }
        """
        run_module(build_module(tmp_path / "temporary.c", text), status=42)

    def test_flags_locks_and_reopening_agree_with_the_kernel(self, tmp_path):
        text = r"""
            #include <errno.h>
            #include <fcntl.h>
            #include <stdio.h>
            #include <sys/file.h>
            #include <unistd.h>
            #define SHOW(call) (errno = 0, result = (call), printf(#call " %ld %d\n", result, errno))
            int main(void) {
              FILE *file = tmpfile();
              long fd = fileno(file), result;
              char text[32] = "";
              SHOW(write(fd, "abc", 3)), SHOW(lockf(fd, F_TLOCK, 0)), SHOW(lockf(fd, F_TEST, 0));
              SHOW(lockf(fd, F_LOCK, -9)), SHOW(lockf(fd, F_ULOCK, 0)), SHOW(flock(fd, LOCK_EX));
              SHOW(fcntl(fd, F_SETFL, O_APPEND | O_NONBLOCK)), SHOW(fcntl(fd, F_GETFL) & 07777);
              SHOW(lseek(fd, 0, SEEK_SET)), SHOW(pwrite(fd, "d", 1, 0)), SHOW(lseek(fd, 0, SEEK_CUR));
              SHOW(write(fd, (void *)8, 2)), SHOW(write(fd, "ef", 2)), SHOW(lseek(fd, 0, SEEK_CUR));
              SHOW(ftruncate(fd, 5)), SHOW(write(fd, "g", 1));
              SHOW(fcntl(fd, F_SETFL, 0)), SHOW(pwrite(fd, "HI", 2, 5));
              SHOW(fputs("j", freopen(NULL, "a", file)));
              SHOW(fread(text, 1, 31, freopen(NULL, "r", file))), puts(text);
              SHOW(write(fd, "k", 1)), SHOW(lockf(fd, F_TLOCK, 0));
              SHOW(fputs("l", freopen(NULL, "w", file))), SHOW(fputs("m", freopen(NULL, "a", file)));
              SHOW(fread(text, 1, 31, freopen(NULL, "r", file))), puts(text);
            }
        """
        module = build_module(tmp_path / "temporary.c", text)
        want = run_native(link_native(tmp_path / "native", tmp_path / "temporary.o")).stdout
        assert "abcdeHIj" in want
        assert run_module(module).stdout == want

    def test_they_share_the_memory_limit_with_the_heap_until_closed(self, module):
        domain = sfi.Domain(module, memory_limit=16 * MIB)
        byte = put(domain, b"x")
        for release in (lambda file: syscall(domain, "close", file), lambda _: domain.reset()):
            file, other = (syscall(domain, "open", "/tmp", TMPFILE, 0o600) for _ in range(2))
            assert syscall(domain, "pwrite64", file, byte, 1, 10 * MIB) == 1
            assert mmap(domain, 10 * MIB) == -errno.ENOMEM
            assert syscall(domain, "ftruncate", other, 10 * MIB) == -errno.ENOSPC
            assert syscall(domain, "fallocate", other, 0, 0, 10 * MIB) == -errno.ENOSPC
            assert syscall(domain, "lseek", other, 10 * MIB, os.SEEK_SET) == 10 * MIB
            assert syscall(domain, "write", other, byte, 1) == -errno.ENOSPC
            assert syscall(domain, "lseek", other, 0, os.SEEK_CUR) == 10 * MIB
            assert syscall(domain, "fcntl", file, fcntl.F_SETFL, os.O_APPEND) == 0
            assert (
                syscall(domain, "pwrite64", file, mmap(domain, 4 * MIB), 4 * MIB, 0)
                == -errno.ENOSPC
            )
            release(file)
            assert syscall(domain, "munmap", mmap(domain, 10 * MIB), 10 * MIB) == 0

    def test_one_that_is_closed_keeps_no_memory_even_if_it_is_locked(self, domain):
        def in_memory():
            return [
                it for it in Path("/proc/self/fd").iterdir() if "sfi-tmpfile" in str(it.resolve())
            ]

        before = in_memory()
        file = syscall(domain, "open", "/tmp", TMPFILE, 0o600)
        (path,) = set(in_memory()) - set(before)
        with path.open("r+b") as locked:
            fcntl.lockf(locked, fcntl.LOCK_EX)
            assert syscall(domain, "close", file) == 0
            assert path not in in_memory()

    def test_nothing_else_of_tmp_is_reached(self, domain):
        assert syscall(domain, "open", "/tmp", os.O_RDONLY) == -errno.EACCES
        assert syscall(domain, "open", "/var/tmp", TMPFILE, 0o600) == -errno.EACCES
