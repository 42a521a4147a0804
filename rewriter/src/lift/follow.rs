//! Follows a value forwards from the instruction that makes it, through copies, stack slots, branches and the
//! functions that it is passed to, and reports what is done with it. The search is bounded, so it may miss a use.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::{Flow, Node, NodeId, Program};
use crate::x86::registers::Registers;

/// How many instructions one search may visit.
const STEPS: usize = 192;
/// How many additions in a row to follow.
const SUMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Memory is accessed through it.
    Read,
    BranchedTo,
    Compared,
    /// In memory other than the stack.
    Stored,
    /// In a stack slot, from which it is followed on.
    Spilled,
    /// Returned, or passed to a function that is out of sight.
    HandedOn,
    /// The instruction's destination gets it, plus or minus something else.
    Added,
    /// A 32-bit register gets its low half, perhaps with something added or some low bits cleared.
    Narrowed,
    /// All 64 bits are taken for a number.
    Computed,
}

#[derive(Clone, Copy)]
pub struct Sighting {
    pub at: NodeId,
    pub fate: Fate,
    /// The register that holds the value there. With none, it is the instruction's memory operand.
    pub holder: Option<Register>,
    /// Every path to here comes straight from where the value was made.
    pub is_certain: bool,
}

/// A stack slot, by `%rsp` or `%rbp`.
type Slot = (Register, i64);

#[derive(Clone, Copy, Default, PartialEq)]
struct Holders {
    registers: Registers,
    /// Those that nothing has read yet, so that a call or a return is what they were set for.
    unread: Registers,
    slots: [Option<Slot>; 2],
    is_in_callee: bool,
}

impl Holders {
    fn in_register(register: Register) -> Self {
        let registers = Registers::of(register);
        Self { registers, unread: registers, ..Self::default() }
    }

    fn add_slot(&mut self, slot: Option<Slot>) {
        if slot.is_some() && !self.slots.contains(&slot) {
            self.slots = [slot, self.slots[0].or(self.slots[1])];
        }
    }

    fn retain_slots(&mut self, keeps: impl Fn(Slot) -> bool) {
        self.slots = self.slots.map(|slot| slot.filter(|&it| keeps(it)));
    }

    fn is_empty(&self) -> bool {
        self.registers.is_empty() && self.slots == [None; 2]
    }
}

impl Program {
    /// What becomes of the value that the instruction leaves in its first operand.
    pub(super) fn follow(&self, id: NodeId) -> Vec<Sighting> {
        let instruction = &self[id].operation.instruction;
        let mut first = Holders::in_register(instruction.op0_register());
        first.add_slot(slot_of(&self[id]).filter(|_| instruction.op0_kind() == OpKind::Memory));
        if instruction.mnemonic() == Mnemonic::Push {
            first = Holders { slots: [Some((Register::RSP, 0)), None], ..Holders::default() };
        }
        let mut sightings = Vec::new();
        // Paths join only at labels.
        let mut seen: Vec<(NodeId, Holders)> = Vec::new();
        let mut pending = Vec::from_iter(self[id].next().map(|next| (next, first, true)));
        for _ in 0..STEPS {
            let Some((at, mut holders, mut is_certain)) = pending.pop() else { break };
            let node = &self[at];
            if holders.is_empty() || node.is_label && seen.contains(&(at, holders)) {
                continue;
            }
            if node.is_label {
                seen.push((at, holders));
                is_certain = false;
            }
            let mut report = |fate, holder| sightings.push(Sighting { at, fate, holder, is_certain });
            if !step(node, &mut holders, &mut report) {
                continue;
            }
            if node.flow.is_call() {
                let registers = holders.registers & Registers::ARGUMENTS;
                let inside = Holders { registers, is_in_callee: true, ..Holders::default() };
                pending.extend(node.target().map(|callee| (callee, inside, false)));
                holders.registers = holders.registers & Registers::PRESERVED;
                holders.unread = Registers::NONE;
                // What follows a call that does not return is another path's code.
                if node.next().is_none_or(|next| self[next].is_label || self[next].is_filler()) {
                    continue;
                }
            } else {
                pending.extend(node.target().map(|target| (target, holders, false)));
            }
            pending.extend(node.next().map(|next| (next, holders, is_certain)));
        }
        sightings
    }

