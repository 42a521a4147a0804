"""The proxies of bzip2, liblzma, Zstandard and Brotli, all in one folder."""

import bz2
import lzma
import random

import pytest
from proxying import ABORTED, HOSTILE, HOSTS, hostile_library, program

SONAMES = {
    "bz2": "libbz2.so.1.0",
    "lzma": "liblzma.so.5",
    "zstd": "libzstd.so.1",
    "brotlidec": "libbrotlidec.so.1",
    "brotlienc": "libbrotlienc.so.1",
}
LIBRARIES = [f"-l{name}" for name in SONAMES]
PYTHON = "/usr/bin/python3"


@pytest.fixture(scope="module")
def proxies(new_proxies):
    made = new_proxies()
    for soname in SONAMES.values():
        made.add(soname)
    return made


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path, words = tmp_path_factory.mktemp("text") / "text", random.Random(1)
    path.write_text(" ".join(f"word{words.randrange(900)}" for _ in range(40_000)))
    return path


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    return program(tmp_path_factory.mktemp("tour") / "tour", HOSTS / "codec_tour.c", *LIBRARIES)


def shell(script, *arguments):
    return "sh", "-ec", script, "sh", *arguments


@pytest.mark.parametrize("library", ["bzip2", "lzma", "zstd", "dictionaries", "brotli"])
def test_a_tour_of_the_interface(proxies, tour, library, tmp_path):
    done = proxies.agree(tour, library, cwd=tmp_path)
    assert done.stdout.endswith("blocks.live = 0\n")


def test_no_real_library_is_loaded(proxies, tour):
    proxies.serve(tour, "none")


def test_bzip2(proxies, text, tmp_path):
    script = """
        bzip2 -1vc "$1" > a.bz2
        cat a.bz2 a.bz2 "$1" > b.bz2
        bzip2 -dk b.bz2
        head -c 9000 a.bz2 | bzip2 -t || echo cut
        bzip2 -dcf "$1" | cmp - "$1"
        bzip2 -c "$1" > /dev/full || echo full
    """
    assert proxies.agree(*shell(script, text), cwd=tmp_path).stdout == "cut\nfull\n"
    assert bz2.decompress((tmp_path / "proxied0/a.bz2").read_bytes()) == text.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        "-1",
        "-1 -T2 --block-size=50000",
        "--x86=start=16 --delta=dist=2 --lzma2=preset=1,lc=2",
        "-1 -Flzma",
    ],
)
def test_xz(proxies, text, options, tmp_path):
    script = """
        xz -c $2 "$1" > packed
        xz -dc -T2 packed | cmp - "$1"
        head -c 9000 packed | xz -t || echo cut
    """
    assert proxies.agree(*shell(script, text, options), cwd=tmp_path).stdout == "cut\n"
    assert lzma.decompress((tmp_path / "proxied0/packed").read_bytes()) == text.read_bytes()


def test_xz_lists_streams_and_blocks(proxies, text, tmp_path):
    script = """
        xz -1c --block-size=50000 "$1" > a.xz
        xz -1c --check=sha256 "$1" | cat a.xz - > b.xz
        xz -c --x86=start=16 --delta=dist=2 --lzma2=preset=1 "$1" > c.xz
        xz --list --verbose a.xz b.xz
        xz --list --verbose --verbose b.xz c.xz
    """
    assert "SHA-256" in proxies.agree(*shell(script, text), cwd=tmp_path).stdout


FILTERS = r"""
#include <lzma.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    lzma_filter filters[LZMA_FILTERS_MAX + 1], read;
    int place;
    char *text;
    uint8_t flags[20];
    size_t size = 0, used = 0;
    printf("%d\n", !lzma_str_to_filters("delta:dist=3 x86 lzma2:lc=1", &place, filters, 0, NULL));
    // A failure leaves the array as it was.
    puts(lzma_str_to_filters("x86 lzma2:lc=99", &place, filters, 0, NULL));
    lzma_str_from_filters(&text, filters, LZMA_STR_ENCODER, NULL);
    printf("%d %s\n", place, text);
    lzma_filter_flags_encode(filters, flags, &size, sizeof flags);
    lzma_filter_flags_decode(&read, NULL, flags, &used, size);
    printf("%zu %u\n", used, ((lzma_options_delta *)read.options)->dist);
    uint8_t header[LZMA_BLOCK_HEADER_SIZE_MAX];
    lzma_block block = {.filters = filters, .compressed_size = -1, .uncompressed_size = -1};
    lzma_block_header_size(&block), lzma_block_header_encode(&block, header);
    lzma_filters_free(filters, NULL);
    filters[4] = (lzma_filter){7, &block};
    int status = lzma_block_header_decode(&block, NULL, header);
    printf("%d %lx %lx %p\n", status, filters[1].id, filters[4].id, filters[4].options);
    lzma_filters_free(filters, NULL);
    printf("%lx %p\n", filters[0].id, filters[2].options);
    free(text), free(read.options);
}
"""


