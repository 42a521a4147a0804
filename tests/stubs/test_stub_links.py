"""Calls from one domain to another, through what sfi-stubs describes."""

import json
import random
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from stub_tools import HERE, build_host

import sfi
from support import ROOT, build_module, refusal, run
from support.timing import timeouts


@pytest.fixture
def load_store(pair):
    header, rules = pair.source / "store.h", pair.source / "store.toml"
    return lambda path=pair.store, **options: sfi.load(
        path, header=header, marshalling=rules, **options
    )


@pytest.fixture
def load_shop(pair):
    def load(store, extra=None, **options):
        imports = store.sfi.link_all(sfi.Module(pair.shop))
        imports["extra"] = extra or sfi.constant(0)
        return sfi.load(pair.shop, header=pair.source / "shop.h", imports=imports, **options)

    return load


@pytest.fixture
def store(load_store):
    return load_store(name="server", memory_limit=16 << 20)


@pytest.fixture
def shop(load_shop, store):
    return load_shop(store, name="client", memory_limit=16 << 20)


def test_every_kind_of_argument_passes_with_no_python(shop):
    check_all, events = shop.check_all, []
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame))
    try:
        failed_line = check_all()
    finally:
        sys.setprofile(None)
    assert (failed_line, events) == (0, [])
    # Either domain would run out of memory if copies stayed behind.
    assert not any(check_all() for _ in range(20))


def test_both_sides_may_have_threads(pair):
    header, rules = pair.source / "shop.h", pair.source / "store.toml"
    store = sfi.load(
        pair.store.with_suffix(".o"),
        header=header.with_name("store.h"),
        marshalling=rules,
        threads=True,
    )
    imports = {name: getattr(store, name, max) for name in sfi.Module(pair.shop).imports}
    shop = sfi.load(pair.shop.with_suffix(".o"), header=header, imports=imports, threads=True)
    assert shop.check_all() == 0

    def work(number):
        token = shop.new_account(number)
        return [shop.pay(token, 1) + shop.pump_lying(0) for _ in range(500)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(work, range(4))] == [500, 501, 502, 503]


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (0, "sum: values: its length is negative, overflows"),
        (1, "sum: values: the 4294967296 bytes"),
        (2, "negate: values: .* writable"),
        (3, "length_of: text: .* zero-terminated"),
        (4, "deposit: to: .* not a live handle"),
        (5, "deposit: to: .* not a live handle"),
        (6, "where_is: pointer: it is not within a shared region"),
        (7, "stream_pump: s: in: the 1 bytes at 0x10"),
    ],
)
def test_a_bad_argument_stops_only_the_caller(shop, store, which, message):
    with pytest.raises(sfi.Error, match=f"^client could not call server: {message}"):
        shop.misuse(which)
    assert shop.sfi.domain.needs_reset and store.version() == 1
    shop.sfi.reset()
    assert shop.check_all() == 0


@pytest.mark.parametrize(("lie", "field"), [(1, "out"), (2, "out"), (3, "out"), (4, "in")])
def test_a_callee_cannot_widen_the_caller_s_buffer(shop, lie, field):
    assert shop.pump_lying(0) == 0
    with pytest.raises(sfi.Error, match=f"stream_pump: s: {field}: the callee moved it"):
        shop.pump_lying(lie)


def test_a_handle_serves_one_caller_until_either_side_is_reset(shop, store, load_shop):
    token = shop.new_account(5)
    assert shop.pay(token, 1) == 6 and token >> 32 != store.sfi.domain.base >> 32
    with pytest.raises(sfi.Error, match="not a live handle"):
        load_shop(store).pay(token, 1)
    store.sfi.reset()
    assert shop.new_account(5) != token
    with pytest.raises(sfi.Error, match="not a live handle"):
        shop.pay(token, 1)
    shop.sfi.reset()
    with pytest.raises(sfi.Fault, match="wild access"):
        shop.misuse(8)


