"""With no grant, the C library has its character sets, the domain's user and the main thread's stack."""

import errno
import os
import platform
import signal
from pathlib import Path

import pytest

import sfi
from support import each_link, run, run_module, run_native
from support.glibcs import OTHER_GLIBCS


def with_each_glibc(test):
    test = pytest.mark.usefixtures("glibc")(test)
    return pytest.mark.parametrize("glibc", [None, *OTHER_GLIBCS], indirect=True, ids=str)(test)


# Prints a digest of what each set makes of a sample of Unicode, of that back again, and of arbitrary bytes.
EVERY_SET = r"""
#include <errno.h>
#include <iconv.h>
#include <string.h>
static unsigned long digest;
static size_t convert(const char *to, const char *from, char *in, size_t left, size_t step, char *start) {
    iconv_t converter = iconv_open(to, from);
    if (converter == (iconv_t)-1) return printf(" none"), 0;
    char *out = start;
    size_t room = 1 << 18;
    while (iconv(converter, &in, &left, &out, &room) == -1 && left >= step)
        digest = digest * 31 + errno + left, in += step, left -= step;
    iconv(converter, 0, 0, &out, &room);
    iconv_close(converter);
    for (char *byte = start; byte < out; byte++) digest = digest * 31 + *byte;
    printf(" %td %lx", out - start, digest);
    return out - start;
}
int main(void) {
    static unsigned text[4000];
    static char name[99], similar[120], noise[2000], there[1 << 18], back[1 << 18];
    for (int i = 0; i < 4000; i++) text[i] = i < 1500 ? i : 1500 + (i - 1500) * 21;
    for (int i = 0; i < 2000; i++) noise[i] = rand();
    while (scanf("%98s", name) == 1) {
        digest = 0;
        printf("%s", name);
        size_t size = convert(name, "WCHAR_T", (char *)text, sizeof text, 4, there);
        convert("UTF-8", name, there, size, 1, back);
        convert("UTF-8", name, noise, sizeof noise, 1, back);
        convert(strcat(strcpy(similar, name), "TRANSLIT"), "WCHAR_T", (char *)text, 1200, 4, there);
        puts("");
    }
}"""


@pytest.mark.parametrize("options", [[], ["--threads"]])
def test_every_character_set(shop, options):
    names = run("iconv", "-l").stdout
    program = shop.compile("sets.c", EVERY_SET)
    run("gcc", "-o", shop.folder / "native", program)
    expected = run_native(shop.folder / "native", stdin=names).stdout.splitlines()
    assert any(line.startswith("SHIFT_JIS/") and "none" not in line for line in expected)
    module = shop.folder / "module.sfi"
    for run_options in each_link(module, program, *options, with_profile=not options):
        assert run_module(module, options=run_options, stdin=names).stdout.splitlines() == expected


@with_each_glibc
def test_a_module_has_the_compilers_c_library(shop, glibc):
    source = "#include <gnu/libc-version.h>\nint main(void) { puts(gnu_get_libc_version()); }"
    version = glibc.version if glibc else platform.libc_ver()[1]
    assert run_module(shop.link(shop.compile("main.c", source))).stdout == f"{version}\n"


def test_a_new_domain_has_no_converters_to_copy(shop):
    sections = run("size", "-A", shop.link(shop.compile("sets.c", EVERY_SET))).stdout.splitlines()
    sizes = [int(line.split()[1]) for line in sections if line.startswith((".data", ".sfi.image "))]
    assert 0 < sum(sizes) < 100_000


def locale_options(shop, source, encoding):
    """Makes a locale, and returns the options of sfi-run that choose it."""
    run("localedef", "-c", "-f", encoding, "-i", source, shop.folder / "made", status=None)
    return ["--dir", shop.folder, "--env", f"LOCPATH={shop.folder}", "--env", "LANG=made"]


# Each way to choose a locale, in a program that prints its argument's first wide character.
CHOOSERS = {
    "setlocale.c": 'setlocale(LC_CTYPE, ""), mbstowcs(wide, text, 1);',
    "newlocale.c": 'uselocale(newlocale(LC_CTYPE_MASK, "", 0)), mbstowcs(wide, text, 1);',
    "locale.cc": 'DECODE(std::use_facet<Facet>(std::locale("")));',
    "combined.cc": 'DECODE(std::use_facet<Facet>(std::locale({}, "", std::locale::ctype)));',
    "facet.cc": 'DECODE(*new std::codecvt_byname<wchar_t, char, mbstate_t>(""));',
}
DECODER = r"""
#include <locale.h>
#include <string.h>
#ifdef __cplusplus
#include <locale>
typedef std::codecvt<wchar_t, char, mbstate_t> Facet;
#define DECODE(...) mbstate_t state{}; const char *in; wchar_t *out; \
    (__VA_ARGS__).in(state, text, text + strlen(text), in, wide, wide + 1, out)
#endif
int main(int count, char **words) {
    wchar_t wide[1] = {0};
    const char *text = words[1];
    CHOOSE
    printf("%x", *wide);
}"""


