//! Rewrites whole files, an object at a time.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use crate::elf::{BITCODE_ADVICE, SHARED_MEMBER};
use crate::output::progress;
use crate::passes::{Surroundings, rewrite_object};
use crate::policy::Policy;
use crate::read::input::{File, Member, pack};
use crate::read::shared_object;

pub fn rewrite(files: &[File], policy: Policy, around: &Surroundings) -> Result<Vec<u8>> {
    if let Some(file) = files.iter().find(|file| files.len() > 1 && file.is_shared_object()) {
        bail!(
            "a linker script names {} among other files; rewrite each, or give sfi-link the script",
            file.path.display()
        );
    }
    let mut members = Vec::new();
    for file in files {
        members.extend(file.members()?);
    }
    progress::expect(members.len());
    let rewrite = |member| rewrite_member(member, policy, around);
    // Collected twice, so that the first error in order is the one reported.
    let rewritten: Vec<Result<_>> = members.par_iter().with_max_len(1).map(rewrite).collect();
    pack(files, &members, rewritten.into_iter().collect::<Result<_>>()?)
}

fn rewrite_member<'a>(member: &'a Member, policy: Policy, around: &Surroundings) -> Result<Cow<'a, [u8]>> {
    let rewrite = || {
        ensure!(!member.is_bitcode(), BITCODE_ADVICE);
        // Linkers pass over what is not an object, such as a Rust crate's metadata.
        if !member.is_object() {
            return Ok(member.bytes[..].into());
        }
        ensure!(member.name.is_none() || shared_object::original(&member.bytes).is_none(), SHARED_MEMBER);
        rewrite_object(&member.bytes, policy, around)
    };
    progress::rewriting(&member.file.path, rewrite).with_context(|| member.description())
}
