"""A library of random signatures, and a host that exercises it in each language.

`call<n>` digests its arguments and returns fixed values. `back<n>` calls its callback with fixed
values and returns a digest of the result. Every host prints each number that it is given, so all
must print what the native one does.
"""

from stub_signatures import ENUM, LONG_DOUBLE, Array, Record, Scalar, leaves


class Native:
    """The library, and a host that calls it directly. The other hosts differ in their spelling."""

    def name(self, type):
        return getattr(type, "native", "") or type.c

    def place(self, variable, path):
        for step in path:
            if isinstance(step, int):
                variable += f"[{step}]"
            elif step[0].kind == "complex":
                variable = f"(__{step[1]}__ {variable})"
            elif step[0].kind != "vector":
                variable += f".{step[1]}"
        return variable

    def literal(self, type, value):
        if type.floating:
            return str(value)
        if type.bits > 64:
            return f"((__int128_t){value >> 64} * ((__int128_t)1 << 64) + {value % 2**64}ul)"
        return f"({'int' if type is ENUM else type.c}){value % 2**64}ul"

    def make(self, variable, type, value):
        lines = [f"{self.name(type)} {variable}; memset(&{variable}, 0, sizeof {variable});"]
        lines += [
            f"{self.place(variable, path)} = {self.literal(leaf, it)};"
            for path, leaf, it in leaves(type, value)
        ]
        return "\n".join(lines)

    def show(self, variable, type, value, sink="show"):
        return "\n".join(
            f"{sink}((long)({self.place(variable, path)}{' * 4' if leaf.floating else ' >> 40' * (leaf.bits > 64)}));"
            for path, leaf, _ in leaves(type, value)
        )

    def each(self, action, signature, *more):
        pairs = zip(signature.types, signature.arguments, strict=True)
        return "\n".join(action(f"a{index}", *pair, *more) for index, pair in enumerate(pairs))

    def parameters(self, signature):
        named = [
            f"{self.name(it)} a{index}"
            for index, it in enumerate(signature.types[: signature.fixed])
        ]
        return ", ".join(named + ["..."] * signature.is_variadic) or "void"

    def extras(self, signature):
        return [(f"a{index}", it) for index, it in enumerate(signature.types)][signature.fixed :]

    def given(self, signature):
        return ", ".join(f"a{index}" for index in range(len(signature.types)))

    def callee(self, name, it, sink):
        lines = [f"{self.name(it.result)} {name}{it.number}({self.parameters(it)}) {{"]
        if it.is_variadic:
            lines += [f"va_list rest; va_start(rest, a{it.fixed - 1});"]
            lines += [
                f"{self.name(type)} {name} = va_arg(rest, {self.name(type)});"
                for name, type in self.extras(it)
            ]
            lines += ["va_end(rest);"]
        return "\n".join(
            [
                *lines,
                self.each(self.show, it, sink),
                self.make("r", it.result, it.returned),
                "return r; }",
            ]
        )

    def header(self, case):
        lines = ["#include <stdbool.h>", "enum colour { RED = -1, GREEN };", "long digest(void);"]
        lines += [f"typedef float floats{n} __attribute__((vector_size({4 * n})));" for n in (2, 4)]
        for record in case.records:
            lines.append(
                f"typedef {record.kind} __attribute__(({record.attributes})) {record.c} {{"
            )
            for name, type, width in record.fields:
                element, suffix = (
                    (type.element, f"[{type.count}]") if isinstance(type, Array) else (type, "")
                )
                lines.append(f"  {self.name(element)} {name}{suffix}{f' : {width}' * bool(width)};")
            lines.append(f"}} {record.c};")
        for it in case.signatures:
            result, number = self.name(it.result), it.number
            lines.append(f"{result} call{number}({self.parameters(it)});")
            lines.append(f"typedef {result} (*callback{number})({self.parameters(it)});")
            lines.append(f"long back{number}(callback{number} function);")
        return "\n".join(lines) + "\n"

    PRELUDE = '#include <stdarg.h>\n#include <stdio.h>\n#include <string.h>\n#include "abi.h"\n'
    SHOW = 'static void show(long value) { printf("%ld\\n", value); }\n'

    def library(self, case):
        lines = [
            self.PRELUDE,
            "static unsigned long state;",
            "long digest(void) { return (long)state; }",
        ]
        lines.append(
            "static void mix(long value) { state = state * 1000003 + (unsigned long)value; }"
        )
        for it in case.signatures:
            lines += [
                self.callee("call", it, "mix"),
                f"long back{it.number}(callback{it.number} function) {{",
            ]
            lines += [
                self.each(self.make, it),
                f"{self.name(it.result)} r = function({self.given(it)});",
            ]
            lines += [self.show("r", it.result, it.returned, "mix"), "return digest(); }"]
        return "\n".join(lines)

    def host(self, case):
        lines = [
            self.PRELUDE,
            self.SHOW,
            *(self.callee("host", it, "show") for it in case.signatures),
            "int main(void) {",
        ]
        for it in case.signatures:
            lines += [
                "{",
                self.each(self.make, it),
                f"{self.name(it.result)} r = call{it.number}({self.given(it)});",
            ]
            lines += [
                self.show("r", it.result, it.returned),
                f"show(digest()); show(back{it.number}(host{it.number})); }}",
            ]
        return "\n".join([*lines, "}"])


