"""The examples build outside the checkout, and build again just when they should."""

import re
import zlib

import pytest
from installation import cargo

from support import compile_text, run

TEXT = "a" * 100
SIZE = len(zlib.compress(TEXT.encode()))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def times(project):
    built = (path for path in project.rglob("*") if re.search(r"host$|\.(sfi|o|h|hpp)$", path.name))
    return {path: path.stat().st_mtime_ns for path in built}


def check_rebuilds(project, build, host):
    assert host() == f"{SIZE} bytes\n"
    before = times(project)
    build()
    assert times(project) == before

    edit(project / "squeeze.c", "return size;", "return size + 1000;")
    build()
    assert host() == f"{SIZE + 1000} bytes\n"


def write_files(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)


def test_the_make_example(example, project, do):
    example("make")
    do("make", "-j4")
    check_rebuilds(project, lambda: do("make"), lambda: do("./host", TEXT))


def test_make_follows_what_no_rule_names(project, do):
    """A library that -l finds, a header that another includes, and an input that is dropped."""
    makefile = """include $(shell sfi-config --makefile)
all: out/n_stubs.py
out/n.sfi: n.sfi.o spare.o
out/n.sfi: SFI_LDLIBS = -L. -lbase
"""
    files = {
        "Makefile": makefile,
        "n.c": "int base(void); int n(void) { return base(); }",
        "spare.c": "int spare(void) { return 0; }",
        "n.h": '#include "inner.h"',
        "inner.h": "int n(void);",
    }
    write_files(project, files)

    def build_with_base(value):
        base = compile_text(project / "base.c", f"int base(void) {{ return {value}; }}")
        run("ar", "rc", project / "libbase.a", base)
        do("make")
        script = "import n_stubs; print(n_stubs.Library('out/n.sfi').n())"
        return do("env", "PYTHONPATH=out", "python", "-c", script)

    assert build_with_base(1) == "1\n"
    do("make", "--question")
    edit(project / "inner.h", "int n", "unsigned n")
    assert "sfi-stubs" in do("make")
    edit(project / "Makefile", " spare.o", "")
    assert build_with_base(-1) == f"{2**32 - 1}\n"
    assert " spare\n" not in do("nm", "out/n.sfi")


def test_make_leaves_hand_written_files_of_the_same_names(project, do):
    files = {
        "Makefile": "include $(shell sfi-config --makefile)\nown_module.o: own_module.h own_stubs.h",
        "own_module.c": "int own;",
        "own_module.h": "",
        "own_stubs.h": "",
    }
    write_files(project, files)
    assert "sfi-" not in do("make")
    assert (project / "own_module.o").exists()


def test_the_cmake_example(example, project, do):
    example("cmake")
    do("cmake", "-B", "build", "-G", "Ninja")
    do("cmake", "--build", "build")
    check_rebuilds(project, lambda: do("cmake", "--build", "build"), lambda: do("build/host", TEXT))


LAYERED = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(layered C CXX)
        find_package(sfi 0.1 REQUIRED)
        add_subdirectory(parts)
        add_executable(host host.c)
        target_link_libraries(host PRIVATE boxed)
        target_compile_definitions(host PRIVATE MODULE="$<TARGET_FILE:boxed_module>")
        install(TARGETS boxed_module DESTINATION modules)
    """,
    "parts/CMakeLists.txt": """
        find_package(Threads REQUIRED)
        add_library(inner STATIC inner.cc)
        target_link_libraries(inner PRIVATE Threads::Threads)
        add_library(outer OBJECT outer.c)
        target_link_libraries(outer PRIVATE inner)
        target_include_directories(outer PUBLIC "a b")
        target_compile_definitions(outer PUBLIC "NUMBER=unsigned long")
        sfi_add_sandbox(boxed LIBRARIES outer NAME o HEADERS outer.h MARSHALLING outer.toml
                        EXPORTS total MODE match LINK_OPTIONS -u malloc -u free)
    """,
    "parts/inner.cc": """
        #include <stdexcept>
        extern "C" int inner(int n) try { throw std::runtime_error(""); } catch (...) { return n; }
    """,
    "parts/outer.c": """
        int inner(int);
        NUMBER total(const int *items, int count) { return count ? inner(*items) + total(items + 1, count - 1) : 0; }
    """,
    "parts/a b/outer.h": '#include "offset.h"\nNUMBER total(const int *items, int count);\n',
    "parts/a b/offset.h": "#define OFFSET 100\n",
    "parts/outer.toml": 'version = 1\nfunctions.total.items = { length = "count" }\n',
    "host.c": """
        #include <stdio.h>
        #include "o_stubs.h"
        int main(void) {
          o_library library;
          unsigned long sum;
          if (o_library_open(&library, MODULE, NULL) || o_total(&library, (int[]){40, 2}, 2, &sum)) return 1;
          printf("%lu\\n", sum + o_OFFSET);
        }
    """,
}


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja Multi-Config"])
def test_cmake_follows_a_targets_dependencies(generator, project, do):
    write_files(project, LAYERED)
    do("cmake", "-B", "build", "-G", generator, "-DCMAKE_BUILD_TYPE=Debug")

    def build_and_run():
        do("cmake", "--build", "build", "--parallel", "4")
        return do("build/Debug/host" if "Multi" in generator else "build/host")

    assert build_and_run() == "142\n"
    edit(project / "parts/a b/offset.h", "100", "200")
    assert build_and_run() == "242\n"
    edit(project / "parts/inner.cc", "return n;", "return -n + 21;")
    assert build_and_run() == "200\n"
    do("cmake", "--install", "build", "--config", "Debug", "--prefix", "staged")
    assert "match" in do("sfi-verify", "staged/modules/o.sfi")


GLUED = {
    "twice.h": "int base(void);\nstatic inline int twice(int n) { return 2 * n + base(); }\n",
    "twice.c": "int base(void) { return 2; }",
    "host.c": """
        #include "twice_module.h"
        #include "twice_stubs.h"
        int main(void) {
          twice_library library;
          int result;
          if (twice_library_from_bytes(&library, twice_module_bytes, twice_module_size, NULL)) return 1;
          return twice_twice(&library, 20, &result) ? 1 : result;
        }
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(glued C)
        find_package(sfi REQUIRED)
        add_library(twice STATIC twice.c)
        sfi_add_sandbox(boxed LIBRARIES twice HEADERS twice.h GLUE EMBED STATIC_LOADER)
        add_executable(host host.c)
        target_link_libraries(host PRIVATE boxed)
    """,
    "Makefile": """include $(shell sfi-config --makefile)
