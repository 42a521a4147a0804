"""The names of a domain's own descriptors, such as /dev/stdin."""

import errno
import os
import struct

import pytest
from calls import put, syscall

import sfi


def read(domain, number):
    buffer = put(domain, bytes(64))
    return domain.read(buffer, syscall(domain, "read", number, buffer, 64))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("text")
    return tmp_path / "file"


@pytest.mark.parametrize("name", ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"])
def test_a_file_of_the_host_s_opens_afresh_for_no_more_than_it_allows(module, path, name):
    with path.open() as file:
        domain = sfi.Domain(module, descriptors={0: file})
    assert [read(domain, syscall(domain, "open", name)) for _ in range(2)] == [b"text"] * 2
    for flags in (os.O_WRONLY, os.O_RDWR, os.O_ACCMODE, os.O_TRUNC, os.O_CREAT | os.O_EXCL):
        assert syscall(domain, "open", name, flags) < 0
    assert syscall(domain, "fchmod", syscall(domain, "open", name), 0o777) == -errno.EPERM
    assert [syscall(domain, "access", name, it) for it in (os.R_OK, os.W_OK)] == [0, -errno.EACCES]
    buffer = put(domain, bytes(144))
    assert syscall(domain, "stat", name, buffer) == 0
    assert struct.unpack("2Q", domain.read(buffer, 16))[1] == path.stat().st_ino
    assert path.read_text() == "text"


@pytest.mark.parametrize(("mode", "want"), [("a", "textx"), ("r+", "x")])
def test_output_is_truncated_unless_it_is_a_log(module, path, mode, want):
    with path.open(mode) as file:
        domain = sfi.Domain(module, descriptors={1: file})
    number = syscall(domain, "creat", "/dev/stdout", 0o666)
    assert syscall(domain, "write", number, b"x", 1) == 1
    assert path.read_text() == want


def test_a_pipe_is_shared(module):
    reader, writer = os.pipe()
    with os.fdopen(reader) as file:
        domain = sfi.Domain(module, descriptors={5: file})
    os.write(writer, b"text"), os.close(writer)
    assert read(domain, syscall(domain, "open", "/dev/fd/5")) == b"text"


def test_the_host_s_other_descriptors_have_no_name(domain):
    assert syscall(domain, "open", "/dev/stderr", os.O_WRONLY) == -errno.ENOENT


@pytest.mark.parametrize("grant", ["ro", "rw"])
def test_a_granted_file_keeps_its_grant_s_rules(module, path, grant):
    domain = sfi.Domain(module, directories={path.parent: grant})
    name = f"/dev/fd/{syscall(domain, 'open', path)}"
    assert read(domain, syscall(domain, "open", name)) == b"text"
    assert (syscall(domain, "open", name, os.O_RDWR) >= 0) == (grant == "rw")
    path.unlink(), path.write_text("another")
    assert syscall(domain, "open", name) == -errno.ESTALE


def test_a_given_file_is_still_taken_back(domain):
    number = syscall(domain, "open", f"/dev/fd/{domain.add_bytes('/in', b'text')}")
    assert read(domain, number) == b"text"
    domain.remove_file("/in")
    assert syscall(domain, "pread64", number, bytes(1), 1, 0) == -errno.EBADF
    assert syscall(domain, "open", f"/dev/fd/{number}") < 0
