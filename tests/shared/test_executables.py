"""Executables as input: how they start, their copied variables and their thread-local data."""

import json
import os
import shutil

import pytest

from support import POLICIES, each_link, need_cpu, refusal, run, run_module, run_native
from support.glibcs import OTHER_GLIBCS
from support.testbin import LEVELS, Build, programs

FORMS = {
    "bfd": ["-pie"],
    "static": ["-static-pie"],
    "lld": ["-pie", "-fuse-ld=lld", "-s", "-rdynamic", "-Wl,-z,notext"],
    "static-relr": ["-static-pie", "-s", "-Wl,-z,pack-relative-relocs"],
    "gold": ["-pie", "-fuse-ld=gold", "-s"],
}

# Those that run without `--long`.
QUICK = {"classes", "exceptions", "flavours", "function_identity", "locks", "streams", "setjmp"}
QUICK |= {"jumps_in_kept_code", "system_call_range"}

# Code that no linker accepts for a position-independent executable, or that looks at how it was linked.
NOT_PIE = {"symbols", "addresses_without_pic", "absolute_addresses", "odd_system_archives"}
NOT_PIE |= {"fs_operands", "contended_guards", "kept_for_own_use", "narrow_addresses"}


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_a_program_of_testbins:
        return
    cases = []
    for turn, program in enumerate(programs()):
        stem = program.name.split("/")[-1].split(".")[0]
        if program.in_corpus or stem in NOT_PIE:
            continue
        if metafunc.config.getoption("long"):
            # A static program can have no relocation in its code.
            forms = [it for it in FORMS if "static" not in it or stem != "pointers_in_text"]
            cases += [(program, form, n + turn) for n, form in enumerate(forms)]
        elif stem in QUICK:
            cases += [(program, "bfd", 0), (program, "static", 1)]
    names = [f"{program.name}-{form}" for program, form, _ in cases]
    metafunc.parametrize("program, form, turn", cases, ids=names)


def test_a_program_of_testbins(program, form, turn, tmp_path):
    need_cpu(*program.words("cpu"))
    toolchains = [it for it in program.toolchains() if not {"-fno-pic", "-fno-pie"} & set(it[1])]
    cc, variant = toolchains[turn % len(toolchains)]
    build = Build(cc, LEVELS[(turn + 1) % len(LEVELS)], (*variant, "-fPIE"))
    executable = tmp_path / "program"
    objects = program.compile(build, tmp_path)
    run("gcc", "-o", executable, *FORMS[form], *objects, *program.words("link"))

    def words(directive, side):
        (tmp_path / side).mkdir(exist_ok=True)
        return [it.replace("{scratch}", str(tmp_path / side)) for it in program.words(directive)]

    [status] = map(int, program.words("status") or [0])
    native = run_native(executable, *words("args", "native"), status=status)
    options = words("run", "domain")
    done = run_module(executable, *words("args", "domain"), options=options, status=status)
    assert (done.stdout, done.stderr) == (native.stdout, native.stderr)


STARTING = r"""
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>
extern char **environ;
static void early(int count, char **words, char **unused) { printf("preinit %s\n", words[count - 1]); }
__attribute__((used, section(".preinit_array"))) static void *entry = early;
static void handler(void) { puts("constructor's handler"); }
__attribute__((constructor)) static void first(void) { puts("constructor"), atexit(handler), setenv("A", "1", 1); }
__attribute__((destructor)) static void last(void) { puts("destructor"); }
extern char *program_invocation_short_name;
int main(int count, char **words, char **environment) {
    printf("%d %s %s %d\n", count, words[1], program_invocation_short_name, environment == environ);
    printf("%s %lu\n", getenv("A"), getauxval(AT_PAGESZ));
    if (count > 2) pthread_exit(0);
    return 3;
}
"""
NOISY = r"""
static void handler(void) { puts("library's handler"); }
__attribute__((constructor)) static void first(void) { puts("library starts"), atexit(handler); }
__attribute__((destructor)) static void last(void) { puts("library ends"); }
"""


@pytest.mark.parametrize("form", FORMS)
def test_the_order_of_starting_and_ending(form, shop):
    libraries = [] if "static" in form else [shop.library("noisy.c", NOISY)]
    program = shop.executable("main.c", STARTING, *FORMS[form], *libraries)
    assert "2 word main 1\n1 4096\n" in shop.same(program, "word", status=3)
    assert "destructor" in shop.same(program, "word", "ends by pthread_exit")


