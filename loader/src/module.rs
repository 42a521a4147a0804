//! A verified module, laid out once in a sealed file that all of its domains map.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use once_cell::race::OnceBox;
use rustix::fs::{MemfdFlags, SealFlags};
use sfi_verifier::layout::{CODE_LIMIT, IMAGE_START};
use sfi_verifier::{ExportKind, Kind, Protect, VerifiedImage, escape};

use crate::Error;
use crate::arbiter::above_streams;
use crate::report::debugger::Description;
use crate::report::{Symbols, profiler};
use crate::x86::gates::GateArea;

/// Reading a hole in the sealed file takes memory that no domain's limit counts, so there are few.
const MOST_ZEROS: u32 = 4 << 20;

/// A module that passed the verifier. Clones share everything.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub id: u64,
    /// Already escaped.
    pub name: String,
    pub image: VerifiedImage,
    /// The image up to the end of the code, spaced as in a domain, and then the target map for it.
    pub sealed: File,
    pub gates: GateArea,
    /// The first break that puts the thread pointer in its place, once known. Zero before.
    pub first_break: AtomicU32,
    pub symbols: OnceBox<Symbols>,
    pub description: Description,
    exports: HashMap<String, (ExportKind, u32)>,
}

/// Something to call, in any domain of one module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Function {
    pub(crate) module: u64,
    /// A legal target.
    pub(crate) entry: u32,
    /// Where `%r11` points, which matters when the entry is `__sfi_call`.
    pub(crate) pointer: u32,
}

impl Module {
    /// Reads and verifies a module that guards loads as well as stores.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_accepting(path, Protect::All)
    }

    /// Reads and verifies a module whose protection is no weaker than `weakest`.
    pub fn open_accepting(path: impl AsRef<Path>, weakest: Protect) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes = sfi_verifier::read_module(path).map_err(|source| Error::File { path: path.into(), source })?;
        let name = path.as_os_str().as_encoded_bytes();
        Self::load(name, verify(name, bytes, weakest)?, Some(path))
    }

    /// Verifies a module in memory. `name` is for messages.
    pub fn from_bytes(name: impl AsRef<[u8]>, bytes: Vec<u8>, weakest: Protect) -> Result<Self, Error> {
        Self::from_image(&name, verify(name.as_ref(), bytes, weakest)?)
    }

    pub fn from_image(name: impl AsRef<[u8]>, image: VerifiedImage) -> Result<Self, Error> {
        Self::load(name.as_ref(), image, None)
    }

    fn load(name: &[u8], image: VerifiedImage, path: Option<&Path>) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        if image.gate_area() - IMAGE_START - image.read_only().bytes.len() as u32 > MOST_ZEROS {
            let message = format!("{}: over {MOST_ZEROS} empty bytes lie before the module's code", escape(name));
            return Err(Error::Invalid(message));
        }
        let (gates, gate_code) = GateArea::build(&image)?;
        let exports = image.exports().iter();
        Ok(Self(Arc::new(Loaded {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: escape(name),
            sealed: store(&image, &gate_code)?,
            description: Description::new(&image, &gates, path).map_err(Error::system("store the module's symbols"))?,
            gates,
            first_break: AtomicU32::new(0),
            symbols: OnceBox::new(),
            exports: exports.map(|export| (export.name.clone(), (export.kind, export.offset))).collect(),
            image,
        })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The module's policy, kind, exports and imports.
    pub fn image(&self) -> &VerifiedImage {
        &self.0.image
    }

    pub fn kind(&self) -> Kind {
        self.0.image.kind()
    }

    pub fn function(&self, name: &str) -> Result<Function, Error> {
        Ok(Function { module: self.0.id, entry: self.export(name, ExportKind::Function)?, pointer: 0 })
    }

    /// The function behind a pointer that came out of one of this module's domains.
    ///
    /// The module itself checks the pointer, so a bad one is a fault of the call.
    pub fn function_at(&self, pointer: u64) -> Result<Function, Error> {
        Ok(Function { pointer: pointer as u32, ..self.function("__sfi_call")? })
    }

    pub(crate) fn export(&self, name: &str, kind: ExportKind) -> Result<u32, Error> {
        match self.0.exports.get(name) {
            Some(&(found, offset)) if found == kind => Ok(offset),
            _ => Err(Error::NoSuchExport {
                module: self.0.name.clone(),
                what: match kind {
                    ExportKind::Function => "function",
                    ExportKind::Data => "variable",
                },
                name: name.into(),
            }),
        }
    }

    pub(crate) fn code(&self) -> Range<u32> {
        let code = self.image().code();
        code.offset..code.offset + code.memory_size
    }

    /// The code that is not executable until a domain first runs into it. It may be empty.
    pub(crate) fn lazy_code(&self) -> Range<u32> {
        let end = self.code().end;
        self.image().first_lazy_page().unwrap_or(end)..end
    }
}

/// The target map covers the image up to here: over the data from the file too, where the kept bytes
/// of code go if they hold pointers. More would let a module allocate memory by reading it.
fn mapped_end(image: &VerifiedImage) -> u32 {
    let data = image.data();
    let start = data.offset.min(image.code().offset + image.code().memory_size + MOST_ZEROS);
    (start + data.bytes.len() as u32).min(CODE_LIMIT)
}

fn verify(name: &[u8], bytes: Vec<u8>, weakest: Protect) -> Result<VerifiedImage, Error> {
    sfi_verifier::verify(bytes, weakest).map_err(|rejection| Error::Rejected { name: escape(name), rejection })
}

/// Makes the file that domains map, which nothing can write afterwards.
fn store(image: &VerifiedImage, gate_code: &[u8]) -> Result<File, Error> {
    let fill = |file: &File| lay_out(file, image, gate_code);
    match profiler::is_wanted() {
        true => profiler::nameless_file(image, fill).map_err(Error::system("store the module's code for perf")),
        false => sealed_file(fill).map_err(Error::system("store the module's code")),
    }
}

fn sealed_file(fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(above_streams(rustix::fs::memfd_create("sfi-module", flags)?)?);
    fill(&file)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// The file is sparse: only pages that hold something take memory.
fn lay_out(file: &File, image: &VerifiedImage, gate_code: &[u8]) -> io::Result<()> {
    let image_size = image.code().offset + image.code().memory_size - IMAGE_START;
    for (offset, bytes) in [
        (image.gate_area() + image_size, image.target_map()),
        (image.read_only().offset, image.read_only().bytes),
        (image.gate_area(), gate_code),
        (image.code().offset, image.code().bytes),
    ] {
        file.write_all_at(bytes, (offset - IMAGE_START).into())?;
    }
    file.set_len((image_size + mapped_end(image) - IMAGE_START).into())
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.name).finish()
    }
}
