//! Letting `perf` name the functions of a module.
//!
//! `perf` reads symbols from the path that the kernel gives for a mapping, and a `memfd`'s leads nowhere.
//! So under it, domains map a file that never has a name, in a folder for the module. The kernel calls
//! that `#INODE (deleted)`, and a copy of the module is left there under that very name.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use sfi_os::descriptor::{above_streams, check_file_size};
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{GATE_AREA_SIZE, IMAGE_START};

use crate::elf::{GATE_NAME, function};

/// A report is made after the host has ended, so a module's folder stays for this long after its last load.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// `perf` puts the second variable in the environment of each command that it starts.
pub fn is_wanted() -> bool {
    let is_asked_for = env::var_os("SFI_PERF").map_or(env::var_os("PERF_BUILDID_DIR").is_some(), |value| value == "1");
    is_asked_for && !is_privileged()
}

/// Whether the environment came from a user with fewer rights, as that of a set-user-id program does.
#[allow(unsafe_code)]
fn is_privileged() -> bool {
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// A file that `fill` has written and that nothing can write again, as it has no name and can get none.
pub fn nameless_file(image: &VerifiedImage, fill: &dyn Fn(&File) -> io::Result<()>) -> io::Result<File> {
    let store = private_store()?;
    let mut hasher = DefaultHasher::new();
    hasher.write(image.bytes());
    let folder = store.join(format!("{:016x}", hasher.finish()));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    File::open(&folder)?.set_modified(SystemTime::now())?;
    remove_unused(&store)?;

    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::EXCL | OFlags::CLOEXEC;
    let writer = File::from(above_streams(rustix::fs::open(&folder, flags, Mode::RUSR)?)?);
    fill(&writer)?;
    leave_symbols(image, &folder, writer.metadata()?.ino())?;
    File::open(format!("/proc/thread-self/fd/{}", writer.as_raw_fd()))
}

/// Anyone can guess its name, so it must be this user's and nobody else's.
fn private_store() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = env::temp_dir().join(format!("sfi-perf-{user}"));
    unless_it_exists(DirBuilder::new().mode(0o700).create(&path))?;
    let status = fs::symlink_metadata(&path)?;
    let objection = if !status.is_dir() || status.uid() != user || status.mode() & 0o077 != 0 {
        "is not a private folder of this user's"
    } else if rustix::fs::statvfs(&path)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        "is mounted noexec"
    } else {
        return Ok(path);
    };
    Err(io::Error::other(format!("{path:?} {objection}, so set TMPDIR to another folder")))
}

fn remove_unused(store: &Path) -> io::Result<()> {
    for entry in fs::read_dir(store)?.flatten() {
        let age = entry.metadata().and_then(|status| status.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > KEPT_FOR) {
            // Another process may be doing the same.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

/// Every load of a module adds a name to the one copy.
fn leave_symbols(image: &VerifiedImage, folder: &Path, inode: u64) -> io::Result<()> {
    let copy = folder.join("module");
    if !copy.exists() {
        let Some(symbols) = spaced_as_mapped(image) else { return Ok(()) };
        check_file_size(symbols.len() as u64)?;
        let unfinished = folder.join(format!("{inode}.new"));
        File::from(above_streams(File::create(&unfinished)?.into())?).write_all(&symbols)?;
        fs::rename(unfinished, &copy)?;
    }
    unless_it_exists(fs::hard_link(copy, folder.join(format!("#{inode} (deleted)"))))
}

fn unless_it_exists(made: io::Result<()>) -> io::Result<()> {
    made.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

/// The module's file with its code at the offset where it is mapped from, and a symbol for the gates.
fn spaced_as_mapped(image: &VerifiedImage) -> Option<Vec<u8>> {
    let bytes = image.bytes();
    let file = ElfFile64::<LE>::parse(bytes).ok()?;
    let code_offset = image.code().file_offset as usize;
    let gap = ((image.code().offset - IMAGE_START) as usize).checked_sub(code_offset)?;
    let shifted = |offset: u64| if offset < code_offset as u64 { offset } else { offset.wrapping_add(gap as u64) };
    let mut spaced = [&bytes[..code_offset], &vec![0; gap], &bytes[code_offset..]].concat();

    let mut segments: Vec<ProgramHeader64<LE>> = file.elf_program_headers().to_vec();
    for segment in &mut segments {
        segment.p_offset.set(LE, shifted(segment.p_offset.get(LE)));
    }
    let mut sections: Vec<SectionHeader64<LE>> = file.elf_section_table().iter().copied().collect();
    let code_section = sections.iter().position(|section| section.sh_flags(LE).contains(elf::SHF_EXECINSTR))?;
    for section in &mut sections {
        section.sh_offset.set(LE, shifted(section.sh_offset(LE)));
    }

    let mut append = |more: &[u8]| {
        let offset = spaced.len().next_multiple_of(8);
        spaced.resize(offset, 0);
        spaced.extend(more);
        offset as u64
    };
    let table = file.elf_symbol_table();
    let name = sections.get(table.string_section().0)?.sh_size(LE) as u32;
    let gates = function(name, code_section as u16, (image.gate_area() - IMAGE_START).into(), GATE_AREA_SIZE.into());
    let name = [GATE_NAME.as_bytes(), &[0]].concat();
    for (index, more) in [(table.section(), bytes_of(&gates)), (table.string_section(), &name)] {
        let data = [file.elf_section_table().section(index).ok()?.data(LE, bytes).ok()?, more].concat();
        sections[index.0].sh_offset.set(LE, append(&data));
        sections[index.0].sh_size.set(LE, data.len() as u64);
    }
    let mut header: FileHeader64<LE> = *file.elf_header();
    header.e_shoff.set(LE, append(bytes_of_slice(&sections)));
    for (offset, new) in [(0, bytes_of(&header)), (header.e_phoff(LE) as usize, bytes_of_slice(&segments))] {
        spaced.get_mut(offset..)?.get_mut(..new.len())?.copy_from_slice(new);
    }
    Some(spaced)
}
