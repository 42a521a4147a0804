"""Where the flags are live, a segment check has another form. It too must trap, with the address."""

import pytest

from support import Policy, build_module, run_module

SEGV = 139

# That form works in %rcx, which each of these has another use for.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>

#define CARRY(code, ...) __asm__ volatile("stc; " code : "+a"(sum) : __VA_ARGS__ : "memory", "cc")

long word = 40;

int main(int count, char **arguments) {
    long sum = 1, base = (long)&word >> 32 << 32;
    long address = count > 2 ? base + strtol(arguments[2], NULL, 0) : (long)&word;
    printf("%#lx\n", address);
    fflush(stdout);
    switch (*arguments[1]) {
    case 'r': CARRY("adc (%1), %0", "d"(address)); break;
    case 'b': CARRY("adc 8(%1), %0", "c"(address - 8)); break;
    case 'i': CARRY("adc (%1,%2,8), %0", "d"(address + 24), "c"(-3L)); break;
    case 'w': CARRY("adc %2, (%1)", "d"(address), "c"(1L)); sum = word; break;
    }
    printf("%ld\n", sum);
}
"""
FORMS = {"read": "read", "base": "read", "index": "read", "write": "write"}


@pytest.fixture(scope="module", params=[False, True], ids=["single", "threads"])
def module(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("carry") / "carry.c"
    return build_module(source, SOURCE, policy=Policy("match", threads=request.param))


@pytest.mark.parametrize("form", FORMS)
def test_the_carry_gets_through(module, form):
    assert run_module(module, form).stdout.split()[1] == "42"


# Masked, each would reach the module's stack and go unnoticed.
@pytest.mark.parametrize("distance", [2**32, -(2**32), 2**46, -(2**63)])
@pytest.mark.parametrize("form", FORMS)
def test_a_stray_address_traps(module, form, distance):
    done = run_module(module, form, distance + 0xFF0000, status=SEGV)
    [address] = done.stdout.split()
    assert address in done.stderr
    assert FORMS[form] in done.stderr
