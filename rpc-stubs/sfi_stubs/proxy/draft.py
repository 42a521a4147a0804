"""A first marshalling file, with a line for each pointer that the header leaves open."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

from sfi.stubs import model
from sfi.stubs.lengths import counted_buffers, is_counter, names_a_length
from sfi.stubs.model import Field, Int, Parameter, Pointer, Record, Signature, Type, Void
from sfi.stubs.text import comment
from sfi_stubs.proxy.interface import Described

_HEAD = """\
# A first marshalling file for {name}. docs/marshalling.md has each key.
#
# Each line that starts with DECIDE is a pointer that the header leaves open, with a guess from its type
# and name. Check the guess against the library's manual, correct it, and take the marker away. A function
# stops the program for as long as one of its pointers has no rule. Lines with CHECK work as they are.
version = 1

[library]
headers = {headers}
flags = {flags}
# CHECK: say true if all its state is in its objects. Each then gets a domain, and a fault ends only one.
independent = false
"""
_STRUCTS = """\
[structs]
# CHECK: if only the library makes a struct and looks into it, STRUCT = "handle" replaces its lines."""
_ENDING = re.compile(r"(?i)free|destroy|close|delete|release|unref|(end|finish)(\w*ex)?$")


def _is_handle(type: Type) -> bool:
    return isinstance(type, Record) and type.kind == "opaque"


def _is_length_of(type: Pointer, after: Parameter | Field) -> bool:
    """Whether what follows a pointer looks like its length."""
    if isinstance(after.type, Pointer) and (isinstance(after, Field) or type.target.size > 1):
        return False
    return is_counter(after.type) and (after.type == model.ULONG or names_a_length(after.name))


def _lengths(members: Sequence[Parameter | Field], pairs: dict[int, int]) -> dict[str, str]:
    """For each pointer that seems to have a length, its name. `pairs` has the places of those known."""
    found = {members[buffer].name: members[at].name for buffer, at in pairs.items()}
    for each, after in itertools.pairwise(members):
        are_free = {each.name, after.name}.isdisjoint(found.values())
        if isinstance(each.type, Pointer) and are_free and _is_length_of(each.type, after):
            found.setdefault(each.name, after.name)
    return found


def _guess_for_pointers(type: Pointer, element: Pointer, counter: str | None) -> str:
    """For an array of pointers, or a place for one."""
    if isinstance(element.target, Signature):
        return 'link = "handle"'
    keys = f"length = {json.dumps(counter or 1)}" if type.const else 'direction = "out"'
    if _is_handle(element.target):
        return keys
    extent = "string = true" if element.target == model.CHAR else "length = 1"
    link = "" if type.const else 'link = "result", '
    return f"{keys}, to = {{ {link}{extent} }}"


def _guess(type: Pointer, name: str, counter: str | None, takes_files: bool) -> str | None:
    """None if it needs no rule. Only a function's own parameter can grant a file."""
    target = type.target
    if _is_handle(target) or isinstance(target, Signature):
        return None
    if isinstance(target, Record) and "_IO_FILE" in target.name:
        return 'link = "stream"' if takes_files else 'link = "data"'
    if isinstance(target, Pointer):
        return _guess_for_pointers(type, target, counter)
    if type == model.STRING and not counter:
        is_path = takes_files and re.search("(?i)path|file", name)
        return 'link = "path", access = "r"' if is_path else "string = true"
    if isinstance(target, Void) and not counter:
        return 'link = "data"'
    direction = "" if type.const else 'direction = "inout", '
    return f"{direction}length = {json.dumps(counter or 1)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"\w+", name, re.ASCII) else json.dumps(name)


def _lines(name: str, signature: Signature, is_callback: bool) -> Iterator[str]:
    parameters, key = signature.parameters, _key(name)
    lengths = _lengths(parameters, counted_buffers(signature))
    for each in parameters:
        if not isinstance(each.type, Pointer):
            continue
        line, target = f"{key}.{_key(each.name)} =", each.type.target
        guess = _guess(each.type, each.name, lengths.get(each.name), takes_files=not is_callback)
        if _is_handle(target) and _ENDING.search(name) and not is_callback:
            yield f"# CHECK, and use it if the call frees the object: {line} {{ ends = true }}"
        elif each.transfer.string and guess == "string = true":
            yield f"# CHECK, and use it if the library keeps the string: {line} {{ string = true, kept = true }}"
        elif guess is not None and each.transfer.length is None:
            yield f"# DECIDE {line} {{ {guess} }}"
    result = signature.result
    if isinstance(result, Pointer) and not signature.returned.string:
        is_text = result.target == model.CHAR
        guess = 'string = true, free = "free"' if is_text else 'link = "handle"'
        if not _is_handle(result.target):
            yield f"# DECIDE {key}.return = {{ {guess} }}"
    if isinstance(result, Int | Pointer) and not is_callback:
        value = '"NULL"' if isinstance(result, Pointer) else -1
        yield f"# CHECK, and use it if the function can fail: {key}.on-fault = {value}"


def draft(described: Described, headers: list[str], flags: list[str]) -> str:
    interface, name = described.interface, comment(described.library.name)
    lines = [_HEAD.format(name=name, headers=json.dumps(headers), flags=json.dumps(flags))]
    functions = {each.symbol: each for each in interface.functions}
    types = model.Interface([*functions.values()]).types()
    lines.append(_STRUCTS)
    for record in (it for it in types if isinstance(it, Record) and "_IO_" not in it.name):
        fields = [*record.members()]
        lengths = _lengths(fields, {})
        for each in fields:
            if isinstance(each.type, Pointer) and (
                guess := _guess(each.type, each.name, lengths.get(each.name), takes_files=False)
            ):
                lines.append(f"# DECIDE {_key(record.name)}.{_key(each.name)} = {{ {guess} }}")
    lines.append("\n[callbacks]")
    for signature in (it for it in types if isinstance(it, Signature)):
        lines += _lines(signature.name, signature, is_callback=True)
    lines.append("\n[functions]")
    for function in functions.values():
        if found := [*_lines(function.name, function.signature, is_callback=False)]:
            lines += [f"# {comment(function.declaration)}", *found, ""]
    return "\n".join(lines)
