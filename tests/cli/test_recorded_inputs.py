"""A module says which files and packages it was made from, and sfi-inspect which have changed."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from elftools.elf.elffile import ELFFile
from packageurl import PackageURL

import sfi
from support import ROOT, compile_text, link_module, refusal, run, run_module
from support.archives import system_library

LIBZ = Path(system_library("z")).resolve()
STALE = 3


def records(module):
    with Path(module).open("rb") as file:
        lines = ELFFile(file).get_section_by_name(".sfi.inputs").data().splitlines()
    return {record["name"]: record for record in map(json.loads, lines)}


def with_records(module, content):
    if not isinstance(content, bytes):
        content = "".join(json.dumps(each) + "\n" for each in content).encode()
    module.with_name("records").write_bytes(content)
    run("objcopy", f"--update-section=.sfi.inputs={module.with_name('records')}", module)
    return module


def version_of(package):
    return run("dpkg-query", "--show", "--showformat=${Version}", f"{package}:amd64").stdout


def identify(path, **options):
    return json.loads(run("sfi-link", "--identify", path, **options).stdout)


def bill_of(module):
    text = run("sfi-inspect", module, "--cyclonedx").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    return json.loads(text)


@pytest.fixture
def module(main_object, add_object, tmp_path):
    return link_module(tmp_path / "m.sfi", main_object, add_object, "-lz")


def test_archives_objects_and_the_c_library_are_recorded(module, tmp_path):
    found = records(module)
    for name, package in ("libz.a", "zlib1g-dev"), ("libc.a", "libc6-dev"), ("crti.o", "libc6-dev"):
        assert found[name]["package"]["name"] == package
        assert found[name]["package"]["version"] == version_of(package)
    assert found["libz.a"]["path"] == str(LIBZ)
    assert set(found["add.o"]) == {"name", "kind", "blake3"}

    run("strip", module)
    listing = run("sfi-inspect", module, "--inputs").stdout
    version = re.escape(version_of("zlib1g-dev"))
    assert re.search(
        rf"^zlib1g-dev {version}, from zlib@.*\n  {LIBZ}: BLAKE3 ", listing, re.MULTILINE
    )
    assert re.search(r"in no package\n  main\.o: .*\n  add\.o: ", listing)


def test_the_digest_is_blake3s_of_the_file(tmp_path):
    (tmp_path / "empty").touch()
    assert identify(tmp_path / "empty")["blake3"].startswith("af1349b9f5f9a1a6a0404dea36dcc949")


def test_what_a_shared_object_needs_is_recorded_and_what_is_left_out_is_not(tmp_path):
    inputs = ["-l:libpng16.so.16", "--export=png_access_version_number"]
    found = records(link_module(tmp_path / "m.sfi", *inputs))
    zlib = found["libz.so.1"]
    assert (zlib["package"]["name"], zlib["kind"]) == ("zlib1g", "shared-object")
    assert zlib["path"].endswith("/libz.so.1")
    assert f"Build ID: {zlib['build_id']}\n" in run("readelf", "--notes", zlib["path"]).stdout
    assert "libc.so.6" not in found
    assert "libz.so.1" not in records(link_module(tmp_path / "m.sfi", *inputs, "--without=libz"))


def test_the_converters_of_iconv_are_recorded(tmp_path):
    found = records(link_module(tmp_path / "m.sfi", "-lc", "--export=iconv_open"))
    assert found["ISO-2022-CN-EXT.so"]["package"]["name"] == "libc6"


@pytest.mark.parametrize("name", ["libz.a", "libz.so.1"])
def test_a_rewritten_library_stands_for_its_original(name, tmp_path):
    run("sfi-rewrite", LIBZ.with_name(name), "-o", tmp_path / "once")
    run("sfi-rewrite", tmp_path / "once", "-o", tmp_path / "twice")
    found = records(link_module(tmp_path / "m.sfi", tmp_path / "twice", "--export=crc32"))
    assert found[name] == identify(LIBZ.with_name(name))
    assert "twice" not in found
    assert "zlib1g" in run("sfi-inspect", tmp_path / "twice", "--inputs").stdout


def test_rewritten_objects_keep_their_records_through_other_tools(
    main_object, add_object, tmp_path
):
    run("sfi-rewrite", LIBZ, "-o", tmp_path / "z.a")
    run("sfi-rewrite", add_object)
    run("ar", "x", "z.a", "adler32.o", cwd=tmp_path)
    run("ld", "-r", "-o", "joined.o", "adler32.o", "add.sfi.o", cwd=tmp_path)
    run("ar", "rc", "mixed.a", "joined.o", main_object, cwd=tmp_path)
    found = records(link_module(tmp_path / "m.sfi", tmp_path / "mixed.a"))
    assert {"libz.a", "add.o", "mixed.a"} <= set(found)


def test_a_load_from_python_records_them_too():
    path = sfi.load("-lz", header="zlib.h").sfi.domain.module.name
    assert "zlib1g-dev" in run("sfi-inspect", path, "--inputs").stdout


def test_the_folder_of_a_build_is_not_recorded(module, main_object, add_object, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for each in main_object, add_object:
        shutil.copy(each, elsewhere)
    (elsewhere / "libz.a").symlink_to(LIBZ)
    run("sfi-link", "-o", "m.sfi", "main.o", "add.o", "-L.", "-lz", cwd=elsewhere)
    assert (elsewhere / "m.sfi").read_bytes() == module.read_bytes()


def test_a_module_of_ones_own_files_is_checked_against_their_folder(module, tmp_path):
    assert "not checked: add.o" in run("sfi-inspect", module, "--changed").stdout
    command = ["sfi-inspect", module, "--changed", "-L", tmp_path]
    same = len(records(module))
    assert run(*command).stdout == f"0 changed, 0 gone, 0 not checked, {same} the same\n"
    compile_text(tmp_path / "add.c", "int add(void) { return 1; }")
    assert run(*command, status=STALE).stdout.startswith("changed: add.o\n1 changed, 0 gone, ")
    (tmp_path / "add.o").rename(tmp_path / "add-2.o")
    assert "gone: add.o, which is in none of the folders\n" in run(*command, status=STALE).stdout


@pytest.mark.parametrize("kind", ["T", "U"], ids=["thin", "dated"])
def test_an_archive_changes_only_with_its_members(kind, main_object, add_object, tmp_path):
    pack = ["ar", f"rc{kind}", tmp_path / "add.a", add_object]
    run(*pack)
    module = link_module(tmp_path / "m.sfi", main_object, tmp_path / "add.a")
    [archive] = [each for each in bill_of(module)["components"] if each["name"] == "add.a"]
    assert "hashes" not in archive
    os.utime(add_object, (1, 1))
    run(*pack)
    run("sfi-inspect", module, "--changed", "-L", tmp_path)
    compile_text(tmp_path / "add.c", "int add(void) { return 1; }")
    run(*pack)
    report = run("sfi-inspect", module, "--changed", "-L", tmp_path, status=STALE).stdout
    assert "changed: add.a" in report


def test_an_update_and_a_removal_are_reported(module):
    found = records(module)
    found["libz.a"]["blake3"] = "0" * 64
    found["libz.a"]["package"]["version"] = "0.1"
    found["crti.o"]["path"] += ".removed"
    # A new version that leaves a file as it was is no reason to link again.
    found["libc.a"]["package"]["version"] = "0.1"
    report = run("sfi-inspect", with_records(module, found.values()), "--changed", status=STALE)
    update = f"zlib1g-dev 0.1 -> zlib1g-dev {version_of('zlib1g-dev')}"
    assert f"changed: {LIBZ} ({update})\n" in report.stdout
    assert "crti.o.removed (libc6-dev " in report.stdout
    assert "\n1 changed, 1 gone, 2 not checked" in report.stdout


@pytest.fixture
def dpkg_folder(tmp_path):
    """A database of dpkg's with nothing installed."""
    (tmp_path / "dpkg/info").mkdir(parents=True)
    (tmp_path / "dpkg/status").touch()
    return tmp_path / "dpkg"


