//! What a thread has besides its general registers, while its module's signal handler runs.
//! It stays with the host, so no module can hand the processor state of its own making.

use std::mem::MaybeUninit;
use std::ptr;

use crate::arch::frames::{SyscallFrame, XSAVE_SIZE};
use crate::arch::private::PrivateWords;

const DIRECTION_FLAG: u64 = 1 << 10;
/// The offset of the byte whose low bit says that the x87 state is not the initial one.
const X87_IN_USE: usize = 512;

type SaveArea = MaybeUninit<[u8; XSAVE_SIZE as usize]>;

pub struct Interrupted {
    flags: u64,
    vectors: SaveArea,
    words: Option<PrivateWords>,
}

/// All that the system call gate has saved of a module, and will load again.
pub struct Saved<'a> {
    pub frame: &'a mut SyscallFrame,
    vectors: &'a mut SaveArea,
    pub words: Option<PrivateWords>,
}

impl<'a> Saved<'a> {
    /// # Safety
    ///
    /// The gate must have made `frame`, and below it the area that `xsave` fills.
    pub unsafe fn new(frame: &'a mut SyscallFrame, has_threads: bool) -> Self {
        let area = (ptr::from_mut(frame).addr() - XSAVE_SIZE as usize) & !63;
        // SAFETY: the caller vouches that the gate made the frame, and the gate puts the area there.
        let vectors = unsafe { &mut *ptr::with_exposed_provenance_mut(area) };
        Self { frame, vectors, words: has_threads.then(PrivateWords::save) }
    }

    /// For a domain whose lazy pages are shut, so that the x87 state is still the host's. They may open before it is loaded again.
    pub fn scrub_x87(&mut self) {
        // SAFETY: the area starts with what `fxsave` writes. The gate has filled its header, and that part too if it is in use.
        unsafe {
            if *self.vectors.as_ptr().cast::<u8>().add(X87_IN_USE) & 1 != 0 {
                super::float::scrub_x87(&mut *self.vectors.as_mut_ptr().cast());
            }
        }
    }

    /// Leaves what a function expects: the direction flag clear, and the x87 stack empty.
    pub fn set_aside(&mut self) -> Box<Interrupted> {
        let state = Box::new(Interrupted { flags: self.frame.flags, vectors: *self.vectors, words: self.words });
        self.frame.flags &= !DIRECTION_FLAG;
        // SAFETY: the byte is in the area's header, which the gate has filled.
        unsafe { *self.vectors.as_mut_ptr().cast::<u8>().add(X87_IN_USE) &= !1 };
        state
    }

    pub fn put_back(&mut self, state: &Interrupted) {
        (self.frame.flags, *self.vectors) = (state.flags, state.vectors);
        self.words.iter_mut().zip(&state.words).for_each(|(words, old)| words.take_spill_from(old));
    }
}
