"""The description of libwebp's decoder, under programs that are not changed, and with a library that lies."""

import random
import re
import struct

import pytest
from proxying import HOSTILE, HOSTS, hostile_library, program

from support import run

NAME = "libwebp.so.7"
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}
LIES = {
    ("rgba", "crash"): "WebPDecodeRGBA has failed",
    ("rgba", "negative width"): "has_size",
    ("rgba", "great height"): "its result",
    ("rgba", "wild result"): "its result",
    ("info", "small"): "is_asked_size",
    ("info", "great news"): "is_whole_size",
    ("features", "great news"): "file_height",
    ("internal", "small"): "HEIGHT_OPTION",
    ("pieces", "small"): "is_asked_size",
    ("yuv", "short stride"): "stride >= width",
    ("yuv", "plane past the end"): "v: the callee pointed it at no argument",
    ("yuv", "plane in the input"): "v: the callee pointed it at no argument",
    ("yuv", "null plane"): "v: the callee made it null",
    ("into", "moved result"): "at no argument",
    ("internal", "crash"): "WebPDecode has failed",
    ("internal", "wide"): "rgba_fits",
    ("internal", "tall"): "rgba_fits",
    ("internal", "long stride"): "rgba_fits",
    ("internal", "null rows"): "rgba_fits",
    ("internal", "negative stride"): "at no argument",
    ("internal", "moved rows"): "at no argument",
    ("internal", "rows in the struct"): "at no argument",
    ("internal", "no memory"): "is_allocated",
    ("internal", "other colour space"): "old(colorspace)",
    ("internal", "other owner"): "old(is_external_memory)",
    ("internal", "other options"): "old(scaled_width)",
    ("internal", "taller input"): "input.height == file_height",
    ("internal", "unknown format"): "format <= 2",
    ("internal", "unknown status"): "VP8_STATUS_NOT_ENOUGH_DATA",
    ("external", "tall"): "rgba_fits",
    ("external", "greater size"): "rgba_is_kept",
    ("external", "negative stride"): "rgba: its length is negative",
    ("external", "moved rows"): "outside the caller's buffer",
    ("external", "memory to free"): "is_allocated",
    ("pieces", "crash"): "WebPIAppend has failed",
    ("pieces", "late row"): "last_y <= height",
    ("pieces", "wide"): "abs(stride) >= width",
}

SIZES = r"""
#include <stdio.h>
#include <webp/decode.h>

int main(int count, char **paths) {
    static uint8_t data[1 << 20];
    while (*++paths) {
        size_t size = fread(data, 1, sizeof data, fopen(*paths, "rb"));
        int width = 0, height = 0, stride;
        WebPGetInfo(data, size, &width, &height);
        WebPIDecoder *decoder = WebPINewDecoder(NULL);
        for (size_t at = 0; at < 60; at += 3) WebPIAppend(decoder, data + at, 3);
        printf("%d ", WebPIAppend(decoder, data + 60, size - 60));
        int is_shown = WebPIDecGetRGB(decoder, NULL, NULL, NULL, &stride) != NULL;
        printf("%d %d %d %d\n", width, height, WebPDecodeRGB(data, size, NULL, NULL) != NULL, is_shown);
    }
}
"""


@pytest.fixture(scope="module")
def proxies(new_proxies):
    return new_proxies().add(NAME)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """The sizes are odd, and libwebp starts a thread only for a picture that is 512 pixels wide."""
    folder = tmp_path_factory.mktemp("pictures")
    kinds = {"lossy": (37, ["-q", "90"]), "lossless": (37, ["-lossless"]), "wide": (601, [])}
    for name, (width, options) in kinds.items():
        head = f"P7\nWIDTH {width}\nHEIGHT 71\nDEPTH 4\nMAXVAL 255\nTUPLTYPE RGB_ALPHA\nENDHDR\n"
        (folder / "source.pam").write_bytes(
            head.encode() + random.Random(1).randbytes(width * 71 * 4)
        )
        run("cwebp", *options, folder / "source.pam", "-o", folder / name)
    (folder / "cut").write_bytes((folder / "lossy").read_bytes()[:-500])
    return folder


