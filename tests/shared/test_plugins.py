"""Libraries that `--plugin` adds behave as if `dlopen` had loaded them."""

from support import refusal, run, run_module

# Each argument is a path to open, after a letter for the flag. It calls `entry` in each.
OPENER = r"""
#include <dlfcn.h>
int state = 1;
extern int optional __attribute__((weak));
__attribute__((destructor)) static void last(void) { puts("program ends"); }
int main(int count, char **words) {
    state = 2;
    printf("main %d\n", !&optional);
    while (*++words) {
        int flag = **words == 'g' ? RTLD_GLOBAL : **words == 'n' ? RTLD_NOLOAD : RTLD_LOCAL;
        void *plugin = dlopen(*words + 1, RTLD_NOW | flag);
        printf("%d %d", plugin ? ((int (*)(void))dlsym(plugin, "entry"))() : -1, !!dlsym(RTLD_DEFAULT, "entry"));
        puts("");
    }
}
"""


def noisy(name):
    return f"""
        extern int state;
        __attribute__((constructor)) static void first(int count) {{ printf("{name} %d %d\\n", state, count); }}
        __attribute__((destructor)) static void last(void) {{ puts("{name} ends"); }}
    """


def opener(shop, *libraries):
    return shop.executable("main.c", OPENER, "-rdynamic", *libraries, flags=["-D_GNU_SOURCE"])


def test_constructors_wait_for_dlopen(shop):
    start = shop.library("start.c", noisy("start"))
    helper = shop.library("helper.c", noisy("helper") + "int optional = 5;", start)
    text = noisy("one") + "extern int optional; int entry(void) { return optional; }"
    one = shop.library("plugins/one.c", text, helper, f"-Wl,-rpath,{shop.folder}")
    shop.library("plugins/below/unused.c", noisy("unused"))
    shop.write("plugins/notes.txt", "not a library")
    program = opener(shop, start)
    output = shop.same(program, f"n{one}", f"l{one}", f"n{one}", options=["--plugin", one.parent])
    assert output.splitlines() == [
        *["start 1 4", "main 1", "-1 0", "helper 2 4", "one 2 4", "5 0", "5 0"],
        *["program ends", "one ends", "helper ends", "start ends"],
    ]


def test_each_plugin_has_its_own_symbols(shop):
    def plugin(number):
        helper = shop.library(f"helper{number}.c", f"int help(void) {{ return {number}0; }}")
        text = f"""
            #include <dlfcn.h>
            int help(void), own = {number}, state = 999;
            int entry(void) {{ return help() + own + 100 * state + 1000 * (dlsym(0, "own") == &own); }}
        """
        # They have one name, and one DT_SONAME.
        return shop.library(f"plugins/{number}/a.c", text, helper, f"-Wl,-rpath,{shop.folder}")

    one, two = plugin(1), plugin(2)
    options = ["--plugin", shop.folder / "plugins"]
    output = shop.same(opener(shop), f"l{two}", f"l{one}", options=options)
    assert output == "main 1\n1222 0\n1211 0\nprogram ends\n"


def test_a_global_plugin_serves_later_ones(shop):
    one = shop.library("one.c", "int shared = 4; int entry(void) { return 1; }")
    text = "extern int shared; static int own(void) { return shared; } "
    two = shop.library("two.c", text + 'int other(void) __attribute__((alias("own")));')
    three = shop.library("three.c", "int other(void); int entry(void) { return other(); }", two)
    options = ["--plugin", three, "--plugin", one]
    assert "1 1\n4 1\n" in shop.same(opener(shop), f"g{one}", f"l{three}", options=options)


def test_a_plugin_by_its_name(shop):
    shop.library("one.c", "int entry(void) { return 6; }")
    assert "6 0" in shop.same(opener(shop), "llibone.so", options=["--plugin", "libone.so"])


def test_a_cxx_plugin_in_a_c_program(shop):
    text = """
        #include <iostream>
        static thread_local std::string word = "thrown";
        extern "C" int entry() { try { throw word; } catch (std::string &it) { std::cout << it; } return 1; }
    """
    plugin = shop.library("one.cc", text, "-lstdc++")
    assert "thrown1 0" in shop.same(opener(shop), f"l{plugin}", options=["--plugin", plugin])


def test_objects_take_plugins_too(shop):
    plugin = shop.library("one.c", noisy("one") + "int entry(void) { return 6; }")
    module = shop.link(shop.compile("main.c", OPENER, "-D_GNU_SOURCE"), "--plugin", plugin)
    output = run_module(module, f"l{plugin}").stdout
    assert output == "main 1\none 2 2\n6 0\nprogram ends\none ends\n"


def test_a_failed_dlopen_names_the_option(shop):
    text = """
        #include <dlfcn.h>
        int main(int count, char **words) { return !dlopen("libabsent.so", RTLD_NOW) && puts(dlerror()); }
    """
    done = run_module(shop.executable("main.c", text), status=1)
    # sfi-run says so too, as a program may keep the reason to itself.
    for said in done.stdout, done.stderr:
        assert "libabsent.so" in said
        assert "--plugin" in said


def test_what_is_no_plugin_is_refused(shop):
    program = opener(shop)
    (shop.folder / "empty").mkdir()
    for plugin, cause in [
        (program, "not a shared library"),
        (shop.folder / "empty", "has no shared library"),
        (shop.folder / "absent.so", "No such file"),
        ("libabsent.so", "no such file, folder or library"),
    ]:
        assert cause in refusal(
            "sfi-link", "-o", shop.folder / "m.sfi", program, "--plugin", plugin
        )
    assert "absent.so" in run("sfi-run", "--plugin", "libabsent.so", program, status=125).stderr
