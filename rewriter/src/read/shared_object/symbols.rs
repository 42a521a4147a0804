//! Makes the object's symbols, and turns dynamic relocations into ordinary ones.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::dynamic::{DynamicRelocation, DynamicSymbol};
use super::file::SharedObject;
use super::program::{self, Kind};
use crate::elf::image::{Image, Slot};
use crate::elf::{Object, Relocation, Section, SectionId, Symbol, SymbolId};

/// `mov 8(%rax),%rax; ret`: what a TLS descriptor's function does when the variable's offset is known.
const DESCRIPTOR_FUNCTION: [u8; 5] = [0x48, 0x8b, 0x40, 0x08, 0xc3];

/// Until `place_in_pieces`, each address is an offset in the image's section.
pub struct Binder<'a, 'data> {
    pub object: &'a mut Object<'data>,
    pub image: &'a mut Image,
    /// The initial value of the thread-local block, and where that is in the image.
    thread_local: Option<(SectionId, Range<u64>)>,
    /// What a relocation means by each dynamic symbol.
    dynamic: Vec<SymbolId>,
    resolvers: HashMap<i64, SymbolId>,
    descriptor_function: Option<SymbolId>,
}

impl<'a, 'data> Binder<'a, 'data> {
    pub fn new(file: &SharedObject<'data>, object: &'a mut Object<'data>, image: &'a mut Image) -> Result<Self> {
        let mut thread_local = None;
        if let Some(segment) = file.thread_local.as_ref().filter(|_| file.kind() != Kind::StaticProgram) {
            let size = segment.addresses.end - segment.addresses.start;
            crate::limits::Budget::for_expansion(file.bytes.len()).spend(size)?;
            ensure!(
                segment.alignment.is_power_of_two() && segment.alignment <= crate::limits::ALIGNMENT,
                "unsupported alignment {} of thread-local data",
                segment.alignment
            );
            let mut data = segment.bytes.to_vec();
            data.resize(size as usize, 0);
            let flags = elf::SHF_ALLOC | elf::SHF_WRITE | elf::SHF_TLS;
            let section = Section { sh_addralign: segment.alignment, ..Section::new(b".tdata", flags, data) };
            let section = object.add_section(section);
            program::pin_thread_local(file, object, section)?;
            thread_local = Some((section, segment.stored()));
        }
        Ok(Self {
            object,
            image,
            thread_local,
            dynamic: Vec::new(),
            resolvers: HashMap::new(),
            descriptor_function: None,
        })
    }