@pytest.mark.parametrize("glibc", OTHER_GLIBCS, indirect=True, ids=str)
@pytest.mark.parametrize("form", ["bfd", "static"])
def test_starting_with_another_glibc(form, glibc, shop):
    program = shop.executable("main.c", STARTING, *FORMS[form], "-lpthread")
    assert "2 word main 1\n1 4096\n" in shop.same(program, "word", status=3)


def test_a_start_of_its_own_sees_the_initial_stack(shop):
    text = r"""
        __attribute__((constructor)) static void never(void) { puts("only __libc_start_main runs this"); }
        __attribute__((used)) static void start(long *stack) {
            printf("%ld %s %p\n", stack[0], (char *)stack[2], (void *)stack[3]);
            exit(4);
        }
        __asm__(".text; .globl _start; _start: mov %rsp, %rdi; call start");
    """
    program = shop.executable("main.c", text, "-nostartfiles")
    assert shop.same(program, "word", status=4) == "2 word (nil)\n"


COPIED = r"""
#include <string.h>
int table[5] = {1, 2, 3, 4, 5}, after[2] = {100, 200}, zero;
extern int alias[5] __attribute__((weak, alias("table")));
const char *const names[] = {"one", "two"};
size_t (*measure)(const char *) = strlen;
static int seven(void) { return 7; }
static void *resolve(void) { return seven; }
int chosen(void) __attribute__((ifunc("resolve")));
int (*resolved)(void) = chosen;
int *where(void) { return alias; }
__attribute__((constructor)) static void first(void) { zero = table[4]++; }
"""
COPYING = r"""
#include <math.h>
#include <time.h>
#include <unistd.h>
extern int table[5], after[2], zero, *where(void), (*resolved)(void);
extern const char *const names[];
extern size_t (*measure)(const char *);
extern char **environ;
int *volatile end = table + 5, *volatile before = after - 1;
int main(int count, char **words) {
    int sum = 0;
    for (int *next = table; next != end; next++) sum += *next;
    printf("%d %d %d %d %s", sum, before[1], zero, where() == table, names[count - 2]);
    printf(" %zu %d\n", measure("four"), resolved());
    /* The C library's own, which it reads and writes too. */
    printf("%d ", optind);
    int option = getopt(count, words, "x:");
    printf("%c %s %d\n", option, optarg, optind);
    static char *own[] = {"TZ=ABC-3", NULL};
    environ = own;
    tzset();
    volatile double half = -0.5;
    half = lgamma(half);
    printf("%s %ld %d\n", tzname[0], timezone, signgam);
    fflush(stdout);
    stdout = stderr;
    puts("elsewhere");
}
"""


@pytest.mark.parametrize("form", ["bfd", "lld", "gold"])
def test_copied_variables(form, shop):
    program = shop.executable("main.c", COPYING, *FORMS[form], shop.library("a.c", COPIED), "-lm")
    assert run("readelf", "-rW", program).stdout.count("R_X86_64_COPY") >= 12
    assert shop.same(program, "-x", "y") == "16 100 5 1 two 4 7\n1 x y 3\nABC -10800 -1\n"


def test_the_copied_variables_of_cxx(shop):
    text = r"""
        #include <iostream>
        #include <sstream>
        #include <stdexcept>
        #include <vector>
        struct Own : std::runtime_error { using runtime_error::runtime_error; };
        int main() {
            std::stringstream text("7");
            int index;
            text >> index;
            try { std::vector<int>(1).at(index); } catch (const std::logic_error &) { std::cout << "at\n"; }
            try { throw Own("own"); } catch (const std::exception &it) { std::cerr << it.what() << std::endl; }
        }
    """
    program = shop.executable("main.cc", text, "-lstdc++")
    assert "R_X86_64_COPY" in run("readelf", "-rW", program).stdout
    assert shop.same(program) == "at\n"


def test_a_copied_variable_that_has_gone_is_named(shop):
    library = shop.library("a.c", "int gone = 1;")
    program = shop.executable("main.c", "extern int gone; int main(void) { return gone; }", library)
    shop.library("a.c", "int other;")
    assert "copies the variable gone" in run_module(program, status=125).stderr


