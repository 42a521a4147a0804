//! Copy relocations. A program keeps room for each library's variable that it uses, and the library uses that too.
//!
//! The program's code counts on where the room is, so the variable really moves there, and `dynamic.c` copies its
//! first value. A shared object's references follow by the usual binding. An archive's member that defines such a
//! variable is taken out, and gives up the variable's names to the program.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail};
use object::elf;
use object::read::archive::ArchiveFile;

use crate::elf::{Object, Relocation, Section, Symbol, SymbolId, text};
use crate::link::Unit;
use crate::link::dynamic::{Copy, Original};
use crate::link::linker::{Linker, Operand};
use crate::read::input::{self, File, Member};
use crate::read::shared_object::BASE_SYMBOL;

/// A list of `struct copy`, ended by zeros.
const TABLE_SYMBOL: &[u8] = b"__sfi_copies";

struct Moved {
    copy: Copy,
    /// Every name that an archive had for the variable. Empty until it is found.
    names: Vec<Vec<u8>>,
}

impl Moved {
    fn source(&self) -> Vec<u8> {
        match &self.copy.original {
            Original::Named(name) => name.clone(),
            Original::Archived(name) => [b"__sfi_copied.", &name[..]].concat(),
        }
    }

    fn wanted(&self) -> Option<&[u8]> {
        match &self.copy.original {
            Original::Archived(name) if self.names.is_empty() => Some(name),
            _ => None,
        }
    }
}

pub fn serve(
    copies: Vec<Copy>,
    program: usize,
    units: &[Unit],
    operands: &mut Vec<Operand>,
    linker: &Linker,
) -> Result<()> {
    let mut variables: Vec<Moved> = copies.into_iter().map(|copy| Moved { copy, names: Vec::new() }).collect();
    let mut taken = Vec::new();
    for (index, operand) in operands.iter().enumerate().filter(|&(index, _)| units[index].file.is_archive()) {
        if variables.iter().any(|it| it.wanted().is_some())
            && let Some(bytes) = take_members(&File::read(&operand.path)?, &mut variables, operand.is_whole)?
        {
            // It keeps the archive's name, by which the linker script orders constructors.
            let path = linker.stage(format!("{index}.copied"), &operand.original, &bytes)?;
            taken.push((index, Operand { path, is_whole: true, ..operand.clone() }));
        }
    }
    if let Some(name) = variables.iter().find_map(Moved::wanted) {
        bail!("it copies the variable {}, which no archive defines", text(name));
    }
    let edited = with_table(&File::read(&operands[program].path)?.bytes, &variables)?;
    operands[program].path = linker.stage(program, &operands[program].original, &edited)?;
    for (index, operand) in taken.into_iter().rev() {
        let end = index + usize::from(operands[index].is_whole);
        operands.splice(index..end, [operand]);
    }
    Ok(())
}

/// An archive of the members that define any of the variables, edited, and with `is_whole` of the rest too.
fn take_members(file: &File, variables: &mut [Moved], is_whole: bool) -> Result<Option<Vec<u8>>> {
    let archive = ArchiveFile::parse(&*file.bytes)?;
    let mut wanted: HashMap<Vec<u8>, usize> =
        variables.iter().zip(0..).filter_map(|(it, index)| Some((it.wanted()?.to_vec(), index))).collect();
    // By the member's place in the file. The first to define a name is also the one whose COMDAT group is kept.
    let mut by_member: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    for symbol in archive.symbols()?.into_iter().flatten() {
        let symbol = symbol?;
        if let Some(index) = wanted.remove(symbol.name()) {
            by_member.entry(archive.member(symbol.offset())?.file_range().0).or_default().push(index);
        }
    }
    if by_member.is_empty() {
        return Ok(None);
    }
    let (mut members, mut contents) = (Vec::new(), Vec::new());
    for member in archive.members() {
        let member = member?;
        let bytes = member.data(&*file.bytes)?;
        if let Some(indexes) = by_member.get(&member.file_range().0) {
            let mut object = Object::read(bytes)?;
            indexes.iter().try_for_each(|&index| give_up(&mut object, &mut variables[index]))?;
            contents.push(object.write()?.into());
        } else if is_whole {
            contents.push(bytes.into());
        } else {
            continue;
        }
        members.push(Member { file, name: Some(member.name()), bytes: bytes.into() });
    }
    input::pack(&[], &members, contents).map(Some)
}

