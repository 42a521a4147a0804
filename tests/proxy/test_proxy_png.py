"""libpng's description: under real programs, and against a library that lies."""

from pathlib import Path

import pytest
from proxying import ABORTED, HOSTILE, HOSTS, hostile_library, program

from support import run

EXAMPLES = Path("/usr/share/doc/libpng-dev/examples")
PICTURE = EXAMPLES / "pngtest.png"
SANITIZED = {"ASAN_OPTIONS": "detect_leaks=0"}
READ, RAISED = "pixel 7\n", "error: the library has failed in its sandbox\njumped\n"


@pytest.fixture(scope="module")
def proxies(new_proxies):
    return new_proxies().add("libpng16.so.16")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("png")


@pytest.fixture(scope="module")
def user(folder):
    return program(folder / "user", HOSTS / "png_user.c", "-fsanitize=address", "-lpng")


@pytest.fixture(scope="module")
def plain_user(folder):
    return program(folder / "plain_user", HOSTS / "png_user.c", "-lpng")


def test_pngtest_passes(proxies, folder, tmp_path):
    pngtest = program(folder / "pngtest", EXAMPLES / "pngtest.c", "-lpng", "-lz")
    assert "libpng passes test" in proxies.agree(pngtest, "--strict", PICTURE, cwd=tmp_path).stdout
    proxies.agree(pngtest, "-mv", PICTURE, cwd=tmp_path)
    proxies.serve(pngtest, PICTURE, cwd=tmp_path)
    cut = tmp_path / "cut.png"
    cut.write_bytes(PICTURE.read_bytes()[:4000])
    assert "Read Error" in proxies.agree(pngtest, cut, cwd=tmp_path, status=1).stdout


@pytest.mark.parametrize(
    "script",
    [
        'pngtopam -verbose -text=text "$0" > a.ppm && pnmtopng -interlace -text=text a.ppm > b.png',
        'pngtopam -alphapam "$0" | pamdepth 65535 > a.pam && pamtopng a.pam > b.png',
        'cwebp -quiet -metadata all "$0" -o a.webp && dwebp -quiet a.webp -o b.png',
        'convert "$0" -colors 16 -define png:exclude-chunks=date,time b.png',
    ],
    ids=["netpbm", "pam", "webp", "imagemagick"],
)
def test_installed_programs_agree(proxies, tmp_path, script):
    proxies.agree("sh", "-c", script, PICTURE, cwd=tmp_path)


@pytest.mark.parametrize("job", ["write", "transforms", "chunks", "simplified", "threads"])
def test_each_way_to_read_and_write_agrees(proxies, user, tmp_path, job):
    proxies.agree(user, job, cwd=tmp_path, env=SANITIZED)


def test_errors_agree_and_leave_the_rows_that_were_read(proxies, plain_user, tmp_path):
    done = proxies.agree(plain_user, "errors", cwd=tmp_path)
    assert "libpng error: Out of memory" in done.stderr


def test_an_exception_can_leave_a_callback(proxies, tmp_path):
    thrower = program(tmp_path / "thrower", HOSTS / "png_thrower.cc", "-lpng")
    assert (
        proxies.agree(thrower, cwd=tmp_path).stdout == "Not a PNG file\nthere is nothing to read\n"
    )


def test_thousands_of_jumps_leak_nothing(proxies, plain_user):
    pages, heap_bytes = map(int, proxies.run(plain_user, "many-errors").stdout.split())
    assert pages < 100
    assert heap_bytes < 16384


def test_only_these_have_no_description():
    listed = run("sfi-proxy", "libpng16.so.16", "--list", status=None).stdout
    names = [line.partition(":")[0] for line in listed.splitlines()]
    assert names == ["png_data_freer", "png_info_init_3", "png_set_mem_fn", "png_set_quantize"]


@pytest.fixture(scope="module")
def deceive(new_proxies, folder):
    library = hostile_library(folder, "libpng16.so.16", HOSTILE / "png_liar.c")
    proxies = new_proxies().add(library)
    host = program(folder / "trusting", HOSTS / "png_trusting.c", "-fsanitize=address", library)
    return lambda *arguments, **options: proxies.run(host, *arguments, env=SANITIZED, **options)


@pytest.mark.parametrize("way", ["rows", "whole", "pushed", "simplified"])
def test_the_liar_is_believed_when_it_is_honest(deceive, way):
    done = deceive(way, "none")
    assert (done.stdout, done.stderr) == (READ * 2, "")


@pytest.mark.parametrize(
    ("way", "lie", "outcome", "report"),
    [
        ("rows", "crash", RAISED, "png_read_info has failed"),
        ("rows", "no-jump-buffer", RAISED, "png_set_longjmp_fn"),
        ("rows", "jump-in-setter", RAISED, "may not call jump now"),
        ("rows", "read-in-setter", RAISED, "may not call read now"),
        ("rows", "jump-in-destroy", READ, "may not call jump now"),
        ("rows", "not-destroyed", READ, "png_destroy_read_struct"),
        ("rows", "error-returns", RAISED, "MAY_RETURN"),
        ("rows", "null-read", RAISED, "made it null"),
        ("rows", "long-read", RAISED, "read: arg2"),
        ("rows", "huge-width", RAISED, "HEADER_IS_VALID"),
        ("rows", "odd-depth", RAISED, "HEADER_IS_VALID"),
        ("rows", "other-header", RAISED, "height == image_height"),
        ("rows", "narrower", RAISED, "png_get_image_width"),
        ("rows", "no-height", RAISED, "is_misled"),
        ("rows", "deeper", RAISED, "png_get_bit_depth"),
        ("rows", "channels", RAISED, "png_get_channels"),
        ("rows", "short-rowbytes", RAISED, "png_get_rowbytes"),
        ("rows", "broken-promise", RAISED, "png_get_PLTE"),
        ("rows", "palette-not-set", RAISED, "png_get_PLTE"),
        ("rows", "wild-palette", RAISED, "png_get_PLTE"),
        ("rows", "long-palette", RAISED, "png_get_PLTE"),
        ("rows", "null-key", RAISED, "key: the callee made it null"),
        ("rows", "long-text", RAISED, "png_get_text"),
        ("rows", "more-texts", RAISED, "num_text == return"),
        ("rows", "thin-transform", RAISED, "pixel_depth == pixel_bits"),
        # It overruns only its own copies.
        ("rows", "long-rows", READ, ""),
        # The program's copy has room for the format that it expects.
        ("whole", "thin-transform", READ, ""),
        ("pushed", "row-first", RAISED, "is_started"),
        ("pushed", "row-number", RAISED, "arg3 <"),
        ("pushed", "no-row", RAISED, "given(arg2)"),
        ("simplified", "long-map", "failed\n", "colormap_entries"),
        ("simplified", "taller", "failed\n", "old(image.height)"),
    ],
    ids=lambda value: "" if value in (READ, RAISED) else value,
)
def test_a_lie_ends_only_its_own_image(deceive, way, lie, outcome, report):
    done = deceive(way, lie)
    assert f"lying: {lie}\n" in done.stderr
    assert report in done.stderr
    assert done.stdout == outcome + READ


@pytest.mark.parametrize("lie", ["still-grey", "null-row"])
def test_wrong_rows_stop_the_program_as_their_getter_has_no_error(deceive, lie):
    done = deceive("whole", lie, status=ABORTED)
    assert f"lying: {lie}\n" in done.stderr
    assert "png_get_rows: it has failed" in done.stderr
