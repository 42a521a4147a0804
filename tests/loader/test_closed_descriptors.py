"""A host closes all of its descriptors and opens others, as a daemon does when it starts."""

import sys
from pathlib import Path

import pytest

from support import run

HOST = """
import ctypes, errno, fcntl, gc, os, signal, struct, sys, sfi
from pathlib import Path
from calls import syscall

module = sfi.Module(sys.argv[1])
os.chdir(sys.argv[2])
CONTENT = b"the host's own\\n" * 200_000
Path("log").write_bytes(CONTENT)

def reopen(path="log", flags=os.O_RDWR):
    global opened
    os.closerange(3, 1000)
    opened = [os.open(path, flags) for _ in range(20)]

def works(domain):
    # The second is on a lazy page.
    domain.function("churn")(1)
    return domain.function("add")(1, 2) == 3

def scene():
{scene}

scene()
del module
gc.collect()
for number in opened:
    os.fstat(number)
assert Path("log").read_bytes() == CONTENT
assert os.getcwd() + "/log" not in Path("/proc/self/maps").read_text()
"""

SCENES = {
    "module": """
    old = sfi.Domain(module)
    reopen()
    assert works(old) and works(sfi.Domain(module)) and works(sfi.Domain(module))
    assert Path("/proc/self/maps").read_text().count("sfi-module") > 0
    """,
    "module from memory": """
    loaded = sfi.Module.from_bytes("m", Path(sys.argv[1]).read_bytes())
    reopen()
    assert works(sfi.Domain(loaded))
    """,
    "module under perf": """
    os.environ.update(SFI_PERF="1", TMPDIR=os.getcwd())
    loaded = sfi.Module(sys.argv[1])
    reopen()
    assert works(sfi.Domain(loaded))
    """,
    "lazy pages without write-execute": """
    ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)  # PR_SET_MDWE, where the kernel has it
    domain = sfi.Domain(module)
    reopen()
    assert works(domain)
    """,
    "region": """
    region = sfi.Region(1 << 20)
    region.write(8192, b"shared!\\0")
    reopen()
    writer, reader = sfi.Domain(module), sfi.Domain(module)
    writer.function("store")(writer.share(region, "rw"))
    address = reader.share(region, "ro")
    def is_whole():
        return reader.function("load")(address) == 1 and reader.read(address + 8192, 6) == b"shared"
    if os.fork() == 0:
        status = not is_whole()
        region.write(8192, b"private")
        os._exit(status)
    assert os.wait()[1] == 0 and is_whole()
    """,
    "directory": """
    for name in "granted", "other":
        os.mkdir(name)
        Path(name, name).touch()
    domain = sfi.Domain(module, directories={"granted": "rw"})
    reopen("other", os.O_PATH)
    assert syscall(domain, "open", "granted/other") == -errno.ENOENT
    assert syscall(domain, "open", "granted/granted") >= 0
    os.rename("granted", "moved"), os.rename("other", "granted")
    reopen("granted", os.O_PATH)
    assert syscall(domain, "open", "granted/other") == -errno.ESTALE
    """,
    "open files": """
    with open("log", "r+") as granted:
        domain = sfi.Domain(module, directories={".": "rw"}, descriptors={0: granted})
    buffer = domain.allocate(256)
    assert syscall(domain, "open", "log", os.O_RDWR) == 1
    assert syscall(domain, "open", ".") == 2
    assert syscall(domain, "open", "log", os.O_PATH) == 3
    assert syscall(domain, "pipe", buffer) == 0
    reopen()
    for number in range(6):
        for call in [
            ("read", number, buffer, 8),
            ("write", number, b"x", 1),
            ("fstat", number, buffer),
            ("ftruncate", number, 0),
            ("lseek", number, 1, 0),
            ("fcntl", number, fcntl.F_GETFL),
            ("mmap", 0, 4096, 1, 2, number),
            ("poll", struct.pack("ihh", number, 1, 0), 1, 0),
        ]:
            assert syscall(domain, *call) == -errno.EBADF, call
    assert syscall(domain, "openat", 2, "log") == -errno.EBADF
    assert syscall(domain, "close", 1) == 0
    assert syscall(domain, "read", syscall(domain, "open", "log"), buffer, 8) == 8
    """,
    "another domain's file": """
    Path("data").touch()
    first, second = (sfi.Domain(module, directories={".": it}) for it in ("ro", "rw"))
    numbers = [syscall(first, "open", "data") for _ in range(10)]
    os.closerange(3, 1000)
    others = [syscall(second, "open", "data", os.O_RDWR) for _ in range(20)]
    assert {syscall(first, "write", number, b"x", 1) for number in numbers} == {-errno.EBADF}
    first.close()
    assert {syscall(second, "write", number, b"x", 1) for number in others} == {1}
    reopen()
    """,
    "files that the host has given a signal": """
    domain = sfi.Domain(module, directories={".": "rw"})
    number = syscall(domain, "open", "log", os.O_RDWR)
    reopen()
    for own in opened:
        fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGIO)
    assert syscall(domain, "write", number, b"x", 1) == -errno.EBADF
    """,
    "descriptor that waits for a lock": """
    domain = sfi.Domain(module, directories={".": "rw"})
    fcntl.lockf(os.open("log", os.O_RDWR), fcntl.LOCK_SH)
    syscall(domain, "close", syscall(domain, "open", "log"))
    reopen()
    number = syscall(domain, "open", "log")
    assert syscall(domain, "lseek", number, 5, os.SEEK_SET) == 5
    syscall(domain, "close", number)
    assert {os.lseek(number, 0, os.SEEK_CUR) for number in opened} == {0}
    """,
    "call that is waiting": """
    # With both ends in one descriptor, closing it ends no read that is in progress.
    os.mkfifo("fifo")
    domain = sfi.Domain(module, descriptors={0: os.open("fifo", os.O_RDWR)})
    buffer = domain.allocate(8)
    signal.signal(signal.SIGALRM, lambda *_: reopen())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    assert syscall(domain, "read", 0, buffer, 8) == -errno.EBADF
    """,
}


