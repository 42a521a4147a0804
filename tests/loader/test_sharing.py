"""Domains share what a module never changes, and each pays only for what it writes."""

import errno
import re
import sys
from pathlib import Path

import pytest
from calls import ANONYMOUS, FIXED, PAGE, PRIVATE, READ, WRITE, mappings, syscall, word

import sfi
from support import GUEST, compile_file, compile_text, link_module, run

MIB = 1 << 20
SIZE = 8 * MIB

LIBRARY = f"""
const long constants[{SIZE // 8}] __attribute__((aligned(4096))) = {{[0 ... {SIZE // 8 - 1}] = 7}};
long variables[{SIZE // 8}] __attribute__((aligned(4096))) = {{[0 ... {SIZE // 8 - 1}] = 9}};
char blank[{SIZE // 2}];
const void *const pointers[] = {{constants, variables}};
__asm__(".text; .globl long_one; .type long_one, @function; long_one: .cfi_startproc;"
        ".rept 500000; movabs $1, %rax; .endr; ret; .cfi_endproc");
"""
VARIABLES = ["constants", "variables", "blank", "pointers"]
FUNCTIONS = ["raw_syscall", "store", "load", "churn", "add", "long_one"]


def shared_object(folder, name, text):
    compiled = compile_text(folder / f"{name}.c", text, "-O2", "-fPIC")
    run("gcc", "-shared", "-s", "-Wl,-z,relro", "-o", folder / f"lib{name}.so", compiled)
    return folder / f"lib{name}.so"


@pytest.fixture(scope="module")
def large_path(tmp_path_factory):
    work = tmp_path_factory.mktemp("large")
    objects = [
        compile_file(GUEST / name, work / f"{name}.o", "-O2")
        for name in ("library.c", "registers.s")
    ]
    exports = [f"--export={name}" for name in VARIABLES + FUNCTIONS]
    library = shared_object(work, "large", LIBRARY)
    return link_module(work / "large.sfi", *objects, library, "-lm", *exports)


@pytest.fixture(scope="module")
def large(large_path):
    return sfi.Module(large_path)


