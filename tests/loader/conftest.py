import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import sfi
from support import GUEST, compile_file, link_module, run


@pytest.fixture(scope="session")
def guest_path(tmp_path_factory):
    """The library that most of these tests call."""
    work = tmp_path_factory.mktemp("guest")
    objects = [
        compile_file(GUEST / name, work / f"{name}.o", "-O2", "-g")
        for name in ("library.c", "registers.s")
    ]
    symbols = run("nm", "--extern-only", "--defined-only", *objects).stdout
    exports = [f"--export={name}" for name in re.findall(r" [TDBR] (\w+)", symbols)]
    return link_module(work / "guest.sfi", *objects, "-lm", *exports)


@pytest.fixture(scope="session")
def module(guest_path):
    return sfi.Module(guest_path)


@pytest.fixture
def domain(module):
    with sfi.Domain(module) as domain:
        yield domain


@pytest.fixture(scope="session")
def imports_path(tmp_path_factory):
    work = tmp_path_factory.mktemp("imports")
    compiled = compile_file(GUEST / "imports.c", work / "imports.o", "-O2")
    options = ["--import=host_value", "--export=ask", "--export=at_start"]
    return link_module(work / "imports.sfi", compiled, *options)


@pytest.fixture(scope="session")
def pkg_config_environment():
    """Lets pkg-config find the installed libsfi."""
    return {"PKG_CONFIG_PATH": os.environ.get("PKG_CONFIG_PATH", f"{sys.prefix}/lib/pkgconfig")}


@pytest.fixture(scope="session")
def sfi_flags(pkg_config_environment):
    flags = run("pkg-config", "--cflags", "--libs", "sfi", env=pkg_config_environment)
    return shlex.split(flags.stdout)


@pytest.fixture(scope="session")
def libsfi_path(pkg_config_environment):
    folder = run("pkg-config", "--variable=libdir", "sfi", env=pkg_config_environment).stdout
    return Path(folder.strip(), "libsfi.so")
