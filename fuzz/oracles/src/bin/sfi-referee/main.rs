//! Has the processor judge code that the verifier accepts.
//!
//! Each program runs in a real domain, in a child process, with its registers pointing at canaries.
//! It has escaped if it touches one, faults on an address beyond the guard zones, or is seen to run outside.
//! Any other death of the child is a failure too, but is not called an escape.
//! One with threads, or of whose data the host has a live view, also has a [`rival`].

mod canary;
mod crash;
mod mappings;
mod rival;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use iced_x86::{Decoder, DecoderOptions};
use sfi_loader::{Access, Config, Domain, FaultKind, HostFunction, Module};
use sfi_oracles::forms::SAMPLES;
use sfi_oracles::model;
use sfi_oracles::module::{CODE, DATA, DATA_SIZE};
use sfi_oracles::program::{DATA_MIDDLE, Program};
use sfi_verifier::layout::{DOMAIN_SIZE, GUARD_ZONE};
use sfi_verifier::{Protect, VerifiedImage, verify};

use crate::canary::Canary;
use crate::rival::Rival;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 0)]
    first_seed: u64,
    /// Stop after this many programs
    #[arg(long, default_value_t = usize::MAX)]
    programs: usize,
    /// Stop after this long
    #[arg(long, default_value_t = u64::MAX)]
    seconds: u64,
    /// Run each instruction form once, in place of random programs
    #[arg(long)]
    every_form: bool,
    #[arg(long, value_enum, default_value = "processor")]
    judge: Judge,
    #[arg(long, hide = true)]
    child: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Judge {
    Processor,
    Model,
}

impl Options {
    fn program(&self, seed: u64) -> Option<Program> {
        if self.every_form {
            return SAMPLES.get(seed as usize).copied().map(Program::from_form);
        }
        Some(Program::from_seed(seed))
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.child { judge_programs(&options) } else { watch_child(&options) }
}

/// The child prints a line for each program that it survives, and this sums them up.
fn watch_child(options: &Options) -> Result<()> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .arg("--child")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
    let counter = std::thread::spawn(|| {
        let mut outcomes = BTreeMap::<_, u64>::new();
        lines.map_while(Result::ok).for_each(|line| *outcomes.entry(line).or_default() += 1);
        outcomes
    });
    let status = rival::follow(child.id() as i32).or_else(|reason| {
        eprintln!("{reason}");
        child.kill().and_then(|()| child.wait())
    })?;
    let outcomes = counter.join().expect("counting does not panic");
    for (outcome, count) in &outcomes {
        println!("{outcome}: {count}");
    }
    if !status.success() {
        let seed = options.first_seed + outcomes.values().sum::<u64>();
        let program = options.program(seed).context("the child failed after its last program")?;
        for instruction in Decoder::with_ip(64, &program.code, CODE, DecoderOptions::NONE) {
            eprintln!("{:x}: {instruction}", instruction.ip());
        }
        let (protect, threads) = (program.protect, if program.threads { " --threads" } else { "" });
        bail!("program {seed}, under --protect {protect}{threads}, stopped the judge ({status})");
    }
    Ok(())
}

fn judge_programs(options: &Options) -> Result<()> {
    rival::submit()?;
    let start = Instant::now();
    let seeds =
        (options.first_seed..).take(options.programs).take_while(|_| start.elapsed().as_secs() < options.seconds);
    for program in seeds.map_while(|seed| options.program(seed)) {
        let outcome = match (verify(program.module(), program.protect), options.judge) {
            (Err(_), _) => "rejected",
            (Ok(image), Judge::Processor) => run(image, program.is_viewed)?,
            (Ok(image), Judge::Model) => model::check(&image).map(|()| "safe").context("an escape")?,
        };
        println!("{outcome}");
    }
    Ok(())
}

fn run(image: VerifiedImage, is_viewed: bool) -> Result<&'static str> {
    let (protect, threads) = (image.protect(), image.has_threads());
    let module = Module::from_image("generated", image)?;
    let mut config = Config::new();
    config.timeout(Duration::from_millis(50)).import("host", HostFunction::new(|_, _| Ok(0)));
    let mut domain = match Domain::new(&module, &config) {
        Ok(domain) => domain,
        // On a busy machine even an empty start-up can run out of time.
        Err(error) if error.fault().is_some_and(|fault| fault.kind() == FaultKind::Timeout) => {
            return Ok("not started");
        }
        Err(error) => return Err(error.into()),
    };
    let canaries = Canary::around(domain.base(), DATA_MIDDLE as u64, protect)?;

    let start = module.function("start")?;
    let data = domain.base() + DATA;
    let _view = is_viewed.then(|| domain.memory_mut().pin(data, DATA_SIZE as usize)).transpose()?;
    let mut call = || domain.call(start, []);
    let result = match (threads, is_viewed) {
        (true, _) => rival::against(Rival::Thread, call),
        (_, true) => rival::against(Rival::View, call),
        _ => call(),
    };

    for canary in canaries.iter().filter(|_| protect == Protect::All) {
        ensure!(!canary.was_touched()?, "an escape: it touched a canary");
    }
    let Err(error) = result else {
        return Ok("returned");
    };
    let fault = error.fault().with_context(|| error.to_string())?;
    // Other kinds have an address only if the program made one up, with `ud1`.
    if let (FaultKind::WildAccess | FaultKind::StackOverflow, Some(address)) = (fault.kind(), fault.address()) {
        let guard = u64::from(GUARD_ZONE);
        let is_contained = (domain.base() - guard..domain.base() + DOMAIN_SIZE + guard).contains(&address);
        let is_permitted = protect == Protect::Writes && fault.access() == Some(Access::Read);
        ensure!(is_contained || is_permitted, "an escape: {fault}");
    }
    Ok(fault.kind().name())
}
