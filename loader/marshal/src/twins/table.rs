//! All of one domain's twins and constants, from one reset to the next.
//!
//! Nothing here runs the host's code, other than [`Mortal`]'s. So the originals that it has done with wait to be taken.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use sfi_core::host::suspension::coroutine;
use sfi_memory::{Memory, Volatile};
use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use super::constants::{BLOCK_SIZE, Constants};
use super::labels::{Label, Labels};
use super::marks::{Marked, Marks};
use super::room::{Handle, Room};
use super::twin::{EAGER_BYTES, Twin};

const PAGE: usize = PAGE_SIZE as usize;
/// The least that follows a twin on its last page, where a write past its end will show.
const MARGIN: usize = 16;

/// Each span takes two of the process's mappings.
const MOST_SPANS: usize = 8192;
const MOST_EAGER_TWINS: usize = 256;

/// A sweep comes after this many new bytes, so that the host's allocator gets dead objects back while they are cached.
const LEAST_SWEEP: usize = 16 << 10;
/// What looking at one object counts for, in bytes. It puts off both the next sweep and the next collection.
const OBJECT_WEIGHT: usize = 256;
/// A collection comes after four times as many new bytes as the last one looked at, but no later than this.
const MOST_BETWEEN_COLLECTIONS: usize = 256 << 20;
/// So much is quick to look at, and does not count.
const CACHED_WORK: usize = 256 << 10;
/// Constants are quick to copy only while the blocks that they go round fit the second-level cache.
const LEAST_FOR_CONSTANTS: usize = 512 << 10;
/// A collection costs twins two more system calls, as it closes the pages that were prepared.
const LEAST_FOR_TWINS: usize = 1 << 20;

/// Past these, or twice what was left the last time, the copies of objects that are still alive go too.
const SOFT_CONSTANT_BYTES: usize = 64 << 20;
const SOFT_ARENA_BYTES: usize = 1 << 30;
const SPARE_ARENA_BYTES: usize = 128 << 20;

pub trait Mortal {
    /// Whether the host can still reach the object.
    fn is_alive(&mut self) -> bool;
}

/// An object's identity, and whatever tells apart several twins of it.
pub type Key = (usize, Range<usize>);

/// The twin's address is to leave `remainder` when it is divided by `modulus`, a power of two.
#[derive(Clone, Copy)]
pub struct Placement {
    pub size: usize,
    pub modulus: usize,
    pub remainder: usize,
    /// Of the part that is passed first. It goes as near to the end of a page as it can, so that most overruns fault.
    pub end: usize,
    /// Whether a zero and some filler follow that. Without them even a read just past it faults.
    pub has_margin: bool,
    /// Whether the library cannot run before the next [`Twins::refresh`].
    pub waits_for_call: bool,
}

pub enum Found<'a, O> {
    Twin(&'a Twin<O>, Handle),
    Constant(Handle),
}

struct Grave {
    handle: Handle,
    labels: Labels,
    /// Completes "after it had".
    fate: &'static str,
}

/// How far a collection goes. Only the last takes what the domain may point to.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Pressure {
    None,
    OnConstants,
    OnRoom,
    Exhausted,
}

pub struct Twins<O, C> {
    room: Room,
    /// By their first pages, as are the next three.
    twins: BTreeMap<u32, (Key, Twin<O>)>,
    graves: BTreeMap<u32, Grave>,
    by_key: FxHashMap<Key, u32>,
    /// Oldest first.
    open: Vec<u32>,
    span_count: usize,
    /// Of the calls that have started with a twin open.
    pub calls: u64,
    pub offers: u64,
    constants: Constants<C>,
    released: (Vec<O>, Vec<C>),
    bytes_to_sweep: usize,
    bytes_since_collection: usize,
    bytes_between_collections: usize,
    soft_constant_bytes: usize,
    soft_arena_bytes: usize,
    /// Whether the library is paused, so that its stack counts.
    pub is_paging: bool,
}

