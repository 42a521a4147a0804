"""The marshalling files that come with sfi serve stubs and links, and change no program's meaning."""

import json
import runpy
import zlib

import pytest
from stub_tools import build_host, command, generate

import sfi
from sfi.stubs import shipped
from sfi.stubs.model import Pointer, Signature
from support import build_module, link_module, run

SHIPPED = {each.path.stem: each.library for each in shipped.all_shipped()}

C_HOST = """
#include <stdio.h>

#include "z_stubs.h"

int main(int count, char **words) {
  z_library z;
  z_uchar_ptr inside;
  unsigned char text[] = "hello", packed[64];
  unsigned long one = 0, other = 0, size = sizeof packed;
  sfi_status status = z_library_open(&z, words[count - 1], NULL);
  SFI_THEN(status, z_uchar_ptr_new(&z, 5, &inside));
  SFI_THEN(status, z_uchar_ptr_write(&z, inside, 5, text));
  SFI_THEN(status, z_crc32(&z, 0, inside, 5, &one));
  SFI_THEN(status, z_crc32_copying(&z, 0, text, 5, &other));
  SFI_THEN(status, z_compress_copying(&z, packed, &size, text, 5, NULL));
  printf("%lu %lu ", one, other);
  for (size_t index = 0; index < size; index++) printf("%02x", packed[index]);
  return status != SFI_OK;
}
"""

OWN_HEADER = """
#include <zlib.h>
int streamEnd(int *strm);
"""


@pytest.fixture(scope="module")
def z_module(tmp_path_factory):
    return link_module(tmp_path_factory.mktemp("z") / "z.sfi", "-lz")


def linkable(module, *options):
    generate(module, "links", *options)
    return json.loads(module.with_name(f"{module.stem}_links.json").read_text())["functions"]


def test_it_is_found_by_the_header_or_by_the_inputs(z_module, tmp_path):
    (own := tmp_path / "own.h").write_text(OWN_HEADER)
    (empty := tmp_path / "empty.toml").write_text("version = 1")
    assert "crc32" in linkable(z_module, "--header", own, "--depfile", tmp_path / "rule")
    assert str(shipped.FOLDER / "zlib.toml") in (tmp_path / "rule").read_text()
    assert "crc32" not in linkable(z_module, "--header", "zlib.h", "--no-marshalling")
    assert "crc32" not in linkable(z_module, "--header", "zlib.h", "--marshalling", empty)

    # This is not made from the library, and lacks nearly all that the file names.
    source = "int crc32(void) { return 0; } int compressBound(void) { return 0; }"
    other = build_module(tmp_path / "other.c", source)
    assert "crc32" in linkable(other, "--header", "zlib.h")
    assert "crc32" not in linkable(other, "--header", own)


def test_its_globs_leave_other_functions_alone(tmp_path):
    (own := tmp_path / "own.h").write_text(OWN_HEADER)
    source = '#include "own.h"\nint streamEnd(int *strm) { return crc32(*strm, 0, 0); }'
    library = sfi.load(
        build_module(tmp_path / "own.c", source, "-lz", "--export=crc32", "--export=streamEnd"),
        header=own,
    )
    transfers = {
        name: getattr(library, name).__self__.described.function.signature.parameters[at].transfer
        for name, at in (("streamEnd", 0), ("crc32", 1))
    }
    assert (transfers["streamEnd"].length, transfers["crc32"].length) == (None, "len")
    assert '"ends":true' not in library._sfi_links


def test_a_wild_pointer_is_still_the_library_s_fault(z_module):
    z = sfi.load(z_module, header="zlib.h")
    with pytest.raises(sfi.Fault):
        z.crc32(0, z.sfi.cast("unsigned char *", 16), 100)


def test_load_can_be_told_to_use_none(z_module, tmp_path):
    source = 'long crc32(long, char *, int); long sum(void) { return crc32(0, "abc", 3); }'
    client = sfi.Module(build_module(tmp_path / "client.c", source, "--import=crc32"))
    z = sfi.load(z_module, header="zlib.h")
    assert sfi.Domain(client, imports={"crc32": z.crc32}).function("sum")() == zlib.crc32(b"abc")
    bare = sfi.load(z_module, header="zlib.h", marshalling=False)
    with pytest.raises(sfi.Error, match="crc32"):
        sfi.Domain(client, imports={"crc32": bare.crc32})


def test_c_takes_a_domain_pointer_as_ever_and_a_host_pointer_in_a_second_form(z_module, tmp_path):
    generate(z_module, "c", "--header", "zlib.h")
    (source := tmp_path / "host.c").write_text(C_HOST)
    printed = run(build_host(source, z_module.parent), z_module).stdout.split()
    assert printed == [*[str(zlib.crc32(b"hello"))] * 2, zlib.compress(b"hello").hex()]


