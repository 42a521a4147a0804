"""`make census` tells each kind of outcome from the others, and goes on where it stopped."""

import json
import sys
import tempfile
from pathlib import Path

from support import ROOT, run

HEAD = "#include <stdio.h>\n#include <sys/socket.h>\n#include <sys/utsname.h>\n"

# Each file's source, its flags and its verdict.
FILES = {
    "bin/same": ('int main(void) { puts("--version"); }', [], "agrees"),
    "bin/other": (
        'int main(void) { struct utsname it; uname(&it); printf("--help %s", it.version); }',
        [],
        "differs",
    ),
    "bin/refused": (
        'int main(void) { printf("--help %d", socket(AF_UNIX, SOCK_STREAM, 0) < 0); }',
        [],
        "is refused a call",
    ),
    "bin/traps": (
        'int main(void) { puts("--help"); __asm__("mov %%ds, %%eax; mov %%eax, %%ds" ::: "eax"); }',
        [],
        "does not start",
    ),
    "bin/fixed": ("int main(void) {}", ["-no-pie"], "is for a fixed address"),
    "sbin/tool": ('int main(void) { puts("--help"); }', [], "starts, with nothing to compare"),
    "lib/good.so": ("int f(void) { return 1; }", ["-shared"], "agrees"),
    "lib/plugin.so": (
        "extern int hosts; int f(void) { return hosts; }",
        ["-shared"],
        "links, and does not load alone natively",
    ),
    "lib/writable.so": (
        r'__asm__(".section .both, \"awx\"\n ret\n .text");',
        ["-shared"],
        "does not link",
    ),
}


def make_package(folder):
    (folder / "tree/DEBIAN").mkdir(parents=True)
    fields = (
        "Package: sample\nVersion: 7\nArchitecture: amd64\nMaintainer: none\nDescription: none\n"
    )
    (folder / "tree/DEBIAN/control").write_text(fields)
    for name, (text, flags, _) in FILES.items():
        path = folder / "tree/usr" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        run("gcc", "-fPIC", "-pie", *flags, "-xc", "-", "-o", path, stdin=HEAD + text)
    run("dpkg-deb", "--build", folder / "tree", folder / "sample.deb")
    return folder / "sample.deb"


def test_verdicts(tmp_path):
    package = make_package(tmp_path)
    # The census runs its programs as another user, who cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as work:
        Path(work).chmod(0o755)

        def census(*options):
            command = [sys.executable, "-m", "census", "--work", work, package, *options]
            return run(*command, env={"PYTHONPATH": ROOT / "scripts"}, status=1)

        first = census()
        record = json.loads(Path(work, "results/sample.json").read_text())
        verdicts = {name: result["verdict"] for name, result in record["files"].items()}
        assert verdicts == {f"/usr/{name}": verdict for name, (*_, verdict) in FILES.items()}
        assert "5 of 7 link and start" in first.stdout
        assert "1 x is refused a call: socket\n    sample: /usr/bin/refused" in first.stdout

        second = census()
        assert (second.stdout, second.stderr) == (first.stdout, "")


def test_the_list_has_enough_packages():
    lines = (ROOT / "scripts/census/packages.txt").read_text().splitlines()
    names = [line for line in lines if line[:1].isalnum()]
    assert len(set(names)) == len(names) >= 300
