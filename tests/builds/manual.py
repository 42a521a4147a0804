"""Runs the examples on a page of the manual. docs/contributing.md says how they are marked."""

import re
import shlex
import textwrap
from dataclasses import dataclass

import pytest
from installation import PREFIX, cargo, environment

from support import HANG_SECONDS, ROOT, run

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
    """Follows a page from the top, in one folder, with the tools in `prefix` before this build's."""

    def __init__(self, folder, name, prefix=PREFIX):
        self.folder, self.name, self.prefix = folder, name, prefix
        self.printed = self.script = self.script_printed = ""

    def run(self, *command):
        variables = environment() | {"PKG_CONFIG_PATH": PREFIX / "lib/pkgconfig"}
        variables["PATH"] = f"{self.prefix}/bin:{variables['PATH']}"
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

    def follow_page(self, page):
        for block in blocks(page.read_text()):
            print(f"{page.name}:{block.line}")  # The last one printed is the one that failed.
            self.follow(block)
