"""examples/postgres, in a real server."""

import importlib
import re
import subprocess
import time
from contextlib import contextmanager

import pytest

from support import HANG_SECONDS, ROOT, build_module, run

EXAMPLE = ROOT / "examples/postgres"
SQUARE = "'(0,0),(0,2),(2,2),(2,0)'"
FAULTY = """\
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include "overlap.h"
#define FUNCTION(name) bool name(struct polygon *a, struct polygon *b)
FUNCTION(wild) { return *(volatile int *)16 = 1; }
FUNCTION(divides) { return 100 / (a->count - b->count) > 3; }
FUNCTION(aborts) { abort(); }
FUNCTION(exits) { exit(0); }
FUNCTION(recurses) { volatile char frame[99]; return recurses(a, b) + frame[0]; }
FUNCTION(loops) { for (;;) {} }
FUNCTION(sleeps) { return sleep(1000); }
FUNCTION(chatters) { for (;;) getppid(); }
FUNCTION(unmaps) { return munmap((void *)((long)a & -4096), 4096) == 0; }
FUNCTION(is_first_call) { static int calls; return b->count == 3 ? wild(a, b) : calls++ == 0; }
"""
CRASHES = {
    "wild": r"wild access: write at .* in wild\+0x\w+ \(.*faulty.c:6\)",
    "divides": "division by zero",
    "aborts": "abort",
    "exits": "exit with status 0",
    "recurses": "stack overflow",
}
ENDLESS = ["loops", "sleeps", "chatters", "loops_at_start"]
# What PL/Perl does when it starts.
TAKES_SIGFPE = """\
#include "postgres.h"
#include <signal.h>
#include "fmgr.h"
#include "tcop/tcopprot.h"
PG_MODULE_MAGIC;
void _PG_init(void) { pqsignal(SIGFPE, FloatExceptionHandler); }
"""


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield importlib.import_module


def define(name, source):
    return (
        f"CREATE FUNCTION {name}(polygon, polygon) RETURNS boolean"
        f" AS '{source}' LANGUAGE plsfi STRICT PARALLEL SAFE;"
    )


@pytest.fixture(scope="module")
def server(example):
    with example("server").temporary_server() as server:
        faulty = build_module(server.folder / "faulty.c", FAULTY, flags=["-g", f"-I{EXAMPLE}"])
        text = "__attribute__((constructor)) void start(void) { for (;;) {} }"
        stuck = build_module(server.folder / "stuck.c", text)
        for module in faulty, stuck:
            module.chmod(0o644)
        for name in re.findall(r"^FUNCTION\((\w+)", FAULTY, re.MULTILINE):
            server.sql(define(name, f"{faulty}:{name}"))
        server.sql(define("loops_at_start", f"{stuck}:start"))
        yield server
        assert "terminated by signal" not in (server.folder / "log").read_text()


def call(name):
    return f"SELECT {name}({SQUARE}, {SQUARE});"


def errors_of(server, script):
    """Runs a script that goes on after errors, and checks that one backend outlives it."""
    check = f"SELECT pg_backend_pid(), overlap({SQUARE}, {SQUARE});"
    done = run(*server.psql, stdin=f"{check}\n{script}\n{check}")
    first, *_, last = done.stdout.splitlines()
    assert re.fullmatch(r"\d+\|t", first), done.stderr
    assert last == first
    return re.findall(r"ERROR: +(.*)", done.stderr)


