"""A profiler's signal handler may call `backtrace` at any instruction of the loader."""

import re
from bisect import bisect
from itertools import pairwise
from pathlib import Path

from support import run

HOSTS = Path(__file__).with_name("hosts")

# The trap flag interrupts after every instruction. The loader's own handler would take those in a domain for faults.
STEPPING_HOST = r"""
#include "host.h"
#include <dlfcn.h>
#include <execinfo.h>

int __sigaction(int, const struct sigaction *, struct sigaction *);
static long steps;
static void *outermost;
static uint64_t base;

static void profile(int number, siginfo_t *info, void *context) {
  void *frames[64];
  int count = backtrace(frames, COUNT(frames));
  steps++;
  /* Each is in a loaded object or the domain. A wrong row need not crash, but gives something else. */
  for (int i = 0; i < count; i++) {
    Dl_info object;
    CHECK((uint64_t)frames[i] >> 32 == base >> 32 || dladdr(frames[i], &object));
  }
  /* It is whole, or it ends where a crossing was interrupted. */
  CHECK(count <= 3 || (uint64_t)frames[count - 1] >> 32 == base >> 32 || frames[count - 1] == outermost);
}

static __attribute__((naked)) void step(long flag) {
  __asm__("pushf; .cfi_adjust_cfa_offset 8; andq $~0x100, (%rsp); or %rdi, (%rsp); popf; .cfi_adjust_cfa_offset -8; ret");
}

HOST_FUNCTION(nothing) { return SFI_OK; }

TEST(stepped) {
  sfi_domain *domain = new_domain(NULL);
  sfi_function add = function("add"), apply = function("apply");
  uint64_t pointer = callback(domain, nothing, NULL);
  sfi_results results;
  void *frames[64];
  outermost = frames[backtrace(frames, COUNT(frames)) - 1];
  OK(sfi_base(domain, &base));
  for (int i = 0; i < 100; i++) call(domain, "add", 1, 2);
  struct sigaction action = {.sa_sigaction = profile, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  CHECK(__sigaction(SIGTRAP, &action, NULL) == 0);
  step(0x100);
  OK(sfi_call(domain, &add, (uint64_t[]){1, 2}, 2, NULL));
  OK(sfi_call(domain, &apply, &pointer, 1, NULL));
  OK(sfi_call_with(domain, &add, &(sfi_arguments){0}, NULL, 0, 0, &results));
  call(domain, "raw_syscall", 39, 0);
  call(domain, "third", 1, 0);
  call(domain, "add", 1, 2);
  step(0);
  CHECK(steps > 1000);
}
"""


def test_a_backtrace_after_each_instruction_of_a_call(guest_path, sfi_flags, tmp_path):
    (tmp_path / "host.c").write_text(STEPPING_HOST)
    run("gcc", "-O2", f"-I{HOSTS}", "host.c", "-o", "host", *sfi_flags, cwd=tmp_path)
    run(tmp_path / "host", guest_path, "stepped")


def stack_depths(library):
    """Where each unwind row starts, and its distance to the frame's address if that is from %rsp."""
    depths = {}
    table = run("readelf", "--debug-dump=frames-interp,no-follow-links", library).stdout
    for entry in table.split("\n\n"):
        if span := re.search(r"FDE .* pc=(\w+)\.\.(\w+)", entry):
            depths[int(span[1], 16)] = 8
            depths.setdefault(int(span[2], 16), None)
            for start, frame, last in re.findall(r"(?m)^(\w{16}) (\S+) .*?(\S+) *$", entry):
                is_plain = frame.startswith("rsp+") and last != "u"
                depths[int(start, 16)] = int(frame[4:]) if is_plain else None
    return depths


def test_each_move_of_the_stack_pointer_has_its_row(libsfi_path):
    """Without frame pointers, LLVM sometimes moves such an instruction and leaves its row behind."""
    depths = stack_depths(libsfi_path)
    starts = sorted(depths)
    code = run("objdump", "--disassemble", "--section=.text", "--no-show-raw-insn", libsfi_path)
    wrong = []
    for (at, text), (following, _) in pairwise(re.findall(r"(?m)^ +(\w+):\t(.*)", code.stdout)):
        if moved := re.fullmatch(r"(sub|add) +\$0x(\w{1,8}),%rsp", text):
            change = int(moved[2], 16) * (1 if moved[1] == "sub" else -1)
        elif not (change := {"push": 8, "pop": -8}.get(text.split()[0])):
            continue
        before, after = (depths[starts[bisect(starts, int(it, 16)) - 1]] for it in (at, following))
        if before and after and after != before + change:
            wrong.append(at)
    assert not wrong
