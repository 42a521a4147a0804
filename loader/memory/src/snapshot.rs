//! A copy of a just-started domain's memory, which makes resets cheap.

use std::ops::Range;

use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::{STACK_PAGES, overlap, page_start};
use crate::extents::{Extents, Protection};
use crate::map::Map;
use crate::seeds::{Dependence, Seeds};

/// Past this, reading every page would cost more than starting again, unless the module's own data is as large.
const LARGEST: u64 = 16 << 20;

/// Zero pages this near to data are likely to be used, so clearing them beats freeing them.
const NEAR_PAGES: usize = 2;

#[derive(PartialEq)]
enum Content {
    Bytes(Box<[u8]>),
    Cleared,
    /// Zeros, or the bytes of the module's file if they are mapped there.
    Discarded,
}

struct Run {
    pages: Range<u32>,
    writable: bool,
    content: Content,
}

pub struct Snapshot {
    extents: Extents,
    break_span: Range<u32>,
    /// These cover the stack, and every accessible page of the heap area but the constants.
    runs: Vec<Run>,
    pub stack_pointer: u32,
    /// The words that hold something of a seed.
    seeded: Vec<(u32, Dependence)>,
}

impl Snapshot {
    /// `rehearsal` is of a start-up with the seeds [flipped](Seeds::flipped). None if the two differ in
    /// a way that new seeds cannot be worked into, as after a hash of one, `rdtsc` or `rdrand`.
    pub fn with_seeds_found(mut self, rehearsal: &Self) -> Option<Self> {
        let shape = |of: &Self| (of.extents.clone(), of.break_span.clone(), of.stack_pointer, of.runs.len());
        if shape(&self) != shape(rehearsal) {
            return None;
        }
        for (run, other) in self.runs.iter().zip(&rehearsal.runs) {
            match (&run.content, &other.content) {
                _ if run.pages != other.pages => return None,
                (ours, theirs) if ours == theirs => {}
                (Content::Bytes(ours), Content::Bytes(theirs)) if run.writable => {
                    let pairs = ours.as_chunks().0.iter().zip(theirs.as_chunks().0);
                    let differences = pairs.map(|(&a, &b)| u64::from_le_bytes(a) ^ u64::from_le_bytes(b));
                    for (offset, difference) in run.pages.clone().step_by(8).zip(differences) {
                        if difference != 0 {
                            self.seeded.push((offset, Dependence::behind(difference)?));
                        }
                    }
                }
                _ => return None,
            }
        }
        Some(self)
    }
}

impl Map {
    /// Copies what is live when the stack is in use from `stack_pointer` up.
    pub fn snapshot(&mut self, stack_pointer: u32) -> Option<Snapshot> {
        let stored: usize = self.module.image().data().map(|segment| segment.bytes.len()).sum();
        if self.bytes_in_use() > LARGEST.max(stored as u64) {
            return None;
        }
        let live_stack = page_start(stack_pointer) - NEAR_PAGES as u32 * PAGE_SIZE;
        let live_stack = live_stack.max(STACK_PAGES.start)..STACK_PAGES.end;
        self.bytes_mut(live_stack.start..stack_pointer).ok()?.fill(0);
        let mut runs =
            vec![Run { pages: STACK_PAGES.start..live_stack.start, writable: true, content: Content::Discarded }];
        self.add_runs(&mut runs, live_stack, true, None)?;
        for extent in self.extents.within(self.heap_area.clone()).filter(|extent| extent.protection.is_counted()) {
            let (writable, mut next) = (extent.protection == Protection::Write, extent.pages.start);
            for (pages, offset) in self.file_parts(&extent.pages) {
                self.add_runs(&mut runs, next..pages.start, writable, None)?;
                next = pages.end;
                self.add_runs(&mut runs, pages, writable, Some(&self.module.image().bytes()[offset as usize..]))?;
            }
            self.add_runs(&mut runs, next..extent.pages.end, writable, None)?;
        }
        self.rearranged = 0..0;
        Some(Snapshot {
            extents: self.extents.clone(),
            break_span: self.break_span.clone(),
            runs,
            stack_pointer,
            seeded: Vec::new(),
        })
    }

    /// `file` starts with the bytes that are mapped at these pages, if any are.
    fn add_runs(&self, runs: &mut Vec<Run>, pages: Range<u32>, writable: bool, file: Option<&[u8]>) -> Option<()> {
        const PAGE: usize = PAGE_SIZE as usize;
        let mut bytes = self.bytes(pages.clone()).ok()?;
        let at_first = |index: usize| file.map_or(&[0; PAGE][..], |file| &file[index * PAGE..][..PAGE]);
        let used: Vec<_> = bytes.chunks(PAGE).enumerate().map(|(index, page)| page != at_first(index)).collect();
        let kinds: Vec<_> = (0..used.len())
            .map(|page| {
                let near = page.saturating_sub(NEAR_PAGES)..used.len().min(page + NEAR_PAGES + 1);
                (used[page], file.is_none() && used[near].contains(&true))
            })
            .collect();
        let mut start = pages.start;
        for run in kinds.chunk_by(|a, b| a == b) {
            let run_bytes = bytes.split_off(..run.len() * PAGE)?;
            let end = start + run_bytes.len() as u32;
            runs.push(Run {
                pages: start..end,
                writable,
                content: match run[0] {
                    (true, _) => Content::Bytes(run_bytes.into()),
                    (false, true) => Content::Cleared,
                    (false, false) => Content::Discarded,
                },
            });
            start = end;
        }
        Some(())
    }

    /// Only the stretch in which the module has changed its mappings is mapped again.
    pub fn restore(&mut self, snapshot: &Snapshot, seeds: Seeds) -> Result<(), Error> {
        let failed = Error::system("reset a domain");
        self.forget_arenas().map_err(&failed)?;
        let mut rebuilt = Vec::new();
        if !self.rearranged.is_empty() {
            // Then each run is all in that stretch, or all outside it.
            for run in &snapshot.runs {
                if overlap(&run.pages, &self.rearranged) {
                    self.note_rearranged(&run.pages);
                }
            }
            rebuilt.extend(snapshot.extents.within(self.rearranged.clone()));
            self.empty(self.rearranged.clone()).map_err(&failed)?;
            for extent in &rebuilt {
                let protection = if extent.protection.is_counted() { Protection::Write } else { extent.protection };
                self.set_protection(extent.pages.clone(), Some(protection)).map_err(&failed)?;
            }
        }
        for run in &snapshot.runs {
            let is_empty = overlap(&run.pages, &self.rearranged);
            match &run.content {
                Content::Bytes(bytes) if is_empty || run.writable => self.put(run.pages.start, bytes)?,
                _ if is_empty || !run.writable => {}
                Content::Cleared => self.bytes_mut(run.pages.clone())?.fill(0),
                _ => self.space.discard(run.pages.clone()).map_err(&failed)?,
            }
        }
        for &(offset, dependence) in &snapshot.seeded {
            let word = self.bytes_mut(offset..offset + 8)?;
            word.iter_mut().zip(dependence.change(seeds).to_le_bytes()).for_each(|(byte, change)| *byte ^= change);
        }
        for extent in rebuilt {
            if extent.protection == Protection::Read {
                self.set_protection(extent.pages, Some(extent.protection)).map_err(&failed)?;
            }
        }
        self.break_span = snapshot.break_span.clone();
        self.rearranged = 0..0;
        Ok(())
    }
}
