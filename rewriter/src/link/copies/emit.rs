//! Writes a graph's code, and notes which original instruction each part of it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result};
use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};
use sfi_verifier::layout::{BASE_SLOT, IMAGE_START};

use super::blocks::{TARGETS, condition};
use super::functions::{FunctionId, Functions};
use super::graph::{Graph, Node, NodeId, Step, To};
use crate::x86::assembler::{Assembler, Destination, Jump, Label, Position};
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::part;
use crate::x86::runtime::Runtime;
use crate::x86::slots::Slot;

/// No guard saves `%rsp`, so its slot is free even between the instructions of one that has borrowed a register.
const SPARE_SLOT: Slot = Slot::Register(Register::RSP);

/// Signed, since threads that race may take a count below zero.
const IF_NOT_GREATER: Jump = Jump::If(0xe);

/// The base slot's address, as the module sees it.
const BASE: i64 = BASE_SLOT as i64 - IMAGE_START as i64;

pub struct Copies {
    /// The address of `code`.
    pub start: u64,
    pub code: Vec<u8>,
    /// In order, and with no gaps.
    pub fragments: Vec<Fragment>,
    /// From a block's address to that of its main copy.
    pub moved: BTreeMap<u64, u64>,
    /// The places in the original that the copies lead to.
    pub exits: BTreeSet<u64>,
}

/// A run of code that all comes from one function.
pub struct Fragment {
    /// In [`Copies::code`].
    pub offsets: Range<u32>,
    pub function: FunctionId,
    /// It starts where the function does.
    pub is_entry: bool,
    /// Each offset from which the state is that before another instruction of the original, with its address.
    pub origins: Vec<(u32, u64)>,
}

impl Fragment {
    /// Cuts it wherever a fact about the origin changes.
    pub fn runs<T: PartialEq>(&self, fact: impl Fn(u64) -> T) -> impl Iterator<Item = (Range<u32>, T)> {
        let mut starts: Vec<(u32, T)> = self.origins.iter().map(|&(offset, origin)| (offset, fact(origin))).collect();
        starts.dedup_by(|later, earlier| later.1 == earlier.1);
        let ends: Vec<u32> = starts.iter().skip(1).map(|start| start.0).chain([self.offsets.end]).collect();
        starts.into_iter().zip(ends).map(|((start, fact), end)| (start..end, fact))
    }
}

struct Mark {
    position: Position,
    function: FunctionId,
    origin: u64,
    is_entry: bool,
}

struct Emitter<'a> {
    functions: &'a Functions<'a>,
    graph: &'a Graph,
    threads: bool,
    code: Assembler,
    marks: Vec<Mark>,
    exits: BTreeSet<u64>,
    /// Whether control may run on from the last node into the next.
    is_falling: bool,
}

pub fn emit(functions: &Functions, graph: &Graph, start: u64, threads: bool) -> Result<Copies> {
    // Label n is node n.
    let code = Assembler::new(graph.nodes.len());
    let mut emitter =
        Emitter { functions, graph, threads, code, marks: Vec::new(), exits: BTreeSet::new(), is_falling: false };
    for (index, &id) in graph.order.iter().enumerate() {
        emitter.node(id, graph.order.get(index + 1).copied())?;
    }
    let Emitter { code, marks, exits, .. } = emitter;
    let mut assembled = code.finish()?;
    for fixup in &assembled.fixups {
        let end = start as i64 + i64::from(fixup.at) + i64::from(fixup.bias);
        let distance = (BASE + fixup.reference.addend - end) as i32;
        assembled.code[fixup.at as usize..][..4].copy_from_slice(&distance.to_le_bytes());
    }
    let address = |id: NodeId| start + u64::from(assembled.label_offset(Label(id as u32)));
    let moved = graph.main_copies.iter().map(|(&block, &id)| (block, address(id))).collect();
    let fragments = fragments(&marks, |mark| assembled.offset(mark.position), assembled.code.len() as u32);
    Ok(Copies { start, code: assembled.code, fragments, moved, exits })
}

fn fragments(marks: &[Mark], offset: impl Fn(&Mark) -> u32, size: u32) -> Vec<Fragment> {
    let mut fragments: Vec<Fragment> = Vec::new();
    let mut is_entry = false;
    for (mark, end) in marks.iter().zip(marks.iter().skip(1).map(&offset).chain([size])) {
        let (start, function) = (offset(mark), mark.function);
        is_entry |= mark.is_entry;
        if start == end {
            continue;
        }
        match fragments.last_mut().filter(|last| last.function == function && !is_entry) {
            Some(last) => {
                last.offsets.end = end;
                last.origins.push((start, mark.origin));
            }
            None => fragments.push(Fragment {
                offsets: start..end,
                function,
                is_entry,
                origins: vec![(start, mark.origin)],
            }),
        }
        is_entry = false;
    }
    fragments
}

