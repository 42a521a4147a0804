"""A library's description, from its headers and a marshalling file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sfi import StubError
from sfi.stubs import shipped
from sfi.stubs.description import Description
from sfi.stubs.links import functions as links
from sfi.stubs.marshalling import Rules, read_rules
from sfi.stubs.model import Interface
from sfi.stubs.readers import annotated
from sfi.stubs.readers.clang_source import Headers
from sfi.stubs.readers.exports import Exports
from sfi.stubs.readers.header import read_headers
from sfi_stubs.proxy.assembly import stub_names
from sfi_stubs.proxy.shared_object import SharedObject

NOT_DECLARED = "the headers do not declare it"
OLD_VERSION = "it is an older version of the function, which the headers do not declare"


@dataclass(frozen=True)
class Sources:
    """What the user has given. The rest comes from the marshalling file."""

    headers: Sequence[str] = ()
    flags: Sequence[str] = ()
    marshalling: Path | None = None


@dataclass
class Described:
    library: SharedObject
    rules: Rules
    interface: Interface
    description: Description


def describe(library: SharedObject, sources: Sources) -> Described:
    rules = shipped.for_library(library.name) or Rules()
    if sources.marshalling is not None:
        rules = read_rules(sources.marshalling)
    beside = rules.path.parent if rules.path else Path()
    own = [str(beside / it) if (beside / it).is_file() else it for it in rules.library.headers]
    if not (names := sources.headers or own):
        raise StubError(
            f"{library.name}: sfi has no description of it, so name its header with --header."
            " --draft then writes a first marshalling file"
        )
    functions = library.functions
    declared = read_headers(Headers(names, [*rules.library.flags, *sources.flags]), functions, {})
    # A call reaches the proxy by a function's own symbol, whatever macro the program wrote.
    declared.interface.functions = [
        each for each in declared.interface.functions if each.order is None
    ]
    rules.macros = {}
    interface = annotated(declared.interface, Exports({*functions, "__sfi_free"}), rules)
    description = links.describe(interface, is_proxy=True)
    for name in sorted(functions - description.functions.keys() - description.refused.keys()):
        description.refused[name] = interface.left_out.get(name, NOT_DECLARED)
    for name in stub_names(library):
        if "@" in name:
            description.refused[name] = OLD_VERSION
    if not interface.functions:
        raise StubError(f"{library.name} defines nothing that {', '.join(names)} declares")
    private = rules.library.private_variables
    symbols = [replace(it, is_private=it.name in private) for it in library.symbols]
    return Described(replace(library, symbols=symbols), rules, interface, description)
