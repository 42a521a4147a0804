import errno
import os
import random
import struct
import sys
from pathlib import Path

import pytest
from calls import (
    ANONYMOUS,
    CWD,
    EXEC,
    FIXED,
    NUMBERS,
    PAGE,
    PRIVATE,
    READ,
    WRITE,
    mappings,
    mmap,
    put,
    syscall,
)

import sfi
from support import run


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        (("open", "/etc/passwd"), errno.EACCES, "no granted directory"),
        (("write", 1, "x", 1), errno.EBADF, "no such descriptor"),
        (("socket", 2, 1), errno.EACCES, "no network"),
        (("fork",), errno.EAGAIN, "cannot start processes"),
        (("execve", "/bin/true"), errno.EPERM, "cannot run programs"),
        (("kill", os.getpid() + 2**20, 0), errno.EPERM, "only itself"),
        (("pipe", bytes(8)), errno.EMFILE, "no file"),
        (("mmap", 0, PAGE, READ | EXEC, PRIVATE | ANONYMOUS, -1), errno.EACCES, "code at run time"),
        (("mmap", 0, 2**31, WRITE, PRIVATE | ANONYMOUS, -1), errno.ENOMEM, "limit"),
        (("fallocate", 1, 1), errno.EOPNOTSUPP, "does not offer"),
        (("setxattr",), errno.EOPNOTSUPP, "does not offer"),
        (("fremovexattr",), errno.EOPNOTSUPP, "does not offer"),
        (("rseq",), errno.ENOSYS, "does not offer"),
        (("ptrace", -1), errno.ENOSYS, "does not offer"),
        (("arch_prctl", 0x1001, 0), errno.EINVAL, "does not offer"),
        (("getrandom", id(errno), 8), errno.EFAULT, "not in the domain"),
    ],
)
def test_by_default_it_is_refused_with_a_reason(module, call, error, reason):
    lines = []
    domain = sfi.Domain(module, trace=lines.append)
    assert syscall(domain, *call) == -error
    assert lines[-1].startswith(call[0])
    assert errno.errorcode[error].replace("EWOULDBLOCK", "EAGAIN") in lines[-1]
    assert reason in lines[-1]


def test_by_default_there_are_clocks_and_random_bytes_and_no_environment(domain):
    buffer = put(domain, bytes(16))
    assert syscall(domain, "getrandom", buffer, 16) == 16
    assert domain.read(buffer, 16) != bytes(16)
    assert syscall(domain, "time") > 1_700_000_000
    assert syscall(domain, "clock_gettime", -6, buffer) == -errno.EINVAL
    assert domain.function("environment")(put(domain, "PATH")) == 0
    assert syscall(domain, "getcwd", buffer, 16) == 2


def test_moving_the_thread_pointer_is_a_loud_error(domain):
    with pytest.raises(sfi.Error, match="thread pointer"):
        syscall(domain, "arch_prctl", 0x1002, domain.allocate(64))


def test_random_system_calls_do_no_harm(module, tmp_path):
    generator = random.Random(1)
    domain = sfi.Domain(module, timeout=5, memory_limit=32 << 20, directories={tmp_path: "rw"})
    waits = (
        "pause",
        "nanosleep",
        "clock_nanosleep",
        "futex",
        "epoll_wait",
        "epoll_pwait",
        "poll",
        "ppoll",
        "select",
        "pselect6",
        "rt_sigsuspend",
        "rt_sigtimedwait",
        "read",
        "readv",
        "write",
        "writev",
    )
    numbers = [number for name, number in NUMBERS.items() if name not in waits]
    raw, answered = domain.function("raw_syscall"), 0
    for _ in range(200):
        domain.reset()
        places = [mmap(domain, 4 * PAGE), put(domain, tmp_path / "f"), put(domain, b"\xff" * 64)]
        values = [
            0,
            0,
            1,
            2,
            3,
            -1,
            CWD,
            PAGE,
            2**31,
            2**32 - PAGE,
            2**63,
            domain.base,
            domain.base + 2**32 - PAGE,
            *places,
            *places,
        ]
        try:
            for _ in range(300):
                answered += raw(generator.choice(numbers), *generator.choices(values, k=6)) >= 0
        except sfi.Fault:
            pass
    assert answered > 1000


