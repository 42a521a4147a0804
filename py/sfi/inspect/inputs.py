"""Turns a path into rewritten objects, or a module."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sfi._tools import run, tool
from sfi.inspect.binary import Binary, NotAModule
from sfi.inspect.records import BadInput, text

ARCHIVE, THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
MEMBER_HEADER_SIZE = 60


def archive_members(data: bytes) -> Iterator[tuple[str, bytes]]:
    position, long_names = len(ARCHIVE), b""
    while position < len(data):
        header = data[position : position + MEMBER_HEADER_SIZE]
        name, size = header[:16].rstrip(), header[48:58].strip()
        start = position + MEMBER_HEADER_SIZE
        if not size.isdigit() or start + int(size) > len(data):
            raise BadInput("the archive is truncated or damaged")
        content = data[start : start + int(size)]
        position = start + len(content) + len(content) % 2
        if name == b"//":
            long_names = content
        elif name.startswith(b"/") and name[1:].isdigit():
            offset = int(name[1:])
            yield text(long_names[offset : long_names.find(b"/\n", offset)]), content
        elif not name.startswith(b"/"):
            yield text(name.removesuffix(b"/")), content


def parse(data: bytes) -> list[Binary]:
    if not data.startswith(ARCHIVE):
        return [Binary(data)]
    members = archive_members(data)
    return [Binary(content, name) for name, content in members if content.startswith(b"\x7fELF")]


def rewritten(path: Path) -> bytes:
    done = run([tool("sfi-rewrite"), "-o", "/dev/stdout", "--", path])
    if done.returncode != 0:
        message = text(done.stderr).strip().removeprefix("sfi-rewrite: ")
        raise BadInput(message.removeprefix(f"{path}: "))
    return done.stdout


def load(path: Path) -> tuple[list[Binary], bool]:
    """Also says whether the input was plain, so that what is shown is a rewritten copy."""
    data = path.read_bytes()
    if not data.startswith(THIN_ARCHIVE):
        # sfi-rewrite takes a shared object, and says what is wrong with an executable.
        with suppress(NotAModule):
            binaries = parse(data)
            if binaries and all(binary.policy for binary in binaries):
                return binaries, False
    return parse(rewritten(path)), True
