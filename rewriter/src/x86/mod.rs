//! Instructions as the phases pass them on, and the means to encode them.

pub mod accesses;
pub mod apx;
pub mod assembler;
pub mod operation;
pub mod registers;
pub mod runtime;
pub mod slots;