def test_a_faulty_server_is_named_and_replaced(shop, store, load_shop, load_store, pair):
    bystander = load_shop(store)
    with pytest.raises(sfi.Fault, match=r"^server: abort") as caught:
        shop.misuse(9)
    assert caught.value.domain == "server" and not bystander.sfi.domain.needs_reset
    bystander.sfi.rebind("version", load_store(pair.newer).version)
    assert bystander.ask_version() == 2
    with pytest.raises(sfi.NeedsReset, match="could not call server"):
        bystander.new_account(1)


def test_the_caller_s_time_limit_covers_the_callee(load_shop, load_store):
    def load():
        return load_shop(load_store(name="server"), timeout=0.2)

    errors = timeouts(load, lambda shop: shop.misuse(10))
    assert any(str(error).startswith("server") for error in errors)


def test_a_function_of_integers_cannot_serve_an_import_with_pointers(shop, store):
    with pytest.raises(TypeError, match="sum passes more than integers"):
        shop.sfi.rebind("sum", store.sfi.domain.function("sum"))


def test_a_constant_may_be_the_callee_s_own_pointer(load_shop, store):
    mine, theirs = store.open_account(100), store.open_account(200)
    shop = load_shop(store, extra=sfi.with_constant(store.deposit, mine))
    assert (shop.ask_extra(5), store.deposit(mine, 0), store.deposit(theirs, 0)) == (105, 105, 200)
    for function in (store.eighth, store.spread, store.version):
        with pytest.raises((sfi.Error, TypeError), match="constant"):
            shop.sfi.rebind("extra", sfi.with_constant(function, 1))


@pytest.mark.parametrize("mode", ["sandbox", "match"])
def test_a_list_in_a_region_is_walked_with_no_copy(pair, load_shop, mode):
    store = sfi.load(
        pair.store.with_suffix(".o"),
        header=pair.source / "store.h",
        marshalling=pair.source / "store.toml",
        mode=mode,
        share={(region := sfi.Region(1 << 16)): "ro"},
    )
    shop = load_shop(store)
    head = shop.build_list(shop.sfi.cast("void *", shop.sfi.domain.share(region, "rw")), 100)
    assert shop.walk_there(head) == 5050
    region.write(region.locate(head) + 8, struct.pack("q", 0))
    assert shop.walk_there(head) == 4950


def test_a_shared_buffer_must_lie_in_what_both_sides_have(pair, tmp_path):
    (rules := tmp_path / "shared.toml").write_text(
        "version = 1\n[functions]\nnegate.values = { link = 'shared', length = 'count' }\n"
    )
    region, header = sfi.Region(8192), pair.source / "store.h"
    store = sfi.load(pair.store, header=header, marshalling=rules, share={region: "rw"})
    source = "long next(long, long); long ask(long at, long count) { return next(at, count); }"
    module = sfi.Module(build_module(tmp_path / "asker.c", source, "--import=next"))
    client = sfi.Domain(module, imports={"next": store.negate})
    region.write(4092, struct.pack("2i", 1, 2))

    def negate(grant, count):
        client.reset()
        client.lend(region, grant, lambda at: client.function("ask")(at + 4092, count), size=4096)

    negate("rw", 1)
    for grant, count in [("rw", 2), ("rw", -1), ("ro", 1)]:
        with pytest.raises(sfi.Error, match="a shared region that both sides can write"):
            negate(grant, count)
    assert struct.unpack("2i", region.read(4092, 8)) == (-1, 2)


REFUSALS = {
    "print": "it is variadic",
    "each": "visit: it is a function pointer",
    "guess": "values: it needs a `length`",
    "remember": "value: the library keeps it",
    "first_x": "points: it may be an array",
    "by_value": "given: it is passed by value, and holds pointers",
    "anything": "its result: it needs a `length`",
}


