"""The guard that keeps %rsp on the domain's own stack, and each way to get a detail of it wrong.

The loader leaves `ret` in the code beside a live view only if the verifier says that the module heeds the limit.
"""

import pytest
from handmade import broken_rules, from_source, verdict

GUARD = (
    "mov eax, ebp; cmp eax, [rip + @LIMIT]; jae @GATES; add rax, [rip + @BASE]; mov rsp, rax; int3"
)
UNLIMITED = "mov ecx, ecx; add rcx, [rip + @BASE]; mov rsp, rcx"


def changed(old, new):
    assert GUARD.count(old) == 1
    return GUARD.replace(old, new)


@pytest.mark.parametrize(
    ("source", "heeds"),
    [
        (GUARD, True),
        (changed("mov eax, ebp", "lea eax, [rbp - 40]"), True),
        (changed("mov eax, ebp", "mov eax, gs:[edi]"), True),
        ("sub rsp, 8; push rax", True),
        (UNLIMITED, False),
        (f"{UNLIMITED}; {GUARD}", False),
        (f"{GUARD}; {UNLIMITED}", False),
        # This is a right guard with no limit, after a comparison that no longer counts.
        (changed("jae @GATES;", "jae @GATES; mov eax, ebx;"), False),
    ],
)
def test_the_verifier_says_whether_every_write_heeds_the_limit(tmp_path, source, heeds):
    result = verdict(tmp_path, from_source(source))
    assert (result["verdict"], result["heeds_stack_limit"]) == ("accepted", heeds)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("mov eax, ebp", it) for it in ["mov rax, rbp", "mov ecx, ebp", "mov ax, bp", "nop"]),
        *(("cmp eax,", it) for it in ["cmp ecx,", "cmp ax,", "cmp al,", "cmp rax,", "sub eax,"]),
        ("cmp eax, [rip + @LIMIT]", "cmp [rip + @LIMIT], eax"),
        ("cmp eax, [rip + @LIMIT]", "cmp eax, 0x7fffffff"),
        *(("@LIMIT", it) for it in ["@BASE", "@SPILL", "@DATA"]),
        ("[rip + @LIMIT]", "gs:[ebx + 0xfff008]"),
        *(("jae", it) for it in ["jb", "ja", "je", "jge", "jo"]),
        ("jae @GATES", "nop"),
        ("jae @GATES;", "jae @GATES; or eax, ebx;"),
        ("add rax", "add rcx"),
        ("[rip + @BASE]", "[rip + @LIMIT]"),
        ("mov rsp, rax", "mov rsp, rcx"),
    ],
)
def test_a_near_miss_is_no_guard(tmp_path, old, new):
    assert broken_rules(tmp_path, from_source(changed(old, new))) == "stack-pointer"


@pytest.mark.parametrize("inside", ["cmp eax", "jae", "add rax", "mov rsp"])
def test_the_guard_cannot_be_entered_past_its_start(tmp_path, inside):
    source = "jmp @inside; " + changed(inside, f"inside:; {inside}")
    assert broken_rules(tmp_path, from_source(source)) == "branch-target"


def test_the_stack_is_touched_before_the_guard_s_branch(tmp_path):
    assert broken_rules(tmp_path, from_source(f"sub rsp, 8; {GUARD}")) == "stack-touch"
