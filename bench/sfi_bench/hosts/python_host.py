"""Calls and buffers from Python, beside ctypes and cffi. It is run and prints as host.h says."""

import ctypes
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import cffi
import numpy as np

import sfi

CALLS = 10_000
COPIES = 1000
REPEATS = 8
BUFFER_SIZE = 4096
MEGABYTE = 1 << 20
LIVE_BUFFERS = 1000
NODES = 20_000
WALK = """
node = head
while node:
    node = node.next
"""
TWO_COPIES = "spare[:] = large; large[:] = spare"

# A name, how many times to run it, the statement through the stubs, and the plain one if that differs.
STUB_STATEMENTS = [
    ("python integer", COPIES, "lib.identity(1000)", ""),
    ("python live buffers", COPIES, "busy.identity(1000)", "lib.identity(1000)"),
    ("python bytes", COPIES, "lib.last(data, 16)", ""),
    ("python new bytes", COPIES, "lib.last(data[1:], 15)", ""),
    ("python new 4 KiB", COPIES, "lib.last(ones[:4096], 4096)", ""),
    ("python new 64 KiB", 256, "lib.last(ones[:65536], 65536)", ""),
    ("python new 1 MiB", 16, "lib.last(ones[1:], len(ones) - 1)", ""),
    ("python array", COPIES, "lib.stamp(array, 16)", ""),
    ("python new list", COPIES, "lib.increment([0])", "lib.increment(byref(c_long()))"),
    (
        "python large",
        16,
        "lib.invert(large, len(large))",
        f"lib.invert(large_array, len(large)); {TWO_COPIES}",
    ),
    (
        "python huge",
        2,
        "lib.invert(huge, len(huge))",
        "lib.invert(huge_array, len(huge)); huge_spare[:] = huge; huge[:] = huge_spare",
    ),
    ("python field", CALLS, "head.value", ""),
    ("python walk", 1, WALK, ""),
]


def plain_library(module: Path) -> ctypes.CDLL:
    """ctypes is given the argument types, so that both sides check them."""
    plain = ctypes.CDLL(str(module.with_suffix(".so")))
    plain.identity.argtypes = [ctypes.c_long]
    plain.last.argtypes = plain.invert.argtypes = ctypes.c_char_p, ctypes.c_long
    plain.stamp.argtypes = np.ctypeslib.ndpointer(np.uint8, flags="C"), ctypes.c_long
    plain.increment.argtypes = [ctypes.POINTER(ctypes.c_long)]
    for function in plain.identity, plain.last, plain.stamp, plain.increment:
        function.restype = ctypes.c_long
    return plain


def time_stubs(module: Path) -> None:
    header, ffi = Path(__file__).with_name("guest.h"), cffi.FFI()
    ffi.cdef("struct node { long value; struct node *next; }; struct node *chain(long);")
    through_cffi = ffi.dlopen(str(module.with_suffix(".so")))
    lib, busy = sfi.load(module, header=header), sfi.load(module, header=header)
    live = [bytearray(BUFFER_SIZE) for _ in range(LIVE_BUFFERS)]
    for buffer in live:
        busy.stamp(buffer, len(buffer))
    large, huge = memoryview(bytearray(MEGABYTE)), memoryview(bytearray(16 * MEGABYTE))
    given = {"data": bytes(16), "array": np.zeros(16, np.uint8), "large": large, "huge": huge}
    given["ones"] = b"1" * (MEGABYTE + 1)
    ours = {"lib": lib, "busy": busy, "head": lib.chain(NODES), **given}
    plain = {"lib": plain_library(module), "head": through_cffi.chain(NODES), **given}
    plain |= {"byref": ctypes.byref, "c_long": ctypes.c_long, "spare": memoryview(bytearray(large))}
    plain["large_array"] = (ctypes.c_char * len(large)).from_buffer(large)
    plain["huge_array"] = (ctypes.c_char * len(huge)).from_buffer(huge)
    plain["huge_spare"] = memoryview(bytearray(huge))
    for name, count, statement, baseline in STUB_STATEMENTS * REPEATS:
        for side, code, names in ("", statement, ours), ("plain ", baseline or statement, plain):
            # The first run closes the twins of the row before.
            seconds = timeit.timeit(code, setup=code, globals=names, number=count)
            print(side + name, seconds * 1e9 / count, sep="\t")
    again = timeit.repeat(lambda: sfi.load(module, header=header), number=1, repeat=REPEATS)
    print("python load", min(again) * 1e9, sep="\t")


def main(module: Path, scale: int) -> None:
    domain, library = sfi.Domain(sfi.Module(module)), ctypes.CDLL(str(module.with_suffix(".so")))
    size = BUFFER_SIZE * scale
    data, address, copy = bytes(size), domain.allocate(size), ctypes.create_string_buffer(size)
    stamp, plain_stamp = domain.function("stamp"), library.stamp
    plain_stamp.argtypes = ctypes.c_char_p, ctypes.c_long

    def with_buffer() -> bytes:
        domain.write(address, data)
        stamp(address, size)
        return domain.read(address, size)

    def with_plain_buffer() -> bytes:
        copy.raw = data
        plain_stamp(copy, size)
        return copy.raw

    rows: list[tuple[str, int, Callable[[], object]]] = [
        ("python plain call", CALLS, library.empty),
        ("python call", CALLS, domain.function("empty")),
        ("python plain buffer", COPIES, with_plain_buffer),
        ("python buffer", COPIES, with_buffer),
    ]
    for name, count, function in rows * REPEATS:
        print(name, timeit.timeit(function, number=count) * 1e9 / count, sep="\t")
    if scale == 1:
        time_stubs(module)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
