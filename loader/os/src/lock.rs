//! A lock that costs the usual thread no atomic instruction. It lets one thread at a time into a domain.
//!
//! An atomic exchange costs more than the call that it would guard. So once one thread has locked many times in a row,
//! the lock is *biased* to it, and it uses plain stores. Any other thread first takes the bias away, with a `membarrier`
//! that stands in for the fence that the owner left out.
//!
//! The gate between domains does what [`BiasedLock::lock_biased`] does, in assembly.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};

use crate::barrier;
use crate::watchdog::Holders;

const STREAK_FOR_BIAS: u32 = 256;

/// It is not zero, which the quick ways read as the id of a thread that has none yet.
const UNBIASED: usize = usize::MAX;

/// Low bits of a lock's word, beside its holder's id. The core's `loan` says what they mean.
pub const HAS_BORROWERS: usize = 1;
pub const OWNER_HAS_LEFT: usize = 2;

/// The id of the thread that has a lock, from its word.
pub fn holder(word: usize) -> usize {
    word & !(HAS_BORROWERS | OWNER_HAS_LEFT)
}

/// Whoever locks it gets a word, and unlocks by clearing that.
pub struct BiasedLock {
    /// The id of the thread that has the bias, or `UNBIASED`.
    pub biased_to: AtomicUsize,
    /// That thread while it is inside, which only it writes, and then whoever has locked in the ordinary way.
    pub holders: Holders,
    /// The one thread that can ever have the bias. If it changed, the old one could wake and write its word.
    biased_owner: Cell<usize>,
    /// The last thread to lock, and how often in a row.
    streak: Cell<(usize, u32)>,
}

impl Default for BiasedLock {
    fn default() -> Self {
        let (holders, biased_owner, streak) = Default::default();
        Self { biased_to: AtomicUsize::new(UNBIASED), holders, biased_owner, streak }
    }
}

impl BiasedLock {
    #[inline(always)]
    pub fn biased_word(&self) -> &AtomicUsize {
        &self.holders[0]
    }

    /// None unless the thread with this id has the bias, and is not inside already.
    #[inline(always)]
    pub fn lock_biased(&self, id: usize) -> Option<&AtomicUsize> {
        let word = self.biased_word();
        if self.biased_to.load(Relaxed) == id && word.load(Relaxed) == 0 {
            word.store(id, Relaxed);
            compiler_fence(SeqCst);
            if self.biased_to.load(Acquire) == id {
                return Some(word);
            }
            word.store(0, Release);
        }
        None
    }

    /// For a lock that is never to be biased.
    pub fn lock_plainly(&self, id: usize) -> Option<&AtomicUsize> {
        self.holders[1].compare_exchange(0, id, Acquire, Relaxed).ok().map(|_| &self.holders[1])
    }

    /// None if anyone is inside.
    pub fn lock(&self, id: usize) -> Option<&AtomicUsize> {
        let plain = self.lock_plainly(id)?;
        let word = if !self.revoke_bias(id) || self.biased_word().load(Acquire) != 0 {
            None
        } else if self.earns_bias(id) {
            self.biased_owner.set(id);
            self.biased_word().store(id, Relaxed);
            self.biased_to.store(id, Release);
            Some(self.biased_word())
        } else {
            return Some(plain);
        };
        plain.store(0, Release);
        word
    }

    /// Takes the bias from any other thread. False if the kernel refuses the barrier.
    fn revoke_bias(&self, id: usize) -> bool {
        let owner = self.biased_to.load(Relaxed);
        if owner == UNBIASED || owner == id {
            return true;
        }
        self.biased_to.store(UNBIASED, SeqCst);
        let is_revoked = barrier::on_all_threads();
        if !is_revoked {
            self.biased_to.store(owner, SeqCst);
        }
        is_revoked
    }

    fn earns_bias(&self, id: usize) -> bool {
        let (last, count) = self.streak.get();
        let count = if last == id { count + 1 } else { 1 };
        self.streak.set((id, count % STREAK_FOR_BIAS));
        let may_own = [0, id].contains(&self.biased_owner.get());
        self.biased_to.load(Relaxed) == id || count == STREAK_FOR_BIAS && may_own && barrier::on_all_threads()
    }
}
