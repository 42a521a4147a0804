//! `sfi_domain`, and calls into it.

use std::ffi::c_int;
use std::sync::Arc;

use sfi_loader::{Arguments, Canceller, Config, Domain, Error, Function, Module, Results, SharedDomain, claim_signals};

use crate::arguments::{Data, Out, Text, array, array_mut, duplicate};
use crate::config::CConfig;
use crate::handle::Handle;
use crate::last_error::{attempt, produce};
use crate::status::Status;
use crate::wrapper;

/// Host functions are passed the handle, so its address is settled before they are bound.
pub fn start(module: &Module, given: &CConfig) -> Result<Arc<SharedDomain>, Error> {
    let mut place = Arc::<SharedDomain>::new_uninit();
    let (handle, mut config) = (Handle(Arc::as_ptr(&place).cast()), given.config.clone());
    for (name, target) in &given.imports {
        config.import(name, target.bind(handle)?);
    }
    for (entries, function, data) in &given.wrappers {
        config.wrap(entries.clone(), wrapper::bind(handle, *function, *data, None));
    }
    let domain = SharedDomain::new(Domain::unstarted(module, &config)?);
    Arc::get_mut(&mut place).expect("it is new").write(domain);
    // SAFETY: just written.
    let domain = unsafe { place.assume_init() };
    domain.reset().inspect_err(|_| _ = domain.discard())?;
    Ok(domain)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_domain_new(module: &Module, config: Option<&CConfig>, domain: Out<Handle>) -> Status {
    produce(domain, || Ok(Handle(Arc::into_raw(start(module, config.unwrap_or(&CConfig::default()))?))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_domain_free(domain: Handle) -> Status {
    if domain.0.is_null() {
        return Status::OK;
    }
    // SAFETY: it is from `sfi_domain_new`. Links to it have counts of their own.
    attempt(|| domain.discard().map(|()| drop(unsafe { Arc::from_raw(domain.0) })))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_domain_close(domain: &SharedDomain) -> Status {
    attempt(|| domain.close())
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_domain_reset(domain: &SharedDomain) -> Status {
    attempt(|| domain.reset())
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_abandon(domain: &SharedDomain) -> Status {
    // SAFETY: `sfi.h` asks that those calls never go on.
    attempt(|| unsafe { domain.abandon() })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_run(module: &Module, config: Option<&CConfig>, exit_status: Out<c_int>) -> Status {
    let config = match config {
        Some(given) if !given.wrappers.is_empty() => {
            Err(Error::Invalid("a program has no sfi_domain to give a wrapper; use a hook or a tracer".into()))
        }
        _ => Ok(config.map_or_else(Config::new, |given| given.config.clone())),
    };
    produce(exit_status, || Domain::run(module, &config?).map(c_int::from))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_call(
    domain: &SharedDomain,
    function: &Function,
    arguments: *const u64,
    count: usize,
    result: Option<Out<u64>>,
) -> Status {
    attempt(|| {
        // SAFETY: `sfi.h` has the caller give `count` arguments.
        let value = domain.call(function, unsafe { array(arguments, count) }?)?;
        if let Some(result) = result {
            result.write(value);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_call_with(
    domain: &SharedDomain,
    function: &Function,
    arguments: &Arguments,
    stack: *const u8,
    stack_size: usize,
    x87_count: usize,
    results: Out<Results>,
) -> Status {
    // SAFETY: `sfi.h` has the caller give `stack_size` bytes.
    let stack = unsafe { array(stack, stack_size) };
    produce(results, || domain.enter()?.call_with(*function, arguments, stack?, x87_count))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_base(domain: &SharedDomain, address: Out<u64>) -> Status {
    produce(address, || Ok(domain.base()))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_needs_reset(domain: &SharedDomain) -> bool {
    domain.enter().is_ok_and(|guest| guest.needs_reset())
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_thread_count(domain: &SharedDomain, count: Out<usize>) -> Status {
    produce(count, || Ok(domain.enter()?.thread_count()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_set_deadline(domain: &SharedDomain, seconds: f64) -> Status {
    attempt(|| {
        let deadline = sfi_loader::deadline_after(seconds)?;
        domain.enter()?.set_deadline(deadline);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_refusals(domain: &SharedDomain, text: *mut u8, size: usize) -> Status {
    attempt(|| {
        let lines: String = domain.enter()?.refusals().into_iter().map(|line| line + "\n").collect();
        let fitting = &lines.as_bytes()[..lines.floor_char_boundary(size.saturating_sub(1))];
        // SAFETY: `sfi.h` has the caller give `size` bytes.
        let room = unsafe { array_mut(text, size) }?;
        room.iter_mut().zip(fitting.iter().chain(&[0])).for_each(|(place, byte)| *place = *byte);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_add_file(
    domain: &SharedDomain,
    name: Text,
    host: c_int,
    number: Option<Out<c_int>>,
) -> Status {
    attempt(|| {
        let given = domain.enter()?.add_file(name.path(), duplicate(host)?)?;
        number.map(|number| number.write(given as c_int));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_add_bytes(
    domain: &SharedDomain,
    name: Text,
    bytes: *const u8,
    size: usize,
    number: Option<Out<c_int>>,
) -> Status {
    attempt(|| {
        // SAFETY: `sfi.h` has the caller give `size` bytes.
        let given = domain.enter()?.add_bytes(name.path(), unsafe { array(bytes, size) }?)?;
        number.map(|number| number.write(given as c_int));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_remove_file(domain: &SharedDomain, name: Text) -> Status {
    attempt(|| match domain.enter()?.remove_file(name.path()) {
        true => Ok(()),
        false => Err(Error::Invalid("the domain has been given no file of that name since its last reset".into())),
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_variable(domain: &SharedDomain, name: Text, address: Out<u64>) -> Status {
    produce(address, || domain.enter()?.variable(&name.name()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_allocate(domain: &SharedDomain, size: usize, address: Out<u64>) -> Status {
    produce(address, || domain.enter()?.allocate(size))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_free(domain: &SharedDomain, address: u64) -> Status {
    attempt(|| domain.enter()?.free(address))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_flush(domain: &SharedDomain) -> Status {
    attempt(|| domain.enter()?.flush())
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_save_profile(domain: &SharedDomain, path: Text) -> Status {
    attempt(|| sfi_loader::save_profile(&mut domain.enter()?, path.path()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_canceller_new(domain: &SharedDomain, canceller: Out<Box<Canceller>>) -> Status {
    produce(canceller, || Ok(Box::new(domain.enter()?.canceller())))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_canceller_free(_: Option<Box<Canceller>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_cancel(canceller: &Canceller) -> bool {
    canceller.cancel()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfi_interrupt(context: Data) -> bool {
    // SAFETY: `sfi.h` has the caller give the running handler's third argument.
    unsafe { sfi_loader::interrupt(context.0) }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_claim_signals() -> Status {
    attempt(claim_signals)
}
