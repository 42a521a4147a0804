"""sfi-link does for shared objects what the dynamic linker would."""

import pytest

import sfi
from support import refusal, run, run_module

ANSWER = "int answer(void) { return 42; }"
MAIN = 'int answer(void); int main(void) { printf("%d\\n", answer()); }'


def refused_link(shop, *inputs):
    done = run("sfi-link", "-o", shop.folder / "module.sfi", *inputs, status=1)
    return done.stderr.splitlines()[0]


def test_an_archive_comes_before_a_shared_object(shop):
    shop.library("a.c", ANSWER)
    inputs = [shop.compile("main.c", MAIN), "-L", shop.folder, "-la"]
    assert run_module(shop.link(*inputs)).stdout == "42\n"
    run("ar", "rc", shop.folder / "liba.a", shop.compile("b.c", ANSWER.replace("42", "43")))
    assert run_module(shop.link(*inputs)).stdout == "43\n"


def test_a_rewritten_library_still_brings_what_it_needs(shop):
    inner = shop.library("inner.c", "int half(void) { return 21; }")
    outer = shop.library(
        "outer.c", "int half(void); int answer(void) { return 2 * half(); }", inner
    )
    run("sfi-rewrite", outer.rename(shop.folder / "libouter.so.1"))
    rewritten = shop.folder / "libouter.sfi.so.1"
    main = shop.compile("main.c", MAIN)
    depfile = shop.folder / "module.d"
    assert run_module(shop.link(main, rewritten, "--depfile", depfile)).stdout == "42\n"
    assert str(inner) in depfile.read_text()

    run("ar", "rc", shop.folder / "libpacked.a", rewritten)
    assert "cannot be a member of an archive" in refused_link(
        shop, main, shop.folder / "libpacked.a"
    )
    inner.unlink()
    assert f"{rewritten}: cannot find libinner.so, which it needs" in refused_link(
        shop, main, rewritten
    )


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_the_run_path_comes_before_the_library_path(shop, tags):
    inner = shop.library("private/inner.c", "int half(void) { return 21; }")
    shop.library("other/inner.c", "int half(void) { return 1; }")
    source = "int half(void); int answer(void) { return 2 * half(); }"
    outer = shop.library("outer.c", source, inner, f"-Wl,{tags},-rpath,$ORIGIN/private")
    module = shop.link(shop.compile("main.c", MAIN), outer, "-L", shop.folder / "other")
    assert run_module(module).stdout == "42\n"


def test_a_linker_script_may_name_shared_objects(shop):
    shop.library("real.c", ANSWER)
    shop.library("more.c", "")
    script = shop.write("libfront.so", "INPUT(libreal.so AS_NEEDED(-lmore))")
    assert shop.agree(shop.compile("main.c", MAIN), "-L", shop.folder, "-lfront") == "42\n"
    assert "among other files" in refusal("sfi-rewrite", script)


def test_a_named_archive_serves_the_libraries_that_need_its_twin(shop):
    counter = shop.library("count.c", "int count(void) { static int n; return ++n; }")
    run("ar", "rc", shop.folder / "libcount.a", shop.folder / "count.o")
    user = shop.library("user.c", "int count(void); int answer(void) { return count(); }", counter)
    main = shop.compile("main.c", MAIN.replace("{", "{ int count(void); count();"))
    assert shop.agree(main, "-L", shop.folder, "-lcount", user) == "2\n"
    assert "libcount.so" not in run("nm", shop.folder / "module.sfi").stdout


