"""Granted directories, and the ways in which a path could lead out of one."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

import pytest
from calls import ANONYMOUS, CWD, FIXED, PAGE, PRIVATE, SHARED, WRITE, mappings, syscall

import sfi

CREATE = os.O_CREAT | os.O_WRONLY


@pytest.fixture
def domain(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rw", "ro", "rw2"):
        Path(name).mkdir()
        Path(name, "file").write_text(name)
    Path("rw/up").symlink_to("..")
    Path("rw/absolute").symlink_to(tmp_path / "rw2")
    Path("rw/inside").symlink_to("file")
    return sfi.Domain(module, directories={"rw": "rw", tmp_path / "ro": "ro"})


def content(domain, path, directory=CWD):
    buffer, descriptor = domain.allocate(10), syscall(domain, "openat", directory, path)
    return domain.read(buffer, syscall(domain, "read", descriptor, buffer, 10))


def test_paths_inside(domain, tmp_path):
    for path in ("rw/file", "./rw//./file", "rw/inside", tmp_path / "rw/file"):
        assert content(domain, path) == b"rw"
    assert content(domain, "file", syscall(domain, "open", "ro")) == b"ro"
    assert syscall(domain, "open", "rw/file/") == -errno.ENOTDIR
    assert syscall(domain, "chdir", "rw") == 0
    assert content(domain, "../ro/file") == b"ro"
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize("outside", ["rw2", "rw/../rw2", "rw/up/rw2", "rw/absolute"])
def test_no_path_leads_out(domain, outside):
    file, new, buffer = f"{outside}/file", f"{outside}/new", bytes(200)
    for call in [
        ("open", file),
        ("open", new, CREATE),
        ("openat", syscall(domain, "open", "rw"), f"../{file}"),
        ("stat", file, buffer),
        ("access", file),
        ("readlink", file, buffer, 200),
        ("truncate", file),
        ("chmod", file),
        ("utimensat", CWD, file),
        ("unlink", file),
        ("mkdir", new),
        ("symlink", "x", new),
        ("rename", file, "rw/new"),
        ("rename", "rw/file", new),
        ("link", file, "rw/new"),
        ("chdir", outside),
    ]:
        assert syscall(domain, *call) == -errno.EACCES, call
    assert [path.read_text() for path in Path("rw2").iterdir()] == ["rw2"]


def test_the_grant_itself_cannot_be_moved(domain):
    for path in ("rw", "rw/", "rw/.", "rw/.."):
        assert syscall(domain, "rename", path, "rw/new") < 0
        assert syscall(domain, "rmdir", path) < 0


def test_a_final_slash_does_not_follow_a_link(domain):
    Path("rw2/empty").mkdir()
    Path("rw/link").symlink_to("../rw2/empty")
    Path("rw/dangling").symlink_to("../rw2/new")
    for call in [
        ("rmdir", "rw/link/"),
        ("rmdir", "rw/link/."),
        ("rename", "rw/link//", "rw/new"),
        ("link", "rw/link/", "rw/new"),
        ("mkdir", "rw/dangling/"),
        ("open", "rw/dangling", CREATE),
        ("lstat", "rw/link/", bytes(200)),
    ]:
        assert syscall(domain, *call) < 0, call
    assert sorted(path.name for path in Path("rw2").iterdir()) == ["empty", "file"]


def test_read_only(domain):
    before, descriptor = Path("ro/file").stat(), syscall(domain, "open", "ro/file")
    for call in [
        ("open", "ro/file", os.O_WRONLY),
        ("open", "ro/file", os.O_TRUNC),
        ("open", "ro/new", os.O_CREAT),
        ("open", "ro", os.O_TMPFILE | os.O_RDWR),
        ("access", "ro/file", os.W_OK),
        ("truncate", "ro/file"),
        ("chmod", "ro/file"),
        ("utimensat", CWD, "ro/file"),
        ("unlink", "ro/file"),
        ("mkdir", "ro/new"),
        ("link", "ro/file", "rw/new"),
        ("rename", "ro/file", "rw/new"),
        ("fchmod", descriptor),
        ("ftruncate", descriptor),
        ("utimensat", descriptor),
    ]:
        assert syscall(domain, *call) < 0, call
    assert Path("ro/file").stat().st_ctime_ns == before.st_ctime_ns


def test_a_new_file_is_never_set_user_id(domain):
    descriptor = syscall(domain, "open", "rw/new", CREATE, 0o6777)
    assert syscall(domain, "fchmod", descriptor, 0o6700) == 0
    assert stat.S_IMODE(Path("rw/new").stat().st_mode) == 0o700


def test_a_mapped_file_is_a_copy(domain):
    descriptor = syscall(domain, "open", "rw/file", os.O_RDWR)
    assert syscall(domain, "mmap", 0, PAGE, WRITE, SHARED, descriptor) == -errno.ENODEV
    address = syscall(domain, "mmap", 0, 2 * PAGE, WRITE, PRIVATE, descriptor)
    Path("rw/file").write_text("changed")
    assert domain.read(address, 2 * PAGE) == b"rw".ljust(2 * PAGE, b"\0")


def test_a_mapped_file_never_turns_to_zeros(domain):
    Path("rw/file").write_bytes(b"x" * 2 * PAGE)
    address = syscall(domain, "mmap", 0, PAGE, WRITE, PRIVATE, syscall(domain, "open", "rw/file"))
    assert syscall(domain, "madvise", address, PAGE, 4) == -errno.EINVAL
    assert syscall(domain, "mremap", address, PAGE, 2 * PAGE, 1) == -errno.ENOMEM
    assert domain.read(address, PAGE) == b"x" * PAGE
    assert syscall(domain, "mmap", address, PAGE, WRITE, PRIVATE | ANONYMOUS | FIXED) == address
    assert syscall(domain, "madvise", address, PAGE, 4) == 0


def test_a_moved_directory_is_not_mistaken_for_its_successor(domain):
    Path("rw/logs").mkdir()
    descriptor = syscall(domain, "open", "rw/logs")
    assert syscall(domain, "chdir", "rw/logs") == 0
    Path("rw/logs").rename("rw/old")
    Path("rw/logs").mkdir()
    Path("rw/logs/new").touch()
    for start in (descriptor, CWD):
        assert syscall(domain, "unlinkat", start, "new") == -errno.ESTALE
    assert Path("rw/logs/new").exists()


def test_a_removed_directory_can_be_left(domain):
    Path("rw/gone").mkdir()
    assert syscall(domain, "chdir", "rw/gone") == syscall(domain, "rmdir", "../gone") == 0
    assert syscall(domain, "chdir", "..") == 0
    assert content(domain, "file") == b"rw"


def test_the_nearest_and_widest_grant_serves(module, tmp_path):
    inner = tmp_path / "a"
    inner.mkdir()
    for outer in (tmp_path, f"{inner}/."):
        domain = sfi.Domain(module, directories={outer: "ro", inner: "rw"})
        assert syscall(domain, "access", inner, os.W_OK) == 0


def test_descriptors_run_out(domain):
    results = [syscall(domain, "open", "ro/file") for _ in range(257)]
    assert results == [*range(256), -errno.EMFILE]


def test_no_grant_reaches_procfs(module):
    domain = sfi.Domain(module, directories={"/": "ro"})
    assert syscall(domain, "open", "/etc/passwd") == 0
    for path in ("/proc", "/proc/self/maps", "/proc/self/cwd", "/dev/fd/1", "/dev/fd/0/.."):
        assert syscall(domain, "open", path) < 0
    with pytest.raises(sfi.Error, match="procfs"):
        sfi.Domain(module, directories={"/proc/self": "ro"})


def test_nothing_tells_which_names_procfs_has(module, tmp_path):
    domain = sfi.Domain(module, directories={"/": "ro"})
    start, end, _ = mappings()[0]
    for index, name in enumerate([f"map_files/{start:x}-{end:x}", "map_files/1-2", "../../etc"]):
        link = tmp_path / f"link{index}"
        link.symlink_to(f"{os.path.relpath('/proc', tmp_path.resolve())}/self/{name}")
        assert syscall(domain, "lstat", f"/proc/self/{name}", bytes(200)) == -errno.EACCES
        assert syscall(domain, "stat", link, bytes(200)) == -errno.EACCES
        assert syscall(domain, "lstat", link, bytes(200)) == 0
    assert syscall(domain, "open", "/dev/null") == 0
    assert syscall(domain, "open", "/dev/absent") == -errno.ENOENT


@pytest.mark.parametrize(
    ("target", "place", "is_inside"),
    [
        ("file", "rw/link", True),
        ("./a//b/", "rw/link", True),
        ("../../file", "rw/a/b/link", True),
        ("..", "rw/link", False),
        ("/etc/passwd", "rw/link", False),
        ("../../../rw2", "rw/a/b/link", False),
        ("here/..", "rw/a/link", False),
        ("..", "rw/here/here/link", False),
    ],
)
def test_no_link_that_leads_out_can_be_made(domain, target, place, is_inside):
    Path("rw/a/b").mkdir(parents=True)
    assert syscall(domain, "symlink", ".", "rw/here") == 0
    assert syscall(domain, "symlink", target, place) == (0 if is_inside else -errno.EPERM)


def test_no_link_can_be_moved_to_where_it_leads_out(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in "rw/a/b/c", "rw/d/e", "second":
        Path(path).mkdir(parents=True)
    domain = sfi.Domain(module, directories={"rw": "rw", "second": "rw"})
    assert syscall(domain, "symlink", "../../..", "rw/a/b/c/link") == 0
    exchange = 2
    for call in [
        ("rename", "rw/a/b/c/link", "rw/a/link"),
        ("link", "rw/a/b/c/link", "rw/a/b/link"),
        ("rename", "rw/a/b", "rw/b"),
        ("rename", "rw/a/b/", "second/b"),
        ("renameat2", CWD, "rw/d", CWD, "rw/a/b", exchange),
    ]:
        assert syscall(domain, *call) == -errno.EPERM, call
    for old, new in ("rw/a/b", "rw/d/e/b"), ("rw/d/e/b", "rw/a/b"), ("rw/a", "second/a"):
        assert syscall(domain, "rename", old, new) == 0


def test_links_and_moves_wait_for_those_of_another_process(module, tmp_path):
    """That process is played by the lock that it would hold."""
    domain = sfi.Domain(module, directories={tmp_path: "rw"}, timeout=1)
    whole_file = struct.pack("h30x", fcntl.F_RDLCK)
    number = syscall(domain, "open", tmp_path)
    assert syscall(domain, "fcntl", number, fcntl.F_SETLK, whole_file) == -errno.ENOLCK
    other = os.open(tmp_path, os.O_RDONLY)
    fcntl.fcntl(other, fcntl.F_OFD_SETLK, whole_file)
    with pytest.raises(sfi.Timeout):
        syscall(domain, "symlink", "x", tmp_path / "link")
    os.close(other)
