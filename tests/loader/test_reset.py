import os

import pytest
from calls import PAGE, READ, WRITE, descriptors, mappings, mmap, put, syscall, word

import sfi
from support import build_module

SECRET = b"the last tenant's"


def writable_memory(domain):
    ranges = [
        (start, end)
        for start, end, access in mappings()
        if start >> 32 == domain.base >> 32 and "w" in access
    ]
    return {start: domain.read(start, end - start) for start, end in ranges}


def scribble(domain):
    for start, content in writable_memory(domain).items():
        domain.write(start, (SECRET * (len(content) // len(SECRET) + 1))[: len(content)])


def rearrange(domain):
    hidden = mmap(domain, PAGE)
    domain.write(hidden, SECRET)
    assert syscall(domain, "mprotect", hidden, PAGE, 0) == 0
    assert domain.allocate(50_000) and domain.allocate(100_000) and domain.allocate(1 << 20)
    zeroed = domain.variable("zeroed") + PAGE & -PAGE
    assert syscall(domain, "munmap", zeroed, PAGE) == 0
    assert syscall(domain, "mprotect", zeroed + PAGE, PAGE, READ) == 0
    scribble(domain)


@pytest.mark.parametrize("tenant", [scribble, rearrange])
def test_nothing_is_left_of_the_last_tenant(domain, tenant):
    layout = {start: len(content) for start, content in writable_memory(domain).items()}
    # The first reset starts again, and later ones restore a copy.
    for _ in range(3):
        tenant(domain)
        domain.reset()
        memory = writable_memory(domain)
        assert {start: len(content) for start, content in memory.items()} == layout
        assert not any(SECRET[:8] in content for content in memory.values())
        assert domain.function("increment")() == 8
    assert domain.read(mmap(domain, PAGE, READ | WRITE), PAGE) == bytes(PAGE)


def test_a_new_domain_in_the_same_place_is_clean(module):
    for _ in range(3):
        with sfi.Domain(module) as domain:
            assert not any(SECRET in content for content in writable_memory(domain).values())
            scribble(domain)


def test_the_arbiter_forgets_too(module, tmp_path):
    domain = sfi.Domain(module, directories={tmp_path: "rw"})
    before = descriptors(tmp_path)
    for _ in range(3):
        assert syscall(domain, "open", tmp_path, os.O_RDONLY) == 0
        assert descriptors(tmp_path) == before + 1
        assert syscall(domain, "umask", 0) == 0o22
        pointer = domain.add_callback(lambda: 0)
        domain.reset()
        assert descriptors(tmp_path) == before
    with pytest.raises(sfi.Fault, match="unbound"):
        domain.function("apply")(pointer)


def test_a_seed_drawn_at_start_up_is_drawn_again(tmp_path):
    text = """
        #include <sys/random.h>
        static long seed;
        __attribute__((constructor)) static void start(void) { getrandom(&seed, 8, 0); }
        long get(void) { return seed; }
    """
    domain = sfi.Domain(sfi.Module(build_module(tmp_path / "seed.c", text)))
    assert len({domain.reset() or domain.function("get")() for _ in range(4)}) == 4


def test_tenants_share_no_canary_pointer_guard_or_malloc_key(tmp_path):
    text = """
        #include <stdlib.h>
        #include <sys/auxv.h>
        #include <unistd.h>
        static void at_exit(void) { _exit(42); }
        __attribute__((constructor)) static void start(void) { atexit(at_exit); }
        long canary(void) { return *(long __seg_fs *)0x28; }
        long pointer_guard(void) { return *(long __seg_fs *)0x30; }
        long at_random(void) { return *(long *)getauxval(AT_RANDOM); }
        long malloc_key(void) {
          long *volatile block = malloc(16);
          return free(block), block[1];
        }
        void exits(void) { exit(0); }
    """
    lines, secrets = [], []
    domain = sfi.Domain(sfi.Module(build_module(tmp_path / "keys.c", text)), trace=lines.append)
    domain.reset()
    for _ in range(6):
        names = ("canary", "pointer_guard", "at_random", "malloc_key")
        secrets.append([domain.function(name)() for name in names])
        assert secrets[-1][0] == secrets[-1][2] & ~0xFF
        # The handler's address is hidden with the pointer guard.
        with pytest.raises(sfi.Fault, match="status 42"):
            domain.function("exits")()
        lines.clear()
        domain.reset()
        assert not lines, "it restored a copy"
    assert [len(set(values)) for values in zip(*secrets, strict=True)] == [6] * 4


@pytest.mark.parametrize("source", ["*(long *)getauxval(AT_RANDOM) * 31", "__builtin_ia32_rdtsc()"])
def test_a_seed_made_with_no_system_call_is_made_again(tmp_path, source):
    text = f"""
        #include <sys/auxv.h>
        static long seed;
        __attribute__((constructor)) static void start(void) {{ seed = {source}; }}
        long get(void) {{ return seed; }}
    """
    domain = sfi.Domain(sfi.Module(build_module(tmp_path / "seed.c", text)))
    assert len({domain.reset() or domain.function("get")() for _ in range(4)}) == 4


@pytest.mark.parametrize("source", ["mapped file", "link", "hook"])
def test_what_start_up_read_is_read_again(tmp_path, source):
    text = """
        #include <stdlib.h>
        #include <sys/mman.h>
        #include <unistd.h>
        static char seen;
        __attribute__((constructor)) static void start(void) {
          if (getenv("LINK")) readlink(getenv("LINK"), &seen, 1);
          else seen = *(char *)mmap(0, 1, PROT_READ, MAP_PRIVATE, 3, 0);
        }
        long get(void) { return seen; }
    """

    def hook(call):
        if call.name == "readlink" and call.read_string(call.arguments[0]) == b"virtual":
            call.write(call.arguments[1], file.read_bytes())
            return 1
        return None

    def change_to(letter):
        file.write_text(letter)
        link.unlink(missing_ok=True)
        link.symlink_to(letter)

    file, link = tmp_path / "file", tmp_path / "link"
    change_to("a")
    with file.open() as opened:
        options = {
            "mapped file": {"descriptors": {3: opened}},
            "link": {"directories": {tmp_path: "ro"}, "env": {"LINK": str(link)}},
            "hook": {"hook": hook, "env": {"LINK": "virtual"}},
        }
        domain = sfi.Domain(sfi.Module(build_module(tmp_path / "read.c", text)), **options[source])
    for letter in "bcd":
        change_to(letter)
        domain.reset()
        assert domain.function("get")() == ord(letter)


def test_an_import_called_at_start_up_is_called_again(imports_path):
    answers = iter(range(10))
    domain = sfi.Domain(sfi.Module(imports_path), imports={"host_value": lambda: next(answers)})
    for expected in range(4):
        assert word(domain, domain.variable("at_start")) == expected
        domain.reset()


def test_pages_protected_at_start_up_are_restored(tmp_path):
    text = """
        #include <string.h>
        #include <sys/mman.h>
        static char *page;
        __attribute__((constructor)) static void start(void) {
          page = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          strcpy(page, "fixed");
          mprotect(page, 4096, PROT_READ);
        }
        char *get(void) { return page; }
        void erase(void) { madvise(page, 4096, MADV_DONTNEED); }
        void change(void) {
          mprotect(page, 4096, PROT_WRITE), *page = 'm', mprotect(page, 4096, PROT_READ);
        }
    """
    domain = sfi.Domain(sfi.Module(build_module(tmp_path / "fixed.c", text)))
    for name in ["erase", "change"] * 2:
        domain.function(name)()
        assert domain.read_string(domain.function("get")()) != b"fixed"
        domain.reset()
        assert domain.read_string(domain.function("get")()) == b"fixed"
        with pytest.raises(sfi.BadRange):
            domain.write(domain.function("get")(), b"x")
    assert put(domain, "malloc still works")
