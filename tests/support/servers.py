"""For the tests of the examples that are web servers."""

import http.client
from contextlib import closing

from .tools import HANG_SECONDS

# What the server's log must say of each crash.
FAILURES = {
    "writes wildly": "wild access",
    "aborts": "abort",
    "exits": "exit",
    "recurses": "stack overflow",
}


def misbehaving(source):
    """Gives C code a function that does one of FAILURES, "loops" or "sleeps", if its input says so."""
    return f"""
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int recurse(volatile char *outer) {{
  volatile char frame[99] = {{*outer}};
  return recurse(frame) + frame[0];
}}
static void misbehave(const char *input) {{
  if (!strcmp(input, "writes wildly")) *(volatile int *)16 = 1;
  if (!strcmp(input, "aborts")) abort();
  if (!strcmp(input, "exits")) exit(0);
  if (!strcmp(input, "recurses")) exit(recurse(""));
  if (!strcmp(input, "loops")) for (;;) {{}}
  if (!strcmp(input, "sleeps")) for (;;) sleep(1000);
}}
{source}"""


def fetch(port, path, body=None, host="localhost"):
    """The status and text of an answer from the loopback address. With a body it is a POST."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=HANG_SECONDS)) as client:
        client.request("GET" if body is None else "POST", path, body, {"Host": host})
        answer = client.getresponse()
        return answer.status, answer.read().decode()
