//! A shared object's dynamic symbols with their versions, and its dynamic relocations.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use object::read::elf::{GnuHashTable, HashTable, RelrIterator, Sym};
use object::{LittleEndian as LE, U64, elf};

use super::file::{Header, SharedObject};
use crate::limits;

/// An index is 15 bits.
const MOST_VERSIONS: usize = 1 << 15;

#[derive(Clone, Copy)]
pub struct DynamicSymbol<'data> {
    pub name: &'data [u8],
    pub version: Option<Version<'data>>,
    /// A definition that only a reference with its very version can reach.
    pub is_superseded: bool,
    pub entry: &'data elf::Sym64<LE>,
}

#[derive(Clone, Copy)]
pub struct Version<'data> {
    pub name: &'data [u8],
    /// The oldest that the library defines, which is what a reference with no version means.
    pub is_first: bool,
}

pub struct DynamicRelocation {
    pub address: u64,
    pub r_type: elf::RelocationType,
    pub symbol: usize,
    pub addend: i64,
    /// It is in the table that serves the PLT.
    pub is_for_plt: bool,
}

impl DynamicSymbol<'_> {
    pub fn is_defined(&self) -> bool {
        self.entry.st_shndx(LE) != elf::SHN_UNDEF
    }

    pub fn is_thread_local(&self) -> bool {
        self.entry.st_type() == elf::STT_TLS
    }

    /// Other libraries can bind to it.
    /// For a reference that nothing serves. No definition has a name like this, so the linker will report it.
    pub fn unbound_name(&self) -> Vec<u8> {
        self.version.map_or(self.name.to_vec(), |it| [self.name, b" (version ", it.name, b")"].concat())
    }

    pub fn is_exported(&self) -> bool {
        // Linkers define a symbol for each version's name.
        let is_label = self.entry.st_shndx(LE) == elf::SHN_ABS && self.version.is_some_and(|it| it.name == self.name);
        self.is_defined()
            && !is_label
            && !self.name.is_empty()
            && self.entry.st_bind() != elf::STB_LOCAL
            && matches!(self.entry.st_visibility(), elf::STV_DEFAULT | elf::STV_PROTECTED)
    }

    /// Its name in a rewritten object, until `sfi-link` binds it.
    pub fn label(&self) -> Vec<u8> {
        match self.version.filter(|_| self.is_superseded || !self.is_defined()) {
            Some(version) => [self.name, b"@", version.name].concat(),
            None => self.name.to_vec(),
        }
    }
}

