"""A shared object finds in a module what the dynamic linker and the shared C library would give it."""

import re

import pytest

import sfi
from support import refusal, run, run_module, run_native
from support.glibcs import NEW

MAIN = "void work(void); int main(void) { work(); }"


def old(**versions):
    return "".join(f'__asm__(".symver {name},{name}@{it}");\n' for name, it in versions.items())


def test_old_functions_that_have_a_twin(shop):
    first = "GLIBC_2.2.5"
    source = old(lgamma=first, pow10=first, cfree=first, pthread_yield=first, __secure_getenv=first)
    source += old(
        __pow_finite="GLIBC_2.15", __fmodf_finite="GLIBC_2.15", __gamma_r_finite="GLIBC_2.15"
    )
    source += r"""
    double lgamma(double), pow10(double), __pow_finite(double, double), __gamma_r_finite(double, int *);
    float __fmodf_finite(float, float);
    extern int signgam;
    int pthread_yield(void), cfree(void *);
    char *__secure_getenv(const char *);
    void work(void) {
        int sign;
        printf("%a %a %a %a\n", lgamma(-0.5), pow10(2.5), __pow_finite(2, 0.3), __fmodf_finite(7, 2.5));
        printf("%a\n", __gamma_r_finite(4.5, &sign));
        cfree(malloc(1));
        printf("%d %d %p\n", signgam, pthread_yield(), __secure_getenv("NONE"));
    }"""
    library = shop.library("old.c", source, "-lm", flags=["-fno-builtin"])
    assert shop.agree(shop.compile("main.c", MAIN), library).endswith("-1 0 (nil)\n")


@pytest.mark.parametrize("glibc", [NEW], indirect=True, ids=str)
def test_maths_that_has_a_newer_version_since_debian_12(shop, glibc):
    source = old(fmod="GLIBC_2.2.5", fmodf="GLIBC_2.2.5", exp10="GLIBC_2.2.5")
    source += r"""
    #include <errno.h>
    #include <math.h>
    double exp10(double);
    #define SHOW(call) errno = 0, printf("%a", call), printf(" %d\n", errno)
    void work(void) {
        double values[] = {0, -0.0, 7, -2.5, 1e-310, 400, -400, INFINITY, -INFINITY, NAN};
        for (int i = 0; i < 10; i++) {
            SHOW(exp10(values[i]));
            for (int j = 0; j < 10; j++) SHOW(fmod(values[i], values[j])), SHOW(fmodf(values[i], values[j]));
        }
    }"""
    library = shop.library("old.c", source, "-lm", flags=["-fno-builtin"])
    shop.agree(shop.compile("main.c", MAIN), library)


def test_an_old_condition_variable(shop):
    wait = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
    source = old(**{wait: "GLIBCXX_3.4.11"})
    source += f"void {wait}(void); void (*wait_for)(void) = {wait};"
    source += r'void work(void) { printf("%d\n", !!wait_for); }'
    shop.agree(shop.compile("main.c", MAIN), shop.library("old.c", source, "-lstdc++"))


