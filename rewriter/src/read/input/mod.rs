//! Input files as people have them: objects, archives, thin archives, shared objects, and scripts that name those.

mod archive;
mod script;
mod search;

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::shared_object::{self, SharedObject};
use crate::elf::BITCODE_ADVICE;
use crate::limits;

pub use search::{SearchPath, find, find_library, glibc_soname, is_named_like_glibc, part_of_glibc, short_name};

const SCRIPT_ADVICE: &str = "a script, not machine code; name its interpreter, and give the script as an argument";

pub struct File {
    pub path: PathBuf,
    pub bytes: Bytes,
    digest: OnceLock<blake3::Hash>,
}

#[derive(Default)]
pub struct Expansion {
    pub files: Vec<File>,
    /// Everything that was read: the files, the scripts that named them, and the members of thin archives.
    pub sources: Vec<PathBuf>,
}

/// An object, on its own or from an archive.
pub struct Member<'a> {
    pub file: &'a File,
    /// None if it is the whole file.
    pub name: Option<&'a [u8]>,
    pub bytes: Cow<'a, [u8]>,
}

#[derive(PartialEq)]
enum Format {
    Elf,
    Archive,
    Bitcode,
    Other,
}

fn format_of(bytes: &[u8]) -> Format {
    match bytes {
        _ if bytes.starts_with(&object::elf::ELFMAG) => Format::Elf,
        _ if bytes.starts_with(&object::archive::MAGIC) || bytes.starts_with(&object::archive::THIN_MAGIC) => {
            Format::Archive
        }
        [b'B', b'C', 0xc0, 0xde, ..] | [0xde, 0xc0, 0x17, 0x0b, ..] => Format::Bitcode,
        _ => Format::Other,
    }
}

impl File {
    pub fn new(path: PathBuf, bytes: Bytes) -> Self {
        Self { path, bytes, digest: OnceLock::new() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Vec<u8>> {
            let file = std::fs::File::open(path)?;
            let metadata = file.metadata()?;
            // A device may never end. A pipe is read up to the limit.
            ensure!(!std::os::unix::fs::FileTypeExt::is_char_device(&metadata.file_type()), "a device, not a file");
            let mut bytes = Vec::new();
            if metadata.len() <= limits::FILE_SIZE {
                bytes.reserve_exact(metadata.len() as usize + 1);
                file.take(limits::FILE_SIZE + 1).read_to_end(&mut bytes)?;
            }
            ensure!(
                metadata.len().max(bytes.len() as u64) <= limits::FILE_SIZE,
                "larger than {} GiB",
                limits::FILE_SIZE >> 30
            );
            Ok(bytes)
        };
        Ok(Self::new(path.into(), read().with_context(|| path.display().to_string())?.into()))
    }

    /// Of its bytes. A link asks several times, and they may be many.
    pub fn digest(&self) -> blake3::Hash {
        *self.digest.get_or_init(|| blake3::hash(&self.bytes))
    }

    pub fn is_shared_object(&self) -> bool {
        shared_object::is_shared_object(&self.bytes)
    }

    /// The names that it defines. An archive's index will not do: it may be stale, and leaves out the symbols of
    /// inline assembly in a fat LTO object. Damage is for others to report.
    pub(crate) fn definitions(&self) -> Option<HashSet<Vec<u8>>> {
        if self.is_shared_object() {
            let symbols = SharedObject::parse(&self.bytes).and_then(|file| file.symbols()).ok()?;
            return Some(symbols.into_iter().filter(|it| it.is_defined()).map(|it| it.name.to_vec()).collect());
        }
        let mut names = HashSet::new();
        for member in self.members().ok()?.iter().filter(|member| member.is_object()) {
            let object = crate::elf::Object::read(&member.bytes).ok()?;
            let defined = object.symbols.iter().filter(|symbol| !symbol.is_local() && !symbol.is_undefined());
            names.extend(defined.map(|symbol| symbol.name.to_vec()));
        }
        Some(names)
    }

    pub fn is_archive(&self) -> bool {
        format_of(&self.bytes) == Format::Archive
    }

    pub fn may_be_script(&self) -> bool {
        format_of(&self.bytes) == Format::Other
    }

    /// The objects and archives that this file is or names.
    pub fn expand(self, search: &SearchPath) -> Result<Expansion> {
        let mut expansion = Expansion::default();
        self.expand_into(&mut expansion, search, &mut 0)?;
        for file in expansion.files.iter().filter(|file| file.is_thin()) {
            let members = file.members()?;
            expansion.sources.extend(members.iter().filter_map(|member| Some(file.thin_member_path(member.name?))));
        }
        Ok(expansion)
    }

    fn expand_into(self, expansion: &mut Expansion, search: &SearchPath, scripts: &mut usize) -> Result<()> {
        let path = self.path.clone();
        expansion.sources.push(path.clone());
        let expand = || match format_of(&self.bytes) {
            Format::Elf | Format::Archive => {
                expansion.files.push(self);
                Ok(())
            }
            Format::Bitcode => bail!(BITCODE_ADVICE),
            Format::Other => {
                ensure!(!self.bytes.is_empty(), "an empty file, not an ELF object or archive");
                ensure!(!self.bytes.starts_with(b"#!/") && !self.bytes.starts_with(b"#! /"), SCRIPT_ADVICE);
                let names = script::inputs(&self.bytes).with_context(|| script::complaint(&self.bytes))?;
                *scripts += 1;
                ensure!(*scripts <= limits::SCRIPTS, "linker scripts name more than {} others", limits::SCRIPTS);
                let nearby = [&[self.directory().into()], &search.directories[..]].concat();
                let sysroot = search.sysroot_of(&path);
                for name in names {
                    let path = match (name.strip_prefix("-l"), sysroot) {
                        (Some(library), _) => find_library(library, &nearby)?,
                        (None, Some(sysroot)) if name.starts_with('/') => sysroot.join(name.trim_start_matches('/')),
                        (None, _) => find(name.as_ref(), &nearby).unwrap_or_else(|| name.into()),
                    };
                    let file = File::read(&path)?;
                    if !expansion.files.iter().any(|known| known.path == file.path) {
                        file.expand_into(expansion, search, scripts)?;
                    }
                }
                Ok(())
            }
        };
        expand().with_context(|| path.display().to_string())
    }

    pub fn is_thin(&self) -> bool {
        self.bytes.starts_with(&object::archive::THIN_MAGIC)
    }

    fn thin_member_path(&self, name: &[u8]) -> PathBuf {
        self.directory().join(OsStr::from_bytes(name))
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn members(&self) -> Result<Vec<Member<'_>>> {
        if self.is_archive() {
            archive::members(self).with_context(|| self.path.display().to_string())
        } else {
            Ok(vec![Member { file: self, name: None, bytes: self.bytes[..].into() }])
        }
    }
}

impl Member<'_> {
    pub fn is_object(&self) -> bool {
        format_of(&self.bytes) == Format::Elf
    }

    pub(crate) fn is_bitcode(&self) -> bool {
        format_of(&self.bytes) == Format::Bitcode
    }

    /// `libz.a(inflate.o)`.
    pub fn description(&self) -> String {
        let file = self.file.path.display();
        self.name.map_or_else(|| file.to_string(), |name| format!("{file}({})", crate::elf::text(name)))
    }
}

/// Makes one file of the members of `files`, each with its new contents.
pub fn pack(files: &[File], members: &[Member], mut contents: Vec<Cow<[u8]>>) -> Result<Vec<u8>> {
    match files {
        [file] if !file.is_archive() => Ok(contents.remove(0).into_owned()),
        _ => archive::write(members, contents),
    }
}
