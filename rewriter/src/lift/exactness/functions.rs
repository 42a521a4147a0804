//! What becomes of the addresses of functions, further on than `uses` looks.

use std::collections::HashSet;

use iced_x86::{Instruction, Mnemonic, Register};

use super::{Doubt, Judge};
use crate::elf::image::Image;
use crate::elf::{Place, is_got_entry};
use crate::lift::follow::{Fate, Sighting};
use crate::lift::{NodeId, Program, Role};
use crate::read::needs::Needs;

/// How far a sum is taken to reach from its base, in bytes and either way.
const SUM_REACH: u64 = 16 << 10;

impl Program {
    /// What becomes of the address that the instruction takes, if it puts that in a register or on the stack.
    fn follow_address(&self, id: NodeId) -> Vec<Sighting> {
        let operation = &self[id].operation;
        let takes = match operation.instruction.mnemonic() {
            Mnemonic::Lea => true,
            Mnemonic::Mov => {
                operation.immediate.is_some() || operation.displacement.is_some_and(|it| is_got_entry(it.r_type))
            }
            _ => false,
        };
        if takes && self[id].is_reached { self.follow(id) } else { Vec::new() }
    }

    /// Whether that address is read through, or a sum made from it is read through or branched to.
    pub fn is_inspected_later(&self, id: NodeId) -> bool {
        let is_used = |it: &Sighting| matches!(it.fate, Fate::Read | Fate::BranchedTo);
        let inspects = |it: &Sighting| {
            it.fate == Fate::Read || it.fate == Fate::Added && self.follow_sum(it.at).iter().any(is_used)
        };
        self.follow_address(id).iter().any(inspects)
    }

    /// The sums made from that address which may end up elsewhere than in a branch or an access. Each is a
    /// constant that is added, and whether that is all.
    fn lasting_sums(&self, id: NodeId) -> Vec<(i64, bool)> {
        let lasts = |it: &Sighting| matches!(it.fate, Fate::Compared | Fate::Stored | Fate::HandedOn);
        // A field such as `sym - $$` takes the sum to another section.
        let is_sum = |it: &&Sighting| it.fate == Fate::Added && !self[it.at].operation.is_linked();
        let sum = |addition: &Sighting| {
            let later = self.follow_sum(addition.at);
            let is_only = !later.iter().any(|it| it.fate == Fate::Added);
            let (term, is_constant) = constant_term(&self[addition.at].operation.instruction);
            later.iter().any(lasts).then_some((term, is_constant && is_only))
        };
        self.follow_address(id).iter().filter(is_sum).filter_map(sum).collect()
    }
}

impl Judge<'_> {
    pub(super) fn function_addresses(
        &mut self,
        addresses: &[(NodeId, Place)],
        pointers: &HashSet<Place>,
        asked: &Needs,
    ) {
        let is_function = |place| self.program.node_at(place).filter(|&it| self.program[it].starts_function);
        let asked = self.object.symbols.iter().filter(|it| asked.must_keep(it)).filter_map(|it| it.place());
        let mut bases: Vec<Place> = asked.filter(|&it| is_function(it).is_some()).collect();
        let mut doubts = Vec::new();
        for &(id, place) in addresses {
            let Some(node) = self.program.node_at(place) else { continue };
            for (term, is_all) in self.program.lasting_sums(id) {
                let sum = self.moved_by(place, term);
                if is_function(sum).is_some() || !is_all && self.object[sum.section].is_code() {
                    doubts.extend([(place, Doubt::Sum), (sum, Doubt::Sum)]);
                    bases.extend((!is_all && self.program[node].starts_function).then_some(place));
                }
            }
            if !self.program[node].starts_function {
                continue;
            } else if self.program.is_inspected_later(id) {
                doubts.push((place, Doubt::Inspected));
            } else if !pointers.contains(&place)
                && self.may_be_data(node)
                && self.program.follow_address(id).iter().any(|it| it.fate == Fate::HandedOn)
            {
                doubts.push((place, Doubt::Undescribed));
            }
        }
        doubts.extend(self.functions_near(&bases).into_iter().map(|place| (place, Doubt::Sum)));
        doubts.into_iter().for_each(|(place, doubt)| self.doubt(place, doubt));
    }

    /// In a shared object that may be in another piece.
    fn moved_by(&self, place: Place, distance: i64) -> Place {
        let offset = place.offset.wrapping_add(distance);
        let in_image =
            |image: &Image| Some(image.place(image.piece(place.section)?.addresses.start.wrapping_add_signed(offset)));
        self.object.image.as_ref().and_then(in_image).unwrap_or(Place { offset, ..place })
    }

    /// Whether it is a shared object's function only because it decodes as one: nothing describes it, nothing branches
    /// to it, and it refers to nothing else.
    fn may_be_data(&self, entry: NodeId) -> bool {
        let program = &*self.program;
        let section = &program.sections[program.section_index_of(entry)];
        let refers = |id: NodeId| {
            let place = program[id].operation.displacement.map(|it| it.place(self.object));
            program[id].role != Role::Padding && place.is_some_and(|it| it.is_none_or(|it| it.section != section.id))
        };
        section.piece(self.object).is_some_and(|piece| !piece.is_described) && !section.nodes.clone().any(refers)
    }

    /// A sum leads to original bytes, so the functions that it may reach must have no other address. In a relocatable
    /// object those share the base's section. A shared object no longer shows which did.
    fn functions_near(&self, bases: &[Place]) -> Vec<Place> {
        let Some(image) = &self.object.image else { return Vec::new() };
        // Code that nothing else reaches is what the sums from its own function are for, as in an interpreter.
        let has_cases = |base: &Place| {
            let section = self.program.section_index(base.section).map(|it| &self.program.sections[it]);
            section.is_some_and(|it| self.program.nodes_of(it).iter().any(|node| !node.is_reached && !node.is_filler()))
        };
        let mut starts: Vec<u64> = bases
            .iter()
            .filter(|it| !has_cases(it))
            .filter_map(|it| Some(image.piece(it.section)?.addresses.start))
            .collect();
        starts.sort_unstable();
        let is_near = |address: u64| {
            let next = starts.partition_point(|&start| start + SUM_REACH < address);
            starts.get(next).is_some_and(|&start| start <= address + SUM_REACH)
        };
        let near = image.pieces.iter().filter(|piece| is_near(piece.addresses.start));
        near.map(|piece| Place { section: piece.section, offset: 0 }).collect()
    }
}

/// The constant that an addition adds, and whether it adds nothing else.
fn constant_term(addition: &Instruction) -> (i64, bool) {
    match (addition.mnemonic(), addition.try_immediate(1)) {
        (Mnemonic::Lea, _) => (addition.memory_displacement64() as i64, addition.memory_index() == Register::None),
        (Mnemonic::Inc, _) => (1, true),
        (Mnemonic::Dec, _) => (-1, true),
        (Mnemonic::Sub, Ok(term)) => ((term as i64).wrapping_neg(), true),
        (_, Ok(term)) => (term as i64, true),
        (_, Err(_)) => (0, false),
    }
}