def decoder(shop, name):
    return shop.compile(name, DECODER.replace("CHOOSE", CHOOSERS[name]))


def test_each_way_to_a_locale_in_another_encoding(shop):
    options = locale_options(shop, "ja_JP", "EUC-JP")
    for name in CHOOSERS:
        module = shop.link(decoder(shop, name), "-lstdc++")
        text = os.fsdecode("日".encode("euc-jp"))
        assert run_module(module, text, options=options).stdout == "65e5", name


@with_each_glibc
def test_a_locale_has_the_encoding_of_any_that_glibc_supports(shop):
    lines = Path("/usr/share/i18n/SUPPORTED").read_text().splitlines()
    encodings = sorted({line.split()[1] for line in lines} | {"SHIFT_JIS", "WINDOWS-31J"})
    source = r"""
    #include <locale.h>
    int main(int count, char **words) {
        char mode[99];
        setlocale(LC_ALL, "C");
        while (*++words) sprintf(mode, "r,ccs=%s", *words), fclose(fopen("/dev/null", mode));
    }"""
    module = shop.link(shop.compile("main.c", source))
    run_module(module, *encodings)
    assert module.stat().st_size < 5 << 20


def test_a_locale_in_an_unusual_encoding_says_what_it_needs(shop):
    options = locale_options(shop, "POSIX", "IBM437")
    program, text = decoder(shop, "setlocale.c"), os.fsdecode("é".encode("cp437"))
    done = run_module(shop.link(program), text, options=options, status=128 + signal.SIGABRT)
    assert "IBM437.so. Link it again with `-u iconv_open`" in done.stderr
    assert run_module(shop.link(program, "-u", "iconv_open"), text, options=options).stdout == "e9"


def test_a_locale_applies_whole(shop):
    source = r"""
    #include <locale.h>
    #include <string.h>
    #include <time.h>
    int main(void) {
        char day[20];
        setlocale(LC_ALL, "");
        strftime(day, sizeof day, "%A", &(struct tm){.tm_wday = 4});
        printf("%s %d %.1f", day, strcoll("a", "B") < 0, 0.5);
    }"""
    module = shop.link(shop.compile("main.c", source))
    options = locale_options(shop, "de_DE", "UTF-8")
    assert run_module(module, options=options).stdout == "Donnerstag 1 0,5"


@with_each_glibc
def test_character_sets_on_a_machine_that_lists_none(shop):
    source = """
    #include <iconv.h>
    int is_known(void) { return iconv_open("EUC-JP", "csShiftJIS") != (iconv_t)-1; }"""
    module = shop.link(shop.compile("known.c", source))
    refused = []

    def refuse_paths(call):
        if call.name != "openat":
            return None
        refused.append(call)
        return -errno.ENOENT

    assert sfi.Domain(sfi.Module(module), hook=refuse_paths).function("is_known")() & 0xFF == 1
    assert refused


def test_a_depfile_has_the_converters_and_their_list(shop):
    def listed(source):
        shop.link(shop.compile("main.c", source), "--depfile", shop.folder / "rule")
        return {Path(word).name for word in (shop.folder / "rule").read_text().split()}

    wanted = {"gconv", "gconv-modules", "SJIS.so", "libJIS.so"}
    assert wanted <= listed(EVERY_SET)
    assert not wanted & listed("int main(void) {}")


def test_cxx_streams_bring_no_converters(shop):
    source = "#include <iostream>\nint main() { std::cout << std::locale().name() << 1.5; }"
    module = shop.link(shop.compile("main.cc", source), "-lstdc++")
    assert run_module(module).stdout == "C1.5"
    assert "__wrap_" not in run("nm", module).stdout


def test_a_module_has_only_the_supplements_that_it_reaches(shop):
    source = """
    #include <iconv.h>
    void *unused(void) { return iconv_open("SJIS", "UTF-8"); }
    int main(void) {}"""
    program = shop.compile("main.c", source, "-ffunction-sections")
    symbols = run("nm", shop.link(program)).stdout
    assert "__wrap_" not in symbols
    assert "SJIS.so" not in symbols
    assert "_nl_current_LC_TIME\n" not in symbols
    assert "SJIS.so" in run("nm", shop.link(program, "-u", "unused")).stdout


