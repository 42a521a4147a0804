//! The host's signals and a module's own, in a domain with threads.

mod common;

use std::ffi::c_void;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr};

use common::peers::*;
use sfi_loader::{Error, FaultKind, Grant, HostFunction, Module};

static SIGNALLED: LazyLock<Module> =
    LazyLock::new(|| common::build("signalled", "signalled", &["--import=next", "--threads"]));

// Where `return_with` is interrupted.
const IN_A_SYSTEM_CALL: u64 = 0;
const SPINNING: u64 = 1;
const ASKING: u64 = 2;

type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

/// Without `SA_ONSTACK`, and by a name that the loader does not define.
fn install_unseen(signal: i32, handler: Handler) {
    unsafe extern "C" {
        fn __sigaction(signal: i32, new: &libc::sigaction, old: *mut libc::sigaction) -> i32;
    }
    // SAFETY: the handler has the form that the flag calls for.
    unsafe {
        let action = libc::sigaction { sa_sigaction: handler as usize, sa_flags: libc::SA_SIGINFO, ..mem::zeroed() };
        assert_eq!(__sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

/// Runs `body` while another thread keeps installing the handler and sending its signal to this one.
fn in_a_storm<T>(signal: i32, handler: Handler, body: impl FnOnce() -> T) -> T {
    // SAFETY: it has no precondition.
    let (target, is_over) = (unsafe { libc::pthread_self() }, AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                install_unseen(signal, handler);
                // SAFETY: the thread outlives the scope.
                unsafe { libc::pthread_kill(target, signal) };
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        is_over.store(true, SeqCst);
        outcome.unwrap()
    })
}

fn is_blocked(signal: i32) -> bool {
    // SAFETY: it only reads the mask.
    unsafe {
        let mut mask = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        libc::sigismember(&mask, signal) == 1
    }
}

fn kind(outcome: Result<u64, Error>) -> FaultKind {
    outcome.unwrap_err().fault().unwrap().kind()
}

#[test]
fn an_unseen_handler_never_runs_on_the_module_s_stack() {
    static BASE: AtomicU64 = AtomicU64::new(0);
    static RUNS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    extern "C" fn count(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
        RUNS[usize::from(context.addr() as u64 >> 32 == BASE.load(SeqCst) >> 32)].fetch_add(1, SeqCst);
    }
    let library = peer_of(&SIGNALLED, &config());
    BASE.store(library.base(), SeqCst);
    in_a_storm(libc::SIGUSR1, count, || {
        while RUNS[0].load(SeqCst) < 100 {
            call(&library, "count_down", &[1_000_000]).unwrap();
        }
    });
    assert_eq!(RUNS[1].load(SeqCst), 0);
}

#[test]
fn a_handler_can_end_a_call_that_held_its_signal_back() {
    extern "C" fn end(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: it is this handler's.
        unsafe { sfi_loader::interrupt(context) };
    }
    let library = peer_of(&SIGNALLED, &config());
    let outcome = in_a_storm(libc::SIGUSR2, end, || call(&library, "count_down", &[u64::MAX]));
    assert_eq!(kind(outcome), FaultKind::Cancelled);
    library.reset().unwrap();
    call(&library, "count_down", &[10_000_000]).unwrap();
}

#[test]
fn a_host_function_has_the_host_s_signals() {
    let library = peer_of(&SIGNALLED, &config());
    bind(&library, HostFunction::new(|_, _| Ok(is_blocked(libc::SIGINT).into())));
    assert_eq!(call(&library, "ask", &[]).unwrap(), 0);
    assert!(!is_blocked(libc::SIGINT));
}

#[test]
fn a_host_that_vouches_for_its_handlers_keeps_its_signals() {
    for (config, expected) in [(&mut config(), 1), (config().trust_signal_handlers(), 0)] {
        // A link's callee has the mask of its caller.
        let (library, plain) = (peer_of(&SIGNALLED, config), peer("plain"));
        bind(&library, link(&plain, "ask", &sfi_loader::Signature::integers(0)));
        bind(&plain, HostFunction::new(|_, _| Ok(is_blocked(libc::SIGINT).into())));
        assert_eq!(call(&library, "ask", &[]).unwrap() - 1, expected);
    }
}

/// A write that the reader's end cuts short leaves one pending.
#[test]
fn sigpipe_is_not_let_in_during_a_write() {
    let ((_reader, writer), mut config) = (std::io::pipe().unwrap(), config());
    config.descriptor(3, writer.into()).unwrap();
    config.poll(|| if is_blocked(libc::SIGPIPE) && !is_blocked(libc::SIGINT) { Err("seen".into()) } else { Ok(()) });
    let outcome = call(&peer_of(&SIGNALLED, config.timeout(Duration::from_secs(60))), "write_for_ever", &[]);
    assert!(matches!(outcome, Err(Error::Host(_))), "{outcome:?}");
}

#[test]
fn a_module_s_handler_cannot_resume_outside_the_rules() {
    let library = peer_of(&SIGNALLED, config().timeout(Duration::from_secs(60)));
    bind(&library, HostFunction::new(|_, _| Ok(0)));
    let return_with = |way, register: i32, value| {
        library.reset().unwrap();
        call(&library, "return_with", &[way, register as u64, value])
    };
    let stack = return_with(SPINNING, libc::REG_CR2, 0).unwrap();
    assert_eq!(return_with(ASKING, libc::REG_CR2, 0).unwrap(), stack);
    assert_eq!(return_with(SPINNING, libc::REG_EFL, !0).unwrap(), stack);
    assert_eq!(kind(return_with(SPINNING, libc::REG_RIP, library.base() + 1)), FaultKind::WildBranch);
    assert_eq!(kind(return_with(SPINNING, libc::REG_RSP, 0x7fff_0000_0000)), FaultKind::StackOverflow);
    // It claims to have interrupted code, whose registers the loader would have kept.
    assert_eq!(kind(return_with(IN_A_SYSTEM_CALL, libc::REG_TRAPNO, 2)), FaultKind::StackOverflow);
}

#[test]
fn a_wait_for_a_lock_can_be_cancelled() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("signals/lock");
    LazyLock::force(&SIGNALLED);
    std::fs::write(&path, "").unwrap();
    let mut config = config();
    config.directory(path.parent().unwrap(), Grant::Writable).unwrap().timeout(Duration::from_secs(60));
    let (library, name) = (peer_of(&SIGNALLED, &config), [path.as_os_str().as_bytes(), b"\0"].concat());
    let address = library.enter().unwrap().allocate(name.len()).unwrap();
    library.enter().unwrap().memory_mut().write(address, &name).unwrap();
    assert_eq!(call(&library, "cancel_a_wait_for_a_lock", &[address]).unwrap(), 1);
}
