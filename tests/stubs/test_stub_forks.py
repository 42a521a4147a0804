"""The child of a fork, made while other threads use `sfi.load`, pools and stubs."""

import sys

import pytest
from stub_tools import HERE, build_host

from support import run

HOST = HERE / "hosts/forking_host.py"


@pytest.mark.parametrize("scene", ["first_load", "cached_load", "pool", "stubs", "spawning"])
def test_a_python_child_works(scene, kit, tmp_path):
    arguments = [scene, kit.module, kit.header, kit.rules]
    run(sys.executable, "-B", HOST, *arguments, env={"SFI_CACHE_DIR": tmp_path})


def test_a_cxx_child_works(kit_stubs, tmp_path):
    kit_stubs("c++")
    run(build_host(HERE / "hosts/forking_host.cc", tmp_path, "-pthread"), cwd=tmp_path)
