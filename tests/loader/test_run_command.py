"""sfi-run."""

import shlex

import pytest

from support import (
    GUEST,
    build_module,
    compile_file,
    link_module,
    link_native,
    run,
    run_module,
    run_native,
)
from support.tools import cpu_features

PROGRAM = r"""
#include <cpuid.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void *nothing(void *unused) { return unused; }

int main(int argc, char **argv, char **environment) {
  pthread_t thread;
  unsigned a, b, c, d;
  switch (argv[1][0]) {
    case 'a':
      while (*++argv) puts(*argv);
      while (*environment) puts(*environment++);
      return getchar();
    case 'c':
      __cpuid_count(atoi(argv[2]), 0, a, b, c, d);
      return printf("%u %u %u %u", a, b, c, d) < 0;
    case 'f': return !fopen(argv[2], argv[3]);
    case 'l': for (;;) getchar();
    case 'm': return printf("%p", malloc(atol(argv[2]))) < 0;
    case 't': return puts(strerror(pthread_create(&thread, NULL, nothing, NULL))) < 0;
    case 'x': return *(char *)mmap(0, 1, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    case 'y': for (;;) puts("y");
  }
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_module(tmp_path_factory.mktemp("run") / "program.c", PROGRAM, flags=("-O1", "-g"))


def test_posix_as_natively(tmp_path):
    compiled = compile_file(GUEST / "posix.c", tmp_path / "posix.o", "-O1")
    native = run_native(link_native(tmp_path / "native", compiled), cwd=tmp_path, status=3)
    module = link_module(tmp_path / "posix.sfi", compiled)
    assert (
        run_module(module, options=["--dir", "."], cwd=tmp_path, status=3).stdout == native.stdout
    )


def test_arguments_environment_input_and_status(program):
    options = ["--env", "A=0", "--env", "B=x=y", "--env", "A=1"]
    done = run_module(program, "a", "--trace", "", "-h", options=options, stdin="*", status=42)
    assert done.stdout.split("\n") == ["a", "--trace", "", "-h", "B=x=y", "A=1", ""]


def test_options_after_the_module_are_the_program_s(program):
    assert run_module(program, "--help").stdout == ""


def test_directories(program, tmp_path):
    file = tmp_path / "file"
    run_module(program, "f", file, "w", status=1)
    run_module(program, "f", file, "w", options=["--dir", f"{tmp_path}:ro"], status=1)
    run_module(program, "f", file, "w", options=["--dir", tmp_path])
    run_module(program, "f", file, "r", options=["--dir", f"{tmp_path}:ro"])


def test_the_memory_limit(program):
    assert run_module(program, "m", 20 << 20, options=["--memory", "16M"]).stdout == "(nil)"
    assert run_module(program, "m", 2 << 30).stdout != "(nil)"


def test_the_time_limit(program):
    assert "time limit" in run_module(program, "l", options=["--timeout", "0.2"], status=124).stderr


def test_threads_fail_and_the_trace_says_why(program):
    done = run_module(program, "t", options=["--trace"])
    assert done.stdout == "Resource temporarily unavailable\n"
    assert "EAGAIN (the module was not built with --threads)" in done.stderr


def test_a_fault_after_asking_for_executable_memory_says_so(program):
    report = run_module(program, "x", status=139).stderr.splitlines()[0]
    assert "read at 0x" in report
    assert "in main+0x" in report
    assert "program.c:" in report
    assert "making code at run time is not possible" in report


def test_a_closed_pipe_ends_it_quietly(program):
    script = f"sfi-run {shlex.quote(str(program))} y | head -n1; echo ${{PIPESTATUS[0]}}"
    done = run("bash", "-c", script)
    assert (done.stdout, done.stderr) == ("y\n141\n", "")


def test_cpuid_shows_vectors_and_hides_the_rest(program):
    def leaf(number):
        return [int(word) for word in run_module(program, "c", number).stdout.split()]

    _, ebx, ecx, _ = leaf(1)
    assert (ebx >> 24, ecx >> 27 & 1, leaf(11)[3]) == (0, 1, 0)
    _, ebx, ecx, edx = leaf(7)
    assert (ebx >> 5 & 1, ebx >> 16 & 1) == ("avx2" in cpu_features(), "avx512f" in cpu_features())
    # FSGSBASE, HLE and RTM; PKU, OSPKE, WAITPKG, CET, RDPID and MOVDIR64B; AMX.
    assert (ebx & 0x811, ecx & 0x104000B8, edx & 0x3400000) == (0, 0, 0)


@pytest.mark.parametrize("alignment", [1, 64, 4096, 65536])
def test_the_thread_pointer_lands_whatever_the_thread_local_data(alignment, tmp_path):
    text = f"""
        __thread char data[100001] __attribute__((aligned({alignment}))) = {{5}};
        int main(void) {{ char *volatile at = data; return *at + (long)at % {alignment}; }}
    """
    run_module(build_module(tmp_path / "tls.c", text), status=5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--memory", "lots"], "64M"),
        (["--memory", "1K"], "memory limit"),
        (["--timeout", "0"], "positive"),
        (["--timeout", "nan"], "positive"),
        (["--dir", "/no/such"], "/no/such"),
        (["--dir", "/proc"], "procfs"),
        (["--env", "A"], "K=V"),
        (["--env", "GLIBC_TUNABLES=x"], "GLIBC_TUNABLES"),
        (["--unknown"], "--unknown"),
    ],
)
def test_bad_options(program, options, words):
    assert words in run_module(program, "a", options=options, status=125).stderr


def test_a_library_cannot_be_run(guest_path):
    assert "no `main`" in run_module(guest_path, status=125).stderr
