//! Lays out the images of shared objects, so that domains share their constants and their zeros take no room.
//!
//! An image keeps all its distances. But it is cut into segments, which the linker script puts side by side.
//!
//! A branch to an image's original code must fail its check, so the byte [`MAP_DISTANCE`] below must be zero. The
//! target map sees to that for the images that it reaches. The others lie after a gap of that many read-only zeros.

use std::fmt::Write;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use object::elf;
use sfi_verifier::layout::{GUARD_ZONE, MAP_DISTANCE, PAGE_SIZE};

use crate::elf::{Object, Relocation, Section, SectionId, field_size, is_pc_relative};
use crate::read::shared_object::{IMAGE_SECTION, SharedObject, ZEROS_SECTION};

const PAGE: u64 = PAGE_SIZE as u64;

/// The linker script joins these into the list of what `startup.c` makes read-only.
const RELRO_SECTION: &[u8] = b".sfi.relro";

/// Fewer pages of zeros than this, between others, are not worth a segment.
const FEWEST_ZERO_PAGES: usize = 16;
/// Nor are any but this many of an image's longest runs, as each segment counts against a domain's mappings.
const MOST_ZERO_RUNS: usize = 8;

/// The loader's quickest returns need the target map to end a guard zone early.
const MAP_REACH: u64 = (MAP_DISTANCE - GUARD_ZONE) as u64;

/// A guess at the size of all that is not a shared object. A link that turns out larger is made again.
const USUAL_REST: u64 = 32 << 20;

#[derive(Clone)]
pub struct ImageLayout {
    library: usize,
    alignment: u64,
    segments: Vec<Segment>,
    /// Of the library's other sections, such as its rewritten code, and of the relocations that start-up applies.
    other_size: u64,
}

/// Addresses in an image, which are whole pages. From `stored_end` on they hold zeros.
#[derive(Clone)]
struct Segment {
    addresses: Range<u64>,
    stored_end: u64,
    is_writable: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Page {
    is_stored: bool,
    is_writable: bool,
}

/// Cuts the image of a rewritten shared object into a section for each segment's bytes, and one for its zeros.
pub fn cut(object: &mut Object, original: &SharedObject, library: usize) -> Result<ImageLayout> {
    let id = object.section_named(IMAGE_SECTION.as_bytes()).context("it has no image")?;
    let tail = object.section_named(ZEROS_SECTION.as_bytes()).context("it has no image")?;
    let stored = object[id].data.len() as u64;
    let size = stored.saturating_add(object[tail].zero_fill);
    ensure!((1..=crate::limits::IMAGE_SIZE).contains(&size), "its image is empty or too large");
    let segments = segments(&pages(&object[id], original, size));
    let symbol = object.section_symbol(id);
    let whole = std::mem::take(&mut object[id]);
    // The list of roots may still name it.
    object[tail] = Section { sh_type: elf::SHT_NOBITS, ..Section::new(b".bss", whole.sh_flags, Vec::new()) };
    let other_size =
        object.sections.iter().filter(|it| it.is_loaded()).map(|it| it.data.len() as u64 + it.sh_addralign);
    let pointers = whole.relocations.iter().filter(|it| !is_pc_relative(it.r_type)).count();
    let other_size = other_size.sum::<u64>() + (pointers * size_of::<elf::Rela64<object::LittleEndian>>()) as u64;
    let layout = ImageLayout { library, alignment: whole.sh_addralign, other_size, segments };

    let mut starts: Vec<(u64, SectionId)> = Vec::new();
    for (index, segment) in layout.segments.iter().enumerate() {
        for (name, addresses, is_stored) in layout.sections(index) {
            let flags = if segment.is_writable { elf::SHF_ALLOC | elf::SHF_WRITE } else { elf::SHF_ALLOC };
            let mut section = Section { name: name.into_bytes().into(), ..Section::new(b"", flags, Vec::new()) };
            match is_stored {
                true => fill(&mut section, &whole, &addresses)?,
                false => (section.sh_type, section.zero_fill) = (elf::SHT_NOBITS, addresses.end - addresses.start),
            }
            // Relocations name any place in the image by its distance from the start of the first section.
            let place = if starts.is_empty() { id } else { object.add_section(Section::default()) };
            object[place] = section;
            starts.push((addresses.start, place));
        }
    }
    for symbol in object.symbols.iter_mut().filter(|symbol| symbol.st_type != elf::STT_SECTION) {
        let address = match symbol.section {
            Some(section) if section == id => symbol.value,
            Some(section) if section == tail => symbol.value.wrapping_add(stored),
            _ => continue,
        };
        let (start, section) = starts[starts.partition_point(|&(start, _)| start <= address) - 1];
        (symbol.section, symbol.value) = (Some(section), address - start);
    }
    // The dynamic linker rounds both ends down.
    if let Some(relro) = original.relro.clone().map(|it| it.start / PAGE * PAGE..it.end.min(size) / PAGE * PAGE)
        && !relro.is_empty()
    {
        let start = Relocation { offset: 0, r_type: elf::R_X86_64_PC32, symbol, addend: relro.start as i64 };
        let record = [0, (relro.end - relro.start) as u32].map(u32::to_le_bytes).concat();
        let section = Section::new(RELRO_SECTION, elf::SHF_ALLOC, record);
        object.add_section(Section { sh_addralign: 4, relocations: vec![start], ..section });
    }
    Ok(layout)
}

fn fill<'data>(section: &mut Section<'data>, whole: &Section<'data>, addresses: &Range<u64>) -> Result<()> {
    let Range { start, end } = *addresses;
    let within = start as usize..end as usize;
    section.data = match &whole.data {
        &std::borrow::Cow::Borrowed(bytes) if within.end <= bytes.len() => bytes[within].into(),
        bytes => bytes.iter().copied().skip(within.start).chain(std::iter::repeat(0)).take(within.len()).collect(),
    };
    for relocation in whole.relocations_in(start, end) {
        let offset = relocation.offset;
        ensure!(field_of(relocation).end <= end, "the relocation at {offset:#x} lies in two segments");
        section.relocations.push(Relocation { offset: offset - start, ..*relocation });
    }
    Ok(())
}

