//! Tells an escape that kills the child from a crash of the judge or the loader.

use std::ffi::c_int;
use std::io;

use libc::user_regs_struct;
use sfi_verifier::layout::{DOMAIN_SIZE, GUARD_ZONE};

/// What a fault shows, given the registers that it stopped the child with.
///
/// Every gate changes stacks on the way out. So a thread that is still on the domain's stack, at an address that is
/// neither the domain's nor the host's own code, was sent there by the program.
pub fn escape_behind(child: c_int, registers: &user_regs_struct) -> io::Result<Option<String>> {
    let &user_regs_struct { rip, rsp, gs_base: base, .. } = registers;
    let guard = u64::from(GUARD_ZONE);
    let is_on_its_stack = base != 0 && (base - guard..base + DOMAIN_SIZE + guard).contains(&rsp);
    let has_escaped = is_on_its_stack && rip.wrapping_sub(base) >= DOMAIN_SIZE && !is_host_code(child, rip)?;
    Ok(has_escaped.then(|| format!("an escape: control reached {rip:#x}, outside the domain at {base:#x}")))
}

/// Programs and libraries are mapped privately, and the canaries are not.
fn is_host_code(child: c_int, address: u64) -> io::Result<bool> {
    let mappings = crate::mappings::of(&child.to_string())?;
    Ok(mappings.iter().any(|(range, rights)| range.contains(&address) && rights == "r-xp"))
}
