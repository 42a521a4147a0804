//! Files that the host gives to a running domain, each under a name of its choosing, and takes back.
//!
//! Such a file is in no directory of the host's, so the kernel never sees the name. Opening it by that name opens the
//! host's descriptor again, for no more than that allows.

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use libc::*;
use rustix::fs::{self, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use sfi_module::Error;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::descriptor::{Identity, memory_file};

use crate::closing::OpenFile;
use crate::files::{File, Table};
use crate::kernel;
use crate::kernel::Fd;
use crate::passages::{Passage, plain_name};

pub struct Given {
    pub name: PathBuf,
    pub file: Arc<OpenFile>,
    /// The most that the domain may open it for.
    access: c_int,
    /// Whether each `open` gets a position of its own. A pipe has none, and a log must stay one that is appended to.
    opens_afresh: bool,
}

/// Opens a descriptor's file as a new open file.
pub fn open_again(file: Fd, flags: c_int) -> Outcome<OwnedFd> {
    let path = format!("/proc/thread-self/fd/{}", file.get()?.as_raw_fd());
    let again = fs::open(path, OFlags::from_bits_retain((flags | O_CLOEXEC) as u32), Mode::empty())
        .map_err(|errno| refusal(errno, "the host cannot open the file again through /proc; use its descriptor"))?;
    // The host may have closed the descriptor meanwhile.
    if Identity::of(&again)? == Identity::of(file.get()?)? { Ok(again) } else { Err(Errno::STALE.into()) }
}

impl Given {
    pub fn descriptor(name: &Path, file: OwnedFd) -> Result<Self, Error> {
        let flags = fs::fcntl_getfl(&file).map_err(Error::system("keep a descriptor"))?;
        let file = OpenFile::from_host(file)?;
        if file.is_directory() || file.is_handle() {
            return Err(Error::invalid("a directory or an O_PATH descriptor cannot be given as a file"));
        }
        let opens_afresh = file.is_regular() && !flags.contains(OFlags::APPEND);
        Ok(Self { name: plain_name(name)?, access: file.access(), opens_afresh, file: Arc::new(file) })
    }

    pub fn bytes(name: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let make = || {
            let mut file = memory_file("sfi-bytes", bytes.len() as u64)?;
            file.write_all(bytes)?;
            fs::seek(&file, fs::SeekFrom::Start(0))?;
            fs::fchmod(&file, Mode::from_raw_mode(0o444))?;
            fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
            std::io::Result::Ok(OpenFile::in_memory(file.into(), O_RDWR)?)
        };
        let sealed = make().map_err(|source| Error::System { action: "keep bytes as a file", source })?;
        // The seals protect it. But a library may ask what the descriptor is open for, as `mmap` does.
        let for_reading =
            open_again(sealed.fd(), O_RDONLY).ok().and_then(|file| OpenFile::in_memory(file, O_RDONLY).ok());
        let file = Arc::new(for_reading.unwrap_or(sealed));
        Ok(Self { name: plain_name(name)?, access: O_RDONLY, opens_afresh: true, file })
    }

    pub fn check_access(&self, access: c_int) -> Outcome<()> {
        match self.access == O_RDWR || self.access == access {
            true => Ok(()),
            false => Err(refusal(Errno::ACCESS, "the file was not given for that")),
        }
    }

    /// Does what `open` would with these flags. None if the host's own open file must serve.
    pub fn open(&self, flags: c_int) -> Outcome<Option<OpenFile>> {
        if flags & O_DIRECTORY != 0 {
            return Err(Errno::NOTDIR.into());
        }
        if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL {
            return Err(Errno::EXIST.into());
        }
        let kept_flags = flags & !(O_CREAT | O_EXCL | O_NOFOLLOW | O_TRUNC);
        if flags & O_PATH == 0 {
            self.check_access(flags & O_ACCMODE)?;
            if !self.opens_afresh {
                return Ok(None);
            }
        }
        if flags & O_TRUNC != 0 {
            self.check_access(O_WRONLY)?;
        }
        let file = self.file.open_like(kept_flags, |flags| open_again(self.file.fd(), flags))?;
        if flags & O_TRUNC != 0 {
            kernel::truncate(self.file.fd(), 0)?;
        }
        Ok(Some(file))
    }
}

struct Entry {
    given: Arc<Given>,
    /// The descriptor that the host was told of.
    number: usize,
    /// The open file that it had, and then those that the domain has made by the name.
    open: Vec<Weak<File>>,
}

#[derive(Default)]
pub struct GivenList(Vec<Entry>);

impl GivenList {
    /// Returns its descriptor.
    pub fn add(&mut self, given: &Arc<Given>, table: &mut Table) -> Result<u32, Error> {
        let clashes = |other: &Path| other.starts_with(&given.name) || given.name.starts_with(other);
        if given.name.parent().is_none() || self.0.iter().any(|entry| clashes(&entry.given.name)) {
            let name = sfi_verifier::escape(given.name.as_os_str().as_encoded_bytes());
            return Err(Error::Invalid(format!("{name}: the name is taken by a given file, or by its directory")));
        }
        // What a library prints must not land in the file.
        let number = table.free_number(STDERR_FILENO as usize + 1);
        let number = number.map_err(|_| Error::system("give a domain a file")(Errno::MFILE))?;
        let file = Arc::new(File::Granted(given.file.clone()));
        self.0.push(Entry { given: given.clone(), number, open: vec![Arc::downgrade(&file)] });
        table.allow_all();
        Ok(table.set(number, file, false) as u32)
    }

    pub fn named(&self, path: &Path) -> Option<Arc<Given>> {
        self.0.iter().find(|entry| entry.given.name == path).map(|entry| entry.given.clone())
    }

    pub fn with_file(&self, file: &Arc<OpenFile>) -> Option<Arc<Given>> {
        self.0.iter().find(|entry| Arc::ptr_eq(&entry.given.file, file)).map(|entry| entry.given.clone())
    }

    pub fn has_writable(&self) -> bool {
        self.0.iter().any(|entry| entry.given.access != O_RDONLY)
    }

    /// If the path is of a directory above one of them.
    pub fn passage(&self, path: &Path) -> Option<Passage> {
        let mut above = self.0.iter().flat_map(|entry| entry.given.name.ancestors().skip(1));
        above.find(|directory| *directory == path).map(Passage::made_up)
    }

    /// Has a file that was opened by the name go when the name does. It fails if that has gone already.
    pub fn note_open(&mut self, given: &Arc<Given>, file: &Arc<File>) -> Outcome<()> {
        let entry = self.0.iter_mut().find(|entry| Arc::ptr_eq(&entry.given, given)).ok_or(Errno::NOENT)?;
        entry.open.extract_if(1.., |file| file.strong_count() == 0).for_each(drop);
        entry.open.push(Arc::downgrade(file));
        Ok(())
    }

    /// Returns what the caller must drop once it has no lock, as closing a file may block.
    ///
    /// The domain's own descriptors keep their numbers, so that a stream that it has left open reaches no other file.
    pub fn remove(&mut self, name: &Path, table: &mut Table) -> Option<(Arc<Given>, Vec<Arc<File>>)> {
        let Entry { given, number, open } = self.0.remove(self.0.iter().position(|it| it.given.name == name)?);
        let mut files = Vec::new();
        for (index, place) in table.places.iter_mut().enumerate() {
            let Some(descriptor) = place else { continue };
            let Some(which) = open.iter().position(|it| it.as_ptr() == Arc::as_ptr(&descriptor.file)) else { continue };
            files.push(std::mem::replace(&mut descriptor.file, Arc::new(File::TakenBack)));
            if (index, which) == (number, 0) {
                *place = None;
            }
        }
        Some((given, files))
    }
}
