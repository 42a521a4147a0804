//! Puts the loader's handlers in front of the host's, and passes on the signals that are not a domain's.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{io, mem, ptr};

use crate::signals::mask::{CLAIMED, WAKE_SIGNAL, bit, change_mask};
use crate::sync::{Mutex, SetOnce, locked};

/// Tells a wake signal from anyone else's SIGURG, another copy of the loader's included.
fn wake_value() -> u64 {
    ptr::from_ref(&ARE_CLAIMED).addr() as u64
}

/// A process may have several copies of the loader, which would take turns to get in front for ever. They
/// know each other's handlers by these masks. The second says that it passes signals on to another copy.
const MARKS: [u64; 2] = [bit(WAKE_SIGNAL) | bit(64), bit(WAKE_SIGNAL) | bit(64) | bit(63)];

/// The kernel's `struct sigaction`. Using it directly keeps a foreign handler's restorer.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

unsafe extern "C" {
    /// The C library's own `sigaction`, whoever else has that name.
    pub(crate) fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

impl From<&libc::sigaction> for Action {
    fn from(action: &libc::sigaction) -> Self {
        // SAFETY: the kernel's set is the first word of the C library's.
        let mask = unsafe { (&raw const action.sa_mask).cast::<u64>().read() };
        Self { handler: action.sa_sigaction, flags: (action.sa_flags as u32).into(), restorer: 0, mask }
    }
}

impl From<Action> for libc::sigaction {
    fn from(action: Action) -> Self {
        // SAFETY: all zeros is a `sigaction`, and the set is as above.
        unsafe {
            let mut result = Self { sa_sigaction: action.handler, sa_flags: action.flags as c_int, ..mem::zeroed() };
            (&raw mut result.sa_mask).cast::<u64>().write(action.mask);
            result
        }
    }
}

impl Action {
    fn swap(signal: c_int, new: Option<&Self>) -> Self {
        let mut old = Self::default();
        let new = new.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: `new` is a default, or an action that the process had, with one more flag.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &raw mut old, 8usize) };
        old
    }

    fn has(&self, flag: c_int) -> bool {
        self.flags & u64::from(flag as u32) != 0
    }

    /// Its place in `HANDLERS`, if it is the loader's.
    fn index(&self) -> Option<usize> {
        HANDLERS.iter().position(|&ours| ours as usize == self.handler)
    }

    /// Less what the C library adds to each action.
    fn bare(self) -> Self {
        const SA_RESTORER: u64 = 0x0400_0000;
        Self { flags: self.flags & !SA_RESTORER, restorer: 0, ..self }
    }

    fn is_function(&self) -> bool {
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&self.handler)
    }
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

macro_rules! handlers {
    ($($index:literal)*) => { [$(on_signal::<$index>),*] };
}

/// A host's handler that displaces ours usually passes signals on to it. So each time that we go
/// back on top it is as a different function, with its own predecessor, and the chain has no loop.
static HANDLERS: [Handler; 32] =
    handlers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

static DISPLACED: [[SetOnce<Action>; HANDLERS.len()]; CLAIMED.len()] = [const { [const { SetOnce::new() }; _] }; _];

/// What the signals mean. Each function must be safe in a signal handler.
pub struct Client {
    /// Says whether the fault was a domain's. The arguments are those of the handler that is running.
    pub on_fault: unsafe fn(&libc::siginfo_t, &mut libc::mcontext_t) -> bool,
    /// The same for [`WAKE_SIGNAL`]. Says whether the thread was expecting one with no value.
    pub on_wake: unsafe fn(&mut libc::mcontext_t) -> bool,
    /// The host is about to give this thread's `sigprocmask` this set.
    pub on_mask_change: fn(u64),
    /// The host is about to replace this thread's alternate stack.
    pub on_stack_change: fn(),
}

static CLIENT: AtomicPtr<Client> = AtomicPtr::new(ptr::null_mut());

pub fn set_client(client: &'static Client) {
    CLIENT.store(ptr::from_ref(client).cast_mut(), SeqCst);
}

pub(crate) fn client() -> Option<&'static Client> {
    // SAFETY: it is null, or came from a static reference.
    unsafe { CLIENT.load(SeqCst).as_ref() }
}

