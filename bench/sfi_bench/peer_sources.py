"""The C sources that the comparison with WebAssembly needs. Crates carry them, and cargo fetches those."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sfi_bench.build_dir import BuildDir, run


@dataclass(frozen=True)
class Source:
    """`flags` hold for every side, and turn off what WebAssembly cannot have."""

    crate: str
    version: str
    folder: str
    files: str
    flags: str = ""


SOURCES = {
    "bzip2": Source(
        "bzip2-sys",
        "0.1.13",
        "bzip2-1.0.8",
        "blocksort bzlib compress crctable decompress huffman randtable",
    ),
    "lua": Source(
        "lua-src",
        "547.0.0",
        "lua-5.4.7",
        "lapi lauxlib lbaselib lcode lctype ldebug ldo ldump lfunc lgc llex lmem lobject lopcodes"
        " lparser lstate lstring lstrlib ltable ltablib ltm lundump lvm lzio",
        "-DLUAI_THROW(L,c)=abort() -DLUAI_TRY(L,c,a)={a} -Dluai_jmpbuf=int"
        " -Dl_randomizePivot()=0 -Dluai_makeseed(L)=0",
    ),
    "sqlite": Source(
        "libsqlite3-sys",
        "0.30.1",
        "sqlite3",
        "sqlite3",
        "-DSQLITE_THREADSAFE=0 -DSQLITE_OMIT_LOAD_EXTENSION -DSQLITE_OMIT_WAL",
    ),
    "zlib": Source(
        "libz-sys",
        "1.1.22",
        "src/zlib",
        "adler32 compress crc32 deflate inffast inflate inftrees trees uncompr zutil",
        "-DZ_HAVE_UNISTD_H",
    ),
    "zstd": Source(
        "zstd-sys",
        "2.0.15",
        "zstd/lib",
        "common/* compress/* decompress/*",
        "-DZSTD_DISABLE_ASM -DZSTD_NO_INTRINSICS -DDYNAMIC_BMI2=0 -DZSTD_TRACE=0",
    ),
}


def fetch(build_dir: BuildDir, source: Source) -> Path:
    """Return the folder of sources, in cargo's own store. Nothing from the crate is run."""
    manifest = build_dir.write(
        "Cargo.toml",
        '[package]\nname = "sources"\nedition = "2021"\n[workspace]\n[lib]\npath = "none.rs"\n'
        f'[dependencies]\n{source.crate} = {{ version = "={source.version}",'
        " default-features = false }\n",
    )
    found = json.loads(run("cargo", "metadata", "--format-version=1", "--manifest-path", manifest))
    [crate] = [each for each in found["packages"] if each["name"] == source.crate]
    return Path(crate["manifest_path"]).parent / source.folder


def c_files(folder: Path, source: Source) -> Sequence[Path]:
    return [path for name in source.files.split() for path in sorted(folder.glob(f"{name}.c"))]
