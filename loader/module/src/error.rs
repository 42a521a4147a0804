//! Everything that can go wrong, as the host sees it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use sfi_verifier::{Rejection, escape};

use crate::fault::Fault;

/// What a host function returns to end the call that it serves.
pub type HostError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}: {source}", escape(path.as_os_str().as_encoded_bytes()))]
    File { path: PathBuf, source: io::Error },
    #[error("{name}: {rejection}")]
    Rejected { name: String, rejection: Rejection },
    /// The domain stopped before the call returned, and needs a reset.
    #[error("{0}")]
    Fault(Arc<Fault>),
    /// A host function ended the call, and the domain needs a reset.
    #[error("a host function ended the call: {0}")]
    Host(Arc<dyn std::error::Error + Send + Sync>),
    /// A call from one domain to another could not be made, and the caller needs a reset.
    #[error("{caller} could not call {callee}: {source}")]
    Link { caller: String, callee: String, source: Arc<Error> },
    #[error("an earlier call did not return, so the domain must be reset")]
    NeedsReset,
    #[error("the domain is busy with another call")]
    Busy,
    #[error("the domain has been closed")]
    Closed,
    #[error("the host's stack is too small, or calls are nested too deeply for it")]
    TooDeep,
    #[error("{module}: no exported {what} is named `{}`", escape(name))]
    NoSuchExport { module: String, what: &'static str, name: String },
    #[error("{module}: no import is named `{}`", escape(name))]
    NoSuchImport { module: String, name: String },
    #[error("all {0} of the pool's domains are in use")]
    PoolFull(usize),
    #[error("the domain is at its limit of {0} threads")]
    TooManyThreads(usize),
    #[error("{module}: the host supplies nothing for the import `{}`", escape(name))]
    MissingImport { module: String, name: String },
    /// `about` is empty, or the parameter or field that a stub was copying.
    #[error("{about}{}the {length} bytes at {address:#x} are not all {wanted} memory of the domain", colon(about))]
    BadRange { address: u64, length: usize, wanted: &'static str, about: &'static str },
    #[error("the domain has no room for {0} more bytes")]
    OutOfMemory(usize),
    #[error("cannot {action}: {source}{}", hint(source))]
    System { action: &'static str, source: io::Error },
    /// The module, the machine or the request is not one that the loader can serve.
    #[error("{0}")]
    Invalid(String),
}

fn colon(after: &str) -> &'static str {
    if after.is_empty() { "" } else { ": " }
}

fn hint(source: &io::Error) -> &'static str {
    match source.kind() {
        io::ErrorKind::OutOfMemory => {
            "; the process is out of address space (ulimit -v) or mappings (vm.max_map_count)"
        }
        _ => "",
    }
}

impl Error {
    /// For `map_err`.
    #[doc(hidden)]
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    /// What is behind an [`Error::Link`]. Any other error is its own root.
    pub fn root(&self) -> &Self {
        match self {
            Self::Link { source, .. } => source.root(),
            _ => self,
        }
    }

    /// A copy, for the errors that pass unchanged through each call that they end.
    pub fn passed_on(&self) -> Option<Self> {
        Some(match self {
            Self::Fault(fault) => Self::Fault(fault.clone()),
            Self::Host(error) => Self::Host(error.clone()),
            Self::Link { caller, callee, source } => {
                Self::Link { caller: caller.clone(), callee: callee.clone(), source: source.clone() }
            }
            _ => return None,
        })
    }

    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Fault(fault) => Some(fault),
            _ => None,
        }
    }
}
