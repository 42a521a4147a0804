//! What is particular to the processor.

pub mod cpuid;
pub mod cross;
pub mod float;
pub mod gates;
pub mod inline_call;
pub mod interrupted;
pub mod matching;
pub mod private;
mod quick_syscalls;
pub mod registers;
