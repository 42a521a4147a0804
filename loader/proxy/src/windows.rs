//! Large buffers, which are copied only as far as the library touches them.
//!
//! A program may offer all of a mapped file to each call, of which the library takes a few bytes. So such a buffer is
//! *lent* a *window*: an arena whose first pages are open, and stay so from call to call. As much as the library is expected
//! to take is copied in so that it ends where those pages do. If the library goes further it faults, and more is opened.
//! The library sees the true length and the true bytes either way, and a call that was foreseen makes no system call.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{Error, Memory, Pager};
use sfi_marshal::Reading;
use sfi_verifier::layout::PAGE_SIZE;

use crate::program;

/// A smaller buffer is copied whole, into the block that a domain keeps for that.
const LARGEST_PLAIN: usize = 24 << 10;
/// Less than this is not worth saving.
const LEAST_COPY: usize = 8 << 10;
const LEAST_STEP: u32 = 64 << 10;
/// At most this much is copied before the library asks for it, and twice this stays open.
const MOST_AHEAD: usize = 16 << 20;
/// Two of these leave the heap its own area.
const LARGEST: usize = 1200 << 20;
/// Each takes much of the domain's address space, and a call may have any number of rows.
const MOST_WINDOWS: usize = 8;
/// A copy is aligned as its original is, up to this.
const CACHE_LINE: u32 = 64;

const ZEROS_SIZE: usize = 1 << 20;

/// They are never written, so they take no memory.
fn zeros() -> &'static [u8] {
    static ZEROS: OnceBox<Vec<u8>> = OnceBox::new();
    ZEROS.get_or_init(|| Box::new(vec![0; ZEROS_SIZE]))
}

struct Loan {
    activation: u64,
    /// None for output.
    original: Option<u64>,
    copy: u32,
    size: usize,
    /// While its call is in a callback the program may leave by `longjmp`, and free the buffer.
    is_running: bool,
}

struct Window {
    pages: Range<u32>,
    open_end: u32,
    loan: Option<Loan>,
}

#[derive(Default)]
pub struct Windows {
    all: Mutex<Vec<Window>>,
    /// How much input recent calls have taken.
    expected: AtomicUsize,
}

impl Window {
    /// `is_in_use` says that another of the library's threads may be touching the pages.
    fn open_up_to(&mut self, memory: &Memory, end: u32, is_in_use: bool) -> Result<(), Error> {
        while self.open_end < end {
            let (start, wanted) = (self.open_end, ((end - self.open_end) as usize).min(MOST_AHEAD));
            let open =
                |content: &[u8]| memory.map(|map| map.open_pages(start, content, is_in_use)).map(|()| content.len());
            let opened = match self.loan {
                Some(Loan { original: Some(original), copy, size, .. }) => {
                    let done = (start - copy) as usize;
                    let left = (size - done).min(wanted);
                    program::with_bytes(original + done as u64, left, |bytes| match bytes.len() / PAGE_SIZE as usize {
                        0 => open(&[bytes, &[0; PAGE_SIZE as usize][left..]].concat()),
                        pages => open(&bytes[..pages * PAGE_SIZE as usize]),
                    })
                }
                _ => open(&zeros()[..wanted.min(ZEROS_SIZE)]),
            };
            self.open_end += opened? as u32;
        }
        Ok(())
    }
}

impl Windows {
    /// A call that has taken all that it was offered gives no reason to expect less.
    pub fn note_progress(&self, size: usize, offered: usize) {
        let before = self.expected.load(Relaxed);
        self.expected.store(size.max(if size < offered { before / 4 * 3 } else { before }), Relaxed);
    }

    /// Gives the address of the copy, or None if it is too small for a window, or none is left.
    #[inline]
    pub fn lend(
        self: &Arc<Self>,
        memory: &mut Memory,
        activation: u64,
        buffer: (u64, usize),
        reading: Reading,
    ) -> Result<Option<u64>, Error> {
        if buffer.1 > LARGEST_PLAIN { self.lend_window(memory, activation, buffer, reading) } else { Ok(None) }
    }

