//! Keeping `ret` off every stack that someone else can write.
//!
//! Without threads, a return guard stores the checked address on the stack, and `ret` reads it back. A write by
//! anyone else in between would be an escape. So a domain's code has its `ret` instructions only while one of these holds:
//!
//! - `%rsp` is on the domain's own stack, of which nobody has a lasting view. The module's guards keep it below the
//!   stack limit, and a gap in the target map keeps it from stepping up to the data.
//! - Nobody else can write any of the domain: it has had no pinned view and no writable region since its last reset.
//!
//! Before the second of them ends, the code is replaced by a form in which every return is a checked jump.
//! Few domains get that far: it takes both coroutines and shared memory, or a view of the stack itself.

use std::ops::Range;

use sfi_verifier::layout::{BASE_SLOT, GUARD_ZONE, IMAGE_START, SPILL_PAGE, STACK_LIMIT_SLOT};

use super::code::{self, Form};
use super::{Map, STACK_PAGES, overlap};
use crate::host::signals;
use crate::{Error, Module};

/// A byte in the page of `BASE`, which has the import gate return by a jump too.
pub const RETURNS_BY_JUMP_SLOT: u32 = STACK_LIMIT_SLOT + 4;

/// The first format whose slow path for returns works with no `ret`.
const FORMAT_WITH_JUMPS: u32 = 2;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Returns {
    /// Whether `%rsp` may be anywhere that someone else could be given to write.
    has_other_stacks: bool,
    /// Whether someone else may write the domain while it runs.
    is_exposed: bool,
}

impl Returns {
    pub fn at_start(module: &Module) -> Self {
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

/// Whether an offset is below the stack limit.
#[inline]
pub fn is_on_own_stack(offset: u32) -> bool {
    offset < BASE_SLOT
}

/// Each of these is for a domain that is idle or at a gate, and so not inside a return guard.
impl Map {
    /// Before `%rsp` first leaves the domain's own stack.
    #[cold]
    pub fn allow_other_stacks(&mut self) -> Result<(), Error> {
        self.set_returns(Returns { has_other_stacks: true, ..self.returns })
    }

    /// Before anyone else may write these bytes at any time.
    pub(super) fn expose(&mut self, bytes: &Range<u32>) -> Result<(), Error> {
        if self.has_threads || bytes.is_empty() {
            return Ok(());
        }
        if self.module.image().format_version() < FORMAT_WITH_JUMPS {
            return Err(Error::Invalid(format!(
                "{}: a module from an older release cannot safely have a live view or a writable region; link it again",
                self.name.as_deref().unwrap_or(self.module.name())
            )));
        }
        if overlap(bytes, &(SPILL_PAGE..BASE_SLOT)) {
            return Err(Error::invalid("the page where guards keep their words cannot have a live view"));
        }
        let has_other_stacks = self.returns.has_other_stacks || overlap(bytes, &STACK_PAGES);
        self.set_returns(Returns { has_other_stacks, is_exposed: true })
    }

    /// For a view that should end when the domain next runs, in case the host keeps it. That is free unless the
    /// module has other stacks. Views of its own stack are left out, as most host functions take one.
    #[inline]
    pub(super) fn expose_in_case(&mut self, bytes: &Range<u32>) -> Result<(), Error> {
        let is_needless = self.returns.is_exposed || is_on_own_stack(bytes.start);
        if is_needless || self.module.image().format_version() < FORMAT_WITH_JUMPS {
            return Ok(());
        }
        self.expose(bytes)
    }

    /// For a reset, when no view is left and no call is in progress.
    pub fn reset_returns(&mut self) -> Result<(), Error> {
        self.set_returns(Returns { is_exposed: self.has_writable_window(), ..Returns::at_start(&self.module) })
    }

    /// After a failure the old state is still recorded, and the domain can do no more than in the safer of the two.
    fn set_returns(&mut self, new: Returns) -> Result<(), Error> {
        let old = self.returns;
        if new.are_jumps() && !old.are_jumps() {
            // Someone else could rewrite a signal frame on such a stack, and this handler would be the last without `SA_ONSTACK`.
            signals::draw_out_cancel_handler()?;
            signals::claim_signals()?;
            self.set_code_form(Form::WithoutReturns)?;
        }
        if (new.has_other_stacks, new.are_jumps()) != (old.has_other_stacks, old.are_jumps()) {
            self.space.set_base_page(new.words()).map_err(Error::system("protect a domain's base"))?;
        }
        self.returns = new;
        self.set_code_form(if new.are_jumps() { Form::WithoutReturns } else { Form::WithReturns })
    }
}
