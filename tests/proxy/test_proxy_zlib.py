"""Unchanged programs with a proxy of zlib, and with one of a zlib that has been taken over."""

import gzip
import shutil
import sys
from pathlib import Path

import pytest
from proxying import ABORTED, HOSTILE, HOSTS, hostile_library, program

from support import ROOT, run

EXAMPLES = Path("/usr/share/doc/zlib1g-dev/examples")


@pytest.fixture(scope="module")
def proxies(new_proxies):
    return new_proxies().add("libz.so.1")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text"
    path.write_bytes(b"".join(each.read_bytes() for each in sorted(ROOT.glob("docs/*.md"))) * 8)
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
    return path


def test_git(proxies, tmp_path):
    work = shutil.copytree(ROOT / "docs", tmp_path / "work")
    git = ["git", "-C", work, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    proxies.run(*git, "init")
    for index, path in enumerate(sorted(work.glob("*.md"))[:6]):
        path.write_text(path.read_text().replace("the", str(index)))
        proxies.run(*git, "add", ".")
        proxies.run(*git, "commit", "-m", str(index))
    proxies.agree(*git, "log", "-p", cwd=tmp_path)
    proxies.run(*git, "repack", "-adf", "--threads=2")
    run(*git, "fsck", "--full")
    proxies.agree(*git, "log", "-p", cwd=tmp_path)
    proxies.serve(*git, "log", "-p")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("example", '"$0"'),
        ("zpipe", '"$0" < "$1" > a && "$0" -d < a > b; "$0" -d < "$1"; echo $?'),
        (
            "minigzip",
            'cp "$1" a && "$0" -9 a && cp a.gz b.gz && "$0" -d b.gz; "$0" -d c.gz; echo $?',
        ),
        ("gun", '"$0" < "$1.gz" > a; head -c 9999 "$1.gz" | "$0" > b; echo $?'),
        ("fitblk", '"$0" 5000 < "$1" > a'),
        ("gznorm", 'cat "$1.gz" "$1.gz" | "$0" > a'),
        ("gzappend", 'cp "$1.gz" a.gz && "$0" a.gz "$1"'),
        ("gzjoin", '"$0" "$1.gz" "$1.gz" > a'),
        ("zran", '"$0" "$1.gz" > a'),
    ],
)
def test_zlib_s_examples(proxies, text, tmp_path, name, line):
    built = program(tmp_path / name, EXAMPLES / f"{name}.c", "-DTEST", "-lz")
    proxies.agree("sh", "-c", line, built, text, cwd=tmp_path)
    proxies.serve(built, "absent", cwd=tmp_path)


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    return program(
        tmp_path_factory.mktemp("uses") / "uses", HOSTS / "zlib_uses.c", "-lz", "-pthread"
    )


@pytest.mark.parametrize(
    "case",
    [
        "allocators",
        "threads",
        "callbacks_together",
        "forks",
        "many_streams",
        "vast_input",
        "changing_input",
        "headers",
        "errors",
        "files",
        "jumps",
        "dictionaries",
    ],
)
def test_other_uses(proxies, uses, tmp_path, case):
    assert proxies.agree(uses, case, cwd=tmp_path).stdout.endswith("done\n")


@pytest.mark.parametrize(
    "options", [["--fresh"], ["--threads"], ["--mode=match", "--protect=writes"]]
)
def test_other_policies(new_proxies, uses, tmp_path, options):
    proxies = new_proxies().add("-lz", *options)
    for case in ("allocators", "callbacks_together", "forks", "vast_input", "files"):
        proxies.agree(uses, case, cwd=tmp_path)


def test_by_preloading_and_by_linking(proxies, uses, tmp_path):
    proxy, native = proxies.folder / "libz.so.1", run(uses, "errors").stdout
    assert run(uses, "errors", env={"LD_PRELOAD": proxy}).stdout == native
    rpath = f"-Wl,-rpath,{proxies.folder}"
    linked = program(tmp_path / "linked", HOSTS / "zlib_uses.c", proxy, rpath, "-pthread")
    assert run(linked, "errors").stdout == native
    assert str(proxy) in run("ldd", linked).stdout


def test_by_dlopen_the_real_library_is_never_mapped(proxies):
    script = (
        "import ctypes; z = ctypes.CDLL('libz.so.1'); print(hex(z.adler32(1, b'abc', 3)));"
        " print(*{line.split()[-1] for line in open('/proc/self/maps') if '/libz.so' in line})"
    )
    said = proxies.run(sys.executable, "-S", "-c", script).stdout
    assert said == f"0x24d0127\n{proxies.folder}/libz.so.1\n"