fn field_of(relocation: &Relocation) -> Range<u64> {
    relocation.offset..relocation.offset + field_size(relocation.r_type).unwrap_or_default().max(1)
}

fn pages(image: &Section, original: &SharedObject, size: u64) -> Vec<Page> {
    let count = size.div_ceil(PAGE) as usize;
    let covering = |bytes: Range<u64>| match bytes.is_empty() {
        true => 0..0,
        false => count.min((bytes.start / PAGE) as usize)..count.min(bytes.end.div_ceil(PAGE) as usize),
    };
    let mut pages = vec![Page { is_stored: false, is_writable: false }; count];
    for load in &original.loads {
        // Tools read the original code from the module's file, whatever it holds.
        if load.flags.contains(elf::PF_X) {
            pages[covering(load.stored())].iter_mut().for_each(|page| page.is_stored = true);
        }
        if load.flags.contains(elf::PF_W) {
            pages[covering(load.addresses.clone())].iter_mut().for_each(|page| page.is_writable = true);
        }
    }
    for (page, bytes) in pages.iter_mut().zip(image.data.chunks(PAGE as usize)) {
        page.is_stored = page.is_stored || bytes.iter().any(|&byte| byte != 0);
    }
    // Code that is not position-independent has pointers among its constants, which start-up must write.
    let mut relocated: Option<Range<usize>> = None;
    for relocation in &image.relocations {
        let own = covering(field_of(relocation));
        pages[own.clone()].iter_mut().for_each(|page| page.is_stored = true);
        if !is_pc_relative(relocation.r_type) && pages[own.clone()].iter().any(|page| !page.is_writable) {
            relocated = Some(relocated.map_or(own.start, |all| all.start)..own.end);
        }
    }
    pages[relocated.unwrap_or(0..0)].iter_mut().for_each(|page| page.is_writable = true);
    pages
}

fn segments(pages: &[Page]) -> Vec<Segment> {
    let runs = pages.chunk_by(|one, next| one.is_stored == next.is_stored).filter(|run| !run[0].is_stored);
    let mut lengths: Vec<usize> = runs.map(<[Page]>::len).collect();
    lengths.sort_unstable();
    let fewest = lengths.iter().nth_back(MOST_ZERO_RUNS).map_or(0, |length| length + 1).max(FEWEST_ZERO_PAGES);
    let mut segments: Vec<Segment> = Vec::new();
    let mut start = 0;
    for run in pages.chunk_by(|one, next| one == next) {
        let (Page { is_stored, is_writable }, end) = (run[0], start + run.len() as u64 * PAGE);
        let goes_on = |last: &&mut Segment| {
            last.is_writable == is_writable && (!is_stored || start - last.stored_end < fewest as u64 * PAGE)
        };
        match segments.last_mut().filter(goes_on) {
            Some(last) => (last.addresses.end, last.stored_end) = (end, if is_stored { end } else { last.stored_end }),
            None => {
                let stored_end = if is_stored { end } else { start };
                segments.push(Segment { addresses: start..end, stored_end, is_writable });
            }
        }
        start = end;
    }
    segments
}