def test_libraries_start_after_those_that_they_need(shop):
    def source(name):
        return f"""
        __attribute__((constructor(200))) static void early(void) {{ puts("early {name}"); }}
        __attribute__((constructor)) static void start(int count) {{ printf("{name} %d\\n", count); }}
        __attribute__((destructor)) static void end(void) {{ puts("end {name}"); }}
        __attribute__((visibility("hidden"))) void first(void) {{ puts("first {name}"); }}
        __attribute__((visibility("hidden"))) void last(void) {{ puts("last {name}"); }}"""

    def library(name, *needed):
        return shop.library(f"{name}.c", source(name), "-Wl,-init,first,-fini,last", *needed)

    base = library("base")
    left, right = library("left", base), library("right", library("deep", base))
    main = shop.compile("main.c", source("main") + "int main(void) {}")
    assert len(shop.agree(main, base, left, right).splitlines()) == 23


def test_the_first_definition_wins_and_hidden_ones_stay_apart(shop):
    def source(name):
        return f"""
        const char *who(void) {{ return "{name}"; }}
        const char *mine(void) {{ return "{name}"; }}
        const char *secret(void) {{ return "{name}"; }}
        const char *where = "{name}";
        __attribute__((visibility("protected"))) const char *own(void) {{ return "{name}"; }}
        __attribute__((visibility("hidden"), noipa)) const char *inner(void) {{ return "{name}"; }}
        void *{name}(void) {{
            printf("%s %s %s %s %s %s\\n", who(), mine(), secret(), where, own(), inner());
            return who;
        }}"""

    one = shop.library("one.c", "#pragma weak who\n" + source("one"))
    two = shop.library("two.c", source("two"))
    three = shop.library("three.c", source("three"), "-Wl,-Bsymbolic")
    main = """
    const char *who(void); void *one(void), *two(void), *three(void);
    const char *mine(void) { return "main"; }
    __attribute__((visibility("hidden"), noipa)) const char *secret(void) { return "main"; }
    int main(void) { puts(secret()); if (one() != who || two() != who || three() == who) abort(); }"""
    assert shop.agree(shop.compile("main.c", main), one, two, three).splitlines() == [
        "main",
        "one main one one one one",
        "one main one one two two",
        "three three three three three three",
    ]


def test_a_library_may_replace_a_function_of_the_c_library(shop):
    library = shop.library("own.c", "int rand(void) { return 4; } long random(void) { return 5; }")
    main = 'int main(void) { srandom(1); printf("%d %ld\\n", rand(), random()); }'
    assert shop.agree(shop.compile("main.c", main), library) == "4 5\n"


def test_each_reference_gets_its_version(shop):
    caller = "int f(void); int {}(void) {{ return f(); }}"
    before = shop.library("f.c", "int f(void) { return 0; }")
    oldest = shop.library("oldest.c", caller.format("oldest"), before)
    first = shop.library("f.c", "int f(void) { return 0; }", versions="V1 { f; };")
    old = shop.library("old.c", caller.format("old"), first)
    both = """
    __attribute__((symver("f@V1"))) int f1(void) { return 1; }
    __attribute__((symver("f@@V2"))) int f2(void) { return 2; }"""
    now = shop.library("f.c", both, versions="V1 { }; V2 { } V1;")
    rival = shop.library("rival.c", "int f(void) { return 3; }", versions="RIVAL { f; };")
    other = shop.library("other.c", caller.format("other"), rival)
    main = """int f(void), oldest(void), old(void), other(void);
    int main(void) { printf("%d %d %d %d\\n", f(), oldest(), old(), other()); }"""
    assert shop.agree(shop.compile("main.c", main), now, oldest, old, other) == "2 1 1 3\n"


