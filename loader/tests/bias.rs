//! A domain with threads blocks no signal while one thread is inside, and must do so before another can write it.

mod common;

use std::arch::asm;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use common::peers::*;
use common::storm::in_a_storm;
use sfi_loader::{Grant, HostFunction, Module, Region};

static BIASED: LazyLock<Module> = LazyLock::new(|| common::build("biased", "biased", &["--import=next", "--threads"]));

/// Enough for a thread that is alone to get the bias.
const BIASING_CALLS: u64 = 5000;

/// What the handler has seen. The tests take turns with it.
static TURN: Mutex<()> = Mutex::new(());
static BASE: AtomicU64 = AtomicU64::new(0);
static HAS_COMPANY: AtomicBool = AtomicBool::new(false);
static RUNS: AtomicU64 = AtomicU64::new(0);
static RUNS_IN_DOMAIN: AtomicU64 = AtomicU64::new(0);
static RUNS_WITHIN_REACH: AtomicU64 = AtomicU64::new(0);

extern "C" fn count(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    if context.addr() as u64 >> 32 == BASE.load(SeqCst) >> 32 {
        RUNS_IN_DOMAIN.fetch_add(1, SeqCst);
        RUNS_WITHIN_REACH.fetch_add(HAS_COMPANY.load(SeqCst).into(), SeqCst);
    }
    RUNS.fetch_add(1, SeqCst);
}

fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < common::HANG);
        std::thread::yield_now();
    }
}

fn wait_for_handlers() {
    let before = RUNS.load(SeqCst);
    wait_until(|| RUNS.load(SeqCst) > before + 5);
}

/// Returns once a handler has run on the module's stack, which shows that this thread has the bias.
fn get_bias(library: &Peer) {
    let before = RUNS_IN_DOMAIN.load(SeqCst);
    wait_until(|| call(library, "recurse", &[1000]).unwrap() == 9000 && RUNS_IN_DOMAIN.load(SeqCst) > before);
}

/// Fails if a handler ran on the module's stack while `body` said that another could write it.
fn with_unseen_handler(body: impl FnOnce(&Peer)) {
    let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let library = peer_of(&BIASED, &config());
    BASE.store(library.base(), SeqCst);
    HAS_COMPANY.store(false, SeqCst);
    in_a_storm(libc::SIGUSR1, count, || body(&library));
    assert_eq!(RUNS_WITHIN_REACH.swap(0, SeqCst), 0);
}

fn with_company(body: impl FnOnce()) {
    HAS_COMPANY.store(true, SeqCst);
    body();
    HAS_COMPANY.store(false, SeqCst);
}

/// Calls a function that spins, and ends that from another thread that comes inside meanwhile.
fn with_visitor(library: &Peer, function: &str) -> u64 {
    let (flag, has_started) = (call(library, "spin_flag", &[]).unwrap(), Arc::new(AtomicBool::new(false)));
    let started = has_started.clone();
    bind(library, HostFunction::new(move |_, _| Ok(started.swap(true, SeqCst).into())));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until(|| has_started.load(SeqCst));
            wait_for_handlers();
            let mut guest = library.enter().unwrap();
            with_company(wait_for_handlers);
            guest.memory_mut().write(flag, &[0]).unwrap();
        });
        if function == "spin_and_meddle" {
            // SAFETY: the x87 registers are free here, and `emms` leaves them so.
            unsafe { asm!("movq mm3, {}", "emms", in(reg) 0x5ec2e7u64, out("mm3") _) };
        }
        call(library, function, &[]).unwrap()
    })
}

#[test]
fn a_handler_in_the_middle_of_a_return_leaves_thread_local_data_alone() {
    thread_local!(static CANARY: [AtomicU64; 512] = const { [const { AtomicU64::new(7) }; _] });
    with_unseen_handler(|library| {
        (0..300).for_each(|_| get_bias(library));
        CANARY.with(|words| assert!(words.iter().all(|word| word.load(SeqCst) == 7)));
    });
}

