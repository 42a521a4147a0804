//! Mends what the linker wrote itself, and what could not be known until everything had an address.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, SymbolKind};
use rayon::prelude::*;
use sfi_verifier::layout::{GATE_AREA_SIZE, IMAGE_START, NOTE_EXPORT};

use super::image::{INT3, Image, JMP_REL32, edit};
use crate::elf::NOTE_SECTION;
use crate::read::needs::{self, Needs};
use crate::write::image_table::{self, RANGES_SECTION};
use crate::write::kept::{BYTES_SECTION, FORWARD_SECTION};
use crate::write::late_fields::{self, FIELD_SIZE, LateFields, Value};
use crate::x86::runtime::TABLE_ENTRY_SIZE;

pub fn stub_size(threads: bool) -> u64 {
    if threads { 64 } else { 32 }
}

/// About how much code one thread looks through at a time.
const STRETCH_SIZE: u64 = 1 << 20;

const NOP: u8 = 0x90;
const DATA_EXPORT: u32 = 1;

/// `ud1 0(%rip),%r10d`: the trap for a branch to something that is not code.
const BRANCH_TRAP: [u8; 8] = [0x44, 0x0f, 0xb9, 0x15, 0, 0, 0, 0];

pub enum Patched {
    Module(Vec<u8>),
    /// The runtime must be made again, with room for this many.
    NeedsStubs(u64),
}

struct Patcher<'data> {
    image: Image<'data>,
    /// Each range of original bytes, with its forwarding table: the kept sections, then each shared object's code.
    kept: Vec<(Range<u64>, u64)>,
}

/// Adds what the linked objects need of each other.
pub fn add_needs(bytes: &[u8], needs: &mut Needs) -> Result<()> {
    let image = Image::parse(bytes)?;
    let Some(records) = image.file.section_by_name(needs::SECTION) else { return Ok(()) };
    // A static function may share its name with a variable, and is not what was meant.
    let mut is_code: HashMap<&[u8], bool> = HashMap::new();
    for symbol in image.file.symbols().filter(|symbol| symbol.kind() != SymbolKind::File) {
        *is_code.entry(symbol.name_bytes()?).or_insert(true) &=
            symbol.kind() == SymbolKind::Text && image.code.contains(&symbol.address());
    }
    needs.add_records(records.data()?, |name| is_code.get(name) == Some(&true));
    Ok(())
}

pub fn finish(bytes: Vec<u8>, room: u64, libraries: usize, threads: bool) -> Result<Patched> {
    let mut patcher = Patcher::new(Image::parse(&bytes)?)?;
    let plt = patcher.plt_jumps()?;
    let mut stubs = Stubs {
        first: patcher.image.symbol("__sfi_stubs")?,
        size: stub_size(threads),
        by_target: HashMap::new(),
        strays: Vec::new(),
    };
    for jump in &plt {
        stubs.of(jump.ip());
    }
    patcher.fill_gaps()?;
    patcher.mend_code(&mut stubs)?;
    if stubs.by_target.len() as u64 > room {
        return Ok(Patched::NeedsStubs(stubs.by_target.len() as u64));
    }
    patcher.fill_stubs(&plt, &stubs)?;
    patcher.complete_exports()?;
    patcher.fill_late_fields()?;
    let Patcher { mut image, kept } = patcher;
    image.edits.extend(crate::write::debug::thread_local_symbols(&image.file, threads));
    ensure!(kept.len() == 1 + libraries, "a rewritten shared object must be an input of its own, not part of another");
    let facts = kept.iter().flat_map(|(bytes, table)| {
        [bytes.start as u32 + IMAGE_START, (bytes.end - bytes.start) as u32, *table as u32 + IMAGE_START]
    });
    image.write(image.symbol("__sfi_kept")?, facts.flat_map(u32::to_le_bytes).collect())?;
    let edits = image.edits;
    Ok(Patched::Module(edit(bytes, edits)))
}

/// Hands out the runtime's stubs: one for each PLT entry, and one for each stray branch target.
struct Stubs {
    first: u64,
    size: u64,
    by_target: HashMap<u64, u64>,
    strays: Vec<u64>,
}

impl Stubs {
    fn of(&mut self, target: u64) -> u64 {
        let next = self.first + self.by_target.len() as u64 * self.size;
        *self.by_target.entry(target).or_insert(next)
    }
}

