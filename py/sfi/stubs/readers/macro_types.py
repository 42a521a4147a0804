"""Finds the parameters of a macro that must point to a struct, by trying each that might fit."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clang.cindex import Cursor

from sfi.stubs.readers.clang_library import is_function_like, is_kind
from sfi.stubs.readers.clang_source import Headers

UNTYPED = "const long"
LENIENT = ["-Wno-int-conversion", "-Wno-incompatible-function-pointer-types"]
_MOST_TRIALS = 128


@dataclass
class Macro:
    parameters: list[str] | None
    """None if it takes no parentheses."""
    body: list[str]

    @classmethod
    def read(cls, cursor: Cursor) -> "Macro":
        # A token that starts a line is spelled with the backslash before it.
        code = (each.spelling for each in cursor.get_tokens() if each.kind.name != "COMMENT")
        tokens = [re.sub(r"\\\s*[\r\n]", "", each) for each in code][1:]
        if not is_function_like(cursor):
            return cls(None, tokens)
        end = tokens.index(")")
        return cls([each for each in tokens[1:end] if each != ","], tokens[end + 1 :])

    @property
    def is_expression(self) -> bool:
        """Anything else might spoil the lines after its own."""
        depth = 0
        for token in self.body:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if depth < 0 or token in ("{", "}", ";", "#", "_Pragma"):
                return False
        if self.parameters is not None and ("..." in self.parameters or "##" in self.body):
            return False
        return bool(self.body) and depth == 0

    @property
    def is_parenthesised(self) -> bool:
        depths = itertools.accumulate((each == "(") - (each == ")") for each in self.body[:-1])
        return self.body[-1:] == [")"] and all(depths)


def bodies(name: str, macros: Mapping[str, Macro]) -> Iterator[list[str]]:
    """The macro's own, and those of the macros that it uses."""
    pending, seen = [name], {name}
    while pending:
        yield (body := macros[pending.pop()].body)
        pending += (used := {each for each in body if each in macros} - seen)
        seen |= used


def field_names(record: Cursor) -> set[str]:
    names = set()
    for each in record.get_children():
        if is_kind(each, "FIELD_DECL"):
            names.add(each.spelling)
        elif is_kind(each, "STRUCT_DECL", "UNION_DECL") and each.is_anonymous():
            names |= field_names(each)
    return names


def infer(
    headers: Headers, macros: Mapping[str, Macro], structs: Mapping[str, set[str]]
) -> dict[str, list[str]]:
    """`structs` has the fields of each type. A macro that suits several types gets none."""
    owners: dict[str, list[str]] = {}
    for struct, fields in structs.items():
        for each in fields:
            owners.setdefault(each, []).append(struct)
    trials: list[tuple[str, tuple[str, ...]]] = []
    for name, macro in macros.items():
        if not macro.parameters or not macro.is_expression:
            continue
        pairs = (pair for body in bodies(name, macros) for pair in itertools.pairwise(body))
        if not (followed := {field for arrow, field in pairs if arrow == "->"}):
            continue
        # More than this many are too many to try, whichever they are.
        candidates = {it for each in followed for it in owners.get(each, [])[:_MOST_TRIALS]}
        choices = [UNTYPED, *(f"{it} *const" for it in sorted(candidates))]
        if 1 < len(choices) ** len(macro.parameters) <= _MOST_TRIALS:
            every = itertools.product(choices, repeat=len(macro.parameters))
            trials += [(name, types) for types in every]

    lines = []
    for number, (name, types) in enumerate(trials):
        names = [f"sfi_{at}" for at in range(len(types))]
        parameters = ", ".join(map(" ".join, zip(types, names, strict=True)))
        lines.append(f"void sfi_trial_{number}({parameters}) {{ ({name}({', '.join(names)})); }}")
    fitting: dict[str, list[tuple[str, ...]]] = {}
    for probe in headers.probe(lines, [*LENIENT, "-fno-spell-checking"]):
        if probe.spelling.startswith("sfi_trial_"):
            name, types = trials[int(probe.spelling.removeprefix("sfi_trial_"))]
            fitting.setdefault(name, []).append(types)

    found = {}
    for name, fits in fitting.items():
        most = max(each.count(UNTYPED) for each in fits)
        plainest, *rivals = (each for each in fits if each.count(UNTYPED) == most)
        if not rivals:
            found[name] = list(plainest)
    return found
