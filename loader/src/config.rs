//! What a host gives to a domain.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use sfi_verifier::layout::DOMAIN_SIZE;

use crate::arbiter::{Directory, MAX_DESCRIPTORS, OpenFile};
use crate::memory::STACK_SIZE;
use crate::sync::cancellation::{self, HashMap};
use crate::table::Layer;
use crate::{Entries, Error, HostError, HostFunction, Memory, Module, Region, Syscall, Trace, Verdict, Wrapper};

pub(crate) type Poll = dyn Fn() -> Result<(), HostError> + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    ReadOnly,
    Writable,
}

/// Limits and grants. The default gives a domain 1 GiB of memory, clocks and random bytes.
#[derive(Clone)]
pub struct Config {
    /// The same in two configurations only if one is an unchanged clone, or both are the default.
    pub(crate) stamp: u64,
    /// Already escaped.
    pub(crate) name: Option<String>,
    pub(crate) thread_limit: usize,
    memory_limit: Option<u64>,
    pub(crate) mapping_limit: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) block_signals: bool,
    pub(crate) trusts_signal_handlers: bool,
    pub(crate) at_address_zero: bool,
    pub(crate) arguments: Vec<Vec<u8>>,
    pub(crate) environment: Vec<Vec<u8>>,
    pub(crate) streams: bool,
    pub(crate) descriptors: Vec<(usize, Arc<OpenFile>)>,
    pub(crate) directories: Vec<Arc<Directory>>,
    pub(crate) imports: HashMap<String, HostFunction>,
    pub(crate) regions: Vec<(Region, Grant)>,
    /// Innermost first. The tracer goes outside them all.
    pub(crate) layers: Vec<Layer>,
    pub(crate) tracer: Option<Layer>,
    pub(crate) poll: Option<Arc<Poll>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            stamp: 0,
            name: None,
            thread_limit: 256,
            memory_limit: None,
            mapping_limit: 1024,
            timeout: None,
            block_signals: false,
            trusts_signal_handlers: false,
            at_address_zero: false,
            arguments: Vec::new(),
            environment: Vec::new(),
            streams: false,
            descriptors: Vec::new(),
            directories: Vec::new(),
            imports: HashMap::default(),
            regions: Vec::new(),
            layers: Vec::new(),
            tracer: None,
            poll: None,
        }
    }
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
        self.name = Some(sfi_verifier::escape(name));
        self.changed()
    }

    /// Bounds the threads of a module that was built with `--threads`: its first, those that it starts,
    /// and one for each further host thread that has called it. The default is 256.
    pub fn thread_limit(&mut self, count: usize) -> &mut Self {
        self.thread_limit = count;
        self.changed()
    }

    /// Bounds the module's data, its heap and its threads' stacks. The first stack's 8 MiB come on top.
    ///
    /// The default is 1 GiB, and with threads 8 MiB more for each that the [limit](Self::thread_limit) allows.
    pub fn memory_limit(&mut self, bytes: u64) -> &mut Self {
        self.memory_limit = Some(bytes);
        self.changed()
    }

    pub(crate) fn memory_limit_for(&self, module: &Module) -> u64 {
        let stacks = if module.image().has_threads() { self.thread_limit as u64 } else { 0 };
        self.memory_limit.unwrap_or(stacks.saturating_mul(STACK_SIZE.into()).saturating_add(1 << 30).min(DOMAIN_SIZE))
    }

    /// Bounds the separate runs of pages that a domain may have, as the process has only so many.
    pub fn mapping_limit(&mut self, count: usize) -> &mut Self {
        self.mapping_limit = count;
        self.changed()
    }

    /// Bounds the elapsed time of start-up, and of each call with all that is nested in it.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.timeout = Some(limit);
        self.changed()
    }

    /// Holds the host's signals back during each call, at the cost of two system calls.
    ///
    /// This is for hosts that may install a handler without `SA_ONSTACK` by a raw system call at any time.
    pub fn block_signals(&mut self) -> &mut Self {
        self.block_signals = true;
        self.changed()
    }

    /// Spares each call of a module with threads, and each of its host functions, three system calls.
    ///
    /// The host promises that handlers and alternate stacks change only through the C library's usual
    /// functions. A handler without `SA_ONSTACK` from a raw system call could let the module out.
    pub fn trust_signal_handlers(&mut self) -> &mut Self {
        self.trusts_signal_handlers = true;
        self.changed()
    }

    /// Puts the domain in the first 4 GiB, where its loads are quicker. Only one can be there.
    ///
    /// A host's own null or truncated pointer may then land in the module's memory, and not fault.
    pub fn at_address_zero(&mut self) -> &mut Self {
        self.at_address_zero = true;
        self.changed()
    }

    /// Adds to `argv`, whose first element is the program's name.
    pub fn argument(&mut self, argument: impl Into<Vec<u8>>) -> &mut Self {
        self.arguments.push(argument.into());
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
        self.environment.retain(|entry| !entry.starts_with(&start));
        self.environment.push([&start, value].concat());
        Ok(self.changed())
    }

    /// Grants the host's standard input, output and error.
    pub fn standard_streams(&mut self) -> &mut Self {
        self.streams = true;
        self.changed()
    }

    /// Grants an open file, pipe or socket as the domain's descriptor `number`.
    pub fn descriptor(&mut self, number: u32, file: OwnedFd) -> Result<&mut Self, Error> {
        let _cancellation = cancellation::postpone();
        let file = OpenFile::granted(file).map_err(Error::system("keep a descriptor"))?;
        if number as usize >= MAX_DESCRIPTORS {
            return Err(Error::invalid(format!("a domain's descriptors are below {MAX_DESCRIPTORS}")));
        }
        if !file.fd().get().is_ok_and(|file| crate::arbiter::refuse_procfs(file).is_ok()) {
            return Err(Error::invalid("a descriptor in procfs cannot be granted"));
        }
        self.descriptors.push((number as usize, Arc::new(file)));
        Ok(self.changed())
    }

    /// Grants a directory and all beneath it, under the name that it has for the host.
    pub fn directory(&mut self, path: impl AsRef<Path>, grant: Grant) -> Result<&mut Self, Error> {
        let (path, _cancellation) = (path.as_ref(), cancellation::postpone());
        let directory = Directory::open(path, grant).map_err(|source| Error::File { path: path.into(), source })?;
        self.directories.push(Arc::new(directory));
        Ok(self.changed())
    }

    pub(crate) fn grants_files(&self) -> bool {
        self.streams || !self.descriptors.is_empty() || !self.directories.is_empty()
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
        self.poll = Some(Arc::new(poll));
        self.changed()
    }
}
