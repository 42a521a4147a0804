"""Calls and buffers from Python, beside ctypes. It is run and prints as host.h says."""

import ctypes
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sfi

CALLS = 10_000
COPIES = 1000
REPEATS = 8
BUFFER_SIZE = 4096
STUB_STATEMENTS = {
    "python integer": "lib.identity(1000)",
    "python bytes": "lib.last(data, 16)",
    "python array": "lib.stamp(array, 16)",
}


def time_stubs(module: Path) -> None:
    """ctypes is given the argument types, so that both sides check them."""
    header, plain = Path(__file__).with_name("guest.h"), ctypes.CDLL(str(module.with_suffix(".so")))
    plain.identity.argtypes = [ctypes.c_long]
    plain.last.argtypes = ctypes.c_char_p, ctypes.c_long
    plain.stamp.argtypes = np.ctypeslib.ndpointer(np.uint8, flags="C"), ctypes.c_long
    for function in plain.identity, plain.last, plain.stamp:
        function.restype = ctypes.c_long
    sides = {"": sfi.load(module, header=header), "plain ": plain}
    given = {"data": bytes(16), "array": np.zeros(16, np.uint8)}
    for name, statement in [*STUB_STATEMENTS.items()] * REPEATS:
        for side, library in sides.items():
            seconds = timeit.timeit(statement, globals={"lib": library, **given}, number=COPIES)
            print(side + name, seconds * 1e9 / COPIES, sep="\t")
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
