"""examples/apache, in a real server."""

import importlib
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import HANG_SECONDS, ROOT, build_module
from support.servers import FAILURES, fetch, misbehaving

EXAMPLE = ROOT / "examples/apache"
# A discount that is the real one unless the page names a failure.
FAULTY = misbehaving(
    """
#include <mkdio.h>
MMIOT *mkd_string(const char *page, int size, mkd_flag_t flags) {
  static char secret[32] = "nothing";
  char word[32] = {0};
  memcpy(word, page, size < 31 ? size : 31);
  misbehave(word);
  if (!strcmp(word, "refuses")) return NULL;
  if (!strcmp(word, "plants")) strcpy(secret, "planted");
  if (!strcmp(word, "tells")) return gfm_string(secret, 7, flags);
  return gfm_string(page, size, flags);
}"""
)
# This one has been taken over, glue and all.
LYING = """
#include "glue.h"
char small_page[SMALL_PAGE_BYTES];
html render(char *page, int size) {
  static int calls;
  if (calls++) return (html){"it was not reset", 16};
  return *page == 'a' ? (html){(char *)16, 1} : (html){page, *page == 'l' ? 1L << 30 : -1};
}"""
LIES = ["address", "large", "negative"]
WORDS = [*FAILURES, *LIES, "refuses", "loops", "sleeps", "plants", "tells", "fine"]
SITES = """
<VirtualHost *>
    ServerName localhost
</VirtualHost>
<VirtualHost *>
    ServerName hasty
    MarkdownModule {build}/faulty.sfi 0.3
</VirtualHost>
<VirtualHost *>
    ServerName lying
    MarkdownModule {build}/lying.sfi 60
</VirtualHost>
<VirtualHost *>
    ServerName real
    MarkdownModule {build}/markdown.sfi 60
</VirtualHost>
<VirtualHost *>
    ServerName real-hasty
    MarkdownModule {build}/markdown.sfi 0.1
</VirtualHost>
<VirtualHost *>
    ServerName neighbour
</VirtualHost>
MarkdownModule {build}/faulty.sfi 3600
"""
MODELS = ["prefork", "event"]
FINE = 200, "<p>fine</p>"


@pytest.fixture(scope="module")
def httpd():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        patch.setenv("MAKEFLAGS", "")
        yield importlib.import_module("httpd")


@pytest.fixture(scope="module")
def build(httpd):
    with httpd.temporary_build() as build:
        exports = "--export=render", "--export=small_page"
        build_module(build / "faulty.c", FAULTY, build / "glue.o", "-lmarkdown", *exports)
        build_module(build / "lying.c", LYING, *exports)
        for word in WORDS:
            httpd.add_page(build, page(word), word.encode())
        yield build


@pytest.fixture(params=MODELS)
def server(request, httpd, build):
    with httpd.temporary_server(build, request.param, more=SITES.format(build=build)) as server:
        yield server
    # Apache logs a child that dies by a signal.
    assert "exit signal" not in server.log()
    assert server.process.returncode == 0


def page(word):
    return f"{word.replace(' ', '-')}.md"


def get(server, word, host="localhost"):
    return fetch(server.port, f"/{page(word)}", host=host)


def test_many_clients_get_what_the_plain_library_gives(server, httpd, build):
    pages = {path.stem: path.read_bytes() for path in ROOT.glob("docs/*.md")} | {"empty": b""}
    for name, content in pages.items():
        httpd.add_page(build, page(name), content)
    with httpd.temporary_server(build, "prefork", "mod_markdown_unprotected.so") as plain:
        expected = [get(plain, name) for name in pages]
    assert {status for status, _ in expected} == {200}
    with ThreadPoolExecutor(8) as clients:
        assert (
            list(clients.map(lambda name: get(server, name, "real"), [*pages] * 4)) == expected * 4
        )


def test_a_crash_fails_one_request(server):
    for word, cause in (FAILURES | {"refuses": "refused the document"}).items():
        for _ in range(5):
            earlier = server.log()
            assert get(server, word)[0] == 500
            assert cause in server.log().removeprefix(earlier)
            assert get(server, "fine") == FINE


def test_a_bad_answer_fails_one_request(server):
    assert {get(server, word, "lying")[0] for word in LIES * 4} == {500}
    assert get(server, "fine") == FINE


def test_an_endless_loop_fails_one_request(server):
    # More than prefork has children, so none may be lost.
    with ThreadPoolExecutor(5) as clients:
        words = ["loops"] * 4 + ["sleeps"]
        assert set(clients.map(lambda word: get(server, word, "hasty")[0], words)) == {503}
    assert server.log().count("time limit") >= 5
    # On a machine that stalls, a sound page can miss so short a limit too.
    assert any(get(server, "fine", "hasty") == FINE for _ in range(10))


def test_a_page_that_takes_the_real_library_too_long_fails(server, httpd, build):
    httpd.add_page(build, "brackets.md", b"[" * 1_000_000)
    assert get(server, "brackets", "real-hasty")[0] == 503
    assert get(server, "fine", "real") == FINE


@pytest.mark.parametrize("model", MODELS)
def test_it_serves_while_a_request_loops(httpd, build, model):
    with httpd.temporary_server(build, model, more=SITES.format(build=build)) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"GET /loops.md HTTP/1.0\r\nHost: localhost\r\n\r\n")
            for _ in range(10):
                assert get(server, "fine") == FINE
                assert get(server, "aborts")[0] == 500
        # To stop, it would give the looping thread ten seconds. A child of prefork exits in its handler.
        if model == "event":
            for child in server.children():
                os.kill(child, signal.SIGKILL)
    assert "Segmentation" not in server.log()


def test_virtual_hosts_do_not_share_domains(server):
    deadline = time.monotonic() + HANG_SECONDS
    while get(server, "plants") and get(server, "tells") != (200, "<p>planted</p>"):
        assert time.monotonic() < deadline
    assert {get(server, "tells", "neighbour") for _ in range(20)} == {(200, "<p>nothing</p>")}


def test_it_survives_a_reload(server):
    for starts, kind in enumerate([signal.SIGUSR1, signal.SIGHUP], start=2):
        assert get(server, "aborts")[0] == 500
        server.process.send_signal(kind)
        server.wait_until_started(starts)
        assert get(server, "fine") == FINE


def test_bad_requests_are_refused(server, httpd, build):
    httpd.add_page(build, "huge.md", bytes((16 << 20) + 1))
    assert [get(server, word)[0] for word in ("absent", "huge")] == [404, 403]
    assert fetch(server.port, "/fine.md", b"")[0] == 405


@pytest.mark.parametrize(
    ("words", "cause"),
    [("absent.sfi", "No such file"), ("../glue.o", "glue.o"), ("../markdown.sfi 1s", "of seconds")],
)
def test_a_bad_setting_stops_the_start(httpd, build, words, cause):
    server = httpd.temporary_server(build, "event", more=f"MarkdownModule {words}")
    with pytest.raises(RuntimeError, match=cause), server:
        pass


def test_the_benchmark_runs(build, capsys):
    throughput = importlib.import_module("throughput")
    throughput.measure(build, requests=20, rounds=1)
    assert capsys.readouterr().out.count("%") == 2 * 2 * len(throughput.SIZES)
