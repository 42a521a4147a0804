//! All that the gates read or write of a domain and of a host thread. No module can name any of it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sfi_module::DomainAddress;
use sfi_os::watchdog::Watch;

use crate::settings::Settings;

bitflags::bitflags! {
    /// A domain's state between two crossings. While it is empty, they take the quick way.
    #[derive(Clone, Copy, PartialEq)]
    #[repr(transparent)]
    pub struct Flags: u8 {
        /// A call did not return, or the domain has not started. Only a reset clears it.
        const STOPPED = 1;
        /// The lazy pages are executable, so crossings swap the floating-point state.
        const FLOAT_LIVE = 2;
        /// Each call has a time limit, a poll or a canceller, or may reach a domain with a time limit.
        const SUPERVISED = 4;
        /// A call that did not take the quick way is in progress.
        const CAREFUL = 8;
        /// The domain has been sent to the system call gate, which clears this.
        const PAUSED = 16;
        /// Others can write some of its memory, so each call ends the views that are copies.
        const SHARING = 32;
        /// Each call sets the signal mask, for `block_signals` or a deadline.
        const MASKED = 64;
        /// The table has entries to drop once no call is in progress.
        const RETIRING = 128;
    }
}

impl Flags {
    /// Those that leave work to do when a call returns.
    pub const UNSETTLED: Self = Self::STOPPED.union(Self::FLOAT_LIVE).union(Self::RETIRING);
}

/// The deadline of a direct call, until somebody reads the clock for it.
pub const UNSTAMPED: u64 = 1;

/// Whose thread a context is for.
#[derive(Clone, Copy, PartialEq)]
pub enum ThreadKind {
    /// The only one of a module without threads.
    Only,
    /// One of a module with threads, on which the host makes its calls.
    Host,
    /// One that the module started. No host is waiting for it.
    Own,
}

/// One thread of a domain. It comes first in an `Instance`.
#[repr(C)]
pub struct Context {
    pub base: DomainAddress,
    pub flags: Flags,
    /// Whether the domain has had anything from the host that another start might not get.
    pub has_met_host: bool,
    /// How many on this thread have the instance and have not lent it. The lock's owner counts even after it has left.
    pub users: Cell<u32>,
    /// Random, and never shown to a module. The gates check `%gs` with it.
    pub secret: u64,
    /// The offsets of the start and end of the module's code.
    pub code: [u32; 2],
    pub module_id: u64,
    pub enter_integers: DomainAddress,
    /// The next call uses the stack below this. The module chose it.
    pub stack_pointer: u64,
    /// It is the base for a thread that has none yet.
    pub thread_pointer: DomainAddress,
    /// The address and length of the import gate's array. It takes the first element for any number past the end.
    pub entries: [usize; 2],
    /// Not zero while the innermost direct call from another domain has limits to keep.
    pub direct_deadline: Cell<u64>,
    /// The canceller's or the task's, or null.
    pub cancel_word: *const AtomicUsize,
    /// Points to `Memory::has_views`. A direct link takes the slow path while the host holds a view.
    pub has_views: *const AtomicBool,
    /// Points to the word of the table that says whether `clock_gettime` has a wrapper.
    pub clock_wrappers: *const AtomicU64,
    pub handlers: Handlers,
    /// The gates do not use this.
    pub calls: CallState,
}

/// The addresses of the host's functions that the gates call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handlers {
    pub on_syscall: *const (),
    pub on_quick_syscall: *const (),
    pub on_direct_return: *const (),
}

/// What a host thread must know of each domain that it has a call in.
pub struct CallState {
    pub settings: Arc<Settings>,
    pub kind: ThreadKind,
    pub has_timed_callee: bool,
    /// For all of its calls together. Zero for none.
    pub deadline: u64,
    /// How many of its calls are waiting for the host's code.
    pub suspended: Cell<u32>,
    /// The top of the stack that the running call is on, if that is a borrower's. Otherwise zero.
    pub borrowed_stack: u64,
    /// Whether it has stopped because another coroutine's call got in its way.
    pub is_overtaken: bool,
}

impl CallState {
    pub fn new(settings: Arc<Settings>, kind: ThreadKind) -> Self {
        Self {
            settings,
            kind,
            has_timed_callee: false,
            deadline: 0,
            suspended: Cell::new(0),
            borrowed_stack: 0,
            is_overtaken: false,
        }
    }
}

/// What the gates keep for each host thread. It comes first in `sfi_thread`, and starts as zeros.
#[repr(C)]
pub struct GateState {
    /// The innermost call's.
    pub frame: Cell<*const CallFrame>,
    /// What the gates last put in `%gs`, or something that is no domain's base.
    pub known_gs: Cell<u64>,
    /// One, once other code has been seen to change `%gs`.
    pub shares_gs: Cell<u64>,
    /// A call may start when the stack pointer is at most `stack_span` above this.
    pub stack_floor: Cell<usize>,
    pub stack_span: Cell<usize>,
    /// The thread's id, or zero until that is first asked for.
    pub known_id: Cell<usize>,
    pub watch: Watch,
}

/// What a call from the host leaves on the host's stack.
#[repr(C)]
pub struct CallFrame {
    return_address: u64,
    pub outer: *const CallFrame,
    pub context: *mut Context,
}

impl CallFrame {
    /// Set in a pointer to the frame of a suspended call, which may be on a stack that is gone. Only a debugger follows it.
    pub const HIDDEN: usize = 1;

    #[inline(always)]
    pub fn hidden(frame: *const Self) -> *const Self {
        frame.map_addr(|address| address | Self::HIDDEN)
    }

    /// # Safety
    ///
    /// Unless the pointer is null or hidden, its call must be running.
    #[inline(always)]
    pub unsafe fn visible<'a>(frame: *const Self) -> Option<&'a Self> {
        // SAFETY: a running call's frame is on the stack.
        if frame.addr() & Self::HIDDEN == 0 { unsafe { frame.as_ref() } } else { None }
    }
}