impl<'data> Patcher<'data> {
    fn new(image: Image<'data>) -> Result<Self> {
        let mut kept = vec![(image.section(BYTES_SECTION), image.section(FORWARD_SECTION).start)];
        let records = image.file.section_by_name(RANGES_SECTION).map_or(Ok(&[][..]), |it| it.data())?;
        for &[start, size, table] in records.as_chunks::<8>().0.as_chunks::<3>().0 {
            let [start, size, table] = [start, size, table].map(u64::from_le_bytes);
            kept.push((start..start.saturating_add(size), table));
        }
        Ok(Self { image, kept })
    }

    /// Between sections the linker leaves zeros, which decode as a store. Each gap joins the section before it, or
    /// `strip` would put the zeros back.
    fn fill_gaps(&mut self) -> Result<()> {
        let sections = self.image.code_sections();
        for (section, next) in sections.iter().zip(&sections[1..]).filter(|(section, next)| section.end < next.start) {
            self.image.write(section.end, vec![INT3; (next.start - section.end) as usize])?;
            self.image.resize_section(section, next.start - section.start);
        }
        Ok(())
    }

    /// The linker script puts the two parts side by side.
    fn plt(&self) -> Range<u64> {
        let (lazy, bound) = (self.image.section(".plt"), self.image.section(".plt.got"));
        if lazy.is_empty() { bound } else { lazy.start..lazy.end.max(bound.end) }
    }

    fn plt_jumps(&self) -> Result<Vec<Instruction>> {
        Ok(self
            .image
            .instructions(self.plt())?
            .filter(|it| it.code() == Code::Jmp_rm64 && it.is_ip_rel_memory_operand())
            .collect())
    }

    /// Makes each PLT entry a jump to its guarded stub, and each stray target's stub a trap.
    fn fill_stubs(&mut self, plt_jumps: &[Instruction], stubs: &Stubs) -> Result<()> {
        let plt = self.plt();
        self.image.write(plt.start, vec![INT3; (plt.end - plt.start) as usize])?;
        // It ends in the GOT slot's distance.
        let load =
            self.image.instructions(stubs.first..stubs.first + stubs.size)?.find(|it| it.code() == Code::Mov_r32_rm32);
        let load_end = load.context("the runtime's stubs load nothing")?.next_ip() - stubs.first;
        for jump in plt_jumps {
            let stub = stubs.by_target[&jump.ip()];
            self.image.aim(stub + load_end, jump.ip_rel_memory_address())?;
            self.image.write(jump.ip(), vec![JMP_REL32])?;
            self.image.aim(jump.ip() + 5, stub)?;
        }
        for target in &stubs.strays {
            let stub = stubs.by_target[target];
            self.image.write(stub, vec![INT3; stubs.size as usize])?;
            self.image.write(stub, BRANCH_TRAP.into())?;
            self.image.aim(stub + BRANCH_TRAP.len() as u64, *target)?;
        }
        Ok(())
    }

    fn kept_at(&self, address: u64) -> Option<&(Range<u64>, u64)> {
        self.kept.iter().find(|(bytes, _)| bytes.contains(&address))
    }

    /// The rewritten instruction for an address in the kept bytes.
    fn forwarded(&self, address: u64) -> Option<u64> {
        let word = |at: u64| Some(i32::from_le_bytes(self.image.read(at..at + 4).ok()?.try_into().ok()?));
        let (bytes, table) = self.kept_at(address)?;
        if *bytes != self.kept[0].0 {
            return image_table::look_up(*table, address - bytes.start, word);
        }
        let entry = table + (address - bytes.start) * TABLE_ENTRY_SIZE;
        word(entry).filter(|&distance| distance != 0).map(|distance| entry.wrapping_add_signed(distance.into()))
    }

