import pytest

from support import link_module, run, run_module, run_native


class Shop:
    """Builds libraries and programs in one folder."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def compile(self, name, text, *flags, cc="gcc"):
        source = self.write(
            name, "#include <stdio.h>\n#include <stdlib.h>\n" * name.endswith((".c", ".cc")) + text
        )
        run(cc, "-c", "-O2", "-fPIC", *flags, source, "-o", source.with_suffix(".o"))
        return source.with_suffix(".o")

    def library(self, name, text, *link_flags, flags=(), cc="gcc", versions=None):
        """Makes libNAME.so, stripped, from the source file `name`."""
        compiled = self.compile(name, text, *flags, cc=cc)
        path = compiled.with_name(f"lib{compiled.stem}.so")
        script = [f"-Wl,--version-script={self.write(name + '.map', versions)}"] if versions else []
        options = ["-shared", "-s", f"-Wl,-soname,{path.name},--no-as-needed", *script]
        run("gcc", *options, "-o", path, compiled, *link_flags)
        return path

    def executable(self, name, text, *link_flags, flags=()):
        """Makes NAME, position-independent unless told otherwise, from the source file `name`."""
        compiled = self.compile(name, text, "-fPIE", *flags)
        is_static = "-static-pie" in link_flags
        options = [] if is_static else ["-pie", f"-Wl,--no-as-needed,-rpath,{self.folder}"]
        path = compiled.with_suffix("")
        run("gcc", "-o", path, compiled, "-Wl,--disable-new-dtags", *options, *link_flags)
        return path

    def same(self, executable, *arguments, options=(), status=0):
        """Returns what the executable prints, both natively and under sfi-run."""
        native = run_native(executable, *arguments, status=status)
        done = run_module(executable, *arguments, options=options, status=status)
        assert (done.stdout, done.stderr) == (native.stdout, native.stderr)
        return done.stdout

    def agree(self, *inputs):
        """Returns what the program prints, both natively and in a domain."""
        native = self.folder / "native"
        run(
            "gcc",
            "-o",
            native,
            f"-Wl,--no-as-needed,-rpath,{self.folder},--disable-new-dtags",
            *inputs,
        )
        expected = run_native(native).stdout
        assert run_module(self.link(*inputs)).stdout == expected
        return expected

    def link(self, *inputs):
        return link_module(self.folder / "module.sfi", *inputs)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)
