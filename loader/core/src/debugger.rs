//! What the core asks of code that reads symbols and DWARF. A domain works without any.

use std::any::Any;

use sfi_memory::{MakeFile, Memory};
use sfi_module::{Error, LoadedModule, Symbolizer};

use crate::arch::gates::GateArea;
use crate::arch::registers::Registers;

pub trait Debugger: Sync {
    /// Tells debuggers of a domain, until the result is dropped.
    fn announce(&self, module: &LoadedModule, gates: &GateArea, base: u64)
    -> Result<Box<dyn Any + Send + Sync>, Error>;

    /// Whether one would stop at each fault, even at those that the loader handles.
    fn is_attached(&self) -> bool;

    /// How to store a module's code, if a profiler needs that done in another way.
    fn code_file(&self) -> Option<MakeFile>;

    /// The module's virtual addresses of a stopped instruction, and of the calls that led to it.
    fn walk(&self, module: &LoadedModule, memory: &Memory, registers: &Registers) -> Vec<u64>;

    fn symbolizer(&self) -> &'static dyn Symbolizer;
}
