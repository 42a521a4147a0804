"""Python stubs that the first release generated still work. Do not generate the stored file again."""

import runpy
from pathlib import Path

import pytest

import sfi
from sfi_stubs.runtime import Struct
from support import link_module, run

STORED = Path(__file__).with_name("stubs")


def test_stored_python_stubs_work(tmp_path):
    run("gcc", "-O2", "-c", STORED / "stored.c", "-o", tmp_path / "stored.o")
    exports = [f"--export={name}" for name in ("calls", "area", "apply", "name")]
    module = link_module(tmp_path / "stored.sfi", tmp_path / "stored.o", *exports)
    with runpy.run_path(str(STORED / "stored_stubs.py"))["Library"](module) as library:
        box = library.box(width=6, height=7, is_open=1)
        assert isinstance(box, Struct)
        assert library.area(box) == 42
        assert library.apply(lambda value: value + library.SIDES, 3) == 7
        assert (library.calls, library.name()) == (1, b"stored")
        with pytest.raises(sfi.NotFound):
            library.not_linked()
