"""What the printers of compiled languages share."""

import math
from collections.abc import Callable, Iterator
from importlib import resources

from sfi.stubs import abi, expressions, model
from sfi.stubs.model import (
    Function,
    Int,
    Interface,
    Parameter,
    Pointer,
    Record,
    Signature,
    Type,
    Void,
)
from sfi.stubs.text import comment

C_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
errno linux unix NULL size_t uint64_t""".split()  # noqa: SIM905


def support(*names: str) -> dict[str, str]:
    folder = resources.files("sfi_stubs") / "support"
    return {name: (folder / name).read_text("utf-8") for name in names}


def is_sized(type: Type) -> bool:
    is_opaque = isinstance(type, Record) and type.kind == "opaque"
    return isinstance(type, Void) or (type.size > 0 and not is_opaque)


def may_copy(parameter: Parameter) -> bool:
    """Whether a host container may stand for it. A struct with pointers is likely to be kept."""
    type = parameter.type
    if not isinstance(type, Pointer) or parameter.transfer.kept or not is_sized(type.target):
        return False
    if isinstance(type.target, model.Array):
        return False
    is_stated = parameter.transfer.has_length or parameter.transfer.filled is not None
    return is_stated or not (isinstance(type.target, Record) and model.holds_pointers(type.target))


def about(function: Function, parameter: Parameter | None = None) -> str:
    """A string literal, for any of the languages, that starts an error about a parameter or the result."""
    name = parameter.name if parameter else "its result"
    return f'"{comment(function.name)}: {comment(name)}"'


def outputs(signature: Signature) -> list[tuple[int, Parameter]]:
    """The parameters that may be copied back. How much of one is filled may be behind another."""
    found = [
        (index, each)
        for index, each in enumerate(signature.parameters)
        if each.fixed is None and not each.transfer.is_only_input
    ]
    return sorted(found, key=lambda it: it[1].transfer.filled is not None)


def may_fail(signature: Signature, length: int | str) -> bool:
    """Whether a length uses a result that may be negative, which means that nothing was filled."""
    is_signed = isinstance(signature.result, Int) and signature.result.signed
    return is_signed and isinstance(length, str) and expressions.RESULT in expressions.names(length)


def c_count(
    signature: Signature, length: int | str, result: str, operand: Callable[[int], str]
) -> str:
    """A `uint64_t`, in C or C++. `operand` gives the number that a parameter is or points to."""

    def leaf(part: int | str) -> str:
        if isinstance(part, int):
            return str(part)
        return result if part == expressions.RESULT else operand(signature.position(part))

    value = expressions.fold(
        length, leaf, lambda sign, left, right: f"sfi_compute({left}, '{sign}', {right})"
    )
    if may_fail(signature, length):
        value = f"{result} < 0 ? 0 : {value}"
    return f"sfi_count_of({value})"


def callbacks(interface: Interface) -> list[Signature]:
    return [
        each for each in interface.types() if isinstance(each, Signature) and not abi.obstacle(each)
    ]


def c_string(data: bytes) -> str:
    plain = b" !#$%&'()*+,-./:;<=>@[]^_{|}~"
    return (
        '"'
        + "".join(chr(it) if it in plain or bytes([it]).isalnum() else f"\\{it:03o}" for it in data)
        + '"'
    )


def c_links(interface: Interface) -> str:
    """The description for calls from other domains, as a string literal over many lines."""
    quoted = (c_string(line.encode()) for line in interface.links.lines())
    return "".join("\n      " + each.replace("\\042", '\\"') for each in quoted)


def c_number(type: Type, value: float) -> str:
    if isinstance(value, float):
        if math.isfinite(value):
            return repr(value)
        if math.isnan(value):
            return '__builtin_nan("")'
        return "-__builtin_inf()" if value < 0 else "__builtin_inf()"
    if not (isinstance(type, Int) and type.signed):
        return f"{value % (1 << min(type.size, 8) * 8)}{'ul' if type.size > 4 else 'u'}"
    suffix = "l" if type.size > 4 else ""
    return f"({value + 1}{suffix} - 1)" if value in (-1 << 31, -1 << 63) else f"{value}{suffix}"


def c_shape(type: Type, null: str, masked: bool = True) -> str:
    """The initialiser of an `sfi_shape`. Only what can be passed or copied in needs its mask."""
    mask = null
    if masked and (bits := abi.data_bits(type)) != (1 << type.size * 8) - 1:
        mask = c_string(bits.to_bytes(type.size, "little"))
    return f'{{{type.size}, {type.align}, "{abi.classes(type)}", false, {mask}}}'


def left_out(interface: Interface) -> Iterator[str]:
    for name, reason in sorted(interface.left_out.items()):
        yield f"// No stub for {comment(name)}: {comment(reason)}."
