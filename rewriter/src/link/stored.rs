//! Whole modules in the cache, for `sfi-run`.
//!
//! A module is kept under a hash of the files that it was made from. To read those at every start would cost too
//! much, so an *index* for the command lists them, with a digest of their sizes and times. It also lists the places
//! where a library was looked for in vain, since a new file there would change the link.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::cache::{Cache, Store, stamps};
use super::{Request, Source};
use crate::output::write_atomically;
use crate::read::input::File;

/// These choose the compiler, and the folders that it and the dynamic linker search.
const VARIABLES: [&str; 4] = ["PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "GCC_EXEC_PREFIX"];

/// A file that changed less long ago could change again and keep its time, on the coarsest file systems.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// Where the cache has the module, which is linked now if need be.
pub fn module(request: &Request) -> Result<PathBuf> {
    let store = Store::find()?;
    let command = format!("{request:?} {:?} {}", VARIABLES.map(std::env::var_os), stamps(&["/proc/self/exe"]));
    let (folder, _held) = store.hold(blake3::hash(command.as_bytes()))?;
    let index = folder.join("index");
    if let Some(module) = fs::read(&index).ok().and_then(|bytes| unchanged(&bytes)) {
        // This counts as a use, which keeps the module from being trimmed.
        let _ = fs::File::open(module.with_file_name("")).and_then(|it| it.set_modified(SystemTime::now()));
        return Ok(module);
    }

    let (sources, consulted) = super::files_of(request)?;
    let watched = [&sources[..], &consulted].concat();
    let (before, is_settled) = (stamps(&watched), watched.iter().all(|path| is_settled(path)));
    let key = File::new(name(request), digests(&sources)?.into());
    let cache = Cache::open(&[])?;
    let module = cache.get_or_make(&key, "sfi", request.policy, &(request, &sources), || {
        let linked = super::link(request)?;
        ensure!(digests(&sources)? == *key.bytes, "an input changed during the link; try again");
        Ok(linked.module)
    })?;
    if is_settled && stamps(&watched) == before {
        let paths = [std::slice::from_ref(&module), &watched].concat();
        let names = paths.iter().map(|path| path.as_os_str().as_bytes());
        let digest = stamps(&paths).to_hex();
        let fields: Vec<&[u8]> = [digest.as_bytes()].into_iter().chain(names).collect();
        // Without it the next start is only slower.
        let _ = write_atomically(&index, &fields.join(&0));
    }
    // The cache is trimmed as it closes, and even a module that is over the limit has yet to be run.
    let kept = fs::File::open(module.with_file_name("")).and_then(|folder| folder.lock_shared().map(|()| folder));
    let _kept = kept.with_context(|| module.display().to_string())?;
    drop(cache);
    Ok(module)
}

/// Of each file's bytes and its true path, which an executable is told.
fn digests(paths: &[PathBuf]) -> Result<Vec<u8>> {
    let mut digests = Vec::new();
    for path in paths {
        digests.extend(blake3::hash(path.canonicalize().unwrap_or_default().as_os_str().as_bytes()).as_bytes());
        digests.extend(blake3::hash(&File::read(path)?.bytes).as_bytes());
    }
    Ok(digests)
}

/// The index's module, if no file that it lists has changed.
fn unchanged(index: &[u8]) -> Option<PathBuf> {
    let mut fields = index.split(|&byte| byte == 0);
    let digest = fields.next()?;
    let paths: Vec<&Path> = fields.map(|name| OsStr::from_bytes(name).as_ref()).collect();
    (stamps(&paths).to_hex().as_bytes() == digest).then_some(paths.first()?.into())
}

fn is_settled(path: &Path) -> bool {
    let Ok(metadata) = fs::metadata(path) else { return true };
    let changed = SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    changed.elapsed().is_ok_and(|age| age > SETTLING_TIME)
}

/// What reports of faults call the module.
fn name(request: &Request) -> PathBuf {
    let name = request.inputs.iter().find_map(|input| match &input.source {
        Source::Path(path) => path.file_name(),
        Source::Library(_) => None,
    });
    name.unwrap_or("module".as_ref()).into()
}
