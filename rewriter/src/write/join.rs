//! Joins the pieces of a shared object into one section of each kind, and fills in the distances between them.
//!
//! The linker could drop none of them anyway, and it spends most of its time and memory on sections and relocations.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use object::elf;

use crate::elf::{Object, Relocation, SectionId, SymbolId};
use crate::limits;
use crate::write::relink::LAZY_STATE_SECTION;

const INT3: u8 = 0xcc;

/// Where each piece goes. For any other object it is empty.
#[derive(Default)]
pub struct Plan {
    /// For each section, the first of its kind, which is to hold them all, and its offset there.
    places: Vec<Option<(SectionId, u32)>>,
    sizes: BTreeMap<SectionId, u64>,
}

impl Plan {
    /// For an object whose code has its final size.
    pub fn new(object: &Object) -> Result<Self> {
        let mut plan = Self::default();
        if object.image.is_none() {
            return Ok(plan);
        }
        let mut firsts = [None; 2];
        for id in object.section_ids() {
            let section = &object[id];
            let is_lazy = *section.name == *LAZY_STATE_SECTION;
            plan.places.push((is_lazy || section.is_ordinary_code()).then(|| {
                let first = *firsts[usize::from(is_lazy)].get_or_insert(id);
                let size = plan.sizes.entry(first).or_default();
                let start = size.next_multiple_of(section.sh_addralign);
                *size = start + section.data.len() as u64;
                (first, start as u32)
            }));
        }
        limits::check_code_size(plan.sizes.values().sum())?;
        Ok(plan)
    }

    pub fn place(&self, section: SectionId) -> (SectionId, u32) {
        self.places.get(section.0 as usize).copied().flatten().unwrap_or((section, 0))
    }

    pub fn apply(&self, object: &mut Object) -> Result<()> {
        if self.sizes.is_empty() {
            return Ok(());
        }
        self.move_references(object);
        for (&first, &size) in &self.sizes {
            let mut code = Vec::with_capacity(size as usize);
            let (mut left, mut alignment) = (Vec::new(), 1);
            for id in object.section_ids().filter(|&id| self.place(id).0 == first) {
                let start = self.place(id).1;
                code.resize(start as usize, INT3);
                code.extend_from_slice(&std::mem::take(&mut object[id].data));
                alignment = object[id].sh_addralign.max(alignment);
                for relocation in std::mem::take(&mut object[id].relocations) {
                    let moved = Relocation { offset: relocation.offset + u64::from(start), ..relocation };
                    match distance(object, first, &moved) {
                        Some(distance) => {
                            ensure!(i32::try_from(distance).is_ok(), "a branch in its code is out of reach");
                            code[moved.offset as usize..][..4].copy_from_slice(&(distance as i32).to_le_bytes());
                        }
                        None => left.push(moved),
                    }
                }
                if id != first {
                    object[id].remove();
                }
            }
            let section = &mut object[first];
            if section.is_ordinary_code() {
                section.name = b".text".into();
            }
            (section.data, section.relocations, section.sh_addralign) = (code.into(), left, alignment);
        }
        Ok(())
    }

    fn move_references(&self, object: &mut Object) {
        let firsts: BTreeMap<SectionId, SymbolId> =
            self.sizes.keys().map(|&id| (id, object.section_symbol(id))).collect();
        let mut renamed = vec![None; object.symbols.len()];
        for (symbol, renamed) in object.symbols.iter_mut().zip(&mut renamed) {
            let Some((first, start)) = symbol.section.map(|section| self.place(section)) else { continue };
            match symbol.st_type {
                elf::STT_SECTION => *renamed = firsts.get(&first).map(|&symbol| (symbol, start)),
                _ => (symbol.section, symbol.value) = (Some(first), symbol.value.wrapping_add(start.into())),
            }
        }
        for relocation in object.sections.iter_mut().flat_map(|section| &mut section.relocations) {
            if let Some((symbol, start)) = renamed[relocation.symbol.0 as usize] {
                (relocation.symbol, relocation.addend) = (symbol, relocation.addend.wrapping_add(start.into()));
            }
        }
    }
}

/// The value of a field in the section, if the linker has no say in it.
fn distance(object: &Object, section: SectionId, relocation: &Relocation) -> Option<i64> {
    let symbol = &object[relocation.symbol];
    let is_fixed = symbol.is_local() && symbol.st_type != elf::STT_GNU_IFUNC && symbol.section == Some(section);
    (is_fixed && matches!(relocation.r_type, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32))
        .then(|| (symbol.value.wrapping_sub(relocation.offset) as i64).wrapping_add(relocation.addend))
}
