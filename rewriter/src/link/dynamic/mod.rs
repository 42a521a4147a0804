//! Does at link time what the dynamic linker would do for shared objects.
//!
//! | module | job |
//! |---|---|
//! | `binding` | chooses the definition for each symbol, and names them so that the static linker agrees |
//! | `stand_ins` | finds what serves for a symbol that an archive lacks |
//! | `directory`, `directory_tables` | list the libraries and their symbols for `dlopen`, `dlsym` and `dladdr` |
//!
//! What has to happen at run time is in the C files, which are compiled when a link first needs them.

mod binding;
mod directory;
mod directory_tables;
mod stand_ins;

use anyhow::Result;

use super::cache::Cache;
use super::compile::{IRELATIVE, cached_object};
use super::interface::Renames;
use super::linker::{Linker, Operand};
use crate::elf::{Object, text};
use crate::policy::Policy;
use crate::read::input::{self, File};

pub use binding::{Bindings, Copy, Original};

/// The objects that a module with shared objects needs besides. `index` is that of the next operand.
pub fn support(
    bindings: &Bindings,
    policy: Policy,
    cache: &Cache,
    linker: &Linker,
    index: usize,
) -> Result<Vec<Operand>> {
    let mut sources = vec![("startup.o", [IRELATIVE, include_str!("startup.c")].concat())];
    let old = bindings.old_versions();
    if !old.is_empty() {
        let wanted: String = old.iter().map(|name| format!("#define WANT_{}\n", text(name))).collect();
        sources.push(("old_versions.o", wanted + include_str!("old_versions.c")));
    }
    let mut paths = Vec::new();
    if bindings.uses_directory() {
        sources.push(("dlfcn.o", include_str!("dlfcn.c").into()));
        paths.push(linker.stage(index, "directory.o".as_ref(), &directory_tables::object(bindings)?)?);
    }
    for (name, source) in sources {
        paths.push(cached_object(name, source, policy, cache)?);
    }
    Ok(paths.into_iter().map(Operand::of_our_own).collect())
}

/// The object or archive with other names for its undefined symbols, if it has any of these.
pub fn rename_references(file: &File, renames: &Renames) -> Result<Option<Vec<u8>>> {
    let members = file.members()?;
    let mut contents: Vec<_> = members.iter().map(|member| member.bytes[..].into()).collect();
    let mut is_changed = false;
    for (member, content) in members.iter().zip(&mut contents).filter(|(member, _)| member.is_object()) {
        let mut object = Object::read(&member.bytes)?;
        let mut is_concerned = false;
        for symbol in object.symbols.iter_mut().filter(|symbol| symbol.is_undefined()) {
            if let Some(name) = renames.get(&*symbol.name) {
                (symbol.name, is_concerned) = (name.clone().into(), true);
            }
        }
        if is_concerned {
            (*content, is_changed) = (object.write()?.into(), true);
        }
    }
    is_changed.then(|| input::pack(std::slice::from_ref(file), &members, contents)).transpose()
}