/// Every address is named by its distance from the base slot, as the guards' slots are.
fn reference(address: u64) -> Reference {
    Reference::relative(Target::Runtime(Runtime::Base), (address as i64).wrapping_sub(BASE))
}

/// The low half of the address, in any domain.
fn offset_in_domain(address: u64) -> u32 {
    IMAGE_START.wrapping_add(address as u32)
}

impl Emitter<'_> {
    fn node(&mut self, id: NodeId, following: Option<NodeId>) -> Result<()> {
        let node = &self.graph.nodes[id];
        let first = node.steps.first().map_or(node.last, |&(origin, _)| origin);
        if let Some(alignment) = node.alignment {
            if self.is_falling {
                self.mark(node, first);
            }
            self.code.align(alignment.boundary, alignment.most_padding);
        }
        self.code.bind(Label(id as u32));
        self.mark(node, first);
        self.marks.last_mut().expect("it was just added").is_entry = node.is_entry;
        for (origin, step) in &node.steps {
            self.mark(node, *origin);
            self.step(node, *origin, step)?;
        }
        let follows = |to: To| following.is_some() && self.graph.node_of(to) == following;
        let (branch, next) = match (node.branch.map(|(jump, edge)| (jump, edge.to)), node.next) {
            (Some((Jump::If(condition), to)), Some(next))
                if follows(to) || !follows(next.to) && node.branch.is_some_and(|(_, it)| it.weight < next.weight) =>
            {
                (Some((Jump::If(condition ^ 1), next.to)), Some(to))
            }
            (branch, next) => (branch, next.map(|edge| edge.to)),
        };
        self.is_falling = next.is_some_and(follows);
        let next = next.filter(|&to| !follows(to)).map(|to| (Jump::Always, to));
        for (jump, to) in branch.into_iter().chain(next) {
            self.mark(node, node.last);
            let destination = self.destination(to);
            self.code.jump(jump, destination);
        }
        Ok(())
    }

    /// An origin may be in another function, where a call or a return has been inlined. After a call that ends its
    /// function it may be in none, or in the next, and then nothing runs in that state.
    fn mark(&mut self, node: &Node, origin: u64) {
        let function = self.functions.containing(origin).unwrap_or(node.function);
        self.marks.push(Mark { position: self.code.position(), function, origin, is_entry: false });
    }

    fn destination(&mut self, to: To) -> Destination {
        match (self.graph.node_of(to), to) {
            (Some(id), _) | (_, To::Node(id)) => Destination::Label(Label(id as u32)),
            (None, To::Block(address) | To::Original(address)) => {
                self.exits.insert(address);
                Destination::Linked(reference(address))
            }
        }
    }

    fn step(&mut self, node: &Node, origin: u64, step: &Step) -> Result<()> {
        let top = MemoryOperand::with_base(Register::RSP);
        match *step {
            Step::Copy(ref range) => self.functions.text.instructions(range.clone()).try_for_each(|instruction| {
                self.mark(node, instruction.ip());
                self.copy(&instruction, None)
            }),
            Step::CopyShared(ref range) => {
                self.functions.text.instructions(range.clone()).try_for_each(|it| self.copy(&it, None))
            }
            Step::CallThrough(ref range, register) => {
                for instruction in self.functions.text.instructions(range.clone()) {
                    match instruction.code() {
                        Code::Jmp_rm64 => self.put(Instruction::with1(Code::Call_rm64, register)?)?,
                        _ => self.copy(&instruction, Some(origin))?,
                    }
                }
                Ok(())
            }
            Step::Call(to) => {
                let destination = self.destination(to);
                self.code.call(destination);
                Ok(())
            }
            Step::CompareTarget(register, address) => {
                self.put(Instruction::with2(Code::Cmp_rm32_imm32, part(register, 4), offset_in_domain(address))?)
            }
            Step::ZeroExtend(register) => {
                self.put(Instruction::with2(Code::Mov_r32_rm32, part(register, 4), part(register, 4))?)
            }
            Step::LoadAddress(register, address) => {
                self.at(address, |it| Instruction::with2(Code::Lea_r64_m, register, it))
            }
            Step::PushAddress(address) => {
                self.exits.insert(address);
                self.at(address, |it| Instruction::with2(Code::Lea_r64_m, Register::R11, it))?;
                self.put(Instruction::with1(Code::Push_r64, Register::R11)?)
            }
            Step::CompareReturnAddress(address) => {
                self.put(Instruction::with2(Code::Cmp_rm32_imm32, top, offset_in_domain(address))?)
            }
            Step::Pop => self.put(Instruction::with1(Code::Pop_r64, Register::R11)?),
            Step::Save(register) => self.save(register),
            Step::Restore(register) => self.restore(register),
            Step::Count(counter) => self.count(counter),
            Step::NoteTarget(register, targets) => self.note_target(part(register, 4), targets),
        }
    }

    /// The only branch that gets here is a guard's, when its check fails. It goes to `miss`, or where it did.
    fn copy(&mut self, instruction: &Instruction, miss: Option<u64>) -> Result<()> {
        if instruction.op0_kind() == OpKind::NearBranch64 {
            let destination = self.destination(To::Original(miss.unwrap_or(instruction.near_branch64())));
            self.code.jump(condition(instruction).context("a guard counts in %ecx")?, destination);
        } else if instruction.mnemonic() == Mnemonic::Nop {
            // It aligned the original.
        } else if instruction.is_ip_rel_memory_operand() {
            let displacement = Some(reference(instruction.ip_rel_memory_address()));
            self.code.operation(Operation { instruction: *instruction, displacement, immediate: None })?;
        } else {
            self.code.raw(self.functions.text.bytes(instruction.ip()..instruction.next_ip()));
        }
        Ok(())
    }

    fn put(&mut self, instruction: Instruction) -> Result<()> {
        self.code.operation(instruction.into())
    }

    /// The instruction that `make` builds around an operand for the address.
    fn at(
        &mut self,
        address: u64,
        make: impl FnOnce(MemoryOperand) -> Result<Instruction, iced_x86::IcedError>,
    ) -> Result<()> {
        let instruction = make(MemoryOperand::with_base(Register::RIP))?;
        self.code.operation(Operation { instruction, displacement: Some(reference(address)), immediate: None })
    }

    fn save(&mut self, register: Register) -> Result<()> {
        let (slot, displacement) = SPARE_SLOT.operand(self.threads);
        let instruction = Instruction::with2(Code::Mov_rm64_r64, slot, register)?;
        self.code.operation(Operation { instruction, displacement, immediate: None })
    }

    fn restore(&mut self, register: Register) -> Result<()> {
        let (slot, displacement) = SPARE_SLOT.operand(self.threads);
        let instruction = Instruction::with2(Code::Mov_r64_rm64, register, slot)?;
        self.code.operation(Operation { instruction, displacement, immediate: None })
    }

    /// It borrows a register that unwind rules seldom use.
    fn count(&mut self, counter: u64) -> Result<()> {
        const SCRATCH: Register = Register::R9;
        self.save(SCRATCH)?;
        self.at(counter, |it| Instruction::with2(Code::Mov_r64_rm64, SCRATCH, it))?;
        self.put(Instruction::with2(Code::Lea_r64_m, SCRATCH, MemoryOperand::with_base_displ(SCRATCH, 1))?)?;
        self.at(counter, |it| Instruction::with2(Code::Mov_rm64_r64, it, SCRATCH))?;
        self.restore(SCRATCH)
    }

    /// Misra and Gries's summary. A known target gains one, a new one takes a free entry, and otherwise all lose one.
    fn note_target(&mut self, target: Register, table: u64) -> Result<()> {
        let entries = [(); TARGETS].map(|()| self.code.new_label()).into_iter().zip((table..).step_by(16));
        let done = self.code.new_label();
        for (found, entry) in entries.clone() {
            self.at(entry, |it| Instruction::with2(Code::Cmp_rm32_r32, it, target))?;
            self.code.jump(Jump::IF_ZERO, Destination::Label(found));
        }
        for (found, entry) in entries.clone() {
            self.at(entry + 8, |it| Instruction::with2(Code::Cmp_rm64_imm8, it, 0))?;
            self.code.jump(IF_NOT_GREATER, Destination::Label(found));
        }
        entries.clone().try_for_each(|(_, entry)| self.at(entry + 8, |it| Instruction::with1(Code::Dec_rm64, it)))?;
        for (found, entry) in entries {
            self.code.jump(Jump::Always, Destination::Label(done));
            self.code.bind(found);
            self.at(entry, |it| Instruction::with2(Code::Mov_rm32_r32, it, target))?;
            self.at(entry + 8, |it| Instruction::with1(Code::Inc_rm64, it))?;
        }
        self.code.bind(done);
        Ok(())
    }
}
