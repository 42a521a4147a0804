//! A verified module, with what all of its domains share.

use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use sfi_os::descriptor::Descriptor;
use sfi_os::sync::cancellation::HashMap;
use sfi_verifier::{ExportKind, Kind, VerifiedImage};

use crate::address::Offset;
use crate::attachments::Attachments;
use crate::file::ModuleFile;

/// A module that passed the verifier. Clones share everything.
#[derive(Clone)]
pub struct LoadedModule(Arc<Inner>);

struct Inner {
    id: u64,
    /// Already escaped.
    name: String,
    path: Option<PathBuf>,
    image: VerifiedImage,
    file: ModuleFile,
    exports: HashMap<String, (ExportKind, u32)>,
    attachments: Attachments,
}

/// Something to call, in any domain of one module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Function {
    pub(crate) module: u64,
    /// A legal target.
    pub(crate) entry: Offset,
    /// Where `%r11` points, which matters when the entry is `__sfi_call`.
    pub(crate) pointer: Offset,
}

/// The parts cannot be set from outside this crate, so an entry is always one that the verifier has passed.
#[doc(hidden)]
impl Function {
    #[inline]
    pub fn module_id(self) -> u64 {
        self.module
    }

    #[inline]
    pub fn entry(self) -> Offset {
        self.entry
    }

    #[inline]
    pub fn pointer(self) -> Offset {
        self.pointer
    }
}

impl LoadedModule {
    pub(crate) fn new(name: String, image: VerifiedImage, file: ModuleFile, path: Option<PathBuf>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let exports =
            image.exports().iter().map(|export| (export.name.clone(), (export.kind, export.offset))).collect();
        let (id, attachments) = (NEXT_ID.fetch_add(1, Relaxed), Attachments::default());
        Self(Arc::new(Inner { id, name, path, image, file, exports, attachments }))
    }

    /// A number that no other module in the process has had.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Of its file, with no symbolic link. None if it came from memory or a pipe.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// What its domains share, such as the file that they map and the symbols for reports.
    pub fn attachments(&self) -> &Attachments {
        &self.0.attachments
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The module's policy, kind, exports and imports.
    #[inline]
    pub fn image(&self) -> &VerifiedImage {
        &self.0.image
    }

    /// A sealed file that has the image's bytes.
    #[doc(hidden)]
    pub fn file(&self) -> io::Result<Arc<Descriptor>> {
        self.0.file.descriptor(self.image())
    }

    /// Whether the image's bytes are such a file's, so that mapping them takes no more memory.
    #[doc(hidden)]
    pub fn is_in_file(&self) -> bool {
        self.0.file.is_sealed()
    }

    /// Reads through some of the image's bytes, and keeps few of their pages in the process.
    #[doc(hidden)]
    pub fn scan(&self, bytes: &[u8], mut visit: impl FnMut(&[u8])) {
        let Ok(()) = self.0.file.scan(bytes, |chunk| {
            visit(chunk);
            Ok::<_, Infallible>(())
        });
    }

    pub fn kind(&self) -> Kind {
        self.0.image.kind()
    }

    pub(crate) fn find_export(&self, name: &str) -> Option<(ExportKind, u32)> {
        self.0.exports.get(name).copied()
    }

    #[inline]
    pub fn code(&self) -> Range<u32> {
        let code = self.image().code();
        code.offset..code.offset + code.memory_size
    }

    /// The code that is not executable until a domain first runs into it. It may be empty.
    pub fn lazy_code(&self) -> Range<u32> {
        let end = self.code().end;
        self.image().first_lazy_page().unwrap_or(end)..end
    }
}

impl fmt::Debug for LoadedModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.name).finish()
    }
}