    pub fn add_dynamic_symbols(&mut self, file: &SharedObject, symbols: &[DynamicSymbol<'data>]) -> Result<()> {
        let binds_itself = file.kind() != Kind::Library
            || file.tag(elf::DT_SYMBOLIC).is_some()
            || file.tag(elf::DT_FLAGS).is_some_and(|flags| flags & elf::DF_SYMBOLIC.0 != 0);
        self.dynamic.push(SymbolId(0));
        for symbol in &symbols[1..] {
            let local = self.local(symbol.name, symbol.entry)?;
            let mut id = None;
            if symbol.is_exported() || !symbol.is_defined() {
                // Any definition may give way to an earlier one. `sfi-link` decides.
                let is_weak = symbol.is_defined() || symbol.entry.is_weak();
                let st_bind = if is_weak { elf::STB_WEAK } else { elf::STB_GLOBAL };
                let global = self.object.add_symbol(Symbol { st_bind, ..local.clone() });
                self.image.labels.push((global, symbol.label()));
                let is_fixed =
                    symbol.is_defined() && (binds_itself || symbol.entry.st_visibility() != elf::STV_DEFAULT);
                id = (!is_fixed).then_some(global);
            }
            self.dynamic.push(id.unwrap_or_else(|| self.object.add_symbol(local)));
        }
        Ok(())
    }

    pub fn local(&self, name: &'data [u8], entry: &elf::Sym64<LE>) -> Result<Symbol<'data>> {
        let mut symbol = Symbol { name: name.into(), st_type: entry.st_type(), ..Symbol::default() };
        if entry.st_shndx(LE) == elf::SHN_UNDEF {
            symbol.st_type = if symbol.st_type == elf::STT_TLS { elf::STT_TLS } else { elf::STT_NOTYPE };
            return Ok(symbol);
        }
        (symbol.value, symbol.size) = (entry.st_value(LE), entry.st_size(LE));
        match (entry.st_shndx(LE), symbol.st_type) {
            (elf::SHN_ABS, _) => symbol.special = elf::SHN_ABS,
            (_, elf::STT_TLS) => symbol.section = Some(self.thread_local_section()?),
            _ => symbol.section = Some(self.image.section),
        }
        if !symbol.is_function() && !matches!(symbol.st_type, elf::STT_OBJECT | elf::STT_TLS) {
            symbol.st_type = elf::STT_NOTYPE;
        }
        Ok(symbol)
    }

    fn thread_local_section(&self) -> Result<SectionId> {
        Ok(self.thread_local.as_ref().context("it uses thread-local data of its own, and has none")?.0)
    }

    pub fn add_relocations(&mut self, file: &SharedObject, relocations: &[DynamicRelocation]) -> Result<()> {
        let stored = self.object[self.image.section].data.len() as u64;
        for (index, relocation) in relocations.iter().enumerate() {
            let context = || format!("the relocation at {:#x}", relocation.address);
            ensure!(relocation.address < stored, "{} is outside the image", context());
            self.add_relocation(file, relocation, relocations.get(index + 1)).with_context(context)?;
        }
        Ok(())
    }

    fn add_relocation(
        &mut self,
        file: &SharedObject,
        it: &DynamicRelocation,
        next: Option<&DynamicRelocation>,
    ) -> Result<()> {
        let (address, symbol) = (it.address, self.dynamic[it.symbol]);
        match it.r_type {
            elf::R_X86_64_RELATIVE | elf::R_X86_64_RELATIVE64 => {
                self.put(address, elf::R_X86_64_64, self.image.symbol, it.addend)
            }
            elf::R_X86_64_64 | elf::R_X86_64_PC32 | elf::R_X86_64_SIZE32 | elf::R_X86_64_SIZE64 => {
                self.put(address, it.r_type, if it.symbol == 0 { self.image.symbol } else { symbol }, it.addend)
            }
            elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => {
                self.image.slots.insert(address, Slot::Address(symbol));
                // Only a PLT entry reads the second kind, and that becomes a direct jump.
                if it.r_type == elf::R_X86_64_GLOB_DAT {
                    self.put(address, elf::R_X86_64_64, symbol, 0)
                } else {
                    Ok(())
                }
            }
            elf::R_X86_64_IRELATIVE => {
                let function = self.resolver(it.addend);
                // Elsewhere it may be the first value of a variable.
                if it.is_for_plt {
                    self.image.slots.insert(address, Slot::Address(function));
                }
                self.put(address, elf::R_X86_64_64, function, 0)
            }
            elf::R_X86_64_DTPMOD64 => {
                let variable = match next.filter(|next| next.address == address + 8) {
                    Some(offset) if offset.r_type == elf::R_X86_64_DTPOFF64 => {
                        self.variable(offset.symbol, offset.addend)?
                    }
                    _ => self.variable(0, file.read::<object::I64<LE>>(address + 8)?.get(LE))?,
                };
                self.image.slots.insert(address, Slot::ThreadLocal(variable));
                Ok(())
            }
            elf::R_X86_64_DTPOFF64 if self.image.slots.contains_key(&address.wrapping_sub(8)) => Ok(()),
            elf::R_X86_64_TPOFF64 => {
                let variable = self.variable(it.symbol, it.addend)?;
                self.put(address, elf::R_X86_64_TPOFF64, variable, 0)
            }
            elf::R_X86_64_TLSDESC => {
                let (function, variable) = (self.descriptor_function(), self.variable(it.symbol, it.addend)?);
                self.image.slots.insert(address, Slot::Descriptor);
                self.put(address, elf::R_X86_64_64, function, 0)?;
                self.put(address + 8, elf::R_X86_64_TPOFF64, variable, 0)
            }
            other => bail!("unsupported type {}", other.0),
        }
    }

    fn put(&mut self, address: u64, r_type: elf::RelocationType, symbol: SymbolId, addend: i64) -> Result<()> {
        let (section, offset) = match &self.thread_local {
            Some((section, addresses)) if addresses.contains(&address) => (*section, address - addresses.start),
            _ => (self.image.section, address),
        };
        let section = &mut self.object[section];
        let size = crate::elf::field_size(r_type).unwrap_or_default();
        ensure!(offset + size <= section.data.len() as u64, "it runs out of the image");
        section.relocations.push(Relocation { offset, r_type, symbol, addend });
        Ok(())
    }

    /// A symbol for a thread-local variable, since a GOT entry can have no addend.
    fn variable(&mut self, index: usize, offset: i64) -> Result<SymbolId> {
        let named = self.dynamic[index];
        if index != 0 && offset == 0 {
            ensure!(self.object[named].st_type == elf::STT_TLS, "its symbol is not thread-local");
            return Ok(named);
        }
        ensure!(index == 0 || self.object[named].is_local(), "an offset from another library's thread-local variable");
        let (section, value) =
            (Some(self.thread_local_section()?), self.object[named].value.wrapping_add_signed(offset));
        Ok(self.object.add_symbol(Symbol {
            name: b".Ltls".into(),
            st_type: elf::STT_TLS,
            section,
            value,
            ..Symbol::default()
        }))
    }

    fn resolver(&mut self, address: i64) -> SymbolId {
        *self.resolvers.entry(address).or_insert_with(|| {
            let symbol = super::unnamed_function(self.image.section, address as u64..address as u64);
            self.object.add_symbol(Symbol { st_type: elf::STT_GNU_IFUNC, ..symbol })
        })
    }

    fn descriptor_function(&mut self) -> SymbolId {
        *self.descriptor_function.get_or_insert_with(|| {
            let code = Section::new(b".text", elf::SHF_ALLOC | elf::SHF_EXECINSTR, DESCRIPTOR_FUNCTION.into());
            let section = self.object.add_section(code);
            let symbol = super::unnamed_function(section, 0..DESCRIPTOR_FUNCTION.len() as u64);
            self.object.add_symbol(Symbol { name: b"__sfi_tls_descriptor".into(), ..symbol })
        })
    }
}

/// Makes the symbols and relocations that name code name its piece.
pub fn place_in_pieces(object: &mut Object, image: &Image) {
    for symbol in &mut object.symbols {
        if symbol.section == Some(image.section) && symbol.st_type != elf::STT_SECTION {
            let place = image.place(symbol.value);
            (symbol.section, symbol.value) = (Some(place.section), place.offset as u64);
        }
    }
    for relocation in object.sections.iter_mut().flat_map(|section| &mut section.relocations) {
        if relocation.symbol == image.symbol && relocation.r_type == elf::R_X86_64_64 {
            (relocation.symbol, relocation.addend) = image.name(relocation.addend as u64);
        }
    }
}
