//! What a fault was, and where, and what debuggers and profilers are told.
//!
//! Symbols, DWARF and unwind tables are hostile input, read only here.

pub(crate) mod debugger;
mod inlined;
mod lines;
pub(crate) mod profiler;
mod symbols;
mod trap;
mod unwind;

use std::fmt;

use once_cell::race::OnceBox;
use sfi_verifier::layout::IMAGE_START;

pub(crate) use symbols::Symbols;
pub(crate) use trap::Trap;

use crate::guest::Halt;
use crate::host::stack;
use crate::x86::registers::Registers;
use crate::{Guest, Module};

/// What debuggers and profilers call the gate area.
const GATE_NAME: &str = "sfi_gate";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// An access to memory that is not mapped, or not for that.
    WildAccess,
    /// An access that segment matching stopped.
    OutsideDomain,
    /// A jump, call or return to something that is not an instruction of the module.
    WildBranch,
    WildStackPointer,
    StackOverflow,
    /// A general protection fault, such as a misaligned vector access.
    Protection,
    DivisionByZero,
    FloatingPoint,
    IllegalInstruction,
    /// An instruction that the rewriter replaced, because a domain may not run it.
    ForbiddenInstruction,
    Breakpoint,
    /// A call to a jump table entry that has no host function.
    UnboundCallback,
    /// `abort`, which is also how a failed assertion or an uncaught exception ends.
    Abort,
    /// Another signal that the module raised and did not handle.
    Signal,
    Exit,
    Timeout,
    Cancelled,
}

impl FaultKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::WildAccess => "wild access",
            Self::OutsideDomain => "access outside the domain",
            Self::WildBranch => "wild branch",
            Self::WildStackPointer => "wild stack pointer",
            Self::StackOverflow => "stack overflow",
            Self::Protection => "protection fault",
            Self::DivisionByZero => "division by zero",
            Self::FloatingPoint => "floating-point exception",
            Self::IllegalInstruction => "illegal instruction",
            Self::ForbiddenInstruction => "forbidden instruction",
            Self::Breakpoint => "breakpoint",
            Self::UnboundCallback => "unbound callback",
            Self::Abort => "abort",
            Self::Signal => "signal",
            Self::Exit => "exit",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Execute => "execute",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cause {
    kind: FaultKind,
    access: Option<Access>,
    address: Option<u64>,
    /// The exit status or the signal, for those two kinds.
    number: u8,
}

impl Cause {
    pub fn new(kind: FaultKind) -> Self {
        Self::numbered(kind, 0)
    }

    pub fn numbered(kind: FaultKind, number: u8) -> Self {
        Self { kind, access: None, address: None, number }
    }

    pub fn at(kind: FaultKind, address: u64) -> Self {
        Self {
            address: Some(address),
            access: (kind == FaultKind::WildBranch).then_some(Access::Execute),
            ..Self::new(kind)
        }
    }

    fn by(self, access: Access) -> Self {
        let access = Some(access);
        Self { access, ..self }
    }
}

impl From<Cause> for Halt {
    fn from(cause: Cause) -> Self {
        Self::Fault(cause)
    }
}

/// One line of a backtrace. Its text came from the module, and is already escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// A virtual address in the module, as `objdump` shows it.
    pub address: u64,
    /// The function, and the offset in its rewritten code.
    pub function: Option<(String, u64)>,
    /// The file and line.
    pub source: Option<(String, u64)>,
}

/// Why a domain stopped. `{}` shows it on one line, and `{:#}` adds notes and the backtrace.
pub struct Fault {
    cause: Cause,
    module: Module,
    domain: String,
    base: u64,
    /// Innermost first. For callers, the last byte of the call.
    addresses: Vec<u64>,
    made_code: bool,
    backtrace: OnceBox<Vec<Frame>>,
}

impl Fault {
    pub(crate) fn new(guest: &Guest, cause: Cause, registers: &Registers) -> Self {
        // A program's exit is no fault, and nobody asks where it was.
        let is_end = cause.kind == FaultKind::Exit && guest.module.kind() == crate::Kind::Program;
        let target = cause.address.filter(|_| cause.kind == FaultKind::WildBranch);
        Self {
            cause,
            module: guest.module.clone(),
            domain: guest.name().into(),
            base: guest.base,
            addresses: if is_end { Vec::new() } else { stack::with_room(|| unwind::walk(guest, registers)) },
            made_code: guest.arbiter.was_refused_code()
                && !matches!(cause.kind, FaultKind::Timeout | FaultKind::Cancelled)
                || target.is_some_and(|target| guest.memory.is_writable(target as u32)),
            backtrace: OnceBox::new(),
        }
    }

