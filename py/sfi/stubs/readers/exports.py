"""What a module exports and imports. The names are the module's to choose."""

from dataclasses import dataclass, field
from pathlib import Path

from sfi._errors import StubError
from sfi._native import read_notes
from sfi._tools import naming
from sfi.stubs.readers.cxx import mangled_functions


@dataclass
class Exports:
    functions: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    mangled: set[str] = field(default_factory=set)
    """The C++ functions in it, to explain why a C function of the same name is missing."""

    @property
    def symbols(self) -> set[str]:
        return self.functions | self.variables | self.imports


def read_exports(path: Path) -> Exports:
    with naming(path):
        data = path.read_bytes()
    try:
        notes = read_notes(data)
    except ValueError as error:
        raise StubError(f"{path}: {error}") from None
    if notes is None:
        raise StubError(f"{path}: not a module; sfi-link makes one")
    return Exports(
        set(notes.functions), set(notes.variables), set(notes.imports), mangled_functions(data)
    )