pub(crate) static SEES_CHANGES: AtomicBool = AtomicBool::new(false);

/// Whether the process's libraries get the loader's `sigaction` and the like, and not the C library's or another copy's.
#[inline]
pub fn sees_changes() -> bool {
    SEES_CHANGES.load(Relaxed)
}

static EXPECTS_UNSEEN_CHANGES: AtomicBool = AtomicBool::new(false);

/// Has the watchdog look at every handler at each tick, for the rest of the process's life.
pub fn expect_unseen_changes() {
    EXPECTS_UNSEEN_CHANGES.store(true, SeqCst);
}

pub fn may_have_unseen_changes() -> bool {
    EXPECTS_UNSEEN_CHANGES.load(SeqCst) || !sees_changes()
}

static ARE_CLAIMED: AtomicBool = AtomicBool::new(false);

/// What each of `HANDLERS` stands in front of. None for a signal that the loader does not handle.
fn displaced(signal: c_int) -> Option<&'static [SetOnce<Action>]> {
    Some(&DISPLACED[CLAIMED.iter().position(|&claimed| claimed == signal)?])
}

pub(crate) fn is_claimed(signal: c_int) -> bool {
    CLAIMED.contains(&signal)
}

pub(crate) fn are_claimed() -> bool {
    ARE_CLAIMED.load(SeqCst)
}

/// Whether the handler of SIGSEGV is still the loader's. It costs one system call.
pub fn is_in_front() -> bool {
    Action::swap(libc::SIGSEGV, None).index().is_some()
}

/// Puts the loader's handlers in front, and gives `SA_ONSTACK` to all others. [`set_client`] must have come first.
pub fn put_in_front() -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = locked(&TURN);
    ARE_CLAIMED.store(true, SeqCst);
    let mut outcome = Ok(());
    for signal in 1..=64 {
        let mut wanted = Action::swap(signal, None);
        let mut present = wanted.bare();
        loop {
            let Some(safe) = safe_form(signal, wanted) else {
                outcome = Err(io::Error::other(format!("the handler of signal {signal} was replaced too often")));
                break;
            };
            if safe.bare() == present {
                break;
            }
            let old = put(signal, safe)?;
            // If another thread changed it meanwhile, go round again with that thread's choice.
            wanted = if old.bare() == present { safe } else { old };
            present = safe.bare();
        }
    }
    outcome
}

/// What does the work of `action` and is safe beside domains. None if `HANDLERS` are all in use.
fn safe_form(signal: c_int, action: Action) -> Option<Action> {
    let Some(displaced) = displaced(signal) else {
        // On a domain's stack, a handler would leave host data, and could run off the end.
        let added = if action.is_function() { libc::SA_ONSTACK } else { 0 };
        return Some(Action { flags: action.flags | added as u64, ..action });
    };
    let action = action.bare();
    if action.mask == MARKS[1] && action.index().is_none() && displaced[0].get().is_some() {
        return Some(action);
    }
    let index =
        action.index().or_else(|| displaced.iter().position(|slot| slot.get_or_set(action) == Some(&action)))?;
    // SA_RESTART: a wake signal that comes late should not fail the host's system call.
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART) as u64;
    let is_on_a_copy = displaced[index].get().is_some_and(|behind| MARKS.contains(&behind.mask));
    Some(Action { handler: HANDLERS[index] as usize, flags, restorer: 0, mask: MARKS[usize::from(is_on_a_copy)] })
}

