"""Hosts under limits, filters and tools. The loader works, or refuses at the start."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import run

HOSTS = Path(__file__).with_name("hosts")

PRELUDE = """
import ctypes, errno, os, resource, signal, struct, sys, pytest, sfi
from pathlib import Path
from calls import NUMBERS, syscall
libc = ctypes.CDLL(None)
os.chdir(sys.argv[2])

def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

def deny(*names):
    rule = struct.Struct("HBBI").pack
    load_number, if_equal, give = 0x20, 0x15, 0x06
    rules = [rule(load_number, 0, 0, 0)]
    for name in names:
        rules += [rule(if_equal, 0, 1, NUMBERS[name]), rule(give, 0, 0, 0x50000 | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join([*rules, rule(give, 0, 0, 0x7FFF0000)]))
    program = struct.pack("HP", len(rules) + 1, ctypes.addressof(code))
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0

def exercise():
    for module in sfi.Module(sys.argv[1]), sfi.Module.from_bytes("m", Path(sys.argv[1]).read_bytes()):
        domain, region = sfi.Domain(module, directories={".": "rw"}), sfi.Region(64 << 20)
        domain.function("churn")(1)
        domain.function("store")(domain.share(region, "rw"))
        if os.fork() == 0:
            os._exit(region.read(0, 1) != b"\\1")
        assert os.wait()[1] == 0
        assert syscall(domain, "close", syscall(domain, "open", "new", os.O_CREAT, 0o600)) == 0
        with pytest.raises(sfi.Fault, match="wild access: write"):
            domain.function("store")(domain.function("address_of_add")())
        domain.reset()
        with pytest.raises(sfi.Fault, match="wild branch"):
            domain.function("apply")(domain.base + 0x20000000, 0)
    domain.reset()
    return domain
"""


@pytest.fixture
def host(guest_path, tmp_path):
    def run_script(script):
        arguments = [PRELUDE + script, guest_path, tmp_path]
        run(sys.executable, "-B", "-c", *arguments, cwd=Path(__file__).parent)

    return run_script


@pytest.mark.parametrize("size", [0, 512 << 10, 8 << 20])
def test_a_limit_on_the_size_of_files(host, size):
    host(f"""
limit_files({size})
domain = exercise()
number = syscall(domain, "open", "new", os.O_WRONLY)
assert syscall(domain, "pwrite64", number, b"x", 1, {size}) == -errno.EFBIG
assert syscall(domain, "ftruncate", number, {size} + 1) == -errno.EFBIG
""")


def test_perf_s_files_under_that_limit(host):
    host("""
os.environ.update(SFI_PERF="1", TMPDIR=os.getcwd())
limit_files(4096)
with pytest.raises(sfi.Error, match="for perf: File too large"):
    sfi.Module(sys.argv[1])
""")


def test_that_limit_where_only_files_can_be_executable(host):
    host("""
limit_files(4096)
if libc.prctl(65, 1, 0, 0, 0) == 0:  # PR_SET_MDWE
    with pytest.raises(sfi.Error, match="needs a file in this process: File too large"):
        exercise()
""")


@pytest.mark.parametrize("name", ["memfd_create", "statx", "membarrier", "personality", "openat2"])
def test_a_system_call_that_the_loader_can_do_without(host, name):
    host(f"deny({name!r}); exercise()")


def test_paths_mean_the_same_without_openat2(host):
    """As under systemd's RestrictSUIDSGID."""
    host(f"""
deny("openat2")
os.chdir({str(Path(__file__).parent)!r})
files = ["test_paths.py", "test_directories.py", "test_given_files.py", "test_public_files.py"]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--basetemp", sys.argv[2] + "/inner", *files]))
""")


@pytest.mark.parametrize("name", ["rt_tgsigqueueinfo", "tgkill"])
def test_time_limits_with_either_way_to_signal_a_thread(host, name):
    host(f"""
deny({name!r})
for function, *arguments in ["spin"], ["sleeps", 1 << 30]:
    with pytest.raises(sfi.Timeout):
        sfi.Domain(sfi.Module(sys.argv[1]), timeout=0.2).function(function)(*arguments)
""")


@pytest.mark.parametrize(
    "names", [["tgkill", "rt_tgsigqueueinfo"], ["rt_sigprocmask"], ["rt_sigtimedwait"]]
)
def test_a_system_call_that_a_promise_rests_on(host, names):
    host(f"""
deny(*{names})
with pytest.raises((sfi.Error, OSError), match={names[0]!r}):
    sfi.Domain(sfi.Module(sys.argv[1]), directories={{".": "rw"}})
""")


def test_read_implies_exec_is_seen_through_a_filter(host):
    host("""
module = sfi.Module(sys.argv[1])
libc.personality(0x400000)
deny("personality")
with pytest.raises(sfi.Error, match="READ_IMPLIES_EXEC"):
    sfi.Domain(module)
""")


def build(tmp_path, text, *flags, cc="gcc"):
    (tmp_path / "host.c").write_text(text)
    run(cc, "-g", "-pthread", f"-I{HOSTS}", tmp_path / "host.c", "-o", tmp_path / "host", *flags)
    return tmp_path / "host"


SHADOW_STACK_HOST = """
#include "host.h"
#include <sys/syscall.h>
TEST(refused) {
  /* No function that was called before this may return afterwards. */
  long result = SYS_arch_prctl;
  __asm__ volatile("syscall" : "+a"(result) : "D"(0x5001), "S"(1) : "rcx", "r11", "memory");
  if (result != 0) _exit(77);
  sfi_domain *domain;
  CHECK(sfi_domain_new(module, NULL, &domain) == SFI_INVALID);
  _exit(!strstr(sfi_last_error(), "shadow stack"));
}
"""


def test_a_shadow_stack(guest_path, sfi_flags, tmp_path):
    done = run(build(tmp_path, SHADOW_STACK_HOST, *sfi_flags), guest_path, "refused", status=None)
    if done.returncode == 77:
        pytest.skip("this processor or kernel has no shadow stacks")
    assert done.returncode == 0


SANITIZED_HOST = """
#include "host.h"
#include <sys/time.h>
static atomic_int ticks;
static void tick(int number) { ticks++; }
static void *work(void *has_domain) {
  if (!has_domain) return NULL;
  sfi_domain *domain = new_domain(NULL);
  call(domain, "churn", 100, 0);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT);
  OK(sfi_domain_free(domain));
  return NULL;
}
TEST(timer) {
  for (int round = 0; round < 2; round++) {
    struct sigaction action = {.sa_handler = tick, .sa_flags = SA_RESTART}, seen;
    CHECK(round ? signal(SIGALRM, tick) == tick : sigaction(SIGALRM, &action, NULL) == 0);
    CHECK(sigaction(SIGALRM, NULL, &seen) == 0 && seen.sa_handler == tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    for (long i = 0; i < 500 || ticks == 0; i++) on_threads(1, work, (void *)(long)(i % 50 == 0));
  }
}
"""


@pytest.mark.parametrize("package", ["sfi", "sfi-static"])
@pytest.mark.parametrize(
    ("cc", "sanitizer"), [("gcc", "thread"), ("gcc", "address"), ("clang", "thread")]
)
def test_a_sanitizer(guest_path, pkg_config_environment, tmp_path, package, cc, sanitizer):
    flags = run("pkg-config", "--cflags", "--libs", package, env=pkg_config_environment).stdout
    host = build(tmp_path, SANITIZED_HOST, f"-fsanitize={sanitizer}", *flags.split(), cc=cc)
    # Older sanitizers cannot start under a new kernel's address randomisation.
    fixed = ["setarch", "--addr-no-randomize"]
    if subprocess.run([*fixed, "true"], capture_output=True, check=False).returncode:
        fixed = []
    run(*fixed, host, guest_path, "timer", env={"ASAN_OPTIONS": "detect_leaks=0"})
