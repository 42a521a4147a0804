//! Finds libraries where the system's C compiler would.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};

use anyhow::{Context, Result, bail};

use crate::output::scratch;
use crate::read::input::{SearchPath, find};

const WRITE_FAILURES: [&str; 4] =
    ["No space left on device", "Disk quota exceeded", "File too large", "Input/output error"];

/// GNU ld searches these by itself, so the compiler does not list them.
const LINKER_DIRECTORIES: [&str; 3] = ["/usr/local/lib/x86_64-linux-gnu", "/usr/local/lib64", "/usr/local/lib"];

pub const GCC: &str = "a C compiler (the package gcc)";
const GLIBC: &str =
    "the static C library of glibc 2.27 or later (the package libc6-dev, or glibc-static on Fedora and RHEL)";
pub const BINUTILS: &str = "the GNU assembler and linker (the package binutils)";

/// What goes around the program's own objects in a static position-independent executable, and what supplies it.
const FIRST_FILES: [(&str, &str); 3] = [("rcrt1.o", GLIBC), ("crti.o", GLIBC), ("crtbeginS.o", GCC)];
const LAST_FILES: [(&str, &str); 5] =
    [("libgcc.a", GCC), ("libgcc_eh.a", GCC), ("libc.a", GLIBC), ("crtendS.o", GCC), ("crtn.o", GLIBC)];

pub struct Toolchain {
    pub libraries: SearchPath,
    pub first_files: Vec<PathBuf>,
    pub last_files: Vec<PathBuf>,
    /// Where glibc keeps the shared objects that `iconv` loads.
    pub gconv_directory: PathBuf,
}

impl Toolchain {
    pub fn find() -> Result<Self> {
        let libraries = search_path()?;
        let locate = |&(name, advice): &(&str, &str)| {
            find(name.as_ref(), &libraries.directories).with_context(|| format!("cannot find {name}; install {advice}"))
        };
        let first_files = FIRST_FILES.iter().map(locate).collect::<Result<_>>()?;
        let last_files = LAST_FILES.iter().map(locate).collect::<Result<_>>()?;
        let gconv_directory = locate(&("libc.a", GLIBC))?.with_file_name("gconv");
        Ok(Self { libraries, first_files, last_files, gconv_directory })
    }
}

/// Where `cc` has its libraries.
pub fn search_path() -> Result<SearchPath> {
    let output = run(Command::new("cc").arg("-print-search-dirs"), GCC)?;
    let list = output.stdout.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"libraries: ="));
    let list = list.context("`cc -print-search-dirs` lists no libraries")?;
    let listed = std::env::split_paths(OsStr::from_bytes(list)).chain(LINKER_DIRECTORIES.map(PathBuf::from));
    let mut directories = Vec::new();
    for directory in listed.filter_map(|directory| directory.canonicalize().ok()) {
        if !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    Ok(SearchPath { directories, sysroot: sysroot()? })
}

/// gcc prints nothing if it has none, and clang does not know the option.
fn sysroot() -> Result<Option<PathBuf>> {
    let output = run(Command::new("cc").arg("-print-sysroot"), GCC)?;
    Ok(Path::new(OsStr::from_bytes(output.stdout.trim_ascii_end())).canonicalize().ok())
}

/// The error for a tool that a signal has ended.
#[derive(Debug)]
pub struct Killed {
    tool: String,
    status: ExitStatus,
}

impl Killed {
    pub fn has_crashed(&self) -> bool {
        const SIGSEGV: i32 = 11;
        self.status.signal() == Some(SIGSEGV)
    }
}

impl std::fmt::Display for Killed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} was ended by {}", self.tool, self.status)
    }
}

/// Runs a tool whose messages are to be parsed.
pub fn run(command: &mut Command, package: &str) -> Result<Output> {
    let output = scratch::output_of(command.env("LC_ALL", "C"));
    let program = command.get_program().display();
    let output = output.with_context(|| format!("cannot run {program}; install {package}"))?;
    // The tool names its files as they are in its folder, if at all, and the user has never heard of those.
    if let Some(folder) = command.get_current_dir().filter(|_| !output.status.success()) {
        let (messages, folder) = (String::from_utf8_lossy(&output.stderr), folder.display());
        if let Some(cause) = WRITE_FAILURES.into_iter().find(|cause| messages.contains(cause)) {
            bail!("{program} cannot write in {folder}: {cause}; TMPDIR names another place");
        }
        if output.status.code().is_none() {
            bail!(Killed { tool: format!("{program}, working in {folder},"), status: output.status });
        }
    }
    Ok(output)
}
