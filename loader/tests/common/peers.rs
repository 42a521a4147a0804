//! Domains of `peer.c`, each of which has one import, `next`.

use std::sync::{Arc, LazyLock};

use sfi_loader::{Config, Domain, Error, FaultKind, HostFunction, Module, SharedDomain, Signature};

pub static PEER: LazyLock<Module> = LazyLock::new(|| crate::common::build("peer", "peer", &["--import=next"]));

pub type Peer = Arc<SharedDomain>;

pub fn config() -> Config {
    Config::new().import("next", HostFunction::constant(0)).clone()
}

pub fn peer_of(module: &Module, config: &Config) -> Peer {
    Arc::new(SharedDomain::new(in_time(|| Domain::new(module, config))))
}

/// A time limit is elapsed time, so a machine that stalls can use it up on work that takes none.
pub fn in_time<T>(mut work: impl FnMut() -> Result<T, Error>) -> T {
    for _ in 0..10 {
        match work() {
            Err(error) if error.fault().is_some_and(|fault| fault.kind() == FaultKind::Timeout) => {}
            outcome => return outcome.unwrap(),
        }
    }
    panic!("it ran out of time again and again");
}

pub fn peer(name: &str) -> Peer {
    peer_of(&PEER, config().name(name))
}

pub fn call(peer: &Peer, name: &str, arguments: &[u64]) -> Result<u64, Error> {
    peer.call(&peer.module().function(name).unwrap(), arguments)
}

pub fn link(callee: &Peer, name: &str, signature: &Signature) -> HostFunction {
    HostFunction::link(callee, callee.module().function(name).unwrap(), signature).unwrap()
}

pub fn bind(caller: &Peer, to: HostFunction) {
    caller.enter().unwrap().rebind("next", to).unwrap();
}

/// The gate calls a domain by itself only once one thread has entered it many times.
pub fn warm(peer: &Peer) {
    (0..600).for_each(|_| drop(peer.enter().unwrap()));
}