SFI_HEADERS = twice.h
host: host.c twice_module.o twice_stubs.h
\t$(CC) -o $@ host.c twice_module.o $(SFI_HOST_CFLAGS) $(SFI_HOST_STATIC_LIBS)
plain.sfi: twice.o
twice.sfi: twice.o plain_glue.o
""",
}


@pytest.mark.parametrize("build", ["make", "cmake -B out && cmake --build out && mv out/host ."])
def test_glue_and_the_static_loader(build, project, do):
    write_files(project, GLUED)
    do("sh", "-c", build)
    do("./host", status=42)
    assert "sfi-link" not in do("sh", "-c", build.removesuffix(" && mv out/host ."))
    assert "libsfi" not in do("readelf", "--dynamic", "host")


THREADED = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(threaded C)
        find_package(sfi REQUIRED)
        add_library(crew STATIC crew.c)
        sfi_add_sandbox(with LIBRARIES crew THREADS NAME with HEADERS crew.h EMBED)
        sfi_add_sandbox(without LIBRARIES crew NAME without HEADERS crew.h EMBED)
        add_executable(host host.c)
        target_link_libraries(host PRIVATE with without)
    """,
    "crew.h": "int start(void);",
    "crew.c": """
        #include <pthread.h>
        static void *work(void *result) { return result; }
        int start(void) {
          pthread_t thread;
          void *result;
          return pthread_create(&thread, 0, work, (void *)42) || pthread_join(thread, &result) ? -1 : (long)result;
        }
    """,
    "host.c": """
        #include <stdio.h>
        #include "with_module.h"
        #include "with_stubs.h"
        #include "without_module.h"
        #include "without_stubs.h"
        #define SHOW(name) do { \\
            name##_library library; \\
            int result; \\
            if (name##_library_from_bytes(&library, name##_module_bytes, name##_module_size, NULL)) return 1; \\
            if (name##_start(&library, &result)) return 2; \\
            printf("%d\\n", result); \\
          } while (0)
        int main(void) { SHOW(with); SHOW(without); }
    """,
}


def test_cmake_s_threads_keyword(project, do):
    write_files(project, THREADED)
    do("cmake", "-B", "build", "-G", "Ninja")
    do("cmake", "--build", "build")
    assert do("build/host") == "42\n-1\n"


PROFILED = {
    "spin.h": "long spin(long n);",
    "spin.c": "long spin(long n) { long sum = 0; while (n--) sum = sum * 3 + n; return sum; }",
    "host.c": """
        #include "spin_module.h"
        #include "spin_stubs.h"
        int main(int count, char **words) {
          spin_library library;
          long result;
          if (spin_library_from_bytes(&library, spin_module_bytes, spin_module_size, NULL)) return 1;
          return spin_spin(&library, 100000, &result) || (count > 1 && sfi_save_profile(library.domain, words[1]));
        }
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(profiled C)
        find_package(sfi REQUIRED)
        add_library(spin STATIC spin.c)
        sfi_add_sandbox(boxed LIBRARIES spin HEADERS spin.h EMBED INSTRUMENT)
        add_executable(host host.c)
        target_link_libraries(host PRIVATE boxed)
    """,
    "Makefile": """include $(shell sfi-config --makefile)
host: host.c spin_module.o spin_stubs.h
\t$(CC) -o $@ host.c spin_module.o $(SFI_HOST_CFLAGS) $(SFI_HOST_LIBS)
SFI_LDFLAGS = --instrument
spin.sfi: spin.o
""",
}


