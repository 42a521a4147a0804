//! What a domain finds of the world.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use sfi_memory::Grant;
use sfi_module::Error;
use sfi_os::descriptor::Identity;
use sfi_os::sync::cancellation;

use crate::closing::{MAX_DESCRIPTORS, OpenFile};
use crate::directories::Directory;
use crate::passages::{Passage, open_handle, plain_name};
use crate::public;

#[derive(Clone, Default)]
pub struct Grants {
    pub arguments: Vec<Vec<u8>>,
    /// Each as `NAME=value`.
    pub environment: Vec<Vec<u8>>,
    /// The host's standard input, output and error.
    pub streams: bool,
    pub(crate) descriptors: Vec<(usize, Arc<OpenFile>)>,
    pub(crate) directories: Vec<Arc<Directory>>,
    /// Each read-only grant whose name leads through a writable one, and all that is on the way. None may be moved.
    pub(crate) protected: Vec<Passage>,
    /// The directories above each grant that has another name than the host's.
    pub(crate) made_up: Vec<Passage>,
    pub(crate) has_other_names: bool,
    pub(crate) has_system: bool,
}

impl Grants {
    pub fn add_descriptor(&mut self, number: u32, file: OwnedFd) -> Result<(), Error> {
        let _cancellation = cancellation::postpone();
        let file = OpenFile::from_host(file)?;
        if number as usize >= MAX_DESCRIPTORS {
            return Err(Error::invalid(format!("a domain's descriptors are below {MAX_DESCRIPTORS}")));
        }
        self.descriptors.push((number as usize, Arc::new(file)));
        Ok(())
    }

    pub fn add_directory(&mut self, path: &Path, name: Option<&Path>, grant: Grant) -> Result<(), Error> {
        self.add(path, name, || Directory::open(path, grant))
    }

    pub fn add_file(&mut self, path: &Path, name: Option<&Path>, grant: Grant) -> Result<(), Error> {
        self.add(path, name, || Directory::open_for_file(path, grant))
    }

    pub fn add_system(&mut self) -> Result<(), Error> {
        self.has_system = true;
        let mut present = public::SYSTEM.iter().map(Path::new).filter(|path| path.exists());
        present.try_for_each(|path| self.add(path, None, || Directory::open_public(path, Grant::ReadOnly)))
    }

    fn add(
        &mut self,
        path: &Path,
        name: Option<&Path>,
        open: impl FnOnce() -> io::Result<Directory>,
    ) -> Result<(), Error> {
        let _cancellation = cancellation::postpone();
        let mut directory = open().map_err(|source| Error::File { path: path.into(), source })?;
        if let Some(name) = name {
            directory = directory.named(plain_name(name)?);
        }
        if directory.has_other_name() {
            if directory.is_one_file && directory.name.parent().is_none() {
                return Err(Error::invalid("a file cannot be named `/`"));
            }
            self.has_other_names = true;
            self.made_up.extend(directory.name.ancestors().skip(1).map(Passage::made_up));
        }
        self.directories.push(Arc::new(directory));
        let is_writable = |above: &Passage| {
            self.directories.iter().any(|it| it.is_writable_tree() && it.identity.is_same_file(&above.identity))
        };
        self.protected.clear();
        for inner in self.directories.iter().filter(|it| it.grant == Grant::ReadOnly && !it.is_public) {
            let is_below = |top: &Passage| inner.passages.iter().any(|it| it.path.parent() == Some(&top.path));
            if inner.passages.iter().any(|top| is_writable(top) && is_below(top)) {
                self.protected.extend(inner.passages.iter().cloned());
            }
        }
        Ok(())
    }

    /// A file system that ignores case, a hard link or a second mount can give what is protected another name.
    pub(crate) fn protected_as(&self, identity: Identity) -> Option<&Passage> {
        // Unless a grant keeps it open, a file that the host has removed may have left its number to another.
        let is_kept = self.directories.iter().any(|it| it.identity.is_same_file(&identity));
        let is_there = |path| open_handle(path).and_then(Identity::of).is_ok_and(|it| it.is_same_file(&identity));
        self.protected.iter().find(|it| it.identity.is_same_file(&identity) && (is_kept || is_there(&it.path)))
    }

    /// Whether anything that the domain writes can outlast it.
    pub fn has_output(&self) -> bool {
        self.streams || !self.descriptors.is_empty() || self.directories.iter().any(|it| it.grant == Grant::Writable)
    }

    pub(crate) fn has_files(&self) -> bool {
        self.streams || !self.descriptors.is_empty() || !self.directories.is_empty()
    }
}
