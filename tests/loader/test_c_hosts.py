"""Hosts in other languages. Each `TEST` in hosts/*.c runs in a process of its own."""

import functools
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, Policy, build_module, run

HOSTS = Path(__file__).with_name("hosts")
TESTS = [
    (source.stem, name)
    for source in sorted(HOSTS.glob("*.c"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]
INTERPOSED = {
    "sigaction",
    "signal",
    "__sysv_signal",
    "sysv_signal",
    "bsd_signal",
    "ssignal",
    "sigset",
    "siginterrupt",
    "sigaltstack",
    "sigprocmask",
    "pthread_sigmask",
    "fcntl",
    "fcntl64",
}


@pytest.fixture(scope="session")
def build_host(tmp_path_factory, sfi_flags):
    @functools.cache
    def build(name):
        host = tmp_path_factory.mktemp("host") / name
        options = ["-O1", "-g", "-Wall", "-Werror", "-frounding-math", "-pthread"]
        run("gcc", *options, HOSTS / f"{name}.c", "-o", host, *sfi_flags, "-lm")
        return host

    return build


@pytest.mark.parametrize(("host", "name"), TESTS)
def test_c_host(host, name, build_host, guest_path, tmp_path):
    # The cache of freed blocks in glibc's malloc slowly fills, by up to 57 pages, and would look like a leak.
    env = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"} if name.endswith("leak_nothing") else {}
    run(build_host(host), guest_path, name, cwd=tmp_path, env=env)


def test_the_watchdog_looks_for_handlers_beside_threads_despite_trust(build_host, tmp_path):
    source = "long churn(void) { return 0; }"
    module = build_module(tmp_path / "idle.c", source, policy=Policy(threads=True))
    name = "the_watchdog_stops_looking_only_while_every_domain_trusts_the_handlers"
    run(build_host("signals"), module, name)


def test_the_header_declares_what_the_library_exports(libsfi_path):
    symbols = run("nm", "--dynamic", "--defined-only", libsfi_path).stdout
    header = (ROOT / "loader/include/sfi.h").read_text()
    declared = set(re.findall(r"\b(sfi_\w+)\(", header))
    for_gdb = {"__jit_debug_register_code"}
    assert declared | INTERPOSED | for_gdb == set(re.findall(r" T (\w+)", symbols))


def test_each_function_that_can_fail_has_a_form_that_returns_the_error():
    header = " ".join((ROOT / "loader/include/sfi.h").read_text().split())
    plain = dict(re.findall(r"sfi_status sfi_(?!error_)(\w+)\(([^;{]*)\);", header))
    assert dict(re.findall(r"sfi_error \*sfi_try_(\w+)\(([^;]*)\);", header)) == plain


def test_a_rust_host_interposes_for_its_shared_libraries():
    symbols = run("nm", "--dynamic", "--defined-only", shutil.which("sfi-run")).stdout
    assert set(re.findall(r" T (\w+)", symbols)) >= INTERPOSED


@pytest.mark.parametrize("language", [("c", "-std=c99"), ("c++", "-std=c++11")])
def test_the_header_is_clean(language):
    options = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run("gcc", *options, "-x", *language, ROOT / "loader/include/sfi.h")


@pytest.mark.skipif(not shutil.which("go"), reason="Go is not installed")
def test_a_go_host(guest_path, pkg_config_environment, tmp_path):
    shutil.copy(HOSTS / "host.go", tmp_path)
    run("go", "build", "host.go", cwd=tmp_path, env=pkg_config_environment)
    assert run(tmp_path / "host", guest_path).stdout == "true\n" * 4


@pytest.mark.skipif(not shutil.which("go"), reason="Go is not installed")
def test_errors_follow_goroutines_between_threads(pkg_config_environment, tmp_path):
    source = "void store(long address) { *(volatile char *)address = 1; }"
    module = build_module(tmp_path / "box.c", source, policy=Policy(threads=True))
    (tmp_path / "box.h").write_text("void store(long address);")
    run("sfi-stubs", module, "--header=box.h", "--lang=c", "-o.", cwd=tmp_path)
    shutil.copy(HOSTS / "errors.go", tmp_path)
    run("go", "build", "errors.go", cwd=tmp_path, env=pkg_config_environment)
    assert run(tmp_path / "errors", module).stdout == "done\n"


@pytest.mark.skipif(not shutil.which("javac"), reason="no JDK is installed")
def test_a_jvm_host(guest_path, sfi_flags, tmp_path):
    jdk = Path(shutil.which("javac")).resolve().parents[1]
    headers = [f"-I{jdk}/include", f"-I{jdk}/include/linux"]
    library = tmp_path / "libhost.so"
    run("gcc", "-shared", "-fPIC", *headers, HOSTS / "jni.c", "-o", library, *sfi_flags)
    done = run(jdk / "bin/java", HOSTS / "Host.java", library, guest_path, cwd=tmp_path)
    assert done.stdout == "true\n" * 4
