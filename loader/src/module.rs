//! A verified module, with what all of its domains share.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use once_cell::race::OnceBox;
use sfi_verifier::layout::IMAGE_START;
use sfi_verifier::{ExportKind, Kind, Protect, VerifiedImage, escape};

use crate::Error;
use crate::host::stack;
use crate::memory::code::{Code, MOST_ZEROS};
use crate::report::Symbols;
use crate::report::debugger::Description;
use crate::sync::cancellation::{self, HashMap};
use crate::x86::gates::GateArea;

/// A module that passed the verifier. Clones share everything.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub id: u64,
    /// Already escaped.
    pub name: String,
    pub image: VerifiedImage,
    pub code: Code,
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
        loading(|| {
            let bytes = sfi_verifier::read_module(path).map_err(|source| Error::File { path: path.into(), source })?;
            let name = path.as_os_str().as_encoded_bytes();
            Self::load(name, verify(name, bytes, weakest)?, Some(path))
        })
    }

    /// Verifies a module in memory. `name` is for messages.
    pub fn from_bytes(name: impl AsRef<[u8]>, bytes: Vec<u8>, weakest: Protect) -> Result<Self, Error> {
        let name = name.as_ref();
        loading(|| Self::load(name, verify(name, bytes, weakest)?, None))
    }

    pub fn from_image(name: impl AsRef<[u8]>, image: VerifiedImage) -> Result<Self, Error> {
        let name = name.as_ref();
        loading(|| Self::load(name, image, None))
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
            code: Code::new(&image, gate_code)?,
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

/// Loading opens files, and takes far more stack than a call.
fn loading(body: impl FnOnce() -> Result<Module, Error>) -> Result<Module, Error> {
    let _cancellation = cancellation::postpone();
    stack::with_room(body)
}

fn verify(name: &[u8], bytes: Vec<u8>, weakest: Protect) -> Result<VerifiedImage, Error> {
    sfi_verifier::verify(bytes, weakest).map_err(|rejection| Error::Rejected { name: escape(name), rejection })
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.name).finish()
    }
}
