//! The host's signals and a module's own, in a domain with threads.

mod common;

use std::ffi::c_void;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Barrier, LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use common::peers::*;
use common::storm::{in_a_storm, install_unseen};
use sfi_loader::{Entries, Error, FaultKind, Grant, HostFunction, Module, Signature, Wrapper};

static SIGNALLED: LazyLock<Module> =
    LazyLock::new(|| common::build("signalled", "signalled", &["--import=next", "--threads"]));

// Where `return_with` is interrupted.
const IN_A_SYSTEM_CALL: u64 = 0;
const SPINNING: u64 = 1;
const ASKING: u64 = 2;

extern "C" fn end(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: it is this handler's.
    unsafe { sfi_loader::interrupt(context) };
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
fn an_unseen_handler_never_runs_on_a_stack_that_another_could_write() {
    static BASE: AtomicU64 = AtomicU64::new(0);
    static RUNS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    extern "C" fn count(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
        RUNS[usize::from(context.addr() as u64 >> 32 == BASE.load(SeqCst) >> 32)].fetch_add(1, SeqCst);
    }
    let library = peer_of(&SIGNALLED, &config());
    BASE.store(library.base(), SeqCst);
    let flag = call(&library, "spin_flag", &[]).unwrap();
    let _view = library.enter().unwrap().memory_mut().pin(flag, 1).unwrap();
    in_a_storm(libc::SIGUSR1, count, || {
        while RUNS[0].load(SeqCst) < 100 {
            call(&library, "count_down", &[1_000_000]).unwrap();
        }
    });
    assert_eq!(RUNS[1].load(SeqCst), 0);
}

#[test]
fn a_handler_can_end_a_call_that_held_its_signal_back() {
    let library = peer_of(&SIGNALLED, &config());
    let outcome = in_a_storm(libc::SIGUSR2, end, || call(&library, "count_down", &[u64::MAX]));
    assert_eq!(kind(outcome), FaultKind::Cancelled);
    library.reset().unwrap();
    call(&library, "count_down", &[10_000_000]).unwrap();
}

/// Runs `body` on another thread while this one is in the module's code, which then calls the host.
fn while_spinning<T: Send>(library: &Peer, body: impl FnOnce() -> T + Send) -> (Result<u64, Error>, T) {
    let flag = call(library, "spin_flag", &[]).unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            let mut guest = library.enter().unwrap();
            while guest.memory().read(flag).unwrap() == [0] {
                std::thread::yield_now();
            }
            (body(), guest.memory_mut().write(flag, &[0]).unwrap()).0
        });
        (call(library, "spin_and_ask", &[]), other.join().unwrap())
    })
}

#[test]
fn a_handler_can_end_a_call_as_a_host_function_lets_its_signal_in() {
    install_unseen(libc::SIGALRM, end);
    // SAFETY: it has no precondition.
    let (library, target) = (peer_of(&SIGNALLED, &config()), unsafe { libc::pthread_self() });
    bind(&library, HostFunction::new(|_, _| Ok(0)));
    // SAFETY: the thread outlives the sender.
    let attempt = |_| while_spinning(&library, || unsafe { libc::pthread_kill(target, libc::SIGALRM) }).0.err();
    // One that comes just as a tick has let signals in finds the loader's own code.
    assert_eq!(kind((0..5).find_map(attempt).map_or(Ok(0), Err)), FaultKind::Cancelled);
}

#[test]
fn the_host_s_code_has_the_host_s_signals() {
    let (library, plain) = (peer_of(&SIGNALLED, &config()), peer("plain"));
    let look = HostFunction::new(|_, _| Ok(is_blocked(libc::SIGINT).into()));
    bind(&library, look.clone());
    assert_eq!(call(&library, "ask", &[]).unwrap(), 0);

    bind(&plain, look);
    bind(&library, link(&plain, "ask", &Signature::integers(0)));
    assert_eq!(call(&library, "ask", &[]).unwrap() - 1, 0, "under a link");

    let look = Wrapper::new(|crossing| {
        crossing.answer(is_blocked(libc::SIGINT).into());
        Ok(())
    });
    library.enter().unwrap().wrap(Entries::Syscall(libc::SYS_getppid as u64), look).unwrap();
    assert_eq!(call(&library, "get_parent", &[]).unwrap(), 0, "in a system call");
    assert!(!is_blocked(libc::SIGINT));
}

