"""A domain's own record locks belong to it, as a process's do."""

import errno
import fcntl
import os
import struct

import pytest
from calls import put, syscall

import sfi
from support import build_module, link_native, run_module, run_native

FLOCK = struct.Struct("hhqqi4x")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("content")
    return tmp_path / "file"


@pytest.fixture
def domain(module, path):
    with sfi.Domain(module, directories={path.parent: "rw"}) as domain:
        yield domain


def lock(domain, number, kind, start=0, length=0, whence=os.SEEK_SET):
    request = FLOCK.pack(kind, whence, start, length, 0)
    return syscall(domain, "fcntl", number, fcntl.F_SETLK, request)


def seen_by_another(module, path):
    """The kind, start and length of a lock that keeps another domain from writing."""
    with sfi.Domain(module, directories={path.parent: "rw"}) as other:
        request = put(other, FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        assert syscall(other, "fcntl", syscall(other, "open", path), fcntl.F_GETLK, request) == 0
        kind, _, start, length, _ = FLOCK.unpack(other.read(request, FLOCK.size))
        return None if kind == fcntl.F_UNLCK else (kind, start, length)


def test_they_do_not_conflict_with_each_other(module, domain, path):
    reader, writer = (syscall(domain, "open", path, mode) for mode in (os.O_RDONLY, os.O_WRONLY))
    assert lock(domain, reader, fcntl.F_RDLCK, 2, 3) == 0
    assert lock(domain, writer, fcntl.F_WRLCK, 2, 3) == 0
    assert seen_by_another(module, path) == (fcntl.F_WRLCK, 2, 3)
    assert lock(domain, reader, fcntl.F_UNLCK) == 0
    assert seen_by_another(module, path) is None


def test_each_descriptor_has_its_own_access_and_position(module, domain, path):
    both, reader = (syscall(domain, "open", path, mode) for mode in (os.O_RDWR, os.O_RDONLY))
    assert lock(domain, both, fcntl.F_UNLCK) == 0
    assert lock(domain, reader, fcntl.F_WRLCK) == -errno.EBADF
    assert syscall(domain, "lseek", reader, 4) == 4
    assert lock(domain, reader, fcntl.F_RDLCK, 1, 2, os.SEEK_CUR) == 0
    assert seen_by_another(module, path) == (fcntl.F_RDLCK, 5, 2)


@pytest.mark.parametrize("how", ["close", "dup2"])
def test_closing_any_descriptor_releases_them(module, domain, path, how):
    first, second = (syscall(domain, "open", path, os.O_RDWR) for _ in range(2))
    assert lock(domain, first, fcntl.F_WRLCK) == 0
    assert syscall(domain, "close", syscall(domain, "open", path, os.O_PATH)) == 0
    assert seen_by_another(module, path)
    arguments = [second] if how == "close" else [syscall(domain, "open", "/dev/null"), second]
    assert syscall(domain, how, *arguments) >= 0
    assert seen_by_another(module, path) is None


def test_a_close_leaves_an_open_file_s_own_lock(module, domain, path):
    first, second = (syscall(domain, "open", path, os.O_RDWR) for _ in range(2))
    assert lock(domain, first, fcntl.F_WRLCK, 0, 1) == 0
    own = FLOCK.pack(fcntl.F_WRLCK, 0, 5, 1, 0)
    assert syscall(domain, "fcntl", first, fcntl.F_OFD_SETLK, own) == 0
    assert syscall(domain, "close", second) == 0
    assert seen_by_another(module, path) == (fcntl.F_WRLCK, 5, 1)


def test_a_file_that_was_renamed_takes_both_kinds(module, domain, path):
    reader, writer = (syscall(domain, "open", path, mode) for mode in (os.O_RDONLY, os.O_RDWR))
    path = path.rename(path.with_name("moved"))
    assert (
        lock(domain, reader, fcntl.F_RDLCK, 0, 1) == lock(domain, writer, fcntl.F_WRLCK, 1, 1) == 0
    )
    assert lock(domain, reader, fcntl.F_UNLCK) == 0
    assert seen_by_another(module, path) is None


CONNECTIONS = r"""
#include <sqlite3.h>
#include <stdio.h>
static sqlite3 *connections[3];
static int show(void *unused, int count, char **values, char **names) { return puts(values[0]) < 0; }
static void ask(int index, const char *sql) {
  int status = sqlite3_exec(connections[index], sql, show, 0, 0);
  printf("%d %s: %d\n", index, sql, status);
}
int main(int count, char **words) {
  sqlite3_open(words[1], &connections[0]);
  ask(0, "create table t(x); insert into t values(1), (2)");
  sqlite3_close(connections[0]);
  sqlite3_open_v2(words[1], &connections[0], SQLITE_OPEN_READONLY, 0);
  sqlite3_open(words[1], &connections[1]), sqlite3_open(words[1], &connections[2]);
  for (int index = 0; index < 3; index++) ask(index, "begin; select sum(x) from t");
  ask(1, "insert into t values(3)"), ask(2, "insert into t values(4)"), ask(1, "commit");
  ask(0, "commit"), ask(2, "commit"), ask(1, "commit");
  ask(2, "insert into t values(10)"), ask(0, "select sum(x) from t");
}
"""


def test_sqlite_s_connections_share_a_file(tmp_path):
    module = build_module(tmp_path / "program.c", CONNECTIONS, "-lsqlite3", "-lm")
    native = link_native(tmp_path / "native", tmp_path / "program.c", "-lsqlite3", "-lm")
    expected = run_native(native, tmp_path / "native.db").stdout
    assert expected.endswith("16\n0 select sum(x) from t: 0\n")
    got = run_module(module, tmp_path / "domain.db", options=[f"--dir={tmp_path}:rw"])
    assert got.stdout == expected
    assert (tmp_path / "domain.db").read_bytes() == (tmp_path / "native.db").read_bytes()


SCRIPT = r"""
#include <sqlite3.h>
#include <stdio.h>
static int show(void *unused, int count, char **values, char **names) { return puts(values[0]) < 0; }
int main(int count, char **words) {
  sqlite3 *connection;
  sqlite3_open("wal.db", &connection);
  return sqlite3_exec(connection, words[1], show, 0, 0) || sqlite3_close(connection);
}
"""


def test_sqlite_s_wal_mode_works_alone_and_otherwise_fails_with_its_cause(tmp_path):
    module = build_module(tmp_path / "program.c", SCRIPT, "-lsqlite3", "-lm")
    native = link_native(tmp_path / "native", tmp_path / "program.c", "-lsqlite3", "-lm")
    where = {"options": ["--dir", tmp_path], "cwd": tmp_path}
    fill = "pragma journal_mode=wal; create table t(x); insert into t values(1), (2)"
    assert (
        run_module(module, f"pragma locking_mode=exclusive; {fill}", **where).stdout
        == "exclusive\nwal\n"
    )
    failed = run_module(module, "insert into t values(4)", status=1, **where)
    assert "mmap" in failed.stderr
    assert "cannot be shared while writable" in failed.stderr
    check = "pragma journal_mode; pragma integrity_check; select sum(x) from t"
    assert run_native(native, check, cwd=tmp_path).stdout == "wal\nok\n3\n"
