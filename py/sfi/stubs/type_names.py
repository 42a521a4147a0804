"""The type that a user means by a name such as `uint32_t` or `const char *`."""

import re
from collections.abc import Mapping

from sfi.stubs import model
from sfi.stubs.model import Type

_TYPES: dict[str, Type] = {**model.SCALARS, "void": model.VOID, "bool": model.BOOL}
_TYPES |= {f"{'' if it.signed else 'u'}int{it.size * 8}_t": it for it in model.INTEGERS}
_TYPES |= {"unsigned": model.UINT, "long long": model.LONG, "ssize_t": model.LONG}
_TYPES |= {"size_t": model.ULONG, "unsigned long long": model.ULONG}
_TYPES |= {f"{name} int": it for name, it in _TYPES.items() if name.endswith(("short", "long"))}
_TYPES |= dict.fromkeys(("intptr_t", "ptrdiff_t", "off_t", "time_t"), model.LONG)
_TYPES |= {"uintptr_t": model.ULONG, "wchar_t": model.INT}


def type_named(name: str, declared: Mapping[str, Type]) -> Type | None:
    plain = " ".join(re.sub(r"\b(const|struct|union)\b|\*", " ", name).split())
    if (type := declared.get(plain, _TYPES.get(plain))) is not None:
        for _ in range(name.count("*")):
            type = model.Pointer(type)
    return type
