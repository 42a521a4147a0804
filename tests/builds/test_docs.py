"""Runs the manual's examples, and checks its links and lines. docs/contributing.md has the rules."""

import re
import shlex
import shutil
import textwrap
from dataclasses import dataclass

import pytest
from installation import PREFIX, cargo, environment

from support import HANG_SECONDS, ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = sorted(ROOT.glob("examples/**/README.md"))
ALL_PAGES = [*PAGES, *EXAMPLE_PAGES, ROOT / "CHANGELOG.md"]
PROSE_COLUMNS, MOST_COLUMNS = 120, 200
FENCE = re.compile(r"^( *)(`{3,})(.*)\n((?:.*\n)*?)\1\2$", re.MULTILINE)
SECONDS_FOR_A_BLOCK = HANG_SECONDS - 10
RUST_MANIFEST = """
[package]
name = "manual-{name}"
edition = "2024"
[dependencies]
sfi-loader.path = "sfi/sfi-loader"
sfi-tainted.path = "sfi/sfi-tainted"
[[bin]]
name = "manual-{name}"
path = "example.rs"
[workspace]
"""


@dataclass
class Block:
    line: int
    language: str
    mark: str
    text: str


def blocks(text):
    for found in FENCE.finditer(text):
        language, _, mark = found[3].strip().partition(" ")
        line = text.count("\n", 0, found.start()) + 1
        yield Block(line, language, mark, textwrap.dedent(found[4]))


class Reader:
    """Follows a page from the top, in one folder."""

    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.printed = self.script = self.script_printed = ""

    def run(self, *command):
        variables = environment() | {"PKG_CONFIG_PATH": PREFIX / "lib/pkgconfig"}
        return run("timeout", SECONDS_FOR_A_BLOCK, *command, cwd=self.folder, env=variables).stdout

    def python(self, text, is_continued):
        if not is_continued:
            self.script = self.script_printed = ""
        self.script += text
        earlier, self.script_printed = self.script_printed, self.run("python", "-c", self.script)
        return self.script_printed.removeprefix(earlier)

    def compiled(self, block):
        source = self.folder / f"example.{block.language}"
        source.write_text(block.text)
        compiler = ["cc"] if block.language == "c" else ["c++", "-std=c++17"]
        flags = shlex.split(self.run("pkg-config", "--cflags", "--libs", "sfi"))
        self.run(*compiler, "-Wall", "-Werror", "-I.", "-Istubs", "-o", "example", source, *flags)
        return self.run("./example")

    def rust(self, text):
        if "fn main" not in text:
            text = f"fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{text}Ok(())\n}}"
        (self.folder / "example.rs").write_text(text)
        (self.folder / "Cargo.toml").write_text(RUST_MANIFEST.format(name=self.name))
        return cargo(self.folder, "run").stdout

    def follow(self, block):
        kind, _, path = block.mark.partition("=")
        match block.language, kind:
            case "", _:
                pytest.fail("the block has no language")
            case ("text", "") | (_, "fragment"):
                pass
            case "text", "output":
                pattern = ".*".join(map(re.escape, block.text.split("...")))
                assert re.fullmatch(pattern, self.printed, re.DOTALL), self.printed
            case _, "file":
                (self.folder / path).write_text(block.text)
            case _, "from":
                assert block.text in (ROOT / path).read_text()
            case "sh", "":
                self.printed = self.run("bash", "-euo", "pipefail", "-c", block.text)
            case "python", "" | "continued":
                self.printed = self.python(block.text, kind == "continued")
            case "c" | "cpp", "":
                self.printed = self.compiled(block)
            case "rust", "":
                self.printed = self.rust(block.text)
            case _:
                pytest.fail("nothing runs such a block; mark it `fragment`, `file=` or `from=`")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_on_a_page(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    reader = Reader(tmp_path, page.stem.lower())
    for block in blocks(page.read_text()):
        print(f"{page.name}:{block.line}")  # The last one printed is the one that failed.
        reader.follow(block)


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