def test_dpkg_is_asked_again_only_when_its_database_changes(add_object, dpkg_folder, tmp_path):
    spy = tmp_path / "bin/dpkg-query"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\ntouch {tmp_path}/asked\nexec {shutil.which(spy.name)} "$@"\n')
    spy.chmod(0o755)
    variables = {"DPKG_ADMINDIR": dpkg_folder, "PATH": f"{spy.parent}:{os.environ['PATH']}"}

    def link():
        (tmp_path / "asked").unlink(missing_ok=True)
        run("sfi-link", "-o", tmp_path / "m.sfi", add_object, "-lz", env=variables)
        package = records(tmp_path / "m.sfi")["libz.a"].get("package", {})
        return package.get("version"), (tmp_path / "asked").exists()

    assert link() == (None, True)
    (dpkg_folder / "info/mine.list").write_text(f"{LIBZ}\n")
    for version in "1.0", "1:2.0+b1":
        facts = f"Package: mine\nStatus: install ok installed\nVersion: {version}\n"
        (dpkg_folder / "status").write_text(facts + "Architecture: amd64\n")
        assert [link(), link()] == [(version, True), (version, False)]
    (dpkg_folder / "status").write_text("damaged")
    assert link() == (None, True)


def test_rpm_is_asked_where_dpkg_knows_nothing(add_object, dpkg_folder, tmp_path):
    (tmp_path / ".rpmmacros").write_text(f"%_dbpath {tmp_path}/rpm\n%_rpmdir {tmp_path}\n")
    (tmp_path / "z.spec").write_text(
        "Name: zlib-static\nEpoch: 2\nVersion: 1.3\nRelease: 4\nSummary: z\nLicense: none\n"
        f"%description\n%files\n%ghost %attr(644, root, root) {LIBZ}\n"
    )
    variables = {"HOME": tmp_path, "DPKG_ADMINDIR": dpkg_folder}
    run("rpmbuild", "-bb", tmp_path / "z.spec", env=variables)
    [made] = tmp_path.glob("*/*.rpm")
    run("rpm", "--install", "--justdb", "--nodeps", "--force-debian", made, env=variables)
    run("sfi-link", "-o", tmp_path / "m.sfi", add_object, "-lz", env=variables)
    [url] = [each["purl"] for each in bill_of(tmp_path / "m.sfi")["components"] if "purl" in each]
    found = PackageURL.from_string(url)
    assert (found.type, found.name, found.version) == ("rpm", "zlib-static", "1.3-4")
    assert found.qualifiers["epoch"] == "2"
    assert found.qualifiers["upstream"] == "zlib-static-1.3-4.src.rpm"


