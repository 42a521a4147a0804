//! What a fault was, and where.

use std::fmt;

use once_cell::race::OnceBox;
use sfi_os::stack;
use sfi_verifier::layout::IMAGE_START;

use crate::module::LoadedModule;

/// The rewriter's trap names this symbol.
const MOVED_RETURN_ADDRESS: &str = "__sfi_moved_return_address";

pub const NO_NEW_CODE: &str = "making code at run time is not possible in a domain";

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
    /// A module without threads waited for what only another thread could do.
    Deadlock,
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
            Self::Deadlock => "deadlock",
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
pub struct Cause {
    pub kind: FaultKind,
    access: Option<Access>,
    pub address: Option<u64>,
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

    pub fn by(self, access: Access) -> Self {
        let access = Some(access);
        Self { access, ..self }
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

/// Gives names to a module's virtual addresses. Symbols and DWARF are hostile input, so their reader is in another crate.
pub trait Symbolizer: Sync {
    /// One or more for each address.
    fn frames(&self, module: &LoadedModule, addresses: &[u64]) -> Vec<Frame>;
    /// The function or variable that covers the address, and the offset in it.
    fn symbol(&self, module: &LoadedModule, address: u64) -> Option<(String, u64)>;
    /// The same for a shared object's image.
    fn library(&self, module: &LoadedModule, address: u64) -> Option<(String, u64)>;
}

/// What the arbiter has refused a domain since it started.
#[derive(Default)]
pub struct Refusals {
    /// The last few calls, oldest first, each as a line of a trace.
    pub last: Vec<String>,
    /// Whether it seems to have tried to run code of its own making.
    pub has_code: bool,
}

/// Why a domain stopped. `{}` shows it on one line, and `{:#}` adds notes and the backtrace.
pub struct Fault {
    cause: Cause,
    module: LoadedModule,
    domain: String,
    base: u64,
    /// Innermost first. For callers, the last byte of the call.
    addresses: Vec<u64>,
    refusals: Refusals,
    symbolizer: Option<&'static dyn Symbolizer>,
    backtrace: OnceBox<Vec<Frame>>,
}

impl Fault {
    #[doc(hidden)]
    pub fn new(cause: Cause, module: &LoadedModule, domain: &str, base: u64, refusals: Refusals) -> Self {
        let (module, domain, addresses, backtrace) = (module.clone(), domain.into(), Vec::new(), OnceBox::new());
        Self { cause, module, domain, base, addresses, refusals, symbolizer: None, backtrace }
    }

    #[doc(hidden)]
    pub fn with_backtrace(self, addresses: Vec<u64>, symbolizer: &'static dyn Symbolizer) -> Self {
        Self { addresses, symbolizer: Some(symbolizer), ..self }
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

    /// Its `as_ref` gives the `Module`.
    pub fn module(&self) -> &LoadedModule {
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
            FaultKind::Abort | FaultKind::Deadlock => libc::SIGABRT,
            FaultKind::Signal => self.cause.number.into(),
            _ => libc::SIGSEGV,
        })
    }

    /// The last few system calls that the domain had been refused, oldest first, each with the reason.
    pub fn refusals(&self) -> &[String] {
        &self.refusals.last
    }

    /// Innermost first. The first use reads the module's line tables.
    pub fn backtrace(&self) -> &[Frame] {
        let read = || self.symbolizer.map(|symbolizer| symbolizer.frames(&self.module, &self.addresses));
        self.backtrace.get_or_init(|| Box::new(stack::with_room(read).unwrap_or_default()))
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
        let library = target.and_then(|it| self.symbolizer?.library(&self.module, it.wrapping_sub(IMAGE_START.into())));
        let mut is_return_address = false;
        if let Some(offset) = offset.filter(|offset| offset >> 32 == 0) {
            let covering = || self.symbolizer?.symbol(&self.module, offset.wrapping_sub(IMAGE_START.into()));
            match library.clone().or_else(|| stack::with_room(covering)) {
                Some((name, 0)) if name == MOVED_RETURN_ADDRESS => is_return_address = true,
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
        } else if is_return_address {
            write!(f, "; it finds code or data by its return address, which works only if it is called by name")?;
        } else if self.kind() == FaultKind::Deadlock {
            write!(f, "; no timer or other thread can end this wait; if it needs a thread, link with --threads")?;
        } else if self.refusals.has_code && !matches!(self.kind(), FaultKind::Timeout | FaultKind::Cancelled) {
            write!(f, "; {NO_NEW_CODE}")?;
        }
        if f.alternate() {
            for (index, frame) in self.backtrace().iter().enumerate() {
                let address = self.base + u64::from(IMAGE_START) + frame.address;
                write!(f, "\n  #{index:<2} {address:#x} {frame}")?;
            }
            self.refusals().iter().try_for_each(|line| write!(f, "\n  refused earlier: {line}"))?;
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
