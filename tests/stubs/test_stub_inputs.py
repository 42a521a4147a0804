"""What sfi-stubs makes of bad headers, marshalling files and modules."""

import ast
import contextlib
import os
import random
import shutil

import pytest
from elftools.elf.elffile import ELFFile
from stub_tools import WARNINGS, generate, pkg_config, rust_flags

import sfi
from sfi.stubs import python_printer
from sfi.stubs.marshalling import Rules, read_rules
from sfi.stubs.outputs import read_make_rule
from sfi.stubs.readers import fit
from sfi.stubs.readers.clang_source import Headers
from sfi.stubs.readers.dwarf import read_dwarf
from sfi.stubs.readers.exports import read_exports
from sfi.stubs.readers.header import read_headers
from sfi_stubs.printers import c, cxx, rust
from support import compile_file, compile_text, link_module, refusal, run


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("int add(int, int);\nint oops(;", [], "bad.h:2: "),
        ("thing *add(void);", [], "bad.h:1: unknown type name 'thing'; name the header"),
        pytest.param(f"int add(int {'*' * 2000}p);", [], "nest too deeply", id="deep"),
        ("#include <nowhere.h>", [], "'nowhere.h' file not found"),
        ("", ["--header", "nowhere.h"], "nowhere.h: 'nowhere.h' file not found"),
        ("int other(void);", [], "exports nothing that is declared, such as other"),
        ("int add(), other(void);", ["--require", "other"], "other: the module does not export it"),
        ("int add();", ["--marshalling", "none.toml"], "none.toml: No such file"),
    ],
)
def test_bad_headers(kit, tmp_path, text, options, message):
    (tmp_path / "bad.h").write_text(text)
    command = ["sfi-stubs", kit.module, "--header", "bad.h", "--lang", "c", "-o", "out", *options]
    assert message in refusal(*command, cwd=tmp_path)
    assert not (tmp_path / "out").exists()


def test_what_is_not_a_module(kit, tmp_path):
    assert "kit.o: not a module" in refusal("sfi-stubs", kit.object, "--lang", "c", "-o", tmp_path)
    with pytest.raises(sfi.StubError, match="-lnowhere"):
        sfi.load("-lnowhere", header="zlib.h")


