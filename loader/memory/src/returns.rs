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

use sfi_module::{Error, Offset};
use sfi_os::claim;
use sfi_verifier::layout::{BASE_SLOT, SPILL_PAGE};

use crate::areas::{STACK_PAGES, is_on_own_stack, overlap};
use crate::code::Form;
use crate::map::Map;
use crate::return_mode::Returns;

/// The first format whose slow path for returns works with no `ret`.
const FORMAT_WITH_JUMPS: u32 = 2;

/// Each of these is for a domain that is idle or at a gate, and so not inside a return guard.
impl Map {
    /// Before `%rsp` first leaves the domain's own stack.
    #[cold]
    pub fn allow_other_stacks(&mut self) -> Result<(), Error> {
        self.set_returns(Returns { has_other_stacks: true, ..self.returns })
    }

    /// Before anyone else may write these bytes at any time.
    pub(crate) fn expose(&mut self, bytes: &Range<u32>) -> Result<(), Error> {
        if self.has_threads || bytes.is_empty() {
            return Ok(());
        }
        if self.module.image().format_version() < FORMAT_WITH_JUMPS {
            return Err(Error::Invalid(format!(
                "{}: a module from an older release cannot safely have a live view or a writable region; link it again",
                self.name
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
    pub(crate) fn expose_in_case(&mut self, bytes: &Range<u32>) -> Result<(), Error> {
        let is_needless = self.returns.is_exposed || is_on_own_stack(Offset(bytes.start));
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
            claim::force_cancel_handler()
                .and_then(|()| claim::take_over())
                .map_err(Error::system("install a signal handler"))?;
            self.set_code_form(Form::WithoutReturns)?;
        }
        if (new.has_other_stacks, new.are_jumps()) != (old.has_other_stacks, old.are_jumps()) {
            self.space.set_base_page(new.words()).map_err(Error::system("protect a domain's base"))?;
        }
        self.returns = new;
        self.set_code_form(if new.are_jumps() { Form::WithoutReturns } else { Form::WithReturns })
    }
}
