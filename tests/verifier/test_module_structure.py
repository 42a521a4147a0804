"""A sound file with one detail wrong, and exactly the rules that must fire."""

import os
import struct
from dataclasses import replace

import pytest
from handmade import (
    CODE,
    DATA,
    IMAGE_START,
    PAGE,
    SYMBOLS,
    Module,
    R,
    Segment,
    W,
    X,
    broken_rules,
    from_source,
    module_note,
    note,
    verdict,
)

from support import run

READ_ONLY, TEXT, WRITABLE, NOTES = range(4)
CODE_LIMIT, IMAGE_LIMIT = 0x2100_0000 - IMAGE_START, 0x5000_0000 - IMAGE_START
FUNCTION, OBJECT = 0, 1


def header(**changes):
    return replace(Module().lay_out(), **changes)


def segment(index, file=None, **changes):
    file = file or Module().lay_out()
    file.segments[index] = replace(file.segments[index], **changes)
    return file


def extra(*segments):
    return header(segments=[*Module().lay_out().segments, *segments])


def headers(count):
    """That many program headers, after the notes."""
    file = Module(notes=module_note() + note(1, bytes(56 * count), b"GNU\0")).lay_out()
    more = [other(0)] * (count - len(file.segments))
    return replace(file, segments=file.segments + more, segments_at=0x828)


def more_data(*changes):
    """A page for each, directly after the first data segment's and the one before."""
    file = Module().lay_out()
    file.body += bytes(PAGE - 16 + PAGE * len(changes))
    for index, change in enumerate(changes):
        usual = Segment(1, R, (3 + index) * PAGE, DATA + (2 + index) * PAGE, 0, PAGE, PAGE, PAGE)
        file.segments.append(replace(usual, **change))
    return file


def other(kind, flags=R):
    return Segment(kind, flags, 2**63, 2**63, 0, 2**63, 2**63, 0)


def code_at(address):
    return segment(TEXT, segment(WRITABLE, header(entry=address), address=2**29), address=address)


def notes(*more):
    return Module(notes=module_note() + b"".join(more))


def exporting(address, kind=FUNCTION, name=b"f"):
    return replace(guarded(), exports=[(name, address, kind)])


def guarded():
    """Its second instruction, at CODE + 2, is inside a guard."""
    return from_source("mov edi, edi; add rdi, [rip + @BASE]; mov rsp, rdi")


def sections(*table, **changes):
    return header(sections=[(0, 0, 0, 0), (3, 0, 1, 0), *table], **changes)


def imports(count):
    return notes(*(note(3, b"f%d\0" % number) for number in range(count)))


def symbols(count):
    file = Module().lay_out()
    return sections((2, len(file.body), 24 * count, 1), body=file.body + bytes(24 * count))


def exports(count):
    return Module(exports=[(b"%x" % number, 0, OBJECT) for number in range(count)])


def exports_past_the_limit():
    one = note(2, bytes(8) + b"f\0")
    return notes(one * (2**20 + 1))


