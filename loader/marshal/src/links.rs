//! Making jump table entries from a description.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use sfi_guest::{HostFunction, Module, SharedDomain};
use sfi_module::Error;
use sfi_verifier::escape;

use crate::call::Plan;
use crate::description::{Tables, VERSION};

/// Where [`Description::link_all`] puts its links: a `Config`.
pub trait Imports {
    fn supply(&mut self, name: &str, function: HostFunction);
}

/// How each function of a library passes between domains, as `sfi-stubs --lang links` writes it.
#[derive(Clone)]
pub struct Description(Arc<Tables>);

impl Description {
    pub fn parse(text: impl AsRef<[u8]>) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let wrong = |error: serde_json::Error| {
            Error::Invalid(format!("not a description from sfi-stubs: {}", escape(error.to_string())))
        };
        match serde_json::from_slice(text.as_ref()).map_err(wrong)? {
            Head { version: VERSION } => Ok(Self(Arc::new(serde_json::from_slice(text.as_ref()).map_err(wrong)?))),
            Head { version } => {
                Err(Error::Invalid(format!("the description has version {version}; this loader reads {VERSION}")))
            }
        }
    }

    /// An entry for another domain's table, which calls the export `name` in `callee`.
    pub fn link(&self, callee: &Arc<SharedDomain>, name: &str) -> Result<HostFunction, Error> {
        self.link_with(callee, name, &[])
    }

    /// The same, with `constants` as the first integer or pointer arguments. The caller passes the rest,
    /// and can neither see nor forge these. A pointer among them is the callee's own, and passes as it is.
    ///
    /// [`HostFunction::with_constant`] does the same, but has no way to refuse until the call.
    pub fn link_with(&self, callee: &Arc<SharedDomain>, name: &str, constants: &[u64]) -> Result<HostFunction, Error> {
        let function = self.make_link(callee, name, constants)?;
        let (this, callee, name, earlier) = (self.clone(), callee.clone(), name.to_owned(), constants.to_vec());
        Ok(function.remade_by(move |value| {
            this.link_with(&callee, &name, &[&earlier[..], &[value]].concat()).unwrap_or_else(|error| {
                let reason = error.to_string();
                HostFunction::new(move |_, _| Err(Error::invalid(&reason).into()))
            })
        }))
    }

    fn make_link(&self, callee: &Arc<SharedDomain>, name: &str, constants: &[u64]) -> Result<HostFunction, Error> {
        let refuse = |reason: &str| {
            let (module, name, reason) = (callee.module().name(), escape(name), escape(reason));
            Error::Invalid(format!("{module}: another domain cannot call `{name}`: {reason}"))
        };
        let function = callee.module().function(name)?;
        let Some(described) = self.0.functions.get(name) else {
            return Err(refuse(self.0.refused.get(name).map_or("it is not described", String::as_str)));
        };
        if !described.is_consistent(&self.0) {
            return Err(refuse("its description is damaged"));
        }
        if !described.takes_constants(constants.len()) {
            return Err(refuse("a constant needs an integer register, in a call that uses no stack or hidden pointer"));
        }
        if let Some(signature) = described.direct_signature(constants) {
            return HostFunction::link(callee, function, &signature);
        }
        let plan = Plan::new(self.0.clone(), name, callee.clone(), function, constants);
        Ok(HostFunction::of_loader(move |caller, arguments, stack, results| {
            Ok(plan.serve(caller, arguments, stack, results)?)
        }))
    }

    /// Links each import of `caller` that is a function of this library.
    pub fn link_all(
        &self,
        callee: &Arc<SharedDomain>,
        caller: &Module,
        config: &mut impl Imports,
    ) -> Result<(), Error> {
        for name in self.imports_of(caller) {
            config.supply(name, self.link(callee, name)?);
        }
        Ok(())
    }

    /// Those of a module's imports that are this library's functions, whether they can be linked or not.
    pub fn imports_of<'a>(&self, caller: &'a Module) -> impl Iterator<Item = &'a str> {
        let is_known = |name: &&str| self.0.functions.contains_key(*name) || self.0.refused.contains_key(*name);
        caller.image().imports().iter().map(String::as_str).filter(is_known)
    }
}

impl fmt::Debug for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Description({} functions)", self.0.functions.len())
    }
}
