"""Prints how much two or more worker threads speed up each codec, natively and in a domain."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = {"vpx": 8, "x264": 12, "zstd": 12}
REPEATS = 5


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(*command: object) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def main() -> None:
    workers = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        compiled, native, module = (Path(folder, name) for name in ("a.o", "native", "a.sfi"))
        source = ROOT / "tests/loader/guest/codecs.c"
        run("gcc", "-O2", "-c", "-I", ROOT / "testbins/include", source, "-o", compiled)
        # Only the shared build of the system's zstd has threads.
        zstd = run("gcc", "-print-file-name=libzstd.so").strip()
        inputs = [compiled, "-l:libvpx.a", "-l:libx264.a", zstd, "-lm"]
        run("gcc", "-o", native, *inputs)
        run("sfi-link", "--threads", "-o", module, *inputs)
        print(f"best of {REPEATS}, in seconds, with 1 and with {workers} threads")
        for codec, rounds in ROUNDS.items():
            sides: dict[str, list[object]] = {"native": [native], "domain": ["sfi-run", module]}
            cases = [(side, threads) for side in sides for threads in (1, workers)]
            times = [
                [seconds(*sides[side], codec, threads, rounds) for side, threads in cases]
                for _ in range(REPEATS)
            ]
            best = dict(zip(cases, map(min, zip(*times, strict=True)), strict=True))
            for side in sides:
                one, many = best[side, 1], best[side, workers]
                print(f"{codec:5} {side:7} {one:6.2f} {many:6.2f}  speed-up {one / many:.2f}")


if __name__ == "__main__":
    main()
