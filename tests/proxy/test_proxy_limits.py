"""A library cannot use up what is the program's, nor mix up the objects that share its domain."""

import pytest
from proxying import HOSTILE, HOSTS, hostile_library, program

from support import refusal


@pytest.fixture(scope="module")
def victim(new_proxies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hoarder")
    (folder / "file").write_text("x")
    library = hostile_library(folder, "libhoarder.so", HOSTILE / "hoarder.c")
    rules = ["--marshalling", HOSTILE / "hoarder.toml", "--no-threads"]
    limits = ["--timeout=3", "--memory=200M", f"--dir={folder}::/granted:ro"]
    proxies = new_proxies().add(library, *rules, *limits)
    host = program(folder / "victim", HOSTS / "hoarder_victim.c", library)
    return lambda case: proxies.run(host, case)


@pytest.mark.parametrize(
    ("case", "said", "report"),
    [
        ("other arena", "-1", "from another object's allocator"),
        ("many results", "1", "results take too much room"),
        # This is from the deadline, while the rows are still being copied.
        ("slow rows", "-1", "hoard_rows has failed"),
        ("forged cursor", "-1", "neither its pointer nor small"),
        ("header", "40302 2 0 -1", "bytes(header, 1, 3)"),
    ],
)
def test_a_fault(victim, case, said, report):
    done = victim(case)
    assert done.stdout == said and report in done.stderr


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("same arena", "0"),
        # Each call that is left has a stack of 1 MiB.
        ("many jumps", "0 0"),
        ("wide rows", "0"),
        ("cursor", "7 1 0"),
        ("getter", "1 12 1 12 3 "),
        ("granted", "x"),
    ],
)
def test_the_program_goes_on(victim, case, said):
    done = victim(case)
    assert (done.stdout, done.stderr) == (said, "")


def test_a_library_that_replaces_a_function_of_the_proxys_own_is_refused(tmp_path):
    (source := tmp_path / "own.h").write_text("int vasprintf(void) { return 1; }")
    library = hostile_library(tmp_path, "libown.so", "-xc", source)
    said = refusal("sfi-proxy", library, "--header", source, "-o", tmp_path / "proxies")
    assert "replaces the C library's vasprintf" in said
