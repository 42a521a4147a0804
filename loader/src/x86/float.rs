//! x87, MMX and MXCSR state, for a domain that has run into its lazy pages.
//!
//! Rust uses no x87 register on this target, so that state may stay as these functions leave it.

use std::arch::asm;

use super::registers::Results;

const MXCSR_FLAGS: u32 = 0x3f;
const X87_FLAGS: u16 = 0x3f;
const X87_PENDING: u16 = 0x80;

/// The state that outlives a call. The x87 stack is empty between calls.
#[derive(Clone, Copy, Default)]
struct Environment {
    control: u16,
    flags: u16,
    mxcsr: u32,
}

/// What `fnsave` writes and `frstor` reads. `fldenv` reads the part before `stack`.
#[derive(Default)]
#[repr(C)]
struct Image {
    control: u32,
    status: u32,
    tags: u32,
    last_instruction: [u32; 4],
    stack: [[u8; 10]; 8],
}

impl Environment {
    fn current() -> Self {
        let mut now = Self::default();
        // SAFETY: each stores to the field that it is given, and none waits for an exception.
        unsafe {
            asm!("fnstcw [{}]", "fnstsw [{}]", "stmxcsr [{}]", in(reg) &raw mut now.control,
                in(reg) &raw mut now.flags, in(reg) &raw mut now.mxcsr, options(nostack));
        }
        now
    }

    fn modes(self) -> (u16, u32) {
        (self.control, self.mxcsr & !MXCSR_FLAGS)
    }

    fn image(self) -> Image {
        Image {
            control: self.control.into(),
            status: (self.flags & X87_FLAGS).into(),
            tags: 0xffff,
            ..Image::default()
        }
    }

    /// Also empties the stack, and forgets the last instruction's address and operand.
    fn load(self) {
        // SAFETY: the words came from the processor, so they have no reserved bit set.
        unsafe {
            asm!("fninit", "ldmxcsr [{}]", in(reg) &self.mxcsr, options(nostack));
            if self.flags & X87_FLAGS == 0 {
                asm!("fldcw [{}]", in(reg) &self.control, options(nostack));
            } else {
                asm!("fldenv [{}]", in(reg) &self.image(), options(nostack));
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct FloatState {
    host: Environment,
    own: Environment,
    /// Until the domain sets a mode for itself, it follows its caller's, as a linked library would.
    has_own_modes: bool,
}

impl FloatState {
    pub fn has_own_modes(&self) -> bool {
        self.has_own_modes
    }

    /// Puts the domain's state in place of the host's.
    pub fn enter(&mut self) {
        self.host = Environment::current();
        if !self.has_own_modes {
            self.own.control = self.host.control;
            self.own.mxcsr = self.host.mxcsr & !MXCSR_FLAGS | self.own.mxcsr & MXCSR_FLAGS;
        }
        // SAFETY: the x87 registers are free at a call. An empty one keeps its bits, which MMX
        // can read, so each is overwritten; that would raise a pending exception.
        unsafe {
            if self.host.flags & X87_PENDING != 0 {
                asm!("fnclex", options(nostack));
            }
            asm!(".irp n, 0,1,2,3,4,5,6,7", r"pxor mm\n, mm\n", ".endr", options(nostack));
        }
        self.own.load();
    }

    /// After [`enter`](Self::enter), gives the domain a host function's x87 results.
    pub fn push(&self, results: &Results) {
        let count = results.x87_count.min(2) as usize;
        let mut image = self.own.image();
        image.status |= ((8 - count as u32) % 8) << 11;
        image.tags >>= 2 * count;
        for (register, [low, high]) in image.stack.iter_mut().zip(&results.x87[..count]) {
            register[..8].copy_from_slice(&low.to_le_bytes());
            register[8..].copy_from_slice(&high.to_le_bytes()[..2]);
        }
        // SAFETY: it reads `image`. Unlike `fld`, it records no host address. It would raise an
        // exception that the domain left pending, so that is cleared first, and comes back with `image`.
        unsafe { asm!("fnclex", "frstor [{}]", in(reg) &image, options(nostack)) };
    }

    /// Puts the host's state back, and takes as many x87 values as `results` has room for.
    pub fn leave(&mut self, results: &mut [[u64; 2]]) {
        self.own = Environment::current();
        self.has_own_modes = self.own.modes() != self.host.modes();
        if !results.is_empty() {
            let mut image = Image::default();
            // SAFETY: it writes `image`.
            unsafe { asm!("fnsave [{}]", in(reg) &mut image, options(nostack)) };
            for (result, [low @ .., a, b]) in results.iter_mut().zip(image.stack) {
                *result = [u64::from_le_bytes(low), u16::from_le_bytes([a, b]).into()];
            }
        }
        self.host.load();
    }

    /// Does [`enter`](Self::enter)'s work on the context of a domain that has just reached a lazy
    /// page. It cannot have changed this state yet, so what is there is the host's.
    pub fn enter_in(&mut self, context: &mut libc::_libc_fpstate) {
        self.host = Environment { control: context.cwd, flags: context.swd, mxcsr: context.mxcsr };
        (context.swd, context.ftw, context.fop) = (0, 0, 0);
        (context.rip, context.rdp) = (0, 0);
        for register in &mut context._st {
            (register.significand, register.exponent) = ([0; 4], 0);
        }
    }
}
