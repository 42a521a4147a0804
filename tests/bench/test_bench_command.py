"""sfi-bench as a user runs it. Nothing here depends on how long anything takes."""

import json
import os
import re
import sys

import pytest

from sfi_bench import hosting, plots, tables, threads
from sfi_bench.build_dir import BuildDir
from sfi_bench.suite import choose_libraries
from sfi_bench.tooling import Tools
from support import compile_text, refusal, run

QUICK = ["--rounds=2", "--milliseconds=1", "--policies=sandbox"]
PNG = b"\x89PNG"


def bench(folder, *arguments):
    done = run("sfi-bench", *QUICK, *arguments, cwd=folder)
    return done.stdout, json.loads((folder / "sfi-bench-results/results.json").read_text())


def test_suite(tmp_path):
    chosen = ["-k", "zlib.de*", "--sizes=small", "--policies=sandbox,match-writes"]
    table, results = bench(tmp_path, *chosen, "--work=kept")
    [row] = results["suite"]["rows"]
    assert (row["program"], row["kernel"], row["size"]) == ("zlib", "decompress", "small")
    assert list(row["ratios"]) == ["control", "sandbox", "match-writes"]
    least = {side: min(times) for side, times in row["nanoseconds"].items()}
    assert row["ratios"]["sandbox"]["value"] == pytest.approx(least["sandbox"] / least["native"])
    assert results["suite"]["code_growth"]["zlib"]["sandbox"] > 1
    assert "zlib.decompress small" in table
    assert (tmp_path / "sfi-bench-results/suite.png").read_bytes().startswith(PNG)
    run("sfi-verify", tmp_path / "kept/suite/zlib/sandbox.sfi")
    run("sfi-verify", tmp_path / "kept/suite/zlib/match-writes.sfi", status=1)


def test_plots_are_left_out_with_no_matplotlib(tmp_path):
    script = "import sys, sfi_bench.cli; sys.modules['matplotlib'] = None; sfi_bench.cli.main()"
    chosen = ["-k", "zlib.de*", "--sizes=small"]
    done = run(sys.executable, "-c", script, *QUICK, *chosen, cwd=tmp_path)
    assert "leaving out the plots: they need `pip install matplotlib`" in done.stderr
    assert [path.name for path in tmp_path.glob("sfi-bench-results/*")] == ["results.json"]


def test_the_side_with_a_profile(tmp_path):
    chosen = ["-k", "zlib.de*", "--sizes=small", "--policies=sandbox-profile", "--work=kept"]
    _, results = bench(tmp_path, *chosen)
    assert list(results["suite"]["geometric_mean"]) == ["control", "sandbox-profile"]
    symbols = run("objdump", "--syms", tmp_path / "kept/suite/zlib/sandbox-profile.sfi").stdout
    assert any(".sfi.copies" in line and "inflate_fast" in line for line in symbols.splitlines())


def test_another_installation_links_and_runs_its_own_side(tmp_path):
    tools = tmp_path / "other/bin"
    tools.mkdir(parents=True)
    for name in "sfi-link", "sfi-run":
        script = f'#!/bin/sh\necho {name} >> "{tmp_path}/used"\nexec {name} "$@"\n'
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    table, results = bench(tmp_path, "-k", "zlib.de*", "--sizes=small", "--against=other")
    assert list(results["suite"]["geometric_mean"]) == ["control", "sandbox", "sandbox@1"]
    assert results["against"] == [str(tmp_path / "other")]
    assert (tmp_path / "used").read_text().split() == ["sfi-link", *["sfi-run"] * 3]
    assert "sandbox@1" in table


def test_a_shared_object_is_compared_with_its_own_native_build(tmp_path):
    table, results = bench(
        tmp_path, "--parts=shared", "-k", "zlib.de*,libc", "--sizes=small", "--work=kept"
    )
    [row] = results["shared"]["rows"]
    assert list(row["ratios"]) == ["control", "sandbox", "shared"]
    least = {side: min(times) for side, times in row["nanoseconds"].items()}
    assert row["ratios"]["shared"]["value"] == pytest.approx(
        least["shared"] / least["native-shared"]
    )
    assert "points more" in table
    kept = tmp_path / "kept/shared/zlib"
    assert "libz.so" in run("readelf", "--dynamic", kept / "native-shared").stdout
    assert "libz.so.1:0x" in run("nm", kept / "shared.sfi").stdout


def test_threads(tmp_path):
    table, results = bench(tmp_path, "--parts=threads", "-k", "zstd,zlib")
    [row] = results["threads"]
    assert (row["title"], row["workers"]) == ("zstd.compress", threads.worker_count())
    assert list(row["one"]) == list(row["several"]) == ["native", "sandbox-threads"]
    assert f"{row['one']['native'] / row['several']['native']:.2f}" in table


ON_A_THREAD = """
#include <pthread.h>
#include <time.h>
static void *work(void *unused) {
    for (struct timespec spent = {0}; spent.tv_nsec < 5000000;) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    return unused;
}
long NAME(void) {
    pthread_t thread;
    return pthread_create(&thread, 0, work, 0) || pthread_join(thread, 0);
}
"""


@pytest.mark.parametrize(("name", "options"), [("main", []), ("own", ["--function=own"])])
def test_own_code_s_threads_are_timed(tmp_path, name, options):
    own = compile_text(tmp_path / "own.c", ON_A_THREAD, f"-DNAME={name}")
    _, results = bench(tmp_path, own, "--policies=sandbox-threads", *options)
    [row] = results["suite"]["rows"]
    assert min(map(min, row["nanoseconds"].values())) >= 4_000_000


