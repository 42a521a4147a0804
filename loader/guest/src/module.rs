//! A module, ready for its domains.

use std::path::Path;
use std::{fmt, ptr};

use sfi_core::debugger::Debugger;
use sfi_core::lifecycle;
use sfi_module::{Error, Function, LoadedModule, Unverified};
use sfi_os::stack;
use sfi_os::sync::cancellation;
use sfi_verifier::{Kind, Protect, VerifiedImage};

#[cfg(feature = "debug")]
pub const DEBUGGER: Option<&dyn Debugger> = Some(&sfi_debug::DebugTools);
#[cfg(not(feature = "debug"))]
pub const DEBUGGER: Option<&dyn Debugger> = None;

/// A module that passed the verifier. Clones share everything.
#[derive(Clone)]
#[repr(transparent)]
pub struct Module(LoadedModule);

impl Module {
    /// Reads and verifies a module that guards loads as well as stores.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_accepting(path, Protect::All)
    }

    /// Reads and verifies a module whose protection is no weaker than `weakest`.
    pub fn open_accepting(path: impl AsRef<Path>, weakest: Protect) -> Result<Self, Error> {
        let path = path.as_ref();
        loading(|| {
            let bytes = Unverified::read(path).map_err(|source| Error::File { path: path.into(), source })?;
            let name = path.as_os_str().as_encoded_bytes();
            LoadedModule::verify(name, bytes, weakest, Some(path))
        })
    }

    /// Verifies a module in memory. `name` is for messages.
    pub fn from_bytes(name: impl AsRef<[u8]>, bytes: Vec<u8>, weakest: Protect) -> Result<Self, Error> {
        let name = name.as_ref();
        loading(|| LoadedModule::verify(name, Unverified::new(bytes), weakest, None))
    }

    /// The same for one that is a constant of the program's, which saves a copy.
    pub fn from_static(name: impl AsRef<[u8]>, bytes: &'static [u8], weakest: Protect) -> Result<Self, Error> {
        let name = name.as_ref();
        loading(|| LoadedModule::verify(name, Unverified::new(bytes), weakest, None))
    }

    pub fn from_image(name: impl AsRef<[u8]>, image: VerifiedImage) -> Result<Self, Error> {
        let name = name.as_ref();
        loading(|| LoadedModule::from_image(name, image))
    }

    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The module's policy, kind, exports and imports.
    pub fn image(&self) -> &VerifiedImage {
        self.0.image()
    }

    pub fn kind(&self) -> Kind {
        self.0.kind()
    }

    pub fn function(&self, name: &str) -> Result<Function, Error> {
        self.0.function(name)
    }

    /// The function behind a pointer that came out of one of this module's domains.
    ///
    /// The module itself checks the pointer, so a bad one is a fault of the call.
    pub fn function_at(&self, pointer: u64) -> Result<Function, Error> {
        self.0.function_at(pointer)
    }

    #[doc(hidden)]
    pub fn loaded(&self) -> &LoadedModule {
        &self.0
    }

    #[inline]
    pub(crate) fn of(module: &LoadedModule) -> &Self {
        // SAFETY: a `Module` is transparent.
        unsafe { &*ptr::from_ref(module).cast() }
    }
}

/// Loading opens files, and takes far more stack than a call.
fn loading(body: impl FnOnce() -> Result<LoadedModule, Error>) -> Result<Module, Error> {
    let _cancellation = cancellation::postpone();
    stack::with_room(|| {
        let module = body()?;
        // The files that domains map are made now, so that processes that are forked later share them.
        lifecycle::prepare(&module, DEBUGGER)?;
        Ok(Module(module))
    })
}

/// For the module that a fault names.
impl AsRef<Module> for LoadedModule {
    fn as_ref(&self) -> &Module {
        Module::of(self)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
