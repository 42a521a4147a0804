"""Reads a program in testbins/. docs/contributing.md lists the directives."""

import itertools
import re
import shlex
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from support.tools import DEFAULT, POLICIES, TESTBINS, Policy, compile_file, thread_policies

SUFFIXES = {".c", ".cc", ".s", ".S", ".asm", ".rs"}
LEVELS = ["-O0", "-O2", "-O3", "-Os"]
COMPILERS = ["gcc", "clang"]
DIRECTIVES = {"args", "cc", "cpu", "flags", "link", "run", "status", "variant"}

COMMENT = r"^(?://|#|;)"
DIRECTIVE = re.compile(COMMENT + r" @([\w-]+):(.*)$", re.MULTILINE)
PART = re.compile(COMMENT + r"--- (\S+)\n", re.MULTILINE)


class Part:
    """The source of one object."""

    def __init__(self, name, text):
        self.name = name
        self.text = text
        self.lines = defaultdict(list)
        for directive, value in DIRECTIVE.findall(text):
            assert directive in DIRECTIVES, f"{name}: unknown directive @{directive}"
            self.lines[directive].append(shlex.split(value))

    def words(self, directive):
        return [word for line in self.lines[directive] for word in line]


@dataclass(frozen=True)
class Build:
    """One way to compile a program."""

    cc: str
    level: str
    variant: tuple[str, ...] = ()

    def flags(self, suffix):
        match suffix:
            case ".asm":
                return []
            case ".rs":
                return [f"-Copt-level={self.level.removeprefix('-O')}"]
            case ".s" | ".S":
                return ["-I", TESTBINS / "include"]
            case _:
                return ["-I", TESTBINS / "include", self.level, *self.variant]


class Program:
    def __init__(self, path):
        self.name = str(path.relative_to(TESTBINS))
        first, *rest = PART.split(path.read_text())
        self.parts = [Part(path.name, first), *map(Part, rest[::2], rest[1::2])]
        self.words = self.parts[0].words
        # In the corpus it is the library that is under test, and that is already compiled.
        self.in_corpus = path.parent.name == "corpus"
        self.has_threads = path.parent.name == "threads"
        is_built_once = self.in_corpus or self.has_threads
        self.compilers = self.words("cc") or (["gcc"] if is_built_once else COMPILERS)
        self.levels = ["-O2"] if is_built_once else LEVELS

    def compile(self, build, folder):
        for part in self.parts:
            (folder / part.name).write_text(part.text)
        objects = []
        for part in self.parts:
            suffix = Path(part.name).suffix
            if suffix in SUFFIXES:
                output = folder / (part.name + (".a" if suffix == ".rs" else ".o"))
                flags = [*build.flags(suffix), *part.words("flags")]
                # Assembly is written in the dialect of gas, and to the lengths that gas picks.
                cc = "gcc" if suffix in (".s", ".S") else build.cc
                objects.append(compile_file(folder / part.name, output, *flags, cc=cc))
        return objects

    def toolchains(self):
        """Each compiler with each variant. A variant that starts with a compiler is only for it."""
        pairs = []
        for variant in self.parts[0].lines["variant"] or [[]]:
            if variant and variant[0] in COMPILERS:
                pairs.append((variant[0], tuple(variant[1:])))
            else:
                pairs += [(cc, tuple(variant)) for cc in self.compilers]
        return pairs

    def cases(self, full):
        """The whole product, or a few cases in which each toolchain, level and policy occurs."""
        toolchains, levels = self.toolchains(), self.levels
        # The pairing differs from program to program, so the suite as a whole has every pair.
        turn = zlib.crc32(self.name.encode())
        if full:
            policies = POLICIES if self.has_threads else POLICIES + thread_policies(long=True)
            choices = itertools.product(toolchains, levels, policies)
        elif self.in_corpus or self.has_threads:
            # These are the slowest to link: take the default policy, and one of the other three.
            choices = itertools.product(toolchains, levels, [DEFAULT, POLICIES[1 + turn % 3]])
        else:
            choices = [
                (
                    toolchains[(n + turn // 4) % len(toolchains)],
                    levels[(n + n // 4) % len(levels)],
                    POLICIES[(n + turn) % len(POLICIES)],
                )
                for n in range(max(len(toolchains), len(levels), len(POLICIES)))
            ]
            # One of those builds again, with threads.
            *build, _ = choices[turn % len(choices)]
            choices.append((*build, thread_policies(long=False)[turn // 16 % 2]))
        if self.has_threads:
            choices = [(*choice, replace(policy, threads=True)) for *choice, policy in choices]
        return [
            Case(self, Build(cc, level, variant), policy)
            for (cc, variant), level, policy in choices
        ]


@dataclass(frozen=True)
class Case:
    program: Program
    build: Build
    policy: Policy

    def __str__(self):
        build = self.build
        return f"{self.program.name}:{build.cc}{build.level}{''.join(build.variant)}:{self.policy}"


def programs():
    """All but those in shared/, whose libraries have no archive."""
    paths = [path for path in sorted(TESTBINS.rglob("*")) if path.parent.name != "shared"]
    return [Program(path) for path in paths if path.suffix in SUFFIXES]