#[test]
fn a_host_that_vouches_for_its_handlers_keeps_its_signals() {
    let status = std::fs::canonicalize("/proc/thread-self/status").unwrap();
    let is_held = || !std::fs::read_to_string(&status).unwrap().contains("SigBlk:\t0000");
    assert!(!while_spinning(&peer_of(&SIGNALLED, config().trust_signal_handlers()), is_held).1);
    // Each tick lets them in for a moment.
    let start = Instant::now();
    let is_ever_held = || std::iter::repeat_with(is_held).take_while(|_| start.elapsed() < common::HANG).any(|it| it);
    assert!(while_spinning(&peer_of(&SIGNALLED, &config()), is_ever_held).1);
}

#[test]
fn a_time_limit_ends_a_wrapped_system_call_on_a_thread_that_blocks_everything() {
    let (library, (sender, outcome)) =
        (peer_of(&SIGNALLED, config().timeout(Duration::from_millis(300))), mpsc::channel());
    library.enter().unwrap().wrap(Entries::Syscalls, Wrapper::new(|_| Ok(()))).unwrap();
    std::thread::spawn(move || {
        // SAFETY: it changes only this thread's mask.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        }
        sender.send((kind(call(&library, "sleep_for_ever", &[])), is_blocked(libc::SIGURG)))
    });
    assert_eq!(outcome.recv_timeout(common::HANG), Ok((FaultKind::Timeout, true)));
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
    assert_eq!(kind(return_with(IN_A_SYSTEM_CALL, libc::REG_RIP, library.base() + 1)), FaultKind::WildBranch);
    library.reset().unwrap();
    assert_eq!(kind(call(&library, "resume_nothing", &[])), FaultKind::StackOverflow);
}

#[test]
fn a_loop_of_host_calls_takes_its_signals() {
    let library = peer_of(&SIGNALLED, config().timeout(Duration::from_secs(60)));
    bind(&library, HostFunction::new(|_, [number, ..]| Ok(number + 1)));
    assert_eq!(call(&library, "ask_under_signals", &[]).unwrap(), 0);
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

#[test]
fn a_handler_after_a_system_call_leaves_the_vector_registers() {
    assert_eq!(call(&peer_of(&SIGNALLED, &config()), "keep_a_vector", &[7]).unwrap(), 7);
}

#[test]
fn a_signal_for_the_process_goes_on_to_a_thread_that_can_take_it() {
    const CHOSEN: u64 = 0;
    const RECEIVED: u64 = 3;
    for suspends in [0, 1] {
        let (library, meeting, (sender, receipt)) = (peer_of(&SIGNALLED, &config()), Barrier::new(2), mpsc::channel());
        let step = move |_: &mut sfi_loader::Guest, [step, ..]: [u64; 6]| {
            match step {
                CHOSEN => _ = [meeting.wait(), meeting.wait()],
                RECEIVED => sender.send(())?,
                _ => _ = meeting.wait(),
            }
            Ok(0)
        };
        bind(&library, HostFunction::new(step));
        let canceller = library.enter().unwrap().canceller();
        std::thread::scope(|scope| {
            let caller = scope.spawn(|| call(&library, "overlook_a_signal", &[suspends]));
            let outcome = receipt.recv_timeout(common::HANG);
            while !caller.is_finished() {
                canceller.cancel();
                std::thread::yield_now();
            }
            outcome.expect("some thread handles it");
        });
    }
}

#[test]
fn a_signal_that_another_thread_takes_breaks_no_system_call() {
    assert_eq!(call(&peer_of(&SIGNALLED, &config()), "compete_for_signals", &[30_000]).unwrap(), 0);
}

#[test]
fn ppoll_and_pselect_wait_with_the_mask_that_they_are_given() {
    for selects in [0, 1] {
        let library = peer_of(&SIGNALLED, config().timeout(common::HANG));
        assert_eq!(call(&library, "wait_with_a_mask", &[selects]).unwrap(), 1);
    }
}

#[test]
fn a_refused_nested_call_leaves_the_reason_to_the_outer_one() {
    let (library, meeting) = (peer_of(&SIGNALLED, &config()), std::sync::Arc::new(Barrier::new(2)));
    let inside = meeting.clone();
    let nest = move |guest: &mut sfi_loader::Guest, _| {
        _ = [inside.wait(), inside.wait()];
        Ok(guest.call(guest.module().function("get_parent")?, [])?)
    };
    bind(&library, HostFunction::new(nest));
    std::thread::scope(|scope| {
        let outer = scope.spawn(|| call(&library, "ask", &[]));
        meeting.wait();
        let stopped = call(&library, "store", &[0]);
        meeting.wait();
        assert_eq!([kind(stopped), kind(outer.join().unwrap())], [FaultKind::WildAccess; 2]);
    });
}
