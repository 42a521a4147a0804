//! How the tools deliver files and errors.

pub mod progress;
pub(crate) mod scratch;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

/// An error that has more to show than fits on its line.
#[derive(Debug)]
pub(crate) struct Details {
    pub summary: String,
    pub lines: Vec<String>,
}

impl std::fmt::Display for Details {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.summary)
    }
}

impl std::error::Error for Details {}

/// Writes a file whole or not at all. The umask applies, as it would to any new file.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        // Renaming over /dev/null or a pipe would replace it.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Ok(std::fs::write(path, bytes)?);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        ensure!(directory.is_dir(), "no such directory");
        Ok(scratch::write_and_rename(directory, &path, bytes)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn print(bytes: &[u8]) -> Result<()> {
    let mut out = std::io::stdout();
    out.write_all(bytes).and_then(|()| out.flush()).context("cannot write to standard output")
}

/// For the end of a tool's work, as it ends the line of progress.
pub fn warn(tool: &str, message: &str) {
    progress::finish();
    // The work is done, whether or not anyone hears of this.
    let _ = writeln!(std::io::stderr(), "{tool}: warning: {}", sfi_verifier::escape(message));
}

/// Under any name: the two may be links to one file.
pub fn ensure_distinct(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let Some(output) = identity(output) else { return Ok(()) };
    match inputs.iter().find(|input| identity(input) == Some(output)) {
        Some(input) => bail!("{}: the output would overwrite this input; name another", input.display()),
        None => Ok(()),
    }
}

/// Does a tool's work, and prints an error as one line. Only a linker's own messages follow on lines of their own.
pub fn run_tool(tool: &str, work: impl FnOnce() -> Result<()>) -> ExitCode {
    let result = scratch::clean_up_on_signals().context("cannot handle signals").and_then(|()| work());
    scratch::end_if_signalled();
    progress::finish();
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("{tool}: {}", sfi_verifier::escape(format!("{error:#}")));
    for line in error.downcast_ref::<Details>().iter().flat_map(|details| &details.lines) {
        eprintln!("  {}", sfi_verifier::escape(line));
    }
    ExitCode::FAILURE
}
