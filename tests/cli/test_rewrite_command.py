import itertools
import shutil

import pytest
from elftools.elf.elffile import ELFFile

from support import POLICIES, link_module, refusal, run, run_module
from support.archives import defined_functions, system_library


def rewritten(source, output, *options, **run_options):
    run("sfi-rewrite", source, "-o", output, *options, **run_options)
    return output


def test_default_output_names(add_object, tmp_path):
    run("ar", "rc", tmp_path / "libadd.a", add_object)
    original = add_object.read_bytes()
    before = set(tmp_path.iterdir())

    for source in ("add.o", "libadd.a"):
        done = run("sfi-rewrite", tmp_path / source)
        assert done.stdout + done.stderr == ""

    assert set(tmp_path.iterdir()) - before == {tmp_path / "add.sfi.o", tmp_path / "libadd.sfi.a"}
    assert add_object.read_bytes() == original


def test_output_is_an_ordinary_object(main_object, add_object, tmp_path):
    outputs = [rewritten(path, path.with_suffix(".sfi.o")) for path in (main_object, add_object)]
    with outputs[1].open("rb") as file:
        assert ELFFile(file)["e_type"] == "ET_REL"

    listing = run("objdump", "-dr", outputs[1])
    assert "<add>:" in listing.stdout
    assert "%gs:(%edi)" in listing.stdout
    assert "(bad)" not in listing.stdout
    assert listing.stderr == ""
    assert run("readelf", "--all", "--debug-dump=frames", *outputs).stderr == ""

    for linker in ("ld", "ld.lld"):
        assert run(linker, "-r", "-o", tmp_path / "both.o", *outputs).stderr == ""
        module = link_module(tmp_path / "both.sfi", tmp_path / "both.o")
        assert run_module(module).stdout == "42\n"


def test_archive_keeps_its_members_and_index(tmp_path):
    original = system_library("z")
    output = rewritten(original, tmp_path / "libz.sfi.a")
    assert run("ar", "t", output).stdout == run("ar", "t", original).stdout
    assert defined_functions(original) <= defined_functions(output)
    assert "deflate in deflate.o" in run("nm", "--print-armap", output).stdout


def test_output_has_the_usual_permissions(add_object, tmp_path):
    output = rewritten(add_object, tmp_path / "out.o")
    assert output.stat().st_mode == add_object.stat().st_mode


@pytest.mark.parametrize("alias", ["add.o", "./add.o", "symbolic.o", "hard.o"])
def test_output_that_names_the_input(alias, add_object, tmp_path):
    (tmp_path / "symbolic.o").symlink_to(add_object)
    (tmp_path / "hard.o").hardlink_to(add_object)
    original = add_object.read_bytes()
    expected = rewritten(add_object, tmp_path / "expected.o").read_bytes()

    done = run("sfi-rewrite", "add.o", "-o", alias, cwd=tmp_path, status=None)

    # Refusing and replacing it whole both keep the code.
    assert done.returncode in (0, 1)
    assert (tmp_path / alias).read_bytes() == (original if done.returncode else expected)
    assert add_object.read_bytes() in (original, expected)


def test_a_reader_of_the_old_output_is_not_disturbed(add_object, tmp_path):
    output = tmp_path / "out.o"
    output.write_text("old")
    with output.open() as reader:
        rewritten(add_object, output)
        assert reader.read() == "old"
    assert output.read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("output", ["out.a", "libz.a"])
def test_a_failed_write_loses_nothing(output, tmp_path):
    shutil.copy(system_library("z"), tmp_path / "libz.a")
    (tmp_path / "out.a").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    # With the signal ignored, a write past the limit on file size fails as on a full disk.
    limited = ["env", "--ignore-signal=XFSZ", "prlimit", "--fsize=4096"]
    assert output in refusal(*limited, "sfi-rewrite", "libz.a", "-o", output, cwd=tmp_path)

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("kind", ["object", "archive"])
def test_rewriting_again_changes_nothing(kind, policy, add_object, tmp_path):
    source = add_object if kind == "object" else system_library("z")
    once = rewritten(source, tmp_path / "once", *policy.build_flags)
    twice = rewritten(once, tmp_path / "twice", *policy.build_flags)
    assert once.read_bytes() == twice.read_bytes() != source.read_bytes()


@pytest.mark.parametrize("tool", ["sfi-rewrite", "sfi-link"])
def test_another_policy_is_an_error(tool, add_object, tmp_path):
    for first, second in itertools.permutations(POLICIES, 2):
        once = rewritten(add_object, tmp_path / "once.o", *first.build_flags)
        message = refusal(tool, once, "-o", tmp_path / "twice", *second.build_flags)
        assert "once.o" in message
        assert (first.mode if first.mode != second.mode else first.protect) in message
        assert not (tmp_path / "twice").exists()


def test_defaults_are_sandbox_and_all(add_object, tmp_path):
    outputs = [
        rewritten(add_object, tmp_path / "out.o", *policy.build_flags).read_bytes()
        for policy in POLICIES
    ]
    assert rewritten(add_object, tmp_path / "out.o").read_bytes() == outputs[0]
    assert len(set(outputs)) == len(POLICIES)


@pytest.mark.parametrize("library", ["x264", "re2"])
def test_same_input_gives_same_bytes(library, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    one, other = (shutil.copy(system_library(library), tmp_path / it) for it in ("", "elsewhere"))
    first = rewritten(one, tmp_path / "1.a", env={"RAYON_NUM_THREADS": 1})
    second = rewritten(other, tmp_path / "2.a", env={"RAYON_NUM_THREADS": 7})
    assert first.read_bytes() == second.read_bytes()