    pub fn kind(&self) -> FaultKind {
        self.cause.kind
    }

    pub fn access(&self) -> Option<Access> {
        self.cause.access
    }

    /// The address that was accessed or branched to.
    pub fn address(&self) -> Option<u64> {
        self.cause.address
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The name of the domain that stopped, already escaped.
    pub fn domain(&self) -> &str {
        &self.domain
    }

    /// The base of the domain that stopped.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn exit_status(&self) -> Option<u8> {
        (self.kind() == FaultKind::Exit).then_some(self.cause.number)
    }

    /// The signal that would have ended a process.
    pub fn signal(&self) -> Option<i32> {
        Some(match self.kind() {
            FaultKind::Exit | FaultKind::Timeout | FaultKind::Cancelled => return None,
            FaultKind::DivisionByZero | FaultKind::FloatingPoint => libc::SIGFPE,
            FaultKind::IllegalInstruction | FaultKind::ForbiddenInstruction => libc::SIGILL,
            FaultKind::Breakpoint => libc::SIGTRAP,
            FaultKind::Abort => libc::SIGABRT,
            FaultKind::Signal => self.cause.number.into(),
            _ => libc::SIGSEGV,
        })
    }

    /// Innermost first. The first use reads the module's line tables.
    pub fn backtrace(&self) -> &[Frame] {
        self.backtrace.get_or_init(|| {
            stack::with_room(|| {
                let sources = lines::find(self.module.image().bytes(), &self.addresses);
                let frames = self.addresses.iter().zip(sources).flat_map(|(&address, (source, inlined))| {
                    let function = Symbols::of(&self.module).function(&self.module, address);
                    let inlined = inlined.map(|function| Frame { address, function: Some(function), source: None });
                    inlined.into_iter().chain([Frame { address, function, source }])
                });
                Box::new(frames.collect())
            })
        })
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.function {
            Some((name, offset)) => write!(f, "{name}+{offset:#x}")?,
            None => write!(f, "{:#x}", self.address)?,
        }
        match &self.source {
            Some((file, line)) => write!(f, " ({file}:{line})"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.domain, self.kind().name())?;
        match (self.kind(), self.access(), self.address()) {
            (FaultKind::Exit, ..) => write!(f, " with status {}", self.cause.number)?,
            (FaultKind::Signal, ..) => write!(f, " {}", self.cause.number)?,
            (FaultKind::Timeout, ..) => write!(f, ": the time limit ran out")?,
            (FaultKind::WildBranch, _, Some(address)) => write!(f, " to {address:#x}")?,
            (_, Some(access), Some(address)) => write!(f, ": {} at {address:#x}", access.name())?,
            (_, None, Some(address)) => write!(f, ": {address:#x}")?,
            _ => {}
        }
        let offset = self.address().map(|address| address.wrapping_sub(self.base));
        let target = offset.filter(|_| self.kind() == FaultKind::WildBranch);
        let library = target.and_then(|it| symbols::library(&self.module, it.wrapping_sub(IMAGE_START.into())));
        if let Some(offset) = offset.filter(|offset| offset >> 32 == 0) {
            let covering = || symbols::covering(&self.module, offset.wrapping_sub(IMAGE_START.into()));
            match library.clone().or_else(|| stack::with_room(covering)) {
                Some((name, 0)) => write!(f, " ({name})")?,
                Some((name, offset)) => write!(f, " ({name}+{offset:#x})")?,
                None => write!(f, " (offset {offset:#x} in the domain)")?,
            }
        }
        if let Some(frame) = self.backtrace().first() {
            write!(f, " in {frame}")?;
        }
        if library.is_some() {
            write!(f, "; the rewriter found no branch target at that offset of the library")?;
        } else if self.made_code {
            write!(f, "; {}", crate::arbiter::NO_NEW_CODE)?;
        }
        if f.alternate() {
            for (index, frame) in self.backtrace().iter().enumerate() {
                let address = self.base + u64::from(IMAGE_START) + frame.address;
                write!(f, "\n  #{index:<2} {address:#x} {frame}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:#}")
    }
}

impl std::error::Error for Fault {}
