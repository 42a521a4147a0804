"""Makes proxies, and runs programs with and without them."""

import re
from dataclasses import dataclass
from pathlib import Path

from support import run

HOSTS = Path(__file__).with_name("hosts")
HOSTILE = Path(__file__).with_name("hostile")
ABORTED = -6


@dataclass(frozen=True)
class Proxies:
    """A folder of them."""

    folder: Path

    def add(self, library, *options):
        run("sfi-proxy", library, "-o", self.folder, *options)
        return self

    def run(self, *command, env=None, **options):
        return run(*command, env={"LD_LIBRARY_PATH": self.folder, **(env or {})}, **options)

    def agree(self, *command, cwd, status=0, **options):
        """Runs it natively and through the proxies, each in a new folder of its own, and compares all that it leaves."""
        outcomes = []
        for name, runner in ("native", run), ("proxied", self.run):
            folder = cwd / f"{name}{len([*cwd.glob(f'{name}*')])}"
            folder.mkdir()
            done = runner(*command, cwd=folder, status=status, **options)
            files = {it.name: it.read_bytes() for it in folder.iterdir()}
            outcomes.append((done.returncode, done.stdout, done.stderr, files))
        assert outcomes[1] == outcomes[0]
        assert any(outcomes[0][1:]), "the program has left nothing to compare"
        return done

    def serve(self, *command, **options):
        """Asserts that the dynamic linker loads each library of these names from here, and never the real one."""
        said = self.run(*command, env={"LD_DEBUG": "libs"}, status=None, **options).stderr
        loaded = [Path(it) for it in re.findall(r"calling init: (.*)", said)]
        names = {it.name for it in self.folder.iterdir()}
        parents = {it.parent for it in loaded if it.name in names}
        assert parents == {self.folder}, loaded


def program(output, source, *arguments):
    """Builds it against the real libraries."""
    run("g++" if source.suffix == ".cc" else "gcc", "-O1", "-w", "-o", output, source, *arguments)
    return output


def hostile_library(folder, name, source, *arguments):
    """One that has this soname, so that sfi's own description is used. `arguments` may link the real archive in."""
    library = folder / name
    run(
        "gcc",
        "-O1",
        "-w",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{name}",
        "-o",
        library,
        source,
        *arguments,
    )
    return library
