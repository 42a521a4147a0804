//! A domain's memory: what is mapped in it, and the only ways to change that.
//!
//! Everything below the module's data is fixed. From there up is the *heap area*, which the module
//! may rearrange and which is never executable. *Windows* in it show shared regions.

#[allow(unsafe_code)]
mod arguments;
#[allow(unsafe_code)]
pub(crate) mod code;
mod extents;
mod fair;
mod heap;
mod map;
#[allow(unsafe_code)]
pub(crate) mod region;
mod returns;
mod seeds;
#[allow(unsafe_code)]
mod shared_pages;
mod snapshot;
#[allow(unsafe_code)]
mod space;
#[allow(unsafe_code)]
mod views;
mod windows;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::io::Errno;
use sfi_verifier::layout::{BASE_SLOT, GUARD_ZONE, IMAGE_START, MAP_DISTANCE, PAGE_SIZE, STACK_TOP};

pub(crate) use arguments::{Buffer, Futex};
pub(crate) use extents::Protection;
use fair::FairLock;
pub(crate) use heap::Placement;
pub(crate) use map::Map;
pub use region::Region;
pub(crate) use returns::{RETURNS_BY_JUMP_SLOT, is_on_own_stack};
pub(crate) use seeds::Seeds;
pub(crate) use snapshot::Snapshot;
use space::Space;
pub use views::Pinned;

use crate::sync::Mutex;
use crate::{Config, Error, Module};

pub(crate) const STACK_SIZE: u32 = 8 << 20;
pub(crate) const STACK_BOTTOM: u32 = STACK_TOP - STACK_SIZE;
/// The stack and the spill page.
const STACK_PAGES: Range<u32> = STACK_BOTTOM..BASE_SLOT;
const MAP_START: u32 = IMAGE_START - MAP_DISTANCE;
const HEAP_END: u32 = GUARD_ZONE.wrapping_neg();

/// A domain's memory. Addresses are those that the module uses.
///
/// It is unsized only so that safe code cannot swap it with another domain's.
pub struct Memory<Unsized: ?Sized = [()]> {
    space: Arc<Space>,
    map: Keeper,
    /// What has been shown of memory that others can write, since the domain last ran.
    copies: Mutex<Vec<Box<[u8]>>>,
    /// What has been shown of memory that others can unmap, since then.
    held: Vec<Pinned>,
    /// Whether either has anything.
    pub(crate) has_views: AtomicBool,
    /// Set when two coroutines have the guest at once, so that neither can end the other's views.
    pub(crate) is_contested: bool,
    /// Set when this thread has let someone else write the domain at any time, which ends its bias.
    pub(crate) has_new_writer: bool,
    _unsized: Unsized,
}

enum Keeper {
    Alone(Map),
    /// Each of the domain's threads has a `Memory`.
    Common(Arc<FairLock<Map>>),
}

fn page_end(offset: u32) -> u32 {
    offset.next_multiple_of(PAGE_SIZE)
}

fn page_start(offset: u32) -> u32 {
    offset & !(PAGE_SIZE - 1)
}

fn overlap(one: &Range<u32>, other: &Range<u32>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Memory {
    /// Maps the fixed part of a new domain.
    pub(crate) fn new(module: &Module, config: &Config) -> Result<Box<Self>, Error> {
        let map = Map::new(module, config)?;
        let space = map.space.clone();
        let map = if map.has_threads { Keeper::Common(Arc::new(FairLock::new(map))) } else { Keeper::Alone(map) };
        Ok(Self::assemble(space, map))
    }

    /// For another thread of the domain.
    pub(crate) fn sibling(&self) -> Box<Self> {
        let Keeper::Common(map) = &self.map else { unreachable!("only a module with threads has several") };
        Self::assemble(self.space.clone(), Keeper::Common(map.clone()))
    }

    fn assemble(space: Arc<Space>, map: Keeper) -> Box<Self> {
        Box::new(Memory {
            space,
            map,
            copies: Mutex::default(),
            held: Vec::new(),
            has_views: false.into(),
            is_contested: false,
            has_new_writer: false,
            _unsized: [],
        })
    }

    /// Nothing is mapped or unmapped meanwhile, so `body` must not block.
    #[inline]
    pub(crate) fn map<T>(&self, body: impl FnOnce(&Map) -> T) -> T {
        let guard;
        body(match &self.map {
            Keeper::Alone(map) => map,
            Keeper::Common(map) => {
                guard = map.read();
                &guard
            }
        })
    }

    pub(crate) fn map_mut<T>(&mut self, body: impl FnOnce(&mut Map) -> T) -> T {
        match &mut self.map {
            Keeper::Alone(map) => body(map),
            Keeper::Common(map) => body(&mut map.write()),
        }
    }

    /// The domain's first address.
    #[inline]
    pub fn base(&self) -> u64 {
        self.space.base()
    }

    #[inline]
    pub(crate) fn address(&self, offset: u32) -> u64 {
        self.base() + u64::from(offset)
    }

    #[inline]
    pub(crate) fn offset(&self, address: u64) -> Option<u32> {
        self.space.offset(address)
    }

    pub(crate) fn is_writable(&self, offset: u32) -> bool {
        self.map(|map| map.extents.reach(offset..offset.saturating_add(1), Protection::Write) > offset)
    }

    /// Without threads it is safe in a handler whose signal interrupted the module.
    pub(crate) fn set_lazy_code_executable(&self, executable: bool) -> Result<(), Errno> {
        self.map(|map| map.set_lazy_code_executable(executable))
    }
}
