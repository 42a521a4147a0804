//! Finds and runs the tools, and tells Cargo what they read.

use std::path::Path;
use std::process::Command;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// This crate is installed in `share/sfi/crates/sfi-build`. A copy of it relies on `PATH`.
pub fn find(tool: &str) -> Result<Command, String> {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../../bin").join(tool);
    let program = if installed.with_file_name("sfi-config").is_file() { installed } else { tool.into() };
    let version = run(Command::new(&program).arg("--version"))
        .map_err(|error| format!("{error}; install the sfi wheel, and put its tools in PATH"))?;
    // Stubs are written for the crates of their own release.
    if version.split_whitespace().last() != Some(VERSION) {
        return Err(format!("found {}, but these crates are {VERSION}; see `sfi-config --crates`", version.trim()));
    }
    Ok(Command::new(program))
}

/// Has Cargo run the build script again when a file that the tool read has changed.
pub fn run_and_watch(tool: &mut Command, output: &Path) -> Result<(), String> {
    let depfile = output.with_added_extension("d");
    run(tool.arg("--depfile").arg(&depfile))?;
    let rule = std::fs::read_to_string(&depfile).map_err(|error| format!("{}: {error}", depfile.display()))?;
    // What the build script itself wrote is always newer than the script's start.
    let is_generated = |source: &String| output.parent().is_some_and(|folder| Path::new(source).starts_with(folder));
    for source in prerequisites(&rule).iter().filter(|source| !is_generated(source)) {
        println!("cargo::rerun-if-changed={source}");
    }
    Ok(())
}

/// Returns what it printed.
pub fn run(command: &mut Command) -> Result<String, String> {
    let output =
        command.output().map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?;
    let said = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(said.trim_end().into());
    }
    for warning in said.lines().filter(|line| line.starts_with("sfi-link: warning: ")) {
        println!("cargo::warning={warning}");
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Of the first rule in a depfile.
fn prerequisites(rule: &str) -> Vec<String> {
    let rule = rule.replace("\\\n", " ").replace("$$", "$");
    let mut letters = rule.lines().next().unwrap_or_default().chars();
    let (mut words, mut word) = (Vec::new(), String::new());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => word.extend(letters.next()),
            ' ' => words.push(std::mem::take(&mut word)),
            _ => word.push(letter),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).skip(1).collect()
}