class TestMemory:
    @pytest.mark.parametrize(
        "offset",
        [0, 0x400000, 0xFFD000, 0xFFF000, 0x1000000, 0x11000000, 2**32 - (4 << 20), 2**32, -PAGE],
    )
    def test_only_data_and_heap_can_be_changed(self, domain, offset):
        for address in (domain.base + offset, domain.function("address_of_add")() & -PAGE):
            assert syscall(domain, "mmap", address, PAGE, WRITE, PRIVATE | ANONYMOUS | FIXED) < 0
            assert syscall(domain, "mprotect", address, PAGE, WRITE) < 0
            assert syscall(domain, "madvise", address, PAGE, 4) < 0
            assert syscall(domain, "mremap", address, PAGE, 2 * PAGE, 1) < 0
            assert syscall(domain, "munmap", address, PAGE) < 0

    def test_the_heap_stops_at_the_guard_zone(self, module):
        domain, end = sfi.Domain(module, memory_limit=2**32), 2**32 - (4 << 20)
        end += domain.base
        assert syscall(domain, "brk", end) == end
        assert syscall(domain, "brk", end + 1) == end
        assert syscall(domain, "mremap", end - PAGE, PAGE, 2 * PAGE, 0) < 0
        assert syscall(domain, "mmap", end - PAGE, PAGE + 1, WRITE, PRIVATE | ANONYMOUS | FIXED) < 0
        with pytest.raises(sfi.Fault):
            domain.function("store")(end - 4)

    def test_the_limit_counts_pages_that_may_hold_something(self, module):
        domain, size = sfi.Domain(module, memory_limit=16 << 20), 10 << 20
        reserved = mmap(domain, 1 << 30, 0)
        assert syscall(domain, "mprotect", reserved, 2 * size, WRITE) == -errno.ENOMEM
        assert syscall(domain, "mprotect", reserved, size, WRITE) == 0
        assert syscall(domain, "mprotect", reserved, size, 0) == 0
        assert mmap(domain, size) == -errno.ENOMEM
        assert syscall(domain, "munmap", reserved, size) == 0
        assert mmap(domain, size) > 0

    def test_a_domain_cannot_use_up_the_mappings(self, domain):
        start = mmap(domain, 4000 * PAGE)
        results = [syscall(domain, "munmap", start + 2 * n * PAGE, PAGE) for n in range(2000)]
        assert 1000 < results.count(0) < 1024

    def test_unmapped_pages_leave_no_mappings_behind(self, module, domain):
        # A module's first domain starts twice, which would hide the fault, so use a second.
        domain = sfi.Domain(module)
        pages = [domain.base + 0x60000000 + 2 * n * PAGE for n in range(400)]
        before = len(mappings())
        for page in pages:
            assert syscall(domain, "mmap", page, PAGE, WRITE, PRIVATE | ANONYMOUS | FIXED) == page
        for page in pages:
            domain.function("store")(page)
        assert syscall(domain, "munmap", pages[0], 800 * PAGE) == 0
        assert len(mappings()) < before + 20

    def test_mremap_keeps_content(self, domain):
        first = mmap(domain, PAGE)
        domain.write(first, b"kept")
        assert syscall(domain, "mremap", first, PAGE, 2 * PAGE, 0) == -errno.ENOMEM
        moved = syscall(domain, "mremap", first, PAGE, 2 * PAGE, 1)
        assert syscall(domain, "mremap", moved, 2 * PAGE, 100 * PAGE, 0) == moved
        assert domain.read(moved, 100 * PAGE) == b"kept".ljust(100 * PAGE, b"\0")
        with pytest.raises(sfi.Fault):
            domain.function("load")(first)


def test_no_file_takes_the_place_of_a_closed_stream(guest_path, tmp_path):
    script = """
import os, sfi, sys
from calls import syscall
os.close(0)
module = sfi.Module(sys.argv[1])
owner = sfi.Domain(module, directories={sys.argv[2]: "rw"}, descriptors={5: 1})
assert syscall(owner, "creat", sys.argv[2] + "/private", 0o600) == syscall(owner, "pipe", bytes(8)) == 0
print(syscall(sfi.Domain(module, standard_streams=True), "fstat", 0, bytes(200)))
"""
    done = run(sys.executable, "-Bc", script, guest_path, tmp_path, cwd=Path(__file__).parent)
    assert int(done.stdout) == -errno.EBADF


def test_granted_streams_descriptors_and_environment(module, tmp_path, capfd):
    with (tmp_path / "out").open("wb") as file:
        domain = sfi.Domain(
            module, standard_streams=True, descriptors={7: file}, env={"KEY": "value"}
        )
    assert syscall(domain, "writev", 7, struct.pack("2q", put(domain, "abc"), 2), 1) == 2
    assert (tmp_path / "out").read_text() == "ab"
    domain.function("say")(domain.function("environment")(put(domain, "KEY")))
    domain.flush()
    assert syscall(domain, "fcntl", 1, 4, os.O_NONBLOCK) == -errno.EPERM
    assert syscall(domain, "close", 1) == 0
    os.write(1, b" and the host's")
    assert capfd.readouterr().out == "value and the host's"


def test_hooks_watch_refuse_answer_and_stop(module):
    def hook(call):
        seen.append(call)
        match call.name:
            case "getuid":
                return -errno.EPERM
            case "readlink" if call.read_string(call.arguments[0]) == b"virtual":
                call.write(call.arguments[1], call.read(call.arguments[0], 4))
                return 4
            case "sync":
                raise LookupError
        return None

    seen = []
    domain = sfi.Domain(module, hook=hook)
    buffer = domain.allocate(4)
    assert "brk" in [call.name for call in seen]
    assert syscall(domain, "getuid") == -errno.EPERM
    assert syscall(domain, "readlink", "virtual", buffer, 4) == 4
    assert domain.read(buffer, 4) == b"virt"
    assert syscall(domain, "readlink", "other", buffer, 4) == -errno.EACCES
    with pytest.raises(ValueError, match="over"):
        seen[-1].read(buffer, 1)
    with pytest.raises(LookupError):
        syscall(domain, "sync")
