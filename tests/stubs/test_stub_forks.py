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


def test_a_fork_holds_no_lock_that_a_first_load_needs():
    script = """
import os, threading, time
from sfi._forks import _forkers, postponing_forks
import logging
from concurrent.futures import ThreadPoolExecutor

def work():
    with postponing_forks():
        started.set()
        while not _forkers:
            time.sleep(0.001)
        logging.getLogger("new")
        done.append(ThreadPoolExecutor(1).submit(int).result())

started, done = threading.Event(), []
threading.Thread(target=work).start()
started.wait()
if os.fork() == 0:
    os._exit(0 if done else 1)
assert os.wait()[1] == 0
"""
    run(sys.executable, "-c", script)


def test_a_cxx_child_works(kit_stubs, tmp_path):
    kit_stubs("c++")
    run(build_host(HERE / "hosts/forking_host.cc", tmp_path, "-pthread"), cwd=tmp_path)
