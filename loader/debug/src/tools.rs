//! This crate, as the core sees it.

use std::any::Any;

use sfi_core::arch::gates::GateArea;
use sfi_core::arch::registers::Registers;
use sfi_core::debugger::Debugger;
use sfi_memory::{MakeFile, Memory};
use sfi_module::{Error, Frame, LoadedModule, Symbolizer};
use sfi_os::stack;
use sfi_os::sync::cancellation;

use crate::gdb::{Announcement, Description};
use crate::symbols::Symbols;
use crate::unwind::Stopped;
use crate::{jit_list, lines, perf, symbols, unwind};

pub struct DebugTools;

impl Debugger for DebugTools {
    fn announce(
        &self,
        module: &LoadedModule,
        gates: &GateArea,
        base: u64,
    ) -> Result<Box<dyn Any + Send + Sync>, Error> {
        let describe = || {
            let _cancellation = cancellation::postpone();
            stack::with_room(|| Description::new(module, gates))
        };
        let description = module.attachments().get_or_try_make(describe);
        let description = description.map_err(Error::system("store the module's symbols"))?;
        Ok(Box::new(Announcement::new(module, description, base)))
    }

    fn is_attached(&self) -> bool {
        jit_list::is_attached()
    }

    fn code_file(&self) -> Option<MakeFile> {
        perf::is_wanted().then_some(perf::nameless_file)
    }

    fn walk(&self, module: &LoadedModule, memory: &Memory, registers: &Registers) -> Vec<u64> {
        unwind::walk(&Stopped { module, memory, symbols: Symbols::of(module) }, registers)
    }

    fn symbolizer(&self) -> &'static dyn Symbolizer {
        &Self
    }
}

impl Symbolizer for DebugTools {
    fn frames(&self, module: &LoadedModule, addresses: &[u64]) -> Vec<Frame> {
        let (symbols, sources) = (Symbols::of(module), lines::find(module.image().bytes(), addresses));
        let frames = addresses.iter().zip(sources).flat_map(|(&address, (source, inlined))| {
            let inlined = inlined.map(|function| Frame { address, function: Some(function), source: None });
            inlined.into_iter().chain([Frame { address, function: symbols.function(module, address), source }])
        });
        frames.collect()
    }

    fn symbol(&self, module: &LoadedModule, address: u64) -> Option<(String, u64)> {
        symbols::covering(module, address)
    }

    fn library(&self, module: &LoadedModule, address: u64) -> Option<(String, u64)> {
        symbols::library(module, address)
    }
}
