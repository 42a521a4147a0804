"""Installed programs print and write under sfi-run what they do natively, byte for byte.

Each is slow to link, so one test holds all its cases.
"""

import json
import lzma
import random
import sys
import sysconfig
from pathlib import Path

import documents
import pytest
from twins import Twins

from support import compile_text, run, run_module, run_native


def installed(folder, name, *options):
    # Something else of that name may come first in PATH.
    path = Path("/usr/bin") / name
    return Twins(folder, path, path, ["--system", *options])


def test_xz(tmp_path):
    xz = installed(tmp_path, "xz")
    generator = random.Random(1)
    words = [generator.randbytes(generator.randrange(1, 9)).hex() for _ in range(500)]
    text = " ".join(generator.choices(words, k=100_000))
    for options in ["-6"], ["-1", "-T3", "--block-size=100K", "--check=sha256"]:
        # What a program prints is compared as text, with other bytes escaped.
        assert len(xz.agree("-c", *options, stdin=text).stdout) > 10_000
    packed = lzma.compress(text.encode())
    assert xz.agree("-dc", xz.input("a.xz", packed)).stdout == text
    assert "CRC64" in xz.agree("--list", "-vv", xz.inputs / "a.xz").stdout
    damaged = xz.input("b.xz", packed[:5000] + bytes(4) + packed[5004:])
    assert "corrupt" in xz.agree("-t", damaged, status=1).stderr

    # This also gives the new file the old one's owner, permissions and times.
    (tmp_path / "own.txt").write_text(text)
    done = run("sfi-run", "--dir", ".", "xz", "own.txt", cwd=tmp_path)
    assert (done.stderr, (tmp_path / "own.txt").exists()) == ("", False)
    assert lzma.decompress((tmp_path / "own.txt.xz").read_bytes()).decode() == text


def test_jq(tmp_path):
    jq = installed(tmp_path, "jq")
    rows = [{"name": f"é{n % 7}-{n}", "at": n * 86399, "size": n / 3} for n in range(2000)]
    data = jq.input("rows.json", json.dumps(rows).encode())
    program = """group_by(.name | capture("^(?<kind>.\\\\d)").kind)
        | map({first: (.[1].at | todate), total: (map(.size | sqrt) | add), text: (.[0] | @base64)})"""
    assert len(json.loads(jq.agree(program, data).stdout)) == 7
    assert "error" in jq.agree(".[0].name + 1", data, status=5).stderr


def test_pdftotext(tmp_path):
    pdftotext = installed(tmp_path, "pdftotext")
    document = pdftotext.input("a.pdf", documents.pdf())
    text = pdftotext.agree(document, "-").stdout
    assert "Déjà vu, for 5 €" in text
    assert "日本語の文書" in text
    assert b"<word " in pdftotext.agree("-bbox-layout", document, "a.html").files["a.html"]


def test_imagemagick(tmp_path):
    [modules] = Path("/usr/lib/x86_64-linux-gnu").glob("ImageMagick-*/modules-Q16")
    [settings] = Path("/etc").glob("ImageMagick-*")
    coders = [f"--plugin={modules}/coders/{name}.so" for name in ("png", "jpeg", "tiff", "gif")]
    options = [*coders, "--plugin", modules / "filters", "--dir", f"{settings}:ro"]
    convert = installed(tmp_path, "convert", *options)
    picture = convert.input("a.png", documents.png())
    effects = ["-resize", "900%", "-swirl", "80", "-unsharp", "2x2", "-rotate", "17"]
    effects += ["-font", "DejaVu-Sans", "-annotate", "+20+60", "Größe", "-strip"]
    outputs = ["-write", "b.jpg", "-write", "b.gif", "-write", "b.png", "-compress", "lzw", "b.tif"]
    done = convert.agree(picture, *effects, *outputs)
    assert [len(content) > 2000 for content in done.files.values()] == [True] * 4
    assert convert.agree(convert.input("b.jpg", done.files["b.jpg"]), "-strip", "c.png").files

    run(convert.native, picture, tmp_path / "a.bmp")
    options = [*convert.options, "--dir", tmp_path]
    failed = run_module(
        convert.sandboxed, "a.bmp", "b.png", options=options, cwd=tmp_path, status=1
    )
    assert "bmp.so" in failed.stderr
    assert "--plugin" in failed.stderr


def test_rsvg_convert(tmp_path):
    """GLib asks `epoll` whether its output can be polled, and aborts if there is none."""
    drawing = b"""<svg xmlns="http://www.w3.org/2000/svg" width="200" height="60">
        <circle cx="30" cy="30" r="25" fill="teal"/><text x="60" y="40">isolation</text></svg>"""
    convert = installed(tmp_path, "rsvg-convert")
    assert "PNG" in convert.agree(convert.input("a.svg", drawing)).stdout