    /// What becomes of the result of an addition, and of the sums that are made from that.
    pub(super) fn follow_sum(&self, addition: NodeId) -> Vec<Sighting> {
        let (mut additions, mut sightings) = (vec![addition], Vec::new());
        for index in 0..SUMS {
            let Some(&addition) = additions.get(index) else { break };
            for sighting in self.follow(addition) {
                if sighting.fate == Fate::Added && !additions.contains(&sighting.at) {
                    additions.push(sighting.at);
                }
                sightings.push(sighting);
            }
        }
        sightings
    }
}

/// Reports what one instruction does with the value, and moves the holders past it. Returns whether to go on.
fn step(node: &Node, holders: &mut Holders, report: &mut impl FnMut(Fate, Option<Register>)) -> bool {
    let instruction = &node.operation.instruction;
    let holds = |register: &Register| holders.registers.has(*register) && node.effects.reads.has(*register);
    let slot = slot_of(node);
    let is_lea = instruction.mnemonic() == Mnemonic::Lea;
    let in_address = [instruction.memory_base(), instruction.memory_index()].into_iter().find(holds);
    let pointer = match instruction.is_string_instruction() {
        true => [Register::RSI, Register::RDI].into_iter().find(holds),
        false => in_address.filter(|_| !is_lea),
    };
    if pointer.is_some() {
        report(Fate::Read, pointer);
    }

    let is_move = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Pop);
    let source = (u32::from(is_move)..instruction.op_count()).rev().find_map(|operand| {
        let register = instruction.op_register(operand);
        match instruction.op_kind(operand) {
            OpKind::Memory if is_lea => in_address.map(|it| (operand, Some(it))),
            OpKind::Memory => (slot.is_some() && holders.slots.contains(&slot)).then_some((operand, None)),
            _ => holds(&register).then_some((operand, Some(register))),
        }
    });
    let top = Some((Register::RSP, 0));
    let mut is_copied = instruction.code() == Code::Pop_r64 && holders.slots.contains(&top);
    if let Some((operand, holder)) = source {
        // C++ tells a member function's address from an offset by its lowest bit, and then takes it for either.
        if instruction.mnemonic() == Mnemonic::Test && instruction.try_immediate(1).is_ok() {
            return false;
        }
        is_copied = is_whole_copy(instruction);
        fate(node, operand, slot.is_some()).inspect(|&fate| report(fate, holder));
    }
    let is_leaving = node.flow.is_direct() && node.target().is_none() || node.flow == Flow::IndirectCall;
    if node.flow == Flow::Return && holders.slots.contains(&top) {
        report(Fate::BranchedTo, None);
    } else if is_leaving && holders.unread.meets(Registers::ARGUMENTS - node.effects.reads)
        || node.flow == Flow::Return && !holders.is_in_callee && holders.unread.has(Register::RAX)
    {
        report(Fate::HandedOn, None);
    }

    let is_store = instruction.op0_kind() == OpKind::Memory && !is_comparison(instruction);
    let moved = stack_growth(node);
    holders.retain_slots(|it| !(is_store && Some(it) == slot));
    holders.retain_slots(|(base, _)| !node.effects.writes.has(base) || base == Register::RSP && moved.is_some());
    for (_, offset) in holders.slots.iter_mut().flatten().filter(|(base, _)| *base == Register::RSP) {
        *offset += moved.unwrap_or(0);
    }
    holders.retain_slots(|(base, offset)| base != Register::RSP || offset >= 0 || moved == Some(0));
    holders.registers = holders.registers - node.effects.writes;
    holders.unread = holders.unread - node.effects.mentions();
    if is_copied && instruction.mnemonic() == Mnemonic::Push {
        holders.add_slot(top);
    } else if is_copied && is_store {
        holders.add_slot(slot);
    } else if is_copied {
        holders.registers |= Registers::of(instruction.op0_register());
        holders.unread |= Registers::of(instruction.op0_register());
    }
    true
}

