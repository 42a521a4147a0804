//! Rewrites all the inputs of a link, through the cache where they are libraries.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache, elf};
use rayon::prelude::*;

use super::cache::Cache;
use super::linker::{Linker, Operand};
use super::summary::{self, Rank, Summary};
use super::{Unit, jobs};
use crate::files;
use crate::guard::callees::Callees;
use crate::passes::Surroundings;
use crate::policy::Policy;
use crate::read::needs::{self, Needs};

/// Each list has an entry for each unit.
pub struct Rewriter<'a> {
    pub units: &'a [Unit],
    pub summaries: &'a [(Summary, Rank)],
    pub callees: &'a [Callees],
    pub policy: Policy,
    pub cache: &'a Cache,
}

impl Rewriter<'_> {
    /// A shared object may turn out to need something of every function. It is sure to be linked, so that is added to
    /// `needs` at once, and the libraries that are still to come are rewritten only with it.
    pub fn operands(&self, needs: &mut Needs, linker: &Linker) -> Result<Vec<Operand>> {
        let sizes: Vec<usize> = self.units.iter().map(|unit| unit.file.bytes.len()).collect();
        let (asked, cached) = loop {
            let asked = summary::needs_of_each(self.summaries, needs);
            let known = everywhere(needs);
            let found = known.map(AtomicBool::new);
            let so_far = || found.each_ref().map(|is_needed| is_needed.load(Relaxed));
            let cached = jobs::map(&sizes, |index| {
                let unit = Some(&self.units[index]).filter(|unit| unit.is_library() && so_far() == known)?;
                let around = self.surroundings(index, &asked);
                let path = self.cache.get_or_make(&unit.file, "", self.policy, &around, || self.rewrite(unit, &around));
                if let Some(own) = path.as_deref().ok().filter(|_| unit.file.is_shared_object()).and_then(needs_in) {
                    found.iter().zip(everywhere(&own)).for_each(|(all, own)| _ = all.fetch_or(own, Relaxed));
                }
                Some(path)
            });
            [needs.r11_everywhere, needs.flags_everywhere] = so_far();
            if so_far() == known {
                break (asked, cached);
            }
        };
        let operand = |(index, cached): (usize, Option<Result<PathBuf>>)| {
            let unit = &self.units[index];
            let stage =
                || linker.stage(index, &unit.file.path, &self.rewrite(unit, &self.surroundings(index, &asked))?);
            let (path, original) = (cached.unwrap_or_else(stage)?, unit.file.path.clone());
            Ok(Operand { path, original, is_whole: unit.is_whole, is_glibc: unit.is_glibc() })
        };
        // Collected twice, so that the first error in order is the one reported.
        cached.into_par_iter().enumerate().map(operand).collect::<Vec<_>>().into_iter().collect()
    }

    fn surroundings(&self, index: usize, asked: &[Needs]) -> Surroundings {
        let (asked, callees) = (asked[index].clone(), self.callees[index].clone());
        Surroundings { asked, callees, is_final: true, provenance: Vec::new() }
    }

    fn rewrite(&self, unit: &Unit, around: &Surroundings) -> Result<Vec<u8>> {
        files::rewrite(std::slice::from_ref(&unit.file), self.policy, around)
    }
}

fn everywhere(needs: &Needs) -> [bool; 2] {
    [needs.r11_everywhere, needs.flags_everywhere]
}

/// Reads no more of a rewritten object than that. What it misses, the linker's output shows.
fn needs_in(path: &Path) -> Option<Needs> {
    let file = &ReadCache::new(std::fs::File::open(path).ok()?);
    let sections = elf::FileHeader64::<LE>::parse(file).ok()?.sections(LE, file).ok()?;
    let records = sections.section_by_name(LE, needs::SECTION.as_bytes())?.1.data(LE, file).ok()?;
    let mut needs = Needs::default();
    needs.add_records(records, |_| false);
    Some(needs)
}