def test_a_function_that_has_gone_faults_only_if_it_is_called(shop):
    library = shop.library("a.c", "int gone(void) { return 0; }")
    text = "int gone(void); int main(int count, char **words) { return count > 1 ? gone() : 5; }"
    program = shop.executable("main.c", text, library)
    shop.library("a.c", "int other;")
    assert shop.same(program, status=5) == ""
    assert "gone" in run_module(program, "call", status=139).stderr
    assert "warning" in run("sfi-link", "-o", shop.folder / "m.sfi", program).stderr


THREAD_LOCAL = r"""
#include <errno.h>
#include <pthread.h>
__thread char own[3] __attribute__((aligned(OWN))) = {1, 2, 3}, zeros[5];
__thread const char *word = "word";
extern __thread int theirs;
int read_own(void);
static void *show(void *unused) {
    errno = 9;
    printf("%d %d %s %d %d", own[2]++, zeros[4]++, word, theirs++, (int)((long)own % OWN));
    printf(" %d %d\n", read_own(), errno);
    return 0;
}
int main(void) {
    show(0), show(0);
#ifdef THREADS
    pthread_t thread;
    if (pthread_create(&thread, 0, show, 0) || pthread_join(thread, 0)) return 1;
#endif
}
"""
THEIRS = r"""
__thread int theirs __attribute__((aligned(THEIRS))) = 40;
extern __thread char own[3];
int read_own(void) { return own[2] + theirs; }
"""


@pytest.mark.parametrize(
    ("own", "theirs", "form", "threads"),
    [(1, 4, "bfd", 0), (1, 256, "lld", 1), (4096, 4, "gold", 0), (64, 128, "static", 1)],
)
def test_thread_local_data(own, theirs, form, threads, shop):
    make = shop.compile if form == "static" else lambda *it: shop.library(*it[:2], flags=it[2:])
    library = make("a.c", THEIRS, f"-DTHEIRS={theirs}")
    flags = [f"-DOWN={own}", *["-DTHREADS"] * threads]
    program = shop.executable("main.c", THREAD_LOCAL, *FORMS[form], library, flags=flags)
    first = "3 0 word 40 0 45 9\n"
    assert shop.same(program) == first + "4 1 word 41 0 47 9\n" + first * threads


def has_threads(module):
    return json.loads(run("sfi-verify", "--json", module).stdout)["threads"]


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("a.c", "int main(void) {}", [], False),
        ("a.c", "int main(void) {}", ["-static-pie"], False),
        (
            "a.cc",
            "#include <thread>\nint main() { std::thread([] {}).join(); }",
            ["-lstdc++"],
            True,
        ),
        ("a.c", 'int main(void) {\n#pragma omp parallel\nputs("");\n}', ["-fopenmp"], True),
    ],
    ids=["plain", "static", "c++", "openmp"],
)
def test_threads_are_picked(name, text, flags, expected, shop):
    program = shop.executable(name, text, *flags, flags=["-fopenmp"])
    assert has_threads(shop.link(program)) == expected
    run_module(shop.folder / "module.sfi")
    if expected:
        assert not has_threads(shop.link(program, "--no-threads"))


def test_the_program_s_symbols_come_first(shop):
    library = shop.library(
        "a.c",
        """int hook(void) { return 1; } int main(void) { return 9; }
        int call(void) { void *volatile block = malloc(1); return hook() + !block; }""",
    )
    text = r"""
        #include <dlfcn.h>
        void *__libc_malloc(size_t);
        static int count;
        void *malloc(size_t size) { return count++, __libc_malloc(size); }
        int hook(void) { return 2; }
        int call(void);
        int main(void) {
            int before = count, result = call();
            printf("%d %d", result, count - before);
            printf(" %d\n", dlsym(RTLD_DEFAULT, "main") == main);
        }
    """
    program = shop.executable("main.c", text, "-rdynamic", library, flags=["-D_GNU_SOURCE"])
    assert shop.same(program) == "2 1 1\n"


@pytest.mark.parametrize(("form", "policy"), [("bfd", POLICIES[1]), ("static", POLICIES[2])])
def test_other_policies_and_profiles(form, policy, shop):
    program = shop.executable("main.c", STARTING, *FORMS[form])
    module = shop.folder / "main"
    expected = run_native(program, "word", status=3).stdout
    moved = program.rename(shop.folder / "moved")
    for options in each_link(module, moved, policy=policy):
        assert (
            run_module(module, "word", options=options, policy=policy, status=3).stdout == expected
        )