impl<O, C> Default for Twins<O, C> {
    fn default() -> Self {
        Self {
            room: Room::default(),
            twins: BTreeMap::new(),
            graves: BTreeMap::new(),
            by_key: FxHashMap::default(),
            open: Vec::new(),
            span_count: 0,
            calls: 0,
            offers: 0,
            constants: Constants::default(),
            released: Default::default(),
            bytes_to_sweep: LEAST_SWEEP,
            bytes_since_collection: 0,
            bytes_between_collections: 0,
            soft_constant_bytes: SOFT_CONSTANT_BYTES,
            soft_arena_bytes: SOFT_ARENA_BYTES,
            is_paging: false,
        }
    }
}

impl<O: Mortal, C: Mortal> Twins<O, C> {
    pub fn originals(&self) -> impl Iterator<Item = &O> {
        self.twins.values().map(|(_, twin)| &twin.original)
    }

    #[inline]
    pub fn take_released(&mut self) -> Option<(Vec<O>, Vec<C>)> {
        (!self.released.0.is_empty() || !self.released.1.is_empty()).then(|| std::mem::take(&mut self.released))
    }

    #[inline]
    pub fn at(&self, offset: u32) -> Option<Found<'_, O>> {
        if !self.room.bounds.contains(&offset) {
            return None;
        }
        let twin = self.twins.range(..=offset).next_back().filter(|(_, (_, twin))| twin.handle.contains(offset));
        twin.map(|(_, (_, twin))| Found::Twin(twin, twin.handle.clone()))
            .or_else(|| self.constants.block_at(offset).map(|block| Found::Constant(block.handle.clone())))
    }

    /// Why the library could not use this offset, if the reason is here.
    pub fn explain(&self, offset: u32) -> Option<String> {
        if let Some(Found::Twin(twin, _)) = self.at(offset) {
            return Some(format!("{}: it is too short, and the library went outside it", twin.describe()));
        }
        let (_, grave) = self.graves.range(..=offset).next_back().filter(|(_, grave)| grave.handle.contains(offset))?;
        Some(grave.labels.describe_late_use(grave.fate))
    }

    /// The offset of an object's copy, which is made if there is none. The original must keep its identity while this has it.
    #[inline(always)]
    pub fn constant(
        &mut self,
        memory: &mut Memory,
        (identity, original): (usize, impl FnOnce() -> C),
        (bytes, align): (&[u8], usize),
        label: &Label,
    ) -> Result<(u32, Handle), Error> {
        let key = (identity, bytes.len());
        if let Some(known) = self.constants.find(key, align, label) {
            return Ok(known);
        }
        self.sweep_after(memory, bytes.len() + OBJECT_WEIGHT);
        let block = match self.constants.current_with_room(bytes.len(), align) {
            Some(block) => block,
            None => self.new_block(memory, bytes.len(), align)?,
        };
        let (offset, handle) = self.constants.write(memory, block, (bytes, align), label)?;
        if let Some(old) = self.constants.remember(key, original(), offset, block) {
            self.released.1.push(old);
        }
        Ok((offset, handle))
    }

    fn new_block(&mut self, memory: &mut Memory, bytes: usize, align: usize) -> Result<u32, Error> {
        self.collect_after(memory, bytes.max(BLOCK_SIZE), LEAST_FOR_CONSTANTS);
        let size = Constants::<C>::block_size(bytes, align);
        self.constants.take_empty(size).map_or_else(
            || self.take_pages(memory, size).and_then(|handle| self.constants.add_block(memory, handle)),
            Ok,
        )
    }

    /// For a block that the library has written to. Each of its objects is copied again when it is next passed.
    pub fn forget_constants(&mut self, handle: &Handle) {
        self.released.1.extend(self.constants.forget(|_, block| block == handle.start()));
    }

    pub fn find(&self, key: &Key) -> Option<Handle> {
        self.by_key.get(key).map(|first| self.twins[first].1.handle.clone())
    }

    /// None once it has been buried.
    pub fn twin(&mut self, handle: &Handle) -> Option<&mut Twin<O>> {
        self.twins.get_mut(&handle.start()).map(|(_, twin)| twin)
    }

    /// Any other twin with this key can no longer be found by it.
    pub fn add(&mut self, memory: &mut Memory, key: Key, original: O, placement: Placement) -> Result<Handle, Error> {
        let Placement { size, modulus, remainder, end, has_margin, waits_for_call } = placement;
        let margin = if has_margin { MARGIN } else { 0 };
        let whole_pages = |bytes: usize| bytes.min(u32::MAX as usize).next_multiple_of(PAGE);
        let first_part = whole_pages(end.saturating_add(margin + modulus - 1));
        let usable = first_part + whole_pages(size - end);
        self.sweep_after(memory, size.saturating_add(OBJECT_WEIGHT));
        self.collect_after(memory, usable + PAGE, LEAST_FOR_TWINS);
        // Prepared pages would let an overrun go on unseen for a while.
        let waits_for_call = waits_for_call && !self.is_paging && has_margin && end == size;
        let is_opened_whole = waits_for_call && size <= EAGER_BYTES as usize && self.has_room_to_open();
        let prepared = is_opened_whole.then(|| self.room.take_prepared(memory, usable + PAGE)).flatten();
        let is_prepared = prepared.is_some();
        let handle = match prepared.map_or_else(|| self.take_pages(memory, usable + PAGE), Ok) {
            Ok(handle) => handle,
            Err(error) => {
                self.released.0.push(original);
                return Err(error);
            }
        };
        let latest = handle.start() as usize + first_part - margin - end;
        let start = (latest - (latest.wrapping_sub(remainder) & (modulus - 1))) as u32;
        self.by_key.insert(key.clone(), handle.start());
        self.twins.insert(
            handle.start(),
            (key, Twin::new(original, handle.clone(), start..start + size as u32, is_prepared)),
        );
        Ok(handle)
    }

    /// Lets the library see a part of the original from now on, and returns its offset in the domain.
    pub fn offer(&mut self, handle: &Handle, part: Range<usize>, is_writable: bool, label: &Label) -> Option<u32> {
        self.offers += 1;
        let (is_eager, calls) = (self.has_room_to_open(), self.calls);
        self.change(handle, |twin, _| {
            let start = twin.offer(part.clone(), is_writable, label);
            if is_eager || twin.is_prepared {
                twin.want(start, part.len(), calls);
            }
            start
        })
    }

    /// For a pointer into a twin that is passed again.
    pub fn want(&mut self, handle: &Handle, offset: u32) {
        let calls = self.calls;
        if self.has_room_to_open() {
            self.change(handle, |twin, _| twin.offered_from(offset).map(|part| twin.want(offset, part.len(), calls)));
        }
    }

    fn has_room_to_open(&self) -> bool {
        self.open.len() < MOST_EAGER_TWINS && self.span_count < MOST_SPANS / 4
    }

    /// Keeps count of what is open.
    fn change<T>(&mut self, handle: &Handle, body: impl FnOnce(&mut Twin<O>, &Range<u32>) -> T) -> Option<T> {
        let (_, twin) = self.twins.get_mut(&handle.start())?;
        let (was_open, spans) = (twin.is_open(), twin.span_count());
        let result = body(twin, &self.room.bounds);
        self.span_count = self.span_count + twin.span_count() - spans;
        match (was_open, twin.is_open()) {
            (false, true) => self.open.push(handle.start()),
            (true, false) => self.open.retain(|&first| first != handle.start()),
            _ => {}
        }
        Some(result)
    }

    pub fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Those that each call must see to, oldest first.
    pub fn open(&self) -> impl Iterator<Item = &Handle> {
        self.open.iter().map(|first| &self.twins[first].1.handle)
    }

    /// Those to close before any more are opened.
    pub fn surplus(&self) -> Vec<Handle> {
        let mut spans = if self.span_count > MOST_SPANS / 4 { self.span_count / 2 } else { 0 };
        let oldest = self.open.iter().map(|first| &self.twins[first].1).take_while(|twin| {
            let is_needed = spans > 0;
            spans = spans.saturating_sub(twin.span_count());
            is_needed
        });
        oldest.map(|twin| twin.handle.clone()).collect()
    }

    /// For when the library is about to run: copies in what the host has changed, and closes what seems to be idle.
    pub fn refresh(&mut self, memory: &mut Memory, handle: &Handle, host: Volatile) -> Result<(), Error> {
        self.change(handle, |twin, bounds| twin.refresh(memory, host, bounds)).unwrap_or(Ok(()))
    }

    /// Opens the pages of these offsets, and perhaps more. False if one has nothing that was offered.
    pub fn cover(
        &mut self,
        memory: &Memory,
        handle: &Handle,
        host: Volatile,
        bytes: Range<u32>,
    ) -> Result<bool, Error> {
        if self.span_count >= MOST_SPANS {
            return Err(Error::Invalid(format!(
                "one call's system calls used over {MOST_SPANS} of the host's buffers"
            )));
        }
        self.change(handle, |twin, _| twin.cover(memory, host, bytes)).unwrap_or(Ok(false))
    }

    /// With `host` it writes back first. Otherwise the library's changes are dropped. Pages that are in use stay open.
    pub fn close(&mut self, memory: &mut Memory, handle: &Handle, host: Option<Volatile>) -> Result<(), Error> {
        let close = |twin: &mut Twin<O>, bounds: &Range<u32>| {
            host.map_or(Ok(()), |host| twin.write_back(memory, host))?;
            let _ = twin.close(memory, host, bounds);
            Ok(())
        };
        self.change(handle, close).unwrap_or(Ok(()))
    }

    /// Makes any use of a twin a fault, unless its pages are in use. `fate` completes "after it had".
    pub fn bury(&mut self, memory: &mut Memory, handle: &Handle, fate: &'static str) -> Result<(), Error> {
        self.close(memory, handle, None)?;
        if self.twin(handle).is_some_and(|twin| twin.span_count() != 0 || twin.is_prepared) {
            return Ok(());
        }
        let Some((key, twin)) = self.twins.remove(&handle.start()) else { return Ok(()) };
        if twin.is_open() {
            self.open.retain(|&first| first != handle.start());
        }
        if self.by_key.get(&key) == Some(&handle.start()) {
            self.by_key.remove(&key);
        }
        self.graves.insert(handle.start(), Grave { handle: twin.handle, labels: twin.labels, fate });
        self.released.0.push(twin.original);
        Ok(())
    }

    pub fn bury_all(&mut self, memory: &mut Memory, fate: &'static str, mut is_chosen: impl FnMut(&mut O) -> bool) {
        let chosen =
            self.twins.values_mut().filter_map(|(_, twin)| is_chosen(&mut twin.original).then_some(&twin.handle));
        for handle in chosen.cloned().collect::<Vec<_>>() {
            let _ = self.bury(memory, &handle, fate);
        }
    }

    /// Lets go of the objects that nothing else has.
    pub fn sweep(&mut self, memory: &mut Memory) {
        self.bury_all(memory, "been freed", |original| !original.is_alive());
        self.released.1.extend(self.constants.forget(|original, _| !original.is_alive()));
        self.bytes_to_sweep = LEAST_SWEEP + (self.twins.len() + self.constants.count()) * OBJECT_WEIGHT;
    }

    #[inline]
    fn sweep_after(&mut self, memory: &mut Memory, bytes: usize) {
        self.bytes_to_sweep = self.bytes_to_sweep.saturating_sub(bytes);
        if self.bytes_to_sweep == 0 {
            self.sweep(memory);
        }
    }

    fn collect_after(&mut self, memory: &mut Memory, bytes: usize, least: usize) {
        if self.bytes_since_collection >= self.bytes_between_collections.max(least) {
            let has_too_many = self.constants.size() > self.soft_constant_bytes;
            self.collect(memory, if has_too_many { Pressure::OnConstants } else { Pressure::None });
        }
        self.bytes_since_collection = self.bytes_since_collection.saturating_add(bytes);
    }

    fn take_pages(&mut self, memory: &mut Memory, size: usize) -> Result<Handle, Error> {
        for pressure in [Pressure::None, Pressure::OnRoom, Pressure::Exhausted] {
            if pressure != Pressure::None {
                self.collect(memory, pressure);
            }
            let may_grow = pressure != Pressure::None || self.room.size() + size <= self.soft_arena_bytes;
            if let Some(handle) =
                self.room.take(size).or_else(|| may_grow.then(|| self.room.grow_and_take(memory, size))?)
            {
                return Ok(handle);
            }
        }
        Err(Error::OutOfMemory(size))
    }

    fn mark(&self, memory: &Memory) -> (Marked, usize) {
        let mut marks = Marks::new(memory, &self.room.bounds);
        let is_in_a_call = self.is_paging || coroutine::is_waiting_in(memory.base());
        memory
            .map(|map| map.writable_pages(is_in_a_call))
            .into_iter()
            .for_each(|pages| marks.scan_domain(memory, pages));
        self.twins.values().for_each(|(_, twin)| twin.mark(memory, &mut marks));
        let work = marks.work + (self.twins.len() + self.graves.len() + self.constants.count()) * OBJECT_WEIGHT;
        (marks.finish(), work)
    }

    #[cold]
    fn collect(&mut self, memory: &mut Memory, pressure: Pressure) {
        self.sweep(memory);
        let (marked, work) = self.mark(memory);
        let is_unused = |handle: &Handle| !handle.is_held() && !marked.has_any(&handle.pages());
        if pressure >= Pressure::OnRoom {
            let unused = self.twins.values().filter(|(_, twin)| is_unused(&twin.handle) && twin.is_clean(memory));
            for handle in unused.map(|(_, twin)| twin.handle.clone()).collect::<Vec<_>>() {
                let _ = self.bury(memory, &handle, "made room for others");
            }
        }
        self.collect_blocks(memory, pressure, &is_unused);
        let may_go = |handle: &Handle| is_unused(handle) || pressure == Pressure::Exhausted && !handle.is_held();
        self.graves.retain(|_, grave| !may_go(&grave.handle));

        let twins = self.twins.values().map(|(_, twin)| &twin.handle);
        let graves = self.graves.values().map(|grave| &grave.handle);
        let used = twins.chain(graves).chain(self.constants.blocks.values().map(|block| &block.handle));
        let spare = if pressure >= Pressure::OnRoom { 0 } else { SPARE_ARENA_BYTES };
        self.room.keep_only(memory, used.map(Handle::pages).collect(), spare);

        self.bytes_since_collection = 0;
        self.bytes_between_collections = (4 * work.saturating_sub(CACHED_WORK)).min(MOST_BETWEEN_COLLECTIONS);
        if pressure >= Pressure::OnConstants {
            self.soft_constant_bytes = SOFT_CONSTANT_BYTES.max(2 * self.constants.size());
        }
        if pressure >= Pressure::OnRoom {
            self.soft_arena_bytes = SOFT_ARENA_BYTES.max(2 * self.room.size());
        }
    }

    /// A block whose objects have all died stays while the domain points to it, and so goes on giving the right bytes.
    /// Only under pressure does it become a grave.
    fn collect_blocks(&mut self, memory: &mut Memory, pressure: Pressure, is_unused: &dyn Fn(&Handle) -> bool) {
        let unused: FxHashSet<_> = self
            .constants
            .blocks
            .iter()
            .filter(|(_, block)| is_unused(&block.handle))
            .map(|(&first, _)| first)
            .collect();
        if pressure != Pressure::None {
            self.released.1.extend(self.constants.forget(|_, block| unused.contains(&block)));
        }
        let in_use = self.constants.blocks_in_use();
        let idle =
            self.constants.blocks.values().filter(|it| !in_use.contains(&it.handle.start()) && !it.handle.is_held());
        let mut spare = if pressure >= Pressure::OnRoom { 0 } else { SOFT_CONSTANT_BYTES / 2 };
        let mut empty = Vec::new();
        for pages in idle.map(|block| block.handle.pages()).collect::<Vec<_>>() {
            let is_unused = unused.contains(&pages.start);
            if is_unused && pages.len() <= spare {
                spare -= pages.len();
                empty.push(pages.start);
            } else if (is_unused || pressure != Pressure::None)
                && let Some(block) = self.constants.remove_block(memory, pages)
            {
                let grave = Grave { handle: block.handle, labels: block.labels, fate: "been freed" };
                self.graves.insert(grave.handle.start(), grave);
            }
        }
        self.constants.set_empty(empty);
    }
}
