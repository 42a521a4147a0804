"""Sandboxes the system's zlib, times it against native, proxies it, and contains a wild store."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import sfi

SOURCES = Path(__file__).resolve().parent
ROUNDS = 7


class RoundTrip(NamedTuple):
    result: tuple[str, str, str]
    deflate: float
    inflate: float


def step(command: str, folder: Path) -> None:
    print(f"  $ {command}", flush=True)
    subprocess.run(shlex.split(command), cwd=folder, check=True)


def round_trip(command: list[str | Path], data: bytes, **variables: str) -> RoundTrip:
    output = subprocess.check_output(command, input=data, env=os.environ | variables).decode()
    size, packed_size, checksum, deflate, inflate = output.split()
    return RoundTrip((size, packed_size, checksum), float(deflate), float(inflate))


def time_zlib(folder: Path) -> None:
    print("Sandboxing the system's libz.a, with no source:")
    step("gcc -O2 -c round_trip.c", folder)
    step("gcc -static -o native round_trip.o -lz", folder)
    step("sfi-rewrite round_trip.o", folder)
    step("sfi-link -o round_trip.sfi round_trip.sfi.o -lz", folder)
    step("sfi-verify round_trip.sfi", folder)

    sandboxed: list[str | Path] = ["sfi-run", "--anywhere", folder / "round_trip.sfi"]
    compare([folder / "native"], sandboxed)


def proxy_zlib(folder: Path) -> None:
    print("\nSandboxing libz.so.1 under an ordinary program, by LD_LIBRARY_PATH=proxies alone:")
    step("gcc -o ordinary round_trip.o -lz", folder)
    step("sfi-proxy libz.so.1 -o proxies", folder)
    compare([folder / "ordinary"], [folder / "ordinary"], LD_LIBRARY_PATH=str(folder / "proxies"))


def compare(plain_command: list[str | Path], command: list[str | Path], **variables: str) -> None:
    sample = subprocess.check_output(["gcc", "-print-file-name=libc.a"], text=True).strip()
    data = Path(sample).read_bytes()
    native, sandboxed = [], []
    for _ in range(ROUNDS):
        native.append(round_trip(plain_command, data))
        sandboxed.append(round_trip(command, data, **variables))
    if len({run.result for run in native + sandboxed}) != 1:
        raise SystemExit("the sandboxed zlib gave another result than the native one")

    size, packed_size, checksum = native[0].result
    print(f"\nBoth deflate libc.a from {size} to {packed_size} bytes (CRC {checksum}), and back.")
    print(f"  {f'best of {ROUNDS}':<10}{'native':>12}{'sandboxed':>12}{'overhead':>10}")
    for work in ("deflate", "inflate"):
        plain, guarded = (min(getattr(run, work) for run in runs) for runs in (native, sandboxed))
        print(f"  {work:<10}{plain:>9.1f} ms{guarded:>9.1f} ms{guarded / plain - 1:>+10.1%}")


def contain_wild_store(folder: Path) -> None:
    print("\nA library that stores 0xbad at any address is handed one of the host's:")
    step("gcc -O2 -g -fPIC -c wild_store.c", folder)
    step("gcc -shared -o wild_store.so wild_store.o", folder)
    step("sfi-link -o sandbox.sfi wild_store.o", folder)
    step("sfi-link -o match.sfi wild_store.o --mode match", folder)

    variable = ctypes.c_long(0x600D)
    address = ctypes.addressof(variable)
    print(f"\nThe host's variable at {address:#x} holds {variable.value:#x}.")
    ctypes.CDLL(str(folder / "wild_store.so")).scribble(ctypes.byref(variable))
    print(f"Natively, it is overwritten with {variable.value:#x}.")

    variable.value = 0x600D
    for mode in ("sandbox", "match"):
        domain = sfi.Domain(sfi.Module(folder / f"{mode}.sfi"))
        try:
            domain.function("scribble")(address)
            outcome = "The store landed in the domain's own memory."
        except sfi.Fault as fault:
            outcome = str(fault)
        if variable.value != 0x600D:
            raise SystemExit(f"the store escaped under --mode {mode}")
        print(f"With --mode {mode}, it still holds {variable.value:#x}.")
        print(textwrap.indent(outcome, "  "))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source in SOURCES.glob("*.c"):
            (folder / source.name).write_bytes(source.read_bytes())
        time_zlib(folder)
        proxy_zlib(folder)
        contain_wild_store(folder)


if __name__ == "__main__":
    main()
