//! A copy of a just-started domain's memory, which makes resets cheap.

use std::ops::Range;

use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::{STACK_PAGES, page_start};
use crate::extents::{Extents, Protection};
use crate::map::Map;
use crate::seeds::{Dependence, Seeds};

/// Past this, reading every page would cost more than starting again.
const LARGEST: u64 = 16 << 20;

/// Zero pages this near to data are likely to be used, so clearing them beats freeing them.
const NEAR_PAGES: usize = 2;

#[derive(PartialEq)]
enum Content {
    Bytes(Box<[u8]>),
    Cleared,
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
    /// These cover the stack, and every accessible page of the heap area.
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
        if self.bytes_in_use() > LARGEST {
            return None;
        }
        let live_stack = page_start(stack_pointer) - NEAR_PAGES as u32 * PAGE_SIZE;
        let live_stack = live_stack.max(STACK_PAGES.start)..STACK_PAGES.end;
        self.bytes_mut(live_stack.start..stack_pointer).ok()?.fill(0);
        let mut runs =
            vec![Run { pages: STACK_PAGES.start..live_stack.start, writable: true, content: Content::Discarded }];
        self.add_runs(&mut runs, live_stack, true)?;
        for extent in self.extents.within(self.heap_area.clone()) {
            if extent.protection != Protection::Reserved {
                self.add_runs(&mut runs, extent.pages, extent.protection == Protection::Write)?;
            }
        }
        self.rearranged = false;
        Some(Snapshot {
            extents: self.extents.clone(),
            break_span: self.break_span.clone(),
            runs,
            stack_pointer,
            seeded: Vec::new(),
        })
    }

    fn add_runs(&self, runs: &mut Vec<Run>, pages: Range<u32>, writable: bool) -> Option<()> {
        const PAGE: usize = PAGE_SIZE as usize;
        let mut bytes = self.bytes(pages.clone()).ok()?;
        let used: Vec<_> = bytes.chunks(PAGE).map(|page| page != [0; PAGE]).collect();
        let kinds: Vec<_> = (0..used.len())
            .map(|page| {
                let near = page.saturating_sub(NEAR_PAGES)..used.len().min(page + NEAR_PAGES + 1);
                (used[page], used[near].contains(&true))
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

    pub fn restore(&mut self, snapshot: &Snapshot, seeds: Seeds) -> Result<(), Error> {
        let failed = Error::system("reset a domain");
        let rebuild = self.rearranged;
        let heap = || snapshot.extents.within(self.heap_area.clone());
        let rebuilt: Vec<_> = if rebuild { heap().collect() } else { Vec::new() };
        if rebuild {
            self.wipe().map_err(&failed)?;
            for extent in &rebuilt {
                let protection = match extent.protection {
                    Protection::Reserved => Protection::Reserved,
                    _ => Protection::Write,
                };
                (self.change(extent.pages.clone(), Some(protection))).map_err(&failed)?;
            }
        }
        for run in snapshot.runs.iter().filter(|run| rebuild || run.writable) {
            match &run.content {
                Content::Bytes(bytes) => self.put(run.pages.start, bytes)?,
                _ if rebuild => {}
                Content::Cleared => self.bytes_mut(run.pages.clone())?.fill(0),
                Content::Discarded => self.space.discard(run.pages.clone()).map_err(&failed)?,
            }
        }
        for &(offset, dependence) in &snapshot.seeded {
            let word = self.bytes_mut(offset..offset + 8)?;
            word.iter_mut().zip(dependence.change(seeds).to_le_bytes()).for_each(|(byte, change)| *byte ^= change);
        }
        for extent in rebuilt {
            if extent.protection == Protection::Read {
                (self.change(extent.pages, Some(extent.protection))).map_err(&failed)?;
            }
        }
        self.break_span = snapshot.break_span.clone();
        self.rearranged = false;
        Ok(())
    }
}
