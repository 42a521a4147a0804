"""sfi-proxy itself, and a library that has only its user's description."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from proxying import ABORTED, program

from support import refusal, run

SOURCES = Path(__file__).with_name("library")
RULES = SOURCES / "shop.toml"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a shop's $folder")
    library, flags = folder / "libshop.so.1", ["-shared", "-fPIC", "-Wl,-soname,libshop.so.1"]
    run(
        "gcc", *flags, f"-Wl,--version-script={SOURCES}/shop.map", SOURCES / "shop.c", "-o", library
    )
    link = [library, "-lz", "-pthread", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"]
    customer = program(folder / "customer", SOURCES / "customer.cc", *link)
    return SimpleNamespace(library=library, customer=customer, link=link)


@pytest.fixture(scope="module")
def proxies(new_proxies, shop):
    return new_proxies().add(shop.library, "--marshalling", RULES).add("libz.so.1")


@pytest.mark.parametrize(
    "case", ["values", "state", "callbacks", "kept result", "exceptions", "coroutines"]
)
def test_it_agrees_with_native(proxies, shop, tmp_path, case):
    proxies.agree(shop.customer, case, cwd=tmp_path)
    proxies.serve(shop.customer, case)


def test_a_fault_ends_a_library_with_state_and_not_another_proxy(proxies, shop):
    """The program's own handler, set after both proxies have started, gets only its own fault."""
    done = proxies.run(shop.customer, "faults")
    assert done.stdout == "24d0127\n2 -1 -1 24d0127\n"
    assert done.stderr.startswith("sfi-proxy: shop_crash has failed: libshop.so.1: wild access")
    assert done.stderr.count("sfi-proxy") == 1


def test_a_path_grants_just_that_file(new_proxies, proxies, shop, tmp_path):
    (tmp_path / "a").write_text("abc")
    (tmp_path / "b").write_text("")
    done = proxies.run(shop.customer, "files", "a", "b", cwd=tmp_path)
    assert done.stdout == "3097\n" and 'was refused openat(-100, "b"' in done.stderr
    assert proxies.run(shop.customer, "files", "c", "b", cwd=tmp_path).stdout == "-2\n"
    done = proxies.run(shop.customer, "greet")
    assert done.stdout == "first " and "was refused write(1" in done.stderr

    options = ["--marshalling", RULES, "--stdout", "--dir", f"{tmp_path}:ro"]
    granted = new_proxies().add(shop.library, *options)
    granted.agree(shop.customer, "files", tmp_path / "a", tmp_path / "b", cwd=tmp_path)
    granted.agree(shop.customer, "greet", cwd=tmp_path)


@pytest.mark.parametrize(
    ("case", "message"),
    [("sum", "shop_sum: .* values: it needs a `length`"), ("old", "shop_edition@SHOP_1: ")],
)
def test_a_function_with_no_description_stops_the_program(proxies, shop, case, message):
    done = proxies.run(shop.customer, case, status=ABORTED)
    assert done.stdout == "" and re.match(f"sfi-proxy: libshop.so.1: {message}", done.stderr)


def test_check_lists_them_beforehand(shop):
    done = run(
        "sfi-proxy", shop.library, "--marshalling", RULES, "--check", shop.customer, status=1
    )
    assert [line.split(": ")[1] for line in done.stdout.splitlines()] == [
        "shop_edition@SHOP_1, for customer",
        "shop_sum, for customer",
    ]
    said = run("sfi-proxy", "--check", shop.customer).stdout
    assert said == "libz.so.1: each function that is used has a description\n"


def test_a_variable_that_can_change_is_refused(proxies, shop, tmp_path):
    (source := tmp_path / "main.c").write_text(
        "extern int shop_visits; int main() { return shop_visits; }"
    )
    built = program(shop.library.with_name("visitor"), source, *shop.link)
    assert "uses the variable shop_visits" in proxies.run(built, status=127).stderr
    said = run("sfi-proxy", shop.library, "--marshalling", RULES, "--check", built, status=1).stdout
    assert "shop_visits, for visitor: it is a variable" in said


