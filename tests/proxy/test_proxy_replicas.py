"""Immutable objects, which each domain that uses one makes for itself."""

import pytest
from proxying import hostile_library, program

from support import run

HEADER = """
#include <stddef.h>
typedef struct table table;
typedef struct stream stream;
typedef void *(*allocate_f)(size_t size);
typedef void (*release_f)(void *block);
table *table_new(const char *bytes, size_t size, double scale, allocate_f allocate, release_f release);
table *table_copy(const table *other);
void table_free(table *table);
stream *stream_new(void);
void stream_free(stream *stream);
int look_up(stream *stream, const table *table, int index);
"""
LIBRARY = """
#include <stdlib.h>
#include "table.h"
struct table { const char *bytes; double scale; release_f release; };
table *table_new(const char *bytes, size_t size, double scale, allocate_f allocate, release_f release) {
    table *made = allocate(sizeof *made);
    if (made) *made = (table){bytes, scale, release};
    return made;
}
table *table_copy(const table *other) { return NULL; }
void table_free(table *table) { table->release(table); }
stream *stream_new(void) { return malloc(1); }
void stream_free(stream *stream) { free(stream); }
int look_up(stream *stream, const table *table, int index) {
    return index < 0 ? *(volatile int *)8 : table->bytes[index] * table->scale;
}
"""
RULES = """
version = 1
[library]
headers = ["table.h"]
independent = true
[callbacks]
allocate_f.return = { allocates = "size" }
release_f.block = { frees = true }
[functions]
"table_new table_copy".return = { begins = true, immutable = true }
table_new.bytes = { length = "size", kept = true }
table_new.on-fault = "NULL"
table_free.table = { ends = true }
stream_new.return = { begins = true }
stream_free.stream = { ends = true }
look_up.on-fault = -1
"""
# Each letter is a step. After it the program prints its result, and how many tables there are in all domains.
HOST = """
#include <stdio.h>
#include <stdlib.h>
#include "table.h"
static int live, is_refused;
static void *allocate(size_t size) { return is_refused ? NULL : (live++, malloc(size)); }
static void release(void *block) { live--, free(block); }
int main(int count, char **words) {
    table *table = table_new((char[]){2, 4}, 2, 1.5, allocate, release);
    stream *streams[] = {stream_new(), stream_new()};
    for (char *step = words[1]; *step; step++) {
        int result = 0;
        if (*step == 'a' || *step == 'b') result = look_up(streams[*step - 'a'], table, 1);
        if (*step == 'A' || *step == 'B') stream_free(streams[*step - 'A']);
        if (*step == 'n') streams[0] = stream_new();
        if (*step == 'T') table_free(table);
        if (*step == '!') result = look_up(streams[0], table, -1);
        if (*step == 'r') is_refused = !is_refused;
        printf("%d/%d ", result, live);
    }
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    files = {"table.h": HEADER, "table.c": LIBRARY, "table.toml": RULES, "host.c": HOST}
    for name, text in files.items():
        (folder / name).write_text(text)
    hostile_library(folder, "libtable.so", folder / "table.c")
    return folder


@pytest.fixture(scope="module")
def steps(folder, new_proxies):
    proxies = new_proxies().add(folder / "libtable.so", "--marshalling", folder / "table.toml")
    host = program(folder / "host", folder / "host.c", folder / "libtable.so")
    return lambda letters: proxies.run(host, letters)


def test_each_stream_has_one_replica_until_it_ends(steps):
    assert steps("aabAnaABT").stdout == "6/2 6/2 6/3 0/2 0/2 6/3 0/2 0/1 0/0 "


def test_replicas_end_with_the_original(steps):
    assert steps("abTAB").stdout == "6/2 6/3 0/0 0/0 0/0 "


def test_a_fault_ends_only_one_streams_replica(steps):
    # The program's allocator never sees a failed domain's block freed.
    done = steps("ab!abAnaABT")
    assert done.stdout == "6/2 6/3 -1/3 -1/3 6/3 0/3 0/3 6/4 0/3 0/2 0/1 "
    assert done.stderr.count("has failed") == 1


def test_a_call_fails_if_its_replica_cannot_be_made(steps):
    done = steps("rarbABT")
    assert done.stdout == "0/1 -1/1 0/1 6/2 0/2 0/1 0/0 "
    assert "could not make a replica" in done.stderr


def test_only_plain_input_can_be_remembered(folder):
    listed = run(
        "sfi-proxy", folder / "libtable.so", "--marshalling", folder / "table.toml", "--list"
    )
    assert listed.stdout == "table_copy: other: what is `immutable` is made only from plain input\n"


def test_a_length_that_needs_the_programs_memory_cannot_be_remembered(tmp_path):
    header = "struct key; struct key *key_new(const char *name, const void *bytes); void key_free(struct key *key);"
    (tmp_path / "key.h").write_text(header)
    (tmp_path / "key.c").write_text("void key_new(void) {} void key_free(void) {}")
    (tmp_path / "key.toml").write_text("""
        version = 1
        [functions]
        key_new.name = { string = true }
        key_new.bytes = { length = "count(name)" }
        key_new.return = { begins = true, immutable = true }
        key_free.key = { ends = true }
    """)
    run("gcc", "-shared", "-fPIC", "-o", "libkey.so", "key.c", cwd=tmp_path)
    options = ["--header", "key.h", "--marshalling", "key.toml", "--list"]
    listed = run("sfi-proxy", "./libkey.so", *options, cwd=tmp_path)
    assert listed.stdout == "key_new: bytes: what is `immutable` is made only from plain input\n"
