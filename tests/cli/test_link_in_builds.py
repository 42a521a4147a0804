"""What a build system asks of sfi-link."""

import os
import shutil
from pathlib import Path

import pytest

from support import compile_text, link_module, refusal, run, run_module

AWKWARD = "é 名 #1 $x a=b 5%"


def announcing_library(folder, name):
    text = f"""
        int puts(const char *);
        int {name}_anchor;
        __attribute__((constructor)) static void announce(void) {{ puts("{name}"); }}
    """
    run("ar", "rc", folder / f"lib{name}.a", compile_text(folder / f"{name}.c", text))


def test_response_files_nest_and_quote(main_object, add_object, tmp_path):
    shutil.move(add_object, tmp_path / "it's é.o")
    (tmp_path / "outer").write_text("\ufeff-o 'the module.sfi'\r\nmain.o\r\n@in\\ ner")
    (tmp_path / "in ner").write_text('"it\'s é.o"\n')
    run("sfi-link", "@outer", cwd=tmp_path)
    assert run_module(tmp_path / "the module.sfi").stdout == "42\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"@list", "name itself"), (b"'main.o", "never closed"), ("a.o".encode("utf-16"), "UTF-8")],
)
def test_bad_response_files(content, cause, tmp_path):
    (tmp_path / "list").write_bytes(content)
    message = refusal("sfi-link", "-o", "m.sfi", "@list", cwd=tmp_path)
    assert message.startswith("sfi-link: list: ")
    assert cause in message


@pytest.mark.parametrize(
    "flags",
    [
        "-Wl,--whole-archive -lone -Wl,--no-whole-archive -ltwo",
        "-ltwo -Wl,--whole-archive,-l:libone.a,--no-whole-archive",
        "-Wl,--push-state,--whole-archive libone.a -Wl,--pop-state -ltwo",
        "-Wl,-u,one_anchor -Wl,--start-group -lone -ltwo -Wl,--end-group",
    ],
)
def test_linker_options_choose_members(flags, main_object, add_object, tmp_path):
    announcing_library(tmp_path, "one")
    announcing_library(tmp_path, "two")
    run("sfi-link", "-o", "m.sfi", main_object, add_object, "-L.", *flags.split(), cwd=tmp_path)
    assert run_module(tmp_path / "m.sfi").stdout == "one\n42\n"


def test_what_pkg_config_prints(main_object, add_object, tmp_path):
    folder = tmp_path / "a lib"
    folder.mkdir()
    run("ar", "rc", folder / "libadd.a", add_object)
    (tmp_path / "add.pc").write_text(
        "Name: add\nDescription:\nVersion: 1\nRequires.private: zlib\n"
        f'Libs: -L"{folder}" -Wl,-rpath,/opt -R/opt -l:libadd.a -Wl,--export-dynamic\n'
        "Libs.private: -pthread -Wl,-z,relro -Wl,-E -rdynamic -ldl -lrt -lgcc_s\n"
    )
    flags = run("pkg-config", "--static", "--libs", "add", env={"PKG_CONFIG_PATH": tmp_path})
    (tmp_path / "flags").write_text(flags.stdout)
    module = link_module(tmp_path / "m.sfi", main_object, f"@{tmp_path}/flags")
    assert run_module(module).stdout == "42\n"


def test_an_option_that_would_change_the_program_is_not_ignored(main_object, tmp_path):
    assert "--wrap" in refusal("sfi-link", "-o", tmp_path / "m", main_object, "-Wl,--wrap=malloc")


COMMAND = "sfi-link -o m.sfi @list --depfile m.d"
RULES = {
    "make": ("Makefile", f"m.sfi:\n\t{COMMAND}\n-include m.d\n"),
    "ninja": (
        "build.ninja",
        f"rule link\n command = {COMMAND}\n depfile = m.d\nbuild m.sfi: link\n",
    ),
}


@pytest.mark.parametrize("tool", RULES)
def test_the_depfile_names_every_input(tool, main_object, add_object, tmp_path):
    """The rule has no prerequisites but the depfile's."""
    folder = tmp_path / AWKWARD
    folder.mkdir()
    member = Path(shutil.move(add_object, folder / "add:1.o"))
    run("ar", "rcT", "thin.a", member.name, cwd=folder)
    (folder / "libadd.a").write_text("INPUT(thin.a)")
    (tmp_path / "list").write_text(f"main.o '-L{AWKWARD}' -ladd")
    name, rule = RULES[tool]
    (tmp_path / name).write_text(rule)

    def relinks():
        return "sfi-link" in run(tool, "-n", cwd=tmp_path).stdout

    run(tool, cwd=tmp_path)
    assert run_module(tmp_path / "m.sfi").stdout == "42\n"
    assert "/libc.a" in (tmp_path / "m.d").read_text()
    assert not relinks()
    for source in (main_object, tmp_path / "list", folder / "libadd.a", folder / "thin.a", member):
        before = source.stat().st_mtime
        os.utime(source, (before, before + 3600))
        assert relinks(), source
        os.utime(source, (before, before))
    assert not relinks()
    main_object.unlink()
    assert relinks()


@pytest.mark.parametrize("option", ["-o", "--depfile"])
def test_no_output_replaces_a_response_file(option, add_object, tmp_path):
    (tmp_path / "list").write_text("add.o")
    outputs = {"-o": "m.sfi", "--depfile": "m.d"} | {option: "list"}
    arguments = [word for pair in outputs.items() for word in pair]
    assert "overwrite" in refusal("sfi-link", "@list", *arguments, cwd=tmp_path)
    assert (tmp_path / "list").read_text() == "add.o"


@pytest.mark.parametrize(
    ("missing", "package"), [("cc", "gcc"), ("as", "binutils"), ("ld.bfd", "binutils")]
)
def test_a_missing_tool_names_its_package(missing, package, add_object, tmp_path):
    for tool in {"cc", "as", "ld.bfd", "sfi-link"} - {missing}:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    message = refusal("sfi-link", "-o", tmp_path / "m.sfi", add_object, env={"PATH": tmp_path})
    assert f"cannot run {missing}; install" in message
    assert f"package {package}" in message


def test_a_missing_static_c_library_names_its_package(add_object, tmp_path):
    """The compiler that stands in here lists a folder with all but libc.a."""
    for name in ("rcrt1.o", "crti.o", "crtbeginS.o", "libgcc.a", "libgcc_eh.a"):
        (tmp_path / name).symlink_to(run("cc", f"-print-file-name={name}").stdout.strip())
    (tmp_path / "cc").write_text(f"#!/bin/sh\necho 'libraries: ={tmp_path}'\n")
    (tmp_path / "cc").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    message = refusal("sfi-link", "-o", tmp_path / "m.sfi", add_object, "-lm", env={"PATH": path})
    assert "cannot find libc.a; install the static C library" in message
    assert "libc6-dev" in message
