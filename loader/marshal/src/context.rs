//! What lasts for as long as one of the library's objects.
//!
//! A call has the *context* of the first object among its arguments. With none, it has a new one if it may make an
//! object, which then takes that over, and otherwise the connection's own. Any other new object starts with the call's notes and slots.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use sfi_module::Error;
use sfi_os::sync::cancellation::HashMap;
use sfi_os::sync::{Mutex, MutexGuard, locked};

use crate::description::Names;
use crate::scratch::Lasting;
use crate::tables::{Tables, damaged};
use crate::words::Words;

pub type SharedContext = Arc<Context>;

/// Bytes of the caller's that have a counterpart in the callee.
#[derive(Clone, Copy, Default)]
pub struct Copied {
    pub original: u64,
    pub copy: u64,
    pub size: usize,
}

impl Copied {
    /// How far into the copy `pointer` is. It may be at the end.
    pub fn distance(&self, pointer: u64) -> Option<usize> {
        Some(pointer.wrapping_sub(self.copy) as usize).filter(|&distance| distance <= self.size)
    }

    /// The caller's counterpart of `pointer`, if the copy has this many bytes on each side of it.
    pub fn original_of(&self, pointer: u64, before: usize, after: usize) -> Option<u64> {
        let distance =
            self.distance(pointer).filter(|&distance| before <= distance && after <= self.size - distance)?;
        Some(self.original.wrapping_add(distance as u64))
    }
}

/// Something of the caller's that the callee has a lasting copy of.
#[derive(Default)]
pub struct KeptCopy {
    pub slot: Option<usize>,
    pub room: Lasting,
    pub copies: Vec<Copied>,
    pub again: Option<Again>,
}

/// How it was first passed, for the calls that copy it again.
#[derive(Clone)]
pub struct Again {
    pub function: Arc<str>,
    /// Its rule's place among that function's pointers.
    pub index: usize,
    pub words: Words,
}

/// A block that the caller has been given to write in.
pub struct Room {
    pub slot: usize,
    /// It has no copy if only the caller ever uses it.
    pub place: Copied,
    pub capacity: usize,
}

/// Copies in the caller's memory of what the callee owns.
#[derive(Default)]
pub struct ResultCopies {
    /// Those without pointers, by the original's address: the block and its size. They change as the original does.
    pub flat: HashMap<u64, (u64, usize)>,
    /// The rest, by their content. A pointer that the caller may follow is never overwritten.
    pub linked: HashMap<(Vec<u8>, Vec<usize>), u64>,
    /// Those that have been replaced, and that the caller may still be reading.
    pub outgrown: Vec<u64>,
    pub total_size: usize,
}

impl ResultCopies {
    pub fn count(&self) -> usize {
        self.flat.len() + self.linked.len()
    }

    pub fn blocks(&self) -> impl Iterator<Item = u64> {
        self.flat.values().map(|&(block, _)| block).chain(self.linked.values().chain(&self.outgrown).copied())
    }
}

/// What a context has to free when it ends.
#[derive(Default)]
pub struct Held {
    pub(crate) kept: Vec<KeptCopy>,
    pub(crate) results: ResultCopies,
    /// Those that the caller goes on reading, each with the functions that change its original.
    pub(crate) followed: Vec<(Copied, Names)>,
    pub(crate) rooms: Vec<Room>,
    /// Results that the caller owns, and that the callee is still writing. Each has the function that frees the original.
    pub(crate) growing: Vec<(Copied, String)>,
    /// What the caller has [granted](crate::Caller::grant).
    pub(crate) grants: Vec<u64>,
}

/// Nearly every call uses its notes and slots, so those need no lock.
pub struct Context {
    notes: Box<[AtomicI64]>,
    /// The caller's own pointers.
    slots: Box<[AtomicU64]>,
    /// Within its connection, only the contexts that are made from one another have the same.
    pub(crate) family: u64,
    held: Mutex<Held>,
}

impl Context {
    pub(crate) fn new(tables: &Tables, family: u64) -> SharedContext {
        let notes = tables.notes.iter().map(|&note| note.into()).collect();
        let slots = (0..tables.slots).map(|_| 0.into()).collect();
        Arc::new(Self { notes, slots, family, held: Mutex::default() })
    }

    pub(crate) fn inherited(&self) -> SharedContext {
        let notes = self.notes.iter().map(|note| note.load(Relaxed).into()).collect();
        let slots = self.slots.iter().map(|slot| slot.load(Relaxed).into()).collect();
        Arc::new(Self { notes, slots, family: self.family, held: Mutex::default() })
    }

    pub(crate) fn held(&self) -> MutexGuard<'_, Held> {
        locked(&self.held)
    }

    /// Empties its slots too.
    pub(crate) fn end(&self) -> Held {
        self.slots.iter().for_each(|slot| slot.store(0, Relaxed));
        std::mem::take(&mut *self.held())
    }

    #[inline]
    pub(crate) fn note(&self, note: usize) -> Option<i64> {
        self.notes.get(note).map(|note| note.load(Relaxed))
    }

    /// Says whether that has changed it.
    #[inline]
    pub(crate) fn set_note(&self, note: usize, value: i64) -> Result<bool, Error> {
        let note = self.notes.get(note).ok_or_else(damaged)?;
        let is_new = note.load(Relaxed) != value;
        note.store(value, Relaxed);
        Ok(is_new)
    }

    #[inline]
    pub fn slot(&self, slot: usize) -> u64 {
        self.slots.get(slot).map_or(0, |slot| slot.load(Relaxed))
    }

    #[inline]
    pub(crate) fn set_slot(&self, slot: usize, value: u64) -> Result<(), Error> {
        self.slots.get(slot).map(|slot| slot.store(value, Relaxed)).ok_or_else(damaged)
    }

    pub(crate) fn clear(&self, slot: usize) -> Result<(), Error> {
        for kept in self.held().kept.iter_mut().filter(|kept| kept.slot == Some(slot)) {
            (kept.copies, kept.again) = (Vec::new(), None);
        }
        self.set_slot(slot, 0)
    }
}
