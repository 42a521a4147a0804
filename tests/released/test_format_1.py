"""Objects and modules in the first released format still open, link and run."""

import json
import shutil
import struct
from pathlib import Path

import pytest

import sfi
from support import link_module, run

STORED = Path(__file__).with_name("format1") / "sample.sfi.o"
HEADER = """
long sum_of_copy(const unsigned char *bytes, long count);
void fill(unsigned char *bytes, long count, int value);
"""


def heeds_stack_limit(module):
    return json.loads(run("sfi-verify", "--json", module).stdout)["heeds_stack_limit"]


def sum_through_a_view(module):
    with sfi.Domain(sfi.Module(module)) as domain:
        address = domain.allocate(3)
        with domain.view(address, 3) as view:
            view[:] = b"\1\2\3"
            return domain.function("sum_of_copy")(address, 3)


@pytest.fixture
def changed_object(tmp_path):
    """One that cannot be rewritten again, so that its code stays as it was released."""
    changed = shutil.copy(STORED, tmp_path)
    run("objcopy", "--add-symbol", "added=.text:0", changed)
    return changed


@pytest.fixture
def old_module(tmp_path, changed_object):
    module = link_module(tmp_path / "old.sfi", changed_object)
    note = struct.pack("<3I", 4, 8, 1) + b"SFI\0"
    new, old = (note + struct.pack("<I", version) for version in (2, 1))
    assert module.read_bytes().count(new) == 1
    module.write_bytes(module.read_bytes().replace(new, old))
    return module


def test_an_object_is_rewritten_again_from_its_original(tmp_path):
    module = link_module(tmp_path / "m.sfi", STORED)
    assert heeds_stack_limit(module)
    assert sum_through_a_view(module) == 6


def test_one_that_another_tool_has_changed_is_linked_as_it_is(tmp_path, changed_object):
    module = link_module(tmp_path / "m.sfi", changed_object)
    assert not heeds_stack_limit(module)
    assert sum_through_a_view(module) == 6


def test_a_module_runs_with_copies_and_is_described(tmp_path, old_module):
    (tmp_path / "sample.h").write_text(HEADER)
    library = sfi.load(old_module, header=tmp_path / "sample.h")
    for filled in bytearray(3), (library.sfi.new("unsigned char", 3)):
        library.fill(filled, 3, 10)
        assert library.sum_of_copy(filled, 3) == 33
    assert "sum_of_copy" in run("sfi-inspect", old_module).stdout


def test_a_module_is_refused_only_what_others_could_write_while_it_runs(old_module):
    region = sfi.Region(1)
    region.write(0, b"\7")
    with sfi.Domain(sfi.Module(old_module)) as domain:
        for unsafe in (
            lambda: domain.view(domain.allocate(8), 8),
            lambda: domain.share(region, "rw"),
            lambda: domain.lend(region, "rw", print),
        ):
            with pytest.raises(sfi.Error, match=r"old\.sfi: .* link it again"):
                unsafe()
        assert domain.function("sum_of_copy")(domain.share(region, "ro"), 1) == 7


def test_returns_with_threads_still_work_in_their_first_form(tmp_path):
    changed = shutil.copy(STORED.with_name("sample-threads.sfi.o"), tmp_path)
    run("objcopy", "--add-symbol", "added=.text:0", changed)
    module = link_module(tmp_path / "m.sfi", "--threads", changed)
    assert not json.loads(run("sfi-verify", "--json", module).stdout)["returns_on_host_stack"]
    assert [sum_through_a_view(module) for _ in range(2)] == [6, 6]
