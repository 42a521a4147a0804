//! Rewritten libraries, stored under a hash of all that went into them.
//!
//! An entry is a folder whose name is 32 hexadecimal digits; `sfi.load` keeps its own under `stubs/`. Whoever uses one
//! holds a shared lock on the folder and sets its time. Whoever removes one needs the exclusive lock, and never waits
//! for it. A file appears by a rename, and has a checksum beside it. One that does not match is made again.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use twox_hash::XxHash3_128;

use crate::output::{progress, write_atomically};
use crate::policy::Policy;
use crate::read::input::File;

const USUAL_LIMIT: u64 = 1 << 30;
const KEY_DIGITS: usize = 32;
const ATTEMPTS: usize = 100;
const READ_SIZE: usize = 64 << 10;

/// The folder, and how large it may grow.
pub struct Store {
    pub directory: PathBuf,
    pub limit: u64,
}

pub struct Entry {
    folder: PathBuf,
    last_use: SystemTime,
    pub size: u64,
}

impl Store {
    pub fn find() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let directory = (variable("SFI_CACHE_DIR").map(PathBuf::from))
            .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("sfi")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/sfi")))
            .context("there is no home directory for the cache; set SFI_CACHE_DIR")?;
        let limit = variable("SFI_CACHE_SIZE").map_or(Ok(USUAL_LIMIT), |text| {
            let size = parse_size::Config::new().with_binary().parse_size(text.as_encoded_bytes());
            size.map_err(|_| anyhow!("SFI_CACHE_SIZE is `{}`, not a size such as 500M or 2G", text.display()))
        })?;
        Ok(Self { directory: std::path::absolute(directory)?, limit })
    }

    /// The folder of an entry, which stays for as long as the file is open.
    pub(super) fn hold(&self, key: blake3::Hash) -> Result<(PathBuf, fs::File)> {
        let folder = self.directory.join(&key.to_hex()[..KEY_DIGITS]);
        hold(&folder).map(|held| (folder, held)).with_context(|| self.advice())
    }

    fn advice(&self) -> String {
        format!("cannot write to the cache in {}; SFI_CACHE_DIR names another place", self.directory.display())
    }

    /// The one that has gone unused the longest comes first.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |child: fs::DirEntry| {
            let name = child.file_name().into_string().ok()?;
            let metadata = child.metadata().ok()?;
            let is_key = name.len() == KEY_DIGITS && name.bytes().all(|digit| digit.is_ascii_hexdigit());
            let last_use = metadata.modified().ok()?;
            (is_key && metadata.is_dir()).then(|| Entry { folder: child.path(), last_use, size: size_of(&child) })
        };
        let all = children(&self.directory).chain(children(&self.directory.join("stubs")));
        let mut entries: Vec<Entry> = all.filter_map(entry).collect();
        entries.sort_by_key(|entry| entry.last_use);
        entries
    }

    /// Removes entries, apart from those in use, until the rest take no more than `size` bytes.
    pub fn shrink_to(&self, size: u64) -> Result<()> {
        let mut entries = self.entries();
        // One that could never fit goes first, or it would take all that are older with it.
        entries.sort_by_key(|entry| entry.size <= size);
        let mut total: u64 = entries.iter().map(|entry| entry.size).sum();
        for entry in entries {
            let failure = || format!("cannot remove {}", entry.folder.display());
            if total > size && remove_unless_in_use(&entry.folder).with_context(failure)? {
                total -= entry.size;
            }
        }
        Ok(())
    }
}

