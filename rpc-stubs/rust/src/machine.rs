//! Where a library runs, and the few things that the stubs ask of that place.

use sfi_loader::{Guest, SharedDomain};

use crate::Result;
use crate::native::Native;

pub(crate) enum Machine<'a> {
    /// It is entered for each step, so that other threads and domains can call it in between.
    Domain(&'a SharedDomain),
    /// In a host function.
    Guest(&'a mut Guest),
    Native(Native),
}

impl Machine<'_> {
    #[inline(always)]
    pub fn look<T>(
        &self,
        domain: impl FnOnce(&Guest) -> Result<T>,
        native: impl FnOnce(&Native) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Domain(shared) => domain(&shared.enter()?),
            Self::Guest(guest) => domain(guest),
            Self::Native(linked) => native(linked),
        }
    }

    #[inline(always)]
    pub fn act<T>(
        &mut self,
        domain: impl FnOnce(&mut Guest) -> Result<T>,
        native: impl FnOnce(&mut Native) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Domain(shared) => domain(&mut shared.enter()?),
            Self::Guest(guest) => domain(guest),
            Self::Native(linked) => native(linked),
        }
    }

    pub fn check(&self, address: u64, size: usize, writable: bool) -> Result<()> {
        self.look(|guest| guest.memory().check_range(address, size, writable), |it| it.view(address, size).map(drop))
    }

    /// `body` sees bytes that cannot change, even if the domain's can.
    pub fn read<T>(&self, address: u64, size: usize, body: impl Fn(&[u8]) -> T) -> Result<T> {
        let domain = |guest: &Guest| match is_steady(guest, address) {
            true => guest.memory().view(address, size).map(&body),
            false => Ok(body(&guest.memory().read_vec(address, size)?)),
        };
        self.look(domain, |native| native.view(address, size).map(&body))
    }

    /// `body` must write all of the bytes.
    pub fn write(&mut self, address: u64, size: usize, body: impl Fn(&mut [u8])) -> Result<()> {
        let domain = |guest: &mut Guest| {
            if is_steady(guest, address) {
                return guest.memory_mut().view_mut(address, size).map(&body);
            }
            guest.memory().check_range(address, size, true)?;
            let mut bytes = vec![0; size];
            body(&mut bytes);
            guest.memory_mut().write(address, &bytes)
        };
        self.act(domain, |native| native.view_mut(address, size).map(&body))
    }
}

/// Whether no other thread or domain can write there.
fn is_steady(guest: &Guest, address: u64) -> bool {
    !guest.module().image().has_threads() && !guest.memory().is_shared(address)
}
