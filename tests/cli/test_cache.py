"""The cache's limit, and what may and may not be removed from it."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import link_module, refusal, run, run_module


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(folder, digit, age=0):
    """One MiB, last used so many hours ago."""
    path = folder / (digit * 32)
    path.mkdir(parents=True)
    (path / "content").write_bytes(bytes(1 << 20))
    when = path.stat().st_mtime - age * 3600
    os.utime(path, (when, when))
    return path


def test_trim_removes_what_has_gone_unused_the_longest(cache):
    entries = [entry(cache, "a", 1), entry(cache / "stubs", "b", 4), entry(cache, "c", 3)]
    entries.append(entry(cache / "stubs", "d", 2))
    assert "entries  4\nsize     4.0" in run("sfi-cache").stdout
    run("sfi-cache", "trim", env={"SFI_CACHE_SIZE": "2.5M"})
    assert [path.exists() for path in entries] == [True, False, False, True]


def test_clear_spares_what_is_in_use_or_not_ours(cache, tmp_path):
    unused, used, outside = entry(cache, "a"), entry(cache, "b"), entry(tmp_path, "c")
    foreign = entry(cache, "x")
    (cache / outside.name).symlink_to(outside)
    holder = os.open(used, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_SH)
    run("sfi-cache", "clear")
    os.close(holder)
    assert not unused.exists()
    assert all((path / "content").exists() for path in (used, foreign, outside))


def test_there_may_be_nothing_to_clear(cache):
    assert run("sfi-cache", "clear").stderr == ""
    assert not cache.exists()


def test_a_limit_that_is_not_a_size():
    assert "SFI_CACHE_SIZE is `lots`" in refusal("sfi-cache", env={"SFI_CACHE_SIZE": "lots"})


def test_links_keep_to_the_limit_and_survive_being_cleared(cache, main_object, add_object):
    def link(number):
        output = cache.with_name(f"{number}.sfi")
        run("sfi-link", "-o", output, main_object, add_object, env={"SFI_CACHE_SIZE": "1M"})
        return output

    with ThreadPoolExecutor(2) as pool:
        links = [pool.submit(link, number) for number in range(2)]
        while not all(each.done() for each in links):
            run("sfi-cache", "clear")
    assert [run_module(each.result()).stdout for each in links] == ["42\n"] * 2
    link(2)
    assert 0 < sum(path.stat().st_size for path in cache.glob("*/*")) <= 1 << 20


def test_python_keeps_to_the_limit_too(add_object, tmp_path):
    """It loads a finished module, so that no link does the trimming."""
    run("sfi-link", "-o", "add.sfi", add_object, cwd=tmp_path)
    (tmp_path / "add.h").write_text("int add(int *total, int amount);")
    cache = tmp_path / "cache"
    old = entry(cache, "a", age=1)
    variables = {"SFI_CACHE_DIR": cache, "SFI_CACHE_SIZE": "500K"}
    script = "import sfi; print(sfi.load('add.sfi', header='add.h').add([40], 2))"
    assert run(sys.executable, "-c", script, cwd=tmp_path, env=variables).stdout == "42\n"
    assert not old.exists()
    assert list(cache.glob("stubs/*"))
    run("sfi-cache", "clear", env=variables)
    assert not list(cache.glob("stubs/*"))


def test_an_ordinary_user_links_and_runs(main_object, add_object):
    """Also: a cache that is full and cannot be written still serves."""
    user = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
    # pytest's own folders are private.
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        home.chmod(0o777)
        for file in (main_object, add_object, shutil.which("sfi-link"), shutil.which("sfi-run")):
            Path(shutil.copy(file, home)).chmod(0o755)
        script = """
            ./sfi-link -o first.sfi main.o add.o && chmod -R a-w .cache
            ./sfi-link -o second.sfi main.o add.o && ./sfi-run second.sfi
        """
        variables = {"HOME": name, "PATH": "/usr/bin:/bin"}
        assert (
            subprocess.check_output(["sh", "-ec", script], cwd=home, env=variables, **user)
            == b"42\n"
        )


def flip_a_bit(path):
    content = bytearray(path.read_bytes() or b"0")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a bit": flip_a_bit,
    "emptied": lambda path: path.write_bytes(b""),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_rewritten_again(add_object, main_object, tmp_path, damage):
    """The cache is the suite's, so only the entry of this test's own archive is touched."""
    (tmp_path / "unique.txt").write_text(str(tmp_path))
    archive = tmp_path / f"lib{os.urandom(8).hex()}.a"
    run("ar", "rc", archive, add_object, tmp_path / "unique.txt")
    first = link_module(tmp_path / "first.sfi", main_object, archive)
    [cached] = Path(os.environ["SFI_CACHE_DIR"]).glob(f"*/{archive.name}")
    sound = cached.read_bytes()
    for path in (cached, cached.with_suffix(".a.sum")):
        DAMAGE[damage](path)
        again = link_module(tmp_path / "again.sfi", main_object, archive)
        assert again.read_bytes() == first.read_bytes() and cached.read_bytes() == sound


def test_python_makes_again_whatever_is_damaged(add_object, tmp_path):
    link_module(tmp_path / "add.sfi", add_object)
    (tmp_path / "add.h").write_text("int add(int *total, int amount);\nenum { BASE = 0x414243 };")
    script = "import sfi; it = sfi.load('add.sfi', header='add.h'); print(it.add([it.BASE], 2))"

    def load():
        variables = {"SFI_CACHE_DIR": tmp_path / "cache"}
        done = run(sys.executable, "-c", script, cwd=tmp_path, env=variables)
        assert done.stdout == f"{0x414245}\n"
        [manifest] = tmp_path.glob("cache/stubs/*/manifest.json")
        return manifest.with_name(json.loads(manifest.read_text())["folder"])

    folder = load()
    assert load() == folder
    for name in [*(each.name for each in folder.iterdir()), "../manifest.json"]:
        DAMAGE["a folder" if name.startswith("..") else "a bit"](folder / name)
        folder, damaged = load(), folder
        assert folder != damaged