impl<'data> SharedObject<'data> {
    pub fn symbols(&self) -> Result<Vec<DynamicSymbol<'data>>> {
        self.read_symbols().context("damaged dynamic symbols")
    }

    fn read_symbols(&self) -> Result<Vec<DynamicSymbol<'data>>> {
        let count = self.symbol_count()?;
        ensure!(count <= limits::SYMBOLS, "more than {} symbols", limits::SYMBOLS);
        let entries: &[elf::Sym64<LE>] = self.slice(self.tag(elf::DT_SYMTAB).context("there is no table")?, count)?;
        let indexes: &[elf::Versym<LE>] = self.tag(elf::DT_VERSYM).map_or(Ok(&[][..]), |it| self.slice(it, count))?;
        let mut names = limits::Budget::for_expansion(self.bytes.len());
        let versions = self.versions(&mut names)?;
        let symbol = |(number, entry): (usize, &'data elf::Sym64<LE>)| {
            let index = indexes.get(number).map(|it| it.0.get(LE));
            let version = index.and_then(|it| versions.get(&it.index().0)).copied();
            let name = self.string(entry.st_name(LE).into())?;
            names.spend((name.len() + version.map_or(0, |it| it.name.len())) as u64)?;
            let is_superseded = version.is_some() && index.is_some_and(|it| it.is_hidden());
            Ok(DynamicSymbol { name, version, is_superseded, entry })
        };
        entries.iter().enumerate().map(symbol).collect()
    }

    /// Nothing states it. A symbol matters only if a lookup can find it or a relocation names it.
    fn symbol_count(&self) -> Result<usize> {
        let hashed = match (self.tag(elf::DT_GNU_HASH), self.tag(elf::DT_HASH)) {
            (Some(table), _) => GnuHashTable::<Header>::parse(LE, self.from(table)?)?.symbol_table_length(LE),
            (None, Some(table)) => Some(HashTable::<Header>::parse(LE, self.from(table)?)?.symbol_table_length()),
            (None, None) => None,
        };
        let named = self.explicit_relocations()?.map(|it| it.r_sym(LE, false) as usize + 1).max();
        Ok(named.unwrap_or(1).max(hashed.unwrap_or(0) as usize))
    }

    fn versions(&self, names: &mut limits::Budget) -> Result<HashMap<u16, Version<'data>>> {
        let mut versions = HashMap::new();
        let mut count = 0;
        let mut add = |index: u16, name: u32| {
            let name = self.string(name.into())?;
            names.spend(name.len() as u64)?;
            count += 1;
            ensure!(count <= MOST_VERSIONS, "more than {MOST_VERSIONS} versions");
            // The first two numbers mean local and unversioned.
            versions.extend((index > 1).then_some((index, Version { name, is_first: index == 2 })));
            Ok(())
        };
        let after = |address: u64, distance: u32| (distance != 0).then(|| address + u64::from(distance));
        let mut next = self.tag(elf::DT_VERDEF);
        while let Some(address) = next {
            let definition: &elf::Verdef<LE> = self.read(address)?;
            let name: &elf::Verdaux<LE> = self.read(address + u64::from(definition.vd_aux.get(LE)))?;
            add(definition.vd_ndx.get(LE).0, name.vda_name.get(LE))?;
            next = after(address, definition.vd_next.get(LE));
        }
        next = self.tag(elf::DT_VERNEED);
        while let Some(address) = next {
            let library: &elf::Verneed<LE> = self.read(address)?;
            let mut next_need = after(address, library.vn_aux.get(LE));
            while let Some(address) = next_need {
                let need: &elf::Vernaux<LE> = self.read(address)?;
                add(need.vna_other.get(LE).0 & elf::VERSYM_VERSION, need.vna_name.get(LE))?;
                next_need = after(address, need.vna_next.get(LE));
            }
            next = after(address, library.vn_next.get(LE));
        }
        Ok(versions)
    }

    fn explicit_relocations(&self) -> Result<impl Iterator<Item = &'data elf::Rela64<LE>> + use<'data>> {
        let others = [elf::DT_REL, elf::DT_ANDROID_REL, elf::DT_ANDROID_RELA, elf::DT_ANDROID_RELR];
        ensure!(others.iter().all(|&tag| self.tag(tag).is_none()), "only RELA and RELR relocations are supported");
        let eager = self.table(elf::DT_RELA, elf::DT_RELASZ)?;
        Ok(eager.iter().chain(self.table(elf::DT_JMPREL, elf::DT_PLTRELSZ)?))
    }

    /// In order of address.
    pub fn relocations(&self) -> Result<Vec<DynamicRelocation>> {
        let for_plt = self.table::<elf::Rela64<LE>>(elf::DT_JMPREL, elf::DT_PLTRELSZ)?.as_ptr_range();
        let explicit = self.explicit_relocations()?.filter(|it| it.r_type(LE, false) != elf::R_X86_64_NONE);
        let mut relocations: Vec<_> = explicit
            .map(|it| DynamicRelocation {
                address: it.r_offset.get(LE),
                r_type: it.r_type(LE, false),
                symbol: it.r_sym(LE, false) as usize,
                addend: it.r_addend.get(LE),
                is_for_plt: for_plt.contains(&std::ptr::from_ref(it)),
            })
            .collect();
        let packed: &[elf::Relr64<LE>] = self.table(elf::DT_RELR, elf::DT_RELRSZ)?;
        let is_address = |word: u64| word & 1 == 0;
        let mut words = packed.iter().map(|it| it.0.get(LE));
        ensure!(words.all(|word| !is_address(word) || word < self.size()), "a packed relocation is outside the image");
        for (count, address) in RelrIterator::<Header>::new(LE, packed).enumerate() {
            ensure!(count < self.bytes.len() / 8, "packed relocations overlap");
            let addend = self.read::<U64<LE>>(address)?.get(LE) as i64;
            relocations.push(DynamicRelocation {
                address,
                r_type: elf::R_X86_64_RELATIVE,
                symbol: 0,
                addend,
                is_for_plt: false,
            });
        }
        // The two explicit tables may overlap, and the last word on an address stands.
        relocations.reverse();
        relocations.sort_by_key(|it| it.address);
        relocations.dedup_by_key(|it| it.address);
        Ok(relocations)
    }
}
