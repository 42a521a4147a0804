//! Labels whose address is taken, and which the program may compare with an address that it gets another way.

use std::collections::HashSet;

use iced_x86::Register;

use super::{Doubt, Judge};
use crate::elf::{Place, is_got_entry};
use crate::lift::bodies::Bodies;
use crate::lift::follow::slot_of;
use crate::lift::{Flow, NodeId, Role};

/// How many instructions after a call may be a check of where it returned to.
const CHECK_LENGTH: usize = 8;

/// Data that decodes for this many instructions is code.
const CONVINCING_RUN: usize = 256;

impl Judge<'_> {
    /// The call that returns to the place, if that is code and not data after a call that never returns.
    pub(super) fn call_before(&self, bodies: &Bodies, place: Place) -> Option<NodeId> {
        let program = &*self.program;
        let site = program.node_at(place).filter(|&site| site > 0 && !program[site].starts_function)?;
        let call = &program[site - 1];
        if !call.flow.is_call() || call.role == Role::CallForAddress || call.next() != Some(site) {
            return None;
        }
        for id in std::iter::successors(Some(site), |&id| program[id].next()).take(CONVINCING_RUN) {
            let (node, here) = (&program[id], program.place_of(id));
            let instruction = &node.operation.instruction;
            let is_zeros = self.object[place.section].data[node.offset as usize..].starts_with(&[0, 0]);
            if instruction.is_invalid() || instruction.is_privileged() || is_zeros || node.role == Role::Misrelocated {
                return None;
            }
            let after = Place { offset: node.end().into(), ..here };
            let next = program.node_at(after).map(|it| &program[it]);
            let is_last = next.is_none_or(|it| it.starts_function) || bodies.cover(here) && !bodies.cover(after);
            if !node.flow.falls_through() {
                let is_sound = !node.flow.is_direct() || node.target().is_some() || node.length >= 5;
                return is_sound.then_some(site - 1);
            } else if is_last {
                return node.flow.is_call().then_some(site - 1);
            } else if node.flow == Flow::Branch && node.target().is_none() && node.length < 5 {
                return None;
            }
        }
        Some(site - 1)
    }

    /// A label in kept code names the original bytes, and so would never equal the return address of the call before
    /// it. So it names the rewritten code, unless something may count from it. Then the call pushes the original
    /// address, if anything is seen to look at that. An unwinder cannot get past such a call.
    pub(super) fn return_labels(&mut self, bodies: &Bodies, addresses: &[(NodeId, Place)], pointers: &HashSet<Place>) {
        // A computed branch puts every address near it in doubt, but only those in its own section may be its base.
        let (computed, others): (Vec<_>, Vec<_>) =
            self.doubts.iter().copied().partition(|it| it.1 == Doubt::ComputedBranch);
        let is_branch =
            |place: &Place| self.program.node_at(*place).is_some_and(|it| self.program.target_register(it).is_some());
        let computing: HashSet<_> =
            computed.into_iter().map(|it: (Place, _)| it.0).filter(is_branch).map(|it| it.section).collect();
        let doubted: HashSet<Place> = others.into_iter().map(|it: (Place, _)| it.0).collect();
        let is_by_got = |id: NodeId| self.program[id].operation.displacement.is_some_and(|it| is_got_entry(it.r_type));
        let by_got: HashSet<Place> = addresses.iter().filter(|it| is_by_got(it.0)).map(|it| it.1).collect();
        for place in addresses.iter().map(|&(_, place)| place).chain(pointers.iter().copied()) {
            let Some(call) = self.call_before(bodies, place) else { continue };
            (self.program[call + 1].is_label, self.program[call + 1].is_root) = (true, true);
            if !doubted.contains(&place) && !computing.contains(&place.section) && !by_got.contains(&place) {
                self.program.return_labels.insert(place);
            } else if self.program[call].flow == Flow::Call
                && self.program.sections[self.program.section_index_of(call)].doubt.is_some()
                && self.is_return_address_looked_at(call)
            {
                self.program[call].role = Role::CallForAddress;
            }
        }
    }

    /// By the callee, or by the caller afterwards, as with `-mspeculative-load-hardening`.
    fn is_return_address_looked_at(&self, call: NodeId) -> bool {
        let program = &*self.program;
        let mut after = std::iter::successors(program[call].next(), |&id| program[id].next()).take(CHECK_LENGTH);
        program[call].target().is_some_and(|callee| program.return_addresses.looking.contains(&callee))
            || after.any(|id| slot_of(&program[id]) == Some((Register::RSP, -8)))
    }

    /// A jump through an understood table goes to the rewritten code, so its target would not equal a kept label.
    pub(super) fn cases_with_addresses(&mut self) {
        let interior = self.doubts.iter().filter(|&&(_, doubt)| doubt == Doubt::InteriorAddress);
        let labels: HashSet<Place> = interior.map(|&(place, _)| place).collect();
        for table in &mut self.program.tables {
            let is_named = table.cases().any(|case| labels.contains(&case));
            table.is_confirmed &= !is_named;
        }
    }
}
