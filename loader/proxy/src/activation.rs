//! A call in progress.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sfi_marshal::description::Described;
use sfi_marshal::{Call, Callback, Words};

use crate::getters::{Moment, Question};
use crate::recipe::Recipe;
use crate::tenant::Stack;

/// While the program is in a callback, its home has this. If that callback never returns, it stays there until the call is
/// taken to have been left.
pub struct Activation {
    /// No other in the process has had it.
    pub number: u64,
    pub name: &'static str,
    pub call: Call<'static>,
    /// The address of the stub's frame.
    pub frame: usize,
    pub stack: Option<Stack>,
    pub callback: Option<Callback<'static>>,
    /// For a call whose result may need replicas.
    pub recipe: Option<Box<Recipe>>,
    /// For a getter's first step: what it is asked, and when.
    pub question: Option<(Question, Moment)>,
    pub has_windows: bool,
    /// Whether the proxy's `Waiting` has it.
    pub is_listed: bool,
    /// How long the library has run, if it has a limit.
    pub spent: Duration,
}

fn next_number() -> u64 {
    /// Each thread takes many at once.
    const BATCH: u64 = 1 << 20;
    static TAKEN: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
    NEXT.with(|next| {
        let number = if next.get().is_multiple_of(BATCH) { TAKEN.fetch_add(1, Relaxed) * BATCH } else { next.get() };
        next.set(number + 1);
        number
    })
}

impl Activation {
    #[cold]
    pub fn new(name: &'static str, call: Call<'static>) -> Box<Self> {
        Box::new(Self {
            number: next_number(),
            name,
            call,
            frame: 0,
            stack: None,
            callback: None,
            recipe: None,
            question: None,
            has_windows: false,
            is_listed: false,
            spent: Duration::ZERO,
        })
    }

    /// Makes one that has ended into another in the same home.
    #[inline]
    pub fn renew(&mut self, name: &'static str, described: &'static Described, words: Words) {
        self.call.renew(name, described, words);
        (self.number, self.name, self.has_windows, self.spent) = (next_number(), name, false, Duration::ZERO);
    }
}
