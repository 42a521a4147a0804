import errno
import os
import random
import stat
import struct
import sys
from pathlib import Path

import pytest
from calls import (
    ANONYMOUS,
    EXEC,
    FIXED,
    NUMBERS,
    PAGE,
    PRIVATE,
    READ,
    SHARED,
    WRITE,
    mappings,
    mmap,
    put,
    syscall,
)

import sfi
from support import run

CREATE = os.O_CREAT | os.O_WRONLY
CWD = -100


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
        "poll",
        "ppoll",
        "select",
        "pselect6",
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


class TestDirectories:
    @pytest.fixture
    def domain(self, module, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for name in ("rw", "ro", "rw2"):
            Path(name).mkdir()
            Path(name, "file").write_text(name)
        Path("rw/up").symlink_to("..")
        Path("rw/absolute").symlink_to(tmp_path / "rw2")
        Path("rw/inside").symlink_to("file")
        return sfi.Domain(module, directories={"rw": "rw", tmp_path / "ro": "ro"})

    def content(self, domain, path, directory=CWD):
        buffer, descriptor = domain.allocate(10), syscall(domain, "openat", directory, path)
        return domain.read(buffer, syscall(domain, "read", descriptor, buffer, 10))

    def test_paths_inside(self, domain, tmp_path):
        for path in ("rw/file", "./rw//./file", "rw/inside", tmp_path / "rw/file"):
            assert self.content(domain, path) == b"rw"
        assert self.content(domain, "file", syscall(domain, "open", "ro")) == b"ro"
        assert syscall(domain, "open", "rw/file/") == -errno.ENOTDIR
        assert syscall(domain, "chdir", "rw") == 0
        assert self.content(domain, "../ro/file") == b"ro"
        assert Path.cwd() == tmp_path

    @pytest.mark.parametrize("outside", ["rw2", "rw/../rw2", "rw/up/rw2", "rw/absolute"])
    def test_no_path_leads_out(self, domain, outside):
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

    def test_the_grant_itself_cannot_be_moved(self, domain):
        for path in ("rw", "rw/", "rw/.", "rw/.."):
            assert syscall(domain, "rename", path, "rw/new") < 0
            assert syscall(domain, "rmdir", path) < 0

    def test_a_final_slash_does_not_follow_a_link(self, domain):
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

    def test_read_only(self, domain):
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

    def test_a_new_file_is_never_set_user_id(self, domain):
        descriptor = syscall(domain, "open", "rw/new", CREATE, 0o6777)
        assert syscall(domain, "fchmod", descriptor, 0o6700) == 0
        assert stat.S_IMODE(Path("rw/new").stat().st_mode) == 0o700

    def test_a_mapped_file_is_a_copy(self, domain):
        descriptor = syscall(domain, "open", "rw/file", os.O_RDWR)
        assert syscall(domain, "mmap", 0, PAGE, WRITE, SHARED, descriptor) == -errno.ENODEV
        address = syscall(domain, "mmap", 0, 2 * PAGE, WRITE, PRIVATE, descriptor)
        Path("rw/file").write_text("changed")
        assert domain.read(address, 2 * PAGE) == b"rw".ljust(2 * PAGE, b"\0")

    def test_a_mapped_file_never_turns_to_zeros(self, domain):
        Path("rw/file").write_bytes(b"x" * 2 * PAGE)
        address = syscall(
            domain, "mmap", 0, PAGE, WRITE, PRIVATE, syscall(domain, "open", "rw/file")
        )
        assert syscall(domain, "madvise", address, PAGE, 4) == -errno.EINVAL
        assert syscall(domain, "mremap", address, PAGE, 2 * PAGE, 1) == -errno.ENOMEM
        assert domain.read(address, PAGE) == b"x" * PAGE
        assert syscall(domain, "mmap", address, PAGE, WRITE, PRIVATE | ANONYMOUS | FIXED) == address
        assert syscall(domain, "madvise", address, PAGE, 4) == 0

    def test_a_moved_directory_is_not_mistaken_for_its_successor(self, domain):
        Path("rw/logs").mkdir()
        descriptor = syscall(domain, "open", "rw/logs")
        assert syscall(domain, "chdir", "rw/logs") == 0
        Path("rw/logs").rename("rw/old")
        Path("rw/logs").mkdir()
        Path("rw/logs/new").touch()
        for start in (descriptor, CWD):
            assert syscall(domain, "unlinkat", start, "new") == -errno.ESTALE
        assert Path("rw/logs/new").exists()

    def test_a_removed_directory_can_be_left(self, domain):
        Path("rw/gone").mkdir()
        assert syscall(domain, "chdir", "rw/gone") == syscall(domain, "rmdir", "../gone") == 0
        assert syscall(domain, "chdir", "..") == 0
        assert self.content(domain, "file") == b"rw"

    def test_the_nearest_and_widest_grant_serves(self, module, tmp_path):
        inner = tmp_path / "a"
        inner.mkdir()
        for outer in (tmp_path, f"{inner}/."):
            domain = sfi.Domain(module, directories={outer: "ro", inner: "rw"})
            assert syscall(domain, "access", inner, os.W_OK) == 0

    def test_descriptors_run_out(self, domain):
        results = [syscall(domain, "open", "ro/file") for _ in range(257)]
        assert results == [*range(256), -errno.EMFILE]

    def test_no_grant_reaches_procfs(self, module):
        domain = sfi.Domain(module, directories={"/": "ro"})
        assert syscall(domain, "open", "/etc/passwd") == 0
        for path in ("/proc", "/proc/self/maps", "/proc/self/cwd", "/dev/fd/0"):
            assert syscall(domain, "open", path) < 0
        with pytest.raises(sfi.Error, match="procfs"):
            sfi.Domain(module, directories={"/proc/self": "ro"})

    def test_nothing_tells_which_names_procfs_has(self, module, tmp_path):
        domain = sfi.Domain(module, directories={"/": "ro"})
        start, end, _ = mappings()[0]
        for index, name in enumerate(
            [f"map_files/{start:x}-{end:x}", "map_files/1-2", "../../etc"]
        ):
            link = tmp_path / f"link{index}"
            link.symlink_to(f"{os.path.relpath('/proc', tmp_path.resolve())}/self/{name}")
            assert syscall(domain, "lstat", f"/proc/self/{name}", bytes(200)) == -errno.EACCES
            assert syscall(domain, "stat", link, bytes(200)) == -errno.EACCES
            assert syscall(domain, "lstat", link, bytes(200)) == 0
        assert syscall(domain, "open", "/dev/null") == 0
        assert syscall(domain, "open", "/dev/absent") == -errno.ENOENT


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