class C(Native):
    def name(self, type):
        return f"abi_{type.c}" if isinstance(type, Record) else "int" if type is ENUM else type.c

    def place(self, variable, path):
        return variable + "".join(
            f"[{step}]" if isinstance(step, int) else f".{step[1]}" for step in path
        )

    def shape(self, type):
        if isinstance(type, Record):
            return f"&abi_{type.c}_shape"
        return f"&sfi_{'f128' if type is LONG_DOUBLE else type.rust}_shape"

    def host(self, case):
        lines = [
            '#include <stdio.h>\n#include "abi_stubs.h"',
            self.SHOW,
            "#define OK(call) if (call) abort();",
        ]
        for it in case.signatures:
            taken = [
                f"{self.name(type)} a{index}" for index, type in enumerate(it.types[: it.fixed])
            ]
            taken += ["sfi_incoming *rest"] * it.is_variadic + [f"{self.name(it.result)} *result"]
            lines.append(
                f"static sfi_status host{it.number}(void *data, {', '.join(taken)}) {{ (void)data;"
            )
            lines += [
                f"{self.name(type)} {name}; OK(sfi_take(rest, &{name}, {self.shape(type)}))"
                for name, type in self.extras(it)
            ]
            lines += [
                self.each(self.show, it),
                self.make("r", it.result, it.returned),
                "*result = r; return SFI_OK; }",
            ]
        lines.append(
            'int main(void) { abi_library l; long n; OK(abi_library_open(&l, "abi.sfi", NULL))'
        )
        for it in case.signatures:
            given, n = [f"a{index}" for index in range(it.fixed)], it.number
            if extras := [f"{{&{name}, {self.shape(type)}}}" for name, type in self.extras(it)]:
                given += [f"(sfi_value[]){{{', '.join(extras)}}}", str(len(extras))]
            lines += [
                "{",
                self.each(self.make, it),
                f"{self.name(it.result)} r; OK(abi_call{n}({', '.join(['&l', *given, '&r'])}))",
            ]
            lines += [self.show("r", it.result, it.returned), "OK(abi_digest(&l, &n)) show(n);"]
            lines += [f"abi_callback{n}_binding b = {{host{n}, NULL}}; abi_callback{n}_ptr p;"]
            lines += [
                f"OK(abi_callback{n}_register(&l, &b, &p)) OK(abi_back{n}(&l, p, &n)) show(n); }}"
            ]
        return "\n".join([*lines, "return abi_library_close(&l); }"])


class Cxx(Native):
    def inner(self, type):
        return f"stubs::{type.c}" if isinstance(type, Record) else "int" if type is ENUM else type.c

    def name(self, type):
        return f"sfi::tainted<{self.inner(type)}>"

    def slot(self, variable, path):
        return variable + "".join(
            f".at({step})" if isinstance(step, int) else f"->{step[1]}()" for step in path
        )

    def place(self, variable, path):
        return f"{self.slot(variable, path)}{'.get()' * bool(path)}.unsafe_unverified()"

    def make(self, variable, type, value):
        return f"{self.name(type)} {variable};" + "".join(
            f"\n{self.slot(variable, path)}{'.set' if path else ' = '}({self.literal(leaf, it)});"
            for path, leaf, it in leaves(type, value)
        )

    def host(self, case):
        lines = [
            '#include <cstdio>\n#include "stubs_stubs.hpp"',
            self.SHOW,
            'int main() { stubs::library l("abi.sfi");',
        ]
        for it in case.signatures:
            lines += [
                "{",
                self.each(self.make, it),
                f"auto r = l.call{it.number}({self.given(it)});",
            ]
            lines += [
                self.show("r", it.result, it.returned),
                "show(l.digest().unsafe_unverified()); }",
            ]
            taken = self.parameters(it).replace("...", "sfi::arguments &rest")
            lines += [f"show(l.back{it.number}(l.callback([]({taken}) {{"]
            lines += [
                f"auto {name} = rest.next<{self.inner(type)}>();" for name, type in self.extras(it)
            ]
            lines += [
                self.each(self.show, it),
                self.make("r", it.result, it.returned),
                "return r; })).unsafe_unverified());",
            ]
        return "\n".join([*lines, "}"])


