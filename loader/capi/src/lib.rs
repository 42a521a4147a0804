//! The C API. `include/sfi.h` documents each function, and what its caller must promise.
//!
//! A pointer that may not be null is a reference here, and one that owns is a `Box`. What is left
//! for `unsafe` is strings, buffers and the host's function pointers, all taken on the caller's word.

#![allow(clippy::missing_safety_doc)]
#![deny(clippy::undocumented_unsafe_blocks)]

mod arguments;
mod config;
mod domain;
mod error;
mod handle;
mod last_error;
mod memory;
mod module;
mod pool;
mod region;
mod status;
mod target;
mod try_calls;
mod unwinding;
mod wrapper;
