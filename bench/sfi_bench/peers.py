"""Builds one library's source natively, as modules, and for wasm2c and Wasmtime."""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from sfi_bench.build_dir import PACKAGE, BuildDir, find_tool, run, tool
from sfi_bench.peer_sources import SOURCES, c_files, fetch
from sfi_bench.sides import Side, build_sides
from sfi_bench.suite import ELAPSED_TIME, SERVER, Library, Program

CLANG = "clang-22"
LINKER = "wasm-ld-22"
WASM = PACKAGE / "wasm"
WASI_LIBRARIES = Path("/usr/lib/wasm32-wasi")
WASI_ENOSYS = 52

WASM_FLAGS = [
    "--target=wasm32-wasip1",
    "-nostdlibinc",
    "-isystem/usr/include/wasm32-wasi",
    f"-I{WASM}",
    "-fno-PIE",
    "-mbulk-memory",
    "-D_WASI_EMULATED_SIGNAL",
]
# wasm2c at its fastest: guard pages in place of bounds checks, and the memory's base left in %gs.
SEGUE_FLAGS = [
    "-fno-optimize-sibling-calls",
    "-frounding-math",
    "-mfsgsbase",
    "-DWASM_RT_USE_MMAP=1",
    "-DWASM_RT_MEMCHECK_GUARD_PAGES=1",
    "-DWASM_RT_ALLOW_SEGUE=1",
    "-DWASM_RT_SEGUE_FREE_SEGMENT=1",
]


def missing_tools() -> list[str]:
    missing = [name for name in (CLANG, LINKER, "cargo") if not find_tool(name)]
    return missing if WASI_LIBRARIES.is_dir() else [*missing, "wasi-libc"]


def wabt_prefix() -> Path:
    return tool("wasm2c").resolve().parent.parent


def installed_peers() -> dict[str, str]:
    """Each peer's version."""
    peers = {}
    # An older wasm2c would ignore the Segue flags, which would flatter us.
    if find_tool("wasm2c") and "SEGUE_FREE" in (wabt_prefix() / "include/wasm-rt.h").read_text():
        peers["wasm2c"] = run("wasm2c", "--version").strip()
    if importlib.util.find_spec("wasmtime"):
        peers["wasmtime"] = importlib.metadata.version("wasmtime")
    return peers


def link_wasm(build_dir: BuildDir, objects: Sequence[Path]) -> Path:
    resources = Path(run(CLANG, "-print-resource-dir").strip())
    runtime = [
        WASI_LIBRARIES / "crt1-command.o",
        WASI_LIBRARIES / "libc.a",
        resources / "lib/wasi/libclang_rt.builtins-wasm32.a",
    ]
    return build_dir.make("m.wasm", LINKER, *objects, *runtime, "-z", "stack-size=1048576")


def wasm2c_side(build_dir: BuildDir, wasm: Path, _version: str) -> Side:
    prefix = wabt_prefix()
    runtime = prefix / "share/wabt/wasm2c"
    translated = build_dir.make("m.c", "wasm2c", "-n", "m", wasm)
    header = translated.with_suffix(".h")
    imports = re.findall(r"^u32 (w2c_wasi_\w+)\(", header.read_text(), re.MULTILINE)
    refusals = "".join(
        f"__attribute__((weak)) unsigned {name}(void) {{ return {WASI_ENOSYS}; }}\n"
        for name in imports
    )
    sources = [translated, WASM / "wasi.c", build_dir.write("refusals.c", refusals)]
    sources += [runtime / "wasm-rt-impl.c", runtime / "wasm-rt-mem-impl.c"]
    flags = [
        *SEGUE_FLAGS,
        *(f"-I{each}" for each in (build_dir.folder, runtime, prefix / "include")),
    ]
    objects = [
        build_dir.compile(source, *flags, compiler=CLANG, headers=[header]) for source in sources
    ]
    return Side("wasm2c", [build_dir.make("wasm2c", "cc", "-static-pie", *objects, "-lm")])


def wasmtime_side(build_dir: BuildDir, wasm: Path, version: str) -> Side:
    script = WASM / "run_wasmtime.py"
    compiled = build_dir.make(f"m-{version}.cwasm", sys.executable, script, wasm)
    return Side("wasmtime", [sys.executable, script, compiled])


SIDES = {"wasm2c": wasm2c_side, "wasmtime": wasmtime_side}


def build(
    build_dir: BuildDir, library: Library, policies: Sequence[str], sizes: Sequence[str]
) -> Program:
    build_dir, source = build_dir.at(library.name), SOURCES[library.name]
    folder = fetch(build_dir.at("crate"), source)
    # WASI has no clock of processor time, and all sides must use the same one.
    flags = [ELAPSED_TIME, *source.flags.split(), f"-I{folder}"]

    def compile_all(target: BuildDir, *more: str) -> list[Path]:
        groups = {"kernels": [library.source, *SERVER], "library": c_files(folder, source)}
        return [
            target.at(group).compile(path, *flags, *more, compiler=CLANG)
            for group, paths in groups.items()
            for path in paths
        ]

    sides = build_sides(build_dir, [*compile_all(build_dir.at("x86")), "-lm"], policies)
    wasm_dir = build_dir.at("wasm")
    wasm = link_wasm(wasm_dir, compile_all(wasm_dir, *WASM_FLAGS))
    sides += [SIDES[peer](wasm_dir, wasm, version) for peer, version in installed_peers().items()]
    return Program(library.name, sides, library.cases(sizes))
