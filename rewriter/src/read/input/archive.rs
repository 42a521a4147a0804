//! Reads and writes `ar` archives.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io::Cursor;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream};
use object::read::archive::ArchiveFile;

use super::{File, Member};
use crate::limits;

pub fn members(file: &File) -> Result<Vec<Member<'_>>> {
    const DAMAGED: &str = "truncated or damaged archive";
    let mut members = Vec::new();
    let mut budget = limits::Budget::for_members();
    for member in ArchiveFile::parse(&*file.bytes).context(DAMAGED)?.members() {
        let member = member.context(DAMAGED)?;
        let bytes: Cow<[u8]> = match member.is_thin() {
            true => File::read(&file.thin_member_path(member.name()))?.bytes.to_vec().into(),
            false => member.data(&*file.bytes).context(DAMAGED)?.into(),
        };
        budget.spend((bytes.len() + member.name().len()) as u64)?;
        members.push(Member { file, name: Some(member.name()), bytes });
    }
    Ok(members)
}

/// The result is never thin, and has no dates or owners.
pub fn write(members: &[Member], contents: Vec<Cow<[u8]>>) -> Result<Vec<u8>> {
    let size: usize = contents.iter().map(|bytes| bytes.len()).sum();
    let members = members.iter().zip(contents).map(|(member, bytes)| {
        let path = member.name.map_or(&*member.file.path, |name| Path::new(OsStr::from_bytes(name)));
        let name = path.file_name().unwrap_or("member".as_ref()).to_string_lossy();
        NewArchiveMember::new(bytes, &DEFAULT_OBJECT_READER, name.into())
    });
    let mut archive = Cursor::new(Vec::with_capacity(size + size / 8));
    write_archive_to_stream(&mut archive, &members.collect::<Vec<_>>(), ArchiveKind::Gnu, false, None)?;
    Ok(archive.into_inner())
}
