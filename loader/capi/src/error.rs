//! `sfi_error`: one failure, which any thread may read.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::Arc;

use once_cell::race::OnceBox;
use sfi_loader::Error;

use crate::arguments::Text;
use crate::status::Status;

#[repr(C)]
pub struct Frame {
    address: u64,
    function: *const c_char,
    offset: u64,
    file: *const c_char,
    line: u64,
}

#[repr(C)]
pub struct Fault {
    kind: *const c_char,
    access: *const c_char,
    has_address: bool,
    address: u64,
    signal: c_int,
    exit_status: c_int,
    frames: *const Frame,
    frame_count: usize,
    report: *const c_char,
    domain: *const c_char,
}

/// Owns the strings that C has been shown.
#[derive(Default)]
struct Strings(Vec<CString>);

impl Strings {
    fn keep(&mut self, text: Option<impl Into<Vec<u8>>>) -> *const c_char {
        let Some(text) = text else { return ptr::null() };
        self.0.push(CString::new(text).unwrap_or_default());
        self.0[self.0.len() - 1].as_ptr()
    }
}

/// A fault, with all that it points to.
struct OwnedFault {
    fault: Fault,
    _frames: Vec<Frame>,
    _strings: Strings,
}

// SAFETY: its pointers lead only to heap blocks that it owns, which any thread may free.
unsafe impl Send for OwnedFault {}
// SAFETY: nothing writes to it, or to those blocks, once it is made.
unsafe impl Sync for OwnedFault {}

impl OwnedFault {
    fn new(fault: &sfi_loader::Fault) -> Self {
        let mut strings = Strings::default();
        let mut frames = Vec::new();
        for frame in fault.backtrace() {
            let (function, offset) = frame.function.clone().unzip();
            let (file, line) = frame.source.clone().unzip();
            frames.push(Frame {
                address: frame.address,
                function: strings.keep(function),
                offset: offset.unwrap_or(0),
                file: strings.keep(file),
                line: line.unwrap_or(0),
            });
        }
        let fault = Fault {
            kind: strings.keep(Some(fault.kind().name())),
            access: strings.keep(fault.access().map(|access| access.name())),
            has_address: fault.address().is_some(),
            address: fault.address().unwrap_or(0),
            signal: fault.signal().unwrap_or(0),
            exit_status: fault.exit_status().map_or(-1, c_int::from),
            frames: frames.as_ptr(),
            frame_count: frames.len(),
            report: strings.keep(Some(format!("{fault:#}"))),
            domain: strings.keep(Some(fault.domain())),
        };
        Self { fault, _frames: frames, _strings: strings }
    }
}

/// Text is made only when it is asked for, as a backtrace means reading the module's DWARF.
pub struct Failure {
    pub status: Status,
    error: Error,
    message: OnceBox<CString>,
    fault: OnceBox<OwnedFault>,
}

/// `sfi_error *`, which is null for a success. The thread's last failure may be another reference to the same one.
pub type Outcome = Option<Box<Arc<Failure>>>;

impl Failure {
    pub fn new(status: Status, error: Error) -> Arc<Self> {
        Arc::new(Self { status, error, message: OnceBox::new(), fault: OnceBox::new() })
    }

    pub fn message(&self) -> *const c_char {
        self.message.get_or_init(|| CString::new(self.error.to_string()).unwrap_or_default().into()).as_ptr()
    }

    pub fn fault(&self) -> *const Fault {
        self.error.fault().map_or(ptr::null(), |fault| &self.fault.get_or_init(|| OwnedFault::new(fault).into()).fault)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_new(status: Status, message: Text) -> Outcome {
    (status != Status::OK).then(|| Box::new(Failure::new(status, Error::Invalid(message.name().into()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_status(error: Option<&Arc<Failure>>) -> Status {
    error.map_or(Status::OK, |failure| failure.status)
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_message(error: Option<&Arc<Failure>>) -> *const c_char {
    error.map_or(c"".as_ptr(), |failure| failure.message())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_fault(error: Option<&Arc<Failure>>) -> *const Fault {
    error.map_or(ptr::null(), |failure| failure.fault())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_free(_: Outcome) {}