    /// Sends direct branches past the PLT and the kept bytes, and those that lead nowhere to a trap.
    /// Rids the linker's padding of its prefixes. It stays `nop`, as control falls through `.init`.
    fn mend_code(&mut self, stubs: &mut Stubs) -> Result<()> {
        let plt = self.plt();
        let executable = self.image.code.start - u64::from(GATE_AREA_SIZE)..self.image.code.end;
        let is_prefixed = |it: &Instruction| it.mnemonic() == Mnemonic::Nop && it.has_segment_prefix();
        let is_astray = |it: &Instruction| {
            it.op0_kind() == OpKind::NearBranch64
                && it.len() >= 5
                && (!executable.contains(&it.near_branch64()) || plt.contains(&it.near_branch64()))
        };
        let stretches = self.stretches().into_par_iter().filter(|stretch| !plt.contains(&stretch.start));
        let faulty =
            |stretch| Ok(self.image.instructions(stretch)?.filter(|it| is_prefixed(it) || is_astray(it)).collect());
        for instruction in stretches.map(faulty).collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten() {
            if is_prefixed(&instruction) {
                self.image.write(instruction.ip(), vec![NOP; instruction.len()])?;
                continue;
            }
            let target = instruction.near_branch64();
            let better = self.forwarded(target).unwrap_or_else(|| {
                stubs.strays.extend((!stubs.by_target.contains_key(&target)).then_some(target));
                stubs.of(target)
            });
            self.image.aim(instruction.next_ip(), better)?;
        }
        Ok(())
    }

    /// The code sections, cut at the starts of some functions.
    fn stretches(&self) -> Vec<Range<u64>> {
        let functions = self.image.file.symbols().filter(|it| it.kind() == SymbolKind::Text).map(|it| it.address());
        let cuts: BTreeMap<u64, u64> = functions.map(|address| (address / STRETCH_SIZE, address)).collect();
        let cut = |section: Range<u64>| {
            let inner = cuts.values().copied().filter(|cut| section.contains(cut));
            let bounds: Vec<u64> = [section.start].into_iter().chain(inner).chain([section.end]).collect();
            bounds.windows(2).map(|pair| pair[0]..pair[1]).collect::<Vec<_>>()
        };
        self.image.code_sections().into_iter().flat_map(cut).collect()
    }

    fn fill_late_fields(&mut self) -> Result<()> {
        let Some(list) = self.image.file.section_by_name(late_fields::SECTION) else { return Ok(()) };
        for LateFields { start, count, value } in late_fields::read(list.data()?) {
            let distances = self.image.read(start..start.saturating_add(u64::from(count) * FIELD_SIZE))?;
            let mut fields = Vec::with_capacity(distances.len());
            for (&distance, field) in distances.as_chunks().0.iter().zip((start..).step_by(FIELD_SIZE as usize)) {
                let place = field.wrapping_add_signed(i32::from_le_bytes(distance).into());
                match value {
                    Value::DomainOffset => fields.extend((place as u32).wrapping_add(IMAGE_START).to_le_bytes()),
                    Value::Copy => fields.extend(self.image.read(place..place.saturating_add(FIELD_SIZE))?),
                }
            }
            self.image.write(start, fields)?;
        }
        Ok(())
    }

    /// Marks the exports that are data, and points kept functions at their rewritten code.
    fn complete_exports(&mut self) -> Result<()> {
        let section = self.image.file.section_by_name(NOTE_SECTION).context("the module lacks its notes")?;
        let (start, data) = (section.address(), section.data()?);
        let mut notes =
            section.elf_section_header().notes(LE, self.image.file.data())?.context("the module lacks its notes")?;
        let variables = self
            .image
            .file
            .symbols()
            .filter(|it| it.kind() == SymbolKind::Data && self.kept_at(it.address()).is_some());
        let variables: Vec<&[u8]> = variables.filter_map(|it| it.name_bytes().ok()).collect();
        while let Some(note) = notes.next()? {
            let (NOTE_EXPORT, [a, b, c, d, _, _, _, _, name @ .., 0]) = (note.n_type(LE).0, note.desc()) else {
                continue;
            };
            let field = start + (note.desc().as_ptr().addr() - data.as_ptr().addr()) as u64;
            let address = field.wrapping_add_signed(i32::from_le_bytes([*a, *b, *c, *d]).into());
            match self.forwarded(address).filter(|_| !variables.contains(&name)) {
                Some(rewritten) => self.image.aim(field + 4, rewritten + 4)?,
                None if self.image.code.contains(&address) => {}
                None => self.image.write(field + 4, DATA_EXPORT.to_le_bytes().into())?,
            }
        }
        Ok(())
    }
}
