"""What one object needs of another's functions, beyond the usual calling convention."""

from support import TESTBINS, compile_text, link_module, refusal, run, run_module

MAIN = """
fn main
    push %rax
    mov $42, %r11d
    call callee
    mov %r11d, %eax
    pop %rcx
    ret
endfn main
"""


def assemble(path, text):
    return compile_text(path, f'#include "asm.h"\n{text}', f"-I{TESTBINS / 'include'}")


def test_a_rewritten_callee_is_rewritten_again_unless_it_has_changed(tmp_path):
    main = assemble(tmp_path / "main.S", MAIN)
    run("sfi-rewrite", assemble(tmp_path / "callee.S", "fn callee\nret\nendfn callee\n"))
    callee = tmp_path / "callee.sfi.o"
    run_module(link_module(tmp_path / "m.sfi", main, callee), status=42)

    run("objcopy", "--add-symbol", "added=.text:0", callee)
    message = refusal("sfi-link", "-o", tmp_path / "m.sfi", main, callee)
    assert "use of callee needs this one rewritten again" in message
    assert "it has changed since it was rewritten" in message
