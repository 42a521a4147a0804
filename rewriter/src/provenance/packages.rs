//! Asks dpkg or RPM which packages own some files.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::output::scratch;

const OS_RELEASE: [&str; 2] = ["/etc/os-release", "/usr/lib/os-release"];
const RPM_FOLDERS: [&str; 2] = ["/var/lib/rpm", "/usr/lib/sysimage/rpm"];
/// RPM's database, in each of its formats.
const RPM_FILES: [&str; 3] = ["rpmdb.sqlite", "Packages", "Packages.db"];

/// A line has what to look it up by, and then a package's name, version, architecture and source.
const DPKG_FORMAT: &str =
    "--showformat=${binary:Package}\t${Package}\t${Version}\t${Architecture}\t${source:Package}@${source:Version}\n";
const RPM_FORMAT: &str = "--queryformat=[%{FILENAMES}\t%{=NAME}\t%{=EVR}\t%{=ARCH}\t%{=SOURCERPM}\n]";

pub type Owners = BTreeMap<PathBuf, Package>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Package {
    /// `deb` or `rpm`.
    format: String,
    name: String,
    version: String,
    architecture: String,
    /// Security advisories name the source package.
    source: String,
    /// `ID` and `VERSION_ID` of os-release, or empty.
    distribution: String,
    release: String,
}

/// The files that the answers depend on. Few systems have them all.
pub fn databases() -> Vec<PathBuf> {
    let dpkg = PathBuf::from(std::env::var_os("DPKG_ADMINDIR").unwrap_or("/var/lib/dpkg".into())).join("status");
    let rpm = RPM_FOLDERS.iter().flat_map(|folder| RPM_FILES.map(|file| Path::new(folder).join(file)));
    rpm.chain([dpkg]).chain(OS_RELEASE.map(PathBuf::from)).collect()
}

/// `paths` have no links in them. It is an error if a package manager is there and fails.
pub fn owners(paths: &[PathBuf]) -> Result<Owners> {
    let mut spellings = Spellings::new();
    for (path, name) in paths.iter().filter_map(|path| Some((path, path.to_str()?))) {
        spellings.insert(name, path);
        // Where /lib is a link to /usr/lib, a file is known only by the name that its package gave it.
        let short =
            name.strip_prefix("/usr").filter(|short| Path::new(short).canonicalize().is_ok_and(|it| it == *path));
        spellings.extend(short.map(|short| (short, path)));
    }
    let owners = from_dpkg(&spellings)?;
    // Each can be installed on the other's systems, where it owns nothing.
    if owners.is_empty() { from_rpm(&spellings) } else { Ok(owners) }
}

/// Each name that a package may know a file by, with its real path.
type Spellings<'a> = BTreeMap<&'a str, &'a PathBuf>;

fn from_dpkg(spellings: &Spellings) -> Result<Owners> {
    let patterns = spellings.keys().map(|name| as_pattern(name));
    let found = ask(Command::new("dpkg-query").arg("--search").args(patterns))?;
    // A line is `libc6:amd64, libc6:i386: /path`, unless it tells of a diversion.
    let owned: Vec<(&str, &PathBuf)> = (found.lines().filter_map(|line| line.split_once(": ")))
        .filter_map(|(names, path)| Some((names.split(", ").next()?, *spellings.get(path)?)))
        .filter(|(name, _)| !name.contains(' '))
        .collect();
    if owned.is_empty() {
        return Ok(Owners::new());
    }
    let names = owned.iter().map(|(name, _)| name);
    let shown = ask(Command::new("dpkg-query").args(["--show", DPKG_FORMAT, "--"]).args(names))?;
    let packages: BTreeMap<&str, Package> = (shown.lines().filter_map(|line| line.split_once('\t')))
        .filter_map(|(name, fields)| Some((name, Package::parse("deb", fields)?)))
        .collect();
    Ok(owned.into_iter().filter_map(|(name, path)| Some((path.clone(), packages.get(name)?.clone()))).collect())
}

fn as_pattern(name: &str) -> String {
    ["\\", "*", "?", "["].iter().fold(name.into(), |pattern, special| pattern.replace(special, &format!("\\{special}")))
}

/// An answer does not name the file that was asked for, so this lists all the files of its package.
fn from_rpm(spellings: &Spellings) -> Result<Owners> {
    let listed = ask(Command::new("rpm").args(["--query", RPM_FORMAT, "--file"]).args(spellings.keys()))?;
    let owned = listed.lines().filter_map(|line| line.split_once('\t'));
    Ok(owned.filter_map(|(name, fields)| Some((spellings.get(name)?.into(), Package::parse("rpm", fields)?))).collect())
}

/// A tool that is not installed knows nothing.
fn ask(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } = match scratch::output_of(command.env("LC_ALL", "C")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(String::new()),
        output => output?,
    };
    // If some files have no owner, dpkg's status is 1, and RPM's is their number.
    let has_answered = status.code().is_some_and(|code| code <= 1 || stderr.is_empty());
    ensure!(has_answered, "{} ended with {status}", command.get_program().display());
    Ok(String::from_utf8_lossy(&stdout).into())
}

impl Package {
    fn parse(format: &str, line: &str) -> Option<Self> {
        let fields: Vec<String> = line.split('\t').map(String::from).collect();
        let [name, version, architecture, source] = fields.try_into().ok()?;
        let system = OS_RELEASE.iter().find_map(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let value = |key| system.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        let [distribution, release] = ["ID=", "VERSION_ID="].map(|key| value(key).trim_matches(['"', '\'']).into());
        Some(Self { format: format.into(), name, version, architecture, source, distribution, release })
    }
}
