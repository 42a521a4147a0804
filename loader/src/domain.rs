//! A domain's life: start, reset and end.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use sfi_verifier::Kind;
use sfi_verifier::layout::STACK_TOP;

use crate::guest::flag;
use crate::host::thread::Thread;
use crate::host::{requirements, signals, watchdog};
use crate::memory::{Map, STACK_BOTTOM, Seeds, Snapshot};
use crate::profile::ProfileFile;
use crate::{Config, Error, Guest, Module, claim_signals, keep_signals};

/// One instance of a library module, in its own 4 GiB. Dropping it frees everything.
pub struct Domain {
    guest: Box<Guest>,
    history: History,
}

enum History {
    Empty,
    Used,
    /// Start-up does not give the same result twice.
    Unrepeatable,
    Snapshot(Snapshot),
}

impl Domain {
    /// Makes a domain and runs the module's start-up code in it.
    pub fn new(module: &Module, config: &Config) -> Result<Self, Error> {
        let mut domain = Self::unstarted(module, config)?;
        domain.reset()?;
        Ok(domain)
    }

    /// Makes a domain that the first [`reset`](Self::reset) starts, for a host whose imports must
    /// be able to find it during start-up.
    pub fn unstarted(module: &Module, config: &Config) -> Result<Self, Error> {
        require(module, Kind::Library, "a program, so it can only be run")?;
        Ok(Self { guest: new_guest(module, config)?, history: History::Empty })
    }

    /// Runs a program module to its end in a new domain, and returns its exit status.
    pub fn run(module: &Module, config: &Config) -> Result<u8, Error> {
        Self::run_program(module, config, None)
    }

    /// The same, and then adds what an instrumented module has counted to a profile, even after a fault or a time limit.
    pub fn run_with_profile(module: &Module, config: &Config, path: impl AsRef<Path>) -> Result<u8, Error> {
        Self::run_program(module, config, Some(path.as_ref()))
    }

    fn run_program(module: &Module, config: &Config, profile: Option<&Path>) -> Result<u8, Error> {
        require(module, Kind::Program, "a library, with no `main` to run")?;
        let profile = profile.map(|path| ProfileFile::open(module, path)).transpose()?;
        let mut domain = Self { guest: new_guest(module, config)?, history: History::Empty };
        domain.forget()?;
        let error = domain
            .start(Seeds::draw()?)
            .err()
            .unwrap_or_else(|| Error::Invalid(format!("{}: the program jumped to the return gate", module.name())));
        if let Some(profile) = profile {
            domain.guest.end_threads();
            profile.add_run(domain.memory_mut())?;
        }
        // A host function may have passed on the exit of another domain.
        let own = error.fault().filter(|fault| fault.base() == domain.base && fault.module().0.id == module.0.id);
        own.and_then(|fault| fault.exit_status()).ok_or(error)
    }

    /// Returns the domain to its just-started state. Callbacks are removed and files closed.
    ///
    /// The first reset runs start-up again and keeps a copy of the result, which later ones restore
    /// with a new stack canary, pointer guard and `malloc` key. There is no copy if start-up calls the
    /// host, can see a shared region, uses files, clocks or other randomness, sets a floating-point mode,
    /// or takes more than 16 MiB.
    ///
    /// The module's own threads are stopped and waited for, which takes as long as a host function that one is in.
    pub fn reset(&mut self) -> Result<(), Error> {
        let guest = &mut *self.guest;
        guest.threads().map_or(Ok(()), |threads| threads.check_process())?;
        // One of those threads cannot wait for itself, and would go on in the new start.
        if Thread::current().is_inside(guest.base) {
            return Err(Error::Busy);
        }
        guest.memory.end_every_view();
        // A reset that is bound to fail leaves them running. Their host functions may pin until they have ended.
        let is_doomed = !guest.needs_reset() && guest.memory.map(Map::has_lasting_pin);
        if !is_doomed {
            guest.end_threads();
        }
        if is_doomed || guest.memory.map(|map| map.is_pinned(&(0..u32::MAX))) {
            return Err(Error::invalid("the host still holds a view of the domain's memory"));
        }
        keep_signals()?;
        self.start_afresh().inspect_err(|_| self.guest.end_threads())
    }

    fn start_afresh(&mut self) -> Result<(), Error> {
        let guest = &mut *self.guest;
        guest.forget()?;
        let seeds = Seeds::draw()?;
        match &self.history {
            History::Empty => {
                self.history = History::Used;
                start_library(guest, seeds)?;
            }
            History::Used => {
                restart(guest, seeds)?;
                if let Some(rehearsal) = snapshot(guest) {
                    guest.forget()?;
                    restart(guest, seeds.flipped())?;
                    let snapshot = snapshot(guest).and_then(|snapshot| snapshot.with_seeds_found(&rehearsal));
                    self.history = snapshot.map_or(History::Unrepeatable, History::Snapshot);
                }
            }
            History::Unrepeatable => restart(guest, seeds)?,
            History::Snapshot(snapshot) => {
                guest.memory.map_mut(|map| map.restore(snapshot, seeds))?;
                guest.stack_pointer = guest.memory.address(snapshot.stack_pointer);
            }
        }
        guest.flags &= !flag::STOPPED;
        Ok(())
    }
}

fn start_library(guest: &mut Guest, seeds: Seeds) -> Result<(), Error> {
    guest.stack_pointer = guest.start(seeds)?;
    if !guest.memory.offset(guest.stack_pointer).is_some_and(|offset| (STACK_BOTTOM..=STACK_TOP).contains(&offset)) {
        return Err(Error::invalid("the module's start-up left its stack"));
    }
    if guest.float.has_own_modes() || guest.member.is_some() { Ok(()) } else { guest.put_float_state_to_sleep() }
}

fn restart(guest: &mut Guest, seeds: Seeds) -> Result<(), Error> {
    guest.memory.map_mut(Map::wipe).map_err(Error::system("clear a domain"))?;
    start_library(guest, seeds)
}

/// Of a domain that has just started, if its memory holds all that start-up did.
fn snapshot(guest: &mut Guest) -> Option<Snapshot> {
    // A wrapper may have pinned a view, which the second start-up must not run under.
    let is_exposed = guest.memory.map(|map| map.has_windows() || map.is_pinned(&(0..u32::MAX)));
    if guest.has_met_host || is_exposed || guest.float.has_own_modes() {
        return None;
    }
    let stack_pointer = guest.stack_pointer as u32;
    guest.memory.map_mut(|map| map.snapshot(stack_pointer))
}

fn require(module: &Module, kind: Kind, otherwise: &str) -> Result<(), Error> {
    if module.kind() == kind {
        return Ok(());
    }
    Err(Error::Invalid(format!("{}: the module is {otherwise}", module.name())))
}

/// Takes the chance to look again at signal handlers and this thread's signal state.
fn new_guest(module: &Module, config: &Config) -> Result<Box<Guest>, Error> {
    requirements::check_system_calls(config)?;
    if module.image().has_threads() {
        signals::draw_out_cancel_handler()?;
    }
    claim_signals()?;
    Thread::current().prepare()?;
    Guest::new(module, config)
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.guest.end_threads();
        if self.guest.member.is_some() {
            watchdog::dismiss_if_idle();
        }
    }
}

impl Deref for Domain {
    type Target = Guest;

    #[inline]
    fn deref(&self) -> &Guest {
        &self.guest
    }
}

impl DerefMut for Domain {
    #[inline]
    fn deref_mut(&mut self) -> &mut Guest {
        &mut self.guest
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({} at {:#x})", self.name(), self.base)
    }
}
