//! One twin: which of its pages are open, and keeping those in step with its original.
//!
//! Each method that takes the original's bytes needs as many as the twin was made for.

use std::cell::Cell;
use std::ops::Range;

use sfi_memory::{Memory, Volatile};
use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use super::labels::{Label, Labels};
use super::marks::{Marked, Marks};
use super::ranges::{Ranges, gaps, intersection};
use super::room::Handle;

/// What the library sees where nothing was offered, but for a zero just after each part that was.
const FILLER: u8 = 0xe1;

/// How much of an argument is opened before the call. The rest waits to be touched, so a call that uses only a
/// little of a large buffer pays for only a little.
pub const EAGER_BYTES: u32 = 128 << 10;
/// Of one twin's parts, for one call.
const MOST_WANTED: usize = 16;
const LEAST_TOUCH: u32 = 16 << 10;
/// How much is written back at a time.
const STEP: u32 = 64 << 10;

/// A touch costs about as much as keeping this many bytes in step, and each span adds this much to its own.
const TOUCH_COST: usize = 128 << 10;
const SPAN_COST: usize = 4 << 10;
/// The rest of a large argument is closed after so many calls with no change, in case they are not using it.
const IDLE_CALLS: usize = 16;
/// A twin that is passed again within so many calls is worth keeping open between them.
const SOON: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misuse {
    WroteOutside,
    WroteToInput,
}

/// Open pages.
struct Span {
    pages: Range<u32>,
    baseline: Vec<u8>,
    /// What it has cost since it was last seen to be in use.
    idle_cost: usize,
    is_written: bool,
}

thread_local! {
    /// The baseline of the last span of one page, for the next. `malloc` is slow at that size.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub struct Twin<O> {
    pub original: O,
    /// Its last page is never opened, though the module can use that too while the twin is prepared.
    pub(super) handle: Handle,
    pub(super) labels: Labels,
    bytes: Range<u32>,
    offered: Ranges,
    writable: Ranges,
    /// In order.
    spans: Vec<Span>,
    /// The pages to open for the next call.
    wanted: Vec<Range<u32>>,
    is_argument: bool,
    /// The same, of the call in progress.
    was_argument: bool,
    /// Whether it stays open for a while: the library has kept it, or the host passes it often.
    lingers: bool,
    last_passed: Option<u64>,
    /// Whether the module can use all of its pages. They are then opened together, and closed together.
    pub(super) is_prepared: bool,
    was_open: bool,
    /// What the library's own pointers in its closed pages lead to.
    pub(super) references: Marked,
    /// Set when the original is written to.
    pub has_changed: bool,
    pub misuse: Option<Misuse>,
}

fn pages_of(bytes: Range<u32>) -> Range<u32> {
    bytes.start & !(PAGE_SIZE - 1)..bytes.end.next_multiple_of(PAGE_SIZE)
}

fn steps_backwards(bytes: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let starts = bytes.clone().step_by(STEP as usize).rev();
    starts.map(move |start| start..bytes.end.min(start.saturating_add(STEP)))
}

fn from_start(range: &Range<u32>, start: u32) -> Range<usize> {
    (range.start - start) as usize..(range.end - start) as usize
}

impl<O> Twin<O> {
    pub(super) fn new(original: O, handle: Handle, bytes: Range<u32>, is_prepared: bool) -> Self {
        Self {
            original,
            handle,
            labels: Labels::default(),
            bytes,
            offered: Ranges::default(),
            writable: Ranges::default(),
            spans: Vec::new(),
            wanted: Vec::new(),
            is_argument: false,
            was_argument: false,
            lingers: false,
            last_passed: None,
            is_prepared,
            was_open: false,
            references: Marked::default(),
            has_changed: false,
            misuse: None,
        }
    }

    /// The offsets in the domain that stand for the original.
    pub fn bytes(&self) -> Range<u32> {
        self.bytes.clone()
    }

    pub fn describe(&self) -> String {
        self.labels.describe()
    }

