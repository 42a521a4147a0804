//! `sfi_target` and `sfi_description`: what an entry of a table can lead to.

use std::sync::Arc;

use sfi_loader::{Arguments, Description, Error, Function, HostFunction, Results, SharedDomain, Signature};

use crate::arguments::{Data, Out, Owner, Release, Text, array};
use crate::handle::Handle;
use crate::last_error::{attempt, produce};
use crate::status::Status;
use crate::unwinding::call_host;

pub type CFunction = extern "C" fn(Handle, Data, &Arguments, u64, &mut Results) -> Status;

#[derive(Clone)]
pub struct Target {
    to: Destination,
    /// They go ahead of the caller's arguments, in this order.
    constants: Vec<u64>,
}

#[derive(Clone)]
pub enum Destination {
    /// It is passed its domain's handle, so it becomes a `HostFunction` once for each.
    Host(CFunction, Data, Option<Arc<Owner>>),
    Constant(u64),
    Link(Arc<SharedDomain>, Function, Signature),
    Described(Description, Arc<SharedDomain>, String),
}

#[cold]
fn failure(status: Status) -> sfi_loader::HostError {
    status.into()
}

impl Target {
    pub fn host(function: CFunction, data: Data) -> Self {
        Self { to: Destination::Host(function, data, None), constants: Vec::new() }
    }

    /// It is bound once now, so that a mistake is reported where it was made.
    pub fn checked(to: Destination, constants: Vec<u64>) -> Result<Box<Self>, Error> {
        let target = Box::new(Self { to, constants });
        target.bind(Handle::NONE).map(|_| target)
    }

    pub fn bind(&self, domain: Handle) -> Result<HostFunction, Error> {
        match &self.to {
            &Destination::Host(function, data, ref owner) => {
                let plain = HostFunction::general(move |guest, arguments, stack, results| {
                    match SharedDomain::lend(guest, || {
                        call_host!(function(domain, data, arguments, stack, &mut *results))
                    }) {
                        Status::OK => Ok(()),
                        status => Err(failure(status)),
                    }
                });
                let plain = plain.keeping(owner.clone());
                Ok(self.constants.iter().fold(plain, |function, &value| function.with_constant(value)))
            }
            &Destination::Constant(value) => Ok(HostFunction::constant(value)),
            Destination::Link(callee, function, signature) => {
                let constants = self.constants.iter().copied().enumerate().collect();
                HostFunction::link(callee, *function, &Signature { constants, ..signature.clone() })
            }
            Destination::Described(description, callee, name) => description.link_with(callee, name, &self.constants),
        }
    }
}

#[repr(C)]
pub struct CSignature {
    integers: [u8; 6],
    vectors: [u8; 8],
    integer_results: [u8; 2],
    vector_results: [u8; 2],
    x87_results: u8,
    stack: usize,
}

impl From<&CSignature> for Signature {
    fn from(given: &CSignature) -> Self {
        let used =
            |sizes: &[u8]| sizes[..sizes.iter().rposition(|&size| size != 0).map_or(0, |last| last + 1)].to_vec();
        Self {
            integers: used(&given.integers),
            vectors: used(&given.vectors),
            stack: given.stack,
            integer_results: used(&given.integer_results),
            vector_results: used(&given.vector_results),
            x87_results: given.x87_results.into(),
            constants: Vec::new(),
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_target_new(function: CFunction, data: Data) -> Box<Target> {
    Box::new(Target::host(function, data))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_target_new_owning(function: CFunction, data: Data, release: Release) -> Box<Target> {
    let to = Destination::Host(function, data, Some(Arc::new(Owner(data, release))));
    Box::new(Target { to, constants: Vec::new() })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_target_constant(value: u64) -> Box<Target> {
    Box::new(Target { to: Destination::Constant(value), constants: Vec::new() })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_target_link(
    callee: Handle,
    function: &Function,
    signature: Option<&CSignature>,
    target: Out<Box<Target>>,
) -> Status {
    let signature = signature.map(Signature::from).unwrap_or_default();
    produce(target, || Target::checked(Destination::Link(callee.share(), *function, signature), Vec::new()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_target_with_constant(target: &mut Target, value: u64) -> Status {
    attempt(|| {
        *target = *Target::checked(target.to.clone(), [&target.constants[..], &[value]].concat())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_target_free(_: Option<Box<Target>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_description_parse(
    text: *const u8,
    size: usize,
    made: Out<Box<Description>>,
) -> Status {
    // SAFETY: `sfi.h` has the caller give `size` bytes.
    produce(made, || Description::parse(unsafe { array(text, size) }?).map(Box::new))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_description_free(_: Option<Box<Description>>) {}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_description_link(
    description: &Description,
    callee: Handle,
    name: Text,
    target: Out<Box<Target>>,
) -> Status {
    let to = Destination::Described(description.clone(), callee.share(), name.name().into());
    produce(target, || Target::checked(to, Vec::new()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_rebind(domain: Handle, name: Text, target: &Target) -> Status {
    attempt(|| domain.enter()?.rebind(&name.name(), target.bind(domain)?))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_add_target(domain: Handle, target: &Target, pointer: Out<u64>) -> Status {
    produce(pointer, || domain.enter()?.add_callback(target.bind(domain)?))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_add_callback(
    domain: Handle,
    function: CFunction,
    data: Data,
    pointer: Out<u64>,
) -> Status {
    sfi_add_target(domain, &Target::host(function, data), pointer)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_remove_callback(domain: Handle, pointer: u64) -> Status {
    attempt(|| domain.enter()?.remove_callback(pointer))
}
