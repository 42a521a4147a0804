"""Lengths that are expressions or the result, in Python, C, C++ and Rust and between domains.

Each host makes the same calls, with hostile numbers from both sides, and must agree with Python's
own arithmetic on how many elements come back.
"""

import array
import itertools
import json
import random
import re
import subprocess
from types import SimpleNamespace

import pytest
from stub_tools import build_host, generate

import sfi
from support import build_module, refusal

ROOM = 64
PARAMETERS = "short *buffer, long a, unsigned long in, int c, long *at, long result, long after"
BODY = "{ *(char *)buffer = 7; if (at) *at = after; return result; }"
RULES = {
    # The capacity, and how much is filled.
    "product": ("a * in", None),
    "rows": ("(a + 7) / 8 * c", None),
    "ratio": ("in / a - c", None),
    "ahead": ("at + in", None),
    "reads": ("a", "return"),
    "pairs": ("0x10 + c", "2 * return - a"),
    "tells": ("at", "at"),
    "tells_later": ("40", "at / c"),
}
UNBOUNDED = "unbounded"
SMALL = [0, 1, 2, 3, 5, 8, 16, 40, 41]
HUGE = [-1, -2, -8, 1 << 32, (1 << 32) + 1, 1 << 62, (1 << 63) - 1, -1 << 63]


class Whole(int):
    """A number that refuses to leave the range of a length."""

    def __new__(cls, value):
        if not 0 <= value < 1 << 64:
            raise ArithmeticError
        return super().__new__(cls, value)


for _name in ("add", "radd", "sub", "mul", "rmul", "floordiv"):
    _method = getattr(int, f"__{_name}__")
    setattr(Whole, f"__{_name}__", lambda a, b, method=_method: Whole(method(a, b)))


def evaluated(text, values):
    source = re.sub(r"\b[a-z]+", lambda name: f"Whole({values[name[0]]})", text)
    try:
        return eval(source.replace("/", "//"))
    except ArithmeticError:
        return None


def expected(name, a, b, c, at, result, after, has_counter):
    """How many elements come back, or None for an error. False if the call would be the host's mistake."""
    capacity, filled = RULES.get(name, (str(ROOM), "return"))
    values = {"a": a, "in": b, "c": c, "at": at}
    if not has_counter and "at" in capacity:
        return False
    room = evaluated(capacity, values)
    if room is None or room >= 1 << 31:
        return None
    if room > ROOM:
        return False
    if filled is None:
        return room
    if "return" in filled and result < 0:
        return 0
    count = evaluated(filled, values | {"return": result, "at": after if has_counter else -1})
    return count if count is not None and count <= room else None


def cases(names):
    pick = random.Random(5)
    for index, name in enumerate(names):
        found = {False: [], True: []}
        while min(map(len, found.values())) < 40:
            a, b, c, at, result, after = (pick.choice(SMALL * 2 + HUGE) for _ in range(6))
            c = c if abs(c) < 99 else -1 << 31
            given = a, b % (1 << 64), c, at, result, after, int(pick.random() < 0.9)
            if (count := expected(name, *given)) is not False:
                found[count is None].append((name, (index, *given), count))
        yield from itertools.chain(*(each[:40] for each in found.values()))


def rule(name, capacity, filled):
    lengths = (
        f'length = "{filled}", capacity = "{capacity}"' if filled else f'length = "{capacity}"'
    )
    return f'{name}.buffer = {{ direction = "out", {lengths} }}\n{name}.at.length = 1\n'


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("lengths"), [*RULES, UNBOUNDED]
    header, bounded, every = (folder / each for each in ("sums.h", "bounded.toml", "every.toml"))
    header.write_text("".join(f"long {name}({PARAMETERS});\n" for name in names))
    source = "".join(f"long {name}({PARAMETERS}) {BODY}\n" for name in names)
    rules = "version = 1\n[functions]\n" + "".join(rule(name, *it) for name, it in RULES.items())
    bounded.write_text(rules)
    every.write_text(f'{rules}{UNBOUNDED}.buffer = {{ direction = "out", length = "return" }}\n')
    module = build_module(folder / "sums.c", source, *(f"--export={name}" for name in names))
    return SimpleNamespace(module=module, header=header, bounded=bounded, every=every)


def check(name, given, count, said):
    if count is None:
        assert re.search(rf"\b{name}: (argument )?buffer: ", said), (name, given, said)
    else:
        assert said == f"{count} {7 if count else -1}", (name, given)