    pub fn describe_late_use(&self, fate: &str) -> String {
        self.labels.describe_late_use(fate)
    }

    /// The original's bytes from this offset in the domain to the end of what was offered with it.
    pub fn offered_from(&self, offset: u32) -> Option<Range<usize>> {
        let part = self.offered.near(offset..offset.saturating_add(1)).last()?;
        Some(from_start(&(offset..part.end), self.bytes.start))
    }

    fn usable_pages(&self) -> Range<u32> {
        self.handle.start()..self.handle.pages().end - PAGE_SIZE
    }

    pub(super) fn span_count(&self) -> usize {
        self.spans.len()
    }

    /// Whether each call must see to it.
    pub(super) fn is_open(&self) -> bool {
        !self.spans.is_empty() || self.is_argument
    }

    /// Lets the library see these bytes of the original from now on, and returns their offset in the domain.
    pub(super) fn offer(&mut self, part: Range<usize>, is_writable: bool, label: &Label) -> u32 {
        assert!(part.start <= part.end && part.end <= self.bytes.len());
        let part = self.bytes.start + part.start as u32..self.bytes.start + part.end as u32;
        self.offered.insert(part.clone());
        if is_writable {
            self.writable.insert(part.clone());
        }
        self.labels.add(label);
        part.start
    }

    /// Has the next call start with the first of these bytes open.
    pub(super) fn want(&mut self, start: u32, size: usize, calls: u64) {
        let pages = pages_of(start..start + (size as u32).clamp(1, EAGER_BYTES));
        if self.wanted.len() < MOST_WANTED && self.wanted.last() != Some(&pages) {
            self.wanted.push(pages);
        }
        let last = self.last_passed.replace(calls);
        if self.spans.is_empty() && last != Some(calls) {
            self.lingers = last.is_some_and(|last| calls - last <= SOON);
        }
        self.is_argument = true;
    }

    /// For when the library is about to run. `bounds` are those of the arenas.
    pub(super) fn refresh(&mut self, memory: &mut Memory, host: Volatile, bounds: &Range<u32>) -> Result<(), Error> {
        let is_argument = std::mem::take(&mut self.is_argument);
        for index in (0..self.spans.len()).rev() {
            let span = &mut self.spans[index];
            let is_wanted = self.wanted.iter().any(|pages| !intersection(pages, &span.pages).is_empty());
            span.idle_cost = if is_wanted { 0 } else { span.idle_cost + span.pages.len() + SPAN_COST };
            let allowance = match (is_argument, self.lingers) {
                (true, _) => TOUCH_COST + IDLE_CALLS * span.pages.len(),
                (false, true) => TOUCH_COST,
                (false, false) => 0,
            };
            let stays = span.idle_cost <= allowance;
            // Pages that the host has a view of, or that a system call is using, cannot be closed.
            if !stays {
                let _ = self.close_span(memory, index, Some(host), bounds);
            }
        }
        self.catch_up(memory, host)?;
        while let Some(pages) = self.wanted.pop() {
            self.open(memory, host, pages)?;
        }
        self.was_open = true;
        self.was_argument = is_argument;
        Ok(())
    }

    /// For the middle of a call: copies in what the host has changed or offered, and closes nothing.
    pub fn catch_up(&mut self, memory: &mut Memory, host: Volatile) -> Result<(), Error> {
        (0..self.spans.len()).try_for_each(|index| self.copy_in(memory, index, host))
    }

    fn copy_in(&mut self, memory: &mut Memory, index: usize, host: Volatile) -> Result<(), Error> {
        let span = &mut self.spans[index];
        memory.with_open_pages(span.pages.clone(), |twin| {
            for whole in self.offered.near(span.pages.clone()) {
                let part = intersection(&whole, &span.pages);
                let (ours, theirs) = (from_start(&part, span.pages.start), from_start(&part, self.bytes.start));
                if host.slice(theirs).copy_changes(&mut span.baseline[ours.clone()], Some(twin.slice(ours.clone()))) {
                    span.idle_cost = 0;
                }
                if span.pages.contains(&whole.end) && std::mem::take(&mut span.baseline[ours.end]) != 0 {
                    twin.slice(ours.end..ours.end + 1).write(&[0]);
                }
            }
        })
    }