def test_filters_that_the_library_chooses(proxies, tmp_path):
    (source := tmp_path / "filters.c").write_text(FILTERS)
    host = program(tmp_path / "filters", source, "-fsanitize=address", "-llzma")
    assert "delta:dist=3 x86 lzma2:" in proxies.agree(host, cwd=tmp_path).stdout


@pytest.mark.parametrize("method", ["zstd", "xz"])
def test_dpkg_deb(proxies, text, method, tmp_path):
    package = tmp_path / "package"
    (package / "DEBIAN").mkdir(parents=True, mode=0o755)
    (package / "DEBIAN/control").write_text(
        "Package: a\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: text\n"
    )
    (package / "text").write_bytes(text.read_bytes())
    script = """
        SOURCE_DATE_EPOCH=1 dpkg-deb -z1 -Z$2 --build "$1" a.deb
        dpkg-deb --fsys-tarfile a.deb | tar -xO ./text | cmp - "$1/text"
    """
    proxies.agree(*shell(script, package, method), cwd=tmp_path)


def test_pythons_modules(proxies, text, tmp_path):
    script = """if True:
        import brotli, bz2, lzma, sys, zipfile
        text = open(sys.argv[1], "rb").read()
        for module, level in (bz2, {}), (lzma, {"preset": 1}), (brotli, {"quality": 5}):
            packed = module.compress(text, **level)
            open(module.__name__, "wb").write(packed)
            assert module.decompress(packed) == text
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("text"), text, zipfile.ZIP_LZMA)
        assert zipfile.ZipFile("a.zip").read("text") == text
    """
    proxies.agree(PYTHON, "-c", script, text, cwd=tmp_path)
    proxies.serve(PYTHON, "-c", "import brotli, bz2, lzma")


@pytest.fixture(scope="module")
def victim(new_proxies, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("hostile"), new_proxies()
    libraries = [
        hostile_library(folder, SONAMES[name], HOSTILE / "codec_lies.c", f"-D{name.upper()}")
        for name in LIES
    ]
    for library in libraries:
        made.add(library)
    host = program(folder / "victim", HOSTS / "codec_victim.c", "-fsanitize=address", *libraries)
    return lambda *words, **options: made.run(
        host, *words, env={"ASAN_OPTIONS": "detect_leaks=0"}, **options
    )


OUTSIDE = "outside the caller's buffer"
POSITION = "moved its position back or outside"
STREAM_LIES = {
    "c": "has failed",
    "i": OUTSIDE,
    "o": OUTSIDE,
    "O": "by different amounts",
    "p": OUTSIDE,
}
# For each library: its codes for success and for damaged data, and what each lie's report says.
LIES = {
    "bz2": (
        (0, -4),
        STREAM_LIES
        | {"I": OUTSIDE, "t": "its total", "h": "its total", "r": "filled 65 bytes"}
        | {"u": "BZ_MAX_UNUSED", "n": "given(unused.to)"},
    ),
    "lzma": (
        (0, 9),
        STREAM_LIES
        | {"I": OUTSIDE, "t": "its total", "f": "freed a block", "a": "allocator"}
        | {"x": POSITION, "y": POSITION, "k": "LZMA_CHECK_ID_MAX"}
        | {"e": "no last element", "F": "no last element", "w": "options", "P": "count(str)"},
    ),
    "zstd": (
        (0, -20),
        {"c": "has failed", "i": POSITION, "I": POSITION, "o": POSITION, "O": POSITION}
        | {"p": OUTSIDE, "r": "filled 65 bytes", "R": "filled", "f": "result_size <= srcSize"},
    ),
    "brotlidec": (
        (1, 0),
        STREAM_LIES
        | {"I": "old(available_in)", "t": "total_out", "r": "filled 65 bytes"}
        | {"s": "old(size)", "n": "given(return)"},
    ),
}
LIES["brotlienc"] = LIES["brotlidec"]


@pytest.mark.parametrize(("library", "lie"), [(it, lie) for it in LIES for lie in LIES[it][1]])
def test_a_lie_is_the_librarys_own_error(victim, library, lie):
    (success, error), reports = LIES[library]
    done = victim(library, lie)
    assert done.stdout == f"{error} \n{success} ----\n"
    assert reports[lie] in done.stderr


def test_an_error_cannot_be_passed_off_as_a_size(victim):
    assert (
        "ZSTD_isError: the callee has broken a rule" in victim("zstd", "e", status=ABORTED).stderr
    )