def test_old_versions_of_the_c_library_bind_only_if_they_do_the_same(shop):
    harmless = """
    #include <math.h>
    #include <pthread.h>
    #include <string.h>
    __asm__(".symver memcpy,memcpy@GLIBC_2.2.5; .symver pow,pow@GLIBC_2.2.5");
    __asm__(".symver pthread_key_create,pthread_key_create@GLIBC_2.2.5");
    int answer(void) {
        char text[] = "abcdef";
        pthread_key_t key;
        memcpy(text + 1, text, 5);
        return puts(text), pthread_key_create(&key, 0) + pow(6, 2);
    }"""
    main = shop.compile("main.c", MAIN)
    library = shop.library("old.c", harmless, "-lm", flags=["-fno-builtin"])
    assert shop.agree(main, library) == "aabcde\n36\n"

    # The old one takes no size.
    different = """__asm__(".symver sched_getaffinity,sched_getaffinity@GLIBC_2.3.3");
    int sched_getaffinity(int, void *);
    int answer(void) { char set[128]; return sched_getaffinity(0, set); }"""
    library = shop.library("older.c", different)
    refused = refused_link(shop, main, library)
    assert "undefined symbol: sched_getaffinity (version GLIBC_2.3.3)" in refused
    done = run_module(shop.link(main, library, "--allow-undefined"), status=139)
    assert "sched_getaffinity" in done.stderr


def test_a_missing_symbol_is_named(shop):
    library = shop.library("a.c", "int nowhere(void); int answer(void) { return nowhere(); }")
    assert "undefined symbol: nowhere" in refused_link(shop, shop.compile("main.c", MAIN), library)


def test_a_weak_reference_finds_the_c_library(shop):
    source = """__attribute__((weak)) extern char *strfry(char *), *nowhere(void);
    int answer(void) { return 10 * !!strfry + !!nowhere; }"""
    assert shop.agree(shop.compile("main.c", MAIN), shop.library("a.c", source)) == "10\n"


@pytest.mark.parametrize(
    "flags",
    ["", "-fno-plt", "-mtls-dialect=gnu2", "-ftls-model=initial-exec", "-mcmodel=large"],
)
def test_thread_local_variables(shop, flags):
    definitions = """
    __thread long shared = 5;
    __thread _Alignas(64) char zeros[100];
    static __thread const char *text = "text";
    static __thread int count = 7, other;
    long bump(int n) {
        for (int i = 0; i < n; i++) if (rand() & 1) other += count++; else printf("%s\\n", text++);
        return shared += other + zeros[99] + (long)zeros % 64;
    }"""
    one = shop.library("one.c", definitions, flags=flags.split())
    user = """extern __thread long shared, in_main; static __thread long own = 3;
    long *find(void) { shared += own++ + in_main; return &shared; }"""
    two = shop.library("two.c", user, one, flags=flags.split())
    main = """extern __thread long shared; __thread long in_main = 100; long bump(int), *find(void);
    int main(void) { bump(6); printf("%d\\n", find() == &shared); printf("%ld\\n", bump(2)); }"""
    assert "1\n" in shop.agree(shop.compile("main.c", main), one, two)


@pytest.mark.parametrize("linker", ["bfd", "lld", "gold"])
def test_indirect_functions(shop, linker):
    source = """
    static int one(void) { return 1; }
    static int two(void) { return 2; }
    static void *first(void) { return one; }
    static void *second(void) { return two; }
    int public(void) __attribute__((ifunc("first")));
    static int private(void) __attribute__((ifunc("second")));
    int (*pointer)(void) = private;
    __attribute__((target_clones("avx2", "default"))) int cloned(int n) { return n * 1000; }
    int answer(void) { return public() + 10 * private() + 100 * pointer() + cloned(3); }"""
    library = shop.library("a.c", source, f"-fuse-ld={linker}")
    main = MAIN.replace("answer())", "answer() + public())").replace(
        "int answer", "int public(void), answer"
    )
    assert shop.agree(shop.compile("main.c", main), library) == "3222\n"


