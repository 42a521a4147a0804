"""Paths mean in a domain what they do outside, as far as its grants reach."""

import ctypes
import errno
import os
import random
import shutil
import stat
import struct
from functools import partial
from pathlib import Path

import pytest
from calls import CWD, NUMBERS, put, syscall

import sfi

CREATE = os.O_CREAT | os.O_WRONLY
EXCHANGE = 2
LIBC = ctypes.CDLL(None, use_errno=True)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(file.name)


def content(domain, path, directory=CWD):
    buffer, descriptor = domain.allocate(100), syscall(domain, "openat", directory, path)
    if descriptor < 0:
        return descriptor
    return domain.read(buffer, syscall(domain, "read", descriptor, buffer, 100)).decode()


def native_syscall(name, *arguments):
    def word(argument):
        if isinstance(argument, int):
            return ctypes.c_long(argument)
        return ctypes.create_string_buffer(os.fsencode(argument))

    result = LIBC.syscall(NUMBERS[name], *map(word, arguments))
    return -ctypes.get_errno() if result == -1 else result


def plant(top):
    """A tree with each kind of link, deep enough that no generated path climbs out of `top`."""
    shutil.rmtree(top, ignore_errors=True)
    here = top.joinpath(*"123456789")
    make(here / "file", here / "dir/file", here / "dir/dir/file")
    targets = {
        "relative": "dir",
        "absolute": here / "dir/dir",
        "up": "..",
        "dangling": "new",
        "loop": "loop",
        "to-file": "file",
        "slash": "file/",
    }
    for folder in (here, here / "dir"):
        for name, target in targets.items():
            (folder / name).symlink_to(str(target))
    return here, [*targets, "file", "dir", "dir", "dir", "new", ".", ".."]


def listing(top):
    return sorted(
        (str(Path(folder, name)), Path(folder, name).lstat().st_mode)
        for folder, folders, files in os.walk(top)
        for name in folders + files
    )


@pytest.mark.parametrize("seed", range(8))
def test_generated_calls_agree_with_the_kernel(module, tmp_path, seed):
    top, choose = tmp_path / "top", random.Random(seed)
    here, names = plant(top)

    def path():
        parts = choose.choices(names, k=choose.randint(1, 3))
        return "/".join([str(here), *parts]) + choose.choice(["", "", "", "/"])

    flags = [
        0,
        os.O_NOFOLLOW,
        os.O_DIRECTORY,
        os.O_PATH | os.O_NOFOLLOW,
        CREATE,
        CREATE | os.O_EXCL,
    ]
    kinds = [
        lambda: ("stat", path(), bytes(200)),
        lambda: ("lstat", path(), bytes(200)),
        lambda: ("readlink", path(), bytes(200), 200),
        lambda: ("access", path(), os.R_OK),
        lambda: ("open", path(), choose.choice(flags), 0o600),
        lambda: ("truncate", path(), 0),
        lambda: ("utimensat", CWD, path(), 0, choose.choice([0, 0x100])),
    ]
    changes = [
        lambda: ("mkdir", path(), 0o700),
        lambda: ("rmdir", path()),
        lambda: ("unlink", path()),
        lambda: ("symlink", "file", path()),
    ]
    calls = [choose.choice(changes if index % 4 == 0 else kinds)() for index in range(500)]

    def replay(call):
        plant(top)
        results = [call(*each) for each in calls]
        opened = [it for each, it in zip(calls, results, strict=True) if each[0] == "open"]
        for descriptor in filter(lambda result: result >= 0, opened):
            call("close", descriptor)
        # Descriptors' numbers differ.
        pairs = zip(calls, results, strict=True)
        return [
            (*each[:2], min(it, 0) if each[0] == "open" else it) for each, it in pairs
        ] + listing(top)

    # The grant is of a directory that `plant` leaves in place.
    domain = sfi.Domain(module, directories={tmp_path: "rw"})
    pairs = zip(replay(partial(syscall, domain)), replay(native_syscall), strict=True)
    assert [(got, expected) for got, expected in pairs if got != expected] == []


