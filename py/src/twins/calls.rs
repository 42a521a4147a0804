//! What must come before and after each call into a domain, and each call out of one to Python.

use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use sfi_loader::twins::Handle;
use sfi_loader::{Entered, Error, Guest, SharedDomain};

use super::{Access, IS_ANY_TOUCHED, TOUCHED, Twins};
use crate::errors::{self, raise};
use crate::{gil, greenlet};

impl Twins {
    /// For a call that has stopped the domain. What it wrote is dropped, so the host's objects are as they were.
    fn abandon(&self, py: Python, error: Error) -> PyErr {
        let refusal = self.take_refusal(py);
        let close =
            |handle: &Handle| self.step(py, &mut Access::ByEntering, |table, memory| table.close(memory, handle, None));
        let _ = self.for_each_open(py, close);
        match refusal {
            Some(refusal) if error.fault().is_some_and(|fault| fault.address().is_some()) => {
                errors::prefixed(py, &refusal.value(py).to_string(), raise(error))
            }
            _ => raise(error),
        }
    }
}

/// Writes back what other domains' calls have touched. One that is busy waits for the next time.
fn finish_touched(py: Python) -> PyResult<()> {
    IS_ANY_TOUCHED.store(false, Relaxed);
    let mut outcome = Ok(());
    for twins in TOUCHED.replace(py, Vec::new()) {
        let Some(domain) = twins.get().domain.upgrade() else { continue };
        greenlet::identify();
        let is_healthy = domain.enter().map(|guest| !guest.needs_reset() && guest.tenant() == twins.get().tenant);
        match is_healthy {
            Ok(true) => outcome = outcome.and(twins.get().finish(py, &mut Access::ByEntering)),
            Err(Error::Busy) => {
                TOUCHED.get_mut(py).push(twins);
                IS_ANY_TOUCHED.store(true, Relaxed);
            }
            _ => {}
        }
    }
    outcome
}

/// Runs `body` in the domain, with the twins in step before and after. With none open, that costs three loads.
#[inline(always)]
pub fn around_call<T>(
    py: Python,
    domain: &SharedDomain,
    body: impl FnOnce(&mut Guest) -> Result<T, Error>,
) -> PyResult<T> {
    greenlet::identify();
    if let Some(guest) = domain.enter_biased()
        && !guest.memory().has_open_pages()
    {
        return run_and_finish(py, guest, body);
    }
    start_and_run(py, domain, body)
}

#[inline(never)]
fn start_and_run<T>(
    py: Python,
    domain: &SharedDomain,
    body: impl FnOnce(&mut Guest) -> Result<T, Error>,
) -> PyResult<T> {
    let mut guest = greenlet::enter(domain)?;
    if guest.memory().has_open_pages() {
        let (twins, is_stopped) = (Twins::of(py, guest.memory()), guest.needs_reset());
        drop(guest);
        before_call(domain, twins.filter(|_| !is_stopped))?;
        guest = greenlet::enter(domain)?;
    }
    run_and_finish(py, guest, body)
}

#[inline(always)]
fn run_and_finish<T>(py: Python, mut guest: Entered, body: impl FnOnce(&mut Guest) -> Result<T, Error>) -> PyResult<T> {
    match body(&mut guest) {
        Ok(result) if !guest.memory().has_open_pages() && !IS_ANY_TOUCHED.load(Relaxed) => Ok(result),
        outcome => {
            let (twins, is_stopped) = (Twins::of(py, guest.memory()), guest.needs_reset());
            drop(guest);
            match outcome {
                Err(error) if is_stopped => Err(after_call(twins, Some(error)).expect_err("it passes the error on")),
                // The domain goes on, and other threads may have written its twins.
                outcome => after_call(twins, None).and_then(|()| outcome.map_err(raise)),
            }
        }
    }
}

#[inline(never)]
fn before_call(domain: &SharedDomain, twins: Option<Bound<Twins>>) -> PyResult<()> {
    // A wrapper or a hook may make a call in the middle of another, which has not been written back.
    let is_clean = !sfi_loader::coroutine::is_waiting_in(domain.base()) && !IS_ANY_TOUCHED.load(Relaxed);
    Python::attach(|py| twins.map_or(Ok(()), |twins| twins.get().start(py, &mut Access::ByEntering, is_clean)))
}

#[inline(never)]
fn after_call(twins: Option<Bound<Twins>>, failure: Option<Error>) -> PyResult<()> {
    Python::attach(|py| {
        let own = match (twins, failure) {
            (Some(twins), None) => twins.get().finish(py, &mut Access::ByEntering),
            (Some(twins), Some(error)) => Err(twins.get().abandon(py, error)),
            (None, failure) => failure.map_or(Ok(()), |error| Err(raise(error))),
        };
        own.and(if IS_ANY_TOUCHED.load(Relaxed) { finish_touched(py) } else { Ok(()) })
    })
}

/// Runs a host function's Python code, which sees and may change the twins' originals.
#[inline]
pub fn around_callback(
    guest: &mut Guest,
    body: impl FnOnce(&mut Guest) -> Result<(), sfi_loader::HostError>,
) -> Result<(), sfi_loader::HostError> {
    let keep_in_step = |guest: &mut Guest, step: fn(&Twins, Python, &mut Access) -> PyResult<()>| {
        if !guest.memory().has_open_pages() || guest.needs_reset() {
            return Ok(());
        }
        gil::with_interpreter(|py| {
            let twins = Twins::of(py, guest.memory());
            let outcome = twins.map_or(Ok(()), |it| step(it.get(), py, &mut Access::Exclusive(guest.memory_mut())));
            outcome.map_err(|error| crate::kept::Raised::new(py, error))
        })
    };
    keep_in_step(guest, Twins::finish)?;
    body(guest)?;
    Ok(keep_in_step(guest, |twins, py, access| twins.start(py, access, true))?)
}
