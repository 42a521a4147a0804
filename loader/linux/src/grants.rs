//! What a domain finds of the world.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use sfi_memory::Grant;
use sfi_module::Error;
use sfi_os::sync::cancellation;

use crate::closing::{MAX_DESCRIPTORS, OpenFile};
use crate::directories::{Directory, refuse_procfs};

#[derive(Clone, Default)]
pub struct Grants {
    pub arguments: Vec<Vec<u8>>,
    /// Each as `NAME=value`.
    pub environment: Vec<Vec<u8>>,
    /// The host's standard input, output and error.
    pub streams: bool,
    pub(crate) descriptors: Vec<(usize, Arc<OpenFile>)>,
    pub(crate) directories: Vec<Arc<Directory>>,
}

impl Grants {
    pub fn add_descriptor(&mut self, number: u32, file: OwnedFd) -> Result<(), Error> {
        let _cancellation = cancellation::postpone();
        let file = OpenFile::granted(file).map_err(Error::system("keep a descriptor"))?;
        if number as usize >= MAX_DESCRIPTORS {
            return Err(Error::invalid(format!("a domain's descriptors are below {MAX_DESCRIPTORS}")));
        }
        if !file.fd().get().is_ok_and(|file| refuse_procfs(file).is_ok()) {
            return Err(Error::invalid("a descriptor in procfs cannot be granted"));
        }
        self.descriptors.push((number as usize, Arc::new(file)));
        Ok(())
    }

    pub fn add_directory(&mut self, path: &Path, grant: Grant) -> Result<(), Error> {
        let _cancellation = cancellation::postpone();
        let directory = Directory::open(path, grant).map_err(|source| Error::File { path: path.into(), source })?;
        self.directories.push(Arc::new(directory));
        Ok(())
    }

    pub(crate) fn has_files(&self) -> bool {
        self.streams || !self.descriptors.is_empty() || !self.directories.is_empty()
    }
}
