//! The program, as the caller of one call.

use std::cell::RefCell;

use sfi_loader::{Error, Guest, Memory};
use sfi_marshal::description::Grant;
use sfi_marshal::{Caller, Copied, Reading, SharedConnection, SharedContext};
use smallvec::SmallVec;

use crate::getters::Transcript;
use crate::homes::{Home, Homes};
use crate::program;
use crate::tenant::{self, Tenant};

/// What all of a proxy's calls have in common.
#[derive(Clone, Copy)]
pub struct Common {
    pub homes: &'static Homes,
    pub memory_limit: usize,
}

pub struct Host<'a> {
    common: Common,
    home: &'static Home,
    /// None if the domain has failed.
    tenant: Option<&'a Tenant>,
    activation: u64,
    pub has_lent: bool,
    /// The tokens of the objects that have ended.
    pub ended: SmallVec<[u64; 2]>,
    /// For a getter's call.
    pub transcript: Option<RefCell<Transcript>>,
}

impl<'a> Host<'a> {
    pub fn new(common: Common, home: &'static Home, tenant: Option<&'a Tenant>, activation: u64) -> Self {
        Self { common, home, tenant, activation, has_lent: false, ended: SmallVec::new(), transcript: None }
    }

    /// Getters' answers end first, as another thread may be given the same address at once.
    fn free_block(&self, address: u64) {
        self.home.changes.note();
        self.transcribe(Transcript::spoil);
        program::free(address);
    }

    #[inline]
    fn transcribe(&self, add: impl FnOnce(&mut Transcript)) {
        self.transcript.as_ref().inspect(|transcript| add(&mut transcript.borrow_mut()));
    }
}

impl Caller for Host<'_> {
    fn check(&self, address: u64, size: usize, _: bool) -> Result<(), Error> {
        let fits = address.checked_add(size as u64).is_some_and(|end| end <= isize::MAX as u64);
        fits.then_some(()).ok_or_else(|| Error::invalid("its length runs past the end of memory"))
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        program::with_bytes(address, bytes.len(), |own| bytes.copy_from_slice(own));
        self.transcribe(|it| it.add(address, bytes.len(), false));
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        program::with_bytes_mut(address, bytes.len(), |own| own.copy_from_slice(bytes));
        self.transcribe(|it| it.add(address, bytes.len(), true));
        Ok(())
    }

    fn string_length(&self, address: u64) -> Result<usize, Error> {
        self.transcribe(Transcript::spoil);
        Ok(program::with_string(address, |text| text.count_bytes()))
    }

    fn send(&self, bytes: Copied, callee: &mut Memory) -> Result<(), Error> {
        self.transcribe(|it| it.add(bytes.original, bytes.size, false));
        program::with_bytes(bytes.original, bytes.size, |own| callee.write(bytes.copy, own))
    }

    fn receive(&mut self, bytes: Copied, callee: &Memory) -> Result<(), Error> {
        program::with_bytes_mut(bytes.original, bytes.size, |own| callee.read_into(bytes.copy, own))?;
        self.transcribe(|it| it.add(bytes.original, bytes.size, true));
        Ok(())
    }

    fn allocate(&mut self, size: usize) -> Result<u64, Error> {
        self.transcribe(Transcript::spoil);
        program::allocate(size, false)
    }

    fn free(&mut self, address: u64) -> Result<(), Error> {
        self.free_block(address);
        Ok(())
    }

    fn connection(&mut self, _: &Guest) -> SharedConnection {
        self.home.connection.clone()
    }

    /// It points to zeros, as a library's header may have macros that look inside.
    fn issue_token(&mut self, size: usize) -> Result<u64, Error> {
        self.transcribe(Transcript::spoil);
        let token = program::allocate(size.max(16), true)?;
        self.common.homes.add_token(token, self.home);
        Ok(token)
    }

    fn withdraw_token(&mut self, token: u64) {
        self.common.homes.remove_token(token);
        self.ended.push(token);
        self.free_block(token);
    }

    fn memory_limit(&self) -> usize {
        self.common.memory_limit
    }

    fn lend(&mut self, callee: &mut Guest, original: u64, size: usize, reading: Reading) -> Result<Option<u64>, Error> {
        // What the library reads through a window would not be in the transcript.
        let Some(tenant) = self.tenant.filter(|_| self.transcript.is_none()) else { return Ok(None) };
        let copy = tenant.windows.lend(callee.memory_mut(), self.activation, (original, size), reading)?;
        self.has_lent |= copy.is_some();
        Ok(copy)
    }

    fn note_progress(&mut self, size: usize, offered: usize) {
        self.tenant.inspect(|tenant| tenant.windows.note_progress(size, offered));
    }

    fn thunk(&mut self, callee: &Guest, number: usize) -> Result<u64, Error> {
        tenant::thunk(callee, number)
    }

    fn grant(
        &mut self,
        callee: &mut Guest,
        rule: &Grant,
        words: (u64, &[u64]),
        context: &SharedContext,
    ) -> Result<(u64, u64), Error> {
        self.transcribe(Transcript::spoil);
        self.home.files.grant(callee, rule, words, (context, self.activation))
    }

    fn revoke(&mut self, callee: Option<&mut Guest>, grant: u64, is_given_up: bool) -> Result<(), Error> {
        self.home.files.revoke(callee, grant, is_given_up)
    }
}
