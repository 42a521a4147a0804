"""Builds the wheel with maturin, after staging what maturin leaves out of a PyO3 wheel."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist

__all__ = ["build_editable", "build_sdist", "build_wheel", "get_requires_for_build_sdist"]

# `tool.maturin.data` in pyproject.toml.
STAGE = Path("build/wheel-data")
STAGE.mkdir(parents=True, exist_ok=True)

EXECUTABLES = [
    "sfi-bench-rust",
    "sfi-cache",
    "sfi-embed",
    "sfi-link",
    "sfi-rewrite",
    "sfi-run",
    "sfi-verify",
]

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: sfi
Description: Runs verified modules in fault domains
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -lsfi
Libs.private: -lpthread -ldl -lm
"""


def stage(source: Path, name: str) -> None:
    (STAGE / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, STAGE / name)


def stage_native_files() -> None:
    names = ("bench-rust", "capi", "loader", "rewriter", "verifier")
    crates = [f"--package=sfi-{name}" for name in names]
    subprocess.run(["cargo", "build", "--release", "--locked", *crates], check=True)
    query = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    workspace = json.loads(subprocess.check_output(query))
    release = Path(workspace["target_directory"]) / "release"
    [version] = [each["version"] for each in workspace["packages"] if each["name"] == "sfi-capi"]

    shutil.rmtree(STAGE)
    for name in EXECUTABLES:
        stage(release / name, f"scripts/{name}")
    # maturin takes Python source from one folder only.
    compiled = shutil.ignore_patterns("__pycache__")
    for package in Path("bench/sfi_bench"), Path("rpc-stubs/sfi_stubs"):
        shutil.copytree(package, STAGE / "platlib" / package.name, ignore=compiled)
    stage(Path("loader/include/sfi.h"), "data/include/sfi.h")
    stage(release / "libsfi.a", "data/lib/libsfi.a")
    # A wheel cannot hold a symbolic link, so the name that programs load is a copy.
    stage(release / "libsfi.so", "data/lib/libsfi.so")
    stage(release / "libsfi.so", "data/lib/libsfi.so.0")
    (STAGE / "data/lib/pkgconfig").mkdir()
    (STAGE / "data/lib/pkgconfig/sfi.pc").write_text(PKG_CONFIG.format(version=version))


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    stage_native_files()
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    stage_native_files()
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)
