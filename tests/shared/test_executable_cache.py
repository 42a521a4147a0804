"""sfi-run links an executable once, and again whenever that would give another module."""

import os
import shutil
import time
from pathlib import Path

import pytest

from support import HANG_SECONDS, run

MAIN = 'int answer(void); int main(void) { printf("%d", answer() + OWN); }'


class Project:
    """A program and its library. The compiler and the linker note each time that they are run."""

    def __init__(self, shop):
        self.shop, self.log = shop, shop.folder / "tools/log"
        for tool in "cc", "ld.bfd":
            text = f'#!/bin/sh\necho {tool} >> {self.log}\nexec {shutil.which(tool)} "$@"\n'
            shop.write(f"tools/{tool}", text).chmod(0o755)
        self.variables = {
            "PATH": f"{shop.folder}/tools:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{shop.folder}/first:{shop.folder}/second",
        }
        self.make_program(0, self.make_library("second", 1))

    def make_library(self, folder, answer):
        return self.shop.library(f"{folder}/a.c", f"int answer(void) {{ return {answer}; }}")

    def make_program(self, own, library):
        self.library = library
        self.program = self.shop.executable("main.c", MAIN, library, flags=[f"-DOWN={own}"])

    def run(self, *options, **variables):
        """What it prints, and the tools that ran."""
        self.log.write_text("")
        output = run("sfi-run", *options, self.program, env=self.variables | variables).stdout
        return output, set(self.log.read_text().split())

    def settle(self, *options):
        """The cache does not trust the times of files that have only just changed."""
        end = time.monotonic() + HANG_SECONDS
        while (outcome := self.run(*options))[1]:
            assert time.monotonic() < end, "a start never does without the compiler"
            time.sleep(0.5)
        return outcome[0]

    def module(self):
        return Path(run("sfi-link", "--cached", self.program, env=self.variables).stdout.strip())


@pytest.fixture
def project(shop):
    return Project(shop)


def test_each_kind_of_change_is_noticed(project):
    assert project.run() == ("1", {"cc", "ld.bfd"})
    assert project.settle() == "1"

    # Nothing differs but the bytes and the time of the last change.
    before = project.library.stat()
    project.library.write_bytes(project.make_library("other", 2).read_bytes())
    os.utime(project.library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.library.stat().st_size == before.st_size
    assert project.run()[0] == project.settle() == "2"

    project.make_library("first", 3)
    assert project.run()[0] == project.settle() == "3"
    assert project.run(LD_LIBRARY_PATH=project.library.parent)[0] == "2"
    project.make_program(10, project.library)
    assert project.run()[0] == "13"


def test_a_new_time_alone_links_nothing(project):
    project.settle()
    project.program.touch()
    assert project.run() == ("1", {"cc"})


def test_only_new_bytes_spoil_a_link_that_is_under_way(project):
    linker = project.shop.folder / "tools/ld.bfd"
    script = linker.read_text()
    linker.write_text(script.replace("\nexec", f"\necho >> {project.library}; exec"))
    done = run("sfi-run", project.program, env=project.variables, status=125)
    assert "changed during the link" in done.stderr
    linker.write_text(script.replace("\nexec", f"\ntouch {project.library}; exec"))
    assert project.run()[0] == "1"


def test_a_new_plugin_in_a_folder_is_noticed(project):
    folder = project.shop.library("plugins/one.c", "int one;").parent
    project.settle("--plugin", folder)
    project.shop.library("plugins/below/two.c", "int two;")
    assert "ld.bfd" in project.run("--plugin", folder)[1]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\x7fELF")])
def test_a_lost_or_damaged_module_is_made_again(damage, project):
    project.settle()
    damage(project.module())
    assert project.run() == ("1", {"cc", "ld.bfd"})


def test_a_module_that_is_larger_than_the_cache_runs(project):
    cache = project.shop.folder / "cache"
    assert project.run(SFI_CACHE_DIR=cache, SFI_CACHE_SIZE="1K")[0] == "1"
