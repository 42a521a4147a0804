//! Saves the counts of a module that was linked with `--instrument`. They are the module's own data, and
//! mean nothing here. `docs/format.md` has their layout.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;

use sfi_guest::{Guest, Module};
use sfi_memory::Memory;
use sfi_module::{Error, Offset};
use sfi_verifier::{ExportKind, escape};

const EXPORT: &str = "__sfi_profile";
const MAGIC: &[u8] = b"SFIPROF\n";

const WORD: usize = 8;
/// Of the whole, and of each function. Both end with a word that says how much follows.
const HEADER_SIZE: usize = 3 * WORD;
const CHECKSUM_AT: usize = 12;

/// Adds to a profile what a module linked with `--instrument` has counted since it was last started or saved.
pub fn save_profile(guest: &mut Guest, path: impl AsRef<Path>) -> Result<(), Error> {
    ProfileFile::open(guest.module(), path.as_ref())?.add_run(guest.memory_mut())
}

/// A file of runs, open for one more.
pub struct ProfileFile<'a> {
    file: File,
    path: &'a Path,
    /// The offset of the counts in a domain.
    counts: Offset,
}

impl<'a> ProfileFile<'a> {
    pub fn open(module: &Module, path: &'a Path) -> Result<Self, Error> {
        let counts = module.loaded().export(EXPORT, ExportKind::Data).map_err(|_| {
            Error::Invalid(format!("{}: it counts nothing; link it with `sfi-link --instrument`", module.name()))
        })?;
        let open = || {
            let file = OpenOptions::new().append(true).create(true).open(path)?;
            let mut start = Vec::new();
            if file.metadata()?.is_file() {
                File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            }
            if MAGIC.starts_with(&start) { Ok(file) } else { Err(io::Error::other("it is not a profile")) }
        };
        Ok(Self { file: open().map_err(|cause| failure(path, &cause))?, path, counts })
    }

    /// Adds the functions that have run, and sets their counts back to zero so that no run is saved twice.
    pub fn add_run(mut self, memory: &mut Memory) -> Result<(), Error> {
        let start = memory.address(self.counts).get();
        let last_word = |header: &[u8]| header.last_chunk().map_or(0, |word| u64::from_le_bytes(*word) as usize);
        let size = last_word(&memory.read::<HEADER_SIZE>(start)?);
        let mut counts = memory.read_vec(start, size)?;
        let damaged = || Error::invalid("the module has overwritten its own counts");

        let mut rest = &mut counts[..];
        let mut run =
            rest.split_off_mut(..HEADER_SIZE).filter(|it| it.starts_with(MAGIC)).ok_or_else(damaged)?.to_vec();
        while let Some(header) = rest.split_off_mut(..HEADER_SIZE) {
            let counters = rest.split_off_mut(..last_word(header).saturating_mul(WORD)).ok_or_else(damaged)?;
            if counters.iter().any(|&byte| byte != 0) {
                run.extend(header.iter().chain(&*counters));
                counters.fill(0);
            }
        }
        let (checksum, size) = (crc32fast::hash(&run[HEADER_SIZE..]), run.len() as u64);
        run[CHECKSUM_AT..HEADER_SIZE].copy_from_slice(&[&checksum.to_le_bytes()[..], &size.to_le_bytes()].concat());

        self.append(&run).map_err(|cause| failure(self.path, &cause))?;
        memory.write(start, &counts)
    }

    /// Other processes may be adding their runs too, and half of one would hide all that follow it.
    fn append(&mut self, run: &[u8]) -> io::Result<()> {
        self.file.lock()?;
        let before = self.file.metadata()?.len();
        let written = self.file.write_all(run).inspect_err(|_| drop(self.file.set_len(before)));
        // A process that has forked meanwhile shares the lock, so closing the file might not end it.
        written.and(self.file.unlock())
    }
}

fn failure(path: &Path, cause: &io::Error) -> Error {
    Error::Invalid(format!("cannot add a run to {}: {cause}", escape(path.as_os_str().as_encoded_bytes())))
}
