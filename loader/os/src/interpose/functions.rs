//! The C library's functions that could leave a domain's signals unsafe, or lose a lock to its files, defined again.
//!
//! A call makes no system call, so it cannot look for changes. In a program that is linked with the
//! loader these come before the C library's, and act on each change as it is made. Like the
//! originals, they are safe in a signal handler. Where the loader came by `dlopen`, `redirect` puts them there.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{io, mem, ptr};

use libc::{sighandler_t, sigset_t, stack_t};

use super::sanitizer;
use crate::interpose::redirect;
use crate::interpose::sanitizer::Sigaction;
use crate::record_locks;
use crate::record_locks::Fcntl;
use crate::signals::chain::{self, __sigaction};
use crate::signals::mask::{NEVER_BLOCKED, bit};
use crate::sync::fork;

/// The signals that `siginterrupt` has told to break system calls.
static INTERRUPTING: AtomicU64 = AtomicU64::new(0);

/// Makes a static link take these functions, even if only a shared library calls them.
pub fn keep_linked() {
    std::hint::black_box((&exported::ANCHOR, &CONSTRUCTOR));
}

/// The `fcntl` and `fcntl64` that these come before, which may be a preloaded library's. Null if there is none.
static NEXT_FCNTL: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// A signal handler could not look them up, and after `redirect` the search would find these.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static CONSTRUCTOR: extern "C" fn() = find_next_fcntl;

extern "C" fn find_next_fcntl() {
    for (next, name) in NEXT_FCNTL.iter().zip([c"fcntl", c"fcntl64"]) {
        // SAFETY: the name ends with a zero.
        next.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }, Relaxed);
    }
}

/// Not a signal. Only the `sigaction` here accepts it.
const PROBE: c_int = -0x5f1;

static WAS_PROBED: AtomicBool = AtomicBool::new(false);

static WAS_TRIED: AtomicBool = AtomicBool::new(false);

/// The exported names are only wrappers, as in a shared library their addresses may be the C library's.
macro_rules! interpose {
    ($($name:ident = $function:ident($($parameter:ident: $type:ty),*) -> $result:ty;)*) => {
        mod exported {
            use super::*;

            pub static ANCHOR: AtomicBool = AtomicBool::new(false);
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
                    // SAFETY: the function has the contract of the C library's with that name.
                    unsafe { super::$function($($parameter),*) }
                }
            )*
        }

        fn replacements() -> Vec<redirect::Replacement> {
            let name = |text: &'static str| CStr::from_bytes_with_nul(text.as_bytes()).expect("it ends with a zero");
            vec![$((name(concat!(stringify!($name), "\0")), $function as *const () as usize)),*]
        }
    };
}

interpose! {
    sigaction = sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    signal = signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    bsd_signal = signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    ssignal = signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    sysv_signal = sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    __sysv_signal = sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    sigset = sigset(number: c_int, handler: sighandler_t) -> sighandler_t;
    siginterrupt = siginterrupt(number: c_int, interrupts: c_int) -> c_int;
    sigaltstack = sigaltstack(new: *const stack_t, old: *mut stack_t) -> c_int;
    sigprocmask = sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
    pthread_sigmask = pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
    fcntl = fcntl(number: c_int, command: c_int, argument: usize) -> c_int;
    fcntl64 = fcntl64(number: c_int, command: c_int, argument: usize) -> c_int;
}

fn answers_probe() -> bool {
    // SAFETY: whatever has that name has that type, and is given no pointer.
    unsafe {
        // `RTLD_DEFAULT` would search as this library does, which under `RTLD_DEEPBIND` starts with itself.
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        let found: Option<Sigaction> = mem::transmute(libc::dlsym(program, c"sigaction".as_ptr()));
        found.is_some_and(|sigaction| sigaction(PROBE, ptr::null(), ptr::null_mut()) == 0) && WAS_PROBED.load(Relaxed)
    }
}

/// It takes the dynamic linker's lock, whose holder may be making a domain. So it waits for no other caller.
pub fn take_effect() {
    // A child could not finish what was half done.
    let _forks = fork::postpone();
    if !WAS_TRIED.swap(true, Relaxed) {
        chain::SEES_CHANGES.store(answers_probe() || redirect::redirect(&replacements()) && answers_probe(), Relaxed);
    }
}

unsafe extern "C" fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    if signal == PROBE {
        WAS_PROBED.store(true, Relaxed);
        return 0;
    }
    // SAFETY: the caller's pointers are null or good, and an adapted action is as sound as its own.
    unsafe {
        let new = new.as_ref().copied();
        let install = |adapt: bool, old| {
            let new = new.map(|new| if adapt { chain::adapted(signal, new) } else { new });
            // A sanitizer would take the loader's handler for the host's, and put off running it.
            let is_ours = adapt && chain::is_claimed(signal);
            let next = sanitizer::displaced_sigaction().filter(|_| !is_ours).unwrap_or(__sigaction);
            next(signal, new.as_ref().map_or(ptr::null(), ptr::from_ref), old)
        };
        let were_claimed = chain::are_claimed();
        if install(were_claimed, old) != 0 {
            return -1;
        }
        if !were_claimed && chain::are_claimed() {
            install(true, ptr::null_mut());
        }
        if let Some(old) = old.as_mut() {
            chain::show_displaced(signal, old);
        }
    }
    0
}

