use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgGroup, Command};
use sfi_rewriter::output;

/// The option, its place under the prefix, and its help.
const PLACES: [(&str, &str, &str); 5] = [
    ("prefix", "", "The folder that holds bin, include, lib and share"),
    ("pkg-config-dir", "lib/pkgconfig", "For PKG_CONFIG_PATH"),
    ("cmake-dir", "lib/cmake/sfi", "For sfi_DIR, which CMake needs only if the tools are not in PATH"),
    ("makefile", "share/sfi/sfi.mk", "The rules for GNU Make, with spaces escaped for its `include`"),
    ("crates", "share/sfi/crates", "The Rust crates that a host needs"),
];

const EXAMPLES: &str = r#"Examples:
  export PKG_CONFIG_PATH="$(sfi-config --pkg-config-dir)"
  include $(shell sfi-config --makefile)                      (in a Makefile)
  cargo add --path "$(sfi-config --crates)/sfi-tainted""#;

fn main() -> ExitCode {
    let matches = Command::new("sfi-config")
        .about("Says where this installation keeps what a host's build needs")
        .version(env!("CARGO_PKG_VERSION"))
        .after_help(EXAMPLES)
        .arg_required_else_help(true)
        .args(PLACES.map(|(name, _, help)| Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)))
        .group(ArgGroup::new("place").args(PLACES.map(|(name, ..)| name)))
        .get_matches();
    let mut asked = PLACES.into_iter().filter(|(name, ..)| matches.get_flag(name));
    output::run_tool("sfi-config", || asked.try_for_each(|(name, place, _)| print(place, name == "makefile")))
}

fn print(place: &str, is_for_make: bool) -> Result<()> {
    let program = std::env::current_exe().context("cannot find the running program")?;
    let prefix = program.ancestors().nth(2).context("this program is not in an installation")?;
    let path: PathBuf = prefix.join(place).components().collect();
    ensure!(path.exists(), "{} does not exist; install the wheel, and do not copy its tools elsewhere", path.display());
    let mut line = Vec::new();
    for byte in path.into_os_string().into_vec() {
        line.extend((is_for_make && byte == b' ').then_some(b'\\'));
        line.push(byte);
    }
    line.push(b'\n');
    output::print(&line)
}