def test_a_draft_marks_each_open_pointer_and_works_once_accepted(new_proxies, shop, tmp_path):
    draft = run("sfi-proxy", shop.library, "--header", SOURCES / "shop.h", "--draft").stdout
    (rules := tmp_path / "draft.toml").write_text(draft)
    listed = run("sfi-proxy", shop.library, "--marshalling", rules, "--list").stdout
    open_functions = {*re.findall(r"^(\w+): .*it needs", listed, re.MULTILINE)}
    assert open_functions == {
        *re.findall(r"^# DECIDE ((?:shop|basket)\w+)\.", draft, re.MULTILINE)
    } - {"shop_load"}
    assert "frees the object: basket_free.basket = { ends = true }" in draft

    rules.write_text(draft.replace("# DECIDE ", ""))
    proxies = new_proxies().add(shop.library, "--marshalling", rules)
    proxies.agree(shop.customer, "sum", cwd=tmp_path)
    proxies.agree(shop.customer, "callbacks", cwd=tmp_path)


def test_a_draft_finds_lengths_that_are_not_beside_their_buffers(tmp_path):
    (header := tmp_path / "pack.h").write_text("""
        #include <stdio.h>
        struct stack { int *start, *end; char *tag; int implicit; char *text; int length; };
        struct log { FILE *file; const char *path; void (*opened)(const char *path, FILE *file); };
        void watch(struct log *log, const char *const *labels, void (**was)(void), char **error) {}
        struct packer;
        int unpack(const char *src, char *dst, int packedSize, int dstCapacity) { return 0; }
        int fill(const char *src, char *dst, int *srcSizePtr, int targetDstSize) { return 0; }
        int measure(int *error, unsigned long *offset, struct stack *stack) { return 0; }
        void pack_freePacker(struct packer *packer) {}
    """)
    run("gcc", "-shared", "-fPIC", "-xc", header, "-o", library := tmp_path / "libpack.so")
    header.write_text(re.sub(r"\) {.*}", ");", header.read_text()))
    draft = run("sfi-proxy", library, "--header", header, "--draft").stdout
    assert dict(re.findall(r'^# DECIDE (\S+) .*length = "(\w+)"', draft, re.MULTILINE)) == {
        "stack.text": "length",
        "unpack.src": "packedSize",
        "unpack.dst": "dstCapacity",
        "fill.src": "srcSizePtr",
        "fill.dst": "targetDstSize",
    }
    assert "pack_freePacker.packer = { ends = true }" in draft
    (rules := tmp_path / "draft.toml").write_text(draft.replace("# DECIDE ", ""))
    run("sfi-proxy", library, "--marshalling", rules, "--list")


def test_a_rule_can_name_one_of_the_types_of_c(new_proxies, tmp_path):
    (tmp_path / "ask.h").write_text("void ask(void *answer);")
    (tmp_path / "ask.c").write_text("void ask(void *answer) { *(int *)answer = 0x01020304; }")
    (tmp_path / "main.c").write_text(
        '#include "ask.h"\nint main() { int a[] = {0, 7}; ask(a); return a[0] != 0x01020304 || a[1] != 7; }'
    )
    (rules := tmp_path / "ask.toml").write_text(
        'version = 1\nfunctions.ask.answer = { direction = "out", type = "uint32_t", length = 1 }'
    )
    library = tmp_path / "libask.so"
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libask.so", tmp_path / "ask.c", "-o", library)
    proxies = new_proxies().add(library, "--marshalling", rules, "--header", tmp_path / "ask.h")
    proxies.run(program(tmp_path / "main", tmp_path / "main.c", library))


def test_bad_requests(proxies, shop, tmp_path):
    def said(*words):
        return refusal("sfi-proxy", *words, cwd=tmp_path)

    (tmp_path / "text.so").write_text("text")
    (tmp_path / "short.so").write_bytes(shop.library.read_bytes()[:3000])
    own = shutil.copy(shop.library, tmp_path)
    assert "libabsent.so.1: no such library" in said("libabsent.so.1", "-o", "out")
    assert "not a shared object" in said("./text.so", "-o", "out")
    assert "damaged" in said("./short.so", "-o", "out")
    assert "name its header with --header" in said(shop.library, "-o", "out")
    assert "defines nothing that zlib.h declares" in said(shop.library, "--header=zlib.h", "--list")
    assert "is a proxy already" in said(proxies.folder / "libz.so.1", "-o", "out")
    assert "is the library itself" in said(own, "--marshalling", RULES, "-o", ".")
    assert "`independent = true`" in said(own, "--marshalling", RULES, "--fresh", "-o", "out")
    assert "absent: no such program" in said("--check", "absent")
    assert "does not name libshop.so.1" in said(own, "--marshalling", RULES, "--check", "git")
    assert Path(own).read_bytes() == shop.library.read_bytes() and not (tmp_path / "out").exists()
    assert "invalid size" in run("sfi-proxy", "-lz", "--memory=lots", "-o", "out", status=2).stderr
