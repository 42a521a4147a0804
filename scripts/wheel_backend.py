"""Builds the wheel with maturin, after staging what maturin leaves out of a PyO3 wheel."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import host_files
import maturin
from maturin import build_sdist, get_requires_for_build_sdist

__all__ = ["build_editable", "build_sdist", "build_wheel", "get_requires_for_build_sdist"]

# `tool.maturin.data` in pyproject.toml.
STAGE = Path("build/wheel-data")
STAGE.mkdir(parents=True, exist_ok=True)

EXECUTABLES = [
    "sfi-bench-rust",
    "sfi-cache",
    "sfi-config",
    "sfi-embed",
    "sfi-link",
    "sfi-rewrite",
    "sfi-run",
    "sfi-verify",
]


def stage(source: Path, name: str) -> None:
    (STAGE / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, STAGE / name)


def stage_native_files() -> None:
    names = ("bench-rust", "capi", "loader", "proxy", "rewriter", "verifier")
    crates = [f"--package=sfi-{name}" for name in names]
    subprocess.run(["cargo", "build", "--release", "--locked", *crates], check=True)
    release = Path(host_files.workspace()["target_directory"]) / "release"

    shutil.rmtree(STAGE)
    for name in EXECUTABLES:
        stage(release / name, f"scripts/{name}")
    # maturin takes Python source from one folder only.
    compiled = shutil.ignore_patterns("__pycache__")
    for package in Path("bench/sfi_bench"), Path("rpc-stubs/sfi_stubs"):
        shutil.copytree(package, STAGE / "platlib" / package.name, ignore=compiled)
    host_files.install(STAGE / "data")
    stage(release / "libsfi.a", "data/lib/libsfi.a")
    stage(release / "libsfi_proxy.a", "data/lib/libsfi_proxy.a")
    # A wheel cannot hold a symbolic link, so the name that programs load is a copy.
    stage(release / "libsfi.so", "data/lib/libsfi.so")
    stage(release / "libsfi.so", "data/lib/libsfi.so.0")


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