    fn lend_window(
        self: &Arc<Self>,
        memory: &mut Memory,
        activation: u64,
        (original, size): (u64, usize),
        reading: Reading,
    ) -> Result<Option<u64>, Error> {
        let ahead = match reading {
            Reading::Start => (self.expected.load(Relaxed) / 2 * 3).clamp(LEAST_COPY, MOST_AHEAD),
            Reading::All => MOST_AHEAD,
            Reading::Nothing => LEAST_STEP as usize,
        };
        let mut all = locked(&self.all);
        let Some(index) = self.free_window(&mut all, memory, size)? else { return Ok(None) };
        let (window, mut ahead) = (&mut all[index], ahead.min(size) as u32);
        window.open_up_to(memory, window.pages.start + (ahead + 2 * CACHE_LINE).next_multiple_of(PAGE_SIZE), false)?;
        if reading == Reading::Nothing {
            ahead = (window.open_end - window.pages.start - 2 * CACHE_LINE).min(size.min(LARGEST) as u32);
        }
        let copy =
            (window.open_end - ahead - 2 * CACHE_LINE).next_multiple_of(CACHE_LINE) + original as u32 % CACHE_LINE;
        let original = Some(original).filter(|_| reading != Reading::Nothing);
        let first = size.min((window.open_end - copy) as usize);
        window.loan = Some(Loan { activation, original, copy, size, is_running: true });
        drop(all);
        let copy = memory.base() + u64::from(copy);
        original.map_or(Ok(()), |it| program::with_bytes(it, first, |bytes| memory.write(copy, bytes)))?;
        Ok(Some(copy))
    }

    /// One that is smaller than the buffer still serves a library that stops in time.
    fn free_window(
        self: &Arc<Self>,
        all: &mut Vec<Window>,
        memory: &mut Memory,
        size: usize,
    ) -> Result<Option<usize>, Error> {
        let mut wanted = size.saturating_add(2 * MOST_AHEAD).min(LARGEST);
        if let Some(index) = all.iter().position(|it| it.loan.is_none() && it.pages.len() >= wanted) {
            return Ok(Some(index));
        }
        for outgrown in all.extract_if(.., |it| it.loan.is_none()) {
            memory.map_mut(|map| map.remove_arena(&outgrown.pages))?;
        }
        memory.map_mut(|map| map.set_pager(self.clone()));
        wanted = wanted.next_power_of_two().min(LARGEST);
        while wanted > 2 * MOST_AHEAD && all.len() < MOST_WINDOWS {
            if let Some(pages) = memory.map_mut(|map| map.add_arena(wanted)) {
                all.push(Window { open_end: pages.start, pages, loan: None });
                return Ok(Some(all.len() - 1));
            }
            wanted /= 2;
        }
        Ok(None)
    }

    pub fn set_running(&self, activation: u64, is_running: bool) {
        let mut all = locked(&self.all);
        let loans = all.iter_mut().filter_map(|window| window.loan.as_mut());
        loans.filter(|loan| loan.activation == activation).for_each(|loan| loan.is_running = is_running);
    }

    pub fn take_back(&self, memory: &mut Memory, activation: u64) -> Result<(), Error> {
        for window in locked(&self.all).iter_mut() {
            if window.loan.take_if(|loan| loan.activation == activation).is_some()
                && (window.open_end - window.pages.start) as usize > 2 * MOST_AHEAD
            {
                let kept_end = window.pages.start + MOST_AHEAD as u32 + PAGE_SIZE;
                memory.map_mut(|map| map.close_pages(kept_end..window.open_end, None))?;
                window.open_end = kept_end;
            }
        }
        Ok(())
    }

    /// For a domain that has been reset.
    pub fn forget(&self) {
        locked(&self.all).clear();
    }
}

impl Pager for Windows {
    fn on_fault(&self, memory: &mut Memory, offset: u32) -> bool {
        self.on_access(memory, offset..offset.saturating_add(1))
    }

    /// Each step doubles what the buffer has, so the faults are few and at most half of the copying is wasted.
    fn on_access(&self, memory: &Memory, bytes: Range<u32>) -> bool {
        let mut all = locked(&self.all);
        let Some(window) = all.iter_mut().find(|window| window.pages.contains(&bytes.start)) else { return false };
        let Some(Loan { copy, size, is_running: true, .. }) = window.loan else { return false };
        let page_end = |offset: u64| offset.next_multiple_of(PAGE_SIZE.into()).min(window.pages.end.into()) as u32;
        let (last, needed) = (page_end(u64::from(copy) + size.min(LARGEST) as u64), page_end(bytes.end.into()));
        if needed <= window.open_end {
            // Another thread has just opened them.
            return memory.has_threads();
        }
        let doubled = page_end(u64::from(window.open_end) + u64::from((window.open_end - copy).max(LEAST_STEP)));
        bytes.end <= last && window.open_up_to(memory, doubled.max(needed).min(last), true).is_ok()
    }
}
