"""Random C types and signatures, with values for them."""

import random
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scalar:
    c: str
    rust: str
    bits: int
    signed: bool = True
    floating: bool = False


@dataclass(frozen=True)
class Array:
    element: object
    count: int


@dataclass(eq=False)
class Record:
    c: str
    kind: str
    fields: list = field(default_factory=list)  # name, type, width
    attributes: str = ""
    native: str = ""


INTEGERS = [
    Scalar(
        f"{'' if signed else 'unsigned '}{name}", f"{'i' if signed else 'u'}{bits}", bits, signed
    )
    for name, bits in (("char", 8), ("short", 16), ("int", 32), ("long", 64))
    for signed in (True, False)
]
FLOAT, DOUBLE = (
    Scalar("float", "f32", 32, floating=True),
    Scalar("double", "f64", 64, floating=True),
)
LONG_DOUBLE = Scalar("long double", "LongDouble", 128, floating=True)
RARE = [LONG_DOUBLE, Scalar("__int128_t", "i128", 128), Scalar("bool", "bool", 1, False)]
ENUM = Scalar("enum colour", "i32", 32)
BUILT_IN = [
    Record(
        f"complex_{it.c.replace(' ', '_')}",
        "complex",
        [("real", it, 0), ("imag", it, 0)],
        native=f"_Complex {it.c}",
    )
    for it in (FLOAT, DOUBLE, LONG_DOUBLE)
] + [
    Record(f"vector_{n}_float", "vector", [("lanes", Array(FLOAT, n), 0)], native=f"floats{n}")
    for n in (2, 4)
]


@dataclass
class Signature:
    number: int
    result: object
    types: list
    fixed: int
    arguments: list
    returned: object

    @property
    def is_variadic(self):
        return self.fixed < len(self.types)


class Case:
    def __init__(self, seed, count):
        self.random = random.Random(seed)
        self.records = []
        for number in range(count):
            self.records.append(self.record(number))
        self.signatures = [self.signature(number) for number in range(count)]
        # Misaligned bit-fields, some of which send their record to memory.
        for kind, width in (("union", 34), ("union", 7), ("struct", 16), ("struct", 17)):
            inner = Record(f"inner{width}", kind, [("f0", INTEGERS[6], width)])
            outer = Record(
                f"outer{width}", "struct", [("f0", INTEGERS[0], 0), ("f1", inner, 0)], "packed"
            )
            self.add(inner, outer)
        # Only the first element of an array has to be aligned.
        odd = Record("odd", "struct", [("f0", FLOAT, 0), ("f1", INTEGERS[0], 0)], "packed")
        self.add(odd, Record("odds", "struct", [("f0", Array(odd, 3), 0)]))

    def add(self, inner, outer):
        self.records += [inner, outer]
        values = [self.value(outer)], self.value(outer)
        self.signatures.append(Signature(len(self.signatures), outer, [outer], 1, *values))

    def type(self, records, depth):
        pick = self.random
        small = [each for each in self.records if len([*leaves(each, self.value(each))]) <= depth]
        pools = [INTEGERS, [FLOAT, DOUBLE], [*RARE, ENUM], BUILT_IN, small or INTEGERS]
        return pick.choice(pick.choices(pools, [4, 5, 1, 1, records])[0])

    def record(self, number):
        pick = self.random
        record = Record(f"record{number}", pick.choice(["struct"] * 3 + ["union"]))
        record.attributes = pick.choice([""] * 7 + ["packed", "aligned(16)"])
        for index in range(pick.choice([1, 2, 2, 2, 3, 3, 5])):
            type, width = self.type(2, 3), 0
            if record.attributes == "packed":
                type = pick.choice([*INTEGERS, FLOAT, DOUBLE])
            if type in INTEGERS and pick.random() < 0.4:
                width = pick.randint(1, type.bits)
            elif pick.random() < 0.2 and type is not RARE[2]:
                type = Array(type, pick.randint(1, 3))
            record.fields.append((f"f{index}", type, width))
        return record

    def value(self, type, width=0):
        if isinstance(type, Array):
            return [self.value(type.element) for _ in range(type.count)]
        if isinstance(type, Record):
            used = [self.random.choice(type.fields)] if type.kind == "union" else type.fields
            return {name: self.value(member, bits) for name, member, bits in used}
        if type.floating:
            return self.random.randint(-40000, 40000) / 4
        bits = min(width or type.bits, 100)
        return self.random.getrandbits(bits) - (type.signed << bits - 1)

    def signature(self, number):
        pick = self.random
        types = [self.type(6, 8) for _ in range(pick.choice([0, 1, 3, 6, 9, 14, 20]))]
        fixed = len(types)
        if fixed > 1 and pick.random() < 0.3:
            fixed = pick.randint(1, fixed - 1)
            types[fixed - 1 :] = [
                it if isinstance(it, Record) or it.bits > 32 else INTEGERS[4]
                for it in types[fixed - 1 :]
            ]
        result = (BUILT_IN + RARE)[number] if number < 8 else self.type(16, 8)
        return Signature(
            number, result, types, fixed, [*map(self.value, types)], self.value(result)
        )


def leaves(type, value, path=()):
    """Each number in a value, after its path: indexes, and (record, name, width) for fields."""
    if isinstance(type, Array):
        for index, each in enumerate(value):
            yield from leaves(type.element, each, (*path, index))
    elif isinstance(type, Record):
        for name, member, width in type.fields:
            if name in value:
                yield from leaves(member, value[name], (*path, (type, name, width)))
    else:
        yield path, type, value