def test_old_functions_that_did_something_else(shop):
    first = "GLIBC_2.2.5"
    source = old(glob=first, realpath=first, regexec=first, nftw=first, pthread_kill=first)
    source += old(sys_errlist="GLIBC_2.12", sys_nerr="GLIBC_2.12", sys_siglist="GLIBC_2.3.3")
    source += old(__free_hook=first, quick_exit="GLIBC_2.10")
    source += r"""
    #include <errno.h>
    #include <ftw.h>
    #include <glob.h>
    #include <pthread.h>
    #include <regex.h>
    #include <signal.h>
    extern const char *const sys_errlist[], *const sys_siglist[];
    extern const int sys_nerr;
    extern void *__free_hook, *__dso_handle;
    int __cxa_thread_atexit_impl(void *, void *, void *), nftw();
    static int visit(void) { return 2; }
    static void farewell(void *text) { puts(text), fflush(stdout); }
    void work(void) {
        const char *patterns[] = {FOLDER "/*", FOLDER "/dangling", FOLDER "/none*"};
        for (int i = 0; i < 3; i++) {
            glob_t found = {0};
            printf("%d", glob(patterns[i], GLOB_MARK, 0, &found));
            for (size_t n = 0; n < found.gl_pathc; n++) printf(" %s %x", found.gl_pathv[n], found.gl_flags);
        }
        glob_t own = {.gl_stat = (void *)sched_yield};
        printf(" %d", glob("anything", GLOB_ALTDIRFUNC, 0, &own));
        printf("\n%p", realpath("/", 0));
        regex_t pattern;
        regmatch_t match = {2, 3};
        regcomp(&pattern, "a", 0);
        printf(" %d %d", regexec(&pattern, "abc", 1, &match, REG_STARTEND), nftw(FOLDER, visit, 4, 16));
        printf(" %d %p\n", pthread_kill(pthread_self(), 0), __free_hook);
        for (int i = 0; i < sys_nerr; i++) puts(sys_errlist[i] ?: "-");
        for (int i = 0; i < 65; i++) puts(sys_siglist[i] ?: "-");
        __cxa_thread_atexit_impl(farewell, "farewell", &__dso_handle);
        quick_exit(0);
    }"""
    folder = shop.write("files/plain", "").parent
    (folder / "dangling").symlink_to("nowhere")
    inputs = (
        shop.compile("main.c", MAIN),
        shop.library("old.c", source, flags=[f'-DFOLDER="{folder}"']),
    )
    run("gcc", "-o", shop.folder / "native", *inputs, f"-Wl,-rpath,{shop.folder}")
    expected = run_native(shop.folder / "native").stdout
    assert expected.endswith("farewell\n")
    assert run_module(shop.link(*inputs), options=["--dir", folder]).stdout == expected


def test_an_old_memory_stream(shop):
    source = old(fmemopen="GLIBC_2.2.5")
    source += r"""
    void work(void) {
        const char *modes[] = {"r", "w", "a", "r+", "w+", "a+", "rb", "wb", "ab+", "wb+"};
        for (int round = 0; round < 500; round++) {
            char bytes[12] = "abcde", got[8];
            FILE *file = fmemopen(bytes, rand() % 12, modes[round % 10]);
            if (!file) continue;
            setbuf(file, 0);
            for (int step = 0; step < 6; step++) {
                int count = rand() % 6;
                switch (rand() % 3) {
                case 0: printf("r%zu ", fread(got, 1, count, file)); break;
                case 1: printf("w%zu ", fwrite("XY\0ZW", 1, count, file)); break;
                case 2: printf("s%d ", fseek(file, count - 1, rand() % 3));
                }
                printf("%ld ", ftell(file));
            }
            fclose(file);
            for (int i = 0; i < 12; i++) printf("%02x", bytes[i]);
            puts("");
        }
    }"""
    shop.agree(shop.compile("main.c", MAIN), shop.library("old.c", source))


OWN_STRLEN = r"""
int calls;
size_t strlen(const char *text) { size_t n = 0; for (calls++; text[n]; n++); return n + 100; }
int _nl_find_msg(void) { return calls += 1000; }
"""


@pytest.mark.parametrize("is_archived", [False, True])
def test_the_c_library_keeps_its_own_functions(shop, is_archived):
    library = shop.library("own.c", OWN_STRLEN, flags=["-fno-builtin"])
    other = 'size_t strlen(const char *); int other(void) { return strlen("abc"); }'
    main = r"""
    size_t strlen(const char *);
    extern int calls;
    int other(void), _nl_find_msg(void);
    int main(void) {
        puts("hello"), perror(0);
        int own = strlen("ab"), others = other();
        printf("%d %d %d\n", own, others, _nl_find_msg());
    }"""
    program = shop.compile("main.c", main, "-fno-builtin")
    if is_archived:
        run("ar", "rc", shop.folder / "libmain.a", program)
        program = shop.folder / "libmain.a"
    second = shop.library("other.c", other, flags=["-fno-builtin"])
    assert shop.agree(program, library, second) == "hello\n102 103 1002\n"


