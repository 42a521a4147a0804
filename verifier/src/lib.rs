//! Decides whether a module stays inside its fault domain, from its bytes alone.
//!
//! # The invariant
//!
//! Whenever control is at a *legal target* of a verified module:
//!
//! 1. `%gs` holds the domain's base, and
//! 2. `%rsp` is in the domain, or at most [`STACK_REACH`](layout::STACK_REACH) outside it with an
//!    access through it still to come before the next branch.
//!
//! Nothing is assumed of any other register, of the flags, or of writable memory.
//!
//! # The argument
//!
//! One pass decodes the code from its first byte to its last, so every executable byte belongs to
//! exactly one instruction. Each must be on an allow-list ([`forms`]) with no prefix that it does
//! not need, so every processor agrees on where it ends and what it touches. No listed form makes a
//! system call or changes a segment register or its base, which keeps (1). Large code is cut
//! after some of its returns, where the pass holds no state, and the `pieces` are checked side by side.
//!
//! *Memory* (`operand`). An explicit operand is `%gs` plus 32 bits, a constant address in the
//! domain, a short way from `%rsp`, or just found to share its upper half with `%rsp`. It therefore
//! starts in the domain or a guard zone, and is far shorter than a guard zone. The only implicit
//! operands are the stack's, and those of string instructions and `maskmov`, which start at a
//! register just confined to the domain and move on in steps that cannot pass over a guard zone.
//!
//! *The stack pointer* (`code`). It takes a confined register's value, moves by one word with an
//! access that faults in a guard zone, or moves by a bounded constant and is then tried by such an
//! access before it can do so again. `ret $n` goes up to 64 KiB further from a word that it has just
//! read, which is not enough to cross the domain's inner guard zone. That keeps (2), and puts `%rsp`
//! inside the domain at every branch.
//!
//! *Control* (`guards`). A guard is a fixed run of adjacent instructions, each of which also passes
//! every ordinary check. The legal targets are the jump table's entries and the starts of
//! instructions, less those past the start of a guard. A direct branch must name one. An indirect
//! branch or return ends a guard that looks its target up in a read-only map of them and confines
//! it to the domain, where only the mapped range is executable. So a guard runs whole or not at
//! all, and control stays on decoded instructions until it leaves through the jump table.
//!
//! *Returns* (`code`, `image`). Without threads a `ret` reads its checked address back from the stack,
//! so nobody else may write there. The verifier reports whether every confined value for `%rsp` is first
//! compared with a read-only limit. If so `%rsp` stays below that limit, or steps up from there and faults
//! in a gap. For a stack that others may write, it gives a form of the code in which no `ret` can run.
//!
//! *Threads* (`private`). A module that claims them may take no checked value back from the domain's
//! memory. It has a few words at `%fs` that only its own thread can reach, and returns with `%rsp` in the
//! host's memory, at a word that it has just checked. Such a return goes only to a *return site*, and
//! nothing else goes there. The site's one instruction
//! restores (2) from `%r11`, where the guard left an address in the domain.
//!
//! The rest is the loader's: it maps what [`VerifiedImage`] describes and nothing else executable,
//! keeps the guard zones empty, and never lets a `ret` run on a stack that anyone else can write.
//! `docs/security.md` has the whole argument, and `docs/format.md` the grammar.

#![forbid(unsafe_code)]

mod code;
mod elf;
pub mod forms;
mod guards;
mod image;
pub mod layout;
pub mod limits;
mod notes;
mod operand;
mod parts;
mod pieces;
mod policy;
mod private;
mod rejection;
mod report;
mod rules;
mod targets;

pub use bytes::Bytes;
pub use forms::VectorRegisters;
pub use image::{VerifiedImage, verify, verify_with};
pub use limits::read_module;
pub use notes::{Claim, read_unverified};
pub use parts::{Export, ExportKind, Segment};
pub use pieces::Workers;
pub use policy::{Kind, Mode, Protect};
pub use rejection::{Rejection, Violation, escape};
pub use rules::Rule;
