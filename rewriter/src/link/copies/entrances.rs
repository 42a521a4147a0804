//! Every place in the code that control can get to other than from the instruction before.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use object::read::elf::{Rela, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, elf};

use crate::link::image::Image;
use crate::write::exact::Exact;

/// A field that leads to a place in the code.
pub struct Reference {
    /// For a branch, the end of the instruction.
    pub field: u64,
    pub target: u64,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A direct branch with a 32-bit distance.
    Branch,
    /// An entry of the jump table that starts here.
    Case { table: u64 },
    /// The addend of a relocation that puts a pointer in the data.
    Pointer,
}

#[derive(Default)]
pub struct Entrances {
    pub all: BTreeSet<u64>,
    /// The places whose address the program may get other than from a [`Kind::Pointer`], and compare with one.
    pub named: HashSet<u64>,
    /// The places whose address the program may get at all.
    pub taken: HashSet<u64>,
    /// Those that the instruction before falls into with the stack yet to be touched, so that no branch may stand there.
    pub untouched: HashSet<u64>,
    /// The functions that look at their return address, and so must get the same one each time from one call.
    pub reading_return_address: HashSet<u64>,
    pub references: Vec<Reference>,
}

impl Entrances {
    pub fn find(image: &Image, exact: &Exact) -> Result<Self> {
        let mut found = Self::default();
        found.named.extend(image.file.symbols().map(|symbol| symbol.address()));
        found.search_code(image)?;
        found.search_data(image, exact)?;
        found.named.retain(|address| image.code.contains(address));
        found.references.retain(|reference| image.code.contains(&reference.target));
        found.all.extend(found.named.iter().copied().chain(found.references.iter().map(|it| it.target)));
        found.untouched.retain(|address| found.all.contains(address));
        Ok(found)
    }

    fn search_code(&mut self, image: &Image) -> Result<()> {
        let mut is_untouched = false;
        for instruction in image.instructions(image.code.clone())? {
            if is_untouched {
                self.untouched.insert(instruction.ip());
            }
            is_untouched = leaves_stack_untouched(&instruction, is_untouched);
            if instruction.op0_kind() == OpKind::NearBranch64 {
                let (field, target) = (instruction.next_ip(), instruction.near_branch64());
                if instruction.len() >= 5 {
                    self.references.push(Reference { field, target, kind: Kind::Branch });
                } else {
                    self.all.insert(target);
                }
            } else if instruction.is_ip_rel_memory_operand() {
                self.named.insert(instruction.ip_rel_memory_address());
                self.taken.insert(instruction.ip_rel_memory_address());
            }
        }
        Ok(())
    }

    fn search_data(&mut self, image: &Image, exact: &Exact) -> Result<()> {
        for table in &exact.tables {
            let entries = image.read(table.clone())?.as_chunks().0;
            for (entry, field) in entries.iter().zip(table.clone().step_by(size_of::<i32>())) {
                let target = table.start.wrapping_add_signed(i32::from_le_bytes(*entry).into());
                self.references.push(Reference { field, target, kind: Kind::Case { table: table.start } });
            }
        }
        for section in image.file.sections() {
            let Some((relocations, _)) = section.elf_section_header().rela(LE, image.file.data())? else { continue };
            for (relocation, at) in relocations.iter().zip((section.address()..).step_by(size_of::<elf::Rela64<LE>>()))
            {
                let target = relocation.r_addend(LE) as u64;
                self.taken.insert(target);
                if relocation.r_type(LE, false) == elf::R_X86_64_RELATIVE {
                    let field = at + std::mem::offset_of!(elf::Rela64<LE>, r_addend) as u64;
                    self.references.push(Reference { field, target, kind: Kind::Pointer });
                } else {
                    self.named.insert(target);
                }
            }
        }
        Ok(())
    }
}

/// Whether, after the instruction, `%rsp` has changed by a constant and the verifier still wants the stack touched.
pub fn leaves_stack_untouched(instruction: &Instruction, was_untouched: bool) -> bool {
    use Mnemonic::*;
    let is_on_stack = instruction.memory_base() == Register::RSP
        && instruction.memory_index() == Register::None
        && !instruction.has_segment_prefix();
    match instruction.mnemonic() {
        Add | Sub | And | Lea if instruction.op0_register() == Register::RSP => true,
        Push | Pop | Pushfq | Call => false,
        Mov | Test | Cmp if is_on_stack => false,
        _ => was_untouched && instruction.op0_kind() != OpKind::NearBranch64,
    }
}
