"""Where the fields of a record are.

libclang answers for one field at a time, and each time walks all the record's fields, and all of
theirs. That is quadratic in a wide record and exponential in a deep one, so those are laid out here.
"""

from collections.abc import Sequence

from clang import cindex
from clang.cindex import Cursor

from sfi.stubs.readers.clang_library import has_attributes, is_kind, kind_of

MOST_STEPS = 100_000
"""The work that libclang may be given for one record."""
_PACKINGS = (1, 2, 4, 8, 16)


def _lay_out(fields: Sequence[Cursor], packing: int | None) -> tuple[tuple[int, ...], int, int]:
    """By System V's rules: the offsets and the end, in bits, and the alignment."""
    offsets, end, record_align = [], 0, 1
    for each in fields:
        natural = each.type.get_align()
        align = min(natural, packing or natural)
        size = max(each.type.get_size(), 0) * 8
        if not each.is_bitfield():
            start, width = end + -end % (align * 8), size
        else:
            width = each.get_bitfield_width()
            straddles = packing is None and end % (natural * 8) + width > size
            start = end + -end % (natural * 8) if straddles or not width else end
        if each.spelling or not each.is_bitfield():
            record_align = max(record_align, align)
        offsets.append(start)
        end = start + width
    return tuple(offsets), end, record_align


def deduced_offsets(struct: cindex.Type, fields: Sequence[Cursor]) -> tuple[int, ...] | None:
    """libclang does not tell of `#pragma pack`, so this tries each packing that it could be.

    None unless all that give the right size and alignment agree.
    """
    declaration = struct.get_declaration()
    attributes = [it for it in declaration.get_children() if it.kind.is_attribute()]
    is_plain = all(is_kind(it, "PACKED_ATTR", "ALIGNED_ATTR") for it in attributes)
    if not is_plain or any(map(has_attributes, fields)):
        return None
    if any(is_kind(it, "PACKED_ATTR") for it in attributes):
        return _lay_out(fields, 1)[0]
    is_aligned = any(is_kind(it, "ALIGNED_ATTR") for it in attributes)
    size, align, found = struct.get_size() * 8, struct.get_align(), set()
    for packing in (None, *_PACKINGS) if has_attributes(declaration) else (None,):
        offsets, end, own_align = _lay_out(fields, packing)
        if end + -end % (align * 8) == size and (own_align == align or is_aligned):
            found.add(offsets)
    return found.pop() if len(found) == 1 else None


class Layouts:
    def __init__(self) -> None:
        self._steps: dict[Cursor, int] = {}

    def offsets(self, record: cindex.Type, fields: Sequence[Cursor]) -> Sequence[int]:
        """In bits."""
        declaration = record.get_declaration()
        steps = self._steps[declaration] = self._count(fields)
        if is_kind(declaration, "UNION_DECL"):
            return [0] * len(fields)
        deduced = deduced_offsets(record, fields) if steps * len(fields) > MOST_STEPS else None
        return deduced or [each.get_field_offsetof() for each in fields]

    def _count(self, fields: Sequence[Cursor]) -> int:
        """The steps of one of libclang's walks."""
        steps = len(fields)
        for each in fields:
            if kind_of(type := each.type.get_canonical()) == "RECORD":
                if (declaration := type.get_declaration()) not in self._steps:
                    self._steps[declaration] = self._count([*type.get_fields()])
                steps += self._steps[declaration]
        return steps