def test_what_gets_no_stub_is_named_and_glue_gives_it_one(kit, kit_stubs, tmp_path):
    notes = kit_stubs("c").stderr
    assert "no stub for absent: the module does not export it" in notes
    assert "no stub for node_value, square, twice_plus_one, two_faced: " in notes
    kit_stubs("glue")
    glue = compile_file(tmp_path / "kit_glue.c", tmp_path / "glue.o", *WARNINGS)
    module = link_module(tmp_path / "glued.sfi", glue, kit.object, "--import=host_scale")
    assert sfi.load(module, header=kit.header, imports={"host_scale": max}).square(3) == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[functions", "not TOML"),
        ("[function]", "`function` is not a table"),
        ("functions.absent.x = {}", "functions.absent: the module does not export it"),
        ("functions.sum.value = {}", "sum.value: no such parameter; there are ['values', 'count']"),
        ("functions.sum.count = {}", "sum.count: it is not a pointer"),
        ("functions.sum.values = 3", "it must be a table"),
        ("functions.sum.values.size = 3", "`size` is not one of"),
        ("functions.sum.values.length = true", "`length` must be int or str"),
        ("functions.sum.values.length = -1", "does not fit a domain"),
        ("functions.sum.values.length = 'size'", "`size`, is not an integer parameter"),
        ("functions.sum.values.length = 'values'", "`values`, is not an integer parameter"),
        ("functions.sum.values.length = 'count * size'", "`size`, is not an integer parameter"),
        ("functions.sum.values.length = '*count'", "goes by its name alone"),
        ("functions.sum.values.length = 'count % 2'", "'count % 2' is not a length"),
        ("functions.sum.values.length = '1.5 * count'", "is not a length"),
        ("functions.sum.values.length = '(count'", "is not a length"),
        (f"functions.sum.values.length = 'count * {1 << 64}'", "is not a length"),
        (f"functions.sum.values.length = '{'(' * 999}1{')' * 999}'", "48 deep"),
        ("functions.sum.values.length = 'return'", "only a copy that is output"),
        ("functions.negate.values.length = 'return'", "the result is not an integer"),
        ("functions.negate.values.capacity = 'count'", "`capacity` needs a `length`"),
        ("functions.negate.values = { length = 1, capacity = 'return' }", "before the call"),
        ("functions.shout.return.length = 'return'", "only the length of a function's parameter"),
        ("callbacks.reader.text.length = 'return'", "only a copy that is output"),
        ("functions.sum.values.direction = 'out'", "it points to const"),
        ("functions.negate.values.direction = 'up'", "`direction` is"),
        ("functions.sum.values.string = true", "a string is a pointer to char"),
        ("functions.negate.values = { kept = true, length = 1 }", "cannot be to a copy"),
        ("functions.apply.function.length = 1", "no known size"),
        ("functions.shout.return.free = 'release'", "`free` needs"),
        ("functions.find.return.free = 'absent'", "does not export `absent`"),
        ("callbacks.reader.text.kept = true", "`kept` is not one of"),
        (
            "macros.node_value = 'const nod *'",
            "does not compile with parameters of the types 'const nod *'",
        ),
        ("macros.nothing = 'int'", "macros.nothing: the headers have no such macro"),
    ],
)
def test_bad_marshalling(kit, tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(f"version = 1\n{text}\n")
    with pytest.raises(sfi.StubError) as caught:
        rules = read_rules(path)
        declared = read_headers(Headers([str(kit.header)]), set(), rules.macros)
        fit(declared.interface, read_exports(kit.module), rules)
    assert str(caught.value).startswith(f"{path}: ") and message in str(caught.value)


def test_a_macro_s_types_may_be_any_text_in_any_locale(kit, tmp_path):
    (path := tmp_path / "rules.toml").write_text("version = 1\nmacros.node_value = 'nöde'", "utf-8")
    options = ["--header", kit.header, "--marshalling", path, "--lang=c", "-o", tmp_path]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "it does not compile" in refusal("sfi-stubs", kit.module, *options, env=ascii_only)


def test_a_marshalling_file_has_a_version_and_may_come_from_windows(kit, tmp_path):
    path = tmp_path / "rules.toml"
    path.write_text(kit.rules.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_rules(path).functions == read_rules(kit.rules).functions
    for text in ("", "version = 2", "version = true"):
        path.write_text(text)
        with pytest.raises(sfi.StubError, match="must start with `version = 1`"):
            read_rules(path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("latin-1", "\n"), ("utf-8-sig", "\r\n"), ("cp1252", "\r")]
)
def test_files_and_their_names_may_be_in_any_encoding(tmp_path, encoding, newline):
    own = "Köln".encode(encoding.removesuffix("-sig"))
    (folder := tmp_path / os.fsdecode(own)).mkdir()
    texts = {
        "town.h": "/* © Jörg */\nstruct { int size; } *unnamed(void);\n"
        + '#define TOWN \\\n"Köln"\n#define WIDTH(x) (sizeof "ö" + (x))\n'
        + "int first(const char *text, int size);\n",
        "town.toml": "# Jörg's\nversion = 1\nfunctions.first.text.length = 'size'\n",
        "libtown.a": "/* Jörg's */\nINPUT(town.o)\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding=encoding, newline=newline)
    compile_text(folder / "town.c", "int first(const char *text, int size) { return *text; }")
    header, rules = folder / "town.h", folder / "town.toml"
    lib = sfi.load(folder / "libtown.a", header=header, marshalling=rules)
    assert (lib.TOWN, lib.WIDTH(0), lib.first(b"A", 1)) == (own, len(own) - 2, 65)
    module = link_module(folder / "town.sfi", folder / "town.o")
    for language in ("c", "c++", "rust", "python", "glue", "links"):
        generate(module, language, "--header", header, "--marshalling", rules, f"-DP={folder}")
    header.write_text("#error für alle", encoding=encoding)
    assert "town.h:1: f" in refusal(
        "sfi-stubs", module, "--header", header, "--lang=c", "-o", folder
    )


AWKWARD = """
struct self { int type, def, new, sfi_place, __x, bytes; struct self (*again[2])(struct self); };
enum { None, Ok, library, result };
int lambda(struct self status, int library, const char *in, int (*fn)(int, ...)) { return library; }
int sfi(int Ok, int words) { return Ok + words; }
int self;
struct marked_marked { int marked_marked_field; } marked(struct marked_marked marked_marked_value) {
  return marked_marked_value;
}
"""


def test_names_from_a_module_stay_names(tmp_path):
    module = link_module(
        tmp_path / "odd.sfi",
        compile_text(tmp_path / "odd.c", AWKWARD, "-g"),
        "--export=lambda",
        "--export=sfi",
        "--export=self",
        "--export=marked",
    )
    planted = b'*/"""\n#error\\'
    assert len(planted) == len(b"marked_marked")
    module.write_bytes(module.read_bytes().replace(b"marked_marked", planted))
    for language in ("c", "c++", "rust", "python"):
        generate(module, language)
    for header, compiler in (("odd_stubs.h", "gcc"), ("odd_stubs.hpp", "g++")):
        run(
            compiler,
            "-fsyntax-only",
            *WARNINGS,
            *pkg_config("--cflags"),
            "-include",
            tmp_path / header,
            "-xc" if compiler == "gcc" else "-xc++",
            "/dev/null",
        )
    run("rustc", *rust_flags(), "--crate-type=lib", "--emit=metadata", "odd_stubs.rs", cwd=tmp_path)
    lib = sfi.load(module)
    assert lib.lambda_({"type": 1, "def_": 2}, 7, None, None) == 7 and lib.sfi_(1, 2) == 3
    assert not any("#error" in each.read_text() for each in tmp_path.glob("odd_stubs.*"))


def test_damaged_dwarf_is_refused_or_still_prints(kit, tmp_path, request):
    with kit.module.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".debug_info")
    exports, rules, pick, printed = read_exports(kit.module), Rules(), random.Random(1), 0
    for _ in range(1000 if request.config.getoption("long") else 30):
        path = shutil.copy(kit.module, tmp_path / "damaged.sfi")
        with path.open("r+b") as file:
            for _ in range(3):
                file.seek(section["sh_offset"] + pick.randrange(min(section["sh_size"], 1500)))
                file.write(pick.randbytes(1))
        with contextlib.suppress(sfi.StubError):
            interface = fit(read_dwarf(path, exports, "damaged.sfi"), exports, rules)
            (
                c.files(interface, "k"),
                cxx.files(interface, "k", False),
                rust.files(interface, "k", False),
            )
            ast.parse(*python_printer.files(interface, "k").values())
            printed += 1
    assert printed


def test_a_depfile_names_what_was_read_and_support_headers_keep_their_dates(kit, tmp_path):
    (header := tmp_path / "my kit.h").write_text(f'#include "{kit.header}"')
    command = ["sfi-stubs", kit.module, "--header", header, "--marshalling", kit.rules, "--lang=c"]
    run(*command, "-o", "out", "--depfile", "rule", cwd=tmp_path)
    first = {each.name: each.stat().st_mtime_ns for each in (tmp_path / "out").iterdir()}
    assert {kit.module, kit.rules, kit.header, header} <= {
        *read_make_rule((tmp_path / "rule").read_bytes())
    }
    (tmp_path / "Makefile").write_text("out/kit_stubs.h:\n\ttrue\ninclude rule\n")
    run("make", "-q", cwd=tmp_path)
    os.utime(header, ns=(0, first["kit_stubs.h"] + 1))
    run("make", "-q", cwd=tmp_path, status=1)
    run(*command, "-o", "out", cwd=tmp_path)
    changed = [
        name for name, time in first.items() if (tmp_path / "out" / name).stat().st_mtime_ns != time
    ]
    assert changed == ["kit_stubs.h"]
