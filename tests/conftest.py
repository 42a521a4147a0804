import os

import pytest

pytest.register_assert_rewrite("support")

from support import BUILD, POLICIES

os.environ.setdefault("SFI_CACHE_DIR", str(BUILD / "cache"))
# A domain would get it, and the native programs that it is compared with run with no environment.
os.environ.pop("TZ", None)


def pytest_addoption(parser):
    parser.addoption(
        "--long",
        action="store_true",
        help="run every combination of flags and policies, and many more generated cases",
    )
    parser.addoption(
        "--update-snapshots", action="store_true", help="write what the snapshots expect again"
    )


@pytest.fixture
def glibc(request, monkeypatch):
    """Makes the compilers, and so sfi-link, use the C library that is its parameter. None is the machine's."""
    chosen = request.param
    if chosen:
        if not chosen.compilers.is_dir():
            pytest.skip(f"scripts/unpack_glibc.sh has not unpacked {chosen.codename}")
        monkeypatch.setenv("PATH", str(chosen.compilers), prepend=os.pathsep)
    return chosen


@pytest.fixture(params=POLICIES, ids=str)
def policy(request):
    """Each of the four policies in turn."""
    return request.param
