"""Making, merging and using profiles. The differential suites show that the modules compute the same."""

import random
import re
import struct
import zlib
from contextlib import suppress

import pytest

import sfi
from support import Policy, compile_text, link_module, link_native, run, run_module, run_native

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#define APART __attribute__((noipa))
APART long fetch(long *place) {
  return *place + 1;
}
APART long left(long *place, long rounds) {
  long sum = 0;
  while (rounds--) sum += fetch(place);
  return sum;
}
APART long right(long rounds) {
  volatile long sum = 0;
  while (rounds--) sum = sum * FACTOR + rounds;
  return sum;
}
int main(int count, char **words) {
  long value = 1;
  if (words[1][0] == 'r') return printf("%ld\n", right(1000000)) < 0;
  return printf("%ld\n", left(words[1][0] == 'l' ? &value : (long *)8, 1000000)) < 0;
}
"""
HEADER_SIZE = 24


class Project:
    def __init__(self, folder, text=PROGRAM, *flags, suffix=".c", libraries=()):
        self.folder, self.text, self.flags, self.libraries = folder, text, flags, libraries
        self.source, self.module = folder / f"program{suffix}", folder / "program.sfi"
        self.compile()
        self.instrumented = link_module(folder / "counting.sfi", *self.inputs, "--instrument")

    def compile(self, factor=3):
        compiled = compile_text(self.source, self.text, "-O2", f"-DFACTOR={factor}", *self.flags)
        self.inputs = [compiled, *self.libraries]

    def train(self, name, *arguments, status=0):
        options = ["--profile-out", self.folder / name]
        run_module(self.instrumented, *arguments, options=options, status=status)
        return self.folder / name

    def link(self, *profiles):
        """Returns the warnings."""
        options = [f"--profile={profile}" for profile in profiles]
        return run("sfi-link", "-o", self.module, *self.inputs, *options).stderr

    def copied(self):
        return copied(self.module)

    def agrees(self, *arguments):
        native = run_native(link_native(self.folder / "native", *self.inputs), *arguments)
        return run_module(self.module, *arguments).stdout == native.stdout


def copied(module):
    table = run("objdump", "--syms", module).stdout
    return set(re.findall(r"F \.sfi\.copies\s+\w+\s+(\w+)", table))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_only_what_ran_is_copied_and_the_rest_still_works(project):
    assert project.link(project.train("profile", "left")) == ""
    assert project.copied() & {"left", "right"} == {"left"}
    assert project.agrees("left")
    assert project.agrees("right")


def test_runs_add_up_in_one_file_or_in_several_and_in_any_order(project):
    one, other = project.train("one", "left"), project.train("other", "right")
    project.train("both", "left")
    both = project.train("both", "right")
    assert both.read_bytes() == one.read_bytes() + other.read_bytes()
    modules = set()
    for profiles in [one, other], [other, one], [both]:
        assert project.link(*profiles) == ""
        modules.add(project.module.read_bytes())
    assert len(modules) == 1
    assert project.copied() >= {"left", "right"}


def test_a_stale_profile_says_so_and_serves_the_functions_that_are_the_same(project):
    profiles = project.train("one", "left"), project.train("other", "right")
    project.compile(factor=77777)
    warning = project.link(*profiles)
    assert re.fullmatch(r"sfi-link: warning: the profile is stale: 1 of its \d+ .*\n", warning)
    assert project.copied() & {"left", "right"} == {"left"}
    assert project.agrees("right")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: b"", "no run was saved in it"),
        (lambda good: b"text\n", "it is not a profile"),
        (lambda good: good[:12], "it is cut short"),
        (lambda good: good[:-8], "it is cut short"),
        (lambda good: good[:8] + b"\7" + good[9:], "it has version 7"),
        (lambda good: good[:16] + bytes(8) + good[24:], "it is damaged"),
        (lambda good: good[:-1] + b"\xff", "it is damaged"),
        (lambda good: good + good[:100], "only 1 run of it is used"),
        (lambda good: good + good[:101] + good, "it is damaged, so only 2 runs of it are used"),
    ],
)
def test_a_damaged_profile_says_so(damage, cause, project):
    profile = project.train("profile", "left")
    profile.write_bytes(damage(profile.read_bytes()))
    assert re.fullmatch(rf"sfi-link: warning: {profile}: .*{cause}.*\n", project.link(profile))
    assert project.agrees("left")


def test_a_run_that_was_saved_behind_half_of_another_is_used(project):
    profile = project.train("profile", "left")
    profile.write_bytes(profile.read_bytes()[:1001])
    project.train("profile", "right")
    assert "only 1 run of it is used" in project.link(profile)
    assert project.copied() & {"left", "right"} == {"right"}


def test_inspecting_tells_an_instrumented_module_from_a_profiled_one(project):
    project.link(project.train("profile", "left"))
    assert "instrumented:" in run("sfi-inspect", project.instrumented).stdout
    assert "instrumented:" not in run("sfi-inspect", project.module).stdout


def with_random_counts(profile, generator):
    """A whole run, with a right checksum, in which any counter may hold anything."""
    words = list(struct.unpack(f"<{len(profile) // 8}Q", profile))
    position = HEADER_SIZE // 8
    functions = []
    while position < len(words):
        functions.append((position + 3, words[position + 2], words[position + 1] & 0xFFFFFFFF))
        position += 3 + words[position + 2]
    for first, count, _ in functions:
        for index in range(first, first + count):
            target = 0x1100_0000 + generator.choice(functions)[2]
            large = generator.getrandbits(generator.choice([20, 29, 64]))
            words[index] = generator.choice([0, words[index], target, target, large])
    body = struct.pack(f"<{len(words)}Q", *words)[HEADER_SIZE:]
    return profile[:12] + struct.pack("<I", zlib.crc32(body)) + profile[16:HEADER_SIZE] + body


@pytest.mark.parametrize("seed", range(4))
def test_counts_that_lie_change_no_result(seed, project):
    profile = project.train("profile", "left")
    profile.write_bytes(with_random_counts(profile.read_bytes(), random.Random(seed)))
    assert project.link(profile) == ""
    assert project.agrees("left")
    assert project.agrees("right")


def test_mistakes_are_named(project, tmp_path):
    project.link()
    plain = run_module(project.module, options=["--profile-out", tmp_path / "none"], status=125)
    assert "link it with `sfi-link --instrument`" in plain.stderr
    assert not (tmp_path / "none").exists()

    other = run_module(project.instrumented, options=["--profile-out", project.source], status=125)
    assert "it is not a profile" in other.stderr
    assert project.source.read_text() == PROGRAM

    link = ["sfi-link", "-o", project.module, *project.inputs, "--profile", tmp_path / "none"]
    assert "cannot read" in run(*link, status=1).stderr
    assert "--instrument" in run(*link, "--instrument", status=2).stderr


def test_a_run_that_faults_is_saved(project):
    assert project.link(project.train("profile", "wild", status=139)) == ""


def test_a_fault_in_an_inlined_copy_has_its_frames_and_lines(tmp_path):
    project = Project(tmp_path, PROGRAM, "-g")
    project.link(project.train("profile", "left"))
    report = run_module(project.module, "wild", status=139).stderr
    frames = re.findall(r"#\d+ +\w+ (\w+)\S* \(.*program.c:(\d+)\)", report)
    assert frames == [("fetch", "6"), ("left", "10"), ("main", "21")], report


def test_a_copy_still_names_a_leaf_that_was_inlined_before_it(project):
    project.link(project.train("profile", "left"))
    report = run_module(project.module, "wild", status=139).stderr
    assert re.findall(r"#\d+ +\w+ (\w+)", report)[:3] == ["fetch", "left", "main"], report


def test_gdb_stops_in_an_inlined_copy(tmp_path):
    project = Project(tmp_path, PROGRAM, "-g")
    project.link(project.train("profile", "left"))
    for place in "fetch", "program.c:6":
        commands = ["set breakpoint pending on", f"break {place}", "run", "info symbol $pc", "bt"]
        gdb = ["gdb", "--batch", "--nx", *(f"--eval-command={each}" for each in commands)]
        output = run(*gdb, "--args", "sfi-run", project.module, "left").stdout
        assert "in section .sfi.copies" in output
        frames = re.findall(r"^#\d+ +(?:\w+ in )?(\w+) .*program.c:(\d+)", output, re.MULTILINE)
        assert frames == [("fetch", "6"), ("left", "10"), ("main", "21")], output


THROWING = r"""
#include <cstdio>
#include <stdexcept>
#define APART __attribute__((noipa))
static long undone;
struct Undo { ~Undo() { undone++; } };
APART int check(int n, int period) {
  if (n % period == 7) throw n;
  if (n % period == 9) throw std::range_error("nine");
  return n & 3;
}
APART int middle(int n, int period) {
  Undo undo;
  try { return check(n, period) + 1; } catch (const std::range_error &) { return 100; }
}
int main(int count, char **) {
  long sum = 0;
  for (int n = 10; n < 3000000; n++)
    try { sum += middle(n, count > 1 ? 100000 : 1 << 30); } catch (int thrown) { sum += thrown; }
  std::printf("%ld %ld\n", sum, undone);
}
"""


@pytest.mark.parametrize("training", [[], ["throwing"]])
def test_exceptions_pass_through_copies(training, tmp_path):
    project = Project(tmp_path, THROWING, suffix=".cc", libraries=["-lstdc++"])
    project.link(project.train("profile", *training))
    assert {"main", "_Z6middleii", "_Z5checkii"} <= project.copied()
    assert project.agrees("throwing")


ADDRESSES = r"""
#include <stdio.h>
typedef long (*function)(long);
__attribute__((noipa)) long step(long n) { return n + 1; }
__attribute__((noipa)) void *caller(void) { return __builtin_return_address(0); }
function volatile stored = step;
int main(void) {
  static void *const volatile labels[] = {&&first, &&second};
  void *site = 0;
  long n = 0, same = 0;
first:
  n = stored(n);
  void *now = caller();
  same += (stored == step) + (labels[0] == &&first) + (!site || site == now), site = now;
  goto *labels[n & 1];
second:
  if (n < 1000000) goto *labels[0];
  printf("%ld\n", same);
}
"""


def test_addresses_stay_equal(tmp_path):
    project = Project(tmp_path, ADDRESSES)
    project.link(project.train("profile"))
    assert {"main", "step"} <= project.copied()
    assert project.agrees()


LIBRARY = "long spin(long n) { long sum = 0; while (n--) sum = sum * 3 + n; return sum; }"


@pytest.mark.parametrize("threads", [False, True])
def test_a_host_saves_each_count_once(threads, tmp_path):
    compiled, policy = compile_text(tmp_path / "spin.c", LIBRARY, "-O2"), Policy(threads=threads)
    module = link_module(tmp_path / "spin.sfi", compiled, "--instrument", policy=policy)
    with sfi.Domain(sfi.Module(module)) as domain:
        domain.function("spin")(100_000)
        domain.save_profile(tmp_path / "first")
        domain.save_profile(tmp_path / "second")
    assert (tmp_path / "second").stat().st_size == HEADER_SIZE
    link_module(module, compiled, "--profile", tmp_path / "first", policy=policy)
    assert "spin" in copied(module)


@pytest.mark.parametrize("size", [0, 23, 32 + 1, 1 << 40, (1 << 64) - 1])
def test_a_module_that_overwrites_its_counts_harms_no_host(size, tmp_path):
    compiled = compile_text(tmp_path / "spin.c", LIBRARY, "-O2")
    module = link_module(tmp_path / "spin.sfi", compiled, "--instrument")
    with sfi.Domain(sfi.Module(module)) as domain:
        counts = domain.variable("__sfi_profile")
        for field in 16, HEADER_SIZE + 16:
            before = domain.read(counts + field, 8)
            domain.write(counts + field, struct.pack("<Q", size))
            with suppress(sfi.Error):
                domain.save_profile(tmp_path / "profile")
            domain.write(counts + field, before)
    link_module(module, compiled, "--profile", tmp_path / "profile")


def test_load_makes_and_takes_a_profile(tmp_path):
    compiled = compile_text(tmp_path / "spin.c", LIBRARY, "-O2", "-g")
    profile = tmp_path / "profile"
    counting = sfi.load(compiled, instrument=True)
    expected = counting.spin(100_000)
    counting.sfi.domain.save_profile(profile)
    assert sfi.load(compiled, profile=profile).spin(100_000) == expected

    profile.write_bytes(b"not one")
    for _ in ("linked", "cached"):
        with pytest.warns(RuntimeWarning, match="it is not a profile") as caught:
            assert sfi.load(compiled, profile=profile).spin(100_000) == expected
        assert [each.filename for each in caught] == [__file__]
    with pytest.raises(sfi.StubError, match="give only one"):
        sfi.load(compiled, profile=profile, instrument=True)
