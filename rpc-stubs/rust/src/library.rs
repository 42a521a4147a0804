//! A library's life, and the handles that refer to it.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{Domain, Function, HostFunction, Lease, Pool, SharedDomain};

use crate::machine::Machine;
use crate::native::{Linked, Native};
use crate::sandbox::serve;
use crate::{Config, Give, HostError, Incoming, Module, Ptr, Result, Sandbox, Tainted, Value};

/// What generated code says of its library.
pub trait Interface: Sized + 'static {
    /// The jump table.
    const FUNCTIONS: &'static [&'static str];
    const VARIABLES: &'static [&'static str];
    /// How the functions pass between domains.
    const LINKS: &'static str;

    /// With `--backend none`, where those are in this program.
    fn linked() -> Option<Linked> {
        None
    }
}

pub(crate) enum Garbage {
    Block(u64),
    Gate(u64),
}

/// Handles cannot reach the domain when they are dropped, so they leave word here.
pub(crate) type Bin = Mutex<Vec<Garbage>>;

pub(crate) struct Shared {
    pub table: Vec<Function>,
    /// A domain keeps its own. A reset makes a new one, so that earlier handles free nothing.
    pub native_bin: Mutex<Arc<Bin>>,
}

enum Place {
    Domain(Arc<SharedDomain>),
    Leased(Lease),
    Native(Native),
}

/// A library in a domain of its own.
pub struct Library<I: Interface> {
    place: Place,
    shared: Arc<Shared>,
    interface: PhantomData<fn() -> I>,
}

/// A library that has yet to be given its imports.
pub struct Builder<I> {
    pub(crate) module: Option<Module>,
    pub(crate) config: Config,
    shared: Arc<Shared>,
    interface: PhantomData<fn() -> I>,
}

impl<I: Interface> Library<I> {
    /// Verifies the module, and starts it in a new domain. With `--backend none`, the path is unused.
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let module = if I::linked().is_some() { None } else { Some(Module::open(path)?) };
        Builder::with(module, Config::new())?.start()
    }

    pub fn builder(module: &Module, config: Config) -> Result<Builder<I>> {
        Builder::with(I::linked().is_none().then(|| module.clone()), config)
    }

    /// What the stubs take.
    pub fn enter(&mut self) -> Sandbox<'_, I> {
        self.enter_shared()
    }

    /// The same, for many threads. Unless the module was built with `--threads`, a step that
    /// overlaps another thread's fails with [`Error::Busy`](crate::Error::Busy).
    pub fn enter_shared(&self) -> Sandbox<'_, I> {
        let machine = match &self.place {
            Place::Domain(domain) => Machine::Domain(domain),
            Place::Leased(lease) => Machine::Domain(lease),
            Place::Native(native) => Machine::Native(native.clone()),
        };
        Sandbox::new(machine, &self.shared)
    }

    /// Starts the library afresh. Earlier pointers, allocations and callbacks no longer mean anything.
    pub fn reset(&mut self) -> Result<()> {
        if let Place::Native(native) = &self.place {
            *locked(&self.shared.native_bin) = Default::default();
            native.reset();
        }
        self.shared_domain().map_or(Ok(()), |domain| domain.reset())
    }

    pub(crate) fn shared_domain(&self) -> Option<&Arc<SharedDomain>> {
        match &self.place {
            Place::Domain(domain) => Some(domain),
            Place::Leased(lease) => Some(lease),
            Place::Native(_) => None,
        }
    }
}

impl<I: Interface> Drop for Library<I> {
    fn drop(&mut self) {
        match &self.place {
            // Links may form a cycle. If one is in use just now, the domain lasts as long as they do.
            Place::Domain(domain) => _ = domain.discard(),
            Place::Leased(_) => self.enter().tidy(),
            Place::Native(native) => native.reset(),
        }
    }
}

impl<I: Interface> Builder<I> {
    fn with(module: Option<Module>, config: Config) -> Result<Self> {
        let found = module.iter().flat_map(|module| I::FUNCTIONS.iter().map(|name| module.function(name)));
        let shared = Arc::new(Shared { table: found.collect::<Result<_>>()?, native_bin: Mutex::default() });
        Ok(Self { module, config, shared, interface: PhantomData })
    }

    #[doc(hidden)]
    pub fn import<R: Value>(
        &mut self,
        name: &str,
        function: impl Fn(&mut Sandbox<I>, &mut Incoming) -> Result<Tainted<R>, HostError> + Send + Sync + 'static,
    ) {
        let shared = self.shared.clone();
        let host = HostFunction::general(move |guest, arguments, stack, results| {
            serve(Sandbox::new(Machine::Guest(guest), &shared), &function, arguments, stack, results)
        });
        self.config.import(name, host);
    }

    /// Leases the pool's domain for `origin`, until the library is dropped. Keep one builder for all leases.
    pub fn lease(&self, pool: &Pool, origin: &[u8]) -> Result<Library<I>> {
        let place = match (&self.module, I::linked()) {
            (Some(module), _) => Place::Leased(pool.get(module, origin, &self.config)?),
            (None, linked) => Place::Native(Native::new(linked.unwrap_or_default())),
        };
        let shared = Arc::new(Shared { table: self.shared.table.clone(), native_bin: Mutex::default() });
        Ok(Library { place, shared, interface: PhantomData })
    }

    pub fn start(self) -> Result<Library<I>> {
        let place = match (&self.module, I::linked()) {
            (Some(module), _) => Place::Domain(Arc::new(SharedDomain::new(Domain::new(module, &self.config)?))),
            (None, linked) => Place::Native(Native::new(linked.unwrap_or_default())),
        };
        Ok(Library { place, shared: self.shared, interface: PhantomData })
    }
}

pub(crate) struct Claim(pub Weak<Bin>, pub Option<Garbage>);

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(bin) = self.0.upgrade() {
            locked(&bin).extend(self.1.take());
        }
    }
}

/// Zeroed memory in the domain, freed after this handle is dropped.
pub struct Owned<T> {
    pub(crate) ptr: Ptr<T>,
    pub(crate) claim: Claim,
}

impl<T> Owned<T> {
    pub fn ptr(&self) -> Ptr<T> {
        self.ptr
    }

    /// It is then the library's to free, or stays until a reset.
    pub fn release(mut self) -> Ptr<T> {
        self.claim.1 = None;
        self.ptr
    }
}

/// A function pointer for the library. Calling it after this handle is dropped ends the call.
#[must_use = "a callback stops working when its handle is dropped"]
pub struct Callback<T> {
    pub(crate) ptr: Ptr<T>,
    pub(crate) _function: Arc<dyn Any + Send + Sync>,
    pub(crate) _claim: Claim,
}

impl<T> Callback<T> {
    pub fn ptr(&self) -> Ptr<T> {
        self.ptr
    }
}

impl<T> Give<Ptr<T>> for &Owned<T> {
    fn give(self) -> Tainted<Ptr<T>> {
        Tainted(self.ptr)
    }
}

impl<T> Give<Ptr<T>> for &Callback<T> {
    fn give(self) -> Tainted<Ptr<T>> {
        Tainted(self.ptr)
    }
}