    /// For when the library has run. It goes backwards, as the end is what is still in the processor's caches, and the
    /// start is what the next call will need first.
    pub fn write_back(&mut self, memory: &mut Memory, host: Volatile) -> Result<(), Error> {
        (0..self.spans.len()).rev().try_for_each(|index| {
            memory.with_open_pages(self.spans[index].pages.clone(), |twin| self.copy_out(index, twin, host))
        })
    }

    fn copy_out(&mut self, index: usize, twin: Volatile, host: Volatile) {
        let span = &mut self.spans[index];
        let writable = || self.writable.within(span.pages.clone()).filter(|_| host.is_writable());
        for part in writable().flat_map(steps_backwards) {
            let (ours, theirs) = (from_start(&part, span.pages.start), from_start(&part, self.bytes.start));
            if twin.slice(ours.clone()).copy_changes(&mut span.baseline[ours], Some(host.slice(theirs))) {
                (self.has_changed, span.is_written, span.idle_cost) = (true, true, 0);
            }
        }
        for rest in gaps(span.pages.clone(), writable()) {
            let inputs = self.offered.within(rest.clone()).map(|part| (part, Misuse::WroteToInput));
            let outside = gaps(rest.clone(), self.offered.within(rest)).map(|part| (part, Misuse::WroteOutside));
            for (part, misuse) in inputs.chain(outside) {
                // The next call's start puts an input's bytes back, as they then differ from the baseline.
                let ours = from_start(&part, span.pages.start);
                if twin.slice(ours.clone()).copy_changes(&mut span.baseline[ours], None) {
                    self.misuse.get_or_insert(misuse);
                }
            }
        }
    }

    /// Opens the page that the library has touched, and guesses at those that it will go on to. False if none of it was offered.
    pub(super) fn touch(&mut self, memory: &Memory, host: Volatile, offset: u32) -> Result<bool, Error> {
        let page = pages_of(offset..offset + 1);
        if page.end > self.usable_pages().end || self.offered.near(page.clone()).next().is_none() {
            return Ok(false);
        }
        self.lingers |= !self.was_argument;
        let before = self.spans.iter().find(|span| span.pages.end == page.start);
        let after = self.spans.iter().find(|span| span.pages.start == page.end).filter(|_| before.is_none());
        // Each guess is larger than the last, so that the touches cost little beside the copies.
        let all_open: usize = self.spans.iter().map(|span| span.pages.len()).sum();
        let neighbour = before.or(after).map_or(0, |span| span.pages.len());
        let size = u32::try_from((3 * neighbour).max(all_open / 8)).unwrap_or(u32::MAX).max(LEAST_TOUCH);
        let guess = match after {
            Some(_) => page.end.saturating_sub(size)..page.end,
            None => page.start..page.start.saturating_add(size),
        };
        let guess = self.visible_around(&page, intersection(&guess, &self.usable_pages()));
        let gap = gaps(guess, self.spans.iter().map(|span| span.pages.clone())).find(|gap| gap.contains(&offset));
        gap.map_or(Ok(()), |pages| self.open(memory, host, pages)).map(|()| true)
    }

    /// The run of pages within `limits`, around one of them, each of which has something that was offered.
    fn visible_around(&self, page: &Range<u32>, limits: Range<u32>) -> Range<u32> {
        let limits = pages_of(limits);
        let visible = self.offered.near(limits.clone()).map(|part| pages_of(part.start..part.end + 1));
        gaps(limits.clone(), visible).fold(limits, |run, gap| match gap.start < page.start {
            true => gap.end..run.end,
            false => run.start..run.end.min(gap.start),
        })
    }

