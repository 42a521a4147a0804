//! Finds the program that a user names, and has `sfi-link` make a module of it if it is an executable.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, elf};
use sfi_loader::{Error, Module, Protect};
use sfi_verifier::escape;
use sfi_verifier::layout::NOTE_OWNER;

/// Another tool may trim the cache between the link and the opening.
const ATTEMPTS: usize = 3;

pub enum Failure {
    Loader(Error),
    /// `sfi-link` has said why.
    Link,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Loader(error)
    }
}

/// What a file is taken for.
#[derive(PartialEq)]
enum Kind {
    /// Also whatever is neither of the others, as the verifier will say what is wrong with it.
    Module,
    Executable,
    /// It would be one, but nobody may run it.
    Unmarked,
}

/// Options of `sfi-link`, each with its values.
type LinkOptions<'a> = [(&'a str, &'a [OsString])];

pub fn open(name: &OsStr, options: &LinkOptions, weakest: Protect) -> Result<Module, Failure> {
    let path = find(name)?;
    let refuse = |cause: &str| Err(Error::Invalid(format!("{}: {cause}", escape(name.as_bytes()))).into());
    match kind(&path) {
        Kind::Module => {
            return match options.iter().find(|(_, values)| !values.is_empty()) {
                Some((option, _)) => {
                    refuse(&format!("a module is linked already; give {option} to the sfi-link that makes it"))
                }
                None => Ok(Module::open_accepting(&path, weakest)?),
            };
        }
        Kind::Unmarked => return refuse("not a module, and not marked executable; `chmod +x` lets it be linked"),
        Kind::Executable => {}
    }
    let mut attempts = 1..ATTEMPTS;
    loop {
        match Module::open_accepting(link(&path, options)?, weakest) {
            Err(Error::File { source, .. }) if source.kind() == ErrorKind::NotFound && attempts.next().is_some() => {}
            outcome => return Ok(outcome?),
        }
    }
}

/// A module in the working directory, or else as a shell would search, or else any file in the working directory.
fn find(name: &OsStr) -> Result<PathBuf, Error> {
    let here = Path::new(name);
    if name.as_bytes().contains(&b'/') || is_named_as_module(here) || here.is_file() && kind(here) == Kind::Module {
        return Ok(here.into());
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let found = std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| may_be_run(path));
    found.or_else(|| here.exists().then(|| here.into())).ok_or_else(|| {
        Error::Invalid(format!("{}: no such module here, and no such program in PATH", escape(name.as_bytes())))
    })
}

fn is_named_as_module(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "sfi")
}

fn may_be_run(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

/// `sfi-link` is not made to face hostile input. So it never gets a file that was passed off as a module.
fn kind(path: &Path) -> Kind {
    // Reading a pipe would use its bytes up.
    let file = (!is_named_as_module(path) && path.is_file()).then(|| std::fs::File::open(path).ok()).flatten();
    match file.is_some_and(|file| is_foreign(&ReadCache::new(file)).unwrap_or(false)) {
        true if may_be_run(path) => Kind::Executable,
        true => Kind::Unmarked,
        false => Kind::Module,
    }
}

/// Whether it is a script, or an ELF program with none of a module's notes.
fn is_foreign(file: &ReadCache<std::fs::File>) -> object::Result<bool> {
    let start = object::ReadRef::read_bytes_at(file, 0, 5).unwrap_or_default();
    if start.starts_with(b"#!") || start == b"\x7fELF\x01" {
        return Ok(true);
    }
    let header = elf::FileHeader64::<LE>::parse(file)?;
    for segment in header.program_headers(LE, file)? {
        let Some(mut notes) = segment.notes(LE, file)? else { continue };
        while let Some(note) = notes.next()? {
            if note.name() == NOTE_OWNER {
                return Ok(false);
            }
        }
    }
    Ok(header.e_type(LE) != elf::ET_REL)
}

/// Returns where the cache has the module. Progress and errors go to our own standard error.
fn link(program: &Path, options: &LinkOptions) -> Result<PathBuf, Failure> {
    let failure = |error| Error::Invalid(format!("cannot run the sfi-link that should lie beside sfi-run: {error}"));
    let mut command = Command::new(std::env::current_exe().map_err(failure)?.with_file_name("sfi-link"));
    command.arg("--cached");
    for (option, values) in options {
        command
            .args(values.iter().map(|value| OsString::from_vec([option.as_bytes(), b"=", value.as_bytes()].concat())));
    }
    // So that no name is taken for an option or a response file.
    command.arg(std::path::absolute(program).map_err(failure)?);
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().map_err(failure)?;
    match (output.status.code(), output.stdout.strip_suffix(b"\n")) {
        (Some(0), Some(path)) => Ok(OsStr::from_bytes(path).into()),
        (Some(1), _) => Err(Failure::Link),
        _ => Err(Error::Invalid(format!("sfi-link ended with {}", output.status)).into()),
    }
}