/// Installs what `safe_form` gave, and returns what was there.
fn put(signal: c_int, action: Action) -> io::Result<Action> {
    if displaced(signal).is_none() {
        return Ok(Action::swap(signal, Some(&action)));
    }
    let mut old = Action::default().into();
    // SAFETY: the handler has the form that SA_SIGINFO calls for. The C library adds its restorer.
    match unsafe { __sigaction(signal, &action.into(), &mut old) } {
        0 => Ok(Action::from(&old)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// What to install when the host asks for `action`.
pub(crate) fn adapted(signal: c_int, action: libc::sigaction) -> libc::sigaction {
    let on_signal_stack = libc::sigaction { sa_flags: action.sa_flags | libc::SA_ONSTACK, ..action };
    safe_form(signal, Action::from(&action)).map_or(on_signal_stack, Into::into)
}

/// Replaces one of the loader's actions with the one that the host takes to be installed.
pub(crate) fn show_displaced(signal: c_int, action: &mut libc::sigaction) {
    let index = Action::from(&*action).index();
    if let Some(&hosts) = displaced(signal).zip(index).and_then(|(row, index)| row[index].get()) {
        *action = hosts.into();
    }
}

/// The start of a `siginfo_t` from `sigqueue`.
#[repr(C)]
struct Queued {
    signal: c_int,
    errno: c_int,
    code: c_int,
    sender: [u32; 3],
    value: u64,
    rest: [u64; 12],
}

unsafe extern "C" fn on_signal<const INDEX: usize>(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel, or a handler that it called, passes a `siginfo_t` and a `ucontext_t`.
    unsafe {
        let ucontext = context.cast::<libc::ucontext_t>();
        let machine = &mut (*ucontext).uc_mcontext;
        let queued = &*info.cast::<Queued>();
        let is_ours = client().is_some_and(|client| {
            if signal != WAKE_SIGNAL {
                return (client.on_fault)(&*info, machine);
            }
            // Signals of one number merge, so anyone's may stand for the loader's as well.
            let expects_plain = (client.on_wake)(machine);
            queued.code == libc::SI_QUEUE && queued.value == wake_value()
                || queued.code == libc::SI_TKILL && expects_plain
        });
        if !is_ours && let Some(action) = displaced(signal).and_then(|row| row[INDEX].get()) {
            pass_on(action, signal, info, ucontext);
        }
    }
}

/// Does what the kernel would have done under `action`.
///
/// # Safety
///
/// The other arguments must be those of the signal handler that is running.
unsafe fn pass_on(action: &Action, signal: c_int, info: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the pointers are the kernel's, and the handler has the form that its flags state.
    unsafe {
        let is_from_kernel = (*info).si_code > 0;
        if action.is_function() {
            let interrupted = (&raw const (*context).uc_sigmask).cast::<u64>().read();
            let own = if action.has(libc::SA_NODEFER) { 0 } else { bit(signal) };
            change_mask(libc::SIG_SETMASK, interrupted | action.mask | own);
            if action.has(libc::SA_RESETHAND) {
                let _ = put(signal, safe_form(signal, Action::default()).unwrap_or_default());
            }
            // One that takes only the number ignores the other two registers.
            mem::transmute::<usize, Handler>(action.handler)(signal, info, context.cast());
        } else if signal != WAKE_SIGNAL && (is_from_kernel || action.handler == libc::SIG_DFL) {
            // A fault comes again when this returns, with its own details. Nothing else does.
            Action::swap(signal, Some(&Action::default()));
            if !is_from_kernel || signal == libc::SIGTRAP {
                libc::raise(signal);
            }
        }
    }
}

fn queue(signal: c_int, thread_id: i32) -> bool {
    let info = Queued { signal, errno: 0, code: libc::SI_QUEUE, sender: [0; 3], value: wake_value(), rest: [0; _] };
    // SAFETY: it reads `info`, which is as large as a `siginfo_t`.
    unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, std::process::id(), thread_id, signal, &info) == 0 }
}

fn send_plainly(signal: c_int, thread_id: i32) -> bool {
    // SAFETY: there is no pointer.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread_id, signal) == 0 }
}

/// Where a seccomp filter refuses to queue a value, the thread's `expects_plain` says whose the signal is.
pub fn send_wake_signal(thread_id: i32, expects_plain: &AtomicBool) {
    if !queue(WAKE_SIGNAL, thread_id) {
        expects_plain.store(true, SeqCst);
        send_plainly(WAKE_SIGNAL, thread_id);
    }
}

/// Whether this thread, and so any that it starts, can send wake signals. Signal zero is only a test.
pub fn check_wake_signal() -> io::Result<()> {
    let own = rustix::thread::gettid().as_raw_nonzero().get();
    if send_plainly(0, own) || queue(0, own) {
        return Ok(());
    }
    Err(io::Error::last_os_error())
}
