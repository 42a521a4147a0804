"""An object or a module, read with LIEF."""

import io
import re
from bisect import bisect_right
from typing import NamedTuple

import lief

from sfi._native import read_notes
from sfi.inspect.inventory import Input, read_inputs
from sfi.inspect.records import BadInput, Record, read_records, text

ELF = lief.ELF


# An object's sections all start at 0. Here each gets addresses of its own, this far apart.
SECTION_SPACING = 1 << 32

# A module has a section for each segment of a shared object's image.
IMAGE_SECTION = re.compile(r"\.sfi\.image(\.\d+\.\d+)?")


class NotAModule(BadInput):
    """It is linked, so it is an executable or a shared object."""


class Symbol(NamedTuple):
    address: int
    size: int
    name: str


class Binary:
    def __init__(self, data: bytes, member: str = "") -> None:
        lief.logging.disable()
        # LIEF's time grows with the square of the number of notes, and each export has one.
        config = ELF.ParserConfig()
        config.parse_notes = False
        elf = ELF.parse(io.BytesIO(data), config) if data.startswith(b"\x7fELF") else None
        if elf is None:
            raise BadInput("not an ELF object, an archive or a module")
        self.elf = elf
        self.member = member
        self.is_module = elf.header.file_type != ELF.Header.FILE_TYPE.REL
        self.sections = list(elf.sections)
        self.code = sorted(
            (self.section_address(index), bytes(section.content))
            for index, section in enumerate(self.sections)
            if section.has(ELF.Section.FLAGS.EXECINSTR) and section.size
        )
        self.images = [
            (self.section_address(index), section.content)
            for index, section in enumerate(self.sections)
            if IMAGE_SECTION.fullmatch(text(section.name))
        ]
        self.symbols = sorted(
            Symbol(self.symbol_address(symbol), symbol.size, text(symbol.name))
            for symbol in elf.symtab_symbols
            if symbol.name
            and 0 < symbol.shndx < len(self.sections)
            and symbol.type != ELF.Symbol.TYPE.TLS
        )
        self.policy: str | None = None
        self.kind = "object"
        self.exports: list[str] = []
        self.imports: list[str] = []
        if self.is_module:
            self.read_module_interface(data)
        else:
            self.read_object_interface()

    def section_address(self, index: int) -> int:
        return self.sections[index].virtual_address if self.is_module else index * SECTION_SPACING

    def symbol_address(self, symbol: lief.ELF.Symbol) -> int:
        return symbol.value if self.is_module else symbol.shndx * SECTION_SPACING + symbol.value

    def read_module_interface(self, data: bytes) -> None:
        try:
            notes = read_notes(data)
        except ValueError as error:
            raise BadInput(error) from None
        if notes is None:
            raise NotAModule("an executable, not a module")
        self.kind = "library module" if notes.is_library else "program module"
        self.policy = notes.policy
        self.exports, self.imports = notes.functions + notes.variables, notes.imports

    def read_object_interface(self) -> None:
        if stamp := self.elf.get_section(".sfi.policy"):
            self.policy = text(bytes(stamp.content).partition(b"\0")[0].partition(b" ")[2])
        for symbol in self.elf.symtab_symbols:
            if symbol.binding != ELF.Symbol.BINDING.LOCAL:
                (self.exports if symbol.shndx else self.imports).append(text(symbol.name))

    def inputs(self) -> list[Input]:
        """Empty if an earlier release made it."""
        section = self.elf.get_section(".sfi.inputs" if self.is_module else ".sfi.provenance")
        return read_inputs(bytes(section.content)) if section else []

    def relocations(self) -> dict[int, lief.ELF.Relocation]:
        """An object's relocations against symbols, by the address that they change."""
        indexes = {(each.offset, each.size): index for index, each in enumerate(self.sections)}
        found = {}
        for relocation in self.elf.object_relocations:
            section = relocation.section
            if section is not None and relocation.has_symbol:
                start = self.section_address(indexes[section.offset, section.size])
                found[start + relocation.address] = relocation
        return found

    def records(self) -> list[Record]:
        addresses: dict[int, dict[int, int]] = {}
        for place, relocation in self.relocations().items():
            index, position = divmod(place, SECTION_SPACING)
            if (symbol := relocation.symbol) is not None:
                target = self.symbol_address(symbol) + relocation.addend
                addresses.setdefault(index, {})[position] = target

        records: list[Record] = []
        for index, section in enumerate(self.sections):
            if section.name == ".debug_sfi":
                if section.has(ELF.Section.FLAGS.COMPRESSED):
                    raise BadInput(
                        ".debug_sfi is compressed: see objcopy --decompress-debug-sections"
                    )
                relocated = addresses.get(index, {})
                records += read_records(bytes(section.content), relocated, self.image_at)
        if self.code and not records:
            raise BadInput("it has no .debug_sfi section, which strip removes")
        # A linker leaves the address of a section that it has dropped as zero.
        return [record for record in records if record.address]

    def image_at(self, start: int, size: int) -> bytes:
        found = b""
        position = bisect_right(self.images, start, key=lambda image: image[0])
        for base, content in self.images[max(position - 1, 0) : position + 2]:
            if base <= (next_address := start + len(found)):
                found += bytes(content[next_address - base : max(start + size - base, 0)])
        if len(found) != size:
            raise BadInput(".debug_sfi is damaged: it names bytes outside the image")
        return found

    def code_at(self, start: int, end: int) -> bytes:
        for base, content in self.code:
            if base <= start < base + len(content):
                return content[start - base : end - base]
        return b""

    def symbol_at(self, address: int) -> Symbol | None:
        """The symbol that holds an address. One with no size reaches to the next."""
        position = bisect_right(self.symbols, address, key=lambda symbol: symbol.address)
        if position == 0:
            return None
        symbol = self.symbols[position - 1]
        return symbol if address - symbol.address < (symbol.size or SECTION_SPACING // 2) else None
