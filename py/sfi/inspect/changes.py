"""Compares a module's inputs with the files that this machine has now."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sfi._tools import GLUE_OBJECT, run, tool
from sfi.inspect.inventory import Input, read_inputs
from sfi.inspect.records import BadInput, text

# So many of the longest paths fit in a command line.
FILES_AT_ONCE = 256


@dataclass
class Changes:
    same: int
    changed: list[tuple[Input, Input]]
    """As each was, and as it is."""
    gone: list[Input]
    unchecked: list[Input]
    """They were never installed, and no folder was named."""

    @property
    def is_stale(self) -> bool:
        return bool(self.changed or self.gone)

    def lines(self) -> Iterator[str]:
        for old, new in self.changed:
            update = f" ({old.package} -> {new.package or 'no package'})" if old.package else ""
            yield f"changed: {old.path or old.name}{update}"
        for each in self.gone:
            where = each.path or f"{each.name}, which is in none of the folders"
            yield f"gone: {where}" + (f" ({each.package})" if each.package else "")
        for each in self.unchecked:
            yield f"not checked: {each.name} (name its folder with -L)"
        yield (
            f"{len(self.changed):,} changed, {len(self.gone):,} gone,"
            f" {len(self.unchecked):,} not checked, {self.same:,} the same"
        )


def _is_stored(path: Path) -> bool:
    """A module names the path. To read a pipe, or a file in /proc with no size, might never end."""
    return os.path.isfile(path) and path.stat().st_size > 0  # noqa: PTH113


def _identify(paths: list[Path]) -> Iterator[Input]:
    for start in range(0, len(paths), FILES_AT_ONCE):
        done = run([tool("sfi-link"), "--identify", *paths[start : start + FILES_AT_ONCE]])
        if done.returncode != 0:
            raise BadInput(text(done.stderr).strip().removeprefix("sfi-link: "))
        yield from read_inputs(done.stdout)


def compare(inputs: list[Input], folders: Sequence[Path]) -> Changes:
    """`folders` are searched for the inputs that have no path. Several may have one name."""
    places: dict[Input, list[Path]] = {}
    # No file is left of the glue, which holds nothing but what the headers had.
    for each in (it for it in inputs if it.path or it.name != GLUE_OBJECT):
        paths = [Path(each.path)] if each.path else [it.absolute() / each.name for it in folders]
        places[each] = [path for path in paths if _is_stored(path)]
    distinct = sorted({path for paths in places.values() for path in paths})
    now = dict(zip(distinct, _identify(distinct), strict=True))

    changes = Changes(0, [], [], [])
    for each, paths in places.items():
        if not paths:
            (changes.gone if each.path or folders else changes.unchecked).append(each)
        elif any(now[path].blake3 == each.blake3 for path in paths):
            changes.same += 1
        else:
            changes.changed.append((each, now[paths[0]]))
    return changes
