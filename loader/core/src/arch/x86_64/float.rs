//! x87, MMX and MXCSR state, for a domain that has run into its lazy pages.
//!
//! Rust uses no x87 register on this target, so that state may stay as these functions leave it.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use once_cell::race::OnceBool;

use crate::arch::registers::Results;

const MXCSR_FLAGS: u32 = 0x3f;
const X87_FLAGS: u16 = 0x3f;
const X87_PENDING: u16 = 0x80;
const X87_FIRST_CONTROL: u16 = 0x37f;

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
    /// In place: a copy would load all three at once, and so wait for the stores to finish.
    fn read(&mut self) {
        // SAFETY: each stores to the field that it is given, and none waits for an exception.
        unsafe {
            asm!("fnstcw [{}]", "fnstsw [{}]", "stmxcsr [{}]", in(reg) &raw mut self.control,
                in(reg) &raw mut self.flags, in(reg) &raw mut self.mxcsr, options(nostack));
        }
    }

    fn modes(&self) -> (u16, u32) {
        (self.control, self.mxcsr & !MXCSR_FLAGS)
    }

    fn has_initial_x87(&self) -> bool {
        self.control == X87_FIRST_CONTROL && self.flags & X87_FLAGS == 0
    }

    fn load_mxcsr(&self) {
        // SAFETY: the word came from the processor, so it has no reserved bit set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &self.mxcsr, options(nostack)) };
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
        self.load_mxcsr();
        // SAFETY: the words came from the processor, so they have no reserved bit set.
        unsafe {
            asm!("fninit", options(nostack));
            if self.flags & X87_FLAGS == 0 {
                asm!("fldcw [{}]", in(reg) &self.control, options(nostack));
            } else {
                asm!("fldenv [{}]", in(reg) &self.image(), options(nostack));
            }
        }
    }
}

/// The processor's own record of whether the x87 state is the initial one, in which every register and
/// address is zero. Asking takes a seventh of the time of `fninit`.
#[derive(Clone, Copy)]
struct UseRecord(());

impl UseRecord {
    fn find() -> Option<Self> {
        const XGETBV1: u32 = 1 << 2;
        static EXISTS: OnceBool = OnceBool::new();
        EXISTS.get_or_init(|| __cpuid_count(0xd, 1).eax & XGETBV1 != 0).then_some(Self(()))
    }

    fn is_clean(self) -> bool {
        let in_use: u32;
        // SAFETY: `find` saw that the processor has this register.
        unsafe { asm!("xgetbv", in("ecx") 1, out("eax") in_use, out("edx") _, options(nostack, preserves_flags)) };
        in_use & 1 == 0
    }

    /// `fninit` would count as a use, and keep the registers' bits.
    fn clean(self) {
        #[repr(align(64))]
        struct Area(#[expect(dead_code, reason = "the processor reads it")] [u8; 576]);
        static EMPTY: Area = Area([0; _]);
        if !self.is_clean() {
            // SAFETY: the x87 registers are free at a call, and the mask names nothing else.
            unsafe { asm!("xrstor64 [{}]", in(reg) &EMPTY, in("eax") 1, in("edx") 0, options(nostack)) };
        }
    }
}

#[derive(Clone, Default)]
pub struct FloatState {
    host: Environment,
    own: Environment,
    /// Until the domain sets a mode for itself, it follows its caller's, as a linked library would.
    has_own_modes: bool,
    /// Whether it meanwhile has its caller's SSE exception flags too. Reading them after a change can take 50 ns.
    shares_flags: bool,
    record: Option<UseRecord>,
}

impl FloatState {
    /// With threads, every crossing swaps the state, though few use it. Without, those that swap it mostly do.
    pub fn new(has_threads: bool) -> Self {
        Self { shares_flags: has_threads, record: has_threads.then(UseRecord::find).flatten(), ..Self::default() }
    }

    pub fn has_own_modes(&self) -> bool {
        self.has_own_modes
    }

    /// Puts the domain's state in place of the host's.
    pub fn enter(&mut self) {
        self.host.read();
        if !self.has_own_modes {
            self.own.control = self.host.control;
            let flags = if self.shares_flags { self.host.mxcsr } else { self.own.mxcsr };
            self.own.mxcsr = self.host.mxcsr & !MXCSR_FLAGS | flags & MXCSR_FLAGS;
        }
        if let Some(record) = self.record.filter(|_| self.own.has_initial_x87()) {
            record.clean();
            return self.own.load_mxcsr();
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
        self.own.read();
        self.has_own_modes = self.own.modes() != self.host.modes();
        if self.shares_flags && !self.has_own_modes {
            self.host.mxcsr = self.own.mxcsr;
        }
        if !results.is_empty() {
            let mut image = Image::default();
            // SAFETY: it writes `image`.
            unsafe { asm!("fnsave [{}]", in(reg) &mut image, options(nostack)) };
            for (result, [low @ .., a, b]) in results.iter_mut().zip(image.stack) {
                *result = [u64::from_le_bytes(low), u16::from_le_bytes([a, b]).into()];
            }
        }
        match self.host.has_initial_x87() && self.record.is_some_and(UseRecord::is_clean) {
            true => self.host.load_mxcsr(),
            false => self.host.load(),
        }
    }

    /// Does [`enter`](Self::enter)'s work on the context of a domain that has just reached a lazy
    /// page. It cannot have changed this state yet, so what is there is the host's.
    pub fn enter_in(&mut self, context: &mut libc::_libc_fpstate) {
        self.host = Environment { control: context.cwd, flags: context.swd, mxcsr: context.mxcsr };
        context.swd = 0;
        scrub_x87(context);
    }
}

/// Clears all that a saved x87 state holds besides its modes and exception flags.
pub fn scrub_x87(context: &mut libc::_libc_fpstate) {
    (context.swd, context.ftw, context.fop) = (context.swd & (X87_FLAGS | X87_PENDING), 0, 0);
    (context.rip, context.rdp) = (0, 0);
    for register in &mut context._st {
        (register.significand, register.exponent) = ([0; 4], 0);
    }
}
