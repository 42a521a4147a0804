"""With no grant, the C library has its character sets, the domain's user and the main thread's stack."""

import pytest

from support import each_link, run, run_module, run_native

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


def test_a_new_domain_has_no_converters_to_copy(shop):
    sections = run("size", "-A", shop.link(shop.compile("sets.c", EVERY_SET))).stdout.splitlines()
    sizes = [int(line.split()[1]) for line in sections if line.startswith((".data", ".sfi.image "))]
    assert 0 < sum(sizes) < 100_000


def test_a_locale_in_another_encoding(shop):
    run("localedef", "-f", "EUC-JP", "-i", "ja_JP", shop.folder / "japanese")
    source = r"""
    #include <locale.h>
    int main(void) {
        wchar_t wide[2] = {0};
        setlocale(LC_CTYPE, "japanese");
        mbstowcs(wide, "\xc6\xfc", 2);
        printf("%x", wide[0]);
    }"""
    module = shop.link(shop.compile("main.c", source), "-u", "iconv_open")
    options = ["--dir", shop.folder, "--env", f"LOCPATH={shop.folder}"]
    assert run_module(module, options=options).stdout == "65e5"


def test_a_locale_applies_whole(shop):
    run("localedef", "-f", "UTF-8", "-i", "de_DE", shop.folder / "german")
    source = r"""
    #include <locale.h>
    #include <string.h>
    #include <time.h>
    int main(void) {
        char day[20];
        setlocale(LC_ALL, "german");
        strftime(day, sizeof day, "%A", &(struct tm){.tm_wday = 4});
        printf("%s %d %.1f", day, strcoll("a", "B") < 0, 0.5);
    }"""
    module = shop.link(shop.compile("main.c", source))
    options = ["--dir", shop.folder, "--env", f"LOCPATH={shop.folder}"]
    assert run_module(module, options=options).stdout == "Donnerstag 1 0,5"


def test_libxml2_reads_and_writes_japanese(shop):
    text = "日本語の表示 C:\\ ~ \u301c\u2212\u00a2"
    source = r"""
    #include <libxml/parser.h>
    static void show(const xmlChar *bytes) { while (*bytes) printf("%02x", *bytes++); puts(""); }
    static void try(const char *bytes, int size, const char *encoding) {
        xmlDoc *document = xmlReadMemory(bytes, size, 0, 0, 0);
        xmlChar *written;
        show(xmlNodeGetContent(xmlDocGetRootElement(document)));
        xmlDocDumpMemoryEnc(document, &written, &size, encoding);
        show(written);
    }
    int main(void) {"""
    for encoding in ["Shift_JIS", "EUC-JP", "ISO-2022-JP"]:
        document = f'<?xml version="1.0" encoding="{encoding}"?><a>{text}</a>'.encode(encoding)
        escaped = "".join(f"\\{byte:03o}" for byte in document)
        source += f'try("{escaped}", {len(document)}, "{encoding}");'
    program = shop.compile("xml.c", source + "}", "-I/usr/include/libxml2")
    assert shop.agree(program, "-l:libxml2.so").count("日本語の表示".encode().hex()) == 3


def test_a_module_has_only_the_supplements_that_it_reaches(shop):
    source = """
    #include <iconv.h>
    void *unused(void) { return iconv_open("SJIS", "UTF-8"); }
    int main(void) {}"""
    program = shop.compile("main.c", source, "-ffunction-sections")
    symbols = run("nm", shop.link(program)).stdout
    assert "__wrap_" not in symbols
    assert "SJIS.so" not in symbols
    assert "SJIS.so" in run("nm", shop.link(program, "-u", "unused")).stdout


ACCOUNTS = r"""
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
}"""


def test_the_domains_user_and_group(shop):
    module = shop.link(shop.compile("main.c", ACCOUNTS))
    expected = "nobody 65534 65534 /nonexistent\nnogroup (nil)\n65534 65534\n0 none\n0 nobody\n"
    assert run_module(module).stdout == expected
    assert "0 root\n" in run_module(module, options=["--file", "/etc/passwd"]).stdout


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
def test_each_threads_stack(shop, options, expected):
    module = shop.link(shop.compile("main.c", STACKS, "-D_GNU_SOURCE"), *options)
    assert run_module(module).stdout == expected
