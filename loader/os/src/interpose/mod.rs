//! Seeing the changes that the host makes through the C library.

mod functions;
mod redirect;
mod sanitizer;

pub use functions::{keep_linked, take_effect};
