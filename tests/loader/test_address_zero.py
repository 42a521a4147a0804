"""A domain in the first 4 GiB works, and is as confined as any other."""

import sys

import pytest

from support import compile_text, link_module, run

LIBRARY = """
    long cell = 7;
    long *where(void) { return &cell; }
    long load(long *p) { return *p; }
    void store(long *p) { *p = 9; }
"""

HOST = """
import sys, sfi

module = sfi.Module(sys.argv[1])
low, high = sfi.Domain(module, at_address_zero=True), sfi.Domain(module)
cell = low.function("where")()
assert cell < 1 << 32 <= high.function("where")()

# Both mask a pointer to the other's cell into their own, however their calls alternate.
low.function("store")(high.function("where")())
assert (low.function("load")(cell), high.function("load")(cell)) == (9, 7)

try:
    sfi.Domain(module, at_address_zero=True)
except Exception as error:
    print(error)
try:
    low.function("load")(0)
except sfi.Fault as fault:
    print(fault.kind, fault.address)
low.close()
print(sfi.Domain(module, at_address_zero=True).function("load")(cell))
"""


def test_from_python(tmp_path):
    module = link_module(tmp_path / "m.sfi", compile_text(tmp_path / "m.c", LIBRARY, "-O2"))
    done = run(sys.executable, "-c", HOST, module, status=None)
    if "EXEC" in run("readelf", "-h", sys.executable).stdout:
        # Debian's own interpreter is not position-independent.
        assert "address 0 is taken" in done.stderr
        return
    assert done.returncode == 0, done.stderr
    taken, fault, value = done.stdout.splitlines()
    assert "address 0 is taken" in taken
    assert (fault, value) == ("wild access 0", "7")


@pytest.mark.parametrize("mode", ["sandbox", "match"])
def test_from_the_command_line(mode, tmp_path):
    text = """
        #include <stdio.h>
        int main(int argc, char **argv) {
            printf("%d\\n", (unsigned long)argv >> 32 == 0);
            fflush(stdout);
            return *(volatile char *)argv[argc];
        }"""
    program = compile_text(tmp_path / "m.c", text, "-O2")
    run("sfi-link", "-o", tmp_path / "m.sfi", program, "--mode", mode)
    assert run("sfi-run", "--at-address-zero", tmp_path / "m.sfi", status=139).stdout == "1\n"
    assert run("sfi-run", tmp_path / "m.sfi", status=139).stdout == "1\n"
    assert run("sfi-run", "--anywhere", tmp_path / "m.sfi", status=139).stdout == "0\n"
