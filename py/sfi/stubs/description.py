"""What the loader is told of a library's functions, for calls from another domain or through a proxy."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

VERSION = 2

Json = dict[str, Any]


def tables_in(value: Any) -> Iterator[Json]:
    """At any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tables_in(each)


@dataclass
class Description:
    """`loader/marshal/src/description.rs` says what each entry means."""

    functions: dict[str, Json] = field(default_factory=dict)
    structs: dict[str, Json] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    callbacks: dict[str, Json] = field(default_factory=dict)
    stand_ins: dict[str, Json] = field(default_factory=dict)
    notes: list[int] = field(default_factory=list)
    slots: list[str] = field(default_factory=list)
    """Their names, of which the loader is told only how many there are."""

    def parts(self, key: str) -> Iterator[Any]:
        """Each value that this key has, anywhere in it."""
        tables = [*self.functions.values(), *self.structs.values(), *self.callbacks.values()]
        return (each[key] for each in tables_in(tables) if key in each)

    def lines(self) -> Iterator[str]:
        """JSON, in ASCII, with a line for each function and struct."""
        yield f'{{"version":{VERSION},"notes":{self.notes},"slots":{len(self.slots)}'
        for title, table in vars(self).items():
            if isinstance(table, dict):
                yield f',"{title}":{{'
                for at, (name, each) in enumerate(table.items()):
                    comma = "," if at else ""
                    yield f"{comma}{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}"
                yield "}"
        yield "}"
