//! Callbacks from threads that the library has started. No stub is waiting on those, so the program is called from here.

use std::cell::Cell;

use sfi_loader::sync::locked;
use sfi_loader::{Error, Guest, HostFunction, SharedDomain};
use sfi_marshal::description::Described;
use sfi_marshal::{Call, REGISTER_WORDS, Sides, Tables};

use crate::homes::Home;
use crate::host::{Common, Host};
use crate::program;
use crate::tenant::Record;

thread_local! {
    /// Whether this thread is serving a stub. A request that comes here then is from the library's `malloc` or the like.
    pub static IS_IN_A_STEP: Cell<bool> = const { Cell::new(false) };
}

pub const IMPORT: &str = "sfi_proxy_call_back";

pub fn import(tables: &'static Tables, common: Common, home: &'static Home) -> HostFunction {
    HostFunction::new(move |callee, [record, number, ..]| {
        Ok(serve(tables, common, home, callee, record, number).map(|()| 0)?)
    })
}

/// It counts as part of the last call that the domain was given.
fn serve(
    tables: &'static Tables,
    common: Common,
    home: &'static Home,
    callee: &mut Guest,
    record: u64,
    number: u64,
) -> Result<(), Error> {
    let latest = locked(&home.state).latest.clone().filter(|_| !IS_IN_A_STEP.get());
    let (name, context) = latest.ok_or_else(|| Error::invalid("the library called a callback outside any call"))?;
    let (nothing, mut host) = (Described::default(), Host::new(common, home, None, 0));
    let mut call = Call::new(tables, name, &nothing, nothing.words(&[0; _], &[]));
    call.connect(home.connection.clone(), Some(context));
    let mut ask = || {
        let (given, stack) = Record::read(callee, record)?.arguments();
        let callback = call.ask(&mut Sides { caller: &mut host, callee }, number as u32 as usize, &given, stack)?;
        let (registers, words) = callback.arguments(&given);
        let mut results =
            SharedDomain::lend(callee, || program::call(callback.function, &registers, &words[REGISTER_WORDS..]));
        let errno = program::errno();
        call.answer(&mut Sides { caller: &mut host, callee }, callback, &mut results)?;
        Record::answer(callee, record, &results, errno)
    };
    let outcome = ask();
    outcome.and(call.release(&mut host, Some(callee)))
}
