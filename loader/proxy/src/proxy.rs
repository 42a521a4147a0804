//! One proxy, which is opened at its first call.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sfi_loader::sync::locked;
use sfi_loader::{Config, Error, Module, Protect};
use sfi_marshal::Tables;

use crate::frame::Descriptor;
use crate::homes::{Home, Homes};
use crate::own_threads;
use crate::replicas::Replicas;
use crate::settings::Settings;
use crate::tenant::Tenant;

pub struct Proxy {
    pub settings: Settings,
    pub tables: Tables,
    pub homes: Homes,
    pub replicas: Replicas,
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
            module: Module::from_static(&settings.name, descriptor.module.get(), protect)?,
            config: settings.config()?,
            settings,
            has_reported_refusal: AtomicBool::new(false),
        })
    }

    /// None if the home has failed. Otherwise it gets a domain, if it has none yet.
    pub fn tenant(&'static self, home: &'static Home) -> Result<Option<Arc<Tenant>>, Error> {
        let state = locked(&home.state);
        if state.tenant.is_some() || state.has_failed {
            return Ok(state.tenant.clone());
        }
        drop(state);
        let mut config = self.config.clone();
        config.import(own_threads::IMPORT, own_threads::import(&self.tables, &self.homes, home));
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

    pub fn leave(&self, home: &'static Home) {
        self.homes.leave(home, |tenant| {
            if !self.settings.is_fresh {
                locked(&home.connection).take_back_loans();
                return true;
            }
            locked(&home.connection).start_again();
            tenant.reset().is_ok()
        });
    }
}
