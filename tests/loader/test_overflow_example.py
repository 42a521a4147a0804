"""examples/overflow: one object, linked plainly and in a domain."""

import re
import shutil

import pytest

from support import ROOT, run

EXAMPLE = ROOT / "examples/overflow"
GOOD = "good image\n  pixels: ...####...\n  user: {}\n"


@pytest.fixture(scope="module")
def work(tmp_path_factory, pkg_config_environment):
    work = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("overflow") / "example")
    run("make", "clean", "run", cwd=work, env=pkg_config_environment)
    return work


def error_of(work, module):
    output = run("./host", module, cwd=work).stdout
    good = re.escape(GOOD.format("guest"))
    found = re.fullmatch(rf"{good}crafted image\n  error: (.*)\n  user: guest\n{good}", output)
    assert found, output
    return found[1]


def test_linked_plainly_it_corrupts_its_host(work):
    output = run("./host", cwd=work).stdout
    assert output.startswith(GOOD.format("guest"))
    assert output.endswith(GOOD.format("admin"))


def test_a_proxy_contains_it_under_the_same_host(work):
    done = run("./host", cwd=work, env={"LD_LIBRARY_PATH": "proxies"})
    good = GOOD.format("guest")
    assert done.stdout == f"{good}crafted image\n  user: guest\n{good}"
    assert "decode has failed: libdecoder.so: wild access: write" in done.stderr


def test_in_a_domain_it_gives_an_error(work):
    assert "wild access: write" in error_of(work, "sandbox.sfi")


def test_match_mode_names_the_line_and_the_hosts_address(work):
    lines = (EXAMPLE / "decoder.c").read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if "*decoder->next_pixel++" in text]
    address = int(re.search(r"(\w+) d user\n", run("nm", work / "host").stdout)[1], 16)
    error = error_of(work, "match.sfi")
    assert f"access outside the domain: write at {address:#x} in decode+" in error
    assert error.endswith(f"(decoder.c:{line})")
