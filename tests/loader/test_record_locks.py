"""The host's `fcntl` locks outlast whatever a domain does with the same file."""

import errno
import fcntl
import os
import sqlite3
import struct
from pathlib import Path

import pytest
from calls import syscall

import sfi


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


def descriptors(path):
    return sum(entry.resolve() == Path(path) for entry in Path("/proc/self/fd").iterdir())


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
        while syscall(domain, "open", file.name, flags) >= 0:
            pass
        domain.reset()
    assert descriptors(file.name) <= 257
    fcntl.lockf(file, fcntl.LOCK_UN)
    syscall(domain, "close", syscall(domain, "open", file.name))
    assert descriptors(file.name) == 1


def test_a_host_s_sqlite_transaction_keeps_its_lock(module, tmp_path):
    path = tmp_path / "data.db"
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript("create table t(x); begin exclusive; insert into t values (1)")
    with granted(module, path) as domain:
        assert syscall(domain, "close", syscall(domain, "open", path)) == 0
    assert locks(path) == {"POSIX"}
    database.close()
