//! What a host gives to a domain.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sfi_core::settings::Settings;
use sfi_guest::{Entries, HostFunction, Layer, Wrapper};
use sfi_linux::{Grants, Trace};
use sfi_marshal::Imports;
use sfi_memory::{Grant, Memory, Region};
use sfi_module::{Error, HostError};
use sfi_os::sync::cancellation::HashMap;
use sfi_os::syscall::Syscall;

/// What a hook makes of a system call.
#[derive(Debug)]
pub enum Verdict {
    /// Leaves it to the next hook, and then to the arbiter's own rules.
    Pass,
    /// Fails it with this `errno`.
    Refuse(i32),
    /// Completes it with this result.
    Answer(u64),
    /// Ends the host's call.
    Stop(HostError),
}

/// Limits and grants. The default gives a domain 1 GiB of memory, clocks and random bytes.
#[derive(Clone, Default)]
pub struct Config {
    /// The same in two configurations only if one is an unchanged clone, or both are the default.
    pub(crate) stamp: u64,
    pub(crate) settings: Settings,
    pub(crate) grants: Grants,
    pub(crate) imports: HashMap<String, HostFunction>,
    pub(crate) regions: Vec<(Region, Grant)>,
    /// Innermost first. The tracer goes outside them all.
    pub(crate) layers: Vec<Layer>,
    pub(crate) tracer: Option<Layer>,
}

impl Config {
    pub fn new() -> Self {
        Self::default()
    }

    fn changed(&mut self) -> &mut Self {
        static NEXT_STAMP: AtomicU64 = AtomicU64::new(1);
        self.stamp = NEXT_STAMP.fetch_add(1, Relaxed);
        self
    }