impl ImageLayout {
    /// Those of one segment: each one's name and addresses, and whether it is stored.
    fn sections(&self, index: usize) -> impl Iterator<Item = (String, Range<u64>, bool)> {
        let Segment { addresses, stored_end, .. } = &self.segments[index];
        let name = format!("{IMAGE_SECTION}.{}.{index}", self.library);
        let both =
            [(name.clone(), addresses.start..*stored_end, true), (name + ".zeros", *stored_end..addresses.end, false)];
        both.into_iter().filter(|(_, addresses, _)| !addresses.is_empty())
    }

    /// The most that it can take, up to the end of its stored bytes and in all.
    fn sizes(&self) -> (u64, u64) {
        let stored = self.segments.iter().filter(|it| it.stored_end > it.addresses.start).map(|it| it.stored_end).max();
        let padding = self.alignment.saturating_sub(PAGE);
        (padding + stored.unwrap_or(0), padding + self.segments.last().map_or(0, |last| last.addresses.end))
    }
}

/// Where the images of a link go.
#[derive(Default)]
pub struct Arrangement {
    images: Vec<ImageLayout>,
    /// They are taken to start no later than this.
    start: u64,
}

impl Arrangement {
    pub fn set_images(&mut self, images: Vec<ImageLayout>) {
        self.start = self.start.max(USUAL_REST + images.iter().map(|image| image.other_size).sum::<u64>());
        self.images = images;
    }

    /// Hears where the linker's output has them start, and says whether it must be made again.
    pub fn correct(&mut self, start: u64) -> bool {
        let counts = |it: &Self| it.rows()[0].iter().map(|image| image.library).collect::<Vec<_>>();
        let before = counts(self);
        self.start = self.start.max(start);
        counts(self) != before
    }

    /// A gap comes before each row but the first.
    fn rows(&self) -> Vec<Vec<&ImageLayout>> {
        let mut rows = vec![(MAP_REACH.saturating_sub(self.start), Vec::new())];
        for image in &self.images {
            let (stored, size) = image.sizes();
            let index = rows.iter().position(|&(room, _)| stored <= room).unwrap_or(rows.len());
            rows.extend((index == rows.len()).then(|| (MAP_DISTANCE.into(), Vec::new())));
            rows[index].0 = rows[index].0.saturating_sub(size);
            rows[index].1.push(image);
        }
        rows.into_iter().map(|(_, images)| images).collect()
    }

    /// What the linker script's `PHDRS` and `SECTIONS` get.
    pub fn script(&self) -> Result<[String; 2]> {
        let (mut headers, mut sections) = (String::new(), String::new());
        for (number, row) in self.rows().into_iter().enumerate() {
            if number != 0 {
                writeln!(headers, "gap{number} PT_LOAD FLAGS(4);")?;
                writeln!(
                    sections,
                    ".sfi.gap.{number} ALIGN({PAGE}) (NOLOAD) : {{ . += {MAP_DISTANCE}; }} :gap{number}"
                )?;
            }
            for image in row {
                writeln!(sections, ". = ALIGN({});", image.alignment.max(PAGE))?;
                // The others count from it, or a section that the script does not name could push two apart.
                let mut first: Option<String> = None;
                for (index, segment) in image.segments.iter().enumerate() {
                    let header = format!("image{}_{index}", image.library);
                    writeln!(headers, "{header} PT_LOAD FLAGS({});", if segment.is_writable { 6 } else { 4 })?;
                    for (name, addresses, _) in image.sections(index) {
                        let place = first.as_ref().map_or(".".into(), |it| format!("ADDR({it}) + {}", addresses.start));
                        writeln!(sections, "{name} {place} : {{ KEEP(*({name})) }} :{header}")?;
                        first.get_or_insert(name);
                    }
                }
            }
        }
        Ok([headers, sections])
    }
}
