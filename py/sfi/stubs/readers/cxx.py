"""Recognises C++, which gets no stubs, so that an error can say what to do about it."""

import re
from collections.abc import Iterable

from sfi._errors import StubError

ONLY_MANGLED = 'it is compiled as C++, so its symbol is mangled; declare it `extern "C"`'

_EXTERN_C = """Stubs call C functions. Declare those that you need in a header of your own:

    #ifdef __cplusplus
    extern "C" {
    #endif
    int my_function(const char *text);
    #ifdef __cplusplus
    }
    #endif

Then define them in a C++ file that includes it, and link that file's object with the library."""


class CxxError(StubError):
    """Its one argument is the cause. The advice, which takes many lines, follows that."""

    advice = _EXTERN_C

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.advice}"


def mangled_functions(content: bytes) -> set[str]:
    """The names of the C++ functions outside any namespace that an object or archive mentions."""
    found = re.findall(rb"_Z([1-9]\d{0,2})([A-Za-z_]\w*)", content)
    return {rest[: int(length)].decode() for length, rest in found if len(rest) > int(length)}


def refuse_if_mangled(library: str, missing: Iterable[str], mangled: set[str]) -> None:
    if found := mangled.intersection(missing):
        raise CxxError(f"{library}: `{min(found)}` is compiled as C++, so its symbol is mangled")