@pytest.mark.parametrize("make", [list, lambda items: array.array("h", items)])
def test_python(library, make):
    lib = sfi.load(library.module, header=library.header, marshalling=library.every)
    for name, given, count in cases([*RULES, UNBOUNDED]):
        _, a, b, c, at, result, after, has_counter = given
        buffer = make([-1] * ROOM)
        try:
            getattr(lib, name)(buffer, a, b, c, [at] if has_counter else None, result, after)
            said = f"{ROOM - buffer.count(-1)} {buffer[0]}"
        except sfi.BadRange as error:
            said = str(error) if buffer.count(-1) == ROOM else "wrong"
        # The library writes one byte, even where it was given no room.
        if name in RULES and evaluated(RULES[name][0], {"a": a, "in": b, "c": c, "at": at}) == 0:
            assert "wrote outside it" in said
            continue
        check(name, given, count, said)


C_HOST = """
#include <stdio.h>
#include "sums_stubs.h"
int main(int count, char **words) {
  __typeof__(sums_product) *functions[] = {CALLS};
  sums_library library;
  if (sums_library_open(&library, words[count - 1], NULL)) return 1;
  long a, at, result, after;
  unsigned long b;
  for (int which, c, has; scanf("%d %ld %lu %d %ld %ld %ld %d", &which, &a, &b, &c, &at, &result, &after, &has) == 8;) {
    short buffer[64];
    int changed = 0;
    memset(buffer, 0xff, sizeof buffer);
    sfi_status status = functions[which](&library, buffer, a, b, c, has ? &at : NULL, result, after, NULL);
    for (int index = 0; index < 64; index++) changed += buffer[index] != -1;
    if (status == SFI_OK) printf("%d %d\\n", changed, buffer[0]);
    else puts(status == SFI_BAD_RANGE && !changed ? sfi_last_error() : "wrong");
  }
}
"""

CXX_HOST = """
#include <algorithm>
#include <iostream>
#include "sums_stubs.hpp"
int main(int count, char **words) {
  decltype(&sums::library::product) functions[] = {CALLS};
  sums::library library(words[count - 1]);
  long a, at, result, after;
  unsigned long b;
  for (int which, c, has; std::cin >> which >> a >> b >> c >> at >> result >> after >> has;) {
    sfi::tainted<std::vector<short>> buffer(std::vector<short>(64, -1));
    sfi::tainted<long> counter = at;
    auto &now = buffer.unsafe_unverified();
    try {
      if (has) (library.*functions[which])(buffer, a, b, c, counter, result, after);
      else (library.*functions[which])(buffer, a, b, c, nullptr, result, after);
      std::cout << 64 - std::count(now.begin(), now.end(), -1) << ' ' << now[0] << '\\n';
    } catch (const sfi::error &error) {
      std::cout << (error.status == SFI_BAD_RANGE && now[0] == -1 ? error.what() : "wrong") << '\\n';
    }
  }
}
"""

RUST_HOST = """
#[path = "sums_stubs.rs"]
mod sums;
use sfi_tainted::{Output, Ptr, Result, Tainted};

fn call(s: &mut sums::Sandbox, buffer: impl Output<i16>, at: impl Output<i64>, n: &[i128]) -> Result<Tainted<i64>> {
    let functions = [CALLS];
    functions[n[0] as usize](s, buffer, n[1] as i64, n[2] as u64, n[3] as i32, at, n[5] as i64, n[6] as i64)
}

fn main() -> Result<()> {
    let mut library = sums::Library::open(std::env::args().nth(1).unwrap())?;
    let s = &mut library.enter();
    for line in std::io::stdin().lines() {
        let n: Vec<i128> = line.unwrap().split(' ').map(|word| word.parse().unwrap()).collect();
        let mut buffer = Tainted::new(vec![-1; 64]);
        let outcome = match n[7] {
            0 => call(s, &mut buffer, Ptr::NULL, &n),
            _ => call(s, &mut buffer, &mut Tainted::new(n[4] as i64), &n),
        };
        let now = buffer.unverified();
        match outcome {
            Ok(_) => println!("{} {}", now.iter().filter(|&&each| each != -1).count(), now[0]),
            Err(error) if now[0] == -1 => println!("{error}"),
            Err(_) => println!("wrong"),
        }
    }
    Ok(())
}
"""

HOSTS = {
    "c": ("c", C_HOST, "sums_"),
    "c++": ("cc", CXX_HOST, "&sums::library::"),
    "rust": ("rs", RUST_HOST, "sums::"),
}


@pytest.mark.parametrize("language", HOSTS)
def test_a_compiled_host(library, language):
    (suffix, text, prefix), folder = HOSTS[language], library.module.parent
    is_c = language == "c"
    names, rules = ([*RULES], library.bounded) if is_c else ([*RULES, UNBOUNDED], library.every)
    generate(library.module, language, "--header", library.header, "--marshalling", rules)
    source = folder / f"host.{suffix}"
    source.write_text(text.replace("CALLS", ", ".join(prefix + name for name in names)))
    wanted = [*cases(names)]
    said = subprocess.check_output(
        [build_host(source, folder), library.module],
        input="".join(" ".join(map(str, given)) + "\n" for _, given, _ in wanted),
        text=True,
    )
    for case, line in zip(wanted, said.splitlines(), strict=True):
        check(*case, line)