ACCOUNTS = r"""
#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <unistd.h>
int main(void) {
    struct passwd *user = getpwuid(getuid()), entry;
    printf("%s %d %d %s\n", user->pw_name, user->pw_uid, user->pw_gid, user->pw_dir);
    struct group *group = getgrgid(getgid());
    printf("%s %p\n", group->gr_name, group->gr_mem[0]);
    printf("%d %d\n", getpwnam("nobody")->pw_uid, getgrnam("nogroup")->gr_gid);
    char buffer[1024];
    for (int own = 0; own < 2; own++) {
        int error = getpwuid_r(own ? getuid() : 0, &entry, buffer, sizeof buffer, &user);
        printf("%d %s\n", error, user ? user->pw_name : "none");
    }
    // Older releases of GLib change the name in place.
    *user->pw_name = 'N';
    printf("%s ", user->pw_name);
    printf("%d\n", getpwuid_r(getuid(), &entry, buffer, 9, &user) == ERANGE);
}"""


@with_each_glibc
def test_the_domains_user_and_group(shop):
    module = shop.link(shop.compile("main.c", ACCOUNTS))
    expected = "nobody 65534 65534 /nonexistent\nnogroup (nil)\n65534 65534\n0 none\n0 nobody\n"
    expected += "Nobody 1\n"
    assert run_module(module).stdout == expected
    assert "0 root\n" in run_module(module, options=["--file", "/etc/passwd"]).stdout


def test_the_user_s_home_is_missing_and_not_forbidden(shop):
    text = r"""
        #include <pwd.h>
        #include <unistd.h>
        int main(void) {
            char path[99];
            sprintf(path, "%s/.settings", getpwuid(getuid())->pw_dir);
            fopen(path, "r"), printf("%m\n");
            fopen("/nonexistent2", "r"), printf("%m\n");
        }
    """
    module = shop.link(shop.compile("main.c", text))
    for options in [], ["--dir", shop.folder]:
        output = run_module(module, options=options).stdout
        assert output == "No such file or directory\nPermission denied\n"


STACKS = r"""
#include <pthread.h>
static pthread_t first;
static void *look(void *of_first) {
    pthread_attr_t attributes;
    char *low = 0, *here = (char *)&attributes;
    size_t size = 0;
    int error = pthread_getattr_np(of_first ? first : pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, (void **)&low, &size);
    int is_inside = low < here && here < low + size;
    if (is_inside) *(volatile char *)(low + 4096) = low[size - 1];
    printf("%d %d %d\n", error, is_inside, size > 1 << 20);
    return (void *)(long)pthread_attr_destroy(&attributes);
}
int main(void) {
    pthread_t other;
    first = pthread_self();
    look(0);
    for (long of_first = 0; of_first < 2; of_first++)
        if (!pthread_create(&other, 0, look, (void *)of_first)) pthread_join(other, 0);
}"""


@pytest.mark.parametrize(
    ("options", "expected"), [([], "0 1 1\n"), (["--threads"], "0 1 1\n0 1 1\n0 0 1\n")]
)
@with_each_glibc
def test_each_threads_stack(shop, options, expected):
    module = shop.link(shop.compile("main.c", STACKS, "-D_GNU_SOURCE"), "-lpthread", *options)
    assert run_module(module).stdout == expected


@with_each_glibc
def test_weak_references_to_thread_functions_are_bound(shop):
    """gcc's runtimes make them when they are built for an old glibc, as conda-forge's are."""
    source = r"""
    #include <pthread.h>
    int __pthread_key_create();
    #pragma weak __pthread_key_create
    #pragma weak pthread_create
    #pragma weak pthread_join
    int main(void) {
        pthread_t thread;
        if (__pthread_key_create && !pthread_create(&thread, 0, (void *)puts, "ran")) pthread_join(thread, 0);
    }"""
    assert run_module(shop.link(shop.compile("main.c", source), "--threads")).stdout == "ran\n"


@with_each_glibc
def test_cxx_threads_need_only_the_option(shop):
    source = """
    #include <future>
    int main() { printf("%d", std::async(std::launch::async, [] { return 42; }).get()); }"""
    module = shop.link(shop.compile("main.cc", source), "-lstdc++", "--threads")
    assert run_module(module).stdout == "42"


def test_the_question_that_some_glibcs_ask_about_cet_is_no_refusal_to_report(shop):
    source = """
    #include <sys/syscall.h>
    #include <unistd.h>
    int main(int count, char **words) { return -syscall(SYS_arch_prctl, atoi(words[1]), 0); }"""
    module = shop.link(shop.compile("main.c", source))
    assert run_module(module, 0x3001, status=1).stderr == ""
    assert "arch_prctl" in run_module(module, 0x3002, status=1).stderr