def test_a_directory_is_not_removed_by_the_name_dot(module):
    Path("top/empty").mkdir(parents=True)
    domain = sfi.Domain(module, directories={"top": "rw"})
    assert syscall(domain, "chdir", "top/empty") == 0
    for path in (".", "./", "../empty/.", "../empty/./"):
        assert syscall(domain, "rmdir", path) == -errno.EINVAL


def test_a_link_may_lead_to_any_grant(module, tmp_path):
    make("one/a", "two/b", "elsewhere/c")
    Path("one/absolute").symlink_to(tmp_path / "two/b")
    Path("one/relative").symlink_to("../two/b")
    Path("elsewhere/alternative").symlink_to("../two/b")
    Path("one/indirect").symlink_to(tmp_path / "elsewhere/alternative")
    domain = sfi.Domain(module, directories={"one": "ro", "two": "rw"})
    for link in ("one/absolute", "one/relative", "one/indirect"):
        assert content(domain, link) == "b"
        assert syscall(domain, "access", link, os.W_OK) == 0
    assert content(domain, "elsewhere/alternative") == -errno.EACCES


def test_nothing_tells_what_is_outside(module, tmp_path):
    make("grant/file", "outside/file", "outside/dir/file")
    Path("outside/back").symlink_to("../grant/file")
    Path("outside/loop").symlink_to("loop")
    Path("grant/out").symlink_to("../outside")
    domain = sfi.Domain(module, directories={"grant": "rw"})
    for index, name in enumerate(["file", "file/x", "dir", "absent", "loop"]):
        Path(f"grant/host{index}").symlink_to(tmp_path / "outside" / name)
        assert content(domain, f"grant/host{index}") == -errno.EACCES
    Path("grant/there-and-back").symlink_to("../outside/dir/../../grant/file")
    assert syscall(domain, "symlink", "out/back", "grant/planted") == 0
    for path in (
        "outside/../grant/file",
        "grant/out/../grant/file",
        "grant/out/back",
        "grant/there-and-back",
        "grant/planted",
    ):
        assert Path(path).read_text() == "file"
        assert content(domain, path) == -errno.EACCES


def test_a_grant_s_ancestors_can_be_passed_and_show_nothing(module, tmp_path):
    make("above/grant/file", "above/secret")
    Path("alias").symlink_to("above")
    domain = sfi.Domain(module, directories={"alias/grant": "ro"})
    buffer = domain.allocate(200)
    for folder in (tmp_path / "above", *tmp_path.parents):
        assert syscall(domain, "stat", folder, buffer) == 0
        _, inode, links, mode, *rest = struct.unpack("3QI29I", domain.read(buffer, 144))
        assert (inode, links, mode) == (folder.stat().st_ino, 1, stat.S_IFDIR | 0o111)
        assert not any(rest)
        assert syscall(domain, "mkdir", folder) == -errno.EEXIST
        assert syscall(domain, "open", folder) == -errno.EACCES
    assert domain.read(buffer, syscall(domain, "readlink", "alias", buffer, 200)) == b"above"
    above = syscall(domain, "open", "alias", os.O_PATH)
    assert content(domain, "grant/file", above) == content(domain, "above/grant/file") == "file"
    assert syscall(domain, "getdents64", above, buffer, 200) == -errno.EBADF
    assert syscall(domain, "fchmod", above, 0) == syscall(domain, "utimensat", above) < 0
    for name in ("secret", "absent"):
        assert content(domain, name, above) == -errno.EACCES
        assert syscall(domain, "mkdirat", above, name) == -errno.EACCES
    assert syscall(domain, "chdir", "/") == 0
    assert content(domain, str(tmp_path / "alias/grant/file")[1:]) == "file"