CASES = {
    "": {
        "as built": Module,
        "segments that the loader never reads": lambda: extra(
            *(other(kind, R | W | X) for kind in [0, 2, 6, 7, *range(0x6474E550, 0x6474E555)])
        ),
        "another owner's note": lambda: notes(note(1, b"anything", b"GNU\0")),
        "a library that claims match": lambda: Module(notes=module_note(mode=1, kind=1)),
        "code at its limit": lambda: code_at(CODE_LIMIT - PAGE),
        "data at its limit": lambda: segment(WRITABLE, address=IMAGE_LIMIT - PAGE),
        "data next to the code": lambda: segment(WRITABLE, address=CODE + PAGE),
        "no data": lambda: segment(WRITABLE, file_size=0, memory_size=0),
        "more data of both kinds": lambda: more_data({}, {"flags": R | W}, {}),
        "zeros from anywhere in the file": lambda: more_data({"offset": 0, "file_size": 0}, {}),
        "more data at its limit": lambda: more_data({"address": IMAGE_LIMIT - PAGE}),
        "a function": lambda: exporting(CODE),
        "an import passed on": lambda: exporting(SYMBOLS["GATES"] + 32),
        "the end of the data": lambda: exporting(DATA + 2 * PAGE, OBJECT),
        "adjacent note segments": lambda: extra(Segment(4, R, 0x818, 0x818, 0, 12, 12, 4)),
        "notes at the very end": lambda: segment(READ_ONLY, file_size=0x818, memory_size=0x818),
        "a padded name": lambda: notes(note(3, b"f\0\0\0")),
        "many exports": lambda: exports(50_000),
        "the most imports": lambda: imports(3838),
        "the most program headers": lambda: headers(2**12),
        "the most sections": lambda: sections(*[(0, 0, 0, 0)] * (2**15 - 2)),
    },
    "limit": {
        "imports": lambda: imports(3839),
        "exports": exports_past_the_limit,
        "program headers": lambda: headers(2**12 + 1),
        "sections": lambda: sections(*[(0, 0, 0, 0)] * (2**15 - 1)),
        "symbols": lambda: symbols(2**22 + 1),
    },
    "elf-header": {
        "a fixed address": lambda: header(type=2),
        "version": lambda: header(version=2),
        "its own size": lambda: header(header_size=52),
        "a program header's size": lambda: header(segment_size=64),
    },
    "segment-type": {
        "an interpreter": lambda: extra(other(3)),
        "unknown": lambda: extra(other(0x6000_0000)),
    },
    "segment-permissions": {
        "writable code": lambda: segment(TEXT, flags=R | W | X),
        "code that is not executable": lambda: segment(TEXT, flags=R),
        "executable data": lambda: segment(WRITABLE, flags=R | W | X),
        "executable headers": lambda: segment(READ_ONLY, flags=R | X),
        "writable headers": lambda: segment(READ_ONLY, flags=R | W),
        "read-only data first": lambda: segment(WRITABLE, more_data({"flags": R | W}), flags=R),
        "a second code segment": lambda: more_data({"flags": R | X}),
        "more data that is executable": lambda: more_data({}, {"flags": R | W | X}),
        "more data that cannot be read": lambda: more_data({"flags": W}),
    },
    "segment-layout": {
        "no code": lambda: segment(TEXT, file_size=0, memory_size=0),
        "no code segment": lambda: segment(TEXT, type=0),
        "more data over the code": lambda: more_data({"address": CODE}),
        "more data over the first": lambda: more_data({"address": DATA + PAGE}),
        "more data on one page": lambda: more_data({"memory_size": PAGE + 1}, {}),
        "more data out of order": lambda: more_data({"address": DATA + 9 * PAGE}, {}),
        "more data off a page boundary": lambda: more_data({"address": DATA + 2 * PAGE + 8}),
        "more data past its limit": lambda: more_data({"address": IMAGE_LIMIT}),
        "more data past the file's end": lambda: more_data({"offset": 4 * PAGE}),
        "more data that is the code's bytes": lambda: more_data({"offset": PAGE}),
        "the code's bytes after zeros": lambda: more_data(
            {"offset": 0, "file_size": 0}, {"offset": PAGE}
        ),
        "more data twice from the file": lambda: more_data({}, {"offset": 3 * PAGE}),
        "part of a page of code": lambda: segment(TEXT, file_size=16, memory_size=16),
        "zero-filled code": lambda: segment(TEXT, memory_size=2 * PAGE),
        "code off a page boundary": lambda: code_at(CODE + 16),
        "data off a page boundary": lambda: segment(WRITABLE, address=DATA + 8),
        "data off a page of the file": lambda: segment(WRITABLE, offset=2 * PAGE + 8, file_size=8),
        "no room for gates": lambda: code_at(CODE - PAGE),
        "code beyond the map": lambda: code_at(CODE_LIMIT),
        "code 4 GiB on": lambda: segment(TEXT, address=CODE + 2**32),
        "data over the code": lambda: segment(WRITABLE, address=CODE),
        "data over the gates": lambda: segment(WRITABLE, address=CODE - PAGE),
        "data over the map": lambda: segment(WRITABLE, address=2**64 - 2**28),
        "data past its limit": lambda: segment(WRITABLE, address=IMAGE_LIMIT, memory_size=16),
        "a size that wraps": lambda: segment(WRITABLE, memory_size=2**64 - DATA),
        "an offset that wraps": lambda: segment(TEXT, offset=2**64 - PAGE),
        "more in the file than in memory": lambda: segment(WRITABLE, memory_size=8),
        "data past the file's end": lambda: segment(WRITABLE, file_size=17),
        "data that is the code's bytes": lambda: segment(WRITABLE, offset=PAGE),
        "code that is the headers' bytes": lambda: segment(TEXT, offset=0),
        "headers not at zero": lambda: segment(READ_ONLY, code_at(2**20), address=PAGE),
        "zero-filled headers": lambda: segment(READ_ONLY, file_size=PAGE - 1),
        "program headers not loaded": lambda: header(segments_at=2 * PAGE + 16),
    },
    "section-table": {
        "an entry's size": lambda: sections(section_size=40),
        "past the file's end": lambda: sections((1, 0, 2**40, 0)),
        "part of a symbol": lambda: sections((2, 0, 25, 1)),
        "symbols with no names": lambda: sections((2, 0, 24, 9)),
        "cut short": lambda: bytes(sections())[:-1],
    },
    "note": {
        "two policies": lambda: notes(module_note(protect=1)),
        "mode": lambda: Module(notes=module_note(mode=2)),
        "protection": lambda: Module(notes=module_note(protect=2)),
        "threads": lambda: Module(notes=module_note(threads=2)),
        "kind": lambda: Module(notes=module_note(kind=2)),
        "a long policy": lambda: Module(notes=note(1, b"\1" + bytes(11))),
        "an unknown type": lambda: notes(note(4, b"")),
        "cut short": lambda: notes(struct.pack("<III", 4, 2**32 - 1, 3) + b"SFI\0"),
        "past the file's end": lambda: segment(NOTES, file_size=2**40),
        "at another address": lambda: segment(NOTES, address=0x900),
        "not loaded": lambda: segment(READ_ONLY, file_size=0x810, memory_size=0x810),
        "overlapping": lambda: extra(Segment(4, R, 0x7F4, 0x7F4, 0, 24, 24, 4)),
        "overlapping the end": lambda: segment(
            NOTES, extra(Segment(4, R, 0x818, 0x818, 0, 12, 12, 4)), file_size=36
        ),
        "an export's kind": lambda: exporting(CODE, 2),
        "a short export": lambda: notes(note(2, bytes(7))),
        "no name": lambda: exporting(CODE, name=b""),
        "an endless name": lambda: notes(note(3, b"four")),
        "a name with more after it": lambda: notes(note(3, b"f\0g\0")),
        "a name that is not UTF-8": lambda: notes(note(3, b"\xff\0")),
        "one import twice": lambda: notes(note(3, b"f\0") * 2),
        "one export twice": lambda: Module(exports=[(b"f", CODE, FUNCTION)] * 2),
    },
    "format-version": {
        "the next": lambda: Module(notes=module_note(version=3)),
        "zero": lambda: Module(notes=module_note(version=0)),
    },
    "weak-policy": {"sound under all": lambda: Module(notes=module_note(protect=1))},
    "entry-point": {
        "inside an instruction": lambda: replace(guarded().lay_out(), entry=CODE + 1),
        "inside a guard": lambda: replace(guarded().lay_out(), entry=CODE + 2),
        "in the data": lambda: header(entry=DATA + PAGE),
        "4 GiB on": lambda: header(entry=CODE + 2**32),
        "at the top": lambda: header(entry=2**64 - 1),
    },
    "export": {
        "inside an instruction": lambda: exporting(CODE + 1),
        "inside a guard": lambda: exporting(CODE + 2),
        "the loader's code": lambda: exporting(CODE - 0x10000),
        "data as a function": lambda: exporting(DATA + PAGE),
        "data before the image": lambda: exporting(-1, OBJECT),
        "data after the image": lambda: exporting(DATA + 2 * PAGE + 1, OBJECT),
    },
}


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        pytest.param(make, rule, id=f"{rule or 'accepted'}: {name}")
        for rule, cases in CASES.items()
        for name, make in cases.items()
    ],
)
def test_structure(tmp_path, make, rule):
    assert broken_rules(tmp_path, make()) == rule