@contextmanager
def running(server, name):
    """A client whose backend is in that function, and the backend's process id."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(server.psql, text=True, **pipes) as client:
        limit = f"SET plsfi.time_limit = '{HANG_SECONDS}s';"
        client.stdin.write(f"{limit} SELECT pg_backend_pid();\n{call(name)}\n")
        client.stdin.flush()
        backend = int(client.stdout.readline())
        state = f"SELECT query FROM pg_stat_activity WHERE pid = {backend} AND state = 'active'"
        while name not in server.sql(state):
            assert client.poll() is None
        time.sleep(0.1)
        yield client, backend


@pytest.mark.parametrize("workers", [0, 2])
def test_it_agrees_with_the_servers_own_operator(server, workers):
    schema = f"CREATE SCHEMA s{workers}; SET search_path = s{workers}, public;"
    parallel = (
        f"SET max_parallel_workers_per_gather = {workers}; SET parallel_leader_participation = off;"
        "SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0;"
    )
    # Constant and varying arguments in each place, several sites at once, and a toasted polygon.
    script = rf"""{schema}
        \set rows 2000
        \i '{EXAMPLE}/shapes.sql'
        INSERT INTO district SELECT 0, shape(point(20, 20), 9, 700);
        {parallel}
        CREATE VIEW verdict AS SELECT unnest(ARRAY[
                overlap(p.outline, d.outline), overlap(:'town', p.outline),
                overlap(p.outline, :'country'), overlap(d.outline, :'town')]) AS ours,
            unnest(ARRAY[p.outline && d.outline, :'town' && p.outline,
                p.outline && :'country', d.outline && :'town']) AS theirs
            FROM parcel p, district d WHERE p.id <= 300;
        SELECT count(*) FILTER (WHERE ours), count(*) FILTER (WHERE ours <> theirs) FROM verdict;
        EXPLAIN (ANALYZE) SELECT count(*) FROM parcel WHERE overlap(outline, :'town');
    """
    counts, plan = server.sql(script).split("\n", 1)
    overlaps, differences = map(int, counts.split("|"))
    assert overlaps > 500
    assert differences == 0
    assert ("Workers Launched: 2" in plan) == (workers == 2)


@pytest.mark.parametrize("name", CRASHES)
def test_a_crash_is_an_sql_error(server, name):
    errors = errors_of(server, call(name) * 2)
    assert len(errors) == 2
    assert all(re.search(CRASHES[name], error) for error in errors)


@pytest.mark.parametrize("name", ENDLESS)
def test_statement_timeout_and_the_time_limit_end_a_call(server, name):
    # The error ends each transaction and so its setting, which no other statement runs under.
    limits = ["statement_timeout = '200ms'", "plsfi.time_limit = '50ms'"]
    script = "".join(f"BEGIN; SET LOCAL {limit}; {call(name)} ROLLBACK;\n" for limit in limits)
    assert errors_of(server, script) == [
        "canceling statement due to statement timeout",
        "the function ran for longer than plsfi.time_limit",
    ]


def test_a_query_can_be_cancelled(server):
    with running(server, "loops") as (client, backend):
        server.sql(f"SELECT pg_cancel_backend({backend})")
        output, errors = client.communicate("SELECT pg_backend_pid();")
    assert "canceling statement due to user request" in errors
    assert int(output) == backend


def test_a_backend_can_be_terminated(server):
    with running(server, "loops") as (client, backend):
        server.sql(f"SELECT pg_terminate_backend({backend})")
        assert "due to administrator command" in client.communicate()[1]


def test_plpgsql_catches_a_fault_and_the_next_call_has_a_new_domain(server):
    script = f"""DO $$ BEGIN FOR round IN 1..20 LOOP
            ASSERT is_first_call({SQUARE}, {SQUARE}) AND NOT is_first_call({SQUARE}, {SQUARE});
            BEGIN
                PERFORM is_first_call({SQUARE}, '(0,0),(1,1),(0,1)');
                ASSERT false;
            EXCEPTION WHEN external_routine_exception THEN END;
        END LOOP; END $$;"""
    assert errors_of(server, script) == []


def test_a_function_cannot_unmap_its_arguments(server):
    assert server.sql(call("unmaps") * 2) == "f\nf"


def test_the_server_may_take_a_signal_back(server):
    source, library = server.folder / "takes.c", server.folder / "takes.so"
    source.write_text(TAKES_SIGFPE)
    headers = run("pg_config", "--includedir-server").stdout.strip()
    run("gcc", "-shared", "-fPIC", "-I", headers, source, "-o", library)
    library.chmod(0o755)
    makes_the_domain = f"SELECT divides({SQUARE}, '(0,0),(1,1),(0,1)');"
    [error] = errors_of(server, f"{makes_the_domain} LOAD '{library}'; {call('divides')}")
    assert "faulty.sfi: division by zero" in error


def test_bad_definitions_are_errors(server):
    build = server.folder / "build"
    sources = ["nothing", "/no/such.sfi:f", f"{build}/overlap.o:f", f"{build}/overlap.sfi:other"]
    script = [define(f"bad{n}", source) + call(f"bad{n}") for n, source in enumerate(sources)]
    script.append("CREATE FUNCTION odd() RETURNS int AS 'a:b' LANGUAGE plsfi; SELECT odd();")
    causes = ["PATH:FUNCTION", "No such file", "overlap.o", "other", "must be (polygon, polygon)"]
    for cause, error in zip(causes, errors_of(server, "\n".join(script)), strict=True):
        assert cause in error


def test_the_benchmark_runs(server, example, capsys):
    benchmark = example("benchmark")
    benchmark.measure(server, rows=2000, rounds=1)
    assert capsys.readouterr().out.count("%") == 2 * len(benchmark.QUERIES)
