//! Room for each domain's symbol files.
//!
//! GDB takes unwind tables only from a listed file, and they are too large to copy for each domain.
//! So an *arena* is a row of slots and then one copy, and a file runs from its slot to the arena's end.

const FEWEST_SLOTS: usize = 16;

#[derive(Clone, Copy)]
pub struct Slot {
    arena: usize,
    start: usize,
}

/// An arena never moves or shrinks.
#[derive(Default)]
pub struct Arenas {
    arenas: Vec<Vec<u8>>,
    free: Vec<Slot>,
}

impl Arenas {
    /// Returns a slot, and its arena from there on. Every call must have the same arguments.
    pub fn take(&mut self, size: usize, tail: usize, fill_tail: impl FnOnce(&mut [u8])) -> (Slot, &mut [u8]) {
        let slot = self.free.pop().unwrap_or_else(|| {
            let (arena, count) = (self.arenas.len(), FEWEST_SLOTS.max(tail / size));
            let mut bytes = vec![0; count * size + tail];
            fill_tail(&mut bytes[count * size..]);
            self.arenas.push(bytes);
            self.free.extend((0..count - 1).map(|index| Slot { arena, start: index * size }));
            Slot { arena, start: (count - 1) * size }
        });
        (slot, &mut self.arenas[slot.arena][slot.start..])
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