/// # Safety
///
/// As for the C library's `signal`.
unsafe fn set_handler(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: all zeros is a `sigaction`, and the handler is the caller's promise.
    unsafe {
        if handler == libc::SIG_ERR {
            *libc::__errno_location() = libc::EINVAL;
            return libc::SIG_ERR;
        }
        let mut old = mem::zeroed();
        let new = libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..old };
        if sigaction(signal, &new, &mut old) == 0 { old.sa_sigaction } else { libc::SIG_ERR }
    }
}

unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    let interrupts = (1..=64).contains(&signal) && INTERRUPTING.load(Relaxed) & bit(signal) != 0;
    // SAFETY: the caller vouches for the handler, as it must for the C library's `signal`.
    unsafe { set_handler(signal, handler, if interrupts { 0 } else { libc::SA_RESTART }) }
}

/// What `signal` means in strict ISO C.
unsafe extern "C" fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the caller vouches for the handler, as it must for the C library's `sysv_signal`.
    unsafe { set_handler(signal, handler, libc::SA_RESETHAND | libc::SA_NODEFER) }
}

unsafe extern "C" fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
    const SIG_HOLD: sighandler_t = 2;
    // SAFETY: all zeros is a `sigaction` and a set, and the handler is the caller's promise.
    unsafe {
        let (mut old, [mut set, mut blocked]): (libc::sigaction, [sigset_t; 2]) = mem::zeroed();
        let new = libc::sigaction { sa_sigaction: handler, ..old };
        let (new, how) =
            if handler == SIG_HOLD { (ptr::null(), libc::SIG_BLOCK) } else { (&raw const new, libc::SIG_UNBLOCK) };
        if libc::sigaddset(&mut set, signal) != 0
            || sigaction(signal, new, &mut old) != 0
            || sigprocmask(how, &set, &mut blocked) != 0
        {
            return libc::SIG_ERR;
        }
        if libc::sigismember(&blocked, signal) == 1 { SIG_HOLD } else { old.sa_sigaction }
    }
}

/// It is here because `signal` has to know of it.
unsafe extern "C" fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int {
    // SAFETY: all zeros is a `sigaction`, and the one that goes back differs in one flag.
    unsafe {
        let mut action = mem::zeroed();
        if sigaction(signal, ptr::null(), &mut action) != 0 {
            return -1;
        }
        if interrupts != 0 {
            INTERRUPTING.fetch_or(bit(signal), Relaxed);
            action.sa_flags &= !libc::SA_RESTART;
        } else {
            INTERRUPTING.fetch_and(!bit(signal), Relaxed);
            action.sa_flags |= libc::SA_RESTART;
        }
        sigaction(signal, &action, ptr::null_mut())
    }
}

unsafe extern "C" fn sigaltstack(new: *const stack_t, old: *mut stack_t) -> c_int {
    if !new.is_null() {
        chain::client().inspect(|client| (client.on_stack_change)());
    }
    // SAFETY: the caller's own request.
    unsafe { libc::syscall(libc::SYS_sigaltstack, new, old) as c_int }
}

unsafe extern "C" fn sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: the caller's own request. The kernel's set is the first word of the C library's.
    unsafe {
        let mask = new.cast::<u64>().as_ref().map(|mask| mask & !NEVER_BLOCKED);
        if let Some((client, mask)) = chain::client().zip(mask) {
            (client.on_mask_change)(mask);
        }
        let new = mask.as_ref().map_or(ptr::null(), ptr::from_ref);
        libc::syscall(libc::SYS_rt_sigprocmask, how, new, old, 8usize) as c_int
    }
}

unsafe extern "C" fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: the two take the same pointers, each null or good.
    match unsafe { sigprocmask(how, new, old) } {
        0 => 0,
        _ => io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL),
    }
}

fn next_fcntl(found: &AtomicPtr<c_void>) -> Fcntl {
    unsafe extern "C-unwind" {
        fn __fcntl(number: c_int, command: c_int, ...) -> c_int;
    }
    // SAFETY: it is null, or whatever has that name and so that type.
    unsafe { mem::transmute::<*mut c_void, Option<Fcntl>>(found.load(Relaxed)) }.unwrap_or(__fcntl)
}

/// On x86-64 a variadic argument arrives as a named one does. `lockf` needs no such care, as it takes no read lock.
unsafe extern "C-unwind" fn fcntl(number: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller has chosen the argument to suit the command.
    unsafe { record_locks::fcntl(next_fcntl(&NEXT_FCNTL[0]), number, command, argument) }
}

unsafe extern "C-unwind" fn fcntl64(number: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller has chosen the argument to suit the command.
    unsafe { record_locks::fcntl(next_fcntl(&NEXT_FCNTL[1]), number, command, argument) }
}
