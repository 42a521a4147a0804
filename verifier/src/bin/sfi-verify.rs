//! `sfi-verify`: says whether a module stays inside its fault domain.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use serde_json::{Value, json};
use sfi_verifier::limits::MAX_VIOLATIONS;
use sfi_verifier::{Protect, Rejection, VerifiedImage, Violation, escape, read_module, verify};

/// The version of the `--json` output.
const JSON_VERSION: u32 = 1;

const AFTER_HELP: &str = "\
Examples:
  sfi-verify z.sfi
  sfi-verify z.sfi --protect writes --json

Exit status: 0 accepted, 1 rejected, 2 not a module.";

/// Checks that a module stays inside its fault domain.
#[derive(Parser)]
#[command(name = "sfi-verify", version, after_help = AFTER_HELP)]
struct Options {
    /// The module, as made by sfi-link
    module: PathBuf,
    /// The weakest protection to accept
    #[arg(long, value_enum, default_value_t)]
    protect: Protect,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

enum Verdict {
    Accepted(Box<VerifiedImage>),
    Rejected(Vec<Violation>),
    NotAModule(String),
}

fn main() -> ExitCode {
    let options = Options::parse();
    let verdict = match read_module(&options.module).map(|bytes| verify(bytes, options.protect)) {
        Ok(Ok(image)) => Verdict::Accepted(Box::new(image)),
        Ok(Err(Rejection::Violations(violations))) => Verdict::Rejected(violations),
        Ok(Err(rejection)) => Verdict::NotAModule(rejection.to_string()),
        Err(error) => Verdict::NotAModule(error.to_string()),
    };
    let file = escape(options.module.as_os_str().as_bytes());
    // The exit status carries the verdict even if the output is closed.
    let _ =
        if options.json { writeln!(io::stdout(), "{:#}", to_json(&file, &verdict)) } else { print(&file, &verdict) };
    ExitCode::from(match verdict {
        Verdict::Accepted(_) => 0,
        Verdict::Rejected(_) => 1,
        Verdict::NotAModule(_) => 2,
    })
}

fn print(file: &str, verdict: &Verdict) -> io::Result<()> {
    let mut out = io::stdout().lock();
    match verdict {
        Verdict::Accepted(image) => writeln!(
            out,
            "{file}: accepted: a {} with {} bytes of code, --protect {}{} (it claims --mode {})",
            image.kind(),
            image.code().memory_size,
            image.protect(),
            if image.has_threads() { " --threads" } else { "" },
            image.mode(),
        ),
        Verdict::Rejected(violations) => {
            for violation in violations {
                writeln!(out, "{file}: {violation}")?;
            }
            match violations.len() {
                1 => writeln!(out, "{file}: rejected: 1 violation"),
                MAX_VIOLATIONS => writeln!(out, "{file}: rejected: stopped after {MAX_VIOLATIONS} violations"),
                count => writeln!(out, "{file}: rejected: {count} violations"),
            }
        }
        Verdict::NotAModule(cause) => writeln!(io::stderr(), "sfi-verify: {file}: {cause}"),
    }
}

fn to_json(file: &str, verdict: &Verdict) -> Value {
    let mut value = match verdict {
        Verdict::Accepted(image) => json!({
            "verdict": "accepted",
            "violations": [],
            "protect": image.protect().to_string(),
            "threads": image.has_threads(),
            "format_version": image.format_version(),
            "heeds_stack_limit": image.heeds_stack_limit() && !image.has_threads(),
            "returns_on_host_stack": image.returns_on_host_stack() && image.has_threads(),
            "claimed_mode": image.mode().to_string(),
            "kind": image.kind().to_string(),
            "code_size": image.code().memory_size,
            "exports": image.exports().iter().map(|export| escape(&export.name)).collect::<Value>(),
            "imports": image.imports().iter().map(escape).collect::<Value>(),
        }),
        Verdict::Rejected(violations) => json!({
            "verdict": "rejected",
            "violations": violations.iter().map(violation_to_json).collect::<Value>(),
            "truncated": violations.len() == MAX_VIOLATIONS,
        }),
        Verdict::NotAModule(cause) => {
            json!({ "verdict": "not-a-module", "violations": [], "cause": cause })
        }
    };
    value["version"] = JSON_VERSION.into();
    value["file"] = file.into();
    value
}

fn violation_to_json(violation: &Violation) -> Value {
    json!({
        "rule": violation.rule.name(),
        "message": violation.message,
        "address": violation.address,
        "symbol": violation.symbol,
        "disassembly": violation.disassembly,
    })
}