def test_what_cannot_be_marshalled_is_refused_with_its_reason(pair, store, shop, tmp_path):
    command = ["sfi-stubs", pair.store, *pair.store_options, "--lang=links", "-o", tmp_path]
    notes = run(*command).stderr
    assert json.loads((tmp_path / "store_links.json").read_text())["refused"].keys() == {*REFUSALS}
    for name, reason in REFUSALS.items():
        assert f"no stub for {name}: {reason}" in notes
        with pytest.raises(sfi.Error, match=re.escape(f"cannot call `{name}`: {reason}")):
            shop.sfi.rebind("extra", getattr(store, name))
    assert "guess: values: it needs" in refusal(*command, "--require=guess")


def test_rules_for_what_is_otherwise_refused(pair, shop, tmp_path):
    (rules := tmp_path / "more.toml").write_text(
        "version = 1\n[functions]\neach.visit.link = 'null'\nanything.return.link = 'handle'\n"
        "where_is.pointer.link = 'handle'\n"
    )
    store = sfi.load(pair.store, header=pair.source / "store.h", marshalling=rules)

    def through(function, value):
        shop.sfi.rebind("extra", function)
        return shop.ask_extra(value)

    token = through(store.anything, 0)
    assert through(store.where_is, token) == int(store.anything()) != token
    assert through(store.each, 0) == 0
    with pytest.raises(sfi.Error, match="each: visit: it must be null"):
        through(store.each, token)
    shop.sfi.reset()
    with pytest.raises(sfi.Error, match="not a live handle of this type"):
        through(store.where_is, through(store.open_account, 1))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("structs.nothing = 'handle'", "structs.nothing: no such struct"),
        ("structs.stream = 'copy'", "structs.stream: it must be a table"),
        ("structs.stream.inn = {}", "stream.inn: no such field"),
        ("structs.stream.total.length = 1", "stream.total: it is not a pointer"),
        ("structs.stream.in.length = 'out'", "`out`, is not an integer field"),
        ("structs.stream.in.advances = true", "needs another field as its `length`"),
        ("structs.stream.in = { length = 1, used_by = ['x'] }", "`used_by` names 'x'"),
        ("structs.stream.state = { link = 'private', length = 1 }", "takes no other key"),
        ("structs.stream = { in.length = 'total', total.link = 'private' }", "length is private"),
        ("functions.walk.head.link = 'private'", "`link` is one of"),
    ],
)
def test_bad_rules(pair, tmp_path, rule, message):
    (rules := tmp_path / "bad.toml").write_text(f"version = 1\n{rule}\n")
    with pytest.raises(sfi.StubError, match=re.escape(message)):
        sfi.load(pair.store, header=pair.source / "store.h", marshalling=rules)


def test_a_damaged_description_is_refused_or_harmless(pair, store, shop, request):
    text, pick, refused = type(store)._sfi_links, random.Random(1), 0
    for wrong, message in [("{", "not a description"), ('{"version":3}', "version 3")]:
        with pytest.raises(sfi.Error, match=message):
            sfi.Description(wrong)
    numbers = [*re.finditer(r"(?<=[:,\[])\d+", text)][1:]
    names = set(shop.sfi.domain.module.imports) - {"extra"}
    for found in pick.sample(numbers, len(numbers) if request.config.getoption("long") else 40):
        number = pick.choice(["0", "9", "255", "100000", str(2**64 - 1)])
        try:
            description = sfi.Description(text[: found.start()] + number + text[found.end() :])
            for name in names:
                shop.sfi.rebind(name, description.link(store.sfi.domain, name))
            shop.check_all()
        except sfi.Error:
            refused += 1
        shop.sfi.reset()
        store.sfi.reset()
    assert refused


@pytest.mark.parametrize(("language", "suffix"), [("c", "c"), ("c++", "cc"), ("rust", "rs")])
def test_a_compiled_host(pair, tmp_path, language, suffix):
    for module, options in [
        (pair.store, pair.store_options),
        (pair.shop, ["--header", pair.source / "shop.h"]),
    ]:
        run("sfi-stubs", module, *options, "--lang", language, "-o", tmp_path)
    host = build_host(HERE / f"hosts/pair_host.{suffix}", tmp_path)
    assert run(host, pair.store, pair.newer, pair.shop).stdout == "done\n"


