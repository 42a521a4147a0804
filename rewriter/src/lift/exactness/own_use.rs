//! Finds the sections that are kept only for their own use, as much of nasm's output is.
//!
//! Such a section takes addresses in itself for two ends: `$$` as the base of operands such as `[r15 + sym - $$]`,
//! and a label as the base of a computed branch. Its other functions are as well understood as those of an exact
//! section. So their symbols name the rewritten code, and a call through a pointer to one needs no translation.

use std::collections::HashSet;

use object::elf;

use super::{Doubt, Judge};
use crate::elf::{Place, SectionId};
use crate::lift::Use;
use crate::x86::operation::Target;

impl Judge<'_> {
    pub(super) fn name_functions_directly(&mut self) {
        // A shared object is judged function by function as it is.
        if self.object.image.is_some() || self.doubts.is_empty() {
            return;
        }
        let (exposed, referred_to) = (self.exposed_sections(), self.symbols_referred_to());
        let is_direct = |place: &Place| {
            let Some(id) = self.program.node_at(*place) else { return false };
            self.program.sections[self.program.section_index_of(id)].doubt.is_some()
                && !exposed.contains(&place.section)
                && !referred_to.contains(place)
                && !self.program[id].is_address_taken
        };
        let functions = self.object.symbols.iter().filter(|it| it.st_type == elf::STT_FUNC && !it.is_local());
        self.program.directly_named = functions.filter_map(|symbol| symbol.place()).filter(is_direct).collect();
    }

    /// Those with a doubt that neither end explains.
    fn exposed_sections(&self) -> HashSet<SectionId> {
        let positional = self.doubts.iter().filter(|&&(_, doubt)| doubt == Doubt::PositionalField);
        let mut explained: HashSet<Place> = positional.map(|&(place, _)| Place { offset: 0, ..place }).collect();
        explained.extend(self.based_branches.iter().flat_map(|(branch, bases)| bases.iter().chain([branch])));
        let with_own_use: HashSet<SectionId> = explained.iter().map(|place| place.section).collect();
        let is_explained = |&(place, doubt): &(Place, Doubt)| match doubt {
            Doubt::PositionalField => true,
            Doubt::Inspected | Doubt::InteriorAddress | Doubt::ComputedBranch => explained.contains(&place),
            Doubt::Unreached => with_own_use.contains(&place.section) && !self.may_hold_data(place.section),
            _ => false,
        };
        self.doubts.iter().filter(|it| !is_explained(it)).map(|(place, _)| place.section).collect()
    }

    /// Code that is dead, or that only a computed branch reaches, ends in a return or a jump. Data just stops.
    fn may_hold_data(&self, section: SectionId) -> bool {
        let Some(index) = self.program.section_index(section) else { return false };
        let nodes = self.program.nodes_of(&self.program.sections[index]).iter();
        let mut falling = nodes.filter(|node| !node.is_reached && !node.is_filler() && node.flow.falls_through());
        falling.any(|node| self.program.following(node).is_none_or(|next| next.is_reached))
    }

    /// The places of the symbols from which the object's own code and data count addresses.
    fn symbols_referred_to(&self) -> HashSet<Place> {
        let linked = self.program.node_ids().filter(|&id| self.program[id].operation.is_linked());
        let references = linked.flat_map(|id| self.program.references(id)).filter(|&(_, usage)| usage != Use::Branch);
        let in_code = references.filter_map(|(reference, _)| match reference.target {
            Target::Symbol(symbol) => Some(symbol),
            _ => None,
        });
        let in_data = self.data_relocations().into_iter().map(|(_, relocation)| relocation.symbol);
        in_code.chain(in_data).filter_map(|symbol| self.object[symbol].place()).collect()
    }
}