@pytest.mark.parametrize(
    ("build", "script", "counting", "using"),
    [
        ("make", "Makefile", "SFI_LDFLAGS = --instrument", "SFI_PROFILE = spin.profile"),
        (
            "cmake -B out && cmake --build out && cp out/host .",
            "CMakeLists.txt",
            "INSTRUMENT",
            "PROFILE spin.profile",
        ),
    ],
    ids=["make", "cmake"],
)
def test_a_build_makes_and_follows_a_profile(build, script, counting, using, project, do):
    write_files(project, PROFILED)
    do("sh", "-c", build)
    do("./host", "spin.profile")
    edit(project / script, counting, using)
    assert "warning" not in do("sh", "-c", build)
    do("./host")
    [module] = project.rglob("spin.sfi")
    assert re.search(r"\.sfi\.copies.* spin$", do("objdump", "--syms", module), re.MULTILINE)

    (project / "spin.profile").write_text("not one")
    assert "it is not a profile" in do("sh", "-c", build)


@pytest.mark.parametrize("scope", ["", "spin.sfi: ", "all: "])
def test_make_links_again_just_when_the_options_change(scope, project, do):
    rules = "include $(shell sfi-config --makefile)\nall: spin.sfi\nspin.sfi: spin.o\n"
    rules += f"{scope}SFI_LDFLAGS = -L'a, b%'  $(EXTRA)\n"
    write_files(project, {"spin.c": PROFILED["spin.c"], "Makefile": rules})
    for options in ([], ["EXTRA=--instrument"], [], ["SFI_POLICY=--threads"], ["SFI_LDLIBS=-lm"]):
        assert "sfi-link" in do("make", *options)
        assert "sfi-link" not in do("make", *options)


def test_cmake_names_a_mistake(project, do):
    text = "cmake_minimum_required(VERSION 3.21)\nproject(p NONE)\nfind_package(sfi REQUIRED)\n"
    write_files(project, {"CMakeLists.txt": text + "sfi_add_sandbox(boxed z)"})
    assert "sfi_add_sandbox(boxed): cannot make sense of z" in do("cmake", "-B", "build", status=1)


def test_the_pkg_config_example(example, project, do):
    example("pkg-config")
    assert do("./build.sh") == ""
    (project / "png.sfi").unlink()
    assert do("./host") == f"libpng {do('pkg-config', '--modversion', 'libpng')}"
    assert not re.search("libsfi|libpng", do("readelf", "--dynamic", "host"))
    assert re.search(r"GNU_STACK.* RW ", do("readelf", "--wide", "--segments", "host"))


def test_the_cargo_example(example, project):
    example("cargo")
    first = cargo(project, "run", "hello, world")
    assert first.stdout == f"{zlib.crc32(b'hello, world'):08x}\n"
    assert "warning" not in first.stderr
    assert "Compiling" not in cargo(project, "build").stderr

    def checksum_with(value):
        compile_text(project / "own z.c", f"long base(void) {{ return {value}; }}")
        return cargo(project, "run", "x").stdout

    (project / "own z.h").write_text("""
        long base(void);
        static inline unsigned long crc32_z(long sum, const unsigned char *bytes, unsigned long size) { return base(); }
    """)
    edit(project / "build.rs", '.library("z")', '.input("own z.o").glue()')
    edit(project / "build.rs", "zlib.h", "own z.h")
    assert "sfi-link: ./own z.o: No such file" in cargo(project, "build", status=101).stderr
    assert checksum_with(1) == "00000001\n"
    assert checksum_with(2) == "00000002\n"


def test_cargo_makes_and_follows_a_profile(example, project):
    example("cargo")
    edit(project / "build.rs", ".build()", ".instrument().build()")
    saving = 'sfi_tainted::save_profile(&mut *library.domain()?.enter()?, "z.profile")?; Ok(())'
    edit(project / "src/main.rs", "let sandbox = &mut library.enter();", "")
    edit(project / "src/main.rs", "(sandbox,", "(&mut library.enter(),")
    edit(project / "src/main.rs", "Ok(())", saving)
    expected = cargo(project, "run", TEXT).stdout

    edit(project / "build.rs", ".instrument()", '.profile("z.profile")')
    edit(project / "src/main.rs", saving, "Ok(())")
    done = cargo(project, "run", TEXT)
    assert (done.stdout, "warning" in done.stderr) == (expected, False)
    (project / "z.profile").write_text("not one")
    assert "it is not a profile" in cargo(project, "build").stderr
