"""Reads and lists the files that a module was made from. docs/format.md has their records.

Whoever made the module chose every word of them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

from sfi.inspect.records import BadInput

# CycloneDX allows a version no more.
LONGEST_WORD = 1024
LONGEST_PATH = 4096


@dataclass(frozen=True)
class Package:
    format: str
    name: str
    version: str
    architecture: str
    source: str
    distribution: str
    release: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Input:
    name: str
    kind: str
    blake3: str
    of_members: bool
    """Whether that is the digest of an archive's members, and not of the file."""
    build_id: str
    """Empty if it has none."""
    path: str
    """Empty unless it was installed."""
    package: Package | None


def _string(value: object, pattern: str = f"[^\0\ud800-\udfff]{{0,{LONGEST_WORD}}}") -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise ValueError
    return value


def _package(record: dict[str, Any]) -> Package:
    _string(record["format"], "[a-z]+")
    return Package(*(_string(record[field.name]) for field in fields(Package)))


def _input(record: dict[str, Any]) -> Input:
    return Input(
        name=_string(record["name"], f"[^/\0\ud800-\udfff]{{0,{LONGEST_WORD}}}"),
        kind=_string(record["kind"]),
        blake3=_string(record["blake3"], "[0-9a-f]{64}"),
        of_members=record.get("of_members") is True,
        build_id=_string(record.get("build_id", ""), "[0-9a-f]*"),
        path=_string(record.get("path", ""), f"(/[^\0\ud800-\udfff]{{0,{LONGEST_PATH}}})?"),
        package=_package(record["package"]) if "package" in record else None,
    )


def read_inputs(lines: bytes) -> list[Input]:
    try:
        return [_input(json.loads(line)) for line in lines.splitlines()]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput("the record of its inputs is damaged") from None


def by_package(inputs: Iterable[Input]) -> dict[Package | None, list[Input]]:
    """In order of name, and then those that no package owns."""
    groups = defaultdict(list)
    for each in inputs:
        groups[each.package].append(each)
    return dict(sorted(groups.items(), key=lambda group: (group[0] is None, str(group[0]))))


def list_inputs(inputs: list[Input]) -> Iterator[str]:
    for package, files in by_package(inputs).items():
        yield f"{package}, from {package.source}" if package else "in no package"
        for each in files:
            build_id = f", build ID {each.build_id}" if each.build_id else ""
            digest = f"BLAKE3 {each.blake3}" + (" of its members" if each.of_members else "")
            yield f"  {each.path or each.name}: {digest}{build_id}"
