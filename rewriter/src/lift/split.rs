//! Gives each function a section of its own, as `-ffunction-sections` would have, so that the linker can drop those
//! that nothing reaches. Only exact code is cut, and only where nothing but a relocation need lead across.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use iced_x86::Mnemonic;
use object::elf;

use super::{CodeSection, Node, Program, Role};
use crate::elf::{Object, Place, Relocation, Section, SectionId, is_got_entry};
use crate::read::frames::Frames;
use crate::x86::operation::Target;

/// A relocation, by its section and its offset there.
type Field = (SectionId, u64);

/// What cutting one section takes.
#[derive(Default)]
struct Plan {
    /// Each must stay in one piece, from its first byte to its last.
    spans: Vec<Range<i64>>,
    /// The relocations that name the section's own symbol, each with the offset that it means.
    references: Vec<(Field, i64)>,
    /// Relocations for the distances that the assembler worked out, each with the offset that it means.
    resolved: Vec<(Relocation, i64)>,
}

/// Returns whether it cut anything. `program` and `frames` then no longer describe the object.
pub fn by_function(object: &mut Object, program: &Program, frames: &Frames) -> bool {
    // DWARF gives distances between functions with no relocation. A shared object is in pieces already.
    if object.has_dwarf() || object.image.is_some() {
        return false;
    }
    let is_candidate = |code: &&CodeSection| {
        code.doubt.is_none()
            && !code.is_open
            && object[code.id].is_ordinary_code()
            && object[code.id].group.is_none()
            && program.nodes_of(code).iter().any(|node| node.starts_function && node.offset != 0)
    };
    let mut plans: BTreeMap<SectionId, Plan> =
        program.sections.iter().filter(is_candidate).map(|code| (code.id, Plan::default())).collect();
    if plans.is_empty() {
        return false;
    }
    find_references(object, program, &mut plans);
    let symbols = object.symbols.iter().filter(|it| it.st_type != elf::STT_SECTION);
    for (start, size) in symbols.filter_map(|it| Some((it.place()?, it.size))).chain(frames.extents()) {
        if let Some(plan) = plans.get_mut(&start.section) {
            plan.spans.push(start.offset..start.offset.saturating_add_unsigned(size.saturating_sub(1)));
        }
    }
    let dead_ends = frames.dead_ends(object);
    let mut starts = BTreeMap::new();
    for code in &program.sections {
        let Some(plan) = plans.get_mut(&code.id) else { continue };
        let nodes = program.nodes_of(code);
        plan.add_code(&object[code.id], code, nodes, |at| dead_ends.contains(&Place { section: code.id, offset: at }));
        starts.insert(code.id, plan.starts(nodes, object[code.id].sh_addralign));
    }
    starts.retain(|_, starts| starts.len() > 1);
    cut(object, &starts, &plans);
    !starts.is_empty()
}

/// Drops the plan for a section if a reference to it is not understood.
fn find_references(object: &Object, program: &Program, plans: &mut BTreeMap<SectionId, Plan>) {
    for id in object.section_ids() {
        for relocation in &object[id].relocations {
            let symbol = &object[relocation.symbol];
            let Some((section, plan)) = symbol.section.and_then(|it| Some((it, plans.get_mut(&it)?))) else { continue };
            let value = symbol.value as i64;
            match meant_addend(program, Place { section: id, offset: relocation.offset as i64 }, relocation) {
                None => drop(plans.remove(&section)),
                Some(addend) if symbol.st_type == elf::STT_SECTION => {
                    plan.references.push(((id, relocation.offset), addend))
                }
                Some(addend) => plan.add_span(value, value.wrapping_add(addend)),
            }
        }
    }
}

/// Without what makes up for the field's distance from the end of its instruction, or from the start of its table.
fn meant_addend(program: &Program, field: Place, relocation: &Relocation) -> Option<i64> {
    if is_got_entry(relocation.r_type) {
        return Some(0);
    }
    let Some(index) = program.section_index(field.section) else {
        let distance = program.table_at(field).map_or(0, |table| field.offset - table.start.offset);
        return Some(relocation.addend.wrapping_sub(distance));
    };
    let node = program.nodes_up_to(&program.sections[index], field.offset).last()?;
    let mut references = [node.operation.displacement, node.operation.immediate].into_iter().flatten();
    let mut own = references.by_ref().filter(|it| { it.target } == Target::Symbol(relocation.symbol));
    own.next().filter(|_| own.next().is_none() && field.offset < node.end().into()).map(|it| it.addend)
}

impl Plan {
    fn add_span(&mut self, one: i64, other: i64) {
        self.spans.push(one.min(other)..one.max(other));
    }