@pytest.mark.parametrize(
    "inner", [{"directories": {"top/a/keys": "ro"}}, {"files": {"top/a/keys/key": "ro"}}]
)
def test_a_read_only_grant_inside_a_writable_one_is_protected(module, tmp_path, inner):
    make("top/a/keys/key", "top/b/file")
    directories = {"top": "rw"} | inner.get("directories", {})
    domain = sfi.Domain(module, **inner | {"directories": directories})
    for link, target in {"l1": "a/keys", "l2": tmp_path / "top/a/keys"}.items():
        assert syscall(domain, "symlink", target, f"top/{link}") == 0
    before = listing("top"), Path("top/a/keys/key").stat().st_ctime_ns
    for keys in ("top/a/keys", "top/l1", "top/l2", "top/b/../a/keys"):
        key = f"{keys}/key"
        assert content(domain, key) == "key"
        for call in [
            ("open", key, os.O_WRONLY),
            ("truncate", key),
            ("chmod", key),
            ("unlink", key),
            ("link", key, "top/new"),
            ("rename", key, "top/new"),
            ("rename", "top/b/file", key),
        ]:
            assert syscall(domain, *call) < 0, call
    for held in ("top/a", "top/a/", "top/a/keys", "top/b/../a"):
        assert syscall(domain, "rename", held, "top/new") == -errno.EBUSY
        assert syscall(domain, "renameat2", CWD, "top/b", CWD, held, EXCHANGE) == -errno.EBUSY
    assert (listing("top"), Path("top/a/keys/key").stat().st_ctime_ns) == before
    assert syscall(domain, "open", "top/a/new", CREATE) >= 0


def test_a_read_only_grant_stays_protected_under_another_name(module):
    make("top/keys/key")
    domain = sfi.Domain(module, directories={"top": "rw", "top/keys": "ro"})
    Path("top/keys").rename("top/moved")
    assert syscall(domain, "open", "top/moved/key", os.O_WRONLY) == -errno.EROFS


def test_the_links_that_name_a_read_only_grant_cannot_be_replaced(module):
    make("top/other", "versions/config")
    Path("top/config").symlink_to("../versions/config")
    domain = sfi.Domain(module, directories={"top": "rw"}, files={"top/config": "ro"})
    assert content(domain, "top/config") == "config"
    assert syscall(domain, "unlink", "top/config") == -errno.EBUSY
    assert syscall(domain, "rename", "top/other", "top/config") == -errno.EBUSY


def test_a_hard_link_is_read_only_for_as_long_as_it_is_the_granted_file(module):
    make("top/key", "top/new")
    Path("top/twin").hardlink_to("top/key")
    domain = sfi.Domain(module, directories={"top": "rw"}, files={"top/key": "ro"})
    assert syscall(domain, "open", "top/twin", os.O_WRONLY) == -errno.EROFS
    Path("top/new").replace("top/key")
    assert syscall(domain, "open", "top/twin", os.O_WRONLY) >= 0
    assert syscall(domain, "open", "top/key", os.O_WRONLY) == -errno.EROFS


def test_one_file_can_be_granted(module):
    make("dir/input", "dir/secret")
    domain = sfi.Domain(module, files={"dir/input": "ro", "dir/output": "rw"})
    assert content(domain, "dir/input") == "input"
    assert content(domain, "dir/secret") == content(domain, "dir") == -errno.EACCES
    assert content(domain, "dir/input/../secret") == -errno.ENOTDIR
    assert syscall(domain, "open", "dir/input", os.O_WRONLY) == -errno.EROFS
    output = syscall(domain, "open", "dir/output", CREATE, 0o600)
    assert syscall(domain, "write", output, put(domain, b"new"), 3) == 3
    assert syscall(domain, "unlink", "dir/output") == -errno.EACCES
    assert syscall(domain, "rename", "dir/output", "dir/other") == -errno.EACCES
    assert Path("dir/output").read_text() == "new"
    for path, message in ("dir", "Is a directory"), ("dir/absent", "No such file"):
        with pytest.raises((sfi.Error, OSError), match=message):
            sfi.Domain(module, files={path: "ro"})


def test_a_file_s_own_grant_takes_nothing_from_its_directory_s(module):
    make("dir/file")
    domain = sfi.Domain(module, directories={"dir": "rw"}, files={"dir/file": "rw"})
    assert syscall(domain, "unlink", "dir/file") == 0
