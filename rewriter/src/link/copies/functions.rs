//! The functions that may be copied: those that were lifted exactly, and whose unwind rules hold at any address.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use sfi_verifier::VerifiedImage;

use super::blocks::{Block, Text, counters_of};
use super::entrances::Entrances;
use super::frames::{self, Frame};
use crate::link::image::Image;
use crate::write::exact::{self, Exact};
use crate::write::relink::LAZY_STATE_SECTION;

const RUNTIME_GUARDS: [&str; 2] = ["__sfi_return", "__sfi_stubs"];

/// An index into [`Functions::all`].
pub type FunctionId = usize;

/// The code that one unwind entry covers.
pub struct Function<'a> {
    pub code: Range<u64>,
    /// Empty if it has no symbol.
    pub name: &'a [u8],
    /// In order. The first is at its start.
    pub blocks: Vec<Block>,
    pub frame: Frame,
    /// What `%r11` holds at its start may matter.
    pub uses_r11: bool,
    /// Stands for its name and code in a profile, and is the same wherever the linker puts it.
    pub key: u64,
}

pub struct Functions<'a> {
    /// In order.
    pub all: Vec<Function<'a>>,
    pub text: Text<'a>,
    pub entrances: Entrances,
}

impl<'a> Functions<'a> {
    pub fn find(image: &Image<'a>, module: &'a VerifiedImage) -> Result<Self> {
        let exact = Exact::read(image.file.section_by_name(exact::SECTION).map_or(Ok(&[][..]), |it| it.data())?);
        let mut entrances = Entrances::find(image, &exact)?;
        let guards = RUNTIME_GUARDS.iter().filter_map(|name| image.file.symbol_by_name(name));
        let text = Text { module, runtime_guards: guards.map(|it| it.address()..it.address() + it.size()).collect() };
        let mut frames = frames::read(image)?;
        for frame in &frames {
            entrances.named.insert(frame.code.start);
            if text.instructions(frame.code.clone()).any(|it| frame.loads_return_address(&it)) {
                entrances.reading_return_address.insert(frame.code.start);
            }
            entrances.all.extend(frame.landing_pads().chain([frame.code.start]));
        }
        // A program may ask whether an address is in a section that it has named itself.
        let sections = [image.section(".text"), image.section(&crate::elf::text(LAZY_STATE_SECTION))];
        frames.retain(|it| {
            it.is_movable && exact.covers(&it.code) && sections.iter().any(|section| section.contains(&it.code.start))
        });

        let names = names(image);
        let mut namesakes: HashMap<u64, u64> = HashMap::new();
        let mut all: Vec<Function> = Vec::new();
        for frame in frames {
            let (code, name) = (frame.code.clone(), names.get(&frame.code.start).copied().unwrap_or_default());
            let blocks = text.blocks(&code, &entrances);
            let overlaps = all.last().is_some_and(|before| before.code.end > code.start);
            if !overlaps && blocks.first().is_some_and(|block| block.body.start == code.start) {
                let digest = digest(&text, name, &code, &blocks);
                let earlier = namesakes.entry(digest).and_modify(|count| *count += 1).or_default();
                let uses_r11 = exact.using_r11.contains(&code.start);
                all.push(Function { key: digest.wrapping_add(*earlier), uses_r11, code, name, blocks, frame });
            }
        }
        Ok(Self { all, text, entrances })
    }

    pub fn containing(&self, address: u64) -> Option<FunctionId> {
        let id = self.all.partition_point(|function| function.code.start <= address).checked_sub(1)?;
        self.all[id].code.contains(&address).then_some(id)
    }

    pub fn is_r11_dead_at(&self, address: u64) -> bool {
        self.starting_at(address).is_some_and(|id| !self.all[id].uses_r11)
    }

    pub fn starting_at(&self, address: u64) -> Option<FunctionId> {
        self.containing(address).filter(|&id| self.all[id].code.start == address)
    }
}

impl Function<'_> {
    pub fn block_at(&self, address: u64) -> Option<usize> {
        self.blocks.binary_search_by_key(&address, |block| block.body.start).ok()
    }
}

/// Of several for one address, the one that the programmer is likeliest to have written.
fn names<'a>(image: &Image<'a>) -> HashMap<u64, &'a [u8]> {
    let mut names: HashMap<u64, &[u8]> = HashMap::new();
    let rank = |name: &'a [u8]| (crate::elf::leading_underscores(name), name);
    for symbol in image.file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let name = symbol.name_bytes().unwrap_or_default();
        let best = names.entry(symbol.address()).or_insert(name);
        *best = rank(best).min(rank(name)).1;
    }
    names
}

/// It leaves out what the linker may have filled in: displacements, and negative constants, as thread-local offsets are.
fn digest(text: &Text, name: &[u8], code: &Range<u64>, blocks: &[Block]) -> u64 {
    let mut words: Vec<u64> = Vec::new();
    for instruction in text.instructions(code.clone()) {
        let immediate = (0..instruction.op_count()).find_map(|operand| instruction.try_immediate(operand).ok());
        let immediate = immediate.filter(|&value| value as i64 >= 0);
        let [first, second] = [0, 1].map(|operand| instruction.op_register(operand) as u64);
        words.extend([(instruction.code() as u64) << 32 | first << 16 | second, immediate.unwrap_or(0)]);
    }
    words.extend(blocks.iter().flat_map(|it| [it.body.start - code.start, counters_of(it) as u64]));
    let bytes: Vec<u8> = name.iter().copied().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect();
    u64::from_le_bytes(*blake3::hash(&bytes).as_bytes().first_chunk().expect("a digest has 32 bytes"))
}
