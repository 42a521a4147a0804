"""Random libraries that keep, advance, alias and return pointers, driven alike through ctypes and `sfi.load`.

Each pointer travels with its length, and the libraries stay within that. After every call, every object of
the host's must be the same on both sides.
"""

import array
import ctypes
import random
from dataclasses import dataclass

import numpy as np
import pytest

import sfi
from support import compile_text, run

SLOTS, FUNCTIONS = 4, 24
SIZES = [1, 8, 24, 100, 4096, 5000, 70_000, 400_000]

PRELUDE = """
#include <stddef.h>
typedef unsigned char byte;
typedef struct { byte *next; long left; } stream;
typedef long (*visitor)(byte *at, long size);
"""
STATE = f"""
static struct {{ byte *at; long size; }} slots[{SLOTS}];
static struct {{ const byte *at; long size; }} inputs[{SLOTS}];
static long *counter;
static stream *kept_stream;
static unsigned long mix;
static long within(long size) {{ return (mix = mix * 6364136223846793005 + 1) / 7 % size; }}
void forget(void) {{
  for (int i = 0; i < {SLOTS}; i++) slots[i].size = inputs[i].size = 0;
  counter = 0, kept_stream = 0;
}}
"""

# Each kind of parameter, with the statements that may use it. A and B are slots.
PARAMETERS = {
    "buffer": (
        "byte *P, long P_size",
        [
            "slots[A].at = P, slots[A].size = P_size;",
            "P[within(P_size)] += mix;",
            "for (long i = within(P_size); i < P_size; i += 1 + mix % 3) P[i] = mix + i;",
            "mix += P[within(P_size)];",
            "if (slots[A].size) mix += P >= slots[A].at && P < slots[A].at + slots[A].size ? P - slots[A].at : 0;",
        ],
    ),
    "input": (
        "const byte *P, long P_size",
        ["inputs[A].at = P, inputs[A].size = P_size;", "mix += P[within(P_size)];"],
    ),
    "number": ("long *P", ["counter = P;", "*P += within(100);", "mix += *P;"]),
    "cursor": (
        "byte **P, long *P_left",
        [
            "if (*P_left > 1) *(*P)++ = mix, --*P_left;",
            "if (slots[A].size) *P = slots[A].at, *P_left = slots[A].size;",
            "slots[A].at = *P, slots[A].size = *P_left;",
        ],
    ),
    "stream": (
        "stream *P",
        ["kept_stream = P;", "slots[A].at = P->next, slots[A].size = P->left;"],
    ),
    "visitor": ("visitor P", ["if (slots[A].size) mix += P(slots[A].at, slots[A].size);"]),
}
STATEMENTS = [
    "if (slots[A].size) slots[A].at[within(slots[A].size)] ^= mix;",
    "if (slots[A].size) mix += slots[A].at[within(slots[A].size)];",
    "if (inputs[A].size) mix += inputs[A].at[within(inputs[A].size)];",
    "for (long i = 0; i < slots[A].size && i < inputs[B].size; i++) slots[A].at[i] = inputs[B].at[i] + 1;",
    "for (long i = slots[A].size; i--;) mix += slots[A].at[i] * i;",
    "if (slots[A].size) { long step = within(slots[A].size); slots[A].at += step, slots[A].size -= step; }",
    "slots[A] = slots[B];",
    "inputs[A].at = slots[B].at, inputs[A].size = slots[B].size;",
    "if (counter) mix += *counter, *counter = within(1000);",
    "if (kept_stream && kept_stream->left > 1) *kept_stream->next++ += mix, kept_stream->left--;",
]


