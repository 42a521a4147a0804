"""Runs the manual's examples, and checks its links and lines. docs/contributing.md has the rules."""

import re
import shutil

import pytest
from manual import FENCE, Reader, blocks

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = sorted(ROOT.glob("examples/**/README.md"))
ALL_PAGES = [*PAGES, *EXAMPLE_PAGES, ROOT / "CHANGELOG.md"]
PROSE_COLUMNS, MOST_COLUMNS = 120, 200


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_on_a_page(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    Reader(tmp_path, page.stem.lower()).follow_page(page)


def page_name(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES, ids=page_name)
def test_the_links_on_a_page(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def long_lines(text):
    """Code and the rows of tables cannot be wrapped, so they may be longer than prose."""
    prose = [line for line in FENCE.sub("", text).splitlines() if not line.startswith("|")]
    too_long = {line for line in text.splitlines() if len(line) > MOST_COLUMNS}
    return too_long | {line for line in prose if len(line) > PROSE_COLUMNS}


@pytest.mark.parametrize("page", ALL_PAGES, ids=page_name)
def test_the_lines_on_a_page_are_short(page):
    assert not long_lines(page.read_text())


@pytest.mark.parametrize(
    ("template", "start", "limit"),
    [("{}", "a", 120), ("{}", "- ", 120), ("{}", "| ", 200), ("```sh\n{}\n```", "a", 200)],
)
def test_a_long_line_is_found(template, start, limit):
    longest = start.ljust(limit, "a")
    assert not long_lines(template.format(longest))
    assert long_lines(template.format(longest + "a")) == {longest + "a"}


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@pytest.mark.parametrize(
    "text",
    [
        "```\ntrue\n```",
        "```sh\nfalse\ntrue\n```",
        "- item\n\n  ```python\n  assert False\n  ```",
        "```sh\necho a\n```\n```text output\nb\n```",
        "```sh from=Makefile\nno such line\n```",
    ],
)
def test_a_wrong_example_fails(text, tmp_path):
    reader = Reader(tmp_path, "wrong")
    *right, wrong = blocks(text)
    for block in right:
        reader.follow(block)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        reader.follow(wrong)