    fn add_code(&mut self, section: &Section, code: &CodeSection, nodes: &[Node], is_dead_end: impl Fn(i64) -> bool) {
        let mut falls = false;
        for node in nodes {
            let (start, end) = (i64::from(node.offset), i64::from(node.end()));
            if node.role != Role::Padding || node.is_label || node.is_address_taken {
                falls = node.flow.falls_through() && !(node.flow.is_call() && is_dead_end(end));
                falls &= node.is_reached || !node.is_filler() || node.is_address_taken;
            }
            if falls {
                self.add_span(start, end);
            }
            let is_resolved = section.relocations_in(start as u64, end as u64).is_empty();
            let Some(reference) = node.operation.displacement.filter(|_| is_resolved) else { continue };
            // The field of either comes last in its instruction.
            let is_long =
                node.flow.is_direct() && node.length >= 5 || node.operation.instruction.mnemonic() == Mnemonic::Lea;
            if is_long && node.role == Role::Original {
                let (offset, addend) = (end as u64 - 4, reference.addend - 4);
                let relocation = Relocation { offset, r_type: elf::R_X86_64_PC32, symbol: code.symbol, addend };
                self.resolved.push((relocation, reference.addend));
            } else {
                self.add_span(start, reference.addend);
            }
        }
    }

    /// Of the pieces. Each keeps the section's alignment, and so that of all that is in it.
    fn starts(&mut self, nodes: &[Node], alignment: u64) -> Vec<i64> {
        self.spans.sort_unstable_by_key(|span| span.start);
        let (mut starts, mut spans, mut furthest) = (vec![0], self.spans.iter().peekable(), 0);
        for node in nodes.iter().filter(|node| node.starts_function && u64::from(node.offset) % alignment.max(1) == 0) {
            let start = i64::from(node.offset);
            while let Some(span) = spans.next_if(|span| span.start < start) {
                furthest = furthest.max(span.end);
            }
            starts.extend((furthest < start).then_some(start));
        }
        starts
    }
}

fn cut(object: &mut Object, starts: &BTreeMap<SectionId, Vec<i64>>, plans: &BTreeMap<SectionId, Plan>) {
    let mut pieces: HashMap<SectionId, Vec<(i64, SectionId)>> = HashMap::new();
    for (&id, starts) in starts {
        let mut add = |&start: &i64| {
            let name = [&object[id].name, format!(".{start:#x}").as_bytes()].concat().into();
            let Section { sh_type, sh_flags, sh_addralign, .. } = object[id];
            (start, object.add_section(Section { name, sh_type, sh_flags, sh_addralign, ..Section::default() }))
        };
        pieces.insert(id, [(0, id)].into_iter().chain(starts[1..].iter().map(&mut add)).collect());
    }
    let piece_at = |id: SectionId, offset: i64| {
        let pieces = pieces.get(&id)?;
        Some(pieces[pieces.partition_point(|&(start, _)| start <= offset).max(1) - 1])
    };
    // Relocations first, while each is still where its plan says.
    for (&id, plan) in plans.iter().filter(|(id, _)| starts.contains_key(id)) {
        let retarget = |object: &mut Object, relocation: Relocation, meant: i64| {
            let (start, piece) = piece_at(id, meant).expect("the section is cut");
            Relocation {
                symbol: object.section_symbol(piece),
                addend: relocation.addend.wrapping_sub(start),
                ..relocation
            }
        };
        for &((section, offset), meant) in &plan.references {
            let index = object[section].relocations.partition_point(|it| it.offset < offset);
            let old = object[section].relocations[index];
            object[section].relocations[index] = retarget(object, old, meant);
        }
        let leaves =
            |(relocation, meant): &&(Relocation, i64)| piece_at(id, relocation.offset as i64) != piece_at(id, *meant);
        let added: Vec<Relocation> =
            plan.resolved.iter().filter(leaves).map(|&(it, meant)| retarget(object, it, meant)).collect();
        object[id].relocations.extend(added);
        object[id].relocations.sort_by_key(|relocation| relocation.offset);
    }
    for symbol in object.symbols.iter_mut().filter(|symbol| symbol.st_type != elf::STT_SECTION) {
        if let Some((start, piece)) = symbol.section.and_then(|id| piece_at(id, symbol.value as i64)) {
            (symbol.section, symbol.value) = (Some(piece), symbol.value.wrapping_sub(start as u64));
        }
    }
    for &id in starts.keys() {
        let (mut data, mut relocations) = (object[id].data.to_vec(), std::mem::take(&mut object[id].relocations));
        for &(start, piece) in pieces[&id].iter().rev() {
            let own = relocations.split_off(relocations.partition_point(|it| it.offset < start as u64));
            object[piece].relocations =
                own.into_iter().map(|it| Relocation { offset: it.offset - start as u64, ..it }).collect();
            object[piece].data = data.split_off(start as usize).into();
        }
    }
}
