use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use indicatif::HumanBytes;
use sfi_rewriter::link::cache::Store;
use sfi_rewriter::output;

/// Shows, trims or clears the cache of sfi-link and of Python's sfi.load
///
/// The cache is $SFI_CACHE_DIR, or else $XDG_CACHE_HOME/sfi or ~/.cache/sfi. Its limit is $SFI_CACHE_SIZE, or else 1G.
/// What a running build is using stays.
#[derive(Parser)]
#[command(name = "sfi-cache", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Say where it is and how large (the default)
    Show,
    /// Remove what has gone unused the longest, until the rest fits the limit
    Trim,
    /// Remove everything
    Clear,
}

const EXAMPLES: &str = "Examples:
  sfi-cache
  sfi-cache clear
  SFI_CACHE_SIZE=200M sfi-cache trim";

fn main() -> ExitCode {
    output::run_tool("sfi-cache", || run(Arguments::parse().action.unwrap_or(Action::Show)))
}

fn run(action: Action) -> Result<()> {
    let store = Store::find()?;
    match action {
        Action::Show => show(&store),
        Action::Trim => store.shrink_to(store.limit),
        Action::Clear => store.shrink_to(0),
    }
}

fn show(store: &Store) -> Result<()> {
    let entries = store.entries();
    let report = format!(
        "folder   {}\nentries  {}\nsize     {}\nlimit    {}\n",
        sfi_verifier::escape(store.directory.as_os_str().as_encoded_bytes()),
        entries.len(),
        HumanBytes(entries.iter().map(|entry| entry.size).sum()),
        HumanBytes(store.limit)
    );
    output::print(report.as_bytes())
}