def test_it_has_the_library_s_symbols_and_needs_only_glibc(proxies):
    def symbols(path):
        lines = run("nm", "-D", "--defined-only", path).stdout.splitlines()
        return {line.split(maxsplit=1)[1] for line in lines if "sfi_proxy_runtime" not in line}

    real, proxy = (
        run("gcc", "-print-file-name=libz.so.1").stdout.strip(),
        proxies.folder / "libz.so.1",
    )
    assert symbols(proxy) == symbols(real) and "T gzfread@@ZLIB_1.2.9" in symbols(proxy)
    needed = [
        it.split()[-1] for it in run("readelf", "-d", proxy).stdout.splitlines() if "NEEDED" in it
    ]
    assert {*needed} <= {"[libc.so.6]", "[ld-linux-x86-64.so.2]"}


def test_it_is_reproducible(proxies, new_proxies):
    again = new_proxies().add("libz.so.1")
    assert (again.folder / "libz.so.1").read_bytes() == (proxies.folder / "libz.so.1").read_bytes()


@pytest.fixture(scope="module")
def victim(new_proxies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    library = hostile_library(folder, "libz.so.1", HOSTILE / "zlib.c")
    proxies = new_proxies().add(library, "--memory=64M", "--timeout=3")
    host = program(
        folder / "victim", HOSTS / "zlib_victim.c", library, "-fsanitize=address", "-pie"
    )
    (folder / "granted").write_text("a")
    (folder / "secret").write_text("b")

    def ask(lie):
        done = proxies.run(host, lie, cwd=folder, env={"ASAN_OPTIONS": "detect_leaks=0"})
        assert (folder / "granted").read_text() == "a"
        assert done.stdout.endswith("\n0 xxxx\n"), "the honest stream must go on"
        return done.stdout.splitlines()[0], done.stderr

    return ask


@pytest.mark.parametrize(
    ("lie", "report"),
    [
        ("crash", "wild access: write"),
        ("abort", "abort"),
        ("exit", "exit"),
        ("loop", "timeout"),
        ("recursion", "in recurse"),
        ("memory", "wild access: write"),
        ("next_out past the end", "next_out: the callee moved it"),
        ("next_out before the start", "next_out: the callee moved it"),
        ("avail_out grows", "next_out: the callee moved it"),
        ("avail_out shrinks alone", "by different amounts"),
        ("next_in past the end", "next_in: the callee moved it"),
        ("next_in null", "next_in: the callee moved it"),
        ("avail_in grows", "next_in: the callee moved it"),
        ("total_out grows", "next_out: the callee changed its total"),
        ("total_out falls", "next_out: the callee changed its total"),
        ("total_in grows", "next_in: the callee changed its total"),
        ("msg wild", "msg: "),
        ("free twice", "freed a block that it has not been given"),
        ("free anything", "freed a block that it has not been given"),
        ("old allocator", "a callback that it has not been given"),
        ("old callback", "may not call read now"),
        ("callback's length", "write: arg2: "),
        ("callback's null", "write: arg2: the callee made it null"),
    ],
)
def test_a_lie_becomes_a_data_error(victim, lie, report):
    said, reported = victim(lie)
    assert said == "-3 whole -3 0"
    assert report in reported and reported.count("sfi-proxy: ") == 1


@pytest.mark.parametrize("lie", ["overrun", "own pointers", "other opaque", "pointers seen"])
def test_some_lies_have_no_effect(victim, lie):
    assert victim(lie) == ("0 whole 0 0", "")


@pytest.mark.parametrize(
    ("lie", "said", "report"),
    [
        ("uncompress", "-3 64", "dest: the callee says that it filled 65 bytes, of 64"),
        ("gzread", "-1 -2", "buf: the callee says that it filled 65 bytes, of 64"),
        ("dictionary", "-2", "dictionary: the callee says that it filled 65 bytes, of 64"),
        ("gzgets", "0 -2", "gzgets: buf: "),
        ("files", "1", 'was refused openat(-100, "secret"'),
    ],
)
def test_lengths_and_files(victim, lie, said, report):
    outcome = victim(lie)
    assert outcome[0] == said and report in outcome[1]


def test_a_fault_with_no_error_to_give_stops_the_program(new_proxies, tmp_path):
    (source := tmp_path / "z.c").write_text("long adler32(long a, int *b, int c) { return *b; }")
    (main := tmp_path / "main.c").write_text("int main(void) { adler32(0, 0, 0); }")
    library = hostile_library(tmp_path, "libz.so.1", source)
    said = new_proxies().add(library).run(program(tmp_path / "main", main, library), status=ABORTED)
    assert "adler32 has failed: libz.so.1: wild access" in said.stderr
    assert "has no way to tell the program" in said.stderr
