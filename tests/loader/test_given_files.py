"""Grants under other names, and files that a running domain is given."""

import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

import pytest
from calls import CWD, PAGE, READ, SHARED, descriptors, put, syscall

import sfi
from support import build_module, run_module

CREATE = os.O_CREAT | os.O_WRONLY


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, ["one/file", "one/keys/key", "two/other"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(file.name)


def read(domain, descriptor, size=100):
    buffer = domain.allocate(size)
    count = syscall(domain, "read", descriptor, buffer, size)
    return count if count < 0 else domain.read(buffer, count).decode()


def content(domain, path, directory=CWD):
    descriptor = syscall(domain, "openat", directory, path)
    return descriptor if descriptor < 0 else read(domain, descriptor)


def working_directory(domain):
    buffer = domain.allocate(4096)
    assert syscall(domain, "getcwd", buffer, 4096) > 0
    return domain.read_string(buffer).decode()


class TestOtherNames:
    def test_the_host_s_name_is_hidden(self, module, tmp_path):
        domain = sfi.Domain(module, directories={("one", "/srv/data/"): "rw"})
        assert working_directory(domain) == "/"
        assert (
            content(domain, "/srv/data/keys/../file") == content(domain, "srv/data/file") == "file"
        )
        for path in (
            tmp_path / "one/file",
            "/srv/data/../two/other",
            "/srv/data/../one/file",
            "/srv",
        ):
            assert content(domain, path) == -errno.EACCES
        assert syscall(domain, "open", "/srv/data/new", CREATE, 0o600) >= 0
        assert Path("one/new").exists()

    def test_relative_paths_start_from_it_and_from_above_it(self, module):
        domain = sfi.Domain(module, directories={("one", "/srv/data"): "rw"})
        above, keys = (syscall(domain, "open", it, os.O_PATH) for it in ("/srv", "/srv/data/keys"))
        assert content(domain, "data/file", above) == content(domain, "../file", keys) == "file"
        assert syscall(domain, "fchdir", keys) == 0
        assert (working_directory(domain), content(domain, "key")) == ("/srv/data/keys", "key")
        Path("one/keys").rename("one/moved")
        Path("one/keys").mkdir()
        assert content(domain, "key") == content(domain, "key", keys) == -errno.ESTALE

    def test_no_link_names_it_by_a_path_that_means_something_else_to_the_host(
        self, module, tmp_path
    ):
        domain = sfi.Domain(module, directories={("one", "/etc"): "rw"})
        for target in ("/etc/passwd", tmp_path / "one/file", "../file"):
            assert syscall(domain, "symlink", target, "/etc/link") == -errno.EPERM
        assert syscall(domain, "symlink", "../file", "/etc/keys/link") == 0
        Path("one/absolute").symlink_to("/etc/file")
        assert content(domain, "/etc/keys/link") == content(domain, "/etc/absolute") == "file"

    def test_the_nearest_name_serves(self, module):
        directories = {("one", "/"): "rw", ("two", "/not/there"): "ro"}
        domain = sfi.Domain(module, directories=directories, files={("two/other", "/file"): "rw"})
        assert content(domain, "/file") == content(domain, "/not/../not/there/other") == "other"
        assert syscall(domain, "stat", "/not", bytes(200)) == 0
        assert syscall(domain, "unlink", "/file") == -errno.EACCES
        assert content(domain, "/dev/null") == ""
        assert syscall(domain, "open", "/usr/share/zoneinfo/UTC") >= 0

    @pytest.mark.parametrize("outer", ["/top", None])
    @pytest.mark.parametrize("inner", ["/top/keys", "/keys", None])
    def test_a_read_only_grant_is_protected_by_either_name(self, module, outer, inner):
        grants = {("one", outer): "rw", ("one/keys", inner): "ro"}
        domain, top = sfi.Domain(module, directories=grants), outer or Path("one").absolute()
        assert content(domain, f"{top}/keys/key") == "key"
        assert syscall(domain, "open", f"{top}/keys/key", os.O_WRONLY) == -errno.EROFS
        assert syscall(domain, "unlink", f"{top}/keys/key") == -errno.EROFS
        assert syscall(domain, "rename", f"{top}/keys", f"{top}/moved") == -errno.EBUSY

    def test_a_name_that_cannot_serve_is_refused(self, module):
        for name in ("data", "/a/../b", ""):
            with pytest.raises(sfi.Error, match="absolute path"):
                sfi.Domain(module, directories={("one", name): "ro"})
        Path("one/link").symlink_to("keys")
        for name in ("/a", "/a/link/b", "/a/file/b"):
            with pytest.raises(sfi.Error, match="leads elsewhere"):
                sfi.Domain(module, directories={("one", "/a"): "ro", ("two", name): "ro"})

    def test_sfi_run(self, tmp_path):
        text = r"""
            #include <stdio.h>
            #include <stdlib.h>
            int main(int count, char **words) {
              while (*++words) printf("%s %d\n", realpath(*words, 0) ?: "none", !!fopen(*words, "r+"));
            }
        """
        module = build_module(tmp_path / "paths.c", text)
        Path("a::b").mkdir()
        options = ["--dir=one::/x/in:ro", "--dir=two::/x/out", "--file=one/file::/f", "--dir=a::b"]
        paths = ["/x/out/../in/file", "/x/out/other", "/f", "a::b"]
        printed = run_module(module, *paths, options=options, cwd=tmp_path).stdout.splitlines()
        assert printed == ["/x/in/file 0", "/x/out/other 1", "/f 1", f"{tmp_path}/a::b 0"]


class TestGivenFiles:
    def test_bytes_are_a_file_with_a_name_and_a_descriptor(self, domain):
        number = domain.add_bytes("/in/page.txt", bytearray(b"hello"))
        first, second = (syscall(domain, "open", it) for it in ("/in/page.txt", "in/./page.txt"))
        assert number == 3
        assert [read(domain, it, 3) for it in (first, second, number, first)] == [
            *["hel"] * 3,
            "lo",
        ]
        buffer = domain.allocate(200)
        assert syscall(domain, "stat", "/in/page.txt", buffer) == 0
        assert struct.unpack("7q", domain.read(buffer, 56))[6] == 5
        assert domain.read(syscall(domain, "mmap", 0, PAGE, READ, SHARED, number), 5) == b"hello"
        assert syscall(domain, "lstat", "/in", buffer) == syscall(domain, "chdir", "/in") == 0
        assert content(domain, "page.txt") == "hello"
        assert content(domain, "page.txt/") == -errno.ENOTDIR
        assert content(domain, "/in/other") == content(domain, "/in") == -errno.EACCES

    @pytest.mark.parametrize("kind", ["bytes", "descriptor"])
    def test_it_allows_no_more_than_was_given(self, domain, kind):
        with Path("one/file").open() as file:
            number = (
                domain.add_bytes("/f", b"file") if kind == "bytes" else domain.add_file("/f", file)
            )
        for call in [
            ("open", "/f", os.O_RDWR),
            ("open", "/f", os.O_TRUNC),
            ("access", "/f", os.W_OK),
            ("truncate", "/f"),
            ("chmod", "/f"),
            ("unlink", "/f"),
            ("link", "/f", "/g"),
            ("fchmod", syscall(domain, "open", "/f")),
            ("write", number, b"x", 1),
            ("ftruncate", number),
        ]:
            assert syscall(domain, *call) < 0, call
        assert content(domain, "/f") == "file"

    def test_output_reaches_a_file_with_no_name(self, domain):
        with Path("one/file").open("r+") as file:
            Path("one/file").unlink()
            domain.add_file("/out", file)
            number = syscall(domain, "creat", "/out", 0o600)
            assert syscall(domain, "write", number, b"new", 3) == 3
            assert syscall(domain, "open", "/out", CREATE | os.O_EXCL) == -errno.EEXIST
            assert file.read() == "new"

    def test_a_log_is_only_appended_to(self, domain):
        with Path("one/file").open("a") as log:
            domain.add_file("/log", log)
        assert syscall(domain, "write", syscall(domain, "creat", "/log", 0o600), b"+", 1) == 1
        assert Path("one/file").read_text() == "file+"

    def test_taking_it_back_closes_it_everywhere(self, domain):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            number = domain.add_file("/peer", theirs)
            theirs.close()
            others = [syscall(domain, "dup", number), syscall(domain, "open", "/peer", os.O_RDWR)]
            assert [syscall(domain, "write", it, b"x", 1) for it in others] == [1, 1]
            assert (domain.remove_file("/peer"), domain.remove_file("/peer")) == (True, False)
            assert (ours.recv(9), ours.recv(9, socket.MSG_DONTWAIT)) == (b"xx", b"")
        assert content(domain, "/peer") == -errno.EACCES
        assert domain.add_bytes("/next", b"secret") == number
        assert syscall(domain, "open", "/next") not in others
        assert [read(domain, it) for it in others] == [-errno.EBADF] * 2
        assert "taken the file back" in domain.refusals[-1]
        assert [syscall(domain, "close", it) for it in others] == [0, 0]

    def test_taking_it_back_releases_its_locks(self, domain):
        with Path("one/file").open("r+") as file:
            domain.add_file("/f", file)
            lock = struct.pack("hhqqq", fcntl.F_WRLCK, 0, 0, 0, 0)
            for _ in range(2):
                assert (
                    syscall(
                        domain,
                        "fcntl",
                        syscall(domain, "open", "/f", os.O_RDWR),
                        fcntl.F_SETLK,
                        lock,
                    )
                    == 0
                )
            with pytest.raises(BlockingIOError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            domain.remove_file("/f")
            assert descriptors(Path("one/file").absolute()) == 1
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def test_a_number_that_the_module_has_used_again_is_left_alone(self, domain):
        number = domain.add_bytes("/first", b"1")
        assert syscall(domain, "close", number) == 0
        assert domain.add_bytes("/second", b"2") == number
        assert domain.remove_file("/first")
        assert read(domain, number) == "2"

    def test_a_service_can_go_on_for_ever(self, domain):
        name, before = put(domain, "/request"), len([*Path("/proc/self/fd").iterdir()])
        for index in range(600):
            domain.add_bytes("/request", b"%d" % index)
            number = syscall(domain, "open", name)
            assert (read(domain, number), syscall(domain, "close", number)) == (str(index), 0)
            domain.remove_file("/request")
        assert len([*Path("/proc/self/fd").iterdir()]) <= before

    def test_a_reset_takes_it_back(self, domain):
        number = domain.add_bytes("/f", b"")
        with pytest.raises(sfi.Fault):
            syscall(domain, "exit_group")
        with pytest.raises(sfi.NeedsReset):
            domain.add_bytes("/g", b"")
        domain.reset()
        assert (content(domain, "/f"), read(domain, number)) == (-errno.EACCES, -errno.EBADF)

    def test_bad_requests_are_refused(self, domain):
        domain.add_bytes("/a/b", b"")
        for name in ("/", "/a", "/a/b", "/a/b/c", "relative", "/x/.."):
            with pytest.raises(sfi.Error, match="name"):
                domain.add_bytes(name, b"")
        for path, flags in [("one", 0), ("one/file", os.O_PATH), ("/proc/self/status", 0)]:
            file = os.open(path, flags)
            with pytest.raises(sfi.Error, match="cannot be"):
                domain.add_file("/f", file)
            os.close(file)
