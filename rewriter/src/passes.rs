//! The steps that rewrite one object.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use sfi_verifier::Mode;
use sfi_verifier::layout::FORMAT_VERSION;

use crate::anchors::Anchors;
use crate::elf::Object;
use crate::guard::{Guarded, guard};
use crate::needs::Needs;
use crate::offsets::OffsetMaps;
use crate::policy::{self, Policy};
use crate::unwind::Frames;
use crate::{debug, kept, lift, liveness, prune, relink, report, shared};

/// A shared object is one object with thousands of sections. An archive's members keep the threads busy as it is.
const SECTIONS_PER_JOB: usize = 64;

/// `asked` is what other objects need of this one's functions.
pub fn rewrite_object<'data>(bytes: &'data [u8], policy: Policy, asked: &Needs) -> Result<Cow<'data, [u8]>> {
    let object = shared::read_any(bytes)?;
    let Some(format) = policy.format_of(&object)? else { return Ok(run(object, bytes, policy, asked)?.into()) };
    // One of an older format that another tool has changed since is linked as it is.
    if format < FORMAT_VERSION
        && let Some(original) = policy::original(&object).filter(|_| policy::is_intact(bytes))
    {
        return Ok(run(shared::read_any(original)?, original, policy, asked)?.into());
    }
    let Some(name) = asked.first_concerning(&object) else { return Ok(bytes.into()) };
    let again = || -> Result<Vec<u8>> {
        let original = policy::original(&object).context("it does not hold its original")?;
        ensure!(policy::is_intact(bytes), "it has changed since it was rewritten");
        run(shared::read_any(original)?, original, policy, asked)
    };
    let context =
        || format!("another object's use of {name} needs this one rewritten again; link its original instead");
    Ok(again().with_context(context)?.into())
}

fn run<'data>(mut object: Object<'data>, bytes: &'data [u8], policy: Policy, asked: &Needs) -> Result<Vec<u8>> {
    // Drop what would describe the old code wrongly, or let a linker compile it again.
    prune::drop_stale_sections(&mut object);

    // Unwind tables come first, as only they know of landing pads.
    let frames = Frames::read(&object)?;
    let program = lift::lift(&mut object, &frames, asked)?;
    let (liveness, unconventional) = liveness::analyse(&object, &program, asked);
    let anchors = (policy.mode == Mode::Match).then(|| Anchors::find(&program, policy.protect));
    // Collected twice, so that the first error in order is the one reported.
    let guarded: Vec<Result<Guarded>> = (program.sections.par_iter().with_min_len(SECTIONS_PER_JOB))
        .map(|section| guard(&object, &program, &liveness, anchors.as_ref(), section, policy))
        .collect();
    let mut guarded: Vec<Guarded> = guarded.into_iter().collect::<Result<_>>()?;
    let maps: OffsetMaps = program
        .sections
        .iter()
        .zip(&mut guarded)
        .map(|(section, it)| (section.id, std::mem::take(&mut it.map)))
        .collect();

    // These read the original code and symbols, so they run before either is replaced.
    let needs = Needs::of(&object, &program, unconventional);
    let report = report::describe(&object, &program, &guarded, &maps);
    debug::rewrite(&mut object, &maps, policy.threads).context("debug information")?;
    let copies = kept::copy_sections(&mut object, &program);

    // Now everything that refers to code follows it.
    let cold = relink::install(&mut object, &program, guarded, &maps, &copies);
    frames.rewrite(&mut object, &maps, &cold)?;
    relink::allow_run_time_relocation(&mut object)?;

    kept::add_forwarding_tables(&mut object, &program, &copies, &maps);
    report.attach(&mut object);
    needs.attach(&mut object);
    shared::label_symbols(&mut object);
    policy.stamp_and_write(object, bytes)
}
