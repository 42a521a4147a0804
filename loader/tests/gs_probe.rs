//! The gates' second check of `%gs`, which matters only when the probe finds the secret through a wrong one.

mod common;

use std::arch::asm;
use std::mem::MaybeUninit;

use sfi_loader::{Config, Domain, Guest, HostFunction, Module};

/// Shifted by less, the address of `BASE` is still on the domain's stack or in its target map.
const READABLE_SHIFT: u64 = 512 << 10;

/// Sets `%gs` so that the probe reads a copy of the guest, secret and all.
fn mislead_probe(guest: &Guest) {
    let copy = Vec::<MaybeUninit<u8>>::with_capacity(size_of_val(guest)).leak().as_mut_ptr();
    let original = std::ptr::from_ref(guest).cast::<MaybeUninit<u8>>();
    assert!((copy.addr().abs_diff(original.addr()) as u64) < READABLE_SHIFT);
    let shifted = guest.base().wrapping_add(copy.addr().wrapping_sub(original.addr()) as u64);
    // SAFETY: the copy has the original's size, and nothing but the loader uses `%gs`.
    unsafe {
        copy.copy_from(original, size_of_val(guest));
        asm!("wrgsbase {}", in(reg) shifted);
    }
}

/// A thread that has once seen a foreign `%gs` never probes again, so each case has its own.
fn on_new_thread(module: &Module, load: fn(&Module, &mut Domain, u64) -> u64) {
    let case = || {
        let mut domain = Domain::new(module, &Config::new()).unwrap();
        let counter = domain.variable("counter").unwrap();
        assert_eq!(load(module, &mut domain, counter), 7);
    };
    std::thread::scope(|scope| scope.spawn(case).join().unwrap());
}

#[test]
fn a_planted_secret_does_not_pass_for_the_domains_base() {
    let exports = ["-lm", "--export=load", "--export=load_after", "--export=counter"];
    let module = common::build("library", "library", &exports);
    on_new_thread(&module, |module, domain, counter| {
        mislead_probe(domain);
        domain.call(module.function("load").unwrap(), [counter]).unwrap()
    });
    on_new_thread(&module, |module, domain, counter| {
        let misleads = HostFunction::new(|guest, _| {
            mislead_probe(guest);
            Ok(0)
        });
        let callback = domain.add_callback(misleads).unwrap();
        domain.call(module.function("load_after").unwrap(), [callback, counter]).unwrap()
    });
}
