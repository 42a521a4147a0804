"""A shared mapping of a file is a copy, which must follow the domain's own changes to the file."""

import errno
import os
import random

import pytest
from calls import FIXED, PAGE, PRIVATE, READ, SHARED, descriptors, mmap, put, syscall

import sfi
from support import build_module, run_module

SIZE = 6 * PAGE
CONTENT = random.Random(0).randbytes(4 * PAGE + 100)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    return tmp_path / "file"


@pytest.fixture
def writer(module, path):
    return sfi.Domain(module, directories={path.parent: "rw"})


def mapped(domain, path, *, size=SIZE, offset=0, flags=SHARED, at=0):
    number = syscall(domain, "open", path)
    address = syscall(domain, "mmap", at, size, READ, flags, number, offset)
    assert address > 0
    syscall(domain, "close", number)
    return address


def test_every_change_shows(writer, path):
    whole, part = mapped(writer, path), mapped(writer, path, size=PAGE, offset=2 * PAGE)
    private = mapped(writer, path, flags=PRIVATE)
    os.link(path, path.with_name("link"))
    plain = syscall(writer, "open", path.with_name("link"), os.O_WRONLY)
    log = syscall(writer, "open", path, os.O_WRONLY | os.O_APPEND)
    choose = random.Random(1)
    for _ in range(300):
        data, at = choose.randbytes(choose.choice([1, 100, PAGE + 1])), choose.randrange(SIZE)
        number = choose.choice([plain, log])
        call = choose.choice(
            [
                ("write", number, data, len(data)),
                ("pwrite64", number, data, len(data), at),
                ("lseek", number, at, os.SEEK_SET),
                ("ftruncate", number, at),
                ("truncate", path, at),
                ("creat", path, 0o600),
            ]
        )
        assert syscall(writer, *call) >= 0
        want = path.read_bytes().ljust(SIZE, b"\0")
        assert writer.read(whole, SIZE) == want[:SIZE], call[0]
        assert writer.read(part, PAGE) == want[2 * PAGE : 3 * PAGE], call[0]
    assert writer.read(private, len(CONTENT)) == CONTENT
    assert syscall(writer, "getrandom", whole, 1) == -errno.EFAULT


def test_only_what_is_still_mapped_changes(writer, path):
    start, other = mapped(writer, path), path.with_name("other")
    other.write_bytes(b"o" * PAGE)
    mapped(writer, other, size=PAGE, flags=SHARED | FIXED, at=start + PAGE)
    assert syscall(writer, "mprotect", start + 2 * PAGE, PAGE, 0) == 0
    new = CONTENT[::-1]
    assert syscall(writer, "write", syscall(writer, "open", path, os.O_RDWR), new, len(new)) > 0
    assert syscall(writer, "access", start + 2 * PAGE, 0) == -errno.EFAULT
    assert syscall(writer, "mprotect", start + 2 * PAGE, PAGE, READ) == 0
    assert writer.read(start, len(new)) == new[:PAGE] + b"o" * PAGE + new[2 * PAGE :]


def test_the_file_stays_open_until_it_is_unmapped(writer, path):
    start = mapped(writer, path)
    syscall(writer, "munmap", start, PAGE)
    assert descriptors(path) == 1
    syscall(writer, "munmap", start, SIZE)
    assert descriptors(path) == 0
    mapped(writer, path)
    writer.reset()
    assert descriptors(path) == 0


def test_a_file_that_cannot_be_written_takes_no_descriptor(module, path):
    domain = sfi.Domain(module, directories={path.parent: "ro"})
    mapped(domain, path)
    assert descriptors(path) == 0


def test_a_temporary_file_is_followed(domain):
    number = syscall(domain, "open", "/tmp", os.O_TMPFILE | os.O_RDWR, 0o600)
    start = mapped(domain, f"/dev/fd/{number}")
    assert syscall(domain, "write", number, b"text", 4) == 4
    assert domain.read(start, 5) == b"text\0"


def test_a_given_file_is_followed_until_it_is_taken_back(domain, path):
    with path.open("r+") as file:
        number = domain.add_file("/given", file)
    start = mapped(domain, "/given")
    assert syscall(domain, "write", number, b"text", 4) == 4
    domain.remove_file("/given")
    assert domain.read(start, 4) == b"text"
    assert descriptors(path) == 0


def test_a_copy_that_cannot_follow_ends_the_call(module, path):
    domain = sfi.Domain(module, directories={path.parent: "rw"}, mapping_limit=32)
    number, data = syscall(domain, "open", path, os.O_WRONLY), put(domain, b"x")
    mapped(domain, path)
    # To change a page in the middle takes two more mappings for a moment.
    start = mmap(domain, 64 * PAGE)
    results = [syscall(domain, "mprotect", start + n * PAGE, PAGE, 0) for n in range(1, 64, 2)]
    assert -errno.ENOMEM in results
    with pytest.raises(sfi.Error, match="mapping of a file up to date"):
        syscall(domain, "pwrite64", number, data, 1, 2 * PAGE)


THREADS = """
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
enum { THREADS = 4, WRITES = 2000, SIZE = THREADS * WRITES * 3 };
static int file;
static void *run(void *text) {
    for (int i = 0; i < WRITES; i++) write(file, text, 3),
        munmap(mmap(0, 1, 1, MAP_SHARED, file + 1, 0), 1);
    return 0;
}
int main(void) {
    static char want[SIZE], *texts[] = {"abc", "def", "ghi", "jkl"};
    pthread_t threads[THREADS];
    file = creat("file", 0600);
    char *copy = mmap(0, SIZE, PROT_READ, MAP_SHARED, open("file", O_RDONLY), 0);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], 0, run, texts[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], 0);
    return read(file + 1, want, SIZE) != SIZE || memcmp(copy, want, SIZE);
}
"""


def test_threads_that_share_a_descriptor_leave_nothing_stale(tmp_path):
    program = build_module(tmp_path / "threads.c", THREADS, "--threads")
    run_module(program, options=["--dir", tmp_path], cwd=tmp_path)
