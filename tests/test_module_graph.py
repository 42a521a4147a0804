"""No crate's modules use each other in a circle, so each can be read before those that use it.

The rule holds among the children of each module, with all that is inside a child counted as that
child. A child may use what its parent defines, unless the parent is the crate's root.
"""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from support import ROOT

LOADER_CRATES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("loader/**/src"))
CRATES = ["rewriter/src", "verifier/src", *LOADER_CRATES]

ROOT_FILES = ["lib.rs", "main.rs"]
NOT_CODE = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|\bb?r(#*)"(?s:.*?)"\1|"(?:\\(?s:.)|[^"\\])*"|'(?:\\.|[^'\\])'"""
)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{\n(?s:.*?)^\}", re.MULTILINE)
USE = re.compile(r"\buse ([^;<]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def read_modules(folder):
    """Each module's code, by its path from the crate's root."""
    modules = {}
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        is_root = file.parent == folder and file.name in ROOT_FILES
        if parts[0] != "bin":
            path = parts[:-1] if is_root or file.name == "mod.rs" else parts
            modules[path] = UNIT_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
    return modules


def imports(tree):
    """Each name that a `use` brings in, with its path."""
    prefixes, path, name = [()], (), ""
    for token, alias in re.findall(r"(\w+|[{},*])(?:\s+as\s+(\w+))?", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield name or whole[-1], whole
            path = ()
            if token == "}":
                prefixes.pop()
        else:
            path, name = (*path, token), alias


def owner(modules, names, module, path):
    """The module that defines what `path` means inside `module`, or None if it is not the crate's."""
    for index, word in enumerate(path):
        if word in ("crate", "super", "self"):
            module = {"crate": (), "super": module[:-1], "self": module}[word]
        elif (*module, word) in modules:
            module = (*module, word)
        elif word in names[module] and names[module][word][0] != word:
            return owner(modules, names, module, names[module][word] + path[index + 1 :])
        else:
            return module if index else None
    return module


def circle(folder):
    """Some modules that use each other, or none."""
    modules = read_modules(folder)
    used = {
        module: [each for tree in USE.findall(code) for each in imports(tree)]
        for module, code in modules.items()
    }
    names = defaultdict(dict, {module: dict(pairs) for module, pairs in used.items()})
    users = defaultdict(set)
    for module, code in modules.items():
        paths = [path for _, path in used[module]]
        paths += [tuple(path.split("::")) for path in PATH.findall(USE.sub("", code))]
        for target in {owner(modules, names, module, path) for path in paths} - {None, module}:
            # They are compared where their paths part.
            pairs = enumerate(zip(module, target, strict=False))
            depth = next((index for index, (own, other) in pairs if own != other), None)
            if depth is not None:
                users[target[: depth + 1]].add(module[: depth + 1])
            elif () in (module, target):
                users[target[:1]].add(module[:1])
    try:
        TopologicalSorter(users).prepare()
    except CycleError as error:
        return ["::".join(module) or "crate" for module in error.args[1]]
    return []


@pytest.mark.parametrize("crate", CRATES)
def test_no_modules_use_each_other_in_a_circle(crate):
    assert len(read_modules(ROOT / crate)) > 1
    found = circle(ROOT / crate)
    assert not found, " uses ".join(found)


# In this crate `b` uses `a`, and `a::y` uses `a::x`.
SOURCES = {
    "lib.rs": "mod a; mod b; pub use b::B; pub struct Root;",
    "a/mod.rs": "mod x; mod y; pub use y::Y; pub struct A;",
    "a/x.rs": "pub struct X;",
    "a/y.rs": "use super::x::X; pub struct Y;",
    "b.rs": "use crate::a::A; pub struct B;",
}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("use super::A; use std::{b, fmt::y};", []),
        ('// crate::b::B\nconst C: (char, &str) = (\'"\', "crate::b::B");', []),
        ("#[cfg(test)]\nmod tests {\n    use crate::b::B;\n}", []),
        ("use crate::b::B;", ["a", "b"]),
        ("use crate::{a::{self, A}, b as other};", ["a", "b"]),
        ("fn f<'a>(_: &'a super::super::b::B) {}", ["a", "b"]),
        ("use crate::B;", ["a", "b"]),
        ("use crate::Root;", ["a", "b", "crate"]),
        ("use super::y::*;", ["a::x", "a::y"]),
        ("use super::Y;", ["a::x", "a::y"]),
    ],
)
def test_what_counts_as_a_circle(code, expected, tmp_path):
    (tmp_path / "a").mkdir()
    for name, text in (SOURCES | {"a/x.rs": code}).items():
        (tmp_path / name).write_text(text)
    assert sorted(set(circle(tmp_path))) == expected