class Rust(Native):
    """Goes through the domain's memory, and so through the accessors for pointers."""

    def name(self, type):
        return f"abi::{type.c}" if isinstance(type, Record) else type.rust

    def access(self, verb, path, *more):
        bits = path[-1] if path and not isinstance(path[-1], int) and path[-1][2] else None
        steps = (
            f".at({it})?" if isinstance(it, int) else f".field(abi::{it[0].c}::{it[1]})"
            for it in path
            if it is not bits
        )
        given = [
            "p.ptr()" + "".join(steps),
            *([f"abi::{bits[0].c}::{bits[1]}"] if bits else []),
            *more,
        ]
        return f"s.{verb}{'_bits' * bool(bits)}({', '.join(given)})?"

    def literal(self, type, value):
        if type is LONG_DOUBLE:
            return f"LongDouble::from({value})"
        return str(bool(value)).lower() if type.bits == 1 else f"{value}_{type.rust}"

    def cast(self, path, leaf, to):
        """An array of `char` is one of bytes."""
        return f" as {to}" * bool(leaf.c == "char" and path and isinstance(path[-1], int))

    def make(self, variable, type, value):
        writes = "".join(
            f"{self.access('write', path, self.literal(leaf, it) + self.cast(path, leaf, 'u8'))};\n"
            for path, leaf, it in leaves(type, value)
        )
        return f"let p = s.allocate::<{self.name(type)}>(1)?;\n{writes}let {variable} = s.read(p.ptr())?;"

    def show(self, variable, type, value):
        lines = [f"let p = s.allocate::<{self.name(type)}>(1)?; s.write(p.ptr(), {variable})?;"]
        for path, leaf, _ in leaves(type, value):
            scaled = (
                f"{'.to_f64()' * (leaf is LONG_DOUBLE)} * 4.0"
                if leaf.floating
                else " >> 40" * (leaf.bits > 64)
            )
            scaled += self.cast(path, leaf, "i8")
            lines.append(f"show(({self.access('read', path)}.unverified(){scaled}) as i64);")
        return "\n".join(lines)

    def host(self, case):
        lines = ['#![allow(unused_parens)]\n#[path = "abi_stubs.rs"] mod abi;\nuse sfi_tainted::*;']
        lines.append('fn show(value: i64) { println!("{value}"); }')
        for it in case.signatures:
            given = ["s", *(f"a{index}" for index in range(it.fixed))]
            extras = [f"&[{', '.join(f'&{name}' for name, _ in self.extras(it))}]"] * it.is_variadic
            lines += [
                f"fn test{it.number}(s: &mut abi::Sandbox) -> Result<()> {{",
                self.each(self.make, it),
            ]
            lines += [
                f"let r = abi::call{it.number}({', '.join(given + extras)})?;",
                self.show("r", it.result, it.returned),
            ]
            lines += [
                f"show(abi::digest(s)?.unverified());\nlet f = abi::callback{it.number}_fn::register(s, |{', '.join(given + ['rest'] * it.is_variadic)}| {{"
            ]
            lines += [
                f"let {name} = rest.take::<{self.name(type)}>(s)?;"
                for name, type in self.extras(it)
            ]
            lines += [self.each(self.show, it), self.make("r", it.result, it.returned)]
            lines += [f"Ok(r{'.unverified()' * isinstance(it.result, Scalar)}) }})?;"]
            lines += [f"show(abi::back{it.number}(s, &f)?.unverified()); Ok(()) }}"]
        lines.append('fn main() -> Result<()> { let mut library = abi::Library::open("abi.sfi")?;')
        return "\n".join(
            [
                *lines,
                *(f"test{it.number}(&mut library.enter())?;" for it in case.signatures),
                "Ok(()) }",
            ]
        )


def python_host(case, library):
    """Returns what the other hosts print."""
    printed = []

    def give(type, value):
        if isinstance(type, Array):
            return [give(type.element, each) for each in value]
        if not isinstance(type, Record):
            return value
        if type.kind == "complex":
            return complex(**value)
        return {name: give(member, value[name]) for name, member, _ in type.fields if name in value}

    def show(got, type, value):
        for path, leaf, _ in leaves(type, value):
            found = got
            for step in path:
                found = found[step] if isinstance(step, int) else getattr(found, step[1])
            number = int(found * 4) if leaf.floating else found >> 40 * (leaf.bits > 64)
            printed.append((number + 2**63) % 2**64 - 2**63)

    for it in case.signatures:
        names = [type.c.replace("__int128_t", "__int128") for type in it.types[it.fixed :]]

        def callback(*got, it=it, names=names):
            got = [*got[: it.fixed], *(got[-1].next(name) for name in names)]
            for each in zip(got, it.types, it.arguments, strict=True):
                show(*each)
            return give(it.result, it.returned)

        given = [*map(give, it.types, it.arguments)]
        given[it.fixed :] = map(library.sfi.typed, names, given[it.fixed :])
        show(getattr(library, f"call{it.number}")(*given), it.result, it.returned)
        printed.append(library.digest())
        printed.append(getattr(library, f"back{it.number}")(callback))
    return "".join(f"{each}\n" for each in printed)