def test_the_bill_of_materials(module):
    bill = bill_of(module)
    components = {each["name"]: each for each in bill["components"]}
    url = PackageURL.from_string(components["zlib1g-dev"]["purl"])
    assert url.to_string() == components["zlib1g-dev"]["purl"]
    assert (url.type, url.name, url.version) == ("deb", "zlib1g-dev", version_of("zlib1g-dev"))
    [file] = components["zlib1g-dev"]["components"]
    assert file["hashes"] == [{"alg": "BLAKE3", "content": identify(LIBZ)["blake3"]}]
    assert components["add.o"]["type"] == "file"
    assert bill["dependencies"][0]["dependsOn"] == [each["bom-ref"] for each in bill["components"]]
    [digest] = bill["metadata"]["component"]["hashes"]
    assert run("sha256sum", module).stdout.startswith(digest["content"])


def test_the_words_of_a_record_stay_text(module, tmp_path):
    words = '--help \x1b[2J"\n@?#$(x)'
    os.mkfifo(tmp_path / "pipe")
    record = records(module)["libz.a"]
    record["package"] |= dict.fromkeys(["name", "version", "source", "distribution"], words)
    paths = [tmp_path / "pipe", tmp_path, "/dev/zero", "/" + "x" * 4000, f"/{words}"]
    with_records(module, [record | {"name": words, "path": str(path)} for path in paths])

    assert "\x1b" not in run("sfi-inspect", module, "--inputs").stdout
    report = run("sfi-inspect", module, "--changed", status=STALE).stdout
    assert "\x1b" not in report
    assert report.splitlines()[len(paths)].startswith(f"0 changed, {len(paths)} gone")
    [package] = bill_of(module)["components"]
    assert PackageURL.from_string(package["purl"]).name == words


def test_a_damaged_record_is_one_line_and_the_module_still_runs(module):
    good = records(module)["libz.a"]
    wrong = {"name": "../x", "blake3": "ab", "path": "-o", "kind": "\ud800", "package": None}
    damaged = [[good | {key: value}] for key, value in wrong.items()]
    for content in [*damaged, [[]], [7], b"\xff", b"[" * 100_000]:
        assert "is damaged" in refusal("sfi-inspect", with_records(module, content), "--inputs")
    assert run_module(module).stdout == "42\n"


def test_a_file_from_an_earlier_release_says_that_it_has_no_record(tmp_path):
    stored = ROOT / "tests/released/format1/sample.sfi.o"
    assert "no record" in refusal("sfi-inspect", stored, "--changed")
    assert stored.name in records(link_module(tmp_path / "m.sfi", stored))