def private_bytes(domain):
    found = re.findall(
        r"^(\w+)-\w+ .*?^Anonymous: +(\d+) kB",
        Path("/proc/self/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    return sum(
        int(size) << 10 for start, size in found if int(start, 16) >> 32 == domain.base >> 32
    )


def own_mappings(domain):
    return [each for each in mappings() if each[0] >> 32 == domain.base >> 32]


def test_a_domain_has_only_the_pages_that_it_writes(large):
    domain = sfi.Domain(large)
    assert domain.read(domain.variable("constants"), SIZE).count(7) == SIZE // 8
    assert domain.read(domain.variable("variables"), SIZE).count(9) == SIZE // 8
    at_first = private_bytes(domain)
    assert 0 < at_first < MIB // 2
    for round_number in range(4):
        for offset in range(0, MIB, PAGE):
            domain.function("store")(domain.variable("variables") + offset)
        assert MIB <= private_bytes(domain) < 2 * MIB
        if round_number % 2:
            domain.allocate(MIB)
        domain.reset()
        assert private_bytes(domain) < MIB // 2


@pytest.mark.parametrize("name", ["constants", "pointers"])
def test_a_stray_write_to_a_constant_faults(large, name):
    domain = sfi.Domain(large)
    for _ in range(3):
        with pytest.raises(sfi.BadRange):
            domain.write(domain.variable(name), b"x")
        with pytest.raises(sfi.Fault, match=f"wild access: write.*{name}"):
            domain.function("store")(domain.variable(name))
        domain.reset()
        assert word(domain, domain.variable("pointers")) == domain.variable("constants")


@pytest.mark.parametrize(("name", "value"), [("variables", 9), ("constants", 7), ("blank", 0)])
def test_a_write_shows_in_no_other_domain_and_no_later_tenant(large, name, value):
    writer, other = sfi.Domain(large), sfi.Domain(large)
    for _ in range(3):
        page = writer.variable(name) + 3 * PAGE & -PAGE
        if name == "constants":
            assert syscall(writer, "mprotect", page, PAGE, READ | WRITE) == 0
        writer.function("store")(page)
        assert word(writer, page) == 1
        for reader in other, sfi.Domain(large):
            assert word(reader, page - writer.base + reader.base) == value
        writer.reset()
        assert word(writer, page) == value


@pytest.mark.parametrize("name", ["variables", "constants"])
@pytest.mark.parametrize("protection", [0, READ, READ | WRITE])
def test_pages_that_are_mapped_over_the_data_are_zeros(large, name, protection):
    domain = sfi.Domain(large)
    start = domain.variable(name) + PAGE
    before = domain.read(start - PAGE, 4 * PAGE)
    for _ in range(3):
        assert syscall(domain, "madvise", start, PAGE, 4) == -errno.EINVAL
        flags = PRIVATE | ANONYMOUS | FIXED
        assert syscall(domain, "mmap", start, 2 * PAGE, protection, flags, -1) == start
        if not protection:
            assert syscall(domain, "mprotect", start, 2 * PAGE, READ) == 0
        assert (
            domain.read(start - PAGE, 4 * PAGE) == before[:PAGE] + bytes(2 * PAGE) + before[:PAGE]
        )
        domain.reset()
        assert domain.read(start - PAGE, 4 * PAGE) == before


def test_the_memory_limit_counts_all_that_could_be_written(large):
    with pytest.raises(sfi.Error, match="over the memory limit"):
        sfi.Domain(large, memory_limit=SIZE)
    domain = sfi.Domain(large, memory_limit=2 * SIZE)
    constants = domain.variable("constants")
    assert syscall(domain, "mprotect", constants, SIZE, READ | WRITE) == -errno.ENOMEM
    # Pages that were written still count once they are read-only again.
    granted = 0
    while syscall(domain, "mprotect", constants + granted, MIB, READ | WRITE) == 0:
        assert syscall(domain, "mprotect", constants + granted, MIB, READ) == 0
        granted += MIB
    assert 0 < granted < SIZE // 2


def test_the_mapping_limit_counts_the_segments(large):
    with pytest.raises(sfi.Error, match="over the mapping limit"):
        sfi.Domain(large, mapping_limit=3)


@pytest.mark.parametrize("name", ["variables", "constants"])
def test_pages_that_were_written_apart_join_again(large, name):
    domain = sfi.Domain(large)
    start, before = domain.variable(name), len(own_mappings(domain))
    assert syscall(domain, "mprotect", start, 600 * PAGE, READ) == 0
    for page in range(start, start + 600 * PAGE, 3 * PAGE):
        assert syscall(domain, "mprotect", page, PAGE, READ | WRITE) == 0
        domain.function("store")(page)
    assert syscall(domain, "mprotect", start, 600 * PAGE, READ | WRITE) == 0
    assert len(own_mappings(domain)) <= before + 2


def test_nothing_is_mapped_for_sharing_or_to_be_both_written_and_run(large):
    domain = sfi.Domain(large)
    assert {access for _, _, access in own_mappings(domain)} == {"---p", "r--p", "r-xp", "rw-p"}


HOST = """
import ctypes, os, resource, signal, sys, sfi
from pathlib import Path
from calls import word

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

def limit_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

def reopen():
    os.closerange(3, 1000)
    for _ in range(20):
        os.open(sys.executable, os.O_RDONLY)

def exercise(domain):
    for _ in range(3):
        names = ["constants", "variables", "blank"]
        assert [word(domain, domain.variable(name) + 4096) for name in names] == [7, 9, 0]
        # It is on a lazy page.
        domain.function("churn")(1)
        # A view of its stack puts the other form of the code in, until the reset.
        with domain.view(domain.base + 0x90_0000, 8):
            domain.function("churn")(1)
        domain.function("store")(domain.variable("variables") + 4096)
        try:
            sys.exit(domain.function("store")(domain.variable("constants")) or "no fault")
        except sfi.Fault:
            domain.reset()
        assert domain.function("add")(1, 2) == 3 and domain.function("long_one")() == 1

path = sys.argv[1]
"""

SCENES = {
    "a module is not kept in the process": f"""
before = resident()
domain = sfi.Domain(sfi.Module(path))
assert resident() - before < {SIZE}
""",
    "from memory": "exercise(sfi.Domain(sfi.Module.from_bytes('m', Path(path).read_bytes())))",
    "the file changes": """
Path(sys.argv[2], "copy").write_bytes(Path(path).read_bytes())
module = sfi.Module(Path(sys.argv[2], "copy"))
Path(sys.argv[2], "copy").write_bytes(b"")
exercise(sfi.Domain(module))
""",
    "closed descriptors": """
module = sfi.Module(path)
old = sfi.Domain(module)
reopen()
exercise(old), exercise(sfi.Domain(module))
""",
    "no files": "limit_files(); exercise(sfi.Domain(sfi.Module(path)))",
    "no more files": """
module = sfi.Module(path)
old = sfi.Domain(module)
reopen(), limit_files()
exercise(old), exercise(sfi.Domain(module))
""",
    "no write-execute": """
ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)  # PR_SET_MDWE, where the kernel has it
domain = sfi.Domain(sfi.Module(path))
reopen()
exercise(domain)
""",
    "locked memory": """
domain = sfi.Domain(sfi.Module(path))
ctypes.CDLL(None).mlock(ctypes.c_void_p(domain.variable("variables")), 16384)
exercise(domain)
""",
    "one processor": """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
exercise(sfi.Domain(sfi.Module(path)))
""",
    "under perf": """
os.environ.update(SFI_PERF="1", TMPDIR=sys.argv[2])
exercise(sfi.Domain(sfi.Module(path)))
""",
    "a fork": """
module = sfi.Module(path)
domain = sfi.Domain(module)
if os.fork() == 0:
    exercise(domain), exercise(sfi.Domain(module))
    domain.function("store")(domain.variable("variables") + 4096)
    os._exit(0)
assert os.wait()[1] == 0
exercise(domain)
""",
}


@pytest.mark.parametrize("scene", SCENES)
def test_a_host(large_path, tmp_path, scene):
    script = HOST + SCENES[scene]
    run(sys.executable, "-B", "-c", script, large_path, tmp_path, cwd=Path(__file__).parent)
