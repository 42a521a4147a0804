//! A call from another domain.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use sfi_core::arch::registers::{Arguments, Results};
use sfi_guest::{Guest, SharedDomain};
use sfi_memory::Memory;
use sfi_module::{Error, Function};
use sfi_os::sync::{Mutex, locked};

use crate::call::{Call, Sides};
use crate::caller::Caller;
use crate::connection::SharedConnection;
use crate::context::Copied;
use crate::description::Described;
use crate::frame::Frame;
use crate::tables::Tables;
use crate::words::REGISTER_WORDS;

/// A domain's connections as a caller, from one reset to the next. As a callee, it is known by this value's address.
#[derive(Default)]
struct Tenant {
    callees: Mutex<Vec<(Weak<Self>, SharedConnection)>>,
    /// It counts for all callees, so that a token never comes to mean something else.
    tokens: AtomicU64,
}

/// A domain that calls another.
struct Client<'g>(&'g mut Guest);

impl Caller for Client<'_> {
    fn check(&self, address: u64, size: usize, writable: bool) -> Result<(), Error> {
        self.0.memory().check_range(address, size, writable)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.0.memory().read_into(address, bytes)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        self.0.memory_mut().write(address, bytes)
    }

    fn string_length(&self, address: u64) -> Result<usize, Error> {
        self.0.memory().string_length(address, usize::MAX)
    }

    fn send(&self, bytes: Copied, callee: &mut Memory) -> Result<(), Error> {
        callee.copy_from(bytes.copy, self.0.memory(), bytes.original, bytes.size)
    }

    fn receive(&mut self, bytes: Copied, callee: &Memory) -> Result<(), Error> {
        self.0.memory_mut().copy_from(bytes.original, callee, bytes.copy, bytes.size)
    }

    fn allocate(&mut self, size: usize) -> Result<u64, Error> {
        self.0.allocate(size)
    }

    fn free(&mut self, address: u64) -> Result<(), Error> {
        self.0.free(address)
    }

    fn connection(&mut self, callee: &Guest) -> SharedConnection {
        let (tenant, callee) = (self.0.attachment::<Tenant>(), callee.attachment::<Tenant>());
        let mut callees = locked(&tenant.callees);
        if let Some((_, found)) = callees.iter().find(|(each, _)| each.as_ptr() == Arc::as_ptr(&callee)) {
            return found.clone();
        }
        callees.retain(|(each, _)| each.strong_count() > 0);
        let made = SharedConnection::default();
        callees.push((Arc::downgrade(&callee), made.clone()));
        made
    }

    /// Following it faults.
    fn issue_token(&mut self, _: usize) -> Result<u64, Error> {
        Ok((self.0.attachment::<Tenant>().tokens.fetch_add(1, Relaxed) + 1).rotate_left(32))
    }

    fn domain(&self) -> Option<&Guest> {
        Some(self.0)
    }
}

/// What a table entry needs, to make its calls.
pub struct Plan {
    pub tables: Arc<Tables>,
    pub name: String,
    pub described: Described,
    pub callee: Arc<SharedDomain>,
    pub function: Function,
    /// The first arguments, which the host chose for the callee.
    pub constants: Vec<u64>,
}

impl Plan {
    pub fn serve(&self, caller: &mut Guest, given: &Arguments, stack: u64, results: &mut Results) -> Result<(), Error> {
        let outcome = caller.visit(&self.callee).and_then(|mut callee| {
            if callee.needs_reset() {
                return Err(Error::NeedsReset);
            }
            let mut integers = given.integer;
            integers.rotate_right(self.constants.len());
            integers[..self.constants.len()].copy_from_slice(&self.constants);
            let words = self.described.words(&integers, &caller.memory().read_vec(stack, self.described.stack_size())?);
            let (mut call, mut client) = (Call::new(&self.tables, &self.name, &self.described, words), Client(caller));
            let outcome = self.run(&mut call, &mut client, &mut callee, given);
            let released = call.release(&mut client, Some(&mut callee));
            outcome.and_then(|results| released.map(|()| results))
        });
        *results = outcome.map_err(|error| caller.link_error(self.callee.name(), error))?;
        Ok(())
    }

    fn run(
        &self,
        call: &mut Call,
        client: &mut Client,
        callee: &mut Guest,
        given: &Arguments,
    ) -> Result<Results, Error> {
        call.send(&mut Sides { caller: client, callee }, self.constants.len())?;
        let words = call.passed();
        let frame = Frame::new(self.described.registers(words, given), &words[REGISTER_WORDS..]);
        let cross = || frame.call(callee, self.function, self.described.x87_results);
        let mut results = SharedDomain::lend(client.0, cross)?;
        call.receive(&mut Sides { caller: client, callee }, &mut results).map(|()| results)
    }
}