@pytest.fixture(scope="module")
def told(new_proxies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    liar = new_proxies().add(hostile_library(folder, NAME, HOSTILE / "webp_liar.c"))
    victim = program(folder / "victim", HOSTS / "webp_victim.c", "-fsanitize=address", "-lwebp")
    return lambda way, lie: liar.run(victim, way, lie, env=NO_LEAK_CHECK)


@pytest.mark.parametrize(
    "command",
    [
        *(f"lossy {it}" for it in ("", "-pam", "-ppm", "-bmp", "-tiff", "-pgm", "-yuv", "-alpha")),
        "lossy -flip -noasm -nofancy -dither 50",
        "lossy -crop 3 5 20 31 -scale 50 9 -yuv",
        "lossy -incremental -flip -pgm",
        "lossy -external_memory 1 -flip -yuv",
        "lossless -external_memory 2 -incremental -scale 80 80 -pam",
        "lossless -flip -crop 1 1 9 9",
        "wide -mt",
        "wide -mt -incremental -external_memory 1",
    ],
)
def test_dwebp_writes_the_same(proxies, pictures, tmp_path, command):
    name, *options = command.split()
    proxies.agree("dwebp", pictures / name, *options, "-o", "picture", cwd=tmp_path)


@pytest.mark.parametrize("command", ["cut", "cut -incremental -flip", "lossy -crop 0 0 99 99"])
def test_dwebp_finds_the_same_errors(proxies, pictures, tmp_path, command):
    name, *options = command.split()
    proxies.agree("dwebp", pictures / name, *options, "-o", "picture", cwd=tmp_path, status=255)


def test_the_real_library_is_not_loaded(proxies, pictures):
    proxies.serve("dwebp", pictures / "lossy")


def test_each_form_of_file_has_its_size(proxies, pictures, tmp_path):
    (source := tmp_path / "sizes.c").write_text(SIZES)
    host = program(tmp_path / "host", source, "-lwebp")
    # A file may lack its container, and then its chunk's header too.
    run("cwebp", "-noalpha", pictures / "source.pam", "-o", tmp_path / "simple")
    files = [(tmp_path / "simple").read_bytes(), (pictures / "lossless").read_bytes()]
    extended = (pictures / "lossy").read_bytes()
    assert extended[30:34] == b"ALPH"
    bare = [it[:4] + struct.pack("<I", len(it) - 16) + it[8:12] + it[20:] for it in files]
    files += [it[start:] for it in files for start in (12, 20)] + [extended, extended[30:], *bare]
    for number, content in enumerate(files):
        (tmp_path / f"{number}.webp").write_bytes(content)
    done = proxies.agree(host, *sorted(tmp_path.glob("*.webp")), cwd=tmp_path)
    assert done.stdout.count(" 71 1 ") == len(files)


def test_each_way_to_decode(proxies, pictures, tmp_path):
    libraries = ["-lwebpdemux", "-lwebp"]
    host = program(tmp_path / "host", HOSTS / "webp_host.c", "-fsanitize=address", *libraries)
    for name in "lossy", "lossless":
        proxies.agree(host, pictures / name, cwd=tmp_path, env=NO_LEAK_CHECK)


@pytest.mark.parametrize(("way", "lie"), LIES)
def test_a_lie_is_an_error_of_one_decoder(told, way, lie):
    done = told(way, lie)
    assert done.stdout == "failed\nfine\n"
    assert re.match(f"lie: {lie}\n.*{re.escape(LIES[way, lie])}", done.stderr), done.stderr


@pytest.mark.parametrize("lie", ["tall", "negative stride"])
def test_rows_that_are_not_all_in_the_programs_buffer_are_copied(told, lie):
    done = told("pieces", lie)
    assert (done.stdout, done.stderr) == ("fine\nfine\n", f"lie: {lie}\n")


@pytest.mark.parametrize(
    ("way", "cause"), [("upwards", "rgba: its length is negative"), ("again", "private_memory")]
)
def test_a_use_that_cannot_cross_is_refused(told, way, cause):
    done = told(way, "nothing")
    assert done.stdout == "failed\nfine\n"
    assert cause in done.stderr
