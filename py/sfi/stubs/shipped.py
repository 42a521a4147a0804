"""The marshalling files that come with sfi. Each says which libraries it is for."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from sfi.stubs.marshalling import Rules, read_rules

FOLDER = Path(__file__).with_name("descriptions")


@functools.cache
def all_shipped() -> list[Rules]:
    return [replace(read_rules(path), is_shipped=True) for path in sorted(FOLDER.glob("*.toml"))]


def is_for(rules: Rules, name: str) -> bool:
    """`name` is a file's or its soname, such as `libz.so.1`, or an option such as `-lz`."""
    found = re.fullmatch(r"-l([^:].*)|(?:-l:)?lib(.+?)\.(?:a|so[.\d]*)", Path(name).name)
    return found is not None and (found[1] or found[2]) in rules.library.names


def for_library(name: str) -> Rules | None:
    return next((each for each in all_shipped() if is_for(each, name)), None)
