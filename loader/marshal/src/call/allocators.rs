//! Callbacks that are the caller's allocator.
//!
//! The callee cannot use the caller's memory. So the caller's allocator has the last word on each request, and sees each
//! block freed, but its block is only a *shadow* of one in the domain.

use sfi_module::Error;
use sfi_os::sync::locked;

use super::{Call, Holder, Sides};
use crate::connection::{Shadow, Source};
use crate::context::Copied;
use crate::description::{Allocator, Passes};

/// Each counts as this much more than its size, so that there cannot be any number of empty ones.
const SHADOW_OVERHEAD: usize = 256;

impl Call<'_> {
    /// For a callback whose arguments are ready.
    fn source(&mut self, sides: &mut Sides) -> Source {
        let is_own = |passes: &Passes| matches!(passes.bare(), Passes::Data(_) | Passes::Handle { .. } | Passes::Owner);
        let data = self.described.pointers.iter().find(|rule| is_own(&rule.passes));
        Source {
            data: data.map_or(0, |rule| self.passed[rule.at]),
            function: self.described.slot.map(|slot| (slot, self.slot(sides, slot))),
            family: self.context_of(sides).family,
        }
    }

    /// Puts the caller's block in place of the one that the callee is freeing. It goes now, so it cannot be freed twice.
    pub(super) fn take_shadow(&mut self, sides: &mut Sides, word: usize) -> Result<(), Error> {
        let address = self.words[word];
        let mut connection = locked(self.connection(sides));
        let shadow = connection.shadows.remove(&address);
        let Shadow { block, size, source } =
            shadow.ok_or_else(|| Error::invalid("the callee freed a block that it has not been given"))?;
        connection.shadows_size -= size + SHADOW_OVERHEAD;
        drop(connection);
        // A block may pass to an object that was made apart, if that has the very same allocator.
        let own = self.source(sides);
        let is_same = source.data == own.data && source.function.is_none_or(|it| self.slot(sides, it.0) == it.1);
        if source.family != own.family && !is_same {
            return Err(Error::invalid("the callee freed a block that is from another object's allocator"));
        }
        self.passed[word] = block;
        self.copies.push(Copied { original: block, copy: address, size });
        Ok(())
    }

    fn add_shadow(&mut self, sides: &mut Sides, place: Copied) -> Result<(), Error> {
        let shadow = Shadow { block: place.original, size: place.size, source: self.source(sides) };
        let limit = sides.caller.memory_limit();
        let mut connection = locked(self.connection(sides));
        connection.shadows_size = connection.shadows_size.saturating_add(place.size + SHADOW_OVERHEAD);
        connection.shadows.insert(place.copy, shadow);
        (connection.shadows_size <= limit).then_some(()).ok_or(Error::OutOfMemory(place.size))
    }

    /// Once the caller's function has returned: does in the domain what that has done, and gives the callee's result.
    pub(super) fn follow_allocator(&mut self, sides: &mut Sides, allocator: &Allocator) -> Result<u64, Error> {
        let freed = self.copies.first().copied();
        let free = |sides: &mut Sides| freed.map_or(Ok(()), |old| sides.callee.free(old.copy));
        let Some(size) = &allocator.size else { return free(sides).map(|()| self.result) };
        let size = self.size(sides, size, 1, Holder::None);
        if self.result == 0 {
            // `realloc` frees the block for a size of zero, and leaves it alone when it fails.
            return match freed {
                Some(old) if !matches!(size, Ok(0)) => self.add_shadow(sides, old).map(|()| 0),
                _ => free(sides).map(|()| 0),
            };
        }
        let size = size?;
        let address = sides.callee.allocate(size.max(1))?;
        self.add_shadow(sides, Copied { original: self.result, copy: address, size })?;
        if let Some(old) = freed {
            let content = sides.callee.memory().read_vec(old.copy, old.size.min(size))?;
            sides.callee.memory_mut().write(address, &content)?;
        } else if allocator.is_zeroed {
            sides.callee.memory_mut().fill(address, size, 0)?;
        }
        free(sides).map(|()| address)
    }
}
