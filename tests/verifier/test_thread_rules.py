"""The rules for modules with threads: each guard as it should be, then with one detail wrong."""

import json

import pytest
from assembler import assemble
from handmade import CODE, SYMBOLS, Module, broken_rules, module_note

from support import run

CASES = []


def cases(rules, *sources, threads=1):
    name = rules or "accepted"
    CASES.extend(pytest.param(it, threads, rules, id=f"{name}: {it} ({threads})") for it in sources)


def private(form, offset, prefixes="64"):
    """An instruction on `fs:[offset]`, as bytes: Keystone picks other encodings."""
    return f"{prefixes} {form} 25 {(offset % 2**32).to_bytes(4, 'little').hex()} ="


LOAD, STORE, LOAD_RSP, STORE_RSP = "48 8b 04", "48 89 04", "48 8b 24", "48 89 24"
TP, HOP_STACK, HOST_STACK, SPILL, TARGET = 0x1E8, 0x1F0, 0x1F8, 0x200, 0x278

SITE = "mov rsp, r11"
HOP = private(LOAD_RSP, HOP_STACK)
TO_HOST, PUSH = private(LOAD_RSP, HOST_STACK), private("ff 34", TARGET)
PUT = private(STORE, TARGET)
RESTORE = f"{private('8b 04', SPILL)}; add al, 0x7f; sahf; {private('4c 8b 1c', SPILL + 8)}"

FETCH = "mov eax, [rsp]"
COMPARE = "cmp byte ptr gs:[eax - 0x10000000], 1"
ADD_BASE = "add rax, [rip + @BASE]"
CARRY = "lea r11, [rsp + 8]"
STEPS = [FETCH, COMPARE, "jne @miss", ADD_BASE, PUT, CARRY, HOP, "ret"]
RETURN = f"{'; '.join(STEPS)}; miss:; ud2"
CHECK = f"mov eax, eax; {COMPARE}; jbe @miss; {ADD_BASE}"


def returns(old, *news):
    assert RETURN.count(old) == 1
    return [RETURN.replace(old, new) for new in news]


# The private words.

DATA = [
    private(LOAD, TP),
    *(private(form, at) for form in [LOAD, STORE, "8b 04", "89 04"] for at in [SPILL, TARGET]),
]
cases("", *DATA)
cases("unguarded-read", private(LOAD, TP), private(LOAD, SPILL), threads=0)
cases("unguarded-write", private(STORE, SPILL), threads=0)
cases("stack-pointer unguarded-read", HOP, threads=0)

OUTSIDE = [0, 0x28, TP - 8, SPILL - 8, SPILL - 1, SPILL + 4, TARGET + 1, TARGET + 4, TARGET + 8, -8]
cases(
    "unguarded-read",
    *(private(LOAD, at) for at in [*OUTSIDE, HOP_STACK, TP + 4]),
    private("8b 04", HOP_STACK),
    private(LOAD, SPILL, "64 67"),
    private("48 03 04", SPILL),
    private("0f 10 04", TARGET),
    *(private("ff 34", at) for at in [HOP_STACK, HOST_STACK, TARGET + 8]),
    private("8b 04", HOST_STACK),
    "mov rax, fs:[rbx + 0x200]",
    "mov rax, fs:[rbx*8 + 0x200]",
    "64 48 a1 00 02 00 00 00 00 00 00 =",
)
cases(
    "unguarded-write",
    *(private(STORE, at) for at in [*OUTSIDE, TP, HOP_STACK]),
    private(STORE_RSP, HOP_STACK),
    private("48 01 04", SPILL),
    private("0f 11 04", TARGET),
    private("8f 04", SPILL),
    private(STORE, SPILL, "64 67"),
    "mov fs:[rbx + 0x200], rax",
)
cases("stack-pointer", private(LOAD_RSP, SPILL), private(LOAD_RSP, TP))
cases("stack-pointer unguarded-read", private("8b 24", HOP_STACK), private("48 03 24", HOP_STACK))

# Return sites trust %r11, so only a return may reach one.

cases("", f"call @a; {SITE}; a:", f"{CHECK}; call rax; {SITE}; miss:; ud2", "jmp @GATES")
cases("stack-pointer", f"call @a; {SITE}; a:", threads=0)
cases(
    "stack-pointer",
    SITE,
    *(f"{before}; {SITE}; a:" for before in ["nop", "jmp @a", "jne @a", f"call @a; {SITE}"]),
    *(f"call @a; {other}; a:" for other in ["mov rsp, r10", "mov esp, r11d", "mov rsp, [rsp]"]),
)
cases("branch-target", *(f"call @b; a:; {SITE}; b:; {branch} @a" for branch in ["jmp", "call"]))
cases(
    "unguarded-branch",
    *(f"{CHECK}; jmp rax; miss:; ud2".replace("], 1", f"], {it}") for it in ["0", "bl", "spl"]),
)

# Returns.