/// Of the value in that operand. A copy between registers has none.
fn fate(node: &Node, operand: u32, is_on_stack: bool) -> Option<Fate> {
    use Mnemonic::*;
    let instruction = &node.operation.instruction;
    let adds = match instruction.mnemonic() {
        Add | Inc | Dec => true,
        Lea => instruction.memory_base() != Register::None,
        Sub => operand == 0,
        _ => false,
    };
    let keeps_address = adds
        || is_copy(instruction)
        || instruction.mnemonic() == And && instruction.try_immediate(1).is_ok_and(|mask| (mask as i32) < 0);
    match instruction.op0_kind() {
        _ if matches!(node.flow, Flow::IndirectCall | Flow::IndirectJump) => Some(Fate::BranchedTo),
        _ if width(instruction) != 8 => {
            (instruction.op0_register().is_gpr32() && keeps_address).then_some(Fate::Narrowed)
        }
        _ if adds => Some(Fate::Added),
        _ if is_comparison(instruction) || instruction.mnemonic() == Sub => Some(Fate::Compared),
        _ if instruction.mnemonic() == Push => Some(Fate::Spilled),
        OpKind::Memory if is_copy(instruction) => Some(if is_on_stack { Fate::Spilled } else { Fate::Stored }),
        _ => (!keeps_address).then_some(Fate::Computed),
    }
}

fn is_comparison(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test)
}

fn is_copy(instruction: &Instruction) -> bool {
    let is_conditional = instruction.condition_code() != ConditionCode::None && instruction.op_count() == 2;
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Push) || is_conditional
}

fn is_whole_copy(instruction: &Instruction) -> bool {
    is_copy(instruction) && width(instruction) == 8
}

/// Of the first operand, in bytes.
fn width(instruction: &Instruction) -> usize {
    match instruction.op0_kind() {
        OpKind::Memory => instruction.memory_size().size(),
        _ => instruction.op0_register().size(),
    }
}

/// The stack slot that the instruction's memory operand names.
pub(super) fn slot_of(node: &Node) -> Option<Slot> {
    let instruction = &node.operation.instruction;
    let is_slot = matches!(instruction.memory_base(), Register::RSP | Register::RBP)
        && instruction.memory_index() == Register::None
        && instruction.mnemonic() != Mnemonic::Lea
        && !node.operation.is_linked();
    is_slot.then(|| (instruction.memory_base(), instruction.memory_displacement64() as i64))
}

/// By how many bytes the instruction lowers `%rsp`, if by a constant. A call counts with its return.
pub(super) fn stack_growth(node: &Node) -> Option<i64> {
    let instruction = &node.operation.instruction;
    if !node.effects.writes.has(Register::RSP) || node.flow.is_call() {
        return Some(0);
    }
    let constant = instruction.try_immediate(1).ok().map(|it| it as i64);
    match (instruction.mnemonic(), instruction.op0_register() == Register::RSP) {
        (Mnemonic::Sub, true) => constant,
        (Mnemonic::Add, true) => constant.map(i64::wrapping_neg),
        (Mnemonic::Lea, true) if instruction.memory_base() == Register::RSP => (instruction.memory_index()
            == Register::None)
            .then(|| (instruction.memory_displacement64() as i64).wrapping_neg()),
        (Mnemonic::Push | Mnemonic::Pushfq | Mnemonic::Popfq, _) | (Mnemonic::Pop, false) => {
            Some(-i64::from(instruction.stack_pointer_increment()))
        }
        _ => None,
    }
}
