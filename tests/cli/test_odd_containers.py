"""Objects and archives as build systems really leave them."""

import os

import pytest

from support import compile_text, link_module, link_native, run, run_module, run_native
from support.testbin import Build, programs


def answer(folder, *inputs):
    return run_module(link_module(folder / "m.sfi", *inputs)).stdout


@pytest.fixture(params=["plain", "rewritten"])
def prepare(request):
    """Hands an input to sfi-link as it is, or through sfi-rewrite."""

    def rewrite(path):
        output = path.with_name("rewritten-" + path.name)
        run("sfi-rewrite", path, "-o", output)
        return output

    return rewrite if request.param == "rewritten" else lambda path: path


def test_thin_archive(prepare, main_object, add_object, tmp_path):
    (tmp_path / "lib").mkdir()
    run("ar", "rcT", "lib/libthin.a", "add.o", cwd=tmp_path)
    original = add_object.read_bytes()
    assert answer(tmp_path, main_object, prepare(tmp_path / "lib/libthin.a")) == "42\n"
    assert add_object.read_bytes() == original


def test_a_thin_archives_member_changes(main_object, add_object, tmp_path):
    run("ar", "rcT", "libthin.a", "add.o", cwd=tmp_path)
    for value in (11, 22):
        compile_text(tmp_path / "add.c", f"int add(void) {{ return {value}; }}")
        assert answer(tmp_path, main_object, tmp_path / "libthin.a") == f"{value}\n"


def test_repeated_and_long_member_names(prepare, main_object, tmp_path):
    texts = [
        "int part(void); int add(void) { return part() + 2; }",
        "int part(void) { return 40; }",
    ]
    for text in texts:
        member = compile_text(tmp_path / "the same long name, twice over.c", text)
        run("ar", "qc", tmp_path / "libtwice.a", member)
    assert answer(tmp_path, main_object, prepare(tmp_path / "libtwice.a")) == "42\n"


@pytest.mark.parametrize(
    "archiver", [["ar", "rcS"], ["llvm-ar", "--format=bsd", "rc"]], ids=" ".join
)
def test_archive_without_a_gnu_index(archiver, prepare, main_object, add_object, tmp_path):
    run(*archiver, tmp_path / "libadd.a", add_object)
    assert answer(tmp_path, main_object, prepare(tmp_path / "libadd.a")) == "42\n"


def test_member_that_is_not_an_object(prepare, main_object, add_object, tmp_path):
    (tmp_path / "LICENCE").write_text("odd length")
    run("ar", "rc", tmp_path / "libadd.a", tmp_path / "LICENCE", add_object)
    assert answer(tmp_path, main_object, prepare(tmp_path / "libadd.a")) == "42\n"


def test_empty_archive_and_empty_object(prepare, main_object, add_object, tmp_path):
    (tmp_path / "libempty.a").write_text("!<arch>\n")
    empties = [tmp_path / "libempty.a", compile_text(tmp_path / "empty.s", "")]
    assert answer(tmp_path, main_object, add_object, *map(prepare, empties)) == "42\n"


def test_object_named_like_an_archive(prepare, main_object, add_object, tmp_path):
    library = add_object.rename(tmp_path / "libadd.a")
    assert answer(tmp_path, main_object, prepare(library)) == "42\n"


@pytest.mark.parametrize(
    "script",
    [
        "/* GNU ld script */\nOUTPUT_FORMAT(elf64-x86-64)\nGROUP ( {folder}/libreal.a )\n",
        "INPUT(-lreal)",
        'GROUP("libreal.a", AS_NEEDED(-lm))',
    ],
)
def test_linker_script_named_like_an_archive(script, main_object, add_object, tmp_path):
    run("ar", "rc", tmp_path / "libreal.a", add_object)
    (tmp_path / "libscript.a").write_text(script.format(folder=tmp_path))
    assert answer(tmp_path, main_object, "-L", tmp_path, "-lscript") == "42\n"


def compiler_with(option, folder):
    """The environment in which `cc` also answers to `option`, a pattern and a command for `case`."""
    compiler = folder / "bin" / "cc"
    compiler.parent.mkdir()
    compiler.write_text(f'#!/bin/sh\ncase "$1" in {option};; *) exec gcc "$@";; esac\n')
    compiler.chmod(0o755)
    return {"PATH": f"{compiler.parent}:{os.environ['PATH']}"}


def test_only_a_script_in_the_sysroot_starts_from_there(main_object, add_object, tmp_path):
    sysroot = tmp_path / "sysroot"
    (sysroot / "lib").mkdir(parents=True)
    run("ar", "rc", sysroot / "lib" / "libreal.a", add_object)
    env = compiler_with(f"-print-sysroot) echo {tmp_path}/bin/../sysroot", tmp_path)
    for folder, status in [(sysroot / "lib", 0), (tmp_path, 1)]:
        (folder / "libscript.a").write_text("GROUP(/lib/libreal.a)")
        inputs = [main_object, "-L", folder, "-lscript"]
        run("sfi-link", "-o", tmp_path / "m", *inputs, env=env, status=status)
        run("sfi-rewrite", folder / "libscript.a", env=env, status=status)


@pytest.mark.parametrize("members", [1, 2])
def test_threads_link_a_libpthread_that_is_not_empty(members, main_object, add_object, tmp_path):
    (tmp_path / "weak.c").write_text("void weakly_called(void) {}")
    run("gcc", "-c", "weak.c", cwd=tmp_path)
    run("ar", "rc", "libpthread.a", *[add_object, "weak.o"][:members], cwd=tmp_path)
    link = ["sfi-link", "-o", tmp_path / "m", main_object]
    env = compiler_with(f'-print-search-dirs) gcc -B{tmp_path}/ "$1"', tmp_path)
    run(*link, env=env, status=1)
    run(*link, "--threads", env=env)
    assert ("weakly_called" in run("nm", tmp_path / "m").stdout) == (members > 1)


def test_linker_script_that_names_itself(main_object, tmp_path):
    (tmp_path / "libloop.a").write_text("INPUT(-lloop)")
    done = run("sfi-link", "-o", tmp_path / "m", main_object, "-L", tmp_path, "-lloop", status=1)
    assert "loop" in done.stderr


def test_stripped_object(prepare, main_object, add_object, tmp_path):
    run("strip", "--strip-unneeded", main_object, add_object)
    assert answer(tmp_path, prepare(main_object), prepare(add_object)) == "42\n"


@pytest.mark.parametrize("linker", ["ld", "ld.lld"])
@pytest.mark.parametrize(
    "name", ["languages/classes.cc", "hazards/label_differences.c", "hazards/tls_models.c"]
)
def test_output_of_a_relocatable_link(name, linker, tmp_path):
    [program] = [program for program in programs() if program.name == name]
    objects = program.compile(Build("gcc", "-O2", ("-g", "-fPIC")), tmp_path)
    run(linker, "-r", "-o", tmp_path / "all.o", *objects)
    inputs = [tmp_path / "all.o", *program.words("link")]
    assert answer(tmp_path, *inputs) == run_native(link_native(tmp_path / "native", *inputs)).stdout


def test_more_sections_than_sixteen_bits_count(main_object, tmp_path):
    count = 66_000
    text = ".globl add\nadd:\n" + "".join(
        f'jmp f{n}\n.section .text.f{n}, "ax"\nf{n}: incl (%rdi)\n' for n in range(count)
    )
    text += 'mov (%rdi), %eax\nret\n.section .note.GNU-stack, "", @progbits\n'
    many = compile_text(tmp_path / "many.s", text)
    assert answer(tmp_path, main_object, many) == f"{40 + count}\n"