#[test]
fn another_host_thread_comes_inside_only_once_signals_are_held_back() {
    with_unseen_handler(|library| {
        for _ in 0..5 {
            get_bias(library);
            with_visitor(library, "spin");
        }
    });
}

#[test]
fn a_host_function_that_blocks_every_signal_does_not_shut_others_out() {
    with_unseen_handler(|library| {
        let (flag, has_started) = (call(library, "spin_flag", &[]).unwrap(), Arc::new(AtomicBool::new(false)));
        let started = has_started.clone();
        let block_all = move |_: &mut sfi_loader::Guest, _| {
            let all = [u64::MAX; size_of::<libc::sigset_t>() / 8];
            // SAFETY: it has the size of a set of signals, and any bits are one.
            unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr().cast(), ptr::null_mut()) };
            Ok(started.swap(true, SeqCst).into())
        };
        bind(library, HostFunction::new(block_all));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..BIASING_CALLS).for_each(|_| _ = call(library, "nothing", &[]).unwrap());
                call(library, "spin", &[]).unwrap()
            });
            wait_until(|| has_started.load(SeqCst));
            library.enter().unwrap().memory_mut().write(flag, &[0]).unwrap();
        });
    });
}

/// glibc gives a new thread the stack of one that has ended, and with it the same id.
#[test]
fn a_new_thread_does_not_inherit_the_bias_of_one_that_has_ended() {
    let (library, other) = (peer_of(&BIASED, &config()), peer_of(&PEER, &config()));
    for _ in 0..4 {
        let count = || {
            call(&other, "keep", &[0]).unwrap();
            (1..BIASING_CALLS).all(|calls| call(&library, "count_calls_of_thread", &[]).unwrap() == calls)
        };
        assert!(std::thread::scope(|scope| scope.spawn(count).join().unwrap()));
    }
}

#[test]
fn an_idle_worker_is_no_company_until_it_wakes() {
    with_unseen_handler(|library| {
        let work = |_: &mut sfi_loader::Guest, _| {
            with_company(wait_for_handlers);
            Ok(0)
        };
        bind(library, HostFunction::new(work));
        assert_eq!(call(library, "start_worker", &[]).unwrap(), 0);
        for _ in 0..5 {
            get_bias(library);
            call(library, "spin_and_wake_worker", &[]).unwrap();
        }
    });
}

#[test]
fn a_live_view_or_a_writable_region_ends_the_bias_while_it_lasts() {
    with_unseen_handler(|library| {
        let run_a_while = || {
            let before = RUNS.load(SeqCst);
            wait_until(|| call(library, "recurse", &[1000]).is_ok() && RUNS.load(SeqCst) > before + 300);
        };
        let (flag, region) = (call(library, "spin_flag", &[]).unwrap(), Region::new(4096).unwrap());
        get_bias(library);
        let view = library.enter().unwrap().memory_mut().pin(flag, 1).unwrap();
        with_company(run_a_while);
        drop(view);
        get_bias(library);
        library.enter().unwrap().share(&region, Grant::Writable).unwrap();
        with_company(run_a_while);
        library.enter().unwrap().unshare(&region).unwrap();
        get_bias(library);
    });
}

#[test]
fn the_floating_point_state_stays_apart_when_the_bias_ends_during_a_call() {
    fn modes() -> u32 {
        let mut word = 0u32;
        // SAFETY: it writes `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut word) };
        word & !0x3f
    }
    with_unseen_handler(|library| {
        let before = modes();
        get_bias(library);
        assert_eq!((with_visitor(library, "spin_and_meddle"), modes()), (0, before));

        // Another thread finds the lazy pages shut, and opens them for both.
        library.reset().unwrap();
        get_bias(library);
        std::thread::scope(|scope| scope.spawn(|| call(library, "meddle_with_floats", &[]).unwrap()).join().unwrap());
        assert_eq!((call(library, "meddle_with_floats", &[]).unwrap(), modes()), (0, before));
    });
}
