//! The names that Linux has for a process's own descriptors, such as `/dev/stdin` and `/proc/self/fd/3`.
//!
//! Programs take them as arguments, and `freopen` with no path opens one. Here they stand for the domain's descriptors.
//! They are matched as text once the grants have refused them, so they lead nowhere in procfs.

use std::path::Path;
use std::sync::Arc;

use libc::*;
use rustix::fs::{self, OFlags};
use rustix::io::Errno;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::descriptor::Identity;

use crate::closing::OpenFile;
use crate::files::{File, Rights};
use crate::given::open_again;
use crate::kernel;
use crate::state::Call;

fn number_in(path: &Path) -> Option<u64> {
    let text = path.to_str()?;
    let stream = ["/dev/stdin", "/dev/stdout", "/dev/stderr"].iter().position(|name| *name == text);
    let digits = ["/dev/fd/", "/proc/self/fd/"].iter().find_map(|folder| text.strip_prefix(folder));
    let number = digits.and_then(|digits| digits.parse::<u16>().ok().filter(|number| number.to_string() == digits));
    stream.map(|number| number as u64).or(number.map(u64::from))
}

/// Fails unless the descriptor is open for all of `access`. Otherwise gives its flags.
pub fn check_access(file: &File, access: c_int) -> Outcome<OFlags> {
    let flags = fs::fcntl_getfl(file.fd().get()?)?;
    let allowed = flags.bits() as c_int & (O_ACCMODE | O_PATH);
    if allowed == O_RDWR || allowed == access {
        Ok(flags)
    } else {
        Err(refusal(Errno::ACCESS, "the descriptor is not open for that"))
    }
}

impl Call<'_> {
    /// Turns a failure at a path into what `act` does with the descriptor that the path names, if it names one.
    pub(crate) fn or_by_alias<T>(
        &mut self,
        outcome: Outcome<T>,
        path: &Path,
        act: impl FnOnce(&mut Self, Arc<File>) -> Outcome<T>,
    ) -> Outcome<T> {
        let is_failure = matches!(outcome, Err(Failure::Errno(..)));
        match is_failure.then(|| number_in(path)).flatten() {
            Some(number) if self.common().given.named(path).is_none() => {
                let file = self.file(number).map_err(|_| refusal(Errno::NOENT, "the domain has no such descriptor"))?;
                act(self, file)
            }
            _ => outcome,
        }
    }

    /// For a descriptor that did not come from a name in the domain. It allows no more than the descriptor does.
    pub(crate) fn open_unnamed(&mut self, file: Arc<File>, path: &Path, asked: c_int) -> Outcome {
        if asked & O_DIRECTORY != 0 {
            return Err(Errno::NOTDIR.into());
        }
        let access = asked & O_ACCMODE;
        if let File::Temporary(first) = &*file {
            return self.open_temporary_again(first, asked);
        }
        let flags = check_access(&file, access)?;
        // As for a given file, a pipe has no position, and a log must stay one that is appended to.
        if !Identity::of(file.fd().get()?)?.kind.is_file() || flags.contains(OFlags::APPEND) {
            let table = &mut self.common().descriptors;
            return Ok(table.set(table.free_number(0)?, file.clone(), asked & O_CLOEXEC != 0));
        }
        let again = OpenFile::open_by(asked & (O_ACCMODE | O_APPEND | O_NONBLOCK), |it| open_again(file.fd(), it))?;
        let again = self.common().descriptors.count(again)?;
        if asked & O_TRUNC != 0 {
            kernel::truncate(file.fd(), 0)?;
        }
        self.common().descriptors.add(File::Opened { file: again, path: path.into(), rights: Rights::Nothing }, asked)
    }
}
