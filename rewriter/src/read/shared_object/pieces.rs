//! Cuts the code into pieces, so that a doubt about one function costs no other its speed.
//!
//! Unwind entries and symbols describe most functions. What lies between those is cut wherever
//! something refers to it, and a part counts as a function only if it is code from end to end.

use std::collections::HashSet;
use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind};

use super::spans::Span;
use super::survey::{Survey, instructions};
use crate::elf::image::index_at;

/// Fewer bytes than this might be data that decodes by chance, unless something calls them.
const CONVINCING_SIZE: u64 = 64;

#[derive(Default)]
pub struct Plan {
    pub pieces: Vec<Span>,
    /// The functions that nothing described.
    pub found: Vec<Range<u64>>,
    /// The starts of all functions, in order.
    functions: Vec<u64>,
    /// The starts of spans that may be data.
    pub unknown: Vec<u64>,
    /// For each byte of the image up to the code's end.
    pub starts: Vec<Start>,
    /// For each piece, the number of one that stands for its family, or of one that leads there.
    parents: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    None,
    /// The instruction before it plainly runs on into it.
    Inner,
    Block,
}

/// What a linear decoding of a span shows.
struct Shape {
    /// Where the padding at its end starts.
    body_end: u64,
    falls_through: bool,
    looks_like_code: bool,
}

impl Plan {
    /// `entries` are known to be functions, and `named` are all the addresses that anything takes. Both are sorted.
    pub fn new(memory: &[u8], spans: &[Span], survey: &Survey, entries: &[u64], named: &[u64]) -> Self {
        let end = spans.last().map_or(0, |span| span.addresses.end);
        let mut plan = Self { starts: vec![Start::None; end as usize], ..Self::default() };
        let labels = return_labels(survey, entries);
        let mut cuts: Vec<u64> = named.iter().filter(|it| !labels.contains(it)).chain(entries).copied().collect();
        cuts.sort_unstable();
        let parts: Vec<Span> = spans.iter().flat_map(|span| cut(memory, span, &cuts)).collect();
        let shapes: Vec<Shape> = parts.iter().map(|part| plan.decode(memory, &part.addresses)).collect();
        let is_code = convincing(&parts, &shapes, entries);

        let mut targets: Vec<u64> = survey.jumps.iter().map(|jump| jump.to).chain(cuts).collect();
        targets.sort_unstable();
        let mut is_open = false;
        for ((part, shape), is_code) in parts.into_iter().zip(shapes).zip(is_code) {
            let Range { start, end } = part.addresses;
            let is_padding = !part.is_described && shape.body_end == start;
            match plan.pieces.last_mut().filter(|last| last.addresses.end == start && (is_open || is_padding)) {
                Some(last) => {
                    last.addresses.end = end;
                    last.is_described &= part.is_described || is_padding;
                }
                None => plan.pieces.push(part.clone()),
            }
            let is_unknown = !part.is_described && !is_padding && !is_code;
            if is_unknown {
                plan.unknown.push(start);
            } else if !part.is_described && !is_padding {
                plan.found.push(start..shape.body_end);
            }
            // The end of a table is the next function's start, so that function shares its fate.
            is_open = is_open && is_padding
                || shape.falls_through
                || is_unknown
                || !within(&targets, &(shape.body_end..end)).is_empty();
        }
        plan.find_families(survey, spans);
        plan
    }

