"""What sfi-link makes of small programs. Each file in snapshots/ has the input on the left, and the module on the right.

`pytest --update-snapshots` writes the right sides again, for review.
"""

import re
from itertools import zip_longest
from pathlib import Path

import pytest

from support import (
    compile_text,
    link_module,
    link_native,
    run,
    run_module,
    run_native,
)

SNAPSHOTS = sorted(Path(__file__).with_name("snapshots").glob("*.txt"))
COLUMN = 40

PRELUDE = r"""
.macro function name, binding=globl
        .text
        .p2align 4
        .\binding \name
        .type \name, @function
\name:  .cfi_startproc
.endm
.macro end name
        .cfi_endproc
        .size \name, . - \name
.endm
.macro save register
        push \register
        .cfi_adjust_cfa_offset 8
.endm
.macro restore register
        pop \register
        .cfi_adjust_cfa_offset -8
.endm
        .section .note.GNU-stack, "", @progbits
"""


def functions_in(module, section):
    """Each name with its instructions, as pairs of an address and text. Padding is left out."""
    text = run("objdump", "--disassemble", "--no-show-raw-insn", "-j", section, module).stdout
    for name, body in re.findall(r"^\w+ <(.+)>:\n((?: .*\n)*)", text, re.MULTILINE):
        lines = re.findall(r"^ +(\w+):\t(.*)", body, re.MULTILINE)
        yield name, [it for it in lines if not re.search(r"\bnop|^int3|xchg +%ax,%ax", it[1])]


def listing(module, section, names):
    """With labels and symbols for addresses, so that it does not depend on the C library."""
    shown = [it for it in functions_in(module, section) if it[0].removesuffix(".part") in names]
    inside = {address for _, lines in shown for address, _ in lines[1:]}
    starts = {lines[0][0] for _, lines in shown if lines}
    texts = [text for _, lines in shown for _, text in lines]
    targets = {found[1] for text in texts if (found := re.search(r"(\w+) <", text))}
    order = [address for _, lines in shown for address, _ in lines if address in targets]
    labels = {address: f"{number}" for number, address in enumerate(order, 1)}
    labels = {address: label for address, label in labels.items() if address in inside | starts}

    def named(found):
        symbol, _, offset = found[2].partition("+")
        return f".L{labels[found[1]]}" if found[1] in labels else symbol + "+…" * bool(offset)

    for name, lines in shown:
        yield f"{name}:"
        for address, text in lines:
            text = re.sub(r"-?0x\w+\(%rip\)(.*?) +# (\w+ <.*>)", r"\2(%rip)\1", text)
            text = re.sub(r"(\w+) <([^>]*)>", named, text)
            text = re.sub(r"(__sfi_base|__executable_start|__sfi_nowhere)\+…", "SLOT", text)
            text = re.sub(r"(?<=[$:])0x11\w{6}\b", "ADDRESS", " ".join(text.split()))
            text = re.sub(r"-?0x\w{4,5}(?=\(%r8d)", "DISTANCE", text)
            yield f"{f'.L{labels[address]}:' if address in labels else '':6}{text}"


@pytest.mark.parametrize("path", SNAPSHOTS, ids=lambda path: path.stem)
def test_snapshot(path, tmp_path, pytestconfig):
    heading, _, table = path.read_text().partition("\n\n")
    source = "\n".join(line.partition("|")[0].rstrip() for line in table.splitlines()).rstrip()
    objects = [
        compile_text(tmp_path / f"{number}.s", f"{PRELUDE}{text}\n")
        for number, text in enumerate(source.split("# another object"))
    ]
    module, profile = tmp_path / "module.sfi", tmp_path / "profile"
    status = run_native(link_native(tmp_path / "native", *objects), status=None).returncode
    [how] = re.findall(r"^@link: (\w+)", heading, re.MULTILINE)
    link_module(module, *objects, *["--instrument"] * (how != "plainly"))
    if how == "profiled":
        run_module(module, options=["--profile-out", profile], status=status)
        link_module(module, *objects, "--profile", profile)
    run_module(module, status=status)

    section = ".text" if how == "plainly" else ".sfi.copies"
    after = listing(module, section, re.findall(r"^function (\w+)", source, re.MULTILINE))
    rows = zip_longest(source.splitlines(), after, fillvalue="")
    table = "".join(f"{left:{COLUMN}}| {right}".rstrip() + "\n" for left, right in rows)
    if pytestconfig.getoption("update_snapshots"):
        path.write_text(f"{heading}\n\n{table}")
    assert f"{heading}\n\n{table}" == path.read_text()
