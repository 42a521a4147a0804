"""Finds which of the marshalling files that come with sfi are for a module."""

from dataclasses import replace
from pathlib import Path

from sfi._tools import naming
from sfi.inspect.records import BadInput
from sfi.stubs import shipped
from sfi.stubs.marshalling import Rules
from sfi.stubs.readers.header import Declared


def _input_names(module: Path) -> list[str]:
    # It imports LIEF, which takes longer than all the rest, and few modules need this.
    from sfi.inspect.binary import Binary

    with naming(module):
        data = module.read_bytes()
    try:
        return [each.name for each in Binary(data).inputs()]
    except BadInput:
        return []


def shipped_rules(module: Path, declared: Declared) -> list[Rules]:
    """Each is limited to the functions in its library's headers, whose parameters it names."""
    found = []
    for rules in shipped.all_shipped():
        headers = rules.library.headers
        symbols = {symbol for header in headers for symbol in declared.symbols_from(header)}
        if symbols and (
            any(map(declared.names, headers))
            or any(shipped.is_for(rules, name) for name in _input_names(module))
        ):
            found.append(replace(rules, symbols=symbols))
    return found
