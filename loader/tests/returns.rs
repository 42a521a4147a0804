//! No `ret` runs on a stack that someone else can write.

mod common;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use common::peers::*;
use sfi_loader::{Config, Domain, Entries, Error, FaultKind, Grant, HostFunction, Module, Pinned, Region, Wrapper};
use sfi_verifier::layout::{BASE_SLOT, IMAGE_START, SPILL_PAGE};

static STACKS: LazyLock<Module> = LazyLock::new(|| common::build("stacks", "stacks", &["--import=next"]));

const SIZE: usize = 64 << 10;
const ROUNDS: u64 = 200_000;
const RETURNING: [&str; 4] = ["return_on", "import_on", "keep_on", "pop_on"];

fn domain(config: &Config) -> Domain {
    Domain::new(&STACKS, config).unwrap()
}

fn run<const N: usize>(domain: &mut Domain, name: &str, arguments: [u64; N]) -> Result<u64, Error> {
    domain.call(STACKS.function(name).unwrap(), arguments)
}

/// Whether other stacks are allowed, and whether returns are jumps.
fn state(domain: &mut Domain) -> (bool, bool) {
    let words = run(domain, "stack_limit", []).unwrap();
    (words as u32 != BASE_SLOT, words >> 32 != 0)
}

fn view(domain: &mut Domain) -> (u64, Pinned) {
    let address = domain.allocate(SIZE).unwrap();
    (address, domain.memory_mut().pin(address, SIZE).unwrap())
}

/// Runs `body` again and again, while another thread keeps changing the upper half of the word below `top`.
/// A guard checks only the lower half, so nothing faults. A `ret` that read the word again would kill the process.
fn race(top: usize, mut body: impl FnMut()) {
    let (is_over, writes) = (AtomicBool::new(false), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: each caller keeps the word mapped, and it is aligned.
            let half = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(top - 4)) };
            while !is_over.load(Relaxed) {
                half.store(0x1234, Relaxed);
                writes.fetch_add(1, Relaxed);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..5 {
                let before = writes.load(Relaxed);
                while writes.load(Relaxed) == before {
                    body();
                }
            }
        }));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_live_view_cannot_race_a_return() {
    for name in RETURNING {
        let mut domain = domain(&config());
        let (address, _view) = view(&mut domain);
        let top = address + 1024;
        race(top as usize, || assert_eq!(run(&mut domain, name, [top, ROUNDS]).unwrap(), 0, "{name}"));
    }
}

#[test]
fn nor_can_one_that_is_taken_after_the_stack_has_moved() {
    let mut domain = domain(&config());
    let top = domain.allocate(SIZE).unwrap() + 1024;
    run(&mut domain, "return_on", [top, 1]).unwrap();
    assert_eq!(state(&mut domain), (true, false));
    let _view = domain.memory_mut().pin(top - 8, 8).unwrap();
    race(top as usize, || assert_eq!(run(&mut domain, "return_on", [top, ROUNDS]).unwrap(), 0));
}

#[test]
fn nor_can_a_view_that_the_host_keeps_for_too_long() {
    let mut domain = domain(&config());
    let top = domain.allocate(SIZE).unwrap() + 1024;
    domain.memory_mut().raw_view(top - 8, 8, true).unwrap();
    race(top as usize, || assert_eq!(run(&mut domain, "return_on", [top, ROUNDS]).unwrap(), 0));
}

#[test]
fn nor_can_any_writer_of_a_region() {
    let region = Region::new(SIZE).unwrap();
    let mut domain = domain(config().share(&region, Grant::Writable));
    let top = domain.base() + u64::from(region.offset()) + 1024;
    for name in RETURNING {
        // The region outlasts a reset.
        domain.reset().unwrap();
        let top_for_host = region.as_ptr().expose_provenance() + 1024;
        race(top_for_host, || assert_eq!(run(&mut domain, name, [top, ROUNDS]).unwrap(), 0, "{name}"));
    }
}

#[test]
fn a_signal_handler_s_return_cannot_move_the_stack_unseen() {
    let region = Region::new(SIZE).unwrap();
    let mut domain = domain(config().share(&region, Grant::Writable));
    let top = domain.base() + u64::from(region.offset()) + 1024;
    race(region.as_ptr().expose_provenance() + 1024, || {
        let error = run(&mut domain, "return_after_signal", [top, ROUNDS]).unwrap_err();
        assert_eq!(error.fault().and_then(|fault| fault.exit_status()), Some(0), "{error}");
        domain.reset().unwrap();
    });
}

#[test]
fn the_stack_pointer_cannot_step_up_to_the_data() {
    let mut domain = domain(&config());
    let error = run(&mut domain, "walk_up", []).unwrap_err();
    let fault = error.fault().unwrap();
    assert_eq!(fault.kind(), FaultKind::WildAccess);
    assert!((BASE_SLOT..IMAGE_START).contains(&(fault.address().unwrap() as u32)), "{fault}");
}

#[test]
fn returns_become_jumps_only_when_both_hazards_meet_and_until_a_reset() {
    let mut domain = domain(&config());
    for _ in 0..4 {
        assert_eq!(state(&mut domain), (false, false));
        let (stack, pinned) = view(&mut domain);
        assert_eq!(state(&mut domain), (false, false));
        assert_eq!(run(&mut domain, "on_coroutine", [stack, SIZE as u64]).unwrap(), 35);
        assert_eq!(state(&mut domain), (true, true));
        drop(pinned);
        domain.reset().unwrap();

        let stack = domain.allocate(SIZE).unwrap();
        assert_eq!(run(&mut domain, "on_coroutine", [stack, SIZE as u64]).unwrap(), 35);
        assert_eq!(state(&mut domain), (true, false));
        domain.reset().unwrap();
    }
}

#[test]
fn a_host_function_may_keep_a_view_of_its_caller_s_stack() {
    let kept = Arc::new(Mutex::new(None));
    let place = kept.clone();
    let fill = HostFunction::new(move |guest, [address, ..]| {
        if address != 0 {
            let pinned = guest.memory_mut().pin(address, 8)?;
            // SAFETY: the view is of eight bytes, which the module has aligned.
            unsafe { pinned.as_ptr().cast::<u64>().write(40) };
            *place.lock().unwrap() = Some(pinned);
        }
        Ok(0)
    });
    let mut domain = domain(Config::new().import("next", fill));
    assert_eq!(run(&mut domain, "lend_stack", []).unwrap(), 43);
    assert_eq!(state(&mut domain), (true, true));
    let spill_page = domain.base() + u64::from(SPILL_PAGE);
    assert!(domain.memory_mut().pin(spill_page - 8, 9).is_err());
}

#[test]
fn a_view_that_is_pinned_during_start_up_still_counts_afterwards() {
    let (kept, is_armed) = (Arc::new(Mutex::new(None)), Arc::new(AtomicBool::new(false)));
    let (place, trigger) = (kept.clone(), is_armed.clone());
    let pin_once = Wrapper::new(move |crossing| {
        if trigger.swap(false, Relaxed) {
            let guest = crossing.guest();
            let on_stack = guest.base() + u64::from(SPILL_PAGE) - 8;
            *place.lock().unwrap() = Some(guest.memory_mut().pin(on_stack, 8)?);
        }
        Ok(())
    });
    let nothing = HostFunction::new(|_, _| Ok(0));
    let mut domain = domain(Config::new().import("next", nothing).wrap(Entries::Syscalls, pin_once));
    is_armed.store(true, Relaxed);
    domain.reset().unwrap();
    assert!(kept.lock().unwrap().is_some() && state(&mut domain).1);
}
