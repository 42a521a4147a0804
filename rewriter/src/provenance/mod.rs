//! Says which files went into a module, so that its owner can learn when one has an update.
//!
//! A record holds nothing that depends on the folder or the time of a build. So only a file that is installed has its
//! path there. docs/format.md describes the fields.

pub mod packages;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use object::read::archive::ArchiveFile;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::read::input::File;
use crate::read::shared_object;
use crate::read::stamp::PROVENANCE_SECTION;
use packages::{Owners, Package};

/// What is in these is installed, even if no package owns it.
const INSTALLED: [&str; 10] = [
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/local/sbin",
];

/// Packages put files in these too, but people also build there.
const PACKAGED: [&str; 3] = ["/opt", "/sbin", "/usr"];

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    name: String,
    kind: Kind,
    blake3: String,
    /// Whether that is the digest of an archive's members, and not of the file.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    of_members: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    build_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    package: Option<Package>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Object,
    Archive,
    SharedObject,
    Executable,
}

/// A record for each file. `find_owners` gets the real paths that a package could own.
fn identify(files: &[&File], find_owners: impl FnOnce(&[PathBuf]) -> Owners) -> Vec<Record> {
    let real: Vec<PathBuf> = files.iter().map(|file| file.path.canonicalize().unwrap_or_default()).collect();
    let mut packaged: Vec<PathBuf> =
        real.iter().filter(|path| is_under(path, &INSTALLED) || is_under(path, &PACKAGED)).cloned().collect();
    packaged.sort();
    packaged.dedup();
    let owners = if packaged.is_empty() { Owners::new() } else { find_owners(&packaged) };
    files.par_iter().zip(&real).map(|(file, real)| Record::new(file, real, owners.get(real).cloned())).collect()
}

/// A record for each file, with a query of the system's packages each time.
pub fn identify_afresh(files: &[&File]) -> Vec<Record> {
    identify(files, |paths| packages::owners(paths).unwrap_or_default())
}

/// As `identify`, but a file that `sfi-rewrite` made gives way to those that it was made from.
pub fn trace(files: &[&File], find_owners: impl FnOnce(&[PathBuf]) -> Owners) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for (file, own) in files.iter().zip(identify(files, find_owners)) {
        let members = file.members()?;
        let mut origins: Vec<Option<&[u8]>> =
            members.iter().filter(|member| member.is_object()).map(|member| origin_of(&member.bytes)).collect();
        // The members of an archive that was rewritten whole all say the same.
        origins.dedup();
        let origins: Vec<Option<Vec<Record>>> = origins.into_iter().map(|origin| decode(origin?)).collect();
        if own.path.is_some() || origins.iter().any(Option::is_none) {
            records.push(own);
        }
        records.extend(origins.into_iter().flatten().flatten());
    }
    let mut seen = HashSet::new();
    records.retain(|record| seen.insert(record.clone()));
    Ok(records)
}

/// A line of JSON for each, so that sections can be joined end to end.
pub fn encode(records: &[Record]) -> Vec<u8> {
    let line = |record| serde_json::to_string(record).expect("a record has only strings") + "\n";
    records.iter().map(line).collect::<String>().into()
}

fn decode(bytes: &[u8]) -> Option<Vec<Record>> {
    let records: Result<Vec<Record>, _> = serde_json::Deserializer::from_slice(bytes).into_iter().collect();
    records.ok().filter(|records| !records.is_empty())
}

fn origin_of(object: &[u8]) -> Option<&[u8]> {
    let sections = elf::FileHeader64::<LE>::parse(object).ok()?.sections(LE, object).ok()?;
    sections.section_by_name(LE, PROVENANCE_SECTION)?.1.data(LE, object).ok()
}

impl Record {
    fn new(file: &File, real: &Path, package: Option<Package>) -> Self {
        let linked = shared_object::original(&file.bytes);
        let kind = match linked {
            Some(bytes) if shared_object::is_program(bytes) => Kind::Executable,
            Some(_) => Kind::SharedObject,
            None if file.is_archive() => Kind::Archive,
            None => Kind::Object,
        };
        let of_members = digest_of_members(file);
        let is_installed = package.is_some() || is_under(real, &INSTALLED);
        Self {
            name: file.path.file_name().unwrap_or_default().to_string_lossy().into(),
            kind,
            blake3: of_members.unwrap_or_else(|| file.digest()).to_string(),
            of_members: of_members.is_some(),
            build_id: linked.and_then(build_id),
            path: is_installed.then(|| lasting_path(&file.path, real)).and_then(|path| Some(path.to_str()?.into())),
            package,
        }
    }
}

/// For an archive whose own bytes will not do. A thin one's do not change when its members do, and a dated one's change
/// when nothing else has.
fn digest_of_members(file: &File) -> Option<blake3::Hash> {
    let is_dated =
        ArchiveFile::parse(&*file.bytes).ok()?.members().map_while(Result::ok).any(|it| it.date() != Some(0));
    if !file.is_thin() && !is_dated {
        return None;
    }
    let digests = file.members().ok()?.into_iter().flat_map(|member| <[u8; 32]>::from(blake3::hash(&member.bytes)));
    Some(blake3::hash(&Vec::from_iter(digests)))
}

/// An update may replace `libz.so.1.2.13` with a file of another name, and leave the link `libz.so.1` that led to it.
fn lasting_path(given: &Path, real: &Path) -> PathBuf {
    let in_real_folder =
        || Some(std::path::absolute(given).ok()?.parent()?.canonicalize().ok()?.join(given.file_name()?));
    in_real_folder().filter(|path| is_under(path, &INSTALLED) || path.parent() == real.parent()).unwrap_or(real.into())
}

fn is_under(path: &Path, folders: &[&str]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

fn build_id(bytes: &[u8]) -> Option<String> {
    let segments = elf::FileHeader64::<LE>::parse(bytes).ok()?.program_headers(LE, bytes).ok()?;
    let lists = segments.iter().filter_map(|segment| segment.notes(LE, bytes).ok()?);
    let mut notes = lists.flat_map(|list| list.map_while(Result::ok));
    let note = notes.find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)?;
    Some(note.desc().iter().map(|byte| format!("{byte:02x}")).collect())
}
