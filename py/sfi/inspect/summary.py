"""Totals of what the rewriter did, and the places that deserve a look."""

import textwrap
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sfi.inspect.binary import Binary
from sfi.inspect.inventory import Input
from sfi.inspect.listing import original_instructions
from sfi.inspect.records import GUARD_KINDS, Record

Section = tuple[Binary, Record]

# The runtime that sfi-link adds has names of this kind. They are no part of anyone's interface.
RUNTIME_PREFIX = "__sfi_"
PROFILE_COUNTERS = "__sfi_profile"

# More exports or imports than this are only counted, unless the user asks for them.
MOST_NAMES = 20
# The same for places in the code, of which the C library alone has dozens.
MOST_PLACES = 10


def place(binary: Binary, record: Record, new_offset: int) -> str:
    symbol = binary.symbol_at(record.address + new_offset)
    name = symbol.name if symbol and symbol.address >= record.address else record.name
    return f"{binary.member}: {name}" if binary.member else name


def growth(sections: list[Section]) -> Iterator[str]:
    before = sum(len(record.original) for _, record in sections)
    after = sum(record.size for _, record in sections)
    cold = sum(record.size - record.new_offsets[-1] for _, record in sections)
    yield f"code: {before:,} -> {after:,} bytes" + (
        f" ({after / before - 1:+.1%})" if before else ""
    )
    yield f"  {cold:,} of them are out of line, and run only when a check fails"


def guards(sections: list[Section]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    for _, record in sections:
        totals.update(record.guards)
    yield f"guards: {totals.total():,}"
    yield from (f"  {totals[kind]:>9,}  {kind}" for kind in GUARD_KINDS if totals[kind])


def kept_sections(sections: list[Section]) -> Iterator[str]:
    kept = [(binary, record) for binary, record in sections if record.why_kept]
    size = sum(len(record.original) for _, record in kept)
    yield f"sections that keep their original bytes: {len(kept):,} of {len(sections):,}, {size:,} bytes"
    yield from (f"  {place(binary, record, 0)}: {record.why_kept}" for binary, record in kept)


def traps(sections: list[Section]) -> Iterator[str]:
    by_function: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for binary, record in sections:
        for offset in record.traps:
            for instruction in original_instructions(record, offset, offset + 1):
                new_offset = record.new_offsets[bisect_left(record.old_offsets, offset)]
                by_function[place(binary, record, new_offset)][instruction.text] += 1
    yield f"instructions turned into traps: {sum(len(record.traps) for _, record in sections):,}"
    for function, counts in by_function.items():
        for line, count in counts.items():
            yield f"  {function}: {line}" + (f" ({count} times)" if count > 1 else "")


def shortened(lines: Iterable[str], lists_all: bool) -> list[str]:
    total, *places = lines
    is_short = lists_all or len(places) <= MOST_PLACES
    return [total, *places] if is_short else [f"{total} (--symbols lists them)"]


def names(title: str, symbols: Iterable[str], lists_all: bool) -> Iterator[str]:
    shown = sorted({name for name in symbols if not name.startswith(RUNTIME_PREFIX)})
    if len(shown) > MOST_NAMES and not lists_all:
        yield f"{title}: {len(shown):,} (--symbols lists them)"
        return
    yield f"{title}: {len(shown):,}"
    lines = textwrap.wrap(" ".join(shown), 98, break_long_words=False, break_on_hyphens=False)
    yield from (f"  {line}" for line in lines)


def recorded_inputs(binaries: list[Binary]) -> list[Input]:
    return [*dict.fromkeys(each for binary in binaries for each in binary.inputs())]


def summary(binaries: list[Binary], lists_all: bool) -> Iterator[str]:
    sections = [(binary, record) for binary in binaries for record in binary.records()]
    exports = {name for binary in binaries for name in binary.exports}
    imports = {name for binary in binaries for name in binary.imports}
    if PROFILE_COUNTERS in exports:
        yield "instrumented: it counts what it runs for a profile, which makes it several times slower"
    yield from growth(sections)
    yield from guards(sections)
    yield from shortened(kept_sections(sections), lists_all)
    yield from shortened(traps(sections), lists_all)
    yield from names("exports", exports, lists_all)
    yield from names("imports", imports - exports, lists_all)
    if inputs := recorded_inputs(binaries):
        yield f"inputs: {len(inputs):,} (--inputs lists them)"
