use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use sfi_rewriter::read::input::{Expansion, File};
use sfi_rewriter::{Policy, link, output, rewrite_files};

/// Inserts software fault isolation guards into an x86-64 object, static archive or shared object
#[derive(Parser)]
#[command(name = "sfi-rewrite", version, after_help = EXAMPLES)]
struct Arguments {
    /// An object (lib.o), archive (libz.a) or shared object (libz.so.1)
    input: PathBuf,
    /// Where to write [default: lib.sfi.o, libz.sfi.a or libz.sfi.so.1, beside the input]
    #[arg(short, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    policy: Policy,
}

const EXAMPLES: &str = "Examples:
  sfi-rewrite app.o
  sfi-rewrite /usr/lib/x86_64-linux-gnu/libz.a -o libz.sfi.a
  sfi-rewrite vendor/libshape.so
  sfi-rewrite --mode match decoder.o";

/// glibc's allocator gives memory back between objects, and takes page faults to get it again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    output::run_tool("sfi-rewrite", || run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<()> {
    let destination = arguments.output.unwrap_or_else(|| default_output(&arguments.input));
    let input = File::read(&arguments.input)?;
    // A linker script means what it would to the C compiler, if there is one.
    let search = if input.may_be_script() { link::search_path().unwrap_or_default() } else { Default::default() };
    let Expansion { files, sources } = input.expand(&search)?;
    output::ensure_distinct(&destination, &sources)?;
    output::progress::show();
    output::write_atomically(&destination, &rewrite_files(&files, arguments.policy)?)
}

fn default_output(input: &Path) -> PathBuf {
    if let Some((stem, version)) = input.file_name().and_then(|name| name.to_str()?.split_once(".so.")) {
        return input.with_file_name(format!("{stem}.sfi.so.{version}"));
    }
    input.with_extension("").with_added_extension("sfi").with_added_extension(input.extension().unwrap_or_default())
}