def test_own_shared_object(tmp_path):
    own = compile_text(tmp_path / "own.c", "long seven(void) { return 7; }", "-fPIC")
    run("gcc", "-shared", "-s", "-o", tmp_path / "libown.so", own)
    _, results = bench(tmp_path, "-L.", "-lown", "--function=seven")
    assert [row["kernel"] for row in results["suite"]["rows"]] == ["seven"]


def test_every_kernel_is_listed_and_its_library_installed():
    assert len(set(run("sfi-bench", "--list").stdout.split())) >= 20
    assert [each.name for each in choose_libraries() if not each.is_installed()] == []


def test_own_function_may_print_and_share_a_name_with_the_harness(tmp_path):
    source = '#include <stdio.h>\nlong scale(void) { return printf("no newline"); }'
    run("ar", "rc", tmp_path / "libown.a", compile_text(tmp_path / "own.c", source))
    _, results = bench(tmp_path, "-L.", "-lown", "--function=scale")
    assert [row["kernel"] for row in results["suite"]["rows"]] == ["scale"]


def test_own_main_gets_its_arguments(tmp_path):
    source = "int main(int argc, char **argv) { return argc != 3 || argv[2][1] != ' '; }"
    _, results = bench(tmp_path, compile_text(tmp_path / "own.c", source), "--args=a 'b c'")
    assert [row["kernel"] for row in results["suite"]["rows"]] == ["main"]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [("return getpid();", "and native disagree"), ("_exit(3);", "ended with status 3")],
)
def test_a_wrong_run_gives_no_figure(tmp_path, body, complaint):
    own = compile_text(tmp_path / "own.c", f"#include <unistd.h>\nlong f(void) {{ {body} }}")
    assert complaint in refusal("sfi-bench", *QUICK, own, "--function=f", cwd=tmp_path)
    assert not (tmp_path / "sfi-bench-results/results.json").exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["own.o"], "nothing defines main; name what to time with --function\n"),
        (["own.o", "--function=g", "--function=h"], "nothing defines (g, h|h, g)\n"),
        (["none.o"], "sfi-link: .*none.o: No such file"),
        (["own.o", "-o", "own.c"], "own.c: File exists\n"),
        (["--parts=threads", "-k", "zlib"], "nothing was measured: none of those parts"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, complaint):
    compile_text(tmp_path / "own.c", "long f(void) { return 0; }")
    assert re.match(f"sfi-bench: {complaint}", refusal("sfi-bench", *arguments, cwd=tmp_path))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-k", "zlib,nothing"], "no kernel matches 'nothing'"),
        (["--against=nowhere"], "'nowhere' has no bin/sfi-link"),
        (["--policies=fast"], "'fast' is not one of"),
        (["--rounds=1"], "at least 2"),
        (["own.o", "--function=f();"], "not a C identifier"),
        (["--function=f"], "need objects or archives"),
    ],
)
def test_bad_options(tmp_path, arguments, complaint):
    assert complaint in run("sfi-bench", *arguments, status=2, cwd=tmp_path).stderr


def test_kept_files_are_built_again_only_when_damaged_or_an_input_changes(tmp_path):
    build_dir = BuildDir(tmp_path)
    built = build_dir.compile(build_dir.write("a.c", "int a = VALUE;"), "-DVALUE=1")
    first = built.read_bytes()
    os.utime(built, (1, 1))
    assert build_dir.compile(tmp_path / "a.c", "-DVALUE=1").stat().st_mtime == 1
    built.write_bytes(b"damaged")
    assert build_dir.compile(tmp_path / "a.c", "-DVALUE=1").read_bytes() == first
    other_flags = build_dir.compile(tmp_path / "a.c", "-DVALUE=2").read_bytes()
    other_source = build_dir.compile(
        build_dir.write("a.c", "int b = VALUE;"), "-DVALUE=2"
    ).read_bytes()
    assert len({first, other_flags, other_source}) == 3


def test_hosts(tmp_path):
    results = hosting.Hosts(BuildDir(tmp_path), with_sqlite=True).measure(1, lambda _: None)
    assert len(results.crossings) == len(hosting.CROSSINGS)
    assert [query.size for query in results.queries] == [20_000, 200_000]
    assert results.live_domains["count"] > 100
    assert tables.query_table(results.queries).row_count == 2
    plots.save(plots.break_even_figure(results, None), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_a_proxy(tmp_path):
    table, results = bench(tmp_path, "--parts=proxies")
    assert len(results["proxies"]) == 9
    assert all(row["title"] in table and row["proxy"] > 0 for row in results["proxies"])


def test_a_large_library(tmp_path):
    table, results = bench(tmp_path, "--parts=large", "--large=libz.so.1")
    sizes = results["large"]["sizes"]
    assert 0 < sizes["private memory for each domain"] < sizes["memory that its domains share"]
    assert all(timing["time"] > 0 for timing in results["large"]["timings"])
    assert "libz.so.1, with all that it needs" in table and "reset after" in table


def test_tools(tmp_path):
    tools = Tools(BuildDir(tmp_path), functions=100)
    for slow in "rewrite libc.a", "stubs for c++", "stubs for rust", "stubs for python":
        del tools.usual[slow]
    timings = tools.measure(1, lambda _: None)
    assert [timing.title for timing in timings if timing.tenfold] == list(tools.usual)
    assert tables.timing_table("tools", timings).row_count == len(timings)


def test_kernels_agree_with_native(tmp_path, request):
    kernels = "*" if request.config.getoption("--long") else "libc"
    _, results = bench(tmp_path, "-k", kernels, "--sizes=small")
    assert results["left_out"] == []
    listed = run("sfi-bench", "--list", "-k", kernels).stdout.split()
    assert [f"{row['program']}.{row['kernel']}" for row in results["suite"]["rows"]] == listed