def test_a_library_exports_its_own_function_of_that_name(shop):
    library = shop.library("own.c", "int abs(int x) { return 7; }", flags=["-fno-builtin"])
    assert sfi.Domain(sfi.Module(shop.link(library))).function("abs")(-1) == 7


def test_a_library_that_wraps_the_allocator(shop):
    source = r"""
    #include <dlfcn.h>
    #include <malloc.h>
    #include <string.h>
    static volatile int calls;
    void *malloc(size_t size) {
        static void *(*next)(size_t);
        if (!next) next = dlsym(RTLD_NEXT, "malloc");
        return calls++, next(size);
    }
    void work(void) {
        int before = calls;
        free(strdup("text"));
        malloc_trim(0);
        printf("%d\n", calls - before);
    }"""
    library = shop.library("wrap.c", source, flags=["-fno-builtin"])
    assert shop.agree(shop.compile("main.c", MAIN), library) == "1\n"


def test_two_objects_still_may_not_define_one_name(shop):
    twice = [shop.compile(f"{name}.c", "int rand(void) { return 1; }") for name in "ab"]
    inputs = shop.compile("main.c", MAIN), *twice, shop.library("c.c", "void work(void) {}")
    done = run("sfi-link", "-o", shop.folder / "module.sfi", *inputs, status=1)
    assert "multiple definition of `rand'" in done.stderr


def test_symbols_are_found_by_name_and_by_address(shop):
    inner = shop.library(
        "inner.c",
        """int deep[4] = {5}; int which(void) { return 2; }
        int first(void) { return 10; } int second(void) { return 20; }
        __asm__(".symver first,changed@ONE; .symver second,changed@@TWO");""",
        versions="ONE {}; TWO {} ONE;",
    )
    outer = r"""
    #include <dlfcn.h>
    int hook(void);
    int which(void) { return hook(); }
    int next(void) { return ((int (*)(void))dlsym(RTLD_NEXT, "which"))(); }
    long double wide(long double x) { return x * 3; }
    static int unnamed(int x) { return x * 5; }
    void *private(void) { return unnamed; }"""
    main = r"""
    #include <dlfcn.h>
    #include <string.h>
    int next(void);
    void *private(void);
    int hook(void) { return 1; }
    static int call(void *function) { return function ? ((int (*)(void))function)() : -1; }
    static void describe(void *address) {
        Dl_info info;
        if (!dladdr(address, &info)) return (void)puts("nowhere");
        printf("%s %s %d %.3s\n", basename(info.dli_fname), info.dli_sname ?: "-",
               info.dli_sname ? (int)(address - info.dli_saddr) : 0, (char *)info.dli_fbase + 1);
    }
    int main(void) {
        void *inner = dlopen("libinner.so", RTLD_NOW), *outer = dlopen("libouter.so", RTLD_LAZY);
        void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(0, RTLD_NOW), inner, outer};
        const char *names[] = {"which", "changed", "next", "hook", "absent"};
        for (int h = 0; h < 5; h++)
            for (int n = 0; n < 5; n++) {
                int result = call(dlsym(handles[h], names[n]));
                printf("%d/%d ", result, !!dlerror());
            }
        printf("%d %d %d\n", call(dlvsym(inner, "changed", "ONE")), call(dlvsym(inner, "changed", "SIX")), next());
        printf("%ld\n", ((long (*)(const char *))dlsym(RTLD_DEFAULT, "a64l"))("sfi"));
        printf("%d", dlsym(outer, "next") == next);
        printf(" %d", !dlopen("libabsent.so", RTLD_NOW));
        printf(" %d", !!strstr(dlerror(), "libabsent.so"));
        printf(" %d %d\n", !dlerror(), dlclose(inner));
        describe(dlsym(outer, "deep") + 5), describe(next + 1), describe(dlsym(outer, "wide"));
        describe(private()), describe(&inner);
    }"""
    inputs = shop.compile("main.c", main, "-D_GNU_SOURCE"), shop.library("outer.c", outer, inner)
    assert "libinner.so deep 5 ELF\nlibouter.so next 1 ELF\n" in shop.agree(*inputs)


