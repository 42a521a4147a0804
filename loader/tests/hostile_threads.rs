//! Modules whose threads work against the loader, and hosts that meet them at a bad moment.

mod common;

use std::arch::asm;
use std::fs::File;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use common::peers::*;
use sfi_loader::{Domain, Entries, Error, FaultKind, Grant, HostFunction, Module, Region, Wrapper};

const OPTIONS: &[&str] = &["--import=next", "--threads"];
static HOSTILE: LazyLock<Module> = LazyLock::new(|| common::build("hostile_threads", "hostile", OPTIONS));

#[test]
fn a_futex_operation_does_not_write_a_region_that_is_lent_meanwhile() {
    let (library, region) = (peer_of(&HOSTILE, &config()), Region::new(4096).unwrap());
    let lend = || library.enter().unwrap().lend(&region, 0..4096, Grant::ReadOnly, |_, address| address).unwrap();
    call(&library, "keep_setting", &[lend()]).unwrap();
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(1) || call(&library, "count_turns", &[]).unwrap() == 0 {
        lend();
    }
    let word = |guest: &mut sfi_loader::Guest, address| guest.memory().read::<4>(address).unwrap();
    assert_eq!(library.enter().unwrap().lend(&region, 0..4096, Grant::ReadOnly, word).unwrap(), [0; 4]);
}

#[test]
fn files_that_are_closed_but_still_in_use_count_against_the_limit() {
    let mut config = config();
    config.descriptor(3, File::open("/dev/null").unwrap().into()).unwrap();
    let library = peer_of(&HOSTILE, &config);
    assert!((200..=256).contains(&call(&library, "hoard", &[4]).unwrap()));
}

#[test]
fn only_one_of_two_racing_closes_succeeds() {
    let mut config = config();
    config.descriptor(3, File::open("/dev/null").unwrap().into()).unwrap();
    assert_eq!(call(&peer_of(&HOSTILE, &config), "close_twice", &[100_000]).unwrap(), 0);
}

#[test]
fn pages_that_are_written_while_they_are_unmapped_are_still_freed() {
    let mut config = config();
    config.descriptor(3, File::open("/dev/urandom").unwrap().into()).unwrap();
    assert_eq!(call(&peer_of(&HOSTILE, &config), "write_while_unmapping", &[30]).unwrap(), 0);
}

#[test]
fn threads_that_keep_changing_the_mappings_do_not_keep_the_host_out() {
    let (library, (sender, outcome)) = (peer_of(&HOSTILE, config().timeout(Duration::from_secs(1))), mpsc::channel());
    std::thread::spawn(move || sender.send(call(&library, "read_in_a_crowd", &[])));
    let error = outcome.recv_timeout(common::HANG).expect("the call ends").unwrap_err();
    assert_eq!(error.fault().unwrap().kind(), FaultKind::Timeout);
}

/// Each of `malloc`'s arenas takes 64 MiB of the domain, and it would make eight for each processor.
#[test]
fn many_threads_fit_on_a_machine_with_many_processors() {
    let library = peer_of(&HOSTILE, &config());
    let sixty_four = Wrapper::new(|crossing| {
        let address = crossing.arguments.integer[2];
        crossing.answer(8);
        Ok(crossing.guest().memory_mut().write(address, &[0xff; 8])?)
    });
    library.enter().unwrap().wrap(Entries::Syscall(libc::SYS_sched_getaffinity as u64), sixty_four).unwrap();
    assert_eq!(call(&library, "crowd_the_heap", &[255]).unwrap(), 255);
}

#[test]
fn a_memory_limit_that_the_host_sets_covers_the_stacks() {
    let library = peer_of(&HOSTILE, config().memory_limit(100 << 20));
    assert!((8..12).contains(&call(&library, "crowd_the_heap", &[255]).unwrap()));
}

#[test]
fn a_reset_that_is_refused_does_not_disturb_other_threads() {
    let library = &peer_of(&HOSTILE, &config());
    let (attached, inside) = (std::sync::Barrier::new(2), std::sync::Barrier::new(3));
    std::thread::scope(|scope| {
        // Slots are looked at in the order in which they were made.
        let caller = scope.spawn(|| {
            call(library, "nothing", &[]).unwrap();
            attached.wait();
            inside.wait();
            (0..20_000).filter(|_| call(library, "nothing", &[]).is_err()).count()
        });
        attached.wait();
        let _entered = library.enter().unwrap();
        let resetter = scope.spawn(|| {
            inside.wait();
            (0..200_000).all(|_| matches!(library.reset(), Err(Error::Busy)))
        });
        inside.wait();
        assert_eq!((caller.join().unwrap(), resetter.join().unwrap()), (0, true));
    });
}

#[test]
fn a_domain_s_own_thread_cannot_reset_it() {
    let (place, (sender, outcomes)) = (Arc::new(Mutex::new(None::<Domain>)), mpsc::sync_channel(1));
    let inner = place.clone();
    let reset = HostFunction::new(move |_, _| {
        let outcome = inner.lock().unwrap().as_mut().map(Domain::reset);
        Ok(sender.try_send(outcome).is_ok().into())
    });
    let mut domain = place.lock().unwrap();
    let started = domain.insert(Domain::new(&HOSTILE, config().import("next", reset)).unwrap());
    started.call(HOSTILE.function("keep_asking").unwrap(), []).unwrap();
    drop(domain);
    assert!(matches!(outcomes.recv().unwrap(), Some(Err(Error::Busy))));
    let _domain = place.lock().unwrap().take();
}