    /// Opens all the pages of these offsets. False if one has nothing that was offered.
    pub(super) fn cover(&mut self, memory: &Memory, host: Volatile, bytes: Range<u32>) -> Result<bool, Error> {
        if bytes.end > self.handle.pages().end {
            return Ok(false);
        }
        let pages = pages_of(bytes);
        while let Some(gap) = self.first_closed(pages.clone()) {
            if !self.touch(memory, host, gap.start)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn first_closed(&self, pages: Range<u32>) -> Option<Range<u32>> {
        gaps(pages, self.spans.iter().map(|span| span.pages.clone())).next()
    }

    fn open(&mut self, memory: &Memory, host: Volatile, pages: Range<u32>) -> Result<(), Error> {
        let pages = if self.is_prepared { self.usable_pages() } else { pages };
        while let Some(pages) = self.first_closed(pages.clone()) {
            let mut baseline = SPARE.try_with(Cell::take).unwrap_or_default();
            baseline.clear();
            baseline.reserve_exact(pages.len());
            for whole in self.offered.near(pages.clone()) {
                let part = intersection(&whole, &pages);
                baseline.resize((part.start - pages.start) as usize, FILLER);
                host.slice(from_start(&part, self.bytes.start)).append_to(&mut baseline);
                baseline.extend(pages.contains(&whole.end).then_some(0));
            }
            baseline.resize(pages.len(), FILLER);
            memory.map(|map| map.open_pages(pages.start, &baseline, self.was_open))?;
            let place = self.spans.partition_point(|span| span.pages.start < pages.start);
            self.spans.insert(place, Span { pages, baseline, idle_cost: 0, is_written: false });
        }
        Ok(())
    }

    /// It must have been written back since the library last ran, unless that has threads. With no `host`, changes are dropped.
    pub(super) fn close(
        &mut self,
        memory: &mut Memory,
        host: Option<Volatile>,
        bounds: &Range<u32>,
    ) -> Result<(), Error> {
        (0..self.spans.len()).rev().try_for_each(|index| self.close_span(memory, index, host, bounds))?;
        if self.is_prepared {
            memory.map_mut(|map| map.close_pages(self.handle.pages(), None))?;
            self.is_prepared = false;
        }
        Ok(())
    }

    fn close_span(
        &mut self,
        memory: &mut Memory,
        index: usize,
        host: Option<Volatile>,
        bounds: &Range<u32>,
    ) -> Result<(), Error> {
        let pages = if self.is_prepared { self.handle.pages() } else { self.spans[index].pages.clone() };
        let mut last = Vec::new();
        let unsettled = host.filter(|_| memory.has_threads());
        memory.map_mut(|map| map.close_pages(pages, unsettled.map(|_| &mut last)))?;
        self.is_prepared = false;
        if let Some(host) = unsettled.filter(|_| last.len() == self.spans[index].pages.len()) {
            self.copy_out(index, Volatile::from(&mut last[..]), host);
        }
        let span = self.spans.remove(index);
        if span.is_written && host.is_some() {
            let mut marks = Marks::new(memory, bounds);
            for part in self.writable.within(span.pages.clone()) {
                let part = from_start(&part, span.pages.start);
                marks.scan(&span.baseline[part.start & !7..part.end]);
            }
            marks.add(&self.references.0);
            self.references = marks.finish();
        }
        if span.baseline.capacity() == PAGE_SIZE as usize {
            let _ = SPARE.try_with(|spare| spare.set(span.baseline));
        }
        Ok(())
    }

    pub(super) fn mark(&self, memory: &Memory, marks: &mut Marks) {
        marks.add(&self.references.0);
        self.spans.iter().for_each(|span| marks.scan_domain(memory, span.pages.clone()));
    }

    /// Whether the library has changed nothing that is yet to be written back.
    pub(super) fn is_clean(&self, memory: &Memory) -> bool {
        let content = |span: &Span| memory.read_vec(memory.base() + u64::from(span.pages.start), span.pages.len());
        self.spans.iter().all(|span| content(span).is_ok_and(|bytes| bytes == span.baseline))
    }
}
