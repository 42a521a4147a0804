//! How a domain returns. `returns` says why there are two ways.

use sfi_module::LoadedModule;
use sfi_verifier::layout::{BASE_SLOT, GUARD_ZONE, IMAGE_START, STACK_LIMIT_SLOT};

use crate::code;

/// A byte in the page of `BASE`, which has the import gate return by a jump too.
pub const RETURNS_BY_JUMP_SLOT: u32 = STACK_LIMIT_SLOT + 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Returns {
    /// Whether `%rsp` may be anywhere that someone else could be given to write.
    pub has_other_stacks: bool,
    /// Whether someone else may write the domain while it runs.
    pub is_exposed: bool,
}

impl Returns {
    pub fn at_start(module: &LoadedModule) -> Self {
        let has_gap = code::target_map_end(module.image()) <= IMAGE_START - GUARD_ZONE;
        Self { has_other_stacks: !(module.image().heeds_stack_limit() && has_gap), is_exposed: false }
    }

    pub fn are_jumps(self) -> bool {
        self.has_other_stacks && self.is_exposed
    }

    /// What follows `BASE` in its page.
    pub fn words(self) -> [u32; 2] {
        let limit = if self.has_other_stacks { u32::MAX } else { BASE_SLOT };
        [limit, self.are_jumps().into()]
    }
}
