//! One proxy, which is opened at its first call.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use once_cell::race::OnceRef;
use sfi_loader::sync::locked;
use sfi_loader::{Config, Error, Module, Protect};
use sfi_marshal::Tables;
use sfi_marshal::description::Described;

use crate::activation::Activation;
use crate::frame::Descriptor;
use crate::homes::{Home, Homes};
use crate::host::Common;
use crate::own_threads;
use crate::replicas::Replicas;
use crate::settings::Settings;
use crate::tenant::Tenant;
use crate::waiting::Waiting;

pub struct Proxy {
    pub settings: Settings,
    pub tables: Tables,
    pub homes: Homes,
    pub replicas: Replicas,
    pub waiting: Waiting,
    /// By their stubs' numbers, those that have been called.
    functions: Vec<OnceRef<'static, Described>>,
    module: Module,
    config: Config,
    has_reported_refusal: AtomicBool,
}

impl Proxy {
    pub fn open(descriptor: &Descriptor) -> Result<Self, Error> {
        let damaged = |_| Error::invalid("a proxy is damaged");
        let settings: Settings = serde_json::from_slice(descriptor.settings.get()).map_err(damaged)?;
        let protect = if settings.protect == "writes" { Protect::Writes } else { Protect::All };
        Ok(Self {
            tables: Tables::parse(descriptor.description.get())?,
            homes: Homes::new(settings.is_independent),
            replicas: Replicas::default(),
            waiting: Waiting::default(),
            functions: settings.functions.iter().map(|_| OnceRef::new()).collect(),
            module: Module::from_static(&settings.name, descriptor.module.get(), protect)?,
            config: settings.config()?,
            settings,
            has_reported_refusal: AtomicBool::new(false),
        })
    }

    /// The error is the reason why it cannot be called.
    #[inline]
    pub fn function(&'static self, stub: usize) -> Result<&'static Described, Error> {
        self.functions[stub].get_or_try_init(|| self.tables.function(&self.settings.functions[stub]))
    }

    pub fn common(&'static self) -> Common {
        Common { homes: &self.homes, memory_limit: self.settings.memory_limit as usize }
    }

    /// None if the home has failed. Otherwise it gets a domain, if it has none yet.
    #[cold]
    pub fn tenant(&'static self, home: &'static Home) -> Result<Option<Arc<Tenant>>, Error> {
        let state = locked(&home.state);
        if state.tenant.is_some() || state.has_failed {
            return Ok(state.tenant.clone());
        }
        drop(state);
        let mut config = self.config.clone();
        config.import(own_threads::IMPORT, own_threads::import(&self.tables, self.common(), home));
        home.files.attach(&self.settings, &self.has_reported_refusal, &mut config);
        let made = Arc::new(Tenant::new(&self.module, &config)?);
        let mut state = locked(&home.state);
        // Another thread may have been quicker, and `made` is then dropped after the lock.
        if state.tenant.is_none() && !state.has_failed {
            state.tenant = Some(made.clone());
        }
        let tenant = state.tenant.clone();
        drop(state);
        Ok(tenant)
    }

    #[inline]
    pub fn leave(&self, home: &'static Home, spare: Option<Box<Activation>>, may_be_empty: bool) {
        self.homes.leave(home, spare, may_be_empty, self.settings.is_fresh);
    }
}
