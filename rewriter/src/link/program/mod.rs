//! Links an executable. It goes in as the first shared object, and the module's start leads to its own.
//!
//! | file | job |
//! |---|---|
//! | `dynamic.c` | enters a dynamic program from the module's `main`, and serves its `__libc_start_main` |
//! | `static.c` | enters a static one before the module's C library starts, as it has its own |
//! | `copies.rs` | serves copy relocations |
//! | `threads.rs` | tells whether a program may start threads |

mod copies;
mod threads;

use anyhow::{Context, Result, ensure};

use super::Unit;
use super::cache::Cache;
use super::compile::cached_object;
use super::dynamic::Bindings;
use super::image::Image;
use super::libraries::{Libraries, Role};
use super::linker::{Linker, Operand};
use crate::policy::Policy;
use crate::read::shared_object::{Kind, SharedObject};

pub use threads::starts_threads;

pub struct Program {
    kind: Kind,
    /// Its number among the libraries, and among the units.
    library: usize,
    unit: usize,
    thread_local_distance: Option<u64>,
}

impl Program {
    pub fn find(libraries: &Libraries) -> Result<Option<Self>> {
        let Some(library) = libraries.program() else { return Ok(None) };
        let Role::Linked(unit) = libraries.all[library].role else { return Ok(None) };
        let file = SharedObject::parse(&libraries.all[library].bytes)?;
        Ok(Some(Self { kind: file.kind(), library, unit, thread_local_distance: file.thread_local_distance() }))
    }

    /// Sets the linker up, and returns the object that starts the program.
    pub fn prepare(&self, linker: &mut Linker, policy: Policy, cache: &Cache) -> Result<Operand> {
        let (source, wrapped) = match self.kind {
            Kind::StaticProgram => (include_str!("static.c"), "__libc_start_main"),
            _ => (include_str!("dynamic.c"), "_dl_relocate_static_pie"),
        };
        linker.wrap(&[wrapped]);
        linker.reserve_thread_local(self.thread_local_distance);
        Ok(Operand::of_our_own(cached_object("sfi-program.o", source.into(), policy, cache)?))
    }

    /// `operands` has one for each unit so far.
    pub fn serve_copies(
        &self,
        bindings: &Bindings,
        units: &[Unit],
        operands: &mut Vec<Operand>,
        linker: &Linker,
    ) -> Result<()> {
        if self.kind == Kind::StaticProgram {
            return Ok(());
        }
        let path = operands[self.unit].original.display().to_string();
        bindings.copies(self.library).and_then(|it| copies::serve(it, self.unit, units, operands, linker)).context(path)
    }

    /// The linker puts a thread-local section that its script does not name after all that it does.
    pub fn check(&self, image: &[u8]) -> Result<()> {
        let image = Image::parse(image)?;
        ensure!(
            self.thread_local_distance.is_none() || image.thread_local_end() == Some(image.section(".tdata").end),
            "an object has thread-local data outside .tdata and .tbss, where the executable's own must go"
        );
        Ok(())
    }
}
