"""Callbacks that a proxy must not make, or cannot describe."""

from proxying import hostile_library, program

from support import run

HEADER = """
struct entry { const char *name; };
typedef void (*ticker)(void);
typedef void (*filler)(struct entry *entries);
void start(ticker tick, int descriptor);
int finish(void);
void fill(filler callback);
"""
LIBRARY = """
#include <pthread.h>
#include <unistd.h>
#include "clock.h"
static ticker kept;
static pthread_t thread;
static void *wait_and_tick(void *descriptor) { return read((long)descriptor, &(char){0}, 1), kept(), write((long)descriptor, "", 1), NULL; }
void start(ticker tick, int descriptor) { kept = tick, kept(), pthread_create(&thread, NULL, wait_and_tick, (void *)(long)descriptor); }
int finish(void) { return pthread_join(thread, NULL); }
void fill(filler callback) {}
"""
RULES = """
version = 1
library.headers = ["clock.h"]
structs.entry.name = { string = true }
callbacks.ticker.only-during = ["start"]
callbacks.filler.entries = { length = 2 }
functions.start.descriptor = { link = "descriptor", kept = true }
functions.finish.on-fault = -1
"""
# A refused callback leaves nothing to wait for, so this waits only for as long as an allowed one would take.
PROGRAM = """
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include "clock.h"
static void tick(void) { puts("tick"); }
int main(void) {
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
  start(tick, ends[1]), write(ends[0], "", 1), poll(&(struct pollfd){ends[0], POLLIN}, 1, 500);
  printf("%d\\n", finish());
}
"""


def test_neither_between_calls_nor_with_an_array_for_output(new_proxies, tmp_path):
    files = {"clock.h": HEADER, "clock.c": LIBRARY, "clock.toml": RULES, "main.c": PROGRAM}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    library = hostile_library(tmp_path, "libclock.so", tmp_path / "clock.c", "-pthread")
    rules = ["--marshalling", tmp_path / "clock.toml"]
    main = program(tmp_path / "main", tmp_path / "main.c", library)
    assert run(main, env={"LD_LIBRARY_PATH": tmp_path}).stdout == "tick\ntick\n0\n"
    assert new_proxies().add(library, *rules).run(main).stdout == "tick\n-1\n"
    assert 'so it needs `direction = "in"`' in run("sfi-proxy", library, *rules, "--list").stdout