@pytest.mark.parametrize(("cc", "link_flags"), [("gcc", []), ("clang", ["-fuse-ld=lld"])])
def test_exceptions_cross_libraries(shop, cc, link_flags):
    common = """
    #include <iostream>
    #include <stdexcept>
    struct Odd : std::runtime_error { Odd() : runtime_error("odd") {} };
    struct Noisy { const char *name; ~Noisy() { std::cout << "~" << name << '\\n'; } };
    void thrower(int), middle(int, void (*)(int));"""
    throws = """static Noisy global{(std::cout << "start\\n", "global")};
    void thrower(int n) { Noisy local{"thrower"}; if (n == 1) throw Odd(); if (n) throw n; }"""
    passes = """
    static void listed(int n, void (*f)(int)) throw(int, Odd, const char *) { f(n); thrower(n); }
    void middle(int n, void (*f)(int)) try { Noisy local{"middle"}; listed(n, f); }
    catch (int number) { if (number == 2) throw; } catch (const char *text) { throw std::logic_error(text); }"""
    main = """int main() {
        for (int n = 0; n < 5; n++) try { middle(n, [](int n) { if (n == 4) throw "back"; }); }
        catch (Odd &odd) { std::cout << odd.what(); }
        catch (std::exception &other) { std::cout << "other " << other.what(); }
        catch (...) { std::cout << "anything"; }
    }"""
    options = {"cc": cc, "flags": ["-std=c++14", "-w"]}
    inner = shop.library("inner.cc", common + throws, "-lstdc++", *link_flags, **options)
    outer = shop.library("outer.cc", common + passes, inner, "-lstdc++", *link_flags, **options)
    printed = shop.agree(shop.compile("main.cc", common + main), outer, "-lstdc++")
    assert all(word in printed for word in ("odd", "other back", "anything", "~global"))


def test_one_library_with_two_personalities(shop):
    in_c = """static void done(int *n) { puts("cleaned"); }
    void through(void (*f)(void)) { int n __attribute__((cleanup(done))); f(); }"""
    in_cxx = """extern "C" void through(void (*)());
    extern "C" int answer() try { through([] { throw 42; }); return 0; } catch (int n) { return n; }"""
    objects = [shop.compile("c.c", in_c, "-fexceptions"), shop.compile("cxx.cc", in_cxx)]
    library = shop.library("both.c", "", *objects, "-lstdc++")
    assert shop.agree(shop.compile("main.c", MAIN), library) == "cleaned\n42\n"


def test_a_large_zeroed_array_and_an_aligned_one(shop):
    source = """static char arena[16 << 20]; _Alignas(1 << 16) char aligned[8] = {1};
    char *volatile pointers[] = {arena + sizeof arena - 1, aligned};
    int answer(void) { return ++*pointers[0] + arena[sizeof arena - 1] + (long)pointers[1] % 65536; }"""
    library = shop.library("a.c", source, flags=["-mcmodel=medium"])
    assert shop.agree(shop.compile("main.c", MAIN), library) == "2\n"


def test_relocations_in_the_code(shop):
    source = """static int value = 40; __attribute__((noipa)) int add(int *p) { return *p + 2; }
    int answer(void) { return add(&value); }"""
    library = shop.library("a.c", source, "-Wl,-z,notext", flags=["-fno-pic", "-mcmodel=large"])
    assert "TEXTREL" in run("readelf", "--dynamic", library).stdout
    assert shop.agree(shop.compile("main.c", MAIN), library) == "42\n"


def test_only_the_named_library_is_exported(shop):
    inner = shop.library("inner.c", "int half(void) { return 21; }")
    source = "int half(void); int answer(void) { return 2 * half(); } int variable;"
    domain = sfi.Domain(sfi.Module(shop.link(shop.library("outer.c", source, inner))))
    assert domain.function("answer")() == 42
    for name in "half", "variable":
        with pytest.raises(Exception, match=name):
            domain.function(name)


def test_load_from_python():
    graphite = sfi.load("-lgraphite2", header="graphite2/Font.h")
    assert graphite.gr_str_to_tag(b"latn") == int.from_bytes(b"latn")


