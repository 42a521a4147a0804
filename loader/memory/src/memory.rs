//! One thread's way into a domain's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::io::Errno;
use sfi_module::{DomainAddress, Error, LoadedModule, Offset};
use sfi_os::sync::{FairLock, Mutex};

use crate::code::Code;
use crate::extents::Protection;
use crate::map::{Map, MapOptions};
use crate::pinned::Pinned;
use crate::space::Space;

/// A domain's memory. Addresses are those that the module uses.
///
/// It is unsized only so that safe code cannot swap it with another domain's.
pub struct Memory<Unsized: ?Sized = [()]> {
    pub(crate) space: Arc<Space>,
    pub(crate) map: Keeper,
    /// What has been shown of memory that others can write, since the domain last ran.
    pub(crate) copies: Mutex<Vec<Box<[u8]>>>,
    /// What has been shown of memory that others can unmap, since then.
    pub(crate) held: Vec<Pinned>,
    /// What the system call in progress is using of arenas.
    pub(crate) in_kernel: Mutex<Vec<Pinned>>,
    /// Whether any of those has anything.
    #[doc(hidden)]
    pub has_views: AtomicBool,
    /// Set when two coroutines have the domain at once, so that neither can end the other's views.
    #[doc(hidden)]
    pub is_contested: bool,
    /// Set when this thread has let someone else write the domain at any time, which ends its bias.
    #[doc(hidden)]
    pub has_new_writer: bool,
    _unsized: Unsized,
}

#[expect(clippy::large_enum_variant, reason = "a box would add a load to each check of a range")]
pub(crate) enum Keeper {
    Alone(Map),
    /// Each of the domain's threads has a `Memory`.
    Common(Arc<FairLock<Map>>),
}

impl Memory {
    /// Maps the fixed part of a new domain.
    #[doc(hidden)]
    pub fn new(module: &LoadedModule, code: Arc<Code>, options: MapOptions) -> Result<Box<Self>, Error> {
        let map = Map::new(module, code, options)?;
        let space = map.space.clone();
        let map = if map.has_threads { Keeper::Common(Arc::new(FairLock::new(map))) } else { Keeper::Alone(map) };
        Ok(Self::assemble(space, map))
    }

    /// For another thread of the domain.
    #[doc(hidden)]
    pub fn sibling(&self) -> Box<Self> {
        let Keeper::Common(map) = &self.map else { unreachable!("only a module with threads has several") };
        Self::assemble(self.space.clone(), Keeper::Common(map.clone()))
    }

    fn assemble(space: Arc<Space>, map: Keeper) -> Box<Self> {
        Box::new(Memory {
            space,
            map,
            copies: Mutex::default(),
            held: Vec::new(),
            in_kernel: Mutex::default(),
            has_views: false.into(),
            is_contested: false,
            has_new_writer: false,
            _unsized: [],
        })
    }

    /// Nothing is mapped or unmapped meanwhile, so `body` must not block.
    #[inline]
    #[doc(hidden)]
    pub fn map<T>(&self, body: impl FnOnce(&Map) -> T) -> T {
        let guard;
        body(match &self.map {
            Keeper::Alone(map) => map,
            Keeper::Common(map) => {
                guard = map.read();
                &guard
            }
        })
    }

    #[doc(hidden)]
    pub fn map_mut<T>(&mut self, body: impl FnOnce(&mut Map) -> T) -> T {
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

    #[doc(hidden)]
    #[inline]
    pub fn address(&self, offset: Offset) -> DomainAddress {
        DomainAddress::base_of(self.base()).at(offset)
    }

    /// Where a guard would take a word to point.
    #[doc(hidden)]
    #[inline]
    pub fn confine(&self, word: u64) -> DomainAddress {
        self.address(Offset::truncating(word))
    }

    #[inline]
    #[doc(hidden)]
    pub fn offset(&self, address: u64) -> Option<Offset> {
        self.space.offset(address).map(Offset)
    }

    #[doc(hidden)]
    pub fn is_writable(&self, Offset(offset): Offset) -> bool {
        self.map(|map| map.extents.reach(offset..offset.saturating_add(1), Protection::Write) > offset)
    }

    /// Without threads it is safe in a handler whose signal interrupted the module.
    #[doc(hidden)]
    pub fn set_lazy_code_executable(&self, executable: bool) -> Result<(), Errno> {
        self.map(|map| map.set_lazy_code_executable(executable))
    }
}