ROUND_TRIP = """
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

// Deflates in small steps, half of them on a copy of the stream.
long squeeze(unsigned char *in, long size, unsigned char *out) {
  z_stream first, second;
  memset(&first, 0x55, sizeof first), memset(&second, 0x55, sizeof second);
  first.zalloc = NULL, first.zfree = NULL;
  if (deflateInit(&first, 6) != Z_OK) return -1;
  first.next_in = in, first.avail_in = size, first.next_out = out;
  z_stream *s = &first;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    s->avail_out = 1000;
    if ((status = deflate(s, Z_FINISH)) < 0) return -2;
    if (s == &first && s->total_out > 5000) deflateCopy(s = &second, &first), deflateEnd(&first);
  }
  return deflateEnd(s) == Z_OK && s == &second ? s->next_out - out : -3;
}
"""


def test_zlib_streams_from_another_domain(tmp_path):
    z = sfi.load("-lz", header="zlib.h")
    names = ["deflateInit_", "deflate", "deflateCopy", "deflateEnd"]
    module = build_module(tmp_path / "user.c", ROUND_TRIP, *(f"--import={it}" for it in names))
    client = sfi.Domain(sfi.Module(module), imports={name: getattr(z, name) for name in names})
    data = bytes(random.Random(3).choices(b"abcdefgh", k=200_000))
    source, packed = client.allocate(len(data)), client.allocate(len(data))
    client.write(source, data)
    size = client.function("squeeze")(source, len(data), packed)
    assert size > 0 and zlib.decompress(client.read(packed, size)) == data


def test_libpng_and_zlib_in_separate_domains_match_native(tmp_path):
    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    pick = random.Random(4)
    rows = (bytes([row % 5, *pick.choices(range(9), k=3 * 300)]) for row in range(200))
    packed = zlib.compress(b"".join(rows))
    good = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 300, 200, 8, 2, 0, 0, 0))
    good += chunk(b"IDAT", packed[:30_000]) + chunk(b"IDAT", packed[30_000:]) + chunk(b"IEND", b"")
    (image := tmp_path / "image.png").write_bytes(good)

    libraries = ["-Wl,--wrap=inflate,--wrap=crc32", "-static", "-lpng", "-lz", "-lm"]
    run("gcc", HERE / "hosts/native_png.c", *libraries, "-o", tmp_path / "native")
    example = [sys.executable, ROOT / "examples/png_two_domains.py", image]
    native, split = (
        subprocess.run(command, capture_output=True, check=True)
        for command in ([tmp_path / "native", image], example)
    )
    assert split.stdout == native.stdout and len(native.stdout) == 4 * 300 * 200
    expected, counted = (
        {name: int(count) for count, name in map(bytes.split, each.stderr.splitlines())}
        for each in (native, split)
    )
    assert expected[b"inflate"] > 200 and expected.items() <= counted.items()

    # The words are zlib's own, from a string in its domain.
    image.write_bytes(good[:33] + chunk(b"IDAT", packed[:2] + b"\xff" * 99) + chunk(b"IEND", b""))
    assert "IDAT: invalid block type" in refusal(*example)


def test_a_library_from_a_pool(store):
    pool, bases = sfi.Pool(1), set()
    with store.sfi.lease(pool, "a") as tenant:
        address = int(stale := tenant.open_account(40))
    for origin, is_same in [("a", True), ("b", False)]:
        with store.sfi.lease(pool, origin) as tenant:
            bases.add(tenant.sfi.domain.base)
            assert (int(tenant.open_account(1)) != address) == is_same
            with pytest.raises(sfi.BadRange, match="past lease"):
                tenant.deposit(stale, 1)
    assert bases == {address >> 32 << 32}