def test_exit_handlers_and_destructors_keep_their_order(shop):
    source = """
    #define SAY(what) static void what(void) { puts(NAME " " #what); }
    SAY(early) SAY(late)
    __attribute__((destructor)) SAY(destructor)
    __attribute__((constructor)) static void start(void) { atexit(early); }
    namespace { struct Global { ~Global() { puts(NAME " global"); } } global; }
    """

    def text(name, rest):
        return f'#define NAME "{name}"' + source + rest

    inner = shop.library("inner.cc", text("inner", "void inner() { atexit(late); }"))
    outer = text("outer", "void inner(); void outer() { inner(), atexit(late); }")
    main = shop.compile(
        "main.cc", text("main", "void outer(); int main() { atexit(late), outer(); }")
    )
    printed = shop.agree(main, shop.library("outer.cc", outer, inner), "-lstdc++")
    assert "main destructor\nouter destructor\nouter global\nouter early\n" in printed


def test_the_runtime_of_go_is_refused(shop):
    library = shop.library("go.c", '__attribute__((section(".go.buildinfo"))) char info[32] = {1};')
    for file in library, shop.folder / "go.o":
        assert "built by Go" in refusal("sfi-rewrite", file)


def test_a_resolver_may_use_the_c_library(shop):
    source = r"""
    #include <errno.h>
    #include <string.h>
    char name[] = "abc";
    static int one(void) { return 1; }
    static int two(void) { return 2; }
    static void *choose(void) { return errno = 0, strlen(name) == 3 ? two : one; }
    int public(void) __attribute__((ifunc("choose")));
    static int private(void) __attribute__((ifunc("choose")));
    __attribute__((constructor)) static void start(void) { printf("%d ", public()); }
    void work(void) { printf("%d %d\n", public(), private()); }"""
    library = shop.library("a.c", source, flags=["-fstack-protector-all", "-fno-plt"])
    assert shop.agree(shop.compile("main.c", MAIN), library) == "2 2 2\n"


def test_old_logarithms_give_their_own_nan(shop):
    names = ["log", "logf", "log2", "log2f"]
    source = old(**dict.fromkeys(names, "GLIBC_2.2.5"))
    source += r"""
    #include <errno.h>
    #include <fenv.h>
    #include <math.h>
    static volatile double values[] = {2.5, 0, -0.0, -1, -INFINITY, INFINITY, NAN, -NAN};
    #define SHOW(function) for (int i = 0; i < 8; i++) { \
        errno = 0, feclearexcept(FE_ALL_EXCEPT); \
        double result = function(values[i]); \
        printf("%a %d %d\n", result, errno, fetestexcept(FE_INVALID | FE_DIVBYZERO)); }
    void work(void) { SHOW(log) SHOW(logf) SHOW(log2) SHOW(log2f) }"""
    library = shop.library("old.c", source, "-lm", flags=["-fno-builtin"])
    shop.agree(shop.compile("main.c", MAIN), library)


def test_plugins_of_one_name_are_told_apart_by_their_folders(shop):
    plugins = []
    for number, folder in enumerate(["one/lib", "two/lib", "xtwo/lib"]):
        compiled = shop.compile(f"{folder}/core.c", f"int which(void) {{ return {number}; }}")
        plugins.append(compiled.with_suffix(".so"))
        run("gcc", "-shared", "-o", plugins[-1], compiled)
    main = r"""
    #include <dlfcn.h>
    int main(int count, char **paths) {
        while (*++paths) {
            void *plugin = dlopen(*paths, RTLD_NOW);
            printf("%d ", plugin ? ((int (*)(void))dlsym(plugin, "which"))() : -!!dlerror());
        }
    }"""
    module = shop.link(shop.compile("main.c", main), *plugins)
    paths = ["./one/lib/core.so", "two/lib/core.so", "/moved/xtwo//lib/./core.so", plugins[1]]
    paths += ["two/lib/../../one/bin/../lib/core.so", "lib/core.so", "core.so"]
    assert run_module(module, *paths).stdout == "0 1 2 1 0 -1 -1 "


