//! x86-64. `gates.s` is the code that runs between the host's and the module's.

pub mod cross;
pub mod float;
pub mod frames;
pub mod gates;
pub mod interrupted;
pub mod machine;
pub mod matching;
pub mod private;
pub mod quick_syscalls;
pub mod registers;
pub mod signal_context;
pub mod trap;
