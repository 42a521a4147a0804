//! The stack on which a thread's signal handlers run.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// The host's own handlers run on it too.
const SIZE: usize = 256 << 10;
const SMALLEST: usize = 64 << 10;
const GUARD: usize = 64 << 10;

/// One thread's. All zeros is one that has not been looked at.
pub struct AlternateStack {
    /// The start and the size of the one that was last seen.
    place: Cell<(usize, usize)>,
    /// The mapping that the loader made for it, if it had to.
    mapping: Cell<*mut c_void>,
}

impl AlternateStack {
    #[inline]
    pub fn contains(&self, address: usize) -> bool {
        let (start, size) = self.place.get();
        address.wrapping_sub(start) < size
    }

    /// Gives the thread one, unless it has one that is large enough and apart from its own stack.
    pub fn ensure(&self, is_on_own_stack: impl Fn(usize) -> bool) -> io::Result<()> {
        let mut stack = swap(None)?;
        // A handler that runs within the thread's own stack would pass for ordinary code.
        let is_unfit = stack.ss_flags != 0 || stack.ss_size < SMALLEST || is_on_own_stack(stack.ss_sp.addr());
        if stack.ss_flags & libc::SS_ONSTACK == 0 && is_unfit {
            if self.mapping.get().is_null() {
                let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
                // SAFETY: a new mapping, whose lowest pages become its guard.
                unsafe {
                    self.mapping.set(mm::mmap_anonymous(ptr::null_mut(), GUARD + SIZE, access, flags)?);
                    mm::mprotect(self.mapping.get(), GUARD, MprotectFlags::empty())?;
                }
            }
            stack = libc::stack_t { ss_sp: self.mapping.get().wrapping_byte_add(GUARD), ss_flags: 0, ss_size: SIZE };
            swap(Some(&stack))?;
        }
        self.place.set((stack.ss_sp.addr(), stack.ss_size));
        Ok(())
    }

    /// For the end of the thread.
    pub fn release(&self) {
        let mapping = self.mapping.replace(ptr::null_mut());
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        if !mapping.is_null() && swap(Some(&none)).is_ok() {
            // SAFETY: the mapping is ours, and no longer the signal stack.
            let _ = unsafe { mm::munmap(mapping, GUARD + SIZE) };
        }
    }
}

fn swap(new: Option<&libc::stack_t>) -> io::Result<libc::stack_t> {
    let mut old = MaybeUninit::uninit();
    // SAFETY: a stack that is installed stays mapped until it is taken out again.
    unsafe {
        match libc::sigaltstack(new.map_or(ptr::null(), ptr::from_ref), old.as_mut_ptr()) {
            0 => Ok(old.assume_init()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
