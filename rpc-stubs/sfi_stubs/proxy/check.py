"""Which functions a program would call that a proxy cannot pass on. It reads files, and runs nothing."""

from collections.abc import Iterator
from pathlib import Path

from sfi_stubs.proxy import shared_object
from sfi_stubs.proxy.interface import Described
from sfi_stubs.proxy.shared_object import SharedObject


def with_libraries(program: Path, folders: list[str]) -> list[SharedObject]:
    """The program, and each library that it needs, directly or not. One that cannot be found is left out."""
    found, seen = [shared_object.read(program)], set()
    for user in found:
        for name in user.needed:
            if name not in seen:
                seen.add(name)
                if path := shared_object.find(name, [*user.search_path, *folders]):
                    found.append(shared_object.read(path))
    return found


def gaps(
    described: Described, users: list[SharedObject]
) -> Iterator[tuple[SharedObject, str, str]]:
    """Each user, a symbol that it refers to, and what is wrong with that."""
    library, refused = described.library, described.description.refused
    variables = {it.name for it in library.symbols if not it.is_function and it.constant is None}
    variables -= {it.name for it in library.symbols if it.is_private}
    for user in users:
        if user.name == library.name or library.name not in user.needed:
            continue
        # A program has its own copy of each variable that it uses.
        used = user.undefined | ({it.name for it in user.symbols} & variables)
        for name in sorted(used & refused.keys()):
            yield user, name, refused[name]
        for name in sorted(used & variables):
            yield user, name, "it is a variable, which a proxy cannot share"
