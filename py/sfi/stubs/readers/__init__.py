"""Makes the interface of a module, from its headers or its DWARF."""

import contextlib
from collections.abc import Sequence

from sfi.stubs import abi
from sfi.stubs.links.functions import describe
from sfi.stubs.marshalling import Rules, annotate, apply_rules
from sfi.stubs.model import GLUE_PREFIX, Interface
from sfi.stubs.readers.cxx import ONLY_MANGLED
from sfi.stubs.readers.exports import Exports
from sfi.stubs.simplify import only_checking, simplify

NOT_EXPORTED = "the module does not export it"
NO_GLUE = "it is a macro or an inline function, and the module has no glue for it"


def annotated(declared: Interface, exports: Exports, rules: Rules) -> Interface:
    """Keeps what the module has and a call can pass, and says what to copy for each pointer."""
    interface = Interface(
        constants=declared.constants, typedefs=declared.typedefs, macros=declared.macros
    )
    interface.left_out |= declared.left_out
    for function in declared.functions:
        if obstacle := abi.obstacle(function.signature):
            interface.left_out[function.name] = obstacle
        elif function.symbol in exports.functions:
            interface.functions.append(function)
        elif function.symbol in exports.imports and function.name == function.symbol:
            interface.imports.append(function)
        elif function.symbol in exports.mangled:
            interface.left_out[function.name] = ONLY_MANGLED
        else:
            needs_glue = function.symbol.startswith(GLUE_PREFIX)
            interface.left_out[function.name] = NO_GLUE if needs_glue else NOT_EXPORTED
    for variable in declared.variables:
        if variable.symbol in exports.variables:
            interface.variables.append(variable)
        else:
            interface.left_out[variable.name] = NOT_EXPORTED
    annotate(interface, rules, exports.functions)
    return interface


def fit(
    declared: Interface, exports: Exports, rules: Rules, shipped: Sequence[Rules] = ()
) -> Interface:
    """The same, for stubs. They carry the description for calls from other domains."""
    interface = annotated(declared, exports, rules)
    with only_checking(interface) if shipped else contextlib.nullcontext():
        for each in shipped:
            apply_rules(interface, each, exports.functions)
        interface.links = describe(interface)
    simplify(interface)
    return interface