#[test]
fn a_reset_waits_for_a_view_that_a_host_function_has() {
    let (library, (sender, viewing)) = (peer_of(&HOSTILE, &config()), mpsc::channel());
    bind(
        &library,
        HostFunction::new(move |guest, [address, ..]| {
            guest.memory_mut().raw_view(address, 8, false)?;
            sender.send(())?;
            std::thread::sleep(Duration::from_millis(100));
            Ok(0)
        }),
    );
    call(&library, "keep_asking", &[]).unwrap();
    viewing.recv().unwrap();
    library.reset().unwrap();
}

/// That call would return without a result, and so with whatever the loader left in the registers.
#[test]
fn a_host_s_thread_is_not_parked_in_a_nested_call() {
    let (module, returned) = (common::build("nested_slot", "nested", OPTIONS), Arc::new(OnceLock::new()));
    let (function, seen) = (module.function("start_early").unwrap(), returned.clone());
    let nest = HostFunction::new(move |guest, _| Ok(seen.set(guest.call(function, []).is_ok()).is_ok().into()));
    in_time(|| {
        let library = peer_of(&module, config().import("next", nest.clone()).timeout(Duration::from_secs(1)));
        call(&library, "nothing", &[]).or_else(|error| returned.get().map(|_| 0).ok_or(error))
    });
    assert_eq!(returned.get(), Some(&false));
}

/// Leaves a value in an empty register, and this code's address.
fn use_x87() {
    // SAFETY: it pops what it pushes.
    unsafe { asm!("fldpi", "fstp st(0)", clobber_abi("C")) };
}

/// The x87 and SSE modes as the module's `modes` gives them, and the x87's tags.
fn host_state() -> (u64, u32) {
    let (mut environment, mut mxcsr) = ([0u32; 7], 0u32);
    // SAFETY: they store to those two, and put back the masks that `fnstenv` sets.
    unsafe { asm!("fnstenv [{0}]", "fldenv [{0}]", "stmxcsr [{1}]", in(reg) &mut environment, in(reg) &mut mxcsr) };
    (u64::from(environment[0] as u16) << 32 | u64::from(mxcsr & !0x3f), environment[2] & 0xffff)
}

#[test]
fn floating_point_state_crosses_in_neither_direction() {
    let library = peer_of(&HOSTILE, &config());
    bind(&library, HostFunction::new(|_, _| Ok((use_x87(), 0).1)));
    for before in 0..3 {
        for host_uses_it in [false, true, false] {
            call(&library, "nothing", &[]).unwrap();
            host_uses_it.then(use_x87);
            assert_eq!(call(&library, "x87_bits", &[before]).unwrap(), 0);
        }
    }
    let usual = host_state();
    for (spoil, own) in [("spoil_x87", 0xc7f_0000_1f80), ("spoil_sse", 0x37f_0000_7f80)] {
        library.reset().unwrap();
        call(&library, spoil, &[]).unwrap();
        assert_eq!(host_state(), usual);
        assert_eq!([(); 3].map(|()| call(&library, "modes", &[]).unwrap()), [own; 3]);
        assert_eq!(host_state(), usual);
        assert_eq!(
            std::thread::scope(|it| it.spawn(|| call(&library, "modes", &[])).join()).unwrap().unwrap(),
            usual.0
        );
    }

    // A domain with no modes of its own follows the host's, which are back afterwards.
    library.reset().unwrap();
    // SAFETY: Rust does not use the x87.
    let set_control = |word: u16| unsafe { asm!("fldcw [{}]", in(reg) &word) };
    for control in [0x27f, 0x37f] {
        set_control(control);
        assert_eq!([(); 3].map(|()| call(&library, "modes", &[]).unwrap() >> 32), [u64::from(control); 3]);
        assert_eq!(host_state().0 >> 32, u64::from(control));
    }
}

extern "C" fn handler(_: i32) {}

/// The kernel's `struct sigaction`, by a way that the loader does not see.
fn swap_action(signal: i32, new: Option<&[u64; 4]>) -> [u64; 4] {
    let mut old = [0; 4];
    // SAFETY: it reads one action and writes one.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new.map_or(std::ptr::null(), |new| new), &mut old, 8usize) };
    old
}

fn is_on_the_signal_stack(signal: i32) -> bool {
    swap_action(signal, None)[1] & libc::SA_ONSTACK as u64 != 0
}

#[test]
fn a_handler_gets_the_signal_stack_however_it_is_installed() {
    type Handler = extern "C" fn(i32);
    unsafe extern "C" {
        fn sigset(signal: i32, handler: Handler) -> usize;
        fn bsd_signal(signal: i32, handler: Handler) -> usize;
        fn ssignal(signal: i32, handler: Handler) -> usize;
        fn sysv_signal(signal: i32, handler: Handler) -> usize;
    }
    const FOR_PTHREAD_CANCEL: i32 = 32;
    let library = peer_of(&HOSTILE, &config());
    assert!(is_on_the_signal_stack(FOR_PTHREAD_CANCEL));
    for (signal, install) in (libc::SIGRTMIN()..).zip([sigset, bsd_signal, ssignal, sysv_signal]) {
        // SAFETY: the handler does nothing.
        assert_eq!(unsafe { [install(signal, handler), install(signal, handler)] }, [0, handler as Handler as usize]);
        assert!(is_on_the_signal_stack(signal));
    }
    swap_action(libc::SIGUSR2, Some(&[handler as Handler as usize as u64, 0, 0, 0]));
    let start = Instant::now();
    while !is_on_the_signal_stack(libc::SIGUSR2) {
        call(&library, "nothing", &[]).unwrap();
        assert!(start.elapsed() < common::HANG);
    }
}
