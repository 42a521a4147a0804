"""What every domain finds of the system, and what `system` adds."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
from calls import CWD, syscall

import sfi
from support import build_module, link_native, run, run_module, run_native

GERMAN = "/usr/share/locale/de/LC_MESSAGES"

C_LIBRARY = r"""
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wctype.h>
int main(void) {
  time_t moment = 1700000000;
  char text[99] = "";
  strftime(text, sizeof text, "%c %Z", localtime(&moment));
  printf("%s\n%s\n", text, setlocale(LC_CTYPE, "") ?: "none");
  printf("%zd %d\n", mbstowcs(NULL, "r\xc3\xa9sum\xc3\xa9", 0), towupper(0xe9));
  FILE *zero = fopen("/dev/zero", "r"), *random = fopen("/dev/urandom", "r"), *null = fopen("/dev/null", "w+");
  printf("%d %zu", getc(zero), fread(text, 1, 50, random));
  printf(" %d\n", fputs("lost", null) >= 0 && !fflush(null) && getc(null) == EOF);
}
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    work = tmp_path_factory.mktemp("c_library")
    module = build_module(work / "program.c", C_LIBRARY)
    return module, link_native(work / "native", work / "program.c")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "2023"),
        ({"TZ": "America/New_York", "LANG": "C.UTF-8"}, "17:13:20 2023 EST\nC.UTF-8\n6 201"),
        ({"TZ": ":/etc/localtime", "LC_ALL": "C.UTF-8"}, "C.UTF-8"),
        ({"TZ": "Asia/Calcutta", "LANG": "xx_XX"}, "none"),
    ],
)
def test_zones_locales_and_devices_need_no_grant(programs, environment, expected):
    settings = [f"{name}={value}" for name, value in environment.items()]
    native = run_native("env", "-i", *settings, programs[1]).stdout
    assert expected in native
    assert run_module(programs[0], options=[f"--env={it}" for it in settings]).stdout == native


def test_the_host_s_zone_is_there(domain):
    assert (syscall(domain, "open", "/etc/localtime") >= 0) == Path("/etc/localtime").exists()


def test_a_domain_with_no_zone_of_its_own_has_the_host_s(programs):
    host = {"TZ": "Asia/Tokyo"}
    assert "07:13:20 2023 JST" in run_module(programs[0], env=host).stdout
    assert "22:13:20 2023 UTC" in run_module(programs[0], options=["--env=TZ=UTC"], env=host).stdout


def test_messages_are_translated_and_public_paths_resolve(tmp_path):
    source = r"""
    #include <locale.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    int main(int count, char **words) {
      setlocale(LC_ALL, "");
      puts(strerror(2));
      while (*++words) puts(realpath(*words, NULL) ?: "none");
    }"""
    module = build_module(tmp_path / "program.c", source)
    run("localedef", "-f", "ISO-8859-1", "-i", "de_DE", tmp_path / "de_DE")
    settings = [f"LOCPATH={tmp_path}", "LANG=de_DE"]
    paths = ["/dev/null", "/etc/localtime", "/usr/share/zoneinfo/Japan"]
    native = link_native(tmp_path / "native", tmp_path / "program.o")
    expected = run_native("env", *settings, native, *paths).stdout
    assert "nicht gefunden" in expected or not Path(GERMAN, "libc.mo").exists()
    options = ["--dir", tmp_path / "de_DE", *(f"--env={it}" for it in settings)]
    assert run_module(module, *paths, options=options).stdout == expected


def test_they_lead_to_nothing_else(domain):
    for path in ("/etc/passwd", "/dev/tty", "/usr/share/zoneinfo/../dict", "/usr/lib/locale/.."):
        assert syscall(domain, "open", path) == -errno.EACCES
    for path in (
        "/",
        "/dev",
        "/usr/share/locale",
        GERMAN,
        f"{GERMAN}/apt.mo",
        f"{GERMAN}/libc.mo/..",
    ):
        assert syscall(domain, "open", path) == -errno.EACCES


def test_they_cannot_be_changed_or_locked(domain):
    null = syscall(domain, "open", "/dev/null", os.O_RDWR)
    mode = stat.S_IMODE(Path("/dev/null").stat().st_mode)
    # Each would change nothing that matters if it went through.
    assert syscall(domain, "chmod", "/dev/null", mode) == -errno.EPERM
    assert syscall(domain, "fchmod", null, mode) == -errno.EPERM
    assert syscall(domain, "utimensat", CWD, "/dev/null") == -errno.EPERM
    assert syscall(domain, "flock", null, fcntl.LOCK_SH) == -errno.ENOLCK
    assert syscall(domain, "rename", "/dev/null", "/dev/null") == -errno.EACCES
    assert syscall(domain, "open", "/usr/share/zoneinfo/UTC", os.O_WRONLY) == -errno.EROFS


def test_a_domain_with_no_grant_holds_few_descriptors(domain):
    assert [syscall(domain, "open", "/dev/null") for _ in range(9)] == [*range(8), -errno.EMFILE]


def test_system_grants_the_distribution_s_data(module):
    domain = sfi.Domain(module, system=True)
    font = "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf"
    for path in (font, "/usr/share", "/lib/x86_64-linux-gnu/libc.so.6"):
        assert syscall(domain, "open", path) >= 0
    assert syscall(domain, "access", font, os.W_OK) < 0
    for path in ("/etc/passwd", "/usr/lib/ssl/private/", "/usr/bin/env", Path.home(), "/etc"):
        assert syscall(domain, "open", path) == -errno.EACCES


def test_system_leaves_out_what_not_every_user_may_read(module):
    def is_closed(path):
        return not path.lstat().st_mode & stat.S_IROTH

    tops = map(Path, ["/usr/lib", "/usr/share"])
    paths = (path for top in tops for depth in ("*", "*/*") for path in top.glob(depth))
    closed = next(filter(is_closed, paths), None)
    if closed is None:
        pytest.skip("this system has no such file")
    domain = sfi.Domain(module, system=True)
    assert syscall(domain, "open", closed, os.O_PATH) == -errno.EACCES