def test_a_common_symbol_gives_way_to_a_library_variable(shop):
    source = "int set = 40, larger[1]; int answer(void) { return set + larger[0]; }"
    main = "int set, larger[4096];" + MAIN.replace("{", "{ larger[0] = larger[4095] = 2;")
    program = shop.compile("main.c", main, "-fcommon")
    assert shop.agree(program, shop.library("a.c", source)) == "42\n"


def test_a_weak_definition_in_the_program_wins_wherever_it_is_named(shop):
    library = shop.library(
        "a.c", "int hook(void) { return 1; } int answer(void) { return hook(); }"
    )
    main = shop.compile("main.c", "__attribute__((weak)) int hook(void) { return 42; }" + MAIN)
    assert shop.agree(library, main) == "42\n"


def test_the_program_and_a_library_each_have_their_own_section_bounds(shop):
    def source(name, items):
        return f"""
        __attribute__((section("items"), used)) static int all[{items}] = {{1}};
        extern int __start_items[], __stop_items[];
        int {name}(void) {{ return __stop_items - __start_items; }}"""

    library = shop.library("a.c", source("theirs", 2))
    assert "__start_items" in run("nm", "--dynamic", library).stdout
    main = (
        source("ours", 4) + "int theirs(void); int answer(void) { return 10 * ours() + theirs(); }"
    )
    assert shop.agree(shop.compile("main.c", main + MAIN), library) == "42\n"


def test_a_unique_variable_is_one_whatever_its_versions(shop):
    def library(name):
        source = f"""inline int &count() {{ static int n; return n; }}
        extern "C" int {name}() {{ return ++count(); }}"""
        return shop.library(f"{name}.cc", source, versions=f"{name.upper()} {{ *; }};")

    main = "int one(void), two(void); int answer(void) { one(); return two(); }" + MAIN
    assert shop.agree(shop.compile("main.c", main), library("one"), library("two")) == "2\n"


def test_a_library_may_be_called_like_a_part_of_glibc(shop):
    start = '__attribute__((constructor)) static void start(void) { puts("started"); }'
    util = shop.library("util.c", start + ANSWER)
    assert shop.agree(shop.compile("empty.c", "int main(void) {}"), util) == "started\n"
    main = shop.compile("main.c", MAIN)
    user = shop.library("user.c", "", util)
    assert run_module(shop.link(main, user)).stdout == "started\n42\n"
    assert sfi.Domain(sfi.Module(shop.link(util))).function("answer")() == 42


@pytest.mark.parametrize(("wanted", "printed"), [("", "1 1\n"), ("-uother", "2 1\n")])
def test_a_hidden_symbol_in_an_archive_counts_only_if_its_member_is_linked(shop, wanted, printed):
    library = shop.library("a.c", "int f(void) { return 1; } int inside(void) { return f(); }")
    member = '__attribute__((visibility("hidden"))) int f(void) { return 2; } int other;'
    run("ar", "rc", shop.folder / "libb.a", shop.compile("b.c", member))
    main = 'int f(void), inside(void); int main(void) { printf("%d %d\\n", f(), inside()); }'
    inputs = [shop.compile("main.c", main), library, shop.folder / "libb.a", *wanted.split()]
    assert shop.agree(*inputs) == printed


def test_an_archive_that_lacks_a_library_points_to_its_shared_twin(shop):
    inner = shop.library("inner.c", "int half(void) { return 21; }")
    outer = shop.library("outer.c", "int half(void); int answer(void) { return half(); }", inner)
    run("ar", "rc", outer.with_suffix(".a"), shop.folder / "outer.o")
    assert refused_link(shop, "-L", shop.folder, "-louter").endswith(f"or link {outer} instead")


def test_hidden_functions_are_exported_only_by_name(shop):
    hidden = shop.compile("a.c", ANSWER, "-fvisibility=hidden")
    assert "hidden, so name each with --export" in refused_link(shop, hidden)
    module = sfi.Module(shop.link(hidden, "--export", "answer"))
    assert sfi.Domain(module).function("answer")() == 42
