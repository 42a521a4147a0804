"""An installed wheel works with no checkout in sight."""

import re
import shutil
import sys
import zlib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from support import ROOT, TESTBINS, compile_file, compile_text, link_native, run, run_native

EXECUTABLES = [
    "sfi-rewrite",
    "sfi-link",
    "sfi-verify",
    "sfi-run",
    "sfi-embed",
    "sfi-config",
    "sfi-cache",
]


def pytest_generate_tests(metafunc):
    """`make test` has run `pip install .` into this environment. The other roads compile again."""
    roads = ["folder", "wheel", "git", "sdist"] if metafunc.config.getoption("long") else ["folder"]
    if "prefix" in metafunc.fixturenames:
        metafunc.parametrize("prefix", roads, indirect=True, scope="module")


@pytest.fixture(scope="module")
def prefix(request, tmp_path_factory):
    if request.param == "folder":
        return Path(sys.prefix)
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+file://{ROOT}"
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, timeout=3600)
        [source] = folder.glob("*.whl")
    if request.param == "sdist":
        script = "import sys, wheel_backend; wheel_backend.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", script, folder, cwd=ROOT, env={"PYTHONPATH": "scripts"})
        [source] = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source, cwd=folder, timeout=3600)
    return folder / "venv"


@pytest.fixture
def installed(prefix, tmp_path):
    """Runs a command with only the installation and the system in reach."""
    environment = {
        "PATH": f"{prefix}/bin:/usr/bin:/bin",
        "PKG_CONFIG_PATH": prefix / "lib/pkgconfig",
        "PYTHONPATH": "",
    }
    return lambda *command: run(*command, cwd=tmp_path, env=environment).stdout


@pytest.mark.parametrize("name", EXECUTABLES)
def test_tools_are_native_executables(name, prefix, installed):
    assert (prefix / "bin" / name).read_bytes().startswith(b"\x7fELF")
    assert name in installed(name, "--help")


def test_the_tools_sandbox_zlib(installed, tmp_path):
    app = compile_file(TESTBINS / "app.c", tmp_path / "app.o", "-O2")
    installed("sfi-rewrite", "app.o")
    installed("sfi-link", "-o", "app.sfi", "app.sfi.o", "-lz", "-lm")
    installed("sfi-verify", "app.sfi")
    native = link_native(tmp_path / "native", app, "-lz", "-lm")
    assert installed("sfi-run", "app.sfi") == run_native(native).stdout
    assert "guards" in installed("sfi-inspect", "app.sfi")


def test_the_python_package_calls_a_module(prefix, installed, tmp_path):
    compile_text(tmp_path / "add.c", "long add(long a, long b) { return a + b; }")
    installed("sfi-link", "-o", "add.sfi", "add.o")
    script = "import sfi; print(sfi.Domain(sfi.Module('add.sfi')).function('add')(40, 2))"
    assert installed("python", "-c", script) == "42\n"
    assert installed("python", "-c", "import sfi; print(sfi.__file__)").startswith(str(prefix))


def test_the_python_package_loads_zlib(installed):
    script = "import sfi; print(sfi.load('-lz', header='zlib.h').crc32(0, b'a', 1))"
    assert installed("python", "-c", script) == f"{zlib.crc32(b'a')}\n"


@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_a_c_host_builds_with_pkg_config(linkage, installed, tmp_path):
    compile_text(tmp_path / "add.c", "long add(long a, long b) { return a + b; }")
    installed("sfi-link", "-o", "add.sfi", "add.o")
    shutil.copy(Path(__file__).with_name("wheel_host.c"), tmp_path)

    package = "sfi-static" if linkage == "static" else "sfi"
    flags = installed("pkg-config", "--cflags", "--libs", package).split()
    installed("gcc", "-Wall", "-Werror", "-o", "host", "wheel_host.c", *flags)

    assert installed("./host", "add.sfi") == "42\n"
    assert ("libsfi.so.0" in installed("readelf", "--dynamic", "host")) == (linkage == "shared")


@pytest.mark.parametrize("place", ["pkg-config-dir", "cmake-dir", "makefile", "crates"])
def test_what_builds_need_is_installed(place, prefix, installed):
    found = Path(installed("sfi-config", f"--{place}").strip().replace("\\ ", " "))
    assert found.is_relative_to(prefix.resolve())
    assert found.is_file() or any(found.iterdir())


def test_a_machine_without_fsgsbase_is_told_why(prefix, installed, tmp_path):
    """The kernel reports the feature in AT_HWCAP2, which this hides."""
    (tmp_path / "hide.c").write_text("""
        #include <sys/auxv.h>
        unsigned long __getauxval(unsigned long);
        unsigned long getauxval(unsigned long type) { return type == AT_HWCAP2 ? 0 : __getauxval(type); }
    """)
    installed("gcc", "-shared", "-fPIC", "-o", "hide.so", "hide.c")
    compile_text(tmp_path / "nothing.c", "int main(void) { return 0; }")
    installed("sfi-link", "-o", "nothing.sfi", "nothing.o")
    hidden = {"LD_PRELOAD": "./hide.so"}
    done = run(prefix / "bin/sfi-run", "nothing.sfi", cwd=tmp_path, env=hidden, status=125)
    assert re.fullmatch(r"sfi-run: .*Linux 5\.9.*FSGSBASE.*\n", done.stderr)


def test_every_import_is_a_declared_dependency():
    """The test tools bring packages of their own, which would hide one that is not."""
    project = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    declared = set(re.findall(r'"([\w-]+)', project.partition("dependencies = [")[2]))
    folders = [ROOT / name for name in ("py/sfi", "rpc-stubs/sfi_stubs", "bench/sfi_bench")]
    text = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    imported = set(
        re.findall(r"^(?:import|from) (\w+)[\w.]*(?: import .*| as .*)?$", text, re.MULTILINE)
    )
    owners = packages_distributions()
    for name in imported - sys.stdlib_module_names - {folder.name for folder in folders}:
        assert declared & {each.lower().replace("_", "-") for each in owners[name]}, name


def test_the_demo(tmp_path):
    output = run(sys.executable, ROOT / "demo/demo.py", cwd=tmp_path).stdout
    for work in ("deflate", "inflate"):
        assert re.search(rf"{work} +[\d.]+ ms +[\d.]+ ms", output)
    assert "overwritten with 0xbad" in output
    assert output.count("still holds 0x600d") == 2
    assert "wild_store.c:3" in output