CLIENT = f"""
long next({PARAMETERS});
short buffer[64];
long ask(long a, long b, long c, long at, long result, long after, long has) {{
  long changed = 0;
  for (int index = 0; index < 64; index++) buffer[index] = -1;
  next(buffer, a, b, c, has ? &at : 0, result, after);
  for (int index = 0; index < 64; index++) changed += buffer[index] != -1;
  return changed << 8 | (buffer[0] + 1);
}}
"""


def describe(module, header, rules):
    generate(module, "links", "--header", header, "--marshalling", rules)
    return module.with_name(f"{module.stem}_links.json").read_text()


@pytest.fixture(scope="module")
def links(library):
    return describe(library.module, library.header, library.every)


@pytest.fixture
def server(library):
    return sfi.Domain(sfi.Module(library.module))


def test_between_domains(links, server, tmp_path):
    description = sfi.Description(links)
    module = sfi.Module(build_module(tmp_path / "client.c", CLIENT, "--import=next"))
    client = sfi.Domain(module, imports={"next": sfi.constant(0)})
    for name, given, count in cases(RULES):
        client.rebind("next", description.link(server, name))
        try:
            changed, first = divmod(client.function("ask")(*given[1:]), 256)
            said = f"{changed} {first - 1}"
        except sfi.Error as error:
            said = str(error)
            client.reset()
        check(name, given, count, said)
    with pytest.raises(sfi.Error, match="`unbounded`: buffer: it needs a `capacity`"):
        description.link(server, UNBOUNDED)


def test_c_asks_for_a_capacity(library, tmp_path):
    options = ["--header", library.header, "--marshalling", library.every, "-o", tmp_path]
    said = refusal("sfi-stubs", library.module, "--lang=c", *options)
    assert "functions.unbounded.buffer: " in said and "must give its `capacity`" in said


@pytest.mark.parametrize(
    ("key", "count"),
    [
        ("count", {"result": {"at": 0, "size": 8, "signed": True}}),
        ("count", ["+", {"fixed": 1}, {"word": {"at": 99, "size": 8, "signed": True}}]),
        ("count", ["%", {"fixed": 1}, {"fixed": 1}]),
        ("filled", ["*", {"result": {"at": 0, "size": 9, "signed": True}}, {"fixed": 1}]),
        ("filled", {"field": {"at": 0, "size": 8, "signed": True}}),
        ("filled", {"behind": {"at": 1, "size": 8, "signed": True}}),
        ("filled", "DEEP"),
    ],
)
def test_a_damaged_length_is_refused(links, server, key, count):
    described = json.loads(links)
    [buffer] = (it for it in described["functions"]["reads"]["pointers"] if it["name"] == "buffer")
    buffer["passes"]["buffer"][key] = count
    deep = '["+",{"fixed":1},' * 100_000 + '{"fixed":1}' + "]" * 100_000
    text = json.dumps(described).replace('"DEEP"', deep)
    with pytest.raises(sfi.Error, match=r"is damaged|not a description"):
        sfi.Description(text).link(server, "reads")


PICTURES = """
struct plane { unsigned char *pixels; int width, height; };
struct picture { int width; struct plane luma; };
long brightness(const struct picture *it);
const char *stars(int rows, int columns);
"""


def test_fields_and_results_between_domains(tmp_path):
    (header := tmp_path / "pictures.h").write_text(PICTURES)
    (rules := tmp_path / "pictures.toml").write_text(
        "version = 1\nstructs.plane.pixels = { direction = 'in', length = 'width * height' }\n"
        "functions.stars.return.length = 'rows * (columns + 1)'\n"
    )
    served = """
    long brightness(const struct picture *it) { return it->luma.pixels[5]; }
    const char *stars(int rows, int columns) { return "**\\n**\\nsecret"; }"""
    module = build_module(tmp_path / "server.c", PICTURES + served)
    description = sfi.Description(describe(module, header, rules))
    server = sfi.Domain(sfi.Module(module))
    asking = """
    long ask(int width, int height) {
      return brightness(&(struct picture){1, {(unsigned char[]){1, 2, 3, 4, 5, 6}, width, height}});
    }
    long count(int rows, int columns) { return __builtin_strlen(stars(rows, columns)); }"""
    imports = {name: description.link(server, name) for name in ("brightness", "stars")}
    linking = (f"--import={name}" for name in imports)
    module = build_module(tmp_path / "client.c", PICTURES + asking, *linking)
    client = sfi.Domain(sfi.Module(module), imports=imports)
    assert (client.function("ask")(3, 2), client.function("count")(2, 2)) == (6, 6)
    for function, where in [("ask", "brightness: it: luma.pixels"), ("count", "stars: its result")]:
        with pytest.raises(sfi.Error, match=f"{where}: its length is negative"):
            client.function(function)(-3, -2)
        client.reset()
