//! Runs a program, which is a module or an installed executable, in a fault domain.

#![forbid(unsafe_code)]

mod program;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use sfi_loader::{Config, Domain, Error, FaultKind, Grant, Protect};

use program::Failure;

const TIMED_OUT: u8 = 124;
const OWN_FAILURE: u8 = 125;

/// Run a program in a fault domain, with standard input, output and error and nothing else
#[derive(Parser)]
#[command(
    name = "sfi-run",
    version,
    after_help = "The exit status is the program's; or 128 plus the signal's number after a fault, \
                  124 after a time limit, and 125 if the program could not be run.\n\n\
                  Examples:\n  \
                  sfi-run --system --dir . pdftotext a.pdf -\n  \
                  sfi-run app.sfi --verbose\n  \
                  sfi-run --timeout 5 --dir data:ro app.sfi data/input.txt\n  \
                  sfi-run --trace app.sfi"
)]
struct Options {
    /// The weakest protection to accept
    #[arg(long, default_value_t)]
    protect: Protect,
    /// Stop the program after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Limit its data and heap, in bytes or with K, M or G
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "4G")]
    memory: u64,
    /// Limit its threads, if it was built with --threads
    #[arg(long, value_name = "COUNT", default_value = "256")]
    max_threads: NonZeroUsize,
    /// Grant a directory, under another name with `::NAME`, and read-only with `:ro`
    #[arg(long, value_name = "PATH[::NAME][:ro]")]
    dir: Vec<OsString>,
    /// Grant one file likewise
    #[arg(long, value_name = "PATH[::NAME][:ro]")]
    file: Vec<OsString>,
    /// Grant the distribution's public data, such as /usr/share and /etc/fonts, read-only
    #[arg(long)]
    system: bool,
    /// Set an environment variable
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Link in a library, or a folder of them, for the executable's dlopen
    #[arg(long = "plugin", value_name = "PATH")]
    plugins: Vec<OsString>,
    /// Leave out a library that the executable needs, and that this run will not call
    #[arg(long, value_name = "LIBRARY")]
    without: Vec<OsString>,
    /// Put the domain at a random address, and not at 0, where loads are quicker and addresses are predictable
    #[arg(long)]
    anywhere: bool,
    /// Put the domain at address 0, which is the default
    #[arg(long, conflicts_with = "anywhere")]
    at_address_zero: bool,
    /// Show each system call on standard error, with the reason for a refusal
    #[arg(long)]
    trace: bool,
    /// Add what the program ran to this profile, for `sfi-link --profile`; it must be linked with --instrument
    #[arg(long, value_name = "FILE")]
    profile_out: Option<OsString>,
    /// A module, or an executable by its path or name, then its arguments
    #[arg(required = true, trailing_var_arg = true, value_names = ["PROGRAM", "ARG"])]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let limit = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.filter(|limit| !limit.is_zero()).ok_or("expected a positive number of seconds")
}

fn size(text: &str) -> Result<u64, &'static str> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(1),
        "K" | "KB" | "KIB" => Some(1 << 10),
        "M" | "MB" | "MIB" => Some(1 << 20),
        "G" | "GB" | "GIB" => Some(1 << 30),
        _ => None,
    };
    let size = scale.and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale));
    size.ok_or("expected a size such as 64M")
}

fn with_grant(path: &OsString) -> (&OsStr, Grant) {
    match path.as_bytes().strip_suffix(b":ro") {
        Some(path) => (OsStr::from_bytes(path), Grant::ReadOnly),
        // Python's grants are written so. A name may really end like that.
        None => match path.as_bytes().strip_suffix(b":rw").filter(|_| !Path::new(path).exists()) {
            Some(path) => (OsStr::from_bytes(path), Grant::Writable),
            None => (path, Grant::Writable),
        },
    }
}

/// Splits `PATH::NAME`, unless a file is really named so.
fn with_name(text: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let at = text.as_bytes().windows(2).rposition(|pair| pair == b"::").filter(|_| !Path::new(text).exists())?;
    Some((OsStr::from_bytes(&text.as_bytes()[..at]), OsStr::from_bytes(&text.as_bytes()[at + 2..])))
}

/// One write, so that the line stays whole; and no panic if standard error is closed.
fn say(line: String) {
    let _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

fn run(options: &Options) -> Result<u8, Failure> {
    let mut config = Config::new();
    // The process has one domain, which may have half of its mappings.
    config.standard_streams().memory_limit(options.memory).mapping_limit(32 << 10);
    config.thread_limit(options.max_threads.get()).trust_signal_handlers();
    if let Some(limit) = options.timeout {
        config.timeout(limit);
    }
    for (path, grant) in options.dir.iter().map(with_grant) {
        match with_name(path) {
            Some((path, name)) => config.directory_as(path, name, grant)?,
            None => config.directory(path, grant)?,
        };
    }
    for (path, grant) in options.file.iter().map(with_grant) {
        match with_name(path) {
            Some((path, name)) => config.file_as(path, name, grant)?,
            None => config.file(path, grant)?,
        };
    }
    if options.system {
        config.system()?;
    }
    for setting in options.env.iter().map(|setting| setting.as_bytes()) {
        let equals = setting
            .iter()
            .position(|&byte| byte == b'=')
            .ok_or_else(|| Error::Invalid(format!("--env {}: expected K=V", sfi_verifier::escape(setting))))?;
        config.env(&setting[..equals], &setting[equals + 1..])?;
    }
    for argument in &options.command {
        config.argument(argument.as_bytes());
    }
    if !options.anywhere {
        config.at_address_zero();
    }
    if options.trace {
        config.trace(|trace| {
            say(format!("sfi-run: {trace}"));
            Ok(())
        });
    }
    let for_link = [("--plugin", &options.plugins[..]), ("--without", &options.without)];
    let module = program::open(&options.command[0], &for_link, options.protect)?;
    let ending = Domain::run_program(&module, &config, options.profile_out.as_ref().map(Path::new))?;
    if ending.status != 0 && !options.trace {
        ending.refusals.iter().for_each(|line| say(format!("sfi-run: refused earlier: {line}")));
    }
    Ok(ending.status)
}

fn main() -> ExitCode {
    let options = match Options::try_parse() {
        Ok(options) => options,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { OWN_FAILURE.into() } else { ExitCode::SUCCESS };
        }
    };
    ExitCode::from(match run(&options) {
        Ok(status) => status,
        Err(Failure::Link) => OWN_FAILURE,
        Err(Failure::Loader(Error::Fault(fault))) => {
            let signal = fault.signal();
            // A reader that has had enough is no news, and shells do not report it either.
            if !(fault.kind() == FaultKind::Signal && signal == Some(libc::SIGPIPE)) {
                say(format!("sfi-run: {fault:#}"));
            }
            signal.map_or(TIMED_OUT, |signal| 128 + signal as u8)
        }
        Err(Failure::Loader(error)) => {
            say(format!("sfi-run: {error}"));
            OWN_FAILURE
        }
    })
}
