//! A thread's alternate stack for signal handlers.

use libc::{MINSIGSTKSZ, SS_DISABLE, SS_ONSTACK};
use rustix::io::Errno;

const SS_AUTODISARM: u32 = 1 << 31;

/// Its size is zero if there is none.
#[derive(Clone, Copy, Default)]
pub struct SignalStack {
    start: u64,
    size: u64,
    /// Whether there is none while a handler runs.
    disarms: bool,
}

impl SignalStack {
    fn is_in_use(self, stack_pointer: u64) -> bool {
        !self.disarms && (1..=self.size).contains(&stack_pointer.wrapping_sub(self.start))
    }

    /// As a `stack_t`.
    pub fn describe(self, stack_pointer: u64) -> [u64; 3] {
        let state = match self.size {
            0 => SS_DISABLE,
            _ if self.is_in_use(stack_pointer) => SS_ONSTACK,
            _ => 0,
        };
        [self.start, (state as u32 | if self.disarms { SS_AUTODISARM } else { 0 }).into(), self.size]
    }

    pub fn set(&mut self, [start, flags, size]: [u64; 3], stack_pointer: u64) -> Result<(), Errno> {
        let disarms = flags as u32 & SS_AUTODISARM != 0;
        *self = match (flags as u32 & !SS_AUTODISARM) as i32 {
            _ if self.is_in_use(stack_pointer) => return Err(Errno::PERM),
            SS_DISABLE => Self { start: 0, size: 0, disarms },
            0 | SS_ONSTACK if size < MINSIGSTKSZ as u64 => return Err(Errno::NOMEM),
            0 | SS_ONSTACK => Self { start, size, disarms },
            _ => return Err(Errno::INVAL),
        };
        Ok(())
    }

    /// Where a handler that asks for this stack starts, unless it stays where the thread is.
    pub fn top(self, stack_pointer: u64) -> Option<u64> {
        (self.size != 0 && !self.is_in_use(stack_pointer)).then(|| self.start.wrapping_add(self.size))
    }

    /// Whether a frame would run off the end of this stack.
    pub fn overflows(self, stack_pointer: u64, frame: u64) -> bool {
        self.is_in_use(stack_pointer) && !self.is_in_use(frame)
    }

    pub fn note_handler(&mut self) {
        if self.disarms {
            *self = Self::default();
        }
    }
}