def test_an_old_memcpy_beside_the_programs_own_memmove(shop):
    source = old(memcpy="GLIBC_2.2.5")
    source += 'void work(void) { char to[4]; puts(memcpy(to, "abc", 4)); }'
    main = """
    void *memmove(void *to, const void *from, size_t count) {
        volatile char *target = to;
        for (size_t i = 0; i < count; i++) {
            size_t at = to < from ? i : count - 1 - i;
            target[at] = ((const char *)from)[at];
        }
        return to;
    }"""
    library = shop.library("a.c", "#include <string.h>\n" + source, flags=["-fno-builtin"])
    assert shop.agree(shop.compile("main.c", MAIN + main, "-fno-builtin"), library) == "abc\n"


def test_a_resolver_may_call_another_librarys_ifunc(shop):
    inner = """static int one(void) { return 1; } static void *pick(void) { return one; }
    int level(void) __attribute__((ifunc("pick"))); int zlevel(void) __attribute__((ifunc("pick")));"""
    outer = r"""int level(void), zlevel(void);
    static int one(void) { return 1; }
    static int two(void) { return 2; }
    static void *choose(void) { return level() + zlevel() == 2 ? two : one; }
    static int private(void) __attribute__((ifunc("choose")));
    int public(void) __attribute__((ifunc("choose")));
    void work(void) { printf("%d %d\n", private(), public()); }"""
    library = shop.library("outer.c", outer, shop.library("inner.c", inner), flags=["-fno-plt"])
    assert shop.agree(shop.compile("main.c", MAIN), library) == "2 2\n"


def test_an_ifunc_has_one_address(shop):
    source = """static int one(void) { return 1; } static void *pick(void) { return one; }
    int chosen(void) __attribute__((ifunc("pick")));"""
    main = r"""
    #include <dlfcn.h>
    #include <string.h>
    int chosen(void);
    int main(void) { printf("%d %d", dlsym(0, "chosen") == chosen, dlsym(0, "strlen") == strlen); }"""
    assert shop.agree(shop.compile("main.c", main), shop.library("a.c", source)) == "1 1"


def test_the_maths_library_is_found_when_only_the_program_names_it(shop):
    main = r"""
    #include <dlfcn.h>
    int main(void) {
        double (*global)(double) = dlsym(0, "cos"), (*own)(double) = dlsym(dlopen("libm.so.6", RTLD_NOW), "sin");
        printf("%a %a", global(1), own(1));
    }"""
    shop.agree(shop.compile("main.c", main), shop.library("a.c", ""), "-lm")


def test_the_maths_library_has_its_place_in_the_search(shop):
    source = r'double cos(double); int main(void) { printf("%g", cos(0)); }'
    main = shop.compile("main.c", source, "-fno-builtin")
    library = shop.library("a.c", "double cos(double x) { return 42; }")
    assert shop.agree(main, "-lm", library) == "1"
    assert shop.agree(main, library, "-lm") == "42"


def test_a_backtrace_names_exported_functions(shop):
    source = """#include <execinfo.h>
    __attribute__((noipa)) static void unnamed(void) {
        void *frames[2];
        char **lines = backtrace_symbols(frames, backtrace(frames, 2));
        printf("%s\\n%s\\n", lines[0], lines[1]);
        free(lines);
        fflush(stdout);
        backtrace_symbols_fd(frames, 2, 1);
        backtrace_symbols_fd((void *[]){0}, 1, 1);
    }
    void work(void) { unnamed(); fflush(stdout); }"""
    inputs = [shop.compile("main.c", MAIN), shop.library("a.c", source)]
    run("gcc", "-o", shop.folder / "native", *inputs, f"-Wl,-rpath,{shop.folder}")
    outputs = [run_native(shop.folder / "native").stdout, run_module(shop.link(*inputs)).stdout]
    native, sandboxed = (re.sub(r"[-+]?0x\w+|\(nil\)", "N", it) for it in outputs)
    assert "liba.so(workN) [N]" in native
    assert sandboxed == native
