//! Shared memory. `returns.rs` shows that it lets nobody race a return.

mod common;

use common::peers::*;
use sfi_loader::{Error, FaultKind, Grant, HostFunction, Module, Region, Signature};

const PAGE: usize = 4096;

fn sharer(module: &Module, region: &Region, grant: Grant) -> (Peer, u64) {
    let peer = peer_of(module, config().share(region, grant));
    let address = peer.base() + u64::from(region.offset());
    (peer, address)
}

fn word(region: &Region, index: usize) -> u64 {
    let mut bytes = [0; 8];
    region.read(index, &mut bytes).map(|()| u64::from_le_bytes(bytes)).unwrap()
}

fn kind(outcome: Result<u64, Error>) -> Option<FaultKind> {
    Some(outcome.err()?.fault()?.kind())
}

#[test]
fn a_list_built_in_one_domain_is_walked_in_another() {
    let matching = common::build("peer", "matching", &["--import=next", "--mode=match"]);
    for module in [&*PEER, &matching] {
        let region = Region::new(PAGE).unwrap();
        let ((builder, nodes), (walker, _)) =
            (sharer(module, &region, Grant::Writable), sharer(module, &region, Grant::Writable));
        let head = call(&builder, "build", &[nodes, 10]).unwrap();
        assert_eq!(call(&walker, "walk", &[head]).unwrap(), 45 + 20);
        call(&walker, "increment_all", &[head]).unwrap();
        bind(&builder, link(&walker, "walk", &Signature::integers(1)));
        warm(&walker);
        assert_eq!(call(&builder, "ask", &[head]).unwrap(), 55 + 20 + 1);

        let second = word(&region, region.locate(head).unwrap());
        assert_eq!(word(&region, region.locate(second).unwrap() + 8), 9);
        assert_eq!(walker.enter().unwrap().memory().c_string(second + 16, 16).unwrap(), c"n8");
        assert_eq!(call(&walker, "load", &[region.as_ptr().addr() as u64 + 8]).unwrap(), 1);
    }
    let (peer, address) = sharer(&matching, &Region::new(PAGE).unwrap(), Grant::Writable);
    assert_eq!(kind(call(&peer, "load", &[address + (1 << 32) + PAGE as u64])), Some(FaultKind::OutsideDomain));
}

#[test]
fn a_module_cannot_change_how_a_region_is_mapped() {
    let region = Region::new(PAGE).unwrap();
    region.write(0, &[7]).unwrap();
    let (peer, address) = sharer(&PEER, &region, Grant::ReadOnly);
    for name in ["unmap", "unprotect", "map_over"] {
        assert_eq!(call(&peer, name, &[address]).unwrap() as i32, -1);
    }
    assert!(peer.enter().unwrap().memory_mut().write(address, &[1]).is_err());
    assert_eq!(kind(call(&peer, "store", &[address, 1])), Some(FaultKind::WildAccess));
    for _ in 0..3 {
        peer.reset().unwrap();
        assert_eq!(call(&peer, "load", &[address]).unwrap(), 7);
    }
    peer.enter().unwrap().unshare(&region).unwrap();
    assert_eq!(call(&peer, "map_over", &[address]).unwrap(), address);
    assert_eq!(call(&peer, "load", &[address]).unwrap(), 0);
    assert!(peer.enter().unwrap().share(&region, Grant::ReadOnly).is_err());
}

#[test]
fn a_restored_snapshot_leaves_a_region_alone() {
    let (peer, region) = (peer("peer"), Region::new(PAGE).unwrap());
    peer.reset().unwrap();
    let address = peer.enter().unwrap().share(&region, Grant::Writable).unwrap();
    call(&peer, "store", &[address, 5]).unwrap();
    call(&peer, "map_over", &[address + 8 * PAGE as u64]).unwrap();
    peer.reset().unwrap();
    assert_eq!(call(&peer, "load", &[address]).unwrap(), 5);
}

#[test]
fn a_lent_window_is_only_its_pages_and_is_gone_afterwards() {
    let (peer, region) = (peer("peer"), Region::new(3 * PAGE).unwrap());
    let lent = |name: &str, distance: i64| {
        let body = |guest: &mut sfi_loader::Guest, address: u64| {
            guest.call(PEER.function(name).unwrap(), [address.wrapping_add_signed(distance), 9])
        };
        let outcome = peer.enter().unwrap().lend(&region, PAGE..2 * PAGE, Grant::Writable, body).unwrap();
        peer.reset().map(|()| outcome).unwrap()
    };
    lent("store", 0).unwrap();
    assert_eq!(word(&region, PAGE), 9);
    assert_eq!([-8, PAGE as i64].map(|distance| kind(lent("load", distance))), [Some(FaultKind::WildAccess); 2]);
    let address = peer.enter().unwrap().lend(&region, 0..PAGE, Grant::ReadOnly, |_, address| address).unwrap();
    assert_eq!(kind(call(&peer, "load", &[address])), Some(FaultKind::WildAccess));
    assert!(peer.enter().unwrap().lend(&region, 1..PAGE, Grant::ReadOnly, |_, _| ()).is_err());
}

#[test]
fn sharers_write_at_the_same_time_with_threads_or_without() {
    let region = Region::new(PAGE).unwrap();
    let with_threads = common::build("peer", "threaded", &["--import=next", "--threads"]);
    let (waiting, _) = sharer(&PEER, &region, Grant::Writable);
    let others = [&*PEER, &with_threads].map(|module| sharer(module, &region, Grant::Writable));
    let inner = region.clone();
    let update = HostFunction::new(move |_, _| {
        let write_all = || {
            for (index, (other, address)) in (0..).zip(&others) {
                call(other, "store", &[address + 8 * index, 1 + index]).unwrap();
            }
            inner.write(16, &[3]).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(write_all).join().unwrap());
        Ok(0)
    });
    bind(&waiting, update);
    call(&waiting, "ask", &[]).unwrap();
    assert_eq!([0, 8, 16].map(|index| word(&region, index)), [1, 2, 3]);
}

#[test]
fn the_child_of_a_fork_shares_nothing_with_its_parent() {
    let region = Region::new(64 * PAGE).unwrap();
    let (peer, address) = sharer(&PEER, &region, Grant::Writable);
    region.write(9 * PAGE, &[1]).unwrap();
    // SAFETY: the child only calls the loader, and exits.
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let is_right = call(&peer, "load", &[address + 9 * PAGE as u64]).ok() == Some(1)
            && call(&peer, "store", &[address, 2]).is_ok()
            && word(&region, 0) == 2;
        // SAFETY: it ends the child.
        unsafe { libc::_exit((!is_right).into()) }
    }
    region.write(9 * PAGE, &[3]).unwrap();
    // SAFETY: it writes `status`.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, word(&region, 0)), (0, 0));
}

#[test]
fn regions_refuse_bad_sizes_and_offsets() {
    assert!([0, 3 << 30, usize::MAX].iter().all(|&size| Region::new(size).is_err()));
    assert!([0, 0x7000_0001, 0xffff_f000].iter().all(|&offset| Region::at(offset, PAGE).is_err()));
    let region = Region::at(0x7000_0000, 1).unwrap();
    assert_eq!((region.as_ptr().addr() as u32, region.size()), (0x7000_0000, PAGE));
    assert!(region.write(PAGE - 1, &[0, 0]).is_err() && region.read(usize::MAX, &mut [0]).is_err());
}