def meaning(library):
    """All that Python's stubs know of each function and callback, but the lengths of arguments."""
    found = {}

    def note(name, signature, is_callback):
        if name in found:
            return
        found[name] = [signature.returned]
        for each in signature.parameters:
            known = vars(each.transfer)
            if each.transfer.shipped and not is_callback:
                known = known | dict.fromkeys(["length", "filled", "shipped"])
            found[name].append(known)
            if isinstance(each.type, Pointer) and isinstance(each.type.target, Signature):
                note(f"{name}.{each.name}", each.type.target, True)

    for name in dir(library):
        stub = getattr(getattr(library, name, None), "__self__", None)
        if hasattr(stub, "described"):
            note(name, stub.described.function.signature, False)
    return found


@pytest.mark.parametrize("name", SHIPPED)
def test_each_file_serves_every_language_and_only_adds(name, tmp_path):
    library = SHIPPED[name]
    inputs = [f"-l{each}" for each in library.names if is_installed(each)]
    beside = {each: shipped.FOLDER / each for each in library.headers}
    names = [str(path) if path.is_file() else each for each, path in beside.items()]
    loaded = sfi.load(*inputs, header=names)
    module = link_module(tmp_path / "it.sfi", *(f"-l:lib{it[2:]}.so" for it in inputs))
    headers = [f"--header={each}" for each in names]

    def made(*options):
        for language in "python", "c":
            generate(module, language, *headers, *options)
        stubs = runpy.run_path(str(tmp_path / "it_stubs.py"))["Library"](module)
        lines = (tmp_path / "it_stubs.h").read_text().splitlines()
        return stubs, {each for each in lines if each.startswith("static inline")}

    (bare, bare_c), (described, described_c) = made("--no-marshalling"), made()
    assert meaning(described) == meaning(bare) != {}
    assert bare_c <= described_c
    assert bare._sfi_links not in (described._sfi_links, loaded._sfi_links)
    assert linkable(module, *headers)

    generate(module, "c++", *headers)
    generate(module, "rust", *headers)
    for file, text, *options in (
        ("host.c", '#include "it_stubs.h"', "-fsyntax-only"),
        ("host.cc", '#include "it_stubs.hpp"', "-fsyntax-only"),
        ("host.rs", "pub mod it_stubs;", "--crate-type=lib", "--emit=metadata"),
    ):
        (tmp_path / file).write_text(text)
        run(*command(tmp_path / file, tmp_path), *options, cwd=tmp_path)


def is_installed(name):
    return run("gcc", f"-print-file-name=lib{name}.so").stdout.startswith("/")


def test_python_checks_a_length_and_passes_what_it_would_without(z_module):
    z, data = sfi.load(z_module, header="zlib.h"), b"abcdef" * 50
    for given in data, bytearray(data), [*data]:
        assert z.crc32(0, given, 3) == zlib.crc32(b"abc")
        with pytest.raises(sfi.BadRange, match="crc32: argument buf: it needs 301 bytes"):
            z.crc32(0, given, 301)
    inside = z.sfi.new("unsigned char", data)
    assert z.crc32(0, inside + 3, 3) == zlib.crc32(b"def")
    assert z.crc32(0, None, 9) == 0

    packed, out, size = zlib.compress(data), bytearray(b"?" * 400), [400]
    assert z.uncompress(out, size, packed, len(packed)) == z.Z_OK
    assert (out, size) == (data + b"?" * 100, [300])

    # The file gives this room for the largest dictionary that there can be.
    stream, room = z.z_stream(), bytearray(3)
    z.deflateInit(stream, 1)
    z.deflateSetDictionary(stream, b"abc", 3)
    assert (z.deflateGetDictionary(stream, room, None), room) == (z.Z_OK, b"abc")


LIAR = """
int uncompress2(char *dest, unsigned long *destLen, const char *source, unsigned long *sourceLen) {
  *destLen += *source == 'd';
  *sourceLen += *source == 's';
  return 0;
}
int gzwrite(void *file, const void *buf, unsigned len) { return len + 1; }
"""


def test_python_is_told_when_the_library_breaks_its_description(tmp_path):
    module = build_module(tmp_path / "liar.c", LIAR, "--export=uncompress2", "--export=gzwrite")
    z, bare = (sfi.load(module, header="zlib.h", marshalling=each) for each in (None, False))
    assert z.uncompress2(bytearray(9), [9], b"honest", [6]) == 0
    for lie, said in (
        (lambda it: it.uncompress2(bytearray(9), [9], b"d", [1]), "dest: .* filled 10 bytes, of 9"),
        (lambda it: it.uncompress2(bytearray(9), [9], b"s", [1]), "uncompress2: .*old.sourceLen"),
        (lambda it: it.gzwrite(None, b"abc", 3), "gzwrite: the callee has broken a rule"),
    ):
        lie(bare)
        with pytest.raises(sfi.BadRange, match=said):
            lie(z)
