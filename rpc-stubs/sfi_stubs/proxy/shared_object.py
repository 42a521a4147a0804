"""Finds a shared object, and reads what the dynamic linker sees of it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection, GNUVerSymSection
from elftools.elf.relocation import RelocationSection, RelrRelocationSection
from elftools.elf.sections import SymbolTableSection

from sfi import StubError
from sfi._tools import naming, run, tool

_HIDDEN_VERSION = 0x8000
_BASE_VERSION = 1
_MARK = "sfi_proxy_runtime_"
_LINKERS_OWN = {"_init", "_fini", "_edata", "_end", "__bss_start"}
"""Older toolchains export these from every library. A proxy has its own."""
_ALLOCATOR = {"malloc", "calloc", "realloc", "reallocarray", "free", "malloc_usable_size"}
_ALLOCATOR |= {"aligned_alloc", "memalign", "posix_memalign", "valloc", "pvalloc"}
"""A library that has these uses them in its domain, and the program keeps the C library's."""


@dataclass(frozen=True)
class Symbol:
    name: str
    version: str | None
    is_default: bool
    is_function: bool
    is_weak: bool
    address: int
    constant: bytes | None
    """A variable's content, if it can never change and holds no pointers."""
    size: int
    is_private: bool = False
    """Whether it is a variable of which the program has its own."""


@dataclass
class SharedObject:
    path: Path
    name: str
    """What programs ask for it by."""
    symbols: list[Symbol] = field(default_factory=list)
    versions: dict[str, list[str]] = field(default_factory=dict)
    """Each, with those that it follows."""
    undefined: set[str] = field(default_factory=set)
    """Each by its name, and also as `NAME@VERSION` if it asks for one."""
    needed: list[str] = field(default_factory=list)
    search_path: list[str] = field(default_factory=list)

    @property
    def functions(self) -> set[str]:
        return {each.name for each in self.symbols if each.is_function and each.is_default}

    @property
    def is_proxy(self) -> bool:
        return any(each.name.startswith(_MARK) for each in self.symbols)


def _read_versions(elf: ELFFile, found: SharedObject) -> dict[int, str]:
    names = {}
    for section in elf.iter_sections("SHT_GNU_verdef"):
        assert isinstance(section, GNUVerDefSection)
        for version, parts in section.iter_versions():
            name, *parents = (each.name for each in parts)
            if not version["vd_flags"] & _BASE_VERSION:
                names[version["vd_ndx"]], found.versions[name] = name, parents
    for section in elf.iter_sections("SHT_GNU_verneed"):
        assert isinstance(section, GNUVerNeedSection)
        names |= {it["vna_other"]: it.name for _, parts in section.iter_versions() for it in parts}
    return names


def _relocated(elf: ELFFile) -> list[int]:
    kinds = (RelocationSection, RelrRelocationSection)
    tables = (each for each in elf.iter_sections() if isinstance(each, kinds))
    return [entry["r_offset"] for table in tables for entry in table.iter_relocations()]


def _read_symbols(elf: ELFFile, found: SharedObject) -> None:
    table, indexes = (next(elf.iter_sections(it), None) for it in ("SHT_DYNSYM", "SHT_GNU_versym"))
    if not isinstance(table, SymbolTableSection):
        raise StubError(f"{found.path}: it has no dynamic symbols")
    versions, relocated = _read_versions(elf, found), None
    for number, symbol in enumerate(table.iter_symbols()):
        kind, binding, place = (
            symbol["st_info"]["type"],
            symbol["st_info"]["bind"],
            symbol["st_shndx"],
        )
        index = indexes.get_symbol(number)["ndx"] if isinstance(indexes, GNUVerSymSection) else 0
        index = index if isinstance(index, int) else 0
        version, is_default = versions.get(index & ~_HIDDEN_VERSION), not index & _HIDDEN_VERSION
        if place == "SHN_UNDEF":
            found.undefined |= {symbol.name, f"{symbol.name}@{version}" if version else symbol.name}
        if not isinstance(place, int) or binding == "STB_LOCAL":
            continue
        if symbol.name in _LINKERS_OWN or (symbol.name in _ALLOCATOR and version is None):
            continue
        is_function, constant = kind in ("STT_FUNC", "STT_LOOS"), None
        start, size, section = symbol["st_value"], symbol["st_size"], elf.get_section(place)
        if kind == "STT_OBJECT" and not section["sh_flags"] & SH_FLAGS.SHF_WRITE:
            relocated = _relocated(elf) if relocated is None else relocated
            if not any(start <= each < start + size for each in relocated):
                constant = section.data()[start - section["sh_addr"] :][:size]
        found.symbols.append(
            Symbol(
                symbol.name,
                version,
                is_default,
                is_function,
                binding == "STB_WEAK",
                start,
                constant,
                size,
            )
        )


def read(path: Path) -> SharedObject:
    """It may be a program too."""
    with naming(path), path.open("rb") as file:
        try:
            elf, found = ELFFile(file), SharedObject(path, path.name)
            if elf["e_machine"] != "EM_X86_64" or elf["e_type"] not in ("ET_DYN", "ET_EXEC"):
                raise StubError(f"{path}: not a shared object or a program for x86-64")
            dynamic = next(elf.iter_sections("SHT_DYNAMIC"), None)
            for tag in dynamic.iter_tags() if isinstance(dynamic, DynamicSection) else ():
                match tag["d_tag"]:
                    case "DT_SONAME":
                        found.name = tag.soname  # type: ignore[attr-defined]
                    case "DT_NEEDED":
                        found.needed.append(tag.needed)  # type: ignore[attr-defined]
                    case "DT_RUNPATH" | "DT_RPATH":
                        text = getattr(tag, "runpath", "") or getattr(tag, "rpath", "")
                        origin = str(path.resolve().parent)
                        found.search_path += [
                            origin.join(re.split(r"\$ORIGIN|\$\{ORIGIN\}", it))
                            for it in text.split(":")
                        ]
            _read_symbols(elf, found)
        except (ELFError, AssertionError, ValueError, OverflowError) as error:
            raise StubError(
                f"{path}: not a shared object or a program, or damaged: {error}"
            ) from None
    return found


def find(name: str, folders: list[str]) -> Path | None:
    """`name` is a path, a file's name in the linker's folders, or an option such as `-lz`."""
    if name.startswith("-l"):
        name = name[3:] if name.startswith("-l:") else f"lib{name[2:]}.so"
    if "/" in name:
        return Path(name)
    if found := next(filter(Path.is_file, (Path(each, name) for each in folders)), None):
        return found
    listed = run([tool("sfi-link"), "--list-files", f"-l:{name}"])
    paths = (Path(os.fsdecode(each)) for each in listed.stdout.split(b"\0"))
    return next((each for each in paths if each.name == name), None)
