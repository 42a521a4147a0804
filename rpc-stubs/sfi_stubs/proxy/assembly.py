"""The assembly that is particular to one library: its stubs, its table of functions, and its version script."""

import re
from collections.abc import Iterator, Sequence

from sfi import StubError
from sfi_stubs.printers.common import c_string
from sfi_stubs.proxy.shared_object import SharedObject, Symbol

PARTS = ("module", "description", "settings")
"""The files that a proxy holds, in the order of `Descriptor` in `loader/proxy/src/frame.rs`."""

_NO_STACK = '\t.section .note.GNU-stack, "", @progbits'
_WRITE, _EXIT_GROUP, _NOT_FOUND = 1, 231, 127


def _quoted(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.$]*", name, re.ASCII):
        raise StubError(f"a proxy cannot have the symbol or version {name!a}")
    return name


def stub_name(library: SharedObject, symbol: Symbol) -> str:
    """What the description calls it. An older version that is other code has no description."""
    is_same = symbol.is_default or any(
        (it.name, it.address, it.is_default) == (symbol.name, symbol.address, True)
        for it in library.symbols
    )
    return symbol.name if is_same else f"{symbol.name}@{symbol.version}"


def stub_names(library: SharedObject) -> list[str]:
    return sorted({stub_name(library, each) for each in library.symbols if each.is_function})


def function_table(names: Sequence[str], offered: set[str]) -> str:
    """For the module."""
    entries = (f"\t.quad {_quoted(name) if name in offered else 0}" for name in names)
    head = ['\t.section .data.rel.ro, "aw"', "\t.p2align 3", "\t.globl sfi_proxy_functions"]
    return "\n".join([*head, "sfi_proxy_functions:", *entries, _NO_STACK, ""])


def _missing_variable(library: SharedObject, symbol: Symbol) -> Iterator[str]:
    """An IFUNC's resolver, which the dynamic linker runs as soon as anything refers to the symbol."""
    text = (
        f"sfi-proxy: {library.name}: the program uses the variable {symbol.name},"
        " which a proxy cannot share\n"
    ).encode(errors="backslashreplace")
    yield from ("\tmov $2, %edi", "\tlea 1f(%rip), %rsi", f"\tmov ${len(text)}, %edx")
    yield from (f"\tmov ${_WRITE}, %eax", "\tsyscall")
    yield from (f"\tmov ${_NOT_FOUND}, %edi", f"\tmov ${_EXIT_GROUP}, %eax", "\tsyscall")
    yield from ("\t.pushsection .rodata", f"1:\t.ascii {c_string(text)}", "\t.popsection")


def _symbol(library: SharedObject, symbol: Symbol, label: str, number: int) -> Iterator[str]:
    if symbol.is_function:
        section, kind = ".text", "function"
        body = ["\t.cfi_startproc", "\tendbr64", f"\tmov ${number}, %r11d", "\tjmp .Lenter"]
        body.append("\t.cfi_endproc")
    elif symbol.is_private:
        section, kind, body = ".bss\n\t.p2align 6", "object", [f"\t.zero {symbol.size}"]
    elif symbol.constant is not None:
        section, kind = ".section .rodata\n\t.p2align 6", "object"
        body = [f"\t.ascii {c_string(symbol.constant)}"]
    else:
        section, kind, body = (
            ".text",
            "gnu_indirect_function",
            [*_missing_variable(library, symbol)],
        )
    yield from (f"\t{section}", f"\t.{'weak' if symbol.is_weak else 'globl'} {label}")
    yield from (f"\t.type {label}, @{kind}", f"{label}:", *body, f"\t.size {label}, . - {label}")
    if symbol.version is not None:
        sign = "@@" if symbol.is_default else "@"
        yield f"\t.symver {label}, {_quoted(symbol.name)}{sign}{_quoted(symbol.version)}"


def stubs(library: SharedObject, runtime: str) -> str:
    """`runtime` tells one build of the proxy's own code from any other."""
    # The dynamic linker gives all who have a unique symbol the first, even under RTLD_LOCAL. So
    # proxies share one loader, as only one in a process can see changes to signal handlers.
    shared = f"sfi_proxy_runtime_{runtime}"
    lines = [
        "\t.data",
        "\t.p2align 3",
        f"\t.globl {shared}",
        f"\t.type {shared}, @gnu_unique_object",
    ]
    lines += [f"\t.size {shared}, 8", f"{shared}:", "\t.quad sfi_proxy_call", ".Ldescriptor:"]
    lines += [f"\t.quad .L{part}, .L{part}_end - .L{part}" for part in PARTS] + ["\t.quad 0"]
    lines.append("\t.section .rodata")
    for part in PARTS:
        lines += ["\t.p2align 6", f".L{part}:", f'\t.incbin "{part}"', f".L{part}_end:"]
    lines += ["\t.text", ".Lenter:", "\t.cfi_startproc", "\tlea .Ldescriptor(%rip), %r10"]
    lines += [f"\tmov {shared}@GOTPCREL(%rip), %rax", "\tjmp *(%rax)", "\t.cfi_endproc"]
    numbers = {name: number for number, name in enumerate(stub_names(library))}
    for index, each in enumerate(library.symbols):
        label = _quoted(each.name) if each.version is None else f"sfi_proxy_symbol_{index}"
        lines += _symbol(library, each, label, numbers.get(stub_name(library, each), 0))
    return "\n".join([*lines, _NO_STACK, ""])


def version_script(library: SharedObject) -> str:
    hidden = "local: sfi_proxy_symbol_*; "
    nodes = [
        f"{_quoted(name)} {{ {hidden if index == 0 else ''}}} {' '.join(map(_quoted, parents))};"
        for index, (name, parents) in enumerate(library.versions.items())
    ]
    return "\n".join([*(nodes or [f"{{ {hidden}}};"]), ""])