/// Another process may be removing them, so what cannot be read is not there.
fn children(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn size_of(child: &fs::DirEntry) -> u64 {
    let Ok(metadata) = child.metadata() else { return 0 };
    let below = if metadata.is_dir() { children(&child.path()).map(|child| size_of(&child)).sum() } else { 0 };
    metadata.len().max(1) + below
}

/// Returns whether it is gone.
fn remove_unless_in_use(folder: &Path) -> io::Result<bool> {
    let handle = match fs::File::open(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        handle => handle?,
    };
    match handle.try_lock() {
        Err(fs::TryLockError::WouldBlock) => return Ok(false),
        outcome => outcome?,
    }
    if is_still_there(&handle)? {
        fs::remove_dir_all(folder)?;
    }
    Ok(true)
}

/// It may have been removed between the opening and the locking, and its name given to a new folder.
fn is_still_there(folder: &fs::File) -> io::Result<bool> {
    Ok(folder.metadata()?.nlink() > 0)
}

/// Makes the folder if need be. It stays for as long as the result is open.
fn hold(folder: &Path) -> io::Result<fs::File> {
    if !folder.is_dir() {
        // This cannot remove a folder that another link has made since.
        let _ = fs::remove_file(folder);
    }
    for _ in 0..ATTEMPTS {
        let handle = match fs::create_dir_all(folder).and_then(|()| fs::File::open(folder)) {
            // It went away between two steps.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => continue,
            handle => handle?,
        };
        handle.lock_shared()?;
        if is_still_there(&handle)? {
            // A cache that belongs to someone else still serves what it has.
            let _ = handle.set_modified(SystemTime::now());
            return Ok(handle);
        }
    }
    Err(io::Error::other(format!("{} is not a folder that stays", folder.display())))
}

/// A digest that changes when one of the files does, without reading them. Any write changes a file's `ctime`,
/// which nobody can set back.
pub(super) fn stamps(paths: &[impl AsRef<Path>]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for path in paths {
        let facts = |it: fs::Metadata| [it.dev(), it.ino(), it.len(), it.ctime() as u64, it.ctime_nsec() as u64];
        hasher.update(fs::metadata(path).map_or([0; 5], facts).map(u64::to_le_bytes).as_flattened());
    }
    hasher.finalize()
}

/// A file in an entry, and the one that has its checksum.
struct Checked {
    path: PathBuf,
    checksum_path: PathBuf,
    /// The checksum depends on it, so that another entry's files do not pass for this one's.
    key: blake3::Hash,
}

impl Checked {
    /// Every link reads all of the C library for this, and it need only show accidental damage.
    fn checksum(&self, mut content: impl BufRead) -> io::Result<[u8; 16]> {
        let mut hasher = XxHash3_128::new();
        hasher.write(self.key.as_bytes());
        while let piece @ [_, ..] = content.fill_buf()? {
            hasher.write(piece);
            let length = piece.len();
            content.consume(length);
        }
        Ok(hasher.finish_128().to_le_bytes())
    }

    fn is_sound(&self) -> bool {
        let matches = || -> io::Result<bool> {
            let checksum = self.checksum(BufReader::with_capacity(READ_SIZE, fs::File::open(&self.path)?))?;
            Ok(checksum == *fs::read(&self.checksum_path)?)
        };
        self.path.is_file() && self.checksum_path.is_file() && matches().unwrap_or(false)
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        let checksum = self.checksum(bytes)?;
        for (path, content) in [(&self.path, bytes), (&self.checksum_path, &checksum)] {
            // Writing would follow a link, or fail on a folder.
            if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            }
            write_atomically(path, content)?;
        }
        Ok(())
    }
}

/// One link's use of the store.
pub(super) struct Cache {
    store: Store,
    /// Has taken in the running program, so that no entry outlives a change to the rewriter.
    hasher: blake3::Hasher,
    /// The C library's and the compiler's own files, whose paths tell one toolchain from another.
    pub toolchain: Vec<PathBuf>,
    held: Mutex<HashMap<PathBuf, fs::File>>,
    has_grown: AtomicBool,
}

impl Cache {
    pub fn open(toolchain: &[PathBuf]) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        let program = fs::File::open("/proc/self/exe");
        program.and_then(|program| hasher.update_reader(program)).context("cannot read /proc/self/exe")?;
        Ok(Self {
            store: Store::find()?,
            hasher,
            toolchain: toolchain.into(),
            held: Mutex::default(),
            has_grown: false.into(),
        })
    }

    /// The entry has the file's name, with `extension` added if that is not empty.
    pub fn get_or_make(
        &self,
        file: &File,
        extension: &str,
        policy: Policy,
        other_inputs: &impl std::fmt::Debug,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<PathBuf> {
        let key = self
            .hasher
            .clone()
            .update(format!("{extension} {policy} {other_inputs:?}\0").as_bytes())
            .update(file.digest().as_bytes())
            .finalize();
        let (folder, held) = self.store.hold(key)?;
        self.held.lock().unwrap_or_else(PoisonError::into_inner).insert(folder.clone(), held);

        // The linker puts an object's file name in the symbol table, so the entry keeps it.
        let name = file.path.file_name().unwrap_or("input".as_ref());
        let path = folder.join(name).with_added_extension(extension);
        let entry = Checked { checksum_path: path.with_added_extension("sum"), path, key };
        if !entry.is_sound() {
            // This lock only saves parallel links from doing the same work, so a link can do without it.
            progress::stage(&format!("waiting for another link to rewrite {}", name.display()));
            let lock_path = entry.path.with_added_extension("lock");
            let lock = fs::File::options().read(true).append(true).create(true).open(&lock_path);
            let _ = lock.as_ref().map(fs::File::lock);
            if !entry.is_sound() {
                self.has_grown.store(true, Relaxed);
                entry.write(&make()?).with_context(|| self.store.advice())?;
            }
        }
        Ok(entry.path)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.held = Mutex::default();
        if *self.has_grown.get_mut() {
            // The link is good whether or not this is allowed.
            let _ = self.store.shrink_to(self.store.limit);
        }
    }
}
