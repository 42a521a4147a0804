//! Which words belong to which jump table. An entry that moved by the wrong table's start would lead astray,
//! while a table that is dropped keeps its bytes and costs only speed.

use super::Judge;
use crate::elf::{Place, SectionId};
use crate::lift::bodies::Bodies;
use crate::lift::tables::Overlap;
use crate::lift::{Flow, LONGEST_PADDING, NodeId, Role, Table};
use crate::x86::registers::Registers;

/// How far from a table, in bytes, another's start may be and yet claim its words.
const RIVAL_REACH: u64 = 4096;
/// How many such starts to try on each side.
const RIVALS: usize = 16;

impl Judge<'_> {
    /// A shared object does not say where a table ends, and a number after it may pass for a case. So an entry
    /// counts only if a check of the index allows it or, with no check, if it comes before any other named address.
    /// The rest become unexplained offsets, which keep their bytes.
    pub(super) fn table_ends(&mut self) {
        let Some(image) = &self.object.image else { return };
        for (index, table) in self.program.tables.iter_mut().enumerate() {
            let bound = self.bounds.get(&index).copied().flatten().filter(|&bound| bound <= table.entries.len());
            table.entries.truncate(bound.or(image.tables.get(&table.start).copied()).unwrap_or(usize::MAX));
        }
    }

    /// Where one table directly follows another, the entries at the boundary may count from the other's start.
    pub(super) fn table_boundaries(&mut self) {
        for index in 1..self.program.tables.len() {
            let (before, table) = (&self.program.tables[index - 1], &self.program.tables[index]);
            if !before.covers(Place { offset: table.start.offset - 1, ..table.start }) {
                continue;
            }
            let distance = table.start.offset - before.start.offset;
            let rebased = |entry: Option<&Option<Place>>, by: i64| {
                let case = (*entry?)?;
                self.program.node_at(Place { offset: case.offset.wrapping_add(by), ..case })
            };
            // The other reading leads to code that needs a way in, or is likelier to be a case.
            let is_better = |entry, by, is_checked: bool| {
                rebased(entry, by).is_some_and(|other| {
                    let is_likelier =
                        self.starts_block(other) && !rebased(entry, 0).is_some_and(|own| self.starts_block(own));
                    !self.program[other].is_reached && !self.program[other].is_filler() || is_likelier && !is_checked
                })
            };
            // An index with no check may run on into the table of another function, which seldom has a case so early.
            let family = |table: &Table| table.cases().last().and_then(|case| self.family(case.section));
            let runs_on = before.is_confirmed
                && !self.is_checked(index - 1)
                && family(before) != family(table)
                && (rebased(table.entries.first(), 0))
                    .is_none_or(|own| !self.starts_block(own) || self.program[own].starts_function)
                && self.read_as_entry(table.start.offset, before.start.offset).and_then(|it| self.family(it.section))
                    == family(before);
            if runs_on
                || is_better(before.entries.last(), distance, self.is_checked(index))
                || is_better(table.entries.first(), -distance, self.is_checked(index - 1))
                || self.read_below.contains(&index) && rebased(before.entries.last(), distance).is_some()
            {
                self.program.tables[index - 1].is_confirmed = false;
                self.program.tables[index].is_confirmed = false;
            }
        }
    }

    /// Finds the tables with no check whose neighbours' words would lead into their own function as well.
    pub(super) fn table_overlaps(&mut self, bodies: &Bodies, addresses: &[(NodeId, Place)]) {
        let program = &*self.program;
        let mut overlaps = Vec::new();
        let mut by_place = addresses.to_vec();
        by_place.sort_unstable_by_key(|&(_, place)| place);
        for (index, table) in program.tables.iter().enumerate() {
            if !table.is_confirmed || self.is_checked(index) || table.entries.contains(&None) {
                continue;
            }
            let is_near = |place: Place| {
                table.cases().any(|own| bodies.cover_both(own.min(place), own.max(place)))
                    || table.cases().any(|own| !bodies.cover(own) && own.section == place.section)
            };
            let case = |offset: i64| {
                let other = program.table_at(Place { offset, ..table.start })?;
                let case = other.entries[(offset - other.start.offset) as usize / 4]?;
                let case = Place { offset: case.offset.wrapping_add(table.start.offset - other.start.offset), ..case };
                (self.may_be_case(program.node_at(case)?) && is_near(case)).then_some(case)
            };
            let end = table.start.offset + table.entries.len() as i64 * 4;
            let above: Vec<Place> = (0..RIVAL_REACH as i64).step_by(4).map_while(|by| case(end + by)).collect();
            let mut below: Vec<Place> =
                (4..RIVAL_REACH as i64).step_by(4).map_while(|by| case(table.start.offset - by)).collect();
            below.reverse();
            if above.is_empty() && below.is_empty() {
                continue;
            }
            let from = by_place.partition_point(|&(_, place)| place < table.start.min(table.first()));
            let within = by_place[from..].iter().take_while(|&&(_, place)| place <= table.start || table.covers(place));
            let in_table = within.filter(|&&(id, place)| {
                let is_load = program[id].operation.instruction.mnemonic() != iced_x86::Mnemonic::Lea;
                (place == table.start || is_load && table.covers(place)) && is_near(program.place_of(id))
            });
            let mut users: Vec<NodeId> = in_table.map(|&(id, _)| id).collect();
            users.sort_unstable();
            overlaps.push(Overlap { table: index, below, above, users });
        }
        self.program.overlaps = overlaps;
    }

    /// One that starts by reading `%r11` or the flags is not, and supposing so would slow the jump.
    fn may_be_case(&self, id: NodeId) -> bool {
        let mut unset = Registers::SCRATCH;
        let run = std::iter::successors(Some(id), |&id| self.program[id].next()).take(LONGEST_PADDING);
        !self.program[id].is_filler()
            && !self.program[id].starts_function
            && run.map(|id| &self.program[id]).take_while(|node| !node.flow.is_call()).all(|node| {
                let is_sound = !node.effects.reads.meets(unset);
                unset = unset - node.effects.writes;
                is_sound
            })
    }

    /// A shared object has no relocations to show where a table begins. Hand-written code often counts from
    /// before or after its first entry, so the words at its start may be another table's.
    pub(super) fn table_starts(&mut self, addresses: &[(NodeId, Place)]) {
        let Some(image) = &self.object.image else { return };
        for index in 0..self.program.tables.len() {
            let table = &self.program.tables[index];
            let is_checked = self.is_checked(index);
            let is_described = table.cases().all(|case| image.piece(case.section).is_some_and(|it| it.is_described));
            let below = Place { offset: table.start.offset - 4, ..table.start };
            let is_case =
                |case: Place| table.cases().next().is_some_and(|own| self.are_related(own.section, case.section));
            let goes_on_below = self.read_as_entry(below.offset, table.start.offset).is_some_and(|case| {
                self.read_below.contains(&index)
                    || !is_checked && is_case(case) && self.program.table_at(below).is_none()
            });
            self.program.tables[index].is_confirmed &= (is_checked || is_described) && !goes_on_below;
        }
        let rivals = self.unexplained_starts(image.section, addresses);
        for index in 0..self.program.tables.len() {
            let is_claimed = self.is_claimed(&self.program.tables[index], &rivals);
            self.program.tables[index].is_confirmed &= !is_claimed;
        }
    }

    /// The addresses in the image that may start a table which is not understood, each with the code that takes it.
    fn unexplained_starts(&self, image: SectionId, addresses: &[(NodeId, Place)]) -> Vec<(i64, SectionId)> {
        let program = &*self.program;
        let computes: Vec<bool> = (program.sections.iter())
            .map(|section| {
                let is_unknown =
                    |id: NodeId| program[id].flow == Flow::IndirectJump || program.target_register(id).is_some();
                section.doubt.is_some() && section.nodes.clone().any(is_unknown)
            })
            .collect();
        let is_rival = |&&(id, place): &&(NodeId, Place)| {
            let table = program.tables.binary_search_by_key(&place, |table| table.start);
            place.section == image
                && table.map_or(computes[program.section_index_of(id)], |it| !program.tables[it].is_confirmed)
        };
        let mut starts: Vec<_> = addresses
            .iter()
            .filter(is_rival)
            .map(|&(id, place)| (place.offset, program.place_of(id).section))
            .collect();
        starts.sort_unstable();
        starts.dedup();
        starts
    }

    /// Whether a word of the table, counted from one of those starts, leads to the code that takes that start.
    fn is_claimed(&self, table: &Table, rivals: &[(i64, SectionId)]) -> bool {
        let middle = rivals.partition_point(|&(start, _)| start < table.start.offset);
        let near = &rivals[middle.saturating_sub(RIVALS)..rivals.len().min(middle + RIVALS)];
        near.iter().filter(|(start, _)| start.abs_diff(table.start.offset) <= RIVAL_REACH).any(|&(start, user)| {
            let mut words = (table.start.offset..).step_by(4).take(table.entries.len());
            start != table.start.offset
                && words
                    .any(|at| self.read_as_entry(at, start).is_some_and(|case| self.are_related(user, case.section)))
        })
    }

    /// The instruction that the image's word at `at` leads to, as an entry of a table at `start`.
    fn read_as_entry(&self, at: i64, start: i64) -> Option<Place> {
        let image = self.object.image.as_ref()?;
        let word = self.object[image.section].data.get(usize::try_from(at).ok()?..)?.first_chunk()?;
        let case = image.place((start + i64::from(i32::from_le_bytes(*word))) as u64);
        self.program.node_at(case).map(|_| case)
    }

    /// Every jump that uses the table keeps its index among the entries.
    fn is_checked(&self, table: usize) -> bool {
        self.bounds
            .get(&table)
            .copied()
            .flatten()
            .is_some_and(|bound| bound <= self.program.tables[table].entries.len())
    }

    fn are_related(&self, one: SectionId, other: SectionId) -> bool {
        self.family(one) == self.family(other)
    }

    /// Control does not plainly run on into it.
    fn starts_block(&self, id: NodeId) -> bool {
        let mut before = (0..id).rev().take(LONGEST_PADDING).map(|id| &self.program[id]);
        let previous = before.find(|node| node.role != Role::Padding);
        !self.program[id].is_filler() && previous.is_none_or(|node| !node.flow.falls_through() || node.is_dead_end)
    }
}
