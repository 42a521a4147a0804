//! The steps that rewrite one object.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use sfi_verifier::Mode;
use sfi_verifier::layout::FORMAT_VERSION;

use crate::analyse::anchors::Anchors;
use crate::analyse::{Analysis, liveness};
use crate::elf::Object;
use crate::guard::callees::{Callee, Callees};
use crate::guard::{guard, inline};
use crate::layout::{LaidOut, OffsetMaps, lay_out};
use crate::lift::{self, split};
use crate::policy::Policy;
use crate::read::frames::Frames;
use crate::read::needs::Needs;
use crate::read::{self, prune, stamp};
use crate::write::stamp::stamp_and_write;
use crate::write::{debug, exact, image_table, inlined_calls, join, kept, needs, relink, report, roots, unwind};

/// A shared object is one object with thousands of sections. An archive's members keep the threads busy as it is.
const SECTIONS_PER_JOB: usize = 64;

/// What a link tells of the other objects.
#[derive(Debug, Default)]
pub struct Surroundings {
    /// What they need of this one's functions.
    pub asked: Needs,
    pub callees: Callees,
    /// The result goes straight to the linker, so it need not carry its original.
    pub is_final: bool,
    /// The records of the files that are being rewritten, for a later link to find.
    pub provenance: Vec<u8>,
}

pub fn rewrite_object<'data>(bytes: &'data [u8], policy: Policy, around: &Surroundings) -> Result<Cow<'data, [u8]>> {
    let object = read::any_object(bytes)?;
    let Some(format) = stamp::format_of(&object, policy)? else {
        return Ok(run(object, bytes, policy, around)?.into());
    };
    // These would gain from being rewritten again. One that another tool has changed since is linked as it is.
    if (format < FORMAT_VERSION || around.callees.concern(&object))
        && let Some(original) = stamp::original(&object).filter(|_| stamp::is_intact(bytes))
    {
        return Ok(run(read::any_object(original)?, original, policy, around)?.into());
    }
    let Some(name) = around.asked.first_concerning(&object) else { return Ok(bytes.into()) };
    let again = || -> Result<Vec<u8>> {
        let original = stamp::original(&object).context("it does not hold its original")?;
        ensure!(stamp::is_intact(bytes), "it has changed since it was rewritten");
        run(read::any_object(original)?, original, policy, around)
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
    lift::tables::separate(&mut object, &mut program);
    let (liveness, unconventional) = liveness::analyse(&object, &program, asked);
    let anchors = (policy.mode == Mode::Match).then(|| Anchors::find(&program, policy.protect));
    let analysis = Analysis { program: &program, liveness: &liveness, anchors: anchors.as_ref(), policy };
    let shortcuts = inline::plan(&mut object, analysis, &around.callees);
    let sections = program.sections.par_iter().with_min_len(SECTIONS_PER_JOB);
    // Collected twice, so that the first error in order is the one reported.
    let results: Vec<Result<_>> =
        sections.map(|section| lay_out(guard(&object, analysis, &shortcuts, section)?)).collect();
    let (laid_out, maps): (Vec<LaidOut>, Vec<_>) = results.into_iter().collect::<Result<_>>()?;
    let maps: OffsetMaps = program.sections.iter().map(|section| section.id).zip(maps).collect();

    // These read the original code and symbols, so they run before either is replaced.
    let needs = needs::find(&object, &program, unconventional);
    let report = report::describe(&object, &program, &laid_out, &maps);
    let inlined = inlined_calls::describe(&object, &program, &shortcuts, &maps)?;
    debug::rewrite(&mut object, &maps, policy.threads).context("debug information")?;
    let copies = kept::copy_sections(&mut object, &program);
    exact::attach(&mut object, &program, &liveness, &maps);
    drop((liveness, anchors, shortcuts));
    let targets = image_table::targets(&object, &program, &maps);
    program.drop_nodes();

    // Now everything that refers to code follows it.
    let cold = relink::install(&mut object, &program, laid_out, &maps, &copies);
    unwind::rewrite(&mut object, &frames, &maps, &cold)?;
    relink::allow_run_time_relocation(&mut object)?;

    let joined = join::Plan::new(&object)?;
    kept::add_forwarding_tables(&mut object, &copies, &maps);
    drop(maps);
    image_table::add_table(&mut object, targets, &joined);
    inlined.into_iter().for_each(|unit| unit.attach(&mut object));
    report.attach(&mut object, &joined);
    needs::attach(&mut object, &needs);
    joined.apply(&mut object)?;
    roots::attach(&mut object);
    relink::label_symbols(&mut object);
    stamp_and_write(object, Some(bytes).filter(|_| !around.is_final), &around.provenance, policy)
}
