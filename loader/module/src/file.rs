//! A module's file, as a sealed copy in memory.
//!
//! A large module is read straight into that copy and verified there, and its domains map it. So the process holds
//! its bytes once. A small one is verified on the heap, and gets such a copy only if a domain has a use for it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use sfi_os::descriptor::{Descriptor, Renewable};
use sfi_os::sealed::{self, Mapping};
use sfi_os::spawn;
use sfi_os::sync::cancellation;
use sfi_verifier::limits::MAX_FILE_SIZE;
use sfi_verifier::{Bytes, Protect, Rejection, VerifiedImage, Workers};

const NAME: &str = "sfi-module";

/// A smaller module is held twice, which saves each of its domains some mappings.
const LARGE: u64 = 4 << 20;

/// How much of a large module is in the process at a time while it is read through.
const CHUNK_SIZE: usize = 4 << 20;

const VERIFIER_STACK_SIZE: usize = 1 << 20;

/// A module's bytes, before they are verified.
pub struct Unverified {
    bytes: Bytes,
    file: ModuleFile,
}

#[derive(Default)]
pub struct ModuleFile {
    descriptor: Renewable,
    /// Of the first copy, if the bytes were verified there.
    mapping: Option<Arc<Mapping>>,
}

struct Owner(Arc<Mapping>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl Unverified {
    pub fn read(path: &Path) -> io::Result<Self> {
        let copy = |size| {
            let (source, mut magic) = (File::open(path).ok()?, [0; 4]);
            source.read_exact_at(&mut magic, 0).ok().filter(|()| magic == *b"\x7fELF")?;
            Self::sealed(size, |copy| send(&source, copy, size))
        };
        // Only a plain file can be opened a second time.
        let size = path.metadata().ok().filter(|status| status.is_file()).map(|status| status.len());
        match size.filter(|size| (LARGE..=MAX_FILE_SIZE).contains(size)).and_then(copy) {
            Some(sealed) => Ok(sealed),
            None => sfi_verifier::read_module(path).map(Self::new),
        }
    }

    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes: Bytes = bytes.into();
        let size = Some(bytes.len() as u64).filter(|size| (LARGE..=MAX_FILE_SIZE).contains(size));
        let sealed = size.and_then(|size| Self::sealed(size, |mut copy| copy.write_all(&bytes)));
        sealed.unwrap_or_else(|| Self { bytes, file: ModuleFile::default() })
    }

    /// None where there can be no such file, as under a low `RLIMIT_FSIZE`.
    fn sealed(size: u64, fill: impl FnOnce(&File) -> io::Result<()>) -> Option<Self> {
        let descriptor = Renewable::default();
        let copy = descriptor.get_or_open(|| sealed::file(NAME, size, fill)).ok()?;
        let mapping = Arc::new(Mapping::new(&copy).ok()?);
        let bytes = Bytes::from_owner(Owner(mapping.clone()));
        Some(Self { bytes, file: ModuleFile { descriptor, mapping: Some(mapping) } })
    }

    pub(crate) fn verify(self, weakest: Protect) -> Result<(VerifiedImage, ModuleFile), Rejection> {
        Ok((sfi_verifier::verify_with(self.bytes, weakest, &self.file)?, self.file))
    }
}

/// Copies within the kernel.
fn send(from: &File, to: &File, size: u64) -> io::Result<()> {
    let mut done = 0;
    while done < size {
        let left = (size - done) as usize;
        if rustix::io::retry_on_intr(|| rustix::fs::sendfile(to, from, Some(&mut done), left))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

impl ModuleFile {
    /// Whether the copy costs nothing more, as it holds the very bytes that were verified.
    pub(crate) fn is_sealed(&self) -> bool {
        self.mapping.is_some()
    }

    /// It is made again if the host has closed it.
    pub(crate) fn descriptor(&self, image: &VerifiedImage) -> io::Result<Arc<Descriptor>> {
        self.descriptor.get_or_open(|| {
            let (_cancellation, bytes) = (cancellation::postpone(), image.bytes());
            sealed::file(NAME, bytes.len() as u64, |mut copy| self.scan(bytes, |chunk| copy.write_all(chunk)))
        })
    }

    pub(crate) fn scan<E>(&self, bytes: &[u8], mut visit: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        bytes.chunks(CHUNK_SIZE).try_for_each(|chunk| visit(chunk).map(|()| self.done_with(chunk)))
    }
}

impl Workers for ModuleFile {
    fn share(&self, most: usize, work: &(dyn Fn() + Sync)) {
        spawn::on_all_processors(c"sfi-verifier", VERIFIER_STACK_SIZE, most, work);
    }

    fn done_with(&self, bytes: &[u8]) {
        self.mapping.as_ref().inspect(|mapping| mapping.evict(bytes));
    }
}
