"""A library that has been taken over, with the forms of a description that zlib's lacks."""

import pytest
from proxying import HOSTILE, HOSTS, hostile_library, program

from support import refusal

RULES = HOSTILE / "rogue.toml"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return hostile_library(tmp_path_factory.mktemp("rogue"), "librogue.so", HOSTILE / "rogue.c")


@pytest.fixture(scope="module")
def victim(new_proxies, library):
    proxies = new_proxies().add(library, "--marshalling", RULES, "--timeout=3")
    source = HOSTS / "rogue_victim.c"
    host = program(library.with_name("victim"), source, library, "-fsanitize=address", "-pthread")
    return lambda lie: proxies.run(host, lie, env={"ASAN_OPTIONS": "detect_leaks=0"})


@pytest.mark.parametrize(
    ("lie", "said", "report"),
    [
        ("forged struct", "-1 title 1", "hook: the callee pointed it at no argument"),
        ("forged string", "-1 title 1", "title: the callee pointed it at no argument"),
        ("moved buffer", "-1 title 1", "room: the callee moved it"),
        ("other buffer", "-1 title 1", "room: the callee moved it"),
        ("longer array", "-1 title 1", "items: the callee made its length greater"),
        ("wild member", "-1", "text: "),
        ("vast array", "-1", "filler: items: "),
        ("old answer", "-1", "next: the callee moved it"),
        ("struct as bytes", "-1", "next: the callee moved it"),
        ("slow malloc", "-1", "timeout"),
        ("failed call's buffer", "-1 -1", "`return == 0` is false"),
    ],
)
def test_a_lie_is_a_fault(victim, lie, said, report):
    done = victim(lie)
    assert done.stdout == said and report in done.stderr


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("honest", "0 itle 0"),
        ("message in a buffer", "0 output 1"),
        ("new member", "0 text"),
        ("taken back", "1 0 2"),
        ("many answers", "200"),
        ("left stream", "0 0"),
    ],
)
def test_the_program_goes_on_unharmed(victim, case, said):
    done = victim(case)
    assert (done.stdout, done.stderr) == (said, "")


def test_an_independent_twin_needs_a_state(library, tmp_path):
    rules = RULES.read_text().replace('link = "state"', 'link = "private"')
    rules = rules.replace('["rogue.h"]', f'["{HOSTILE}/rogue.h"]\nindependent = true')
    (tmp_path / "rules.toml").write_text(rules)
    said = refusal("sfi-proxy", library, "--marshalling", tmp_path / "rules.toml", "-o", tmp_path)
    assert "listener needs a `state`" in said
