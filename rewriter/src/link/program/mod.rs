//! Links an executable. It goes in as the first shared object, and the module's start leads to its own.
//!
//! | file | job |
//! |---|---|
//! | `dynamic.c` | enters a dynamic program from the module's `main`, and serves its `__libc_start_main` |
//! | `static.c` | enters a static one before the module's C library starts, as it has its own |
//! | `own_path.c` | stands in for `/proc/self/exe` |
//! | `copies.rs` | serves copy relocations |
//! | `threads.rs` | tells whether a program may start threads |

mod copies;
mod threads;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use object::elf;

use super::Unit;
use super::cache::Cache;
use super::compile::cached_object;
use super::dynamic::Bindings;
use super::image::Image;
use super::libraries::{Libraries, Library, Role};
use super::linker::{Linker, Operand};
use crate::elf::{Object, Section, Symbol};
use crate::policy::Policy;
use crate::read::shared_object::{Kind, SharedObject};

pub use threads::starts_threads;

/// `own_path.c` wraps these.
const PATH_READERS: [&str; 7] = [
    "readlink",
    "__readlink_chk",
    "readlinkat",
    "__readlinkat_chk",
    "realpath",
    "__realpath_chk",
    "canonicalize_file_name",
];

pub struct Program {
    /// With every link followed.
    path: PathBuf,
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
        let Library { path, real_path, .. } = &libraries.all[library];
        let path = real_path.as_ref().unwrap_or(path).clone();
        Ok(Some(Self { path, kind: file.kind(), library, unit, thread_local_distance: file.thread_local_distance() }))
    }

    /// Sets the linker up, and returns the objects that start and serve the program.
    pub fn prepare(&self, linker: &mut Linker, policy: Policy, cache: &Cache) -> Result<Vec<Operand>> {
        let compiled = |name, source: &str| cached_object(name, source.into(), policy, cache);
        let paths = if self.kind == Kind::StaticProgram {
            linker.wrap(&["__libc_start_main"]);
            vec![compiled("sfi-static.o", include_str!("static.c"))?]
        } else {
            linker.wrap(&["_dl_relocate_static_pie"]);
            linker.wrap(&PATH_READERS);
            linker.reserve_thread_local(self.thread_local_distance);
            vec![
                compiled("sfi-dynamic.o", include_str!("dynamic.c"))?,
                compiled("sfi-own_path.o", include_str!("own_path.c"))?,
                linker.stage("program", "sfi-path.o".as_ref(), &self.path_object()?)?,
            ]
        };
        Ok(paths.into_iter().map(Operand::of_our_own).collect())
    }

    fn path_object(&self) -> Result<Vec<u8>> {
        let mut object = Object::empty();
        let text = [self.path.as_os_str().as_encoded_bytes(), b"\0"].concat();
        let section = Some(object.add_section(Section::new(b".rodata", elf::SHF_ALLOC, text)));
        let name = b"__sfi_program_path".into();
        object.add_symbol(Symbol { name, st_bind: elf::STB_GLOBAL, section, ..Symbol::default() });
        object.write()
    }

    /// `operands` has one for each unit so far.
    pub fn serve_copies(
        &self,
        bindings: &Bindings,
        libraries: &Libraries,
        units: &[Unit],
        operands: &mut Vec<Operand>,
        linker: &Linker,
    ) -> Result<()> {
        if self.kind == Kind::StaticProgram {
            return Ok(());
        }
        let path = operands[self.unit].original.display().to_string();
        let copies = bindings.copies(self.library, |variable| libraries.left_out_with(variable));
        copies.and_then(|it| copies::serve(it, self.unit, units, operands, linker)).context(path)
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
