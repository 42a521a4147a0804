//! What a host can do to the files of a domain that is running.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use sfi_core::instance::Instance;
use sfi_module::Error;
use sfi_os::sync::{cancellation, locked};

use crate::given::Given;
use crate::kernel;
use crate::state::{FailedWrite, Process, ThreadState};

fn process(instance: &Instance) -> &Process {
    &ThreadState::of(&*instance.thread().kernel_state).process
}

pub fn add_file(instance: &Instance, name: &Path, file: OwnedFd) -> Result<u32, Error> {
    let _cancellation = cancellation::postpone();
    add(instance, Given::descriptor(name, file)?)
}

pub fn add_bytes(instance: &Instance, name: &Path, bytes: &[u8]) -> Result<u32, Error> {
    let _cancellation = cancellation::postpone();
    add(instance, Given::bytes(name, bytes)?)
}

fn add(instance: &Instance, given: Given) -> Result<u32, Error> {
    // The reset that it needs would forget the file.
    instance.refuse_if_stopped()?;
    kernel::check_writes_are_safe()?;
    let given = Arc::new(given);
    let common = &mut *locked(&process(instance).common);
    common.given.add(&given, &mut common.descriptors)
}

/// Says whether the domain had such a file.
pub fn remove_file(instance: &Instance, name: &Path) -> bool {
    let (_cancellation, process) = (cancellation::postpone(), process(instance));
    let removed = {
        let common = &mut *locked(&process.common);
        common.given.remove(name, &mut common.descriptors)
    };
    let Some((given, files)) = removed else { return false };
    files.iter().for_each(|file| process.release_locks(file));
    process.forget_copies(given.file.inode());
    true
}

/// Whether the domain has a given file that it can write.
pub fn has_writable_file(instance: &Instance) -> bool {
    locked(&process(instance).common).given.has_writable()
}

/// Runs the module's `fflush`, and gives an error if that could not write everything.
///
/// What it prints to a standard stream that it was not granted is meant to be lost.
pub fn flushing(
    instance: &mut Instance,
    fflush: impl FnOnce(&mut Instance) -> Result<u64, Error>,
) -> Result<(), Error> {
    let take_failure = |instance: &Instance| ThreadState::of(&*instance.thread().kernel_state).failed_write.take();
    take_failure(instance);
    let has_failed = fflush(instance)? as i32 != 0;
    let source = match take_failure(instance) {
        _ if !has_failed => return Ok(()),
        Some(FailedWrite::NoStream) => return Ok(()),
        Some(FailedWrite::Errno(errno)) => errno.into(),
        None => std::io::Error::other("a hook, a wrapper or the stream's own function refused it"),
    };
    Err(Error::System { action: "write out what the module had buffered", source })
}
