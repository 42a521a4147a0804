"""Libraries that lean on the system print and write in a domain what they do natively, byte for byte.

Each is slow to link, so one test holds all its cases.
"""

import os
import tarfile
from pathlib import Path

import documents
from twins import Twins

from support import compile_file, link_module, run

PROGRAMS = Path(__file__).parent / "programs"


class Linked(Twins):
    """One program, linked natively and as a module."""

    def __init__(self, folder, source, *libraries, flags=(), link_options=()):
        super().__init__(folder, folder / "native", folder / "module.sfi")
        program = compile_file(PROGRAMS / source, folder / "program.o", "-O2", *flags)
        run("gcc", "-o", folder / "native", program, *libraries)
        link_module(folder / "module.sfi", program, *libraries, *link_options)


def shades(pixels):
    return len(set(memoryview(pixels).cast("I")))


def test_poppler_extracts_text_and_draws_pages(tmp_path):
    flags = ["-I/usr/include/poppler/cpp", "-Wno-deprecated-declarations"]
    poppler = Linked(tmp_path, "pdf.cc", "-l:libpoppler-cpp.so", "-lstdc++", flags=flags)
    document = poppler.input("document.pdf", documents.pdf())
    for environment in [], ["LANG=C.UTF-8", "TZ=Asia/Tokyo"]:
        done = poppler.agree(document, environment=environment, options=["--system"])
        for text in "Résumé 履歴書", "Déjà vu, for 5 €", "日本語の文書", "DejaVuSansMono.ttf":
            assert text in done.stdout
        # The first page has only text, so its greys are the edges of letters.
        assert shades(done.files["page0"]) > 10
        assert shades(done.files["page1"]) > 1000


def test_librsvg_lays_text_out_and_draws(tmp_path):
    # Pango loads its fonts on other threads.
    librsvg = Linked(
        tmp_path, "svg.c", "-l:librsvg-2.so.2", "-l:libcairo.so.2", link_options=["--threads"]
    )
    librsvg.input("picture.png", documents.png())
    text = librsvg.input("text.svg", documents.svg_of_text())
    effects = librsvg.input("effects.svg", documents.svg_of_effects())
    done = librsvg.agree(text, effects, environment=["LANG=C.UTF-8"], options=["--system"])
    assert all(float(size) > 10 for size in done.stdout.split())
    assert shades(done.files["drawing1"]) > 10
    assert shades(done.files["drawing2"]) > 1000


def test_libarchive_keeps_names_that_are_not_ascii(tmp_path):
    libarchive = Linked(tmp_path, "archive.c", "-l:libarchive.so")
    japanese, russian = ["資料/表示.txt", "ソース"], ["Отчёт/файл.txt"]
    mixed = [*japanese, *russian, "naïve 🙂", "é" * 120]
    cases = [
        (mixed, "", documents.tar(mixed, tarfile.PAX_FORMAT, "utf-8")),
        (mixed, "", documents.zip_file(mixed, "utf-8")),
        (japanese, "hdrcharset=CP932", documents.zip_file(japanese, "cp932")),
        (russian, "hdrcharset=CP866", documents.zip_file(russian, "cp866")),
        (japanese, "hdrcharset=EUC-JP", documents.tar(japanese, tarfile.GNU_FORMAT, "euc-jp")),
    ]
    for names, options, content in cases:
        archive = libarchive.input("archive", content)
        done = libarchive.agree(options, archive, environment=["LANG=C.UTF-8", "TZ=Europe/Paris"])
        assert [done.files[name].decode() for name in names] == names
        # 7-Zip's names are in UTF-16, which libarchive reads back.
        again = libarchive.input("again", done.files["5.7zip"])
        assert libarchive.agree("", again, environment=["LANG=C.UTF-8"]).files.keys() >= set(names)

    run("localedef", "-f", "EUC-JP", "-i", "ja_JP", libarchive.inputs / "ja_JP.EUC-JP")
    archive = libarchive.input("archive", documents.zip_file(japanese, "utf-8"))
    done = libarchive.agree(
        "", archive, environment=[f"LOCPATH={libarchive.inputs}", "LANG=ja_JP.EUC-JP"]
    )
    assert os.fsdecode(japanese[0].encode("euc-jp")) in done.files


def test_libxml2_reads_and_writes_japanese(tmp_path):
    libxml2 = Linked(tmp_path, "xml.c", "-l:libxml2.so", flags=["-I/usr/include/libxml2"])
    # ICU, which libxml2 falls back on, has other ideas than glibc of the characters after the words.
    text = "日本語の表示 C:\\ ~ \u301c\u2212\u00a2"
    encodings = ["Shift_JIS", "CP932", "EUC-JP", "EUC-JISX0213", "ISO-2022-JP", "ISO-2022-JP-2"]
    for encoding in encodings:
        document = f'<?xml version="1.0" encoding="{encoding}"?><名>{text * 500}</名>'.encode(
            encoding
        )
        done = libxml2.agree(libxml2.input("document.xml", document), *encodings)
        assert done.stdout.count("日本語の表示") == 500
        assert all("日本語の表示" in done.files[each].decode(each) for each in encodings)
        damaged = libxml2.input("damaged.xml", document[:999] + b"\xff\xff" + document[999:])
        assert libxml2.agree(damaged).stdout == "not well-formed\n"


TWO_CONNECTIONS = """\
1 create table t(n primary key, text)
1 with r(n) as (select 1 union select n + 1 from r limit 3000) insert into t select n, printf('%.99c', n) from r
1 begin; select count(*) from t
2 begin; select sum(n) from t
2 insert into t values(0, 'second')
1 insert into t values(-1, 'first')
2 commit
1 commit
2 commit
1 begin exclusive; delete from t where n > 100
2 select count(*) from t
1 rollback
2 pragma cache_size = 5; create temp table u as select * from t order by text desc; select count(*) from u
2 delete from t where n % 3; vacuum
1 pragma integrity_check; select count(*), datetime(1700000000, 'unixepoch', 'localtime') from t
"""

MAPPED = """\
1 pragma mmap_size = 10000000
2 pragma mmap_size = 10000000
1 create table t(n, padding)
1 with c(n) as (select 1 union all select n + 1 from c limit 1000) \
insert into t select n, zeroblob(99) from c
2 select sum(n) from t
1 update t set n = 2 * n
1 select sum(n) from t
2 select sum(n) from t
1 delete from t where n > 20; vacuum
2 select sum(n) from t
2 pragma integrity_check
"""


def test_sqlite_shares_a_file_between_two_connections(tmp_path):
    sqlite = Linked(tmp_path, "sqlite.c", "-lsqlite3", "-lm")
    for mode in "delete", "truncate":
        script = (
            f"1 pragma journal_mode = {mode}\n2 pragma journal_mode = {mode}\n{TWO_CONNECTIONS}"
        )
        done = sqlite.agree("data.db", stdin=script, environment=["TZ=America/New_York"])
        assert done.stdout.count("database is locked") == 3
        assert done.stdout.endswith("ok\n1001|2023-11-14 17:13:20\n")
    # The writer is refused its mapping and reads instead. The reader has one while the file changes.
    done = sqlite.agree("data.db", "ro", stdin=MAPPED)
    assert done.stdout.endswith("500500\n1001000\n1001000\n110\nok\n")