/// Turns the variable's definitions into references, and gives its first value another name.
fn give_up(object: &mut Object, variable: &mut Moved) -> Result<()> {
    let name = variable.wanted().unwrap_or_default();
    let is_defined = |symbol: &Symbol| !symbol.is_local() && symbol.section.is_some();
    let own = object.symbols.iter().find(|it| is_defined(it) && *it.name == *name).cloned();
    let own = own.with_context(|| format!("it copies the variable {}, which cannot be moved", text(name)))?;
    if own.size > variable.copy.size {
        bail!("it has room for {} bytes of {}, which now has {}", variable.copy.size, text(name), own.size);
    }
    variable.copy.size = own.size;
    for alias in object.symbols.iter_mut().filter(|it| is_defined(it) && it.place() == own.place() && it.size != 0) {
        variable.names.push(alias.name.to_vec());
        *alias = Symbol { name: alias.name.clone(), st_bind: elf::STB_GLOBAL, ..Symbol::default() };
    }
    object.add_symbol(Symbol { name: variable.source().into(), st_bind: elf::STB_GLOBAL, ..own });
    Ok(())
}

/// The program's object, with the table and the names that archives gave up.
fn with_table(bytes: &[u8], variables: &[Moved]) -> Result<Vec<u8>> {
    let mut object = Object::read(bytes)?;
    let global = |name: &[u8]| Symbol { name: name.to_vec().into(), st_bind: elf::STB_GLOBAL, ..Symbol::default() };
    let position =
        |object: &Object, name: &[u8]| object.symbols.iter().position(|it| !it.is_local() && *it.name == *name);
    let base = position(&object, BASE_SYMBOL).context("it is not a program")?;
    let mut table = Section::new(b".data.rel.ro", elf::SHF_ALLOC | elf::SHF_WRITE, Vec::new());
    for variable in variables {
        let Copy { address, size, .. } = variable.copy;
        let own = position(&object, &variable.copy.symbol).context("a copied variable has no symbol")?;
        let own = object.symbols[own].clone();
        for name in &variable.names {
            match position(&object, name).map(|index| &mut object.symbols[index]) {
                Some(known) if known.is_undefined() || known.place() == own.place() => {
                    *known = Symbol { name: known.name.clone(), st_bind: elf::STB_GLOBAL, ..own.clone() };
                }
                // The program's own definition of that name takes the library's place, as it would natively.
                Some(_) => {}
                None => drop(object.add_symbol(Symbol {
                    name: name.clone().into(),
                    st_bind: elf::STB_GLOBAL,
                    ..own.clone()
                })),
            }
        }
        let fields = [(SymbolId(base as u32), address as i64), (object.add_symbol(global(&variable.source())), 0)];
        for (symbol, addend) in fields {
            let offset = table.data.len() as u64;
            table.relocations.push(Relocation { offset, r_type: elf::R_X86_64_64, symbol, addend });
            table.data.to_mut().extend([0; 8]);
        }
        let is_early = !variable.names.is_empty();
        table.data.to_mut().extend([size as u32, is_early.into()].map(u32::to_le_bytes).as_flattened());
    }
    table.data.to_mut().extend([0; 8]);
    let section = Some(object.add_section(Section { sh_addralign: 8, ..table }));
    object.add_symbol(Symbol { section, ..global(TABLE_SYMBOL) });
    object.write()
}