    /// What errors call the domain, in place of its module's name.
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.settings.name = Some(sfi_verifier::escape(name));
        self.changed()
    }

    /// Bounds the threads of a module that was built with `--threads`: its first, those that it starts,
    /// and one for each further host thread that has called it. The default is 256.
    pub fn thread_limit(&mut self, count: usize) -> &mut Self {
        self.settings.thread_limit = count;
        self.changed()
    }

    /// Bounds the module's data, its heap and its threads' stacks. The first stack's 8 MiB come on top.
    ///
    /// The default is 1 GiB, and with threads 8 MiB more for each that the [limit](Self::thread_limit) allows.
    pub fn memory_limit(&mut self, bytes: u64) -> &mut Self {
        self.settings.memory_limit = Some(bytes);
        self.changed()
    }

    /// Bounds the separate runs of pages that a domain may have, as the process has only so many.
    pub fn mapping_limit(&mut self, count: usize) -> &mut Self {
        self.settings.mapping_limit = count;
        self.changed()
    }

    /// Bounds the elapsed time of start-up, and of each call with all that is nested in it.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.settings.timeout = Some(limit);
        self.changed()
    }

    /// Holds the host's signals back during each call, at the cost of two system calls.
    ///
    /// This is for hosts that may install a handler without `SA_ONSTACK` by a raw system call at any time.
    pub fn block_signals(&mut self) -> &mut Self {
        self.settings.block_signals = true;
        self.changed()
    }

    /// Spares each call of a module with threads, and each of its host functions, three system calls while several
    /// threads are inside. If every domain has this and none has threads, time limits cost less too.
    ///
    /// The host promises that handlers and alternate stacks change only through the C library's usual
    /// functions. A handler without `SA_ONSTACK` from a raw system call could let the module out.
    pub fn trust_signal_handlers(&mut self) -> &mut Self {
        self.settings.trusts_signal_handlers = true;
        self.changed()
    }

    /// Puts the domain in the first 4 GiB, where its loads are quicker. Only one can be there.
    ///
    /// A host's own null or truncated pointer may then land in the module's memory, and not fault.
    pub fn at_address_zero(&mut self) -> &mut Self {
        self.settings.at_address_zero = true;
        self.changed()
    }

    /// Adds to `argv`, whose first element is the program's name.
    pub fn argument(&mut self, argument: impl Into<Vec<u8>>) -> &mut Self {
        self.grants.arguments.push(argument.into());
        self.changed()
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: &[u8], value: &[u8]) -> Result<&mut Self, Error> {
        if name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0) {
            return Err(Error::invalid("an environment variable needs a name without `=`, and holds no zero byte"));
        }
        if name == b"GLIBC_TUNABLES" {
            return Err(Error::invalid("GLIBC_TUNABLES would move the thread pointer, so a domain cannot have it"));
        }
        let start = [name, b"="].concat();
        self.grants.environment.retain(|entry| !entry.starts_with(&start));
        self.grants.environment.push([&start, value].concat());
        Ok(self.changed())
    }

    /// Grants the host's standard input, output and error.
    pub fn standard_streams(&mut self) -> &mut Self {
        self.grants.streams = true;
        self.changed()
    }

    /// Grants an open file, pipe or socket as the domain's descriptor `number`.
    pub fn descriptor(&mut self, number: u32, file: OwnedFd) -> Result<&mut Self, Error> {
        self.grants.add_descriptor(number, file)?;
        Ok(self.changed())
    }

    /// Grants a directory and all beneath it, under the name that it has for the host.
    pub fn directory(&mut self, path: impl AsRef<Path>, grant: Grant) -> Result<&mut Self, Error> {
        self.grants.add_directory(path.as_ref(), None, grant)?;
        Ok(self.changed())
    }

    /// The same under another name, which is any absolute path. The domain is not told the host's.
    pub fn directory_as(
        &mut self,
        path: impl AsRef<Path>,
        name: impl AsRef<Path>,
        grant: Grant,
    ) -> Result<&mut Self, Error> {
        self.grants.add_directory(path.as_ref(), Some(name.as_ref()), grant)?;
        Ok(self.changed())
    }

    /// Grants one file. If it is writable it need not exist yet, and the domain can make it but not move or remove it.
    pub fn file(&mut self, path: impl AsRef<Path>, grant: Grant) -> Result<&mut Self, Error> {
        self.grants.add_file(path.as_ref(), None, grant)?;
        Ok(self.changed())
    }

    /// The same under another name, which is any absolute path.
    pub fn file_as(
        &mut self,
        path: impl AsRef<Path>,
        name: impl AsRef<Path>,
        grant: Grant,
    ) -> Result<&mut Self, Error> {
        self.grants.add_file(path.as_ref(), Some(name.as_ref()), grant)?;
        Ok(self.changed())
    }

    /// Grants the distribution's public data for reading, such as fonts and character maps. `docs/api.md` has the list.
    pub fn system(&mut self) -> Result<&mut Self, Error> {
        self.grants.add_system()?;
        Ok(self.changed())
    }

    /// Supplies an import. One that the module does not ask for is ignored.
    pub fn import(&mut self, name: impl Into<String>, function: HostFunction) -> &mut Self {
        self.imports.insert(name.into(), function);
        self.changed()
    }

    /// Maps a region, as [`Guest::share`](crate::Guest::share) does, before start-up.
    pub fn share(&mut self, region: &Region, grant: Grant) -> &mut Self {
        self.regions.push((region.clone(), grant));
        self.changed()
    }

    /// Puts a wrapper round some entries, outside earlier ones. An import that the module lacks is ignored.
    pub fn wrap(&mut self, entries: Entries, wrapper: Wrapper) -> &mut Self {
        self.layers.push(Layer { entries, wrapper });
        self.changed()
    }

    /// Wraps the system calls in a function that sees each before the arbiter. Later hooks go first.
    pub fn hook(&mut self, hook: impl Fn(&Syscall, &mut Memory) -> Verdict + Send + Sync + 'static) -> &mut Self {
        let wrapper = Wrapper::new(move |call| {
            match call.syscall().map_or(Verdict::Pass, |syscall| hook(&syscall, call.guest().memory_mut())) {
                Verdict::Pass => call.proceed()?,
                Verdict::Refuse(errno) => call.refuse(errno),
                Verdict::Answer(value) => call.answer(value),
                Verdict::Stop(error) => return Err(error),
            }
            Ok(())
        });
        self.wrap(Entries::Syscalls, wrapper)
    }

    /// Wraps the system calls, outside the other wrappers here, in a function that sees each with its
    /// result and the reason for a refusal. An error from it ends the call.
    pub fn trace(&mut self, tracer: impl Fn(&Trace) -> Result<(), HostError> + Send + Sync + 'static) -> &mut Self {
        let wrapper = Wrapper::new(move |call| {
            let outcome = call.proceed();
            call.trace().as_ref().map(&tracer).transpose()?;
            Ok(outcome?)
        });
        self.tracer = Some(Layer { entries: Entries::Syscalls, wrapper });
        self.changed()
    }

    /// Pauses a long call every few milliseconds to run `poll` on the calling thread.
    /// An error from it ends the call.
    pub fn poll(&mut self, poll: impl Fn() -> Result<(), HostError> + Send + Sync + 'static) -> &mut Self {
        self.settings.poll = Some(Arc::new(move || if SKIPS_POLLS.get() { Ok(()) } else { poll() }));
        self.changed()
    }
}

impl Imports for Config {
    fn supply(&mut self, name: &str, function: HostFunction) {
        self.import(name, function);
    }
}

thread_local! {
    static SKIPS_POLLS: Cell<bool> = const { Cell::new(false) };
}

/// For a `body` that reaches no other code of the host's.
pub fn without_polls<T>(body: impl FnOnce() -> T) -> T {
    let outer = SKIPS_POLLS.replace(true);
    let result = body();
    SKIPS_POLLS.set(outer);
    result
}