    fn decode(&mut self, memory: &[u8], range: &Range<u64>) -> Shape {
        let mut shape = Shape { body_end: range.start, falls_through: false, looks_like_code: true };
        if memory[range.start as usize..range.end as usize].iter().all(|&byte| byte == 0) {
            return shape;
        }
        let mut start = Start::Block;
        let mut branches = Vec::new();
        for instruction in instructions(memory, range) {
            self.starts[instruction.ip() as usize] = start;
            if is_filler(&instruction) {
                continue;
            }
            let flow = instruction.flow_control();
            start = if matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
                Start::Inner
            } else {
                Start::Block
            };
            shape.body_end = instruction.next_ip().min(range.end);
            shape.falls_through = instruction.is_invalid()
                || !matches!(
                    flow,
                    FlowControl::Return
                        | FlowControl::UnconditionalBranch
                        | FlowControl::IndirectBranch
                        | FlowControl::Exception
                );
            shape.looks_like_code &= !instruction.is_invalid()
                && !instruction.is_privileged()
                && !memory[instruction.ip() as usize..].starts_with(&[0, 0]);
            branches.extend((instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64()));
        }
        let is_sound =
            |&to: &u64| self.starts.get(to as usize).is_some_and(|&it| it != Start::None || !range.contains(&to));
        shape.looks_like_code &= branches.iter().all(is_sound);
        shape
    }

    fn find_families(&mut self, survey: &Survey, spans: &[Span]) {
        self.parents = (0..self.pieces.len() as u32).collect();
        for index in 1..self.pieces.len() {
            let (before, piece) = (&self.pieces[index - 1], &self.pieces[index]);
            if !before.is_described && !piece.is_described && before.addresses.end == piece.addresses.start {
                self.relate(index - 1, index);
            }
        }
        // A plain jump to a function's start is a tail call, and its address is a function pointer.
        let described = spans.iter().filter(|span| span.is_described).map(|span| span.addresses.start);
        self.functions = described.chain(self.found.iter().map(|function| function.start)).collect();
        self.functions.sort_unstable();
        let jumps = survey.jumps.iter().map(|jump| (jump.from, jump.to, jump.is_conditional));
        for (from, to, is_conditional) in jumps.chain(survey.taken.iter().map(|&(from, to)| (from, to, false))) {
            if let (Some(source), Some(destination)) = (self.piece_at(from), self.piece_at(to))
                && source != destination
                && (is_conditional || !self.is_function(to))
                && !survey.stubs.contains_key(&to)
            {
                self.relate(source, destination);
            }
        }
    }

    pub fn is_function(&self, address: u64) -> bool {
        self.functions.binary_search(&address).is_ok()
    }

    pub fn functions_in(&self, range: &Range<u64>) -> &[u64] {
        within(&self.functions, range)
    }

    pub fn piece_at(&self, address: u64) -> Option<usize> {
        index_at(&self.pieces, address, |piece| &piece.addresses)
    }

    pub fn family(&mut self, mut piece: usize) -> u32 {
        while self.parents[piece] as usize != piece {
            self.parents[piece] = self.parents[self.parents[piece] as usize];
            piece = self.parents[piece] as usize;
        }
        piece as u32
    }

    pub fn family_at(&mut self, address: u64) -> Option<u32> {
        self.piece_at(address).map(|piece| self.family(piece))
    }

    pub fn relate(&mut self, one: usize, other: usize) {
        let (one, other) = (self.family(one), self.family(other));
        self.parents[one.max(other) as usize] = one.min(other);
    }
}

/// The addresses that directly follow a call and are taken with no function's entry in between. They start no function.
fn return_labels(survey: &Survey, entries: &[u64]) -> HashSet<u64> {
    let function = |address: u64| entries.partition_point(|&entry| entry <= address);
    let is_label = |&&(from, to): &&(u64, u64)| {
        survey.return_addresses.binary_search(&to).is_ok() && function(from) == function(to)
    };
    survey.taken.iter().filter(is_label).map(|&(_, to)| to).collect()
}

/// The part of a sorted list that is in the range.
fn within<'a>(sorted: &'a [u64], range: &Range<u64>) -> &'a [u64] {
    let rest = &sorted[sorted.partition_point(|&it| it < range.start)..];
    &rest[..rest.partition_point(|&it| it < range.end)]
}

/// Cuts a span that nothing describes after the padding that it starts with, and at each of `cuts`.
fn cut(memory: &[u8], span: &Span, cuts: &[u64]) -> Vec<Span> {
    let mut bounds = vec![span.addresses.start, span.addresses.end];
    if !span.is_described {
        bounds.extend(within(cuts, &span.addresses));
        let first = within(cuts, &span.addresses).first().copied().unwrap_or(span.addresses.end);
        bounds.extend(instructions(memory, &(span.addresses.start..first)).find(|it| !is_filler(it)).map(|it| it.ip()));
        bounds.sort_unstable();
        bounds.dedup();
    }
    bounds.windows(2).map(|pair| Span { addresses: pair[0]..pair[1], ..*span }).collect()
}

/// For each part that nothing describes, whether it is code beyond reasonable doubt.
fn convincing(parts: &[Span], shapes: &[Shape], entries: &[u64]) -> Vec<bool> {
    let all: Vec<_> = parts.iter().zip(shapes).collect();
    let is_candidate = |(part, shape): &(&Span, &Shape)| !part.is_described && shape.looks_like_code;
    let mut verdicts = Vec::with_capacity(parts.len());
    for run in all.chunk_by(|a, b| is_candidate(a) && is_candidate(b) && a.0.addresses.end == b.0.addresses.start) {
        let size: u64 = run.iter().map(|(part, shape)| shape.body_end - part.addresses.start).sum();
        // Data seldom ends in a return or a jump.
        let closed =
            run.iter().rposition(|(part, shape)| !shape.falls_through && shape.body_end > part.addresses.start);
        verdicts.extend(run.iter().enumerate().map(|(index, it)| {
            let is_entry = entries.binary_search(&it.0.addresses.start).is_ok();
            is_candidate(it) && (is_entry || size >= CONVINCING_SIZE && Some(index) <= closed)
        }));
    }
    verdicts
}

fn is_filler(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop || instruction.code() == Code::Int3
}
