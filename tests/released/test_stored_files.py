"""The first release's manual, and what its tools made, work with this build.

They are in stored.tar.xz, so that no history is needed. release.py says how they were made.
"""

import json
import runpy

import pytest
from manual import Reader
from release import DECLARATIONS, EXPORTS, LIBRARY, PAGES, STORED
from stub_tools import build_host, generate

import sfi
from support import build_module, link_module, run

CLIENT = """
long total(const int *values, long count);
void fill(unsigned char *bytes, long size);
const char *name(void);

long check(void) {
  unsigned char bytes[3];
  fill(bytes, 3);
  return total((int[]){1, 2, 3}, 3) == 6 && bytes[2] == 'c' && name()[3] == 'y';
}
"""


@pytest.fixture
def stored(tmp_path):
    run("tar", "-xf", STORED, "-C", tmp_path)
    return tmp_path


@pytest.fixture
def modules(stored):
    """The release's own, and this build's of the archive and the shared object that it rewrote."""
    assert (
        json.loads(run("sfi-verify", "--json", stored / "tiny.sfi").stdout)["format_version"] == 1
    )
    names = "libtiny.sfi.a", "libtiny.sfi.so"
    linked = [link_module(stored / f"{name}.sfi", stored / name, *EXPORTS) for name in names]
    return [stored / "tiny.sfi", *linked]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_on_a_released_page(page, stored):
    Reader(stored, f"released-{page.lower()}").follow_page(stored / f"{page}.md")


@pytest.mark.parametrize("host", ["host.c", "host.rs"])
def test_stored_stubs_compile_and_work(host, stored, modules):
    built = build_host(LIBRARY / host, stored)
    for module in modules:
        assert run(built, module).stdout == "42 8 6 abc tiny\n"


def test_cxx_stubs_are_generated_again_for_a_stored_module(stored):
    generate(stored / "tiny.sfi", "c++", *DECLARATIONS)
    built = build_host(LIBRARY / "host.cc", stored)
    assert run(built, stored / "tiny.sfi").stdout == "42 8 6 abc tiny\n"


def test_python_by_stored_stubs_and_by_the_marshalling_file(stored, modules):
    stubs = runpy.run_path(str(stored / "tiny_stubs.py"))
    declarations = {"header": LIBRARY / "tiny.h", "marshalling": LIBRARY / "tiny.toml"}
    for tiny in *map(stubs["Library"], modules), sfi.load(modules[0], **declarations):
        filled = bytearray(3)
        tiny.fill(filled, 3)
        assert (filled, tiny.total([1, 2, 3], 3), tiny.name()) == (b"abc", 6, b"tiny")
        assert (tiny.apply(lambda value: 2 * value, tiny.SIDES), tiny.calls) == (8, 1)
        tiny.sfi.reset()
        assert (tiny.area({"width": 6, "height": 7}), tiny.calls) == (42, 0)


def test_a_stored_description_links_a_new_client_to_a_stored_module(stored):
    client = sfi.Module(build_module(stored / "client.c", CLIENT, "--import-undefined"))
    description = sfi.Description((stored / "tiny_links.json").read_text())
    with sfi.Domain(sfi.Module(stored / "tiny.sfi")) as server:
        caller = sfi.Domain(client, imports=description.link_all(server, client))
        assert caller.function("check")() == 1


def test_a_stored_module_is_described_and_embedded(stored):
    module = stored / "tiny.sfi"
    assert "apply area calls fill name total" in run("sfi-inspect", module).stdout
    assert "no record of its inputs" in run("sfi-inspect", module, "--inputs", status=1).stderr
    run("sfi-embed", module, "-o", stored)
    assert module.read_bytes() in (stored / "tiny_module.o").read_bytes()
