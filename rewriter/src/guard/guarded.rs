//! What this phase leaves for the next: code whose jumps and padding have no sizes yet.

use super::tally::Tally;
use crate::x86::assembler::{Assembler, Label, Position};

/// One section.
pub struct Guarded {
    pub code: Assembler,
    /// What the section must be aligned to, if that is more than it was.
    pub alignment: u32,
    pub instructions: Vec<Written>,
    /// After the last of those.
    pub end: Label,
    pub hops: Vec<Hop<Position>>,
    /// In order, the start of each cold stub and that of the guard that it serves.
    pub cold: Vec<(Label, Label)>,
    /// The entries of its dispatch table, by original offset, if it has one.
    pub dispatch_table: Option<Vec<(u32, Label)>>,
    pub tally: Tally,
    pub uses_lazy_state: bool,
}

/// The new code of one original instruction. `layout::Moved` says what each of its places is.
pub struct Written {
    pub old: u32,
    pub start: Label,
    pub entrance: Label,
    pub done: Position,
    pub end: Position,
}

/// Code in a guard during which a register that the unwind rules may need is elsewhere.
#[derive(Clone, Copy, Debug)]
pub enum Hop<At> {
    /// The `push` and `ret` of a return with threads.
    /// `%r11` is where the function's frame began, plus the bytes of arguments that it pops.
    Return(At, u16),
    /// The instruction that it returns to. `%r11` is the stack pointer.
    Site(At),
    /// From one place to the other `%rax` carries the flags. Its value is at this offset in the domain, or else in a private word.
    Flags(At, At, Option<u32>),
}

impl<At> Hop<At> {
    pub fn start(self) -> At {
        let (Self::Return(at, _) | Self::Site(at) | Self::Flags(at, ..)) = self;
        at
    }

    pub fn map<To>(self, place: impl Fn(At) -> To) -> Hop<To> {
        match self {
            Self::Return(at, popped) => Hop::Return(place(at), popped),
            Self::Site(at) => Hop::Site(place(at)),
            Self::Flags(from, to, slot) => Hop::Flags(place(from), place(to), slot),
        }
    }
}
