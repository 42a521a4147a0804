//! The answers of getters, which some programs ask for again with each pixel.
//!
//! An answer has passed its checks once, and is given again until anything else happens in its home. It has a
//! *transcript* of what its call read and wrote of the program's memory. If the same is there to read, the same is written.
//! Any call that leaves no answer counts as something that has happened, so no block in a transcript has been freed since.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxBuildHasher;
use sfi_marshal::REGISTER_WORDS;
use sfi_marshal::description::Described;

use crate::program;

const MOST_ANSWERS: usize = 64;
/// Of one transcript.
const MOST_BYTES: usize = 4096;

/// Each address, and the bytes there.
#[derive(Default)]
pub struct Transcript {
    reads: Vec<(u64, Box<[u8]>)>,
    writes: Vec<(u64, Box<[u8]>)>,
    size: usize,
    is_spoilt: bool,
}

impl Transcript {
    /// For a call that does more than can be replayed, such as to allocate.
    pub fn spoil(&mut self) {
        self.is_spoilt = true;
    }

    pub fn is_whole(&self) -> bool {
        !self.is_spoilt
    }

    /// For bytes that have just been read or written.
    pub fn add(&mut self, address: u64, size: usize, is_write: bool) {
        self.size = self.size.saturating_add(size);
        // A replay does all its reading first.
        self.is_spoilt |= self.size > MOST_BYTES || !is_write && !self.writes.is_empty();
        if !self.is_spoilt {
            let list = if is_write { &mut self.writes } else { &mut self.reads };
            list.push((address, program::with_bytes(address, size, |bytes| bytes.into())));
        }
    }

    /// Says whether it could. An address that came from an earlier read is used only if that has matched.
    #[inline]
    fn replay(&self) -> bool {
        let is_same = self.reads.iter().all(|(at, bytes)| program::with_bytes(*at, bytes.len(), |now| *now == **bytes));
        for (at, bytes) in self.writes.iter().filter(|_| is_same) {
            program::with_bytes_mut(*at, bytes.len(), |place| place.copy_from_slice(bytes));
        }
        is_same
    }
}

/// Counts what has happened in one home. A program that moves an object between threads puts its calls in order itself.
#[derive(Default)]
pub struct Changes(AtomicU64);

impl Changes {
    #[inline]
    pub fn note(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    /// For the start of a call.
    #[inline]
    pub fn so_far(&'static self) -> Moment {
        Moment { changes: self, count: self.0.load(Relaxed) }
    }
}

#[derive(Clone, Copy)]
pub struct Moment {
    changes: &'static Changes,
    count: u64,
}

impl Moment {
    #[inline]
    fn is_now(self) -> bool {
        self.changes.0.load(Relaxed) == self.count
    }
}

/// A function, by the address of its description, and its arguments.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Question(usize, [u64; REGISTER_WORDS]);

struct Answer {
    question: Question,
    since: Moment,
    transcript: Transcript,
    result: u64,
}

thread_local! {
    /// Each question has a pair of places, so that two which take turns do not push each other out.
    static ANSWERS: RefCell<Vec<[Option<Answer>; 2]>> = const { RefCell::new(Vec::new()) };
}

impl Question {
    /// None unless the function is a getter.
    #[inline]
    pub fn new(described: &Described, words: &[u64]) -> Option<Self> {
        Some(Self(std::ptr::from_ref(described).addr(), *words.first_chunk().filter(|_| described.is_getter)?))
    }

    fn place(&self) -> usize {
        std::hash::BuildHasher::hash_one(&FxBuildHasher, self) as usize % (MOST_ANSWERS / 2)
    }

    /// Gives the result, having written any output. A thread that is ending knows none.
    #[inline]
    pub fn answer_again(&self) -> Option<u64> {
        let is_it = |it: &&Answer| it.question == *self && it.since.is_now() && it.transcript.replay();
        ANSWERS.try_with(|all| Some(all.borrow().get(self.place())?.iter().flatten().find(is_it)?.result)).ok()?
    }

    /// `since` is when its call began.
    pub fn remember(self, since: Moment, transcript: Transcript, result: u64) {
        let _ = ANSWERS.try_with(|all| {
            let mut all = all.borrow_mut();
            all.resize_with(MOST_ANSWERS / 2, Default::default);
            let [latest, earlier] = &mut all[self.place()];
            *earlier = latest.replace(Answer { question: self, since, transcript, result });
        });
    }
}
