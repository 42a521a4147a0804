"""What a module exports and imports. The names are the module's to choose."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lief

from sfi._errors import StubError
from sfi._notes import Notes, OtherVersion, read_notes, without_notes
from sfi._tools import naming


@dataclass
class Exports:
    functions: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)

    @property
    def symbols(self) -> set[str]:
        return self.functions | self.variables | self.imports


def read_exports(path: Path) -> Exports:
    with naming(path):
        data = path.read_bytes()
    config = without_notes()
    config.parse_symtab_symbols = config.parse_dyn_symbols = config.parse_relocations = False
    lief.logging.disable()
    elf = lief.ELF.parse(data, config) if data.startswith(b"\x7fELF") else None
    with warnings.catch_warnings():
        # LIEF warns of each field whose value it has no name for.
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            notes = read_notes(elf) if elf else Notes()
        except OtherVersion as error:
            raise StubError(f"{path}: {error}") from None
    if notes.policy is None:
        raise StubError(f"{path}: not a module; sfi-link makes one")
    return Exports(set(notes.functions), set(notes.variables), set(notes.imports))
