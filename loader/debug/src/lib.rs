//! Backtraces for faults, and what gdb and perf are told. No domain's isolation rests on it.
//!
//! Symbols, DWARF and unwind tables are hostile input, and are read only here.
//!
//! | module | job |
//! |---|---|
//! | `symbols`, `lines`, `inlined` | names and source lines for addresses |
//! | `unwind` | walking a stopped domain's stack |
//! | `elf`, `arena`, `jit_list`, `gate_frames`, `gdb` | GDB's JIT interface |
//! | `perf` | a file that `perf` can find symbols for |

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

mod arena;
mod elf;
mod gate_frames;
mod gdb;
mod inlined;
#[allow(unsafe_code)]
mod jit_list;
mod lines;
mod perf;
mod symbols;
mod tools;
mod unwind;

pub use tools::DebugTools;
