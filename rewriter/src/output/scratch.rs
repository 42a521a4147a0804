//! Temporary files and child processes that do not outlive the tool, even if a signal ends it.

use std::ffi::c_int;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::progress;

/// A child that is being killed may yet make a file or two.
const REMOVAL_ATTEMPTS: usize = 100;

/// What a signal has to clear away. Whatever makes a file or a child holds this lock meanwhile, and the clean-up
/// never gives it back, so nothing new can appear behind it.
static LIVE: Mutex<Live> = Mutex::new(Live { folders: Vec::new(), children: Vec::new() });

/// The signal that has arrived, or zero.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

struct Live {
    folders: Vec<PathBuf>,
    children: Vec<Pid>,
}

fn live() -> MutexGuard<'static, Live> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The signals still end the tool, so that a shell or Make can tell.
pub(super) fn clean_up_on_signals() -> io::Result<()> {
    // Caught, this one leaves the write to fail like any other.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    let ignored = ignored_signals().unwrap_or(0);
    let caught: Vec<c_int> = [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|it| ignored >> (it - 1) & 1 == 0).collect();
    for &signal in &caught {
        signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    let mut signals = signal_hook::iterator::Signals::new(caught)?;
    std::thread::Builder::new().spawn(move || signals.forever().for_each(|_| end_if_signalled()))?;
    Ok(())
}

/// A bit for each. `nohup` and a shell's `&` ignore some for the tool, and those must stay ignored.
fn ignored_signals() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}

/// A terminal signals the linker too, and its death must not be reported as a failure of the link.
pub(super) fn end_if_signalled() {
    let signal = SIGNAL.load(Ordering::SeqCst);
    if signal == 0 {
        return;
    }
    let live = live();
    for &child in &live.children {
        let _ = kill_process(child, Signal::KILL);
    }
    for folder in &live.folders {
        (0..REMOVAL_ATTEMPTS).any(|_| fs::remove_dir_all(folder).is_ok() || !folder.exists());
    }
    progress::finish();
    let _ = signal_hook::low_level::emulate_default_handler(signal as c_int);
}

/// Writes a file beside `path`, in `directory`, and renames it. A signal waits for that.
pub(super) fn write_and_rename(directory: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let _no_clean_up = live();
    let permissions = fs::Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().prefix(".sfi").permissions(permissions).tempfile_in(directory)?;
    // Through the bare file, so that an error does not name one that is about to go.
    file.as_file_mut().write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// A temporary folder.
pub(crate) struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Result<Self> {
        let failure = || format!("cannot make a folder in {}; TMPDIR names another place", env::temp_dir().display());
        let mut live = live();
        let path = tempfile::Builder::new().prefix("sfi-link").tempdir().with_context(failure)?.keep();
        live.folders.push(path.clone());
        Ok(Self(path))
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// `name` may go through folders that are not there yet.
    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.0.join(name);
        let _no_clean_up = live();
        let written = fs::create_dir_all(path.parent().unwrap_or(&self.0)).and_then(|()| fs::write(&path, bytes));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// A command that runs here, and keeps its own temporary files here too.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("TMPDIR", &self.0);
        command
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let mut live = live();
        let _ = fs::remove_dir_all(&self.0);
        live.folders.retain(|folder| *folder != self.0);
    }
}

/// As [`Command::output`].
pub(crate) fn output_of(command: &mut Command) -> io::Result<Output> {
    let mut registered = live();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let pid = Pid::from_child(&child);
    registered.children.push(pid);
    drop(registered);
    let output = child.wait_with_output();
    live().children.retain(|&child| child != pid);
    output
}
