//! What a call needs of the side that makes it.

use sfi_guest::Guest;
use sfi_memory::Memory;
use sfi_module::Error;

use crate::connection::SharedConnection;
use crate::context::{Copied, SharedContext};
use crate::description::Grant;

/// How much of a large buffer the callee is likely to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    All,
    /// Any part from the start.
    Start,
    /// It only writes, and then says how much.
    Nothing,
}

fn only_for_hosts<T>() -> Result<T, Error> {
    Err(Error::invalid("only a proxy can pass this"))
}

/// Another domain, or a host. Each address is the caller's, and is good for the size that goes with it if the caller
/// keeps to the description.
pub trait Caller {
    fn check(&self, address: u64, size: usize, writable: bool) -> Result<(), Error>;

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error>;

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error>;

    fn string_length(&self, address: u64) -> Result<usize, Error>;

    /// From the original to the copy.
    fn send(&self, bytes: Copied, callee: &mut Memory) -> Result<(), Error>;

    /// From the copy to the original.
    fn receive(&mut self, bytes: Copied, callee: &Memory) -> Result<(), Error>;

    /// As `malloc`.
    fn allocate(&mut self, size: usize) -> Result<u64, Error>;

    fn free(&mut self, address: u64) -> Result<(), Error>;

    fn connection(&mut self, callee: &Guest) -> SharedConnection;

    /// What the caller will hold in place of the callee's pointer. A host can read `size` zeros there.
    fn issue_token(&mut self, size: usize) -> Result<u64, Error>;

    fn withdraw_token(&mut self, _token: u64) {}

    /// None for a host, which checks nothing of its own, and whose mistakes a callee must not be able to cause.
    fn domain(&self) -> Option<&Guest> {
        None
    }

    /// How much of the caller's memory a table of results may take, and so may the blocks of its allocator.
    fn memory_limit(&self) -> usize {
        4 << 30
    }

    /// May give a buffer a place that is filled only as the callee touches it.
    fn lend(&mut self, _callee: &mut Guest, _original: u64, _size: usize, _: Reading) -> Result<Option<u64>, Error> {
        Ok(None)
    }

    /// Says how much of an input the callee has taken.
    fn note_progress(&mut self, _size: usize, _offered: usize) {}

    /// The address of the callee's function that asks for the callback with this number.
    fn thunk(&mut self, _callee: &Guest, _number: usize) -> Result<u64, Error> {
        only_for_hosts()
    }

    /// Gives a number for [`revoke`](Self::revoke), and the word that the callee gets.
    fn grant(
        &mut self,
        _: &mut Guest,
        _: &Grant,
        _words: (u64, &[u64]),
        _: &SharedContext,
    ) -> Result<(u64, u64), Error> {
        only_for_hosts()
    }

    /// `is_given_up` says that the caller counts on the callee to have closed it. A callee that has stopped is None.
    fn revoke(&mut self, _callee: Option<&mut Guest>, _grant: u64, _is_given_up: bool) -> Result<(), Error> {
        Ok(())
    }
}
