//! A domain's life: start, reset and end.

use std::fmt;
use std::io::{self, Write};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sfi_core::owned::OwnedInstance;
use sfi_guest::{
    DEBUGGER, Guest, Lifecycle, Module, Table, empty_table, fill_table, guest_of, guest_of_mut, has_wrappers,
    reaches_host,
};
use sfi_linux::{Arbiter, Grants, has_writable_file, start};
use sfi_memory::{Map, Seeds, Snapshot};
use sfi_module::Error;
use sfi_os::signals::chain;
use sfi_os::sync::{cancellation, fork};
use sfi_verifier::Kind;

use crate::config::{Config, without_polls};
use crate::profile::ProfileFile;

/// How long a domain with no time limit of its own may take to flush its streams as it is closed.
const TIME_TO_FLUSH: Duration = Duration::from_secs(5);

/// One instance of a library module, in its own 4 GiB. Dropping it flushes its streams, and frees everything.
///
/// A drop runs none of the host's code, and can report lost output only on standard error. See [`close`](Self::close).
pub struct Domain {
    instance: OwnedInstance,
    config: Config,
    grants: Arc<Grants>,
    history: History,
    /// The generation of forks.
    started_in: u64,
}

/// How a program has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ending {
    pub status: u8,
    /// As [`Guest::refusals`] gives them.
    pub refusals: Vec<String>,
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
        Self::empty(module, config)
    }

    fn empty(module: &Module, config: &Config) -> Result<Self, Error> {
        // With threads an unseen handler could be an escape, so the watchdog looks whatever the host has promised.
        if !config.settings.trusts_signal_handlers || module.image().has_threads() {
            chain::expect_unseen_changes();
        }
        let grants = Arc::new(config.grants.clone());
        let instance = OwnedInstance::new(
            module.loaded(),
            &config.settings,
            Box::new(Arbiter::new(grants.clone())?),
            Box::<Table>::default(),
            DEBUGGER,
        )?;
        let mut domain = Self { instance, config: config.clone(), grants, history: History::Empty, started_in: 0 };
        domain.configure()?;
        Ok(domain)
    }

    /// Makes the table and the regions what the configuration says, and no more.
    fn configure(&mut self) -> Result<(), Error> {
        let Config { imports, layers, tracer, regions, .. } = &self.config;
        self.instance.configure()?;
        let guest = guest_of_mut(&mut self.instance);
        fill_table(guest, &|name| imports.get(name).cloned(), layers.iter().chain(tracer).cloned().collect())?;
        regions.iter().try_for_each(|(region, grant)| guest.share(region, *grant).map(drop))
    }

    /// Runs a program module to its end in a new domain, and returns its exit status.
    pub fn run(module: &Module, config: &Config) -> Result<u8, Error> {
        Ok(Self::run_program(module, config, None)?.status)
    }

    /// The same, with more to say. It adds what an instrumented module has counted to any `profile`, even after a fault.
    pub fn run_program(module: &Module, config: &Config, profile: Option<&Path>) -> Result<Ending, Error> {
        require(module, Kind::Program, "a library, with no `main` to run")?;
        let profile = profile.map(|path| ProfileFile::open(module, path)).transpose()?;
        let mut domain = Self::empty(module, config)?;
        domain.instance.forget()?;
        let error = start(&mut domain.instance, &domain.grants, Seeds::draw()?)
            .err()
            .unwrap_or_else(|| Error::Invalid(format!("{}: the program jumped to the return gate", module.name())));
        if let Some(profile) = profile {
            domain.instance.end_threads();
            profile.add_run(domain.memory_mut())?;
        }
        // A host function may have passed on the exit of another domain.
        let own =
            error.fault().filter(|fault| fault.base() == domain.base() && fault.module().id() == module.loaded().id());
        own.and_then(|fault| Some(Ending { status: fault.exit_status()?, refusals: fault.refusals().into() }))
            .ok_or(error)
    }

    /// Returns the domain to its just-started state. Callbacks are removed and files closed.
    ///
    /// The first reset runs start-up again and keeps a copy of the result, which later ones restore
    /// with a new stack canary, pointer guard and `malloc` key. There is no copy if start-up calls the
    /// host, can see a shared region, uses files, clocks or other randomness, sets a floating-point mode,
    /// or takes more than both 16 MiB and the module's data.
    ///
    /// The module's own threads are stopped and waited for, which takes as long as a host function that one is in.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.instance.stop_for_reset()?;
        self.started_in = fork::generation();
        self.start_afresh().inspect_err(|_| self.instance.end_threads())
    }

    /// Flushes a healthy domain's streams as `exit` would, within its time limit or else 5 seconds, and frees it.
    ///
    /// Unlike a drop, this lets hooks, wrappers and host functions take part, and returns the error if output is lost.
    pub fn close(mut self) -> Result<(), Error> {
        self.finish()
    }

    fn can_flush(&self) -> bool {
        // What was buffered before a fork is the parent's to write.
        let is_own = self.started_in == fork::generation() && self.instance.context().calls.suspended.get() == 0;
        is_own && !self.needs_reset()
    }

    fn has_output(&self) -> bool {
        self.grants.has_output() || has_writable_file(&self.instance)
    }

    fn flush_for_the_last_time(&mut self) -> Result<(), Error> {
        let deadline = self.config.settings.timeout.is_none().then(|| Instant::now() + TIME_TO_FLUSH);
        self.set_deadline(deadline);
        let outcome = self.flush();
        self.instance.require_reset();
        outcome
    }

    /// For an end that the host has not asked for here and now. None of its code runs, as that may be half gone.
    fn flush_unattended(&mut self) {
        if !(self.can_flush() && self.has_output()) {
            return;
        }
        if let Some(tracer) = &self.config.tracer {
            guest_of_mut(&mut self.instance).unwrap(&tracer.wrapper);
        }
        empty_table(self);
        let remedy =
            if has_wrappers(self) { "; close a domain that has hooks or wrappers before dropping it" } else { "" };
        // There is no caller to tell.
        if let Err(error) = without_polls(|| self.flush_for_the_last_time()) {
            let line =
                format!("sfi: {}: output may have been lost as the domain was dropped: {error}{remedy}\n", self.name());
            let _cancellation = cancellation::postpone();
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }

    fn start_afresh(&mut self) -> Result<(), Error> {
        let (instance, grants) = (&mut self.instance, &*self.grants);
        instance.forget()?;
        let seeds = Seeds::draw()?;
        match &self.history {
            History::Empty => {
                self.history = History::Used;
                start_library(instance, grants, seeds)?;
            }
            History::Used => {
                restart(instance, grants, seeds)?;
                if let Some(rehearsal) = snapshot(instance) {
                    instance.forget()?;
                    restart(instance, grants, seeds.flipped())?;
                    let snapshot = snapshot(instance).and_then(|snapshot| snapshot.with_seeds_found(&rehearsal));
                    self.history = snapshot.map_or(History::Unrepeatable, History::Snapshot);
                }
            }
            History::Unrepeatable => restart(instance, grants, seeds)?,
            History::Snapshot(snapshot) => {
                instance.memory_mut().map_mut(|map| map.restore(snapshot, seeds))?;
                instance.finish_start(instance.base() + u64::from(snapshot.stack_pointer))?;
            }
        }
        instance.allow_calls();
        Ok(())
    }
}

