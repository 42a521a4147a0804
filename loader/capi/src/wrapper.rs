//! `sfi_wrapper` and `sfi_crossing`.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr;

use sfi_loader::{Arguments, Crossing, Entries, Entry, Error, LentCrossing, Results, Wrapper};

use crate::arguments::{Data, Out, Owner, Release, Text};
use crate::handle::Handle;
use crate::last_error::{attempt, fail};
use crate::status::Status;
use crate::target::Target;
use crate::unwinding::call_host;

pub type CWrapper = extern "C" fn(Handle, Data, *mut CCrossing) -> Status;

/// `sfi_crossing`, and then what C does not see.
#[repr(C)]
pub struct CCrossing {
    kind: c_uint,
    name: *const c_char,
    number: u64,
    arguments: Arguments,
    stack: u64,
    results: Results,
    lent: LentCrossing,
    domain: Handle,
    /// Why passing the call on last failed.
    failure: Option<(Status, Error)>,
    line: Option<CString>,
}

const ALL: c_uint = 0;
const IMPORTS: c_uint = 1;
const CALLBACKS: c_uint = 2;
const SYSCALLS: c_uint = 3;

pub fn entries(kind: c_uint, name: Text) -> Result<Entries, Error> {
    match (kind, name.given()) {
        (ALL, None) => Ok(Entries::All),
        (IMPORTS, None) => Ok(Entries::Imports),
        (CALLBACKS, None) => Ok(Entries::Callbacks),
        (SYSCALLS, None) => Ok(Entries::Syscalls),
        (IMPORTS, Some(name)) => Ok(Entries::Import(name.name().into())),
        (SYSCALLS, Some(name)) => Entries::syscall_named(&name.name()),
        _ => Err(Error::Invalid("it needs an sfi_entries, with a name only for an import or a system call".into())),
    }
}

/// With a zero after it, in `room` if it fits. A name that holds a zero would pass for a shorter one.
fn terminated<'a>(name: &str, room: &'a mut [u8]) -> Option<Cow<'a, CStr>> {
    let Some(room) = room.get_mut(..=name.len()) else { return CString::new(name).ok().map(Cow::Owned) };
    room[..name.len()].copy_from_slice(name.as_bytes());
    CStr::from_bytes_with_nul(room).ok().map(Cow::Borrowed)
}

pub fn bind(domain: Handle, function: CWrapper, data: Data, owner: Option<Owner>) -> Wrapper {
    Wrapper::new(move |crossing| {
        let _captured = &owner;
        let mut room = [0; 64];
        let name = crossing.name().and_then(|name| terminated(name, &mut room));
        let (kind, number) = match crossing.entry() {
            Entry::Import(_) => (IMPORTS, 0),
            Entry::Callback(pointer) => (CALLBACKS, pointer),
            Entry::Syscall(number) => (SYSCALLS, number),
        };
        let mut shown = CCrossing {
            kind,
            name: name.as_deref().map_or(ptr::null(), CStr::as_ptr),
            number,
            arguments: crossing.arguments,
            stack: crossing.stack,
            results: crossing.results,
            lent: LentCrossing::ENDED,
            domain,
            failure: None,
            line: None,
        };
        let status = crossing.lend(|lent| {
            shown.lent = lent;
            call_host!(function(domain, data, &raw mut shown))
        });
        (crossing.arguments, crossing.results) = (shown.arguments, shown.results);
        match shown.failure {
            _ if status == Status::OK => Ok(()),
            Some((passed_on, error)) if passed_on == status => Err(error.into()),
            _ => Err(status.into()),
        }
    })
}

impl CCrossing {
    fn with(&mut self, body: impl FnOnce(&mut Crossing) -> Result<(), Error>) -> Status {
        let outcome = self.lent.with(|crossing| {
            (crossing.arguments, crossing.results) = (self.arguments, self.results);
            let outcome = body(crossing);
            self.results = crossing.results;
            outcome
        });
        let Err(error) = outcome else { return Status::OK };
        let status = fail(error.passed_on().unwrap_or_else(|| Error::Invalid(error.to_string())));
        self.failure = Some((status, error));
        status
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_crossing_proceed(crossing: &mut CCrossing) -> Status {
    crossing.with(|crossing| crossing.proceed())
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_crossing_redirect(crossing: &mut CCrossing, target: &Target) -> Status {
    let domain = crossing.domain;
    crossing.with(|crossing| crossing.redirect(&target.bind(domain)?))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_crossing_answer(crossing: &mut CCrossing, value: u64) -> Status {
    crossing.with(|crossing| {
        crossing.answer(value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_crossing_refuse(crossing: &mut CCrossing, errno: c_int) -> Status {
    crossing.with(|crossing| {
        crossing.refuse(errno);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_crossing_trace(crossing: &mut CCrossing) -> *const c_char {
    let line = crossing.lent.with(|crossing| Ok(crossing.trace().map(|trace| trace.to_string())));
    let Some(line) = line.ok().flatten().and_then(|line| CString::new(line).ok()) else { return ptr::null() };
    crossing.line.insert(line).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_wrap(
    domain: Handle,
    kind: c_uint,
    name: Text,
    function: CWrapper,
    data: Data,
    made: Option<Out<Box<Wrapper>>>,
) -> Status {
    wrap(domain, kind, name, bind(domain, function, data, None), made)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_wrap_owning(
    domain: Handle,
    kind: c_uint,
    name: Text,
    function: CWrapper,
    data: Data,
    release: Release,
    made: Option<Out<Box<Wrapper>>>,
) -> Status {
    wrap(domain, kind, name, bind(domain, function, data, Some(Owner(data, release))), made)
}

fn wrap(domain: Handle, kind: c_uint, name: Text, wrapper: Wrapper, made: Option<Out<Box<Wrapper>>>) -> Status {
    attempt(|| {
        domain.enter()?.wrap(entries(kind, name)?, wrapper.clone())?;
        made.map(|made| made.write(Box::new(wrapper)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_unwrap(domain: Handle, wrapper: &Wrapper) -> Status {
    let absent = || Error::Invalid("the wrapper is on none of this domain's entries".into());
    attempt(|| domain.enter()?.unwrap(wrapper).then_some(()).ok_or_else(absent))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_wrapper_free(_: Option<Box<Wrapper>>) {}
