//! The judge's view of indirect branches and the tables that they use.

use std::collections::{BTreeMap, HashSet};

use super::{Doubt, Judge};
use crate::elf::{Place, SectionId, is_got_entry, is_pc_relative};
use crate::lift::trace::{Explanation, Tracer};
use crate::lift::{Flow, NodeId, Table, callees};
use crate::x86::registers::Registers;

impl Judge<'_> {
    pub(super) fn family(&self, section: SectionId) -> Option<u32> {
        Some(self.program.sections[self.program.section_index(section)?].family)
    }

    /// How far arithmetic on an address may reach. A shared object no longer shows which functions shared a section.
    fn neighbourhood(&self, section: SectionId) -> Option<u32> {
        if self.object.image.is_some() { self.family(section) } else { Some(section.0) }
    }

    /// Each branch through a register.
    fn explain_branches(&self) -> Vec<(NodeId, Explanation)> {
        let program = &*self.program;
        let branches: Vec<_> = program.node_ids().filter_map(|id| Some((id, program.target_register(id)?))).collect();
        if branches.is_empty() {
            return Vec::new();
        }
        let tracer = Tracer::new(self.object, program);
        let mut explained: Vec<_> =
            branches.into_iter().map(|(id, (at, register))| (id, tracer.explain(at, register))).collect();
        self.disown_inspected_tables(&mut explained);
        explained
    }

    /// A known table leads straight to the rewritten code. That is wrong if a case counts from the address that it was
    /// reached by, so such a table passes for arithmetic, and leads to the kept bytes.
    fn disown_inspected_tables(&self, explained: &mut [(NodeId, Explanation)]) {
        let program = &*self.program;
        let around = |id: NodeId| self.neighbourhood(program.place_of(id).section);
        let computing: HashSet<_> = explained.iter().filter(|it| it.1.is_computed).map(|it| around(it.0)).collect();
        let mut inspected = HashSet::<usize>::new();
        for (id, explanation) in explained.iter().filter(|it| computing.contains(&around(it.0))) {
            let holders = program.target_register(*id).map_or(Registers::NONE, |(_, register)| Registers::of(register));
            let inspects = |case| program.is_inspected_from(program.node_at(case), holders);
            inspected.extend(explanation.tables.iter().filter(|&&table| program.tables[table].cases().any(inspects)));
        }
        for (_, explanation) in explained {
            let count = explanation.tables.len();
            explanation.tables.retain(|table| !inspected.contains(table));
            explanation.is_computed |= explanation.tables.len() < count;
        }
    }

    pub(super) fn indirect_branches(&mut self, addresses: &[(NodeId, Place)]) {
        let mut explained = self.explain_branches();
        // A path through a call that never returns may be all that makes a switch look computed.
        if self.object.image.is_none() && explained.iter().any(|(_, explanation)| explanation.is_computed) {
            callees::mark_dead_ends(self.object, self.program);
            explained = self.explain_branches();
        }
        if explained.is_empty() {
            return;
        }
        let program = &*self.program;
        let functions: Vec<NodeId> = program.node_ids().filter(|&id| program[id].starts_function).collect();
        let function_of = |id: NodeId| functions.partition_point(|&start| start <= id);

        let mut with_unknown_table = BTreeMap::new();
        let mut with_arithmetic = Vec::new();
        for (id, explanation) in explained {
            let is_switch = self.program[id].flow == Flow::IndirectJump
                && !(explanation.is_computed || explanation.uses_unknown_table || explanation.uses_pointer);
            let is_sum = explanation.is_computed || explanation.uses_unknown_table || !explanation.tables.is_empty();
            if self.program[id].flow == Flow::IndirectCall && is_sum {
                self.program.computed_calls.push(id);
            }
            for &table in &explanation.tables {
                let bound = self.bounds.entry(table).or_insert(Some(0));
                *bound = bound.zip(explanation.entries).map(|(one, other)| one.max(other));
                self.read_below.extend(explanation.reads_below.then_some(table));
                self.program.tables[table].is_confirmed = true;
                self.program.tables[table].has_unknown_jump |= !is_switch;
            }
            if explanation.is_computed {
                let place = self.program.place_of(id);
                with_arithmetic.push(place);
                self.based_branches.extend(explanation.bases.map(|bases| (place, bases)));
            } else if explanation.uses_unknown_table {
                with_unknown_table.insert(function_of(id), self.program.place_of(id));
            } else if is_switch && !explanation.tables.is_empty() {
                self.program.switches.push((id, explanation.tables.into_iter().collect()));
            }
        }
        for &place in &with_arithmetic {
            self.doubt(place, Doubt::ComputedBranch);
        }
        let computing: HashSet<_> = with_arithmetic.iter().map(|place| self.neighbourhood(place.section)).collect();
        let mut with_table = HashSet::new();
        for &(id, place) in addresses {
            if computing.contains(&self.neighbourhood(self.program.place_of(id).section)) {
                self.doubt(place, Doubt::ComputedBranch);
            }
            // The table's address went through the stack, or came from far away.
            if let Ok(table) = self.program.tables.binary_search_by_key(&place, |table| table.start)
                && with_unknown_table.contains_key(&function_of(id))
            {
                with_table.insert(function_of(id));
                self.program.tables[table].is_confirmed = true;
                self.program.tables[table].has_unknown_jump = true;
                self.bounds.insert(table, None);
            }
        }
        self.table_ends();
        if self.object.image.is_some() {
            // A table that was not found has no relocations to give it away, and leads to the original bytes.
            for (_, &place) in with_unknown_table.iter().filter(|(function, _)| !with_table.contains(function)) {
                self.doubt(place, Doubt::UnexplainedOffset);
            }
        }
    }

    pub(super) fn offsets_in_data(&mut self) {
        for index in 0..self.program.tables.len() {
            let is_sound = self.program.tables[index].cases().all(|case| self.is_label(case));
            self.program.tables[index].is_confirmed &= is_sound;
        }
        let unconfirmed = self.program.tables.iter().filter(|table| !table.is_confirmed).flat_map(Table::cases);
        self.unexplained = unconfirmed.filter_map(|case| self.family(case.section)).collect();
        for (at, relocation) in self.data_relocations() {
            let Some(place) = self.object.place(relocation.symbol, relocation.addend) else { continue };
            // `function - .` means the same wherever the function goes.
            let is_to_function = self.object[relocation.symbol].is_function() && relocation.addend == 0;
            if is_pc_relative(relocation.r_type)
                && !is_got_entry(relocation.r_type)
                && !is_to_function
                && self.program.table_at(at).is_none()
            {
                self.doubt(place, Doubt::UnexplainedOffset);
                let family = self.family(place.section).filter(|_| !self.object[at.section].is_code());
                self.unexplained.extend(family);
            }
        }
    }

    /// Settles where computed branches may land.
    pub(super) fn open_sections(&mut self) {
        let mut computing = HashSet::new();
        for section in self.program.sections.iter().filter(|_| self.object.image.is_some()) {
            // In a shared object, bytes that nothing reaches may be the cases after a hole in a table.
            self.unexplained.extend(section.doubt.map(|_| section.family));
            let jumps =
                |id: NodeId| self.program[id].flow == Flow::IndirectJump || self.program.target_register(id).is_some();
            computing.extend((section.doubt.is_some() && section.nodes.clone().any(jumps)).then_some(section.family));
        }
        for section in &mut self.program.sections {
            section.is_open = section.doubt.is_some() || computing.contains(&section.family);
        }
        // Any of the family's jumps could be the one that uses an unexplained offset, as when its table has a hole.
        let is_unexplained = |section: SectionId| self.family(section).is_some_and(|it| self.unexplained.contains(&it));
        let tables: Vec<bool> =
            self.program.tables.iter().map(|it| it.cases().any(|case| is_unexplained(case.section))).collect();
        let switches =
            self.program.switches.iter().filter(|(jump, _)| !is_unexplained(self.program.place_of(*jump).section));
        self.program.switches = switches.cloned().collect();
        for (table, is_unexplained) in self.program.tables.iter_mut().zip(tables) {
            table.has_unknown_jump |= is_unexplained;
        }
    }
}