/// For the APIs in other languages. A time that has passed is now, and one too far off to count is none.
#[doc(hidden)]
pub fn deadline_after(seconds: f64) -> Result<Option<Instant>, Error> {
    if seconds.is_nan() {
        return Err(Error::invalid("a deadline is a number of seconds"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0)).ok().and_then(|left| Instant::now().checked_add(left)))
}

fn start_library(instance: &mut OwnedInstance, grants: &Grants, seeds: Seeds) -> Result<(), Error> {
    let stack_pointer = start(instance, grants, seeds)?;
    instance.finish_start(stack_pointer)
}

fn restart(instance: &mut OwnedInstance, grants: &Grants, seeds: Seeds) -> Result<(), Error> {
    instance.memory_mut().map_mut(Map::wipe).map_err(Error::system("clear a domain"))?;
    start_library(instance, grants, seeds)
}

/// Of a domain that has just started, if its memory holds all that start-up did.
fn snapshot(instance: &mut OwnedInstance) -> Option<Snapshot> {
    let stack_pointer = instance.repeatable_start()? as u32;
    instance.memory_mut().map_mut(|map| map.snapshot(stack_pointer))
}

fn require(module: &Module, kind: Kind, otherwise: &str) -> Result<(), Error> {
    if module.kind() == kind {
        return Ok(());
    }
    Err(Error::Invalid(format!("{}: the module is {otherwise}", module.name())))
}

impl Lifecycle for Domain {
    fn owned_instance(&mut self) -> &mut OwnedInstance {
        &mut self.instance
    }

    fn reset(&mut self) -> Result<(), Error> {
        Domain::reset(self)
    }

    fn renew(&mut self) -> Result<(), Error> {
        self.flush_unattended();
        self.configure()?;
        Domain::reset(self)
    }

    fn finish(&mut self) -> Result<(), Error> {
        // The host's code may be what takes the output.
        let is_wanted = self.can_flush() && (self.has_output() || reaches_host(self));
        if is_wanted { self.flush_for_the_last_time() } else { Ok(()) }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.flush_unattended();
    }
}

impl Deref for Domain {
    type Target = Guest;

    #[inline]
    fn deref(&self) -> &Guest {
        guest_of(&self.instance)
    }
}

impl DerefMut for Domain {
    #[inline]
    fn deref_mut(&mut self) -> &mut Guest {
        guest_of_mut(&mut self.instance)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({} at {:#x})", self.name(), self.base())
    }
}