def test_perl_with_the_grants_that_the_manual_gives(tmp_path):
    found = run(
        "/usr/bin/perl", "-MPOSIX", "-e", 'print join "\\n", @DynaLoader::dl_shared_objects'
    )
    plugins = [f"--plugin={path}" for path in found.stdout.splitlines()]
    perl = installed(tmp_path, "perl", "--dir=/etc/perl:ro", "--dir=/usr/local:ro", *plugins)
    assert perl.agree("-Mstrict", "-MPOSIX", "-e", "print floor(2.5)").stdout == "2"


def test_ghostscript(tmp_path):
    gs = installed(tmp_path, "gs")
    drawing = b"""%!PS
        /Times-Italic findfont 30 scalefont setfont
        0 15 345 { gsave 300 400 translate dup rotate 360 div 1 1 sethsbcolor
                   40 0 moveto (isolation) show grestore } for showpage"""
    inputs = [gs.input("a.pdf", documents.pdf()), gs.input("b.ps", drawing)]
    for device, least in ("png16m", 2000), ("jpeg", 2000), ("txtwrite", 0):
        done = gs.agree(f"-sDEVICE={device}", "-o", "page%d", *inputs, environment=["TMPDIR=."])
        assert [len(done.files[f"page{number}"]) >= least for number in (1, 2, 3)] == [True] * 3
    assert "Größe".encode() in done.files["page1"]


def test_ffmpeg(tmp_path, monkeypatch):
    # Its two hundred libraries would push all that other tests use out of the cache.
    monkeypatch.setenv("SFI_CACHE_DIR", str(tmp_path / "cache"))
    ffmpeg = installed(tmp_path, "ffmpeg")
    quiet, exact = ["-v", "error", "-nostdin"], ["-threads", "2", "-bitexact"]
    sources = ["-f", "lavfi", "-i", "testsrc2=d=1:s=320x240", "-f", "lavfi", "-i", "sine=d=1"]
    for name, video, audio in ("a.mp4", "libx264", "aac"), ("a.webm", "libvpx-vp9", "libopus"):
        made = ffmpeg.agree(*quiet, *sources, "-c:v", video, "-c:a", audio, *exact, name)
        film = ffmpeg.input(name, made.files[name])
        sums = ffmpeg.agree(
            *quiet, "-i", film, "-vf", "scale=200:-2", *exact, "-f", "framemd5", "-"
        )
        assert len(sums.stdout.splitlines()) > 25


PYTHON_TESTS = """array base64 binascii bisect bool bytes bz2 call class cmath codecs collections complex
    contextlib copy csv dataclasses decimal deque descr dict enum exceptions float fractions functools gc
    generators grammar gzip hashlib heapq int json list long lzma math memoryview multibytecodec operator
    pyexpat random sort sqlite3 struct tempfile thread threading_local unicode xml_etree_c zlib"""
MORE_PYTHON_TESTS = "ast datetime itertools queue set statistics unicodedata weakref"


def interpreter(folder):
    """The one that runs the tests if it is position-independent, or else a `main` for its library."""
    path = Path(sys.executable).resolve()
    if "DYN" in run("readelf", "-h", path).stdout:
        return path
    text = "int Py_BytesMain(int, char **); int main(int n, char **words) { return Py_BytesMain(n, words); }"
    library = f"-l:{sysconfig.get_config_var('INSTSONAME')}"
    run(
        "gcc", "-pie", "-o", folder / "python", compile_text(folder / "a.c", text, "-fPIE"), library
    )
    return folder / "python"


def test_cpython_passes_its_own_tests(tmp_path, request):
    library = Path(sysconfig.get_path("stdlib"))
    if not (library / "test/test_bool.py").exists():
        pytest.skip("this Python has no tests; Debian has them in libpython3.N-testsuite")
    names = (PYTHON_TESTS + f" {MORE_PYTHON_TESTS}" * request.config.getoption("long")).split()
    script = tmp_path / "suite.py"
    script.write_bytes((Path(__file__).parent / "programs/python_suite.py").read_bytes())
    python = interpreter(tmp_path)
    variables = [f"PYTHONHOME={sys.base_prefix}", f"TMPDIR={tmp_path}", f"HOME={tmp_path}"]
    options = ["--system", "--dir", f"{library}:ro", "--dir", tmp_path]
    options += ["--plugin", library / "lib-dynload", *[f"--env={it}" for it in variables]]
    run_native(*variables, python, "-B", script, "native.json", *names, cwd=tmp_path)
    run_module(python, "-B", script, "domain.json", *names, options=options, cwd=tmp_path)

    native, domain = (
        json.loads((tmp_path / f"{it}.json").read_text()) for it in ("native", "domain")
    )
    assert {
        name: text for name, text in domain["failed"].items() if name not in native["failed"]
    } == {}
    # A few skip themselves for what a domain lacks, such as a large file's mapping.
    assert len(set(native["passed"]) - set(domain["passed"])) < 20
    assert len(domain["passed"]) > 5000