def test_no_unwind_rule_depends_on_where_a_plt_entry_was(shop):
    """A static program calls `memcpy` through its PLT, and a thread may be cancelled there."""
    program = shop.executable("main.c", "int main(void) {}", "-static-pie")
    assert "(rip): 0" in run("readelf", "--debug-dump=frames", program).stdout
    # The module has one such rule for its own PLT, which stays where the linker put it.
    assert run("readelf", "--debug-dump=frames", shop.link(program)).stdout.count("(rip): 0") == 1


def test_a_fault_names_the_function(shop):
    text = "__attribute__((noipa)) int crash(int *p) { return *p; } int main(void) { return !crash(0); }"
    report = run_module(shop.executable("main.c", text), status=139).stderr
    assert "in crash+0x" in report
    assert "main+0x" in report


def test_by_name_and_through_a_link(shop):
    library = shop.library("real/lib/a.c", "int answer(void) { return 42; }")
    text = 'int answer(void); int main(int n, char **words) { printf("%s %d", *words, answer()); }'
    flags = [f"-L{library.parent}", "-la", "-Wl,-rpath,$ORIGIN/lib"]
    (shop.folder / "bin").mkdir()
    (shop.folder / "bin/named").symlink_to(shop.executable("real/main.c", text, *flags))
    variables = {"PATH": f"{shop.folder}/bin:{os.environ['PATH']}"}
    assert run("sfi-run", "named", env=variables).stdout == "named 42"
    run("sfi-link", "-o", "named", "named", env=variables, cwd=shop.folder)
    # A module in the working directory comes before the search, and needs no library.
    library.unlink()
    assert run("sfi-run", "named", env=variables, cwd=shop.folder).stdout == "named 42"
    assert "cannot find liba.so" in run("sfi-run", "named", env=variables, status=125).stderr


@pytest.mark.parametrize("fortify", [0, 2])
def test_it_finds_its_own_path(fortify, shop):
    text = r"""
        #include <limits.h>
        #include <unistd.h>
        int main(int count, char **words) {
            char link[40], path[PATH_MAX];
            printf("%.*s\n", (int)readlink("/proc/self/exe", path, sizeof path - count), path);
            sprintf(link, "/proc/%d/exe", getpid());
            printf("%zd %zd\n", readlinkat(-1, link, path, 2 + count), readlink("/proc/self/exec", path, 9));
            puts(realpath(link, path)), puts(realpath(link, NULL));
        }
    """
    program = shop.executable("main.c", text, flags=[f"-D_FORTIFY_SOURCE={fortify}"])
    (shop.folder / "link").symlink_to(program)
    assert shop.same(shop.folder / "link") == f"{program}\n3 -1\n{program}\n{program}\n"


def test_what_cannot_be_run_is_refused(shop):
    def complaint(*words):
        done = run("sfi-run", *words, status=125)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1)
        return done.stderr

    text = "int main(void) {}"
    fixed = shop.executable("fixed.c", text, "-no-pie")
    assert "an executable for a fixed address" in complaint(fixed)
    assert "-pie" in refusal("sfi-link", "-o", shop.folder / "m.sfi", fixed)
    script = shop.write("script", "#!/bin/sh\n")
    script.chmod(0o755)
    assert "name its interpreter" in complaint(script)
    assert "no such program in PATH" in complaint("no-such-program")
    library = shop.library("a.c", "int f(void) { return 0; }")
    assert "no `main`" in complaint(library)

    program, static = shop.executable("b.c", text), shop.executable("c.c", text, "-static-pie")
    assert "no library or plugin" in complaint("--plugin", library, static)
    module = shop.link(program)
    assert "give --plugin to the sfi-link" in complaint("--plugin", library, module)
    assert "a module already" in refusal("sfi-link", "-o", shop.folder / "m.sfi", module)
    assert "a second executable" in refusal(
        "sfi-link", "-o", module, program, shop.executable("d.c", text)
    )


def test_nothing_that_poses_as_a_module_reaches_the_linker(shop):
    program = shop.executable("main.c", "int main(void) {}")
    posing = shutil.copy(program, shop.folder / "main.sfi")
    program.chmod(0o644)
    cache = {"SFI_CACHE_DIR": shop.folder / "cache"}
    assert run("sfi-run", posing, status=125, env=cache).stderr.startswith("sfi-run: ")
    assert "chmod +x" in run("sfi-run", program, status=125, env=cache).stderr
    assert not cache["SFI_CACHE_DIR"].exists()
