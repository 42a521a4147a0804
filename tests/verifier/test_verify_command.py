"""What sfi-verify prints."""

import shutil

import pytest
from handmade import CODE, PAGE, Module, from_source, module_note, note, verdict

from support import run

TWO_FAULTS = "first:; nop; mov [rbx], rax; second:; nop; nop; syscall"


def test_an_accepted_module_is_described(tmp_path):
    notes = module_note(mode=1, kind=1) + note(3, b"log\0")
    module = Module(notes=notes, exports=[(b"f", CODE, 0)])
    assert verdict(tmp_path, module) == {
        "version": 1,
        "file": str(tmp_path / "module.sfi"),
        "verdict": "accepted",
        "violations": [],
        "protect": "all",
        "threads": False,
        "format_version": 2,
        "heeds_stack_limit": True,
        "returns_on_host_stack": False,
        "claimed_mode": "match",
        "kind": "library",
        "code_size": PAGE,
        "exports": ["f"],
        "imports": ["log"],
    }
    assert run("sfi-verify", "module.sfi", cwd=tmp_path).stdout == (
        "module.sfi: accepted: a library with 4096 bytes of code, --protect all"
        " (it claims --mode match)\n"
    )


def test_each_violation_has_a_rule_an_address_a_symbol_and_disassembly(tmp_path):
    violations = verdict(tmp_path, from_source(TWO_FAULTS))["violations"]
    assert [(v["rule"], v["address"], v["symbol"], v["disassembly"]) for v in violations] == [
        ("unguarded-write", CODE + 1, "first+0x1", "mov %rax,(%rbx)"),
        ("forbidden-instruction", CODE + 6, "second+0x2", "syscall"),
    ]
    assert run("sfi-verify", "module.sfi", cwd=tmp_path, status=1).stdout.splitlines() == [
        (
            "module.sfi: 0x11001 <first+0x1>: `mov %rax,(%rbx)`:"
            " this could write outside the domain [unguarded-write]"
        ),
        (
            "module.sfi: 0x11006 <second+0x2>: `syscall`:"
            " a domain may not run this instruction [forbidden-instruction]"
        ),
        "module.sfi: rejected: 2 violations",
    ]


def test_violations_come_in_order_of_address_with_or_without_symbols(tmp_path):
    module = from_source("jmp 0; sub rsp, 8; syscall; named:; ret")
    assert [(v["rule"], v["symbol"]) for v in verdict(tmp_path, module)["violations"]] == [
        ("branch-target", None),
        ("stack-touch", None),
        ("forbidden-instruction", None),
        ("unguarded-return", "named+0x0"),
    ]


def test_the_list_of_violations_is_bounded(tmp_path):
    result = verdict(tmp_path, Module(bytes(256 * PAGE), symbols={b"x" * 2**20: CODE}))
    assert result["truncated"]
    assert len(result["violations"]) == 1000
    assert result["violations"][0]["symbol"] == "x" * 512 + "+0x0"


def test_names_cannot_drive_the_terminal(tmp_path):
    name = "\x1b[2J\n\u009b\u202e\u00e9".encode()
    shown = "\\u{1b}[2J\\n\\u{9b}\\u{202e}\u00e9"
    module = Module(b"\xc3", exports=[(name, 0, 0)], symbols={name + b"\xff": CODE})
    path = tmp_path / "\x07.sfi"
    path.write_bytes(bytes(module))
    export, instruction, _ = run("sfi-verify", path.name, cwd=tmp_path, status=1).stdout.split(
        "\n", 2
    )
    assert export.startswith(f"\\u{{7}}.sfi: the export `{shown}`")
    assert f"<{shown}\\xff+0x0>" in instruction


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing.sfi", "No such file"),
        (".", "Is a directory"),
        ("/dev/zero", "not an ELF file"),
        (shutil.which("true"), "no SFI note"),
    ],
)
def test_other_files_get_one_line(tmp_path, path, cause):
    done = run("sfi-verify", path, cwd=tmp_path, status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"sfi-verify: {path}: ")
    assert cause in line
    assert not done.stdout
