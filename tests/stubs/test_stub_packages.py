"""sfi-package and `sfi.package`, and the web server of docs/deploying.md."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import sfi
from support import HANG_SECONDS, ROOT, compile_text, link_module, refusal, run

HEADER = """
    long add(long a, long b);
    long scale(long);
    static inline long twice(long a) { return add(a, a) + BIAS; }
"""
SOURCE = "long scale(long); long add(long a, long b) { return scale(a + b); }"
COMMAND = ["sfi-package", "add.o", "--header", "add.h", "-DBIAS=1", "--import", "scale"]
USE = "import adder; print(adder.load(imports={'scale': lambda x: 10 * x}).twice(2))"


def write_inputs(folder):
    folder.mkdir(exist_ok=True)
    (folder / "add.h").write_text(HEADER)
    compile_text(folder / "add.c", SOURCE)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("original"))
    run(*COMMAND, "-o", "adder", cwd=folder)
    return folder


@pytest.fixture
def adder(original, tmp_path):
    """A copy of the package, away from what it was made of."""
    return shutil.copytree(original / "adder", tmp_path / "adder")


def python(folder, script, status=0, **variables):
    """What it prints, or the last line of its error."""
    done = run(sys.executable, "-c", script, cwd=folder, status=status, env=variables)
    return done.stderr.splitlines()[-1] if status else done.stdout


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_package_has_its_glue_and_typed_imports(adder):
    assert python(adder.parent, USE) == "41\n"


def test_a_package_works_inside_another_and_in_a_zip_file(adder, tmp_path):
    shutil.copytree(adder, tmp_path / "tree/outer/adder")
    (tmp_path / "tree/outer/__init__.py").touch()
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "tree")
    shutil.rmtree(adder)
    assert python(tmp_path, f"from outer {USE}", PYTHONPATH=archive) == "41\n"


def test_the_call_writes_the_same_bytes_in_any_folder(adder, tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path / "an öther"))
    sfi.package("add.o", header="add.h", flags="-DBIAS=1", imports=["scale"], output="a/adder")
    assert contents(tmp_path / "an öther/a/adder") == contents(adder)


def test_the_policy_and_a_path_with_spaces_reach_the_linker(tmp_path):
    folder = write_inputs(tmp_path / "it's here")
    run("ar", "rc", "libadd.a", "add.o", cwd=folder)
    inputs = [f"-L{folder}", "-ladd", "-I", folder, *COMMAND[2:]]
    run("sfi-package", "-o", "adder", *inputs, "--protect=writes", "--threads", cwd=tmp_path)
    assert python(tmp_path, f"{USE}; print(adder.module.has_threads)") == "41\nTrue\n"
    with pytest.raises(sfi.Rejected):
        sfi.Module(tmp_path / "adder/module.sfi")


def test_a_module_that_would_be_refused_is_not_packaged(tmp_path):
    compiled = compile_text(tmp_path / "one.c", "int one(void) { return 1; }", "-g")
    run("sfi-link", "-o", "one.sfi", compiled, "--protect=writes", cwd=tmp_path)
    assert "writes" in run("sfi-package", "-o", "one", "one.sfi", cwd=tmp_path, status=1).stderr
    assert not (tmp_path / "one").exists()
    link_module(tmp_path / "one.sfi", compiled)
    run("sfi-package", "-o", "one", "one.sfi", cwd=tmp_path)
    assert python(tmp_path, "import one; print(one.load().one())") == "1\n"


def test_a_package_is_replaced_with_its_bytecode(original, adder):
    assert python(adder.parent, USE, PYTHONDONTWRITEBYTECODE="") == "41\n"
    before = (adder / "stubs.py").stat()
    run(*(word.replace("BIAS=1", "BIAS=2") for word in COMMAND), "-o", adder, cwd=original)
    os.utime(adder / "stubs.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert python(adder.parent, USE) == "42\n"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mine", "not a package that sfi-package wrote"),
        ("mine/__init__.py", "cannot import"),
        ("file", "not a package that sfi-package wrote"),
        ("file/adder", "Not a directory"),
        ("my-adder", "cannot import"),
        ("class", "cannot import"),
        ("zlib", "already has a module"),
        ("sfi", "already has a module"),
    ],
)
def test_a_wrong_output_is_refused(name, cause, original, tmp_path):
    (tmp_path / "mine").mkdir()
    kept = [tmp_path / "file", tmp_path / "mine/__init__.py"]
    for path in kept:
        path.write_text("kept")
    assert cause in refusal(*COMMAND, "-o", tmp_path / name, cwd=original)
    assert [path for path in sorted(tmp_path.rglob("*")) if path.name != "mine"] == kept
    assert {path.read_text() for path in kept} == {"kept"}


def test_a_package_can_be_checked_for_updates(adder, original):
    report = run("sfi-inspect", adder, "--changed", "-L", original).stdout
    assert report.startswith("0 changed, 0 gone, 0 not checked")


def test_a_misspelt_option_is_named(original):
    done = run("sfi-package", "add.o", "--headers", "add.h", "-o", "a", cwd=original, status=2)
    assert "did you mean --header?" in done.stderr


def test_a_limit_is_not_dropped_in_silence(original, tmp_path):
    with pytest.raises(TypeError, match=r"`timeout`.*package's own `load`"):
        sfi.package("-lz", header="zlib.h", output=tmp_path / "z", timeout=1)
    done = run(*COMMAND, "--timeout=1", "-o", tmp_path / "z", cwd=original, status=1)
    assert "unexpected argument '--timeout'" in done.stderr


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r"format=\d+", "format=0", "has format 0, .* reads format 1. Install sfi-runtime"),
        (r"format=\d+", "format=2", "has format 2, .* reads format 1. Install sfi-runtime"),
        (r'written_by=".*"', 'written_by="99.0.0"', "is newer .* Install sfi-runtime 99.0.0"),
    ],
)
def test_another_version_is_refused_before_its_stubs_run(pattern, replacement, cause, adder):
    init = adder / "__init__.py"
    init.write_text(re.sub(pattern, replacement, init.read_text()))
    (adder / "stubs.py").write_text("raise SystemExit('the stubs ran')")
    assert re.match(f"ImportError: the package adder {cause}", python(adder.parent, USE, status=1))


def test_an_earlier_release_of_the_same_format_is_taken(adder):
    init = adder / "__init__.py"
    init.write_text(init.read_text().replace(f'"{sfi.__version__}"', '"0.0.10"'))
    assert python(adder.parent, USE) == "41\n"


def test_an_incomplete_copy_is_refused(adder, kit):
    shutil.copy(kit.module, adder / "module.sfi")
    assert "not the module that its stubs were made for" in python(adder.parent, USE, status=1)
    (adder / "module.sfi").unlink()
    assert "needs its file module.sfi" in python(adder.parent, USE, status=1)


def test_a_package_with_no_runtime_names_it(adder):
    done = run(sys.executable, "-E", "-S", "-c", USE, cwd=adder.parent, status=1)
    assert done.stderr.endswith(f"the package adder needs sfi-runtime {sfi.__version__}\n")


def test_a_package_has_type_hints(adder):
    (adder.parent / "use.py").write_text("import adder\nadder.load().add(1, 'two')\n")
    report = run("mypy", "--strict", "use.py", cwd=adder.parent, status=1).stdout
    assert re.fullmatch(r'use.py:2: error: Argument 2 .*"int".*\nFound 1 error .*\n', report)


@contextmanager
def web_server(folder):
    """Gives a function that posts a text to the example, which takes its package from `folder`."""
    shutil.copy(ROOT / "examples/web/app.py", folder)
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        address, descriptor = listener.getsockname(), listener.fileno()
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--timeout=0"]
        command += ["--no-control-socket", f"--bind=fd://{descriptor}", "app:application"]
        server = subprocess.Popen(command, cwd=folder, pass_fds=[descriptor], stderr=log)

    def post(text):
        connection = http.client.HTTPConnection(*address, timeout=HANG_SECONDS)
        connection.request("POST", "/", text)
        with connection.getresponse() as response:
            return response.status, response.read()

    def post_in_time(text):
        """Tries again when a stall has used the time limit up."""
        for _ in range(10):
            start = (folder / "log").stat().st_size
            response = post(text)
            if text == b"loop" or b"time limit" not in (folder / "log").read_bytes()[start:]:
                break
        return response

    try:
        yield post_in_time
    finally:
        server.terminate()
        server.wait(HANG_SECONDS)
        print((folder / "log").read_text())


def test_the_web_server_renders_markdown(tmp_path):
    sfi.package("-lmarkdown", header="mkdio.h", output=tmp_path / "safe_markdown")
    with web_server(tmp_path) as post:
        assert post(b"# Hello") == (200, b"<h1>Hello</h1>")
        assert post(b"") == (200, b"")
        assert post(bytes((1 << 20) + 1)) == (413, b"")


def test_a_bad_library_fails_one_request_and_remembers_none(tmp_path):
    source = """
        #include <stdio.h>
        #include <mkdio.h>
        static char first, seen = '0';
        MMIOT *mkd_string(const char *text, int size, mkd_flag_t flags) { first = *text; return 0; }
        int mkd_compile(MMIOT *document, mkd_flag_t flags) {
            if (first == 'c') *(volatile int *)16 = 1;
            while (first == 'l');
            return ++seen;
        }
        int mkd_document(MMIOT *document, char **html) {
            *html = first == 'n' ? 0 : &seen;
            return first == 's' ? 0x7fffffff : 1;
        }
    """
    bad = compile_text(tmp_path / "bad.c", source)
    sfi.package(bad, header="mkdio.h", output=tmp_path / "safe_markdown")
    with web_server(tmp_path) as post:
        for failure in (b"crash", b"loop", b"null", b"size"):
            assert post(failure) == (500, b"")
            assert [post(b"again") for _ in range(3)] == [(200, b"1")] * 3
    log = (tmp_path / "log").read_text()
    assert "wild access" in log
    assert "time limit" in log
    assert log.count("Booting worker") <= 2