cases("", RETURN, *returns(PUT, f"{PUT}; {RESTORE}"), *returns("rsp + 8", "rsp + 0x100000"))
cases("stack-pointer", HOP, f"{HOP}; {RETURN}", f"{RETURN}; {HOP}")
cases(
    "stack-pointer unguarded-return",
    # With no touch, %rsp could be at the domain's very end.
    *returns(FETCH, "nop", "mov rax, [rsp]", "mov ebx, [rsp]", "mov eax, eax", "lea eax, [rsp]"),
    *returns(COMPARE, *(COMPARE[:-1] + other for other in ["0", "2", "0xff", "bl"])),
    *returns(COMPARE, COMPARE.replace("eax", "ebx"), COMPARE.replace("byte", "word")),
    *returns("jne @miss", "jbe @miss", "je @miss", "jb @miss", "nop"),
    *returns(ADD_BASE, "nop", f"{ADD_BASE}; inc rax"),
    *returns(PUT, "nop", private(STORE, SPILL), private("48 89 1c", TARGET), "mov [rsp], rax"),
    *returns(PUT, private("89 04", TARGET), f"{PUT}; {private('48 89 1c', TARGET)}"),
    *returns(CARRY, "nop", "lea r10, [rsp + 8]", "lea r11d, [rsp + 8]", "lea r11, [rbp + 8]"),
    *returns(CARRY, "lea r11, [rsp + 0x100001]", "lea r11, [rsp + rax]", "mov r11, [rsp + 8]"),
    *returns(CARRY, f"{CARRY}; {private('4c 8b 1c', SPILL)}"),
    *returns(HOP, private(LOAD_RSP, SPILL), private(LOAD_RSP, TP)),
    # These would show the host's memory, or its address.
    *returns(HOP, f"{HOP}; mov rbx, rsp", f"{HOP}; mov rbx, [rsp + 8]", f"{HOP}; sahf"),
    *returns("; ret;", "; ret 8;"),
)
cases("unguarded-return", *returns(HOP, "nop"))
cases("stack-pointer", *returns(PUT, f"{PUT}; {private(LOAD_RSP, SPILL)}"))
for step in STEPS[1:]:
    [entered] = returns(f"; {step};", f"; inside:; {step};")
    cases("branch-target", f"{entered}; jmp @inside")

# Returns on the host's stack.

[ON_HOST_STACK] = returns(HOP, f"{TO_HOST}; {PUSH}")
cases("", ON_HOST_STACK, ON_HOST_STACK.replace(PUT, f"{PUT}; {RESTORE}"), PUSH)
cases("stack-pointer", TO_HOST, f"{TO_HOST}; {PUSH}", f"{TO_HOST}; {ON_HOST_STACK}")
cases("unguarded-read", PUSH, threads=0)
cases(
    "stack-pointer unguarded-return",
    # The first would return to the host's own code, and the second overwrite a word beside the target.
    *returns(HOP, TO_HOST, f"{HOP}; {PUSH}"),
    *returns(HOP, f"{TO_HOST}; push rbx", f"{TO_HOST}; push qword ptr [rsp]"),
    *returns(HOP, f"{TO_HOST}; {PUSH}; {PUSH}", f"{TO_HOST}; {private(LOAD, TARGET)}"),
    *returns(HOP, f"{TO_HOST}; {private('48 89 1c', TARGET)}; {PUSH}", f"{PUSH}; {TO_HOST}"),
    ON_HOST_STACK.replace("; ret;", "; ret 8;"),
)
cases(
    "stack-pointer unguarded-read unguarded-return",
    *returns(HOP, f"{TO_HOST}; {private('ff 34', SPILL)}"),
)
for step in TO_HOST, PUSH, "ret":
    entered = ON_HOST_STACK.replace(f"; {step};", f"; inside:; {step};")
    cases("branch-target", f"{entered}; jmp @inside")

# No checked target may wait in the domain's memory.

THROUGH_STACK = f"{CHECK}; mov [rsp], rax; ret; miss:; ud2"
THROUGH_PAGE = f"{CHECK}; mov [rip + @TARGET], rax; jmp qword ptr [rip + @TARGET]; miss:; ud2"
cases("", THROUGH_STACK, THROUGH_PAGE, threads=0)
cases("unguarded-return", THROUGH_STACK, THROUGH_STACK.replace("jbe", "jne"))
cases("unguarded-branch", THROUGH_PAGE)


def through_private(stored, branch, between="sahf"):
    return f"{CHECK}; {private(STORE, stored)}; {between}; {branch}; miss:; ud2"


JUMP, CALL = private("ff 24", TARGET), private("ff 14", TARGET)
cases("", f"{CHECK}; jmp rax; miss:; ud2", through_private(TARGET, JUMP, RESTORE))
cases("", through_private(TARGET, CALL))
cases(
    "unguarded-branch",
    JUMP,
    f"{CHECK}; jmp rax; miss:; ud2".replace("jbe", "jne"),
    through_private(SPILL, JUMP),
    through_private(TARGET, JUMP, private("48 89 1c", TARGET)),
)
cases("unguarded-branch unguarded-read", through_private(SPILL, private("ff 24", SPILL)))


@pytest.mark.parametrize(("source", "threads", "rules"), CASES)
def test_code(tmp_path, source, threads, rules):
    code, _ = assemble(source, CODE, SYMBOLS)
    assert broken_rules(tmp_path, Module(code, module_note(threads=threads))) == rules


@pytest.mark.parametrize("has_other", [False, True])
def test_one_return_on_the_control_block_is_reported(tmp_path, has_other):
    other = RETURN.replace("miss", "other") if has_other else "nop"
    code, _ = assemble(f"{other}; {ON_HOST_STACK}", CODE, SYMBOLS)
    (tmp_path / "m.sfi").write_bytes(bytes(Module(code, module_note(threads=1))))
    facts = json.loads(run("sfi-verify", "--json", tmp_path / "m.sfi").stdout)
    assert facts["returns_on_host_stack"] != has_other


def test_a_return_site_is_no_export(tmp_path):
    code, labels = assemble(f"call @b; a:; {SITE}; b:", CODE, SYMBOLS)
    module = Module(code, module_note(threads=1), exports=[(b"f", labels["a"], 0)])
    assert broken_rules(tmp_path, module) == "export"
