//! Errors as statuses.

use std::ffi::{CStr, c_char, c_int};

use sfi_loader::{Error, FaultKind};

/// `sfi_status`. A host function may return any number, so this is no `enum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it returned status {0}")]
#[repr(transparent)]
pub struct Status(pub c_int);

impl Status {
    pub const OK: Self = Self(0);
    pub const HOST_ERROR: Self = Self(4);

    pub fn of(error: &Error) -> Self {
        Self(match error.root() {
            Error::Fault(fault) => match fault.kind() {
                FaultKind::Timeout => 2,
                FaultKind::Cancelled => 3,
                _ => 1,
            },
            Error::Host(_) => 4,
            Error::NeedsReset => 5,
            Error::Busy => 6,
            Error::Rejected { .. } => 7,
            Error::NoSuchExport { .. } | Error::NoSuchImport { .. } | Error::MissingImport { .. } => 8,
            Error::BadRange { .. } => 9,
            Error::OutOfMemory(_) => 10,
            Error::TooDeep => 11,
            Error::File { .. } | Error::System { .. } => 12,
            Error::PoolFull(_) => 14,
            Error::TooManyThreads(_) => 15,
            _ => 13,
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_status_name(status: Status) -> *const c_char {
    const NAMES: [&CStr; 16] = [
        c"SFI_OK",
        c"SFI_FAULT",
        c"SFI_TIMEOUT",
        c"SFI_CANCELLED",
        c"SFI_HOST_ERROR",
        c"SFI_NEEDS_RESET",
        c"SFI_BUSY",
        c"SFI_REJECTED",
        c"SFI_NOT_FOUND",
        c"SFI_BAD_RANGE",
        c"SFI_OUT_OF_MEMORY",
        c"SFI_TOO_DEEP",
        c"SFI_SYSTEM_ERROR",
        c"SFI_INVALID",
        c"SFI_POOL_FULL",
        c"SFI_TOO_MANY_THREADS",
    ];
    NAMES.get(status.0 as usize).unwrap_or(&c"an unknown status").as_ptr()
}
