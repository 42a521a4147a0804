"""Helpers for driving loader/tests/guest/library.c."""

import re
import struct
from pathlib import Path

_HEADER = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h").read_text()
NUMBERS = {name: int(number) for name, number in re.findall(r"__NR_(\w+) (\d+)", _HEADER)}

PAGE = 4096
CWD = -100
READ, WRITE, EXEC = 1, 2, 4
SHARED, PRIVATE, FIXED, ANONYMOUS = 1, 2, 0x10, 0x20


def descriptors(path):
    """How many of this process's descriptors name a file."""
    return sum(entry.resolve() == Path(path) for entry in Path("/proc/self/fd").iterdir())


def put(domain, data):
    """Copy bytes, or a string or path and its zero byte, into the domain."""
    if not isinstance(data, bytes):
        data = str(data).encode() + b"\0"
    address = domain.allocate(len(data))
    domain.write(address, data)
    return address


def syscall(domain, name, *arguments):
    """Make a system call from inside. What is not an integer is passed by address."""
    words = [word if isinstance(word, int) else put(domain, word) for word in arguments]
    return domain.function("raw_syscall")(NUMBERS[name], *words, *[0] * (6 - len(words)))


def mmap(domain, size, protection=READ | WRITE):
    return syscall(domain, "mmap", 0, size, protection, PRIVATE | ANONYMOUS, -1)


def word(domain, address):
    return struct.unpack("q", domain.read(address, 8))[0]


def gate(domain, number):
    """The address of a jump table entry. It adds the domain's first callback, which is entry 2."""
    return domain.add_callback(lambda: 0) + 16 * (number - 2)


def mappings():
    """The start, end and permissions of each mapping of this process."""
    lines = Path("/proc/self/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) (\S+)", lines, re.MULTILINE)
    return [(int(start, 16), int(end, 16), permissions) for start, end, permissions in found]
