//! A handle to a wrapper's crossing, for hosts with no borrow checker.

use sfi_core::host::suspension::Suspension;
use sfi_core::host::thread::Thread;
use sfi_module::halt::catch_still_borrowed;
use sfi_module::{Error, HostAddress};
use sfi_os::sync::Finally;

use crate::wrappers::Crossing;

/// Stands for a [`Crossing`] until its wrapper returns. It may be kept, but is then of no use.
#[derive(Clone, Copy)]
pub struct LentCrossing {
    /// That of the wrapper's suspension, which no other in the process has had.
    serial: u64,
}

impl Crossing<'_> {
    /// Lets `body` enter the calling domain, and use this crossing when it has not.
    #[inline]
    pub fn lend<T>(&mut self, body: impl FnOnce(LentCrossing) -> T) -> T {
        let (suspension, crossing) = (self.suspension(), std::ptr::from_mut(self));
        let outer = suspension.lent_crossing.replace(HostAddress::of(crossing));
        let _ends = Finally(|| suspension.lent_crossing.set(outer));
        // SAFETY: it is `self`, which nothing else uses until `with` has seen that its guest is free.
        unsafe { (*crossing).guest() }.0.lend_out(|| body(LentCrossing { serial: suspension.serial() }))
    }
}

impl LentCrossing {
    /// One that is of no use from the start.
    pub const ENDED: Self = Self { serial: 0 };

    /// It fails on another thread or coroutine, in a nested call, and once the wrapper has returned.
    pub fn with<T>(&self, body: impl FnOnce(&mut Crossing) -> Result<T, Error>) -> Result<T, Error> {
        let thread = Thread::current();
        let suspension = thread
            .has_suspended_calls()
            .then(|| thread.suspended().innermost(self.serial, &thread.own_stack()))
            .flatten();
        // SAFETY: the suspension is listed, and on the stack of the coroutine that is running.
        let address = suspension
            .map_or(HostAddress::NULL, |suspension| unsafe { &*suspension.cast::<Suspension>() }.lent_crossing.get());
        // SAFETY: `lend` is still running there. If the guest is free, nothing else is using the crossing or its domain.
        let crossing = unsafe { address.as_ptr::<Crossing>().as_mut() };
        let Some(crossing) = crossing.filter(|crossing| crossing.guest.0.is_free()) else {
            return Err(Error::invalid("a crossing can be used only by its own wrapper, until that returns"));
        };
        let users = &raw const crossing.guest.0.context().users;
        // SAFETY: the guest outlives its call.
        let users = unsafe { &*users };
        users.set(users.get() + 1);
        let _returns = Finally(|| users.set(users.get() - 1));
        catch_still_borrowed(|| body(crossing))?
    }
}
