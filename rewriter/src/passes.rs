//! The steps that rewrite one object.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use sfi_verifier::Mode;
use sfi_verifier::layout::FORMAT_VERSION;

use crate::anchors::Anchors;
use crate::callees::{Callee, Callees};
use crate::elf::Object;
use crate::guard::{Guarded, guard};
use crate::inline::{self, Analysis};
use crate::needs::Needs;
use crate::offsets::OffsetMaps;
use crate::policy::{self, Policy};
use crate::unwind::Frames;
use crate::{debug, exact, kept, lift, liveness, prune, relink, report, roots, shared, split};

/// A shared object is one object with thousands of sections. An archive's members keep the threads busy as it is.
const SECTIONS_PER_JOB: usize = 64;

/// What a link tells of the other objects.
#[derive(Debug, Default)]
pub struct Surroundings {
    /// What they need of this one's functions.
    pub asked: Needs,
    pub callees: Callees,
}

pub fn rewrite_object<'data>(bytes: &'data [u8], policy: Policy, around: &Surroundings) -> Result<Cow<'data, [u8]>> {
    let object = shared::read_any(bytes)?;
    let Some(format) = policy.format_of(&object)? else { return Ok(run(object, bytes, policy, around)?.into()) };
    // These would gain from being rewritten again. One that another tool has changed since is linked as it is.
    if (format < FORMAT_VERSION || around.callees.concern(&object))
        && let Some(original) = policy::original(&object).filter(|_| policy::is_intact(bytes))
    {
        return Ok(run(shared::read_any(original)?, original, policy, around)?.into());
    }
    let Some(name) = around.asked.first_concerning(&object) else { return Ok(bytes.into()) };
    let again = || -> Result<Vec<u8>> {
        let original = policy::original(&object).context("it does not hold its original")?;
        ensure!(policy::is_intact(bytes), "it has changed since it was rewritten");
        run(shared::read_any(original)?, original, policy, around)
    };
    let context =
        || format!("another object's use of {name} needs this one rewritten again; link its original instead");
    Ok(again().with_context(context)?.into())
}

/// The object's functions that others could inline.
pub fn offers(mut object: Object, policy: Policy) -> Result<Vec<(Vec<u8>, Callee)>> {
    if !inline::may_have_offers(&object) {
        return Ok(Vec::new());
    }
    let (frames, asked) = (Frames::read(&object)?, Needs::default());
    let program = lift::lift(&mut object, &frames, &asked)?;
    let (liveness, _) = liveness::analyse(&object, &program, &asked);
    let anchors = (policy.mode == Mode::Match).then(|| Anchors::find(&program, policy.protect));
    Ok(inline::offers(&object, Analysis { program: &program, liveness: &liveness, anchors: anchors.as_ref(), policy }))
}

fn run<'data>(mut object: Object<'data>, bytes: &'data [u8], policy: Policy, around: &Surroundings) -> Result<Vec<u8>> {
    let asked = &around.asked;
    // Drop what would describe the old code wrongly, or let a linker compile it again.
    prune::drop_stale_sections(&mut object);

    // Unwind tables come first, as only they know of landing pads.
    let mut frames = Frames::read(&object)?;
    let mut program = lift::lift(&mut object, &frames, asked)?;
    // Only lifted code shows where it can be cut, and all that follows wants the pieces.
    if split::by_function(&mut object, &program, &frames) {
        // Nodes are most of the rewriter's memory, and the new ones can use it again.
        drop(program);
        frames = Frames::read(&object)?;
        program = lift::lift(&mut object, &frames, asked)?;
    }
    let (liveness, unconventional) = liveness::analyse(&object, &program, asked);
    let anchors = (policy.mode == Mode::Match).then(|| Anchors::find(&program, policy.protect));
    let analysis = Analysis { program: &program, liveness: &liveness, anchors: anchors.as_ref(), policy };
    let shortcuts = inline::plan(&mut object, analysis, &around.callees);
    // Collected twice, so that the first error in order is the one reported.
    let guarded: Vec<Result<Guarded>> = (program.sections.par_iter().with_min_len(SECTIONS_PER_JOB))
        .map(|section| guard(&object, &program, &liveness, anchors.as_ref(), &shortcuts, section, policy))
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
    let inlined = inline::describe(&object, &program, &shortcuts, &maps)?;
    debug::rewrite(&mut object, &maps, policy.threads).context("debug information")?;
    let copies = kept::copy_sections(&mut object, &program);

    // Now everything that refers to code follows it.
    let cold = relink::install(&mut object, &program, guarded, &maps, &copies);
    frames.rewrite(&mut object, &maps, &cold)?;
    relink::allow_run_time_relocation(&mut object)?;

    kept::add_forwarding_tables(&mut object, &program, &copies, &maps);
    exact::attach(&mut object, &program, &liveness, &maps);
    inlined.into_iter().for_each(|unit| unit.attach(&mut object));
    report.attach(&mut object);
    needs.attach(&mut object);
    roots::attach(&mut object);
    shared::label_symbols(&mut object);
    policy.stamp_and_write(object, bytes)
}
