"""Files as build systems need them: written whole, and with Make rules of their sources."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sfi._errors import StubError
from sfi._tools import naming


def write_whole(path: Path, content: bytes) -> None:
    """Parallel runs share a folder's support headers, so nobody may see half of one."""
    if path.exists() and not path.is_file():
        with naming(path):
            path.write_bytes(content)
        return
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_files(folder: Path, files: Mapping[str, str]) -> Path:
    """Returns the first, which is always written. The others keep their dates if unchanged."""
    folder.mkdir(parents=True, exist_ok=True)
    main = folder / next(iter(files))
    for name, text in reversed([*files.items()]):
        path, content = folder / name, os.fsencode(text)
        with naming(path):
            if path == main or not path.is_file() or path.read_bytes() != content:
                write_whole(path, content)
    return main


def _escaped(path: Path) -> bytes:
    if "\n" in str(path):
        raise StubError(f"{path}: a Make rule cannot name this file")
    return re.sub(rb"(\\*)([ \t#:])", rb"\1\1\\\2", os.fsencode(path)).replace(b"$", b"$$")


def make_rule(target: Path, sources: Iterable[Path]) -> bytes:
    """Each source has an empty rule too, so that removing one is no error."""
    names = [*map(_escaped, dict.fromkeys(sources))]
    rule = _escaped(target) + b": " + b" \\\n ".join(names) + b"\n"
    return rule + b"".join(name + b":\n" for name in names)


def read_make_rule(text: bytes) -> list[Path]:
    """The sources in the first rule, as sfi-link writes it."""
    rule = text.replace(b"\\\n", b"").partition(b"\n")[0]
    words = re.findall(rb"(?:\\.|[^ \\])+", rule)[1:]
    return [Path(os.fsdecode(re.sub(rb"\\(.)|\$(\$)", rb"\1\2", each))) for each in words]
