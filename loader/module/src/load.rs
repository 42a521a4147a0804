//! Checking that a verified module is one that the loader can serve, and finding its exports.

use std::path::Path;

use sfi_verifier::layout::IMAGE_START;
use sfi_verifier::{ExportKind, Protect, VerifiedImage, escape};

use crate::address::Offset;
use crate::error::Error;
use crate::file::{ModuleFile, Unverified};
use crate::module::{Function, LoadedModule};

/// Reading a hole in the file that domains map takes memory that no limit counts, so there are few.
pub const MOST_ZEROS: u32 = 4 << 20;

impl LoadedModule {
    /// `name` is for messages.
    pub fn verify(name: &[u8], bytes: Unverified, weakest: Protect, path: Option<&Path>) -> Result<Self, Error> {
        let verified = bytes.verify(weakest).map_err(|rejection| Error::Rejected { name: escape(name), rejection });
        verified.and_then(|(image, file)| Self::load(name, image, file, path))
    }

    pub fn from_image(name: &[u8], image: VerifiedImage) -> Result<Self, Error> {
        Self::load(name, image, ModuleFile::default(), None)
    }

    fn load(name: &[u8], image: VerifiedImage, file: ModuleFile, path: Option<&Path>) -> Result<Self, Error> {
        if image.gate_area() - IMAGE_START - image.read_only().bytes.len() as u32 > MOST_ZEROS {
            let message = format!("{}: over {MOST_ZEROS} empty bytes lie before the module's code", escape(name));
            return Err(Error::Invalid(message));
        }
        let path = path.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file());
        Ok(Self::new(escape(name), image, file, path))
    }

    pub fn function(&self, name: &str) -> Result<Function, Error> {
        Ok(Function { module: self.id(), entry: self.export(name, ExportKind::Function)?, pointer: Offset(0) })
    }

    /// The function behind a pointer that came out of one of this module's domains.
    ///
    /// The module itself checks the pointer, so a bad one is a fault of the call.
    pub fn function_at(&self, pointer: u64) -> Result<Function, Error> {
        Ok(Function { pointer: Offset::truncating(pointer), ..self.function("__sfi_call")? })
    }

    pub fn export(&self, name: &str, kind: ExportKind) -> Result<Offset, Error> {
        match self.find_export(name) {
            Some((found, offset)) if found == kind => Ok(Offset(offset)),
            _ => Err(Error::NoSuchExport {
                module: self.name().into(),
                what: match kind {
                    ExportKind::Function => "function",
                    ExportKind::Data => "variable",
                },
                name: name.into(),
            }),
        }
    }
}
