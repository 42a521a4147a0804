use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use sfi_rewriter::link::embed;
use sfi_rewriter::output;
use sfi_rewriter::read::input::File;
use sfi_verifier::Protect;

/// Writes NAME_module.o and NAME_module.h, with which a C or C++ host carries a module in its own executable
#[derive(Parser)]
#[command(name = "sfi-embed", version, after_help = EXAMPLES)]
struct Arguments {
    /// The module
    #[arg(value_name = "M.sfi")]
    module: PathBuf,
    /// The folder to write to
    #[arg(short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// The prefix of the files and symbols [default: the module's file name]
    #[arg(long)]
    name: Option<String>,
}

const EXAMPLES: &str = "Examples:
  sfi-embed z.sfi
  cc host.c z_module.o $(pkg-config --cflags --libs sfi)      (host.c calls z_module_open)";

fn main() -> ExitCode {
    output::run_tool("sfi-embed", || run(Arguments::parse()))
}

fn run(Arguments { module, output: folder, name }: Arguments) -> Result<()> {
    let name =
        name.unwrap_or_else(|| module.file_stem().unwrap_or_default().to_string_lossy().replace(['-', '.'], "_"));
    let is_identifier = name.starts_with(|letter: char| !letter.is_ascii_digit())
        && name.bytes().all(|letter| letter.is_ascii_alphanumeric() || letter == b'_');
    ensure!(is_identifier, "`{name}` is not a C identifier; give one with --name");

    // The weakest policy, as the host states its own.
    let bytes = File::read(&module)?.bytes.into();
    let verified = sfi_verifier::verify(bytes, Protect::Writes).with_context(|| module.display().to_string())?;

    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (extension, bytes) in [("h", embed::header(&name).into_bytes()), ("o", embed::object(&name, verified.bytes())?)]
    {
        let path = folder.join(format!("{name}_module.{extension}"));
        output::ensure_distinct(&path, std::slice::from_ref(&module))?;
        output::write_atomically(&path, &bytes)?;
    }
    Ok(())
}