def make_library(rng):
    """The header, the source, and each function's kinds of parameter."""
    header, source, functions = [PRELUDE, "void forget(void);"], [PRELUDE, STATE], {}
    for number in range(FUNCTIONS):
        kinds = functions[f"f{number}"] = rng.choices([*PARAMETERS], k=rng.randrange(4))
        declared, body = [], rng.choices(STATEMENTS, k=rng.randrange(4))
        for index, kind in enumerate(kinds):
            declaration, uses = PARAMETERS[kind]
            declared.append(declaration.replace("P", f"p{index}"))
            body += [
                each.replace("P", f"p{index}") for each in rng.sample(uses, 1 + len(uses) // 3)
            ]
        rng.shuffle(body)
        body.append("*hash = mix >> 1, *size = slots[A].size; return *size ? slots[A].at : 0;")
        head = f"byte *f{number}({', '.join([*declared, 'long *hash', 'long *size'])})"
        header.append(f"{head};")
        for index, line in enumerate(body):
            for slot in "AB":
                line = line.replace(f"[{slot}]", f"[{rng.randrange(SLOTS)}]")
            body[index] = line
        source.append("\n  ".join([f"{head} {{", *body, "}"]))
    return "\n".join(header), "\n".join(source), functions


def make_object(kind, content):
    match kind:
        case "bytearray":
            return bytearray(content)
        case "numpy":
            return np.frombuffer(content, np.uint8).copy()
        case "array":
            return array.array("B", content)
    return (ctypes.c_ubyte * len(content)).from_buffer_copy(content)


def part_of(whole, start, end):
    if (start, end) == (0, len(whole)):
        return whole
    return (
        whole[start:end]
        if isinstance(whole, np.ndarray)
        else memoryview(whole).cast("B")[start:end]
    )


class Stream(ctypes.Structure):
    _fields_ = (("next", ctypes.c_void_p), ("left", ctypes.c_long))


class Native:
    """Spells each thing as a user of ctypes would."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))

    def call(self, name, arguments):
        function = getattr(self.library, name)
        function.restype = ctypes.c_void_p
        address = function(*[ctypes.c_long(it) if isinstance(it, int) else it for it in arguments])
        return ctypes.c_void_p(address) if address else None

    def pointer(self, part):
        return ctypes.c_void_p(np.frombuffer(part, np.uint8).ctypes.data)

    def number(self, value):
        return (ctypes.c_long * 1)(value)

    def cursor(self, pointer):
        return (ctypes.c_void_p * 1)(pointer)

    def stream(self):
        return ctypes.pointer(Stream())

    def fields(self, stream):
        return stream.contents

    def visitor(self, visit):
        wrap = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_long)
        return wrap(lambda at, size: visit(ctypes.c_void_p(at), size))

    def read(self, pointer, size):
        return ctypes.string_at(pointer, size)

    def write(self, pointer, data):
        ctypes.memmove(pointer, data, len(data))


class Sandboxed:
    def __init__(self, library):
        self.library = library

    def call(self, name, arguments):
        return getattr(self.library, name)(*arguments)

    def pointer(self, part):
        return part

    def number(self, value):
        return [value]

    def cursor(self, pointer):
        return [pointer]

    def stream(self):
        return self.library.stream()

    def fields(self, stream):
        return stream

    def visitor(self, visit):
        return visit

    def read(self, pointer, size):
        return pointer.read(size)

    def write(self, pointer, data):
        pointer.write(data)


@dataclass
class Driver:
    """Both sides make the same choices, as each has a generator with the same seed."""

    side: Native | Sandboxed
    rng: random.Random
    functions: dict

    def start_afresh(self):
        rng, side = self.rng, self.side
        side.call("forget", [])
        kinds = rng.choices(["bytearray", "numpy", "array", "ctypes"], k=5)
        self.objects = [make_object(kind, rng.randbytes(rng.choice(SIZES))) for kind in kinds]
        self.constants = [rng.randbytes(rng.choice(SIZES)) for _ in range(3)]
        self.numbers = [side.number(rng.randrange(99)) for _ in range(3)]
        self.returned, self.seen = [], []
        self.cursors = [self.new_cursor() for _ in range(2)]
        self.stream = side.stream()
        self.aim_stream()

    def span(self, choices):
        whole = self.rng.choice(choices)
        start = self.rng.choice([0, self.rng.randrange(len(whole))])
        end = self.rng.choice([len(whole), self.rng.randrange(start, len(whole)) + 1])
        return self.side.pointer(part_of(whole, start, end)), end - start

    def writable(self):
        is_returned = self.returned and self.rng.random() < 0.3
        return self.rng.choice(self.returned) if is_returned else self.span(self.objects)

    def new_cursor(self):
        pointer, size = self.writable()
        return self.side.cursor(pointer), self.side.number(size)

    def aim_stream(self):
        fields = self.side.fields(self.stream)
        fields.next, fields.left = self.writable()

    def change_something(self):
        rng = self.rng
        match rng.randrange(6):
            case 0 | 1:
                view = memoryview(rng.choice(self.objects)).cast("B")
                start = rng.randrange(len(view))
                view[start : start + 3000] = rng.randbytes(len(view[start : start + 3000]))
            case 2:
                rng.choice(self.numbers)[0] = rng.randrange(999)
            case 3 if self.returned:
                pointer, size = rng.choice(self.returned)
                self.side.write(pointer, rng.randbytes(min(size, 5)))
            case 4:
                self.cursors[rng.randrange(2)] = self.new_cursor()
            case 5:
                self.aim_stream()

    def visit(self, pointer, size):
        self.seen.append((self.side.read(pointer, min(size, 50)), self.state()))
        view = memoryview(self.rng.choice(self.objects)).cast("B")
        view[self.rng.randrange(len(view))] = self.rng.randrange(256)
        self.side.write(pointer, self.rng.randbytes(1))
        return size

    def arguments(self, kind):
        match kind:
            case "buffer":
                return self.writable()
            case "input":
                return self.span(self.objects + self.constants)
            case "number":
                return [self.rng.choice(self.numbers)]
            case "cursor":
                return self.rng.choice(self.cursors)
            case "stream":
                return [self.stream]
        return [self.side.visitor(self.visit)]

    def state(self):
        lefts = [left[0] for _, left in self.cursors] + [self.side.fields(self.stream).left]
        return [*map(bytes, self.objects)], [each[0] for each in self.numbers], lefts

    def step(self):
        rng, side = self.rng, self.side
        while rng.random() < 0.5:
            self.change_something()
        name, hash, size = rng.choice([*self.functions]), side.number(0), side.number(0)
        given = [each for kind in self.functions[name] for each in self.arguments(kind)]
        self.seen.clear()
        if (pointer := side.call(name, [*given, hash, size])) is not None:
            self.returned = [*self.returned[-3:], (pointer, size[0])]
        behind = [side.read(pointer, min(size, 50)) for pointer, size in self.returned]
        return name, hash[0], behind, self.state(), self.seen


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("long") else 4))


def test_both_sides_agree_after_every_call(seed, tmp_path):
    header_text, source, functions = make_library(random.Random(seed))
    (header := tmp_path / "random.h").write_text(header_text)
    compiled = compile_text(tmp_path / "random.c", source, "-O1", "-fPIC")
    run("gcc", "-shared", compiled, "-o", tmp_path / "random.so")
    library = sfi.load(compiled, header=header, threads=seed % 4 == 3)
    sides = Native(tmp_path / "random.so"), Sandboxed(library)
    native, sandboxed = (Driver(side, random.Random(seed), functions) for side in sides)
    for turn in range(2000):
        if turn % 200 == 0:
            native.start_afresh(), sandboxed.start_afresh()
        expected = native.step()
        if sandboxed.step() != expected:
            pytest.fail(f"call {turn}, of {expected[0]}, differs")
