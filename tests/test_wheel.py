"""Each installed wheel works with no checkout in sight."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from importlib.metadata import distributions, packages_distributions, requires
from pathlib import Path

import pytest

from support import (
    HANG_SECONDS,
    ROOT,
    TESTBINS,
    compile_file,
    compile_text,
    link_native,
    run,
    run_native,
)

EXECUTABLES = [
    "sfi-rewrite",
    "sfi-link",
    "sfi-verify",
    "sfi-run",
    "sfi-embed",
    "sfi-config",
    "sfi-cache",
]
ORDINARY_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}


def pytest_generate_tests(metafunc):
    """`make test` has installed dist/'s wheel in this environment. The other roads compile again."""
    roads = ["wheel", "folder", "git", "sdist"] if metafunc.config.getoption("long") else ["wheel"]
    if "prefix" in metafunc.fixturenames:
        metafunc.parametrize("prefix", roads, indirect=True, scope="module")


@pytest.fixture(scope="module")
def prefix(request, tmp_path_factory):
    if request.param == "wheel":
        return Path(sys.prefix)
    folder = tmp_path_factory.mktemp(request.param)
    source = ROOT if request.param == "folder" else f"git+file://{ROOT}"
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
    run(prefix / "bin/sfi-package", "-o", "z", "-lz", "--header=zlib.h", cwd=tmp_path, env=hidden)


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


def wheel(name):
    found = [*ROOT.glob(f"dist/{name}-*.whl")]
    assert len(found) == 1, "run `make wheels`"
    return found[0]


def pip(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments)


def python_for_anyone():
    """The one that runs the tests may be in root's home."""
    system = f"/usr/bin/python{sysconfig.get_python_version()}"
    for python in (os.path.realpath(sys.executable), system):
        try:
            subprocess.run([python, "-c", ""], check=True, cwd="/", env={}, **ORDINARY_USER)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    pytest.skip("only root can run a Python of the wheels' version")


@pytest.fixture(scope="module")
def server():
    """A read-only home, with an environment that has only the runtime, and what was deployed."""
    # pytest's own folders are private.
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        run(python_for_anyone(), "-m", "venv", "--without-pip", home / "venv")
        pip(home / "venv", "install", "--no-index", wheel("sfi_runtime"))
        script = """
            sfi-package -o safe_zlib -lz --header zlib.h
            sfi-package -o safe_lua -llua5.4 --header lua5.4/lauxlib.h --header lua5.4/lua.h
            sfi-link -o z.sfi -lz
            sfi-stubs z.sfi --header zlib.h --lang python -o .
            chmod -R a+rX,a-w .
        """
        run("sh", "-ec", script, cwd=home)
        yield home
        run("chmod", "-R", "u+w", home)


def on_server(home, script):
    """With no compiler or tool on PATH. It gives all that was printed, and any error."""
    done = subprocess.run(
        ["python", "-W", "error", "-c", script],
        cwd=home,
        env={"HOME": home, "TMPDIR": home, "PATH": f"{home}/venv/bin"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
        **ORDINARY_USER,
    )
    return done.stdout


def test_the_runtime_is_small_and_alone(server):
    [folder] = server.glob("venv/lib/*/site-packages")
    [runtime] = distributions(path=[str(folder)])
    assert (runtime.name, runtime.requires) == ("sfi-runtime", None)
    assert int(run("du", "--summarize", "--block-size=1", folder).stdout.split()[0]) <= 10**7


def test_the_whole_wheel_needs_neither_the_runtime_nor_plots():
    needed = [each for each in requires("sfi") if "extra ==" not in each]
    assert needed
    assert not [each for each in needed if re.match("sfi|matplotlib", each)]


def test_a_package_runs_with_only_the_runtime(server):
    script = """if True:
        import os, shutil, safe_lua, safe_zlib, sfi
        assert os.getuid() and not os.access(".", os.W_OK)
        assert not any(map(shutil.which, ["cc", "gcc", "as", "ld", "sfi-link"]))
        print(safe_zlib.load().crc32(0, b"a", 1))

        # These macros are glue.
        lua = safe_lua.load(timeout=600)
        state = lua.luaL_newstate()
        lua.luaL_dostring(state, "return 6 * 7")
        print(lua.lua_tointeger(state, -1))
        try:
            lua.lua_gettop(None)
        except sfi.Fault as fault:
            print(fault.kind, fault.backtrace[0].function)
    """
    assert on_server(server, script) == f"{zlib.crc32(b'a')}\n42\nwild access lua_gettop\n"


def test_the_runtime_runs_modules_and_stored_stubs(server):
    script = """if True:
        import sfi, z_stubs
        print(sfi.Domain(sfi.Module("z.sfi")).function("compressBound")(0))
        print(z_stubs.Library("z.sfi").compressBound(0))
    """
    assert on_server(server, script) == "13\n13\n"


def test_the_runtime_has_all_that_it_imports(server):
    script = """if True:
        import importlib, pkgutil, sfi
        found = [importlib.import_module(it.name) for it in pkgutil.walk_packages(sfi.__path__, "sfi.")]
        print(sfi.stubs.runtime.session in found, *sfi.__all__, sfi.__doc__)
    """
    whole = run(sys.executable, "-c", "import sfi; print(True, *sfi.__all__, sfi.__doc__)")
    assert on_server(server, script) == whole.stdout


@pytest.mark.parametrize("call", ["load('-lz')", "package('-lz', output='z')"])
def test_the_runtime_says_that_it_cannot_build(call, server):
    said = on_server(server, f"import sfi; sfi.{call}").splitlines()[-1]
    assert re.search("StubError: this is sfi-runtime, .* run sfi-package", said)


def test_either_wheel_outlives_the_other(tmp_path):
    def package():
        script = "import sfi.stubs.runtime; print(sfi._native.__file__)"
        return Path(run(venv / "bin/python", "-c", script, cwd=tmp_path).stdout).parent.name

    def install(name):
        pip(venv, "install", "--no-index", "--no-deps", "--no-compile", wheel(name))

    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    install("sfi")
    install("sfi_runtime")
    assert package() == "sfi"
    pip(venv, "uninstall", "--yes", "sfi-runtime")
    assert package() == "sfi"
    install("sfi_runtime")
    pip(venv, "uninstall", "--yes", "sfi")
    assert package() == "sfi_runtime.files"


def test_the_demo(tmp_path):
    output = run(sys.executable, ROOT / "demo/demo.py", cwd=tmp_path).stdout
    for work in ("deflate", "inflate"):
        assert len(re.findall(rf"{work} +[\d.]+ ms +[\d.]+ ms", output)) == 2
    assert "overwritten with 0xbad" in output
    assert output.count("still holds 0x600d") == 2
    assert "wild_store.c:3" in output