@pytest.mark.parametrize("scene", SCENES)
def test_the_loader_leaves_the_new_files_alone(guest_path, tmp_path, scene):
    host = HOST.format(scene=SCENES[scene])
    run(sys.executable, "-B", "-c", host, guest_path, tmp_path, cwd=Path(__file__).parent)


TWO_LOADERS = """
import ctypes, errno, os, sys, sfi
from calls import syscall
other, module = ctypes.CDLL(sys.argv[3]), sfi.Module(sys.argv[1])
os.chdir(sys.argv[2])
domain = sfi.Domain(module, directories={".": "rw"})
numbers = [syscall(domain, "open", "first", os.O_RDWR | os.O_CREAT, 0o600) for _ in range(20)]
os.closerange(3, 1000)
other.open_many(sys.argv[1].encode())
assert {syscall(domain, "write", number, b"x", 1) for number in numbers} == {-errno.EBADF}
"""

OTHER_LOADER = """
#include "host.h"
#include <fcntl.h>
#include <sys/syscall.h>
TEST(unused) {}
void open_many(const char *path) {
  OK(sfi_module_open(path, SFI_PROTECT_ALL, &module));
  uint64_t name, number;
  sfi_domain *domain = domain_with_file("second", &name);
  sfi_function raw = function("raw_syscall");
  for (int i = 0; i < 40; i++) {
    OK(sfi_call(domain, &raw, (uint64_t[]){SYS_open, name, O_RDWR | O_CREAT, 0600}, 4, &number));
    CHECK(number == i);
  }
}
"""


def test_a_second_copy_of_the_loader_keeps_its_files(guest_path, sfi_flags, tmp_path):
    (tmp_path / "other.c").write_text(OTHER_LOADER)
    here = Path(__file__).parent
    options = ["-shared", "-fPIC", f"-I{here / 'hosts'}", *sfi_flags]
    run("gcc", "other.c", "-o", "other.so", *options, cwd=tmp_path)
    arguments = [guest_path, tmp_path, tmp_path / "other.so"]
    run(sys.executable, "-B", "-c", TWO_LOADERS, *arguments, cwd=here)
