//! What a library has only in a fault domain: links to others, wrappers and shared memory.

use std::sync::Arc;

use sfi_loader::{Description, Grant, HostFunction, Region, SharedDomain};

use crate::machine::Machine;
use crate::{Builder, Interface, Library, Ptr, Result, Sandbox, invalid};

const NO_DOMAIN: &str = "with `--backend none` the library has no domain";

impl<I: Interface> Library<I> {
    /// For the loader's own API, such as `rebind` and `wrap`. With `--backend none` there is no domain.
    pub fn domain(&self) -> Result<&Arc<SharedDomain>> {
        self.shared_domain().map_or_else(|| invalid(NO_DOMAIN), Ok)
    }

    /// Lets another domain call the function `name`, with its arguments copied between the two.
    pub fn link(&self, name: &str) -> Result<HostFunction> {
        self.link_with(name, &[])
    }

    /// The same, with first arguments that the caller can neither see nor forge.
    pub fn link_with(&self, name: &str, constants: &[u64]) -> Result<HostFunction> {
        Description::parse(I::LINKS)?.link_with(self.domain()?, name, constants)
    }

    /// Maps a region until the domain's `unshare`, even across a reset.
    pub fn share<T>(&self, region: &Region, grant: Grant) -> Result<Ptr<T>> {
        self.domain()?.enter()?.share(region, grant).map(Ptr::from_address)
    }
}

impl<I: Interface> Builder<I> {
    /// Links each import that is one of `callee`'s functions. With `--backend none` the linker does that.
    pub fn link_all<J: Interface>(&mut self, callee: &Library<J>) -> Result<()> {
        let Some(module) = &self.module else { return Ok(()) };
        Description::parse(J::LINKS)?.link_all(callee.domain()?, module, &mut self.config)
    }
}

impl<I: Interface> Sandbox<'_, I> {
    /// Maps whole pages of a region only while `body` runs.
    pub fn lend_region<T, R>(
        &mut self,
        region: &Region,
        bytes: std::ops::Range<usize>,
        grant: Grant,
        body: impl FnOnce(&mut Sandbox<I>, Ptr<T>) -> Result<R>,
    ) -> Result<R> {
        let shared = self.shared;
        let inside =
            |guest: &mut _, address| body(&mut Sandbox::new(Machine::Guest(guest), shared), Ptr::from_address(address));
        self.machine.act(|guest| guest.lend(region, bytes, grant, inside)?, |_| invalid(NO_DOMAIN))
    }
}