def test_a_claim_of_all_is_verified_even_if_the_host_asks_for_less(tmp_path):
    module = from_source("mov rax, [rbx]", "all")
    assert broken_rules(tmp_path, module, "--protect", "writes") == "unguarded-read"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "not an ELF file"),
        (lambda: b"!<arch>\n", "not an ELF file"),
        (lambda: bytes(Module())[:63], "header is cut short"),
        (lambda: bytes(Module())[:100], "program headers are cut short"),
        (lambda: header(ident=b"\x7fELF\1\1\1"), "64-bit"),
        (lambda: header(ident=b"\x7fELF\2\2\1"), "x86-64"),
        (lambda: header(machine=183), "x86-64"),
        (lambda: header(type=1), "object file"),
        (lambda: Module(notes=b""), "no SFI note"),
        (lambda: Module(notes=note(1, b"\1" + bytes(7), b"GNU\0")), "no SFI note"),
    ],
)
def test_not_a_module(tmp_path, make, cause):
    assert cause in verdict(tmp_path, make())["cause"]


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    path = tmp_path / "huge.sfi"
    path.write_bytes(bytes(Module()))
    os.truncate(path, 2**30 + 1)
    done = run("prlimit", f"--as={2**28}", "sfi-verify", path, status=2)
    assert "larger than the limit" in done.stderr


def test_the_largest_image_of_a_small_file_takes_little_memory(tmp_path):
    path = tmp_path / "sparse.sfi"
    file = segment(WRITABLE, code_at(CODE_LIMIT - PAGE), memory_size=IMAGE_LIMIT - 2**29)
    path.write_bytes(bytes(file))
    run("prlimit", f"--as={2**26}", "sfi-verify", path)
