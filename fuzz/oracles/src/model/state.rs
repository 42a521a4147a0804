//! What is known before each instruction, and what that lets it do.

use anyhow::{Context, Result, bail, ensure};
use iced_x86::{
    Code, CodeSize, FlowControl, Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};
use sfi_verifier::layout::{BASE_SLOT, DOMAIN_SIZE, GUARD_ZONE, MAP_DISTANCE, STACK_LIMIT_SLOT, private};
use sfi_verifier::{Protect, VerifiedImage};

use super::landing::Landings;
use super::{return_gate, writes};
use crate::forms::{has_memory, registers};

/// No allowed access is longer.
const LONGEST_ACCESS: u64 = 512;

#[derive(Clone, Copy, Default, PartialEq)]
enum Value {
    #[default]
    Unknown,
    /// Below 2^32.
    Offset,
    /// An offset whose byte in the map has been tested.
    TargetOffset(Landings),
    /// An offset that is below the stack limit.
    LimitedOffset,
    InDomain,
    /// The address at such an offset.
    Limited,
    Target(Landings),
    /// The value of an address expression.
    Sum(Address),
    /// That, exclusive-or an address in the domain.
    Difference(Address),
}

impl Value {
    fn is_in_domain(self) -> bool {
        matches!(self, Self::InDomain | Self::Limited | Self::Target(_))
    }
}

/// Base, index, scale and displacement, with 64-bit registers and no segment.
#[derive(Clone, Copy, PartialEq)]
struct Address(Register, Register, u32, u64);

impl Address {
    fn new(base: Register, index: Register, scale: u32, displacement: u64) -> Option<Self> {
        let is_flat = [base, index].iter().all(|register| *register == Register::None || register.is_gpr64());
        is_flat.then_some(Self(base, index, if index == Register::None { 1 } else { scale }, displacement))
    }

    fn uses(self, register: Register) -> bool {
        self.0 == register || self.1 == register
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    StackTop,
    At(u64),
    /// In the host thread's control block.
    Private(u64),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stack {
    #[default]
    Own,
    /// `%rsp` points at the private word `TARGET`.
    Hopped,
    /// `%rsp` is where the host's stack is free from.
    AtHost,
    /// A checked address has been pushed there.
    Pushed(Landings),
    /// `%rsp` may be any address of the host's.
    Foreign,
}

#[derive(Clone, Copy, Default)]
pub struct State {
    values: [Value; 16],
    stack: Stack,
    /// How far outside the domain `%rsp` may be.
    overhang: u64,
    /// How far inside the domain `%rsp` is known to be.
    margin: u64,
    /// The flags are those of this register's byte in the map, less this constant or an unknown.
    looked_up: Option<(Register, Option<u8>)>,
    /// The flags are those of this register's low half, less the stack limit.
    measured: Option<Register>,
    /// This holds a `Value::Target`, and only this thread can change it.
    stored: Option<(Slot, Landings)>,
    /// The flags say "zero" only if this is in the domain.
    compared: Option<Address>,
    /// This is in the domain.
    proved: Option<Address>,
}

impl State {
    fn value(&self, register: Register) -> Value {
        if register.is_gpr64() { self.values[register.number()] } else { Value::Unknown }
    }

    /// Keeps what holds however control comes to the next instruction.
    pub fn enter(&mut self, landings: Landings, is_fallen_into: bool) {
        let fallen = if is_fallen_into { *self } else { Self::default() };
        if landings.illegal {
            *self = fallen;
            return;
        }
        let is_own = landings.target && fallen.stack == Stack::Own;
        let stack = if is_own { Stack::Own } else { Stack::Foreign };
        *self = Self { stack, overhang: fallen.overhang, ..Self::default() };
        if landings.site && (!is_fallen_into || fallen.value(Register::R11).is_in_domain()) {
            self.values[Register::R11.number()] = Value::InDomain;
        }
    }

    pub fn run(&mut self, instruction: &Instruction, info: &InstructionInfo, image: &VerifiedImage) -> Result<()> {
        let before = *self;
        match (self.stack, instruction.code(), self.stored) {
            (Stack::Hopped | Stack::Pushed(_), Code::Retnq, _) => {
                let is_promised = image.returns_on_host_stack();
                ensure!(self.stack != Stack::Hopped || !is_promised, "it returns on the host's control block");
                return self.branch(instruction, &before, image);
            }
            (Stack::AtHost, Code::Push_rm64, Some((stored, landings))) if slot(instruction) == Some(stored) => {
                self.stack = Stack::Pushed(landings);
                return Ok(());
            }
            _ => {}
        }
        let mut uses = info.used_registers().iter().filter(|used| used.register().full_register() == Register::RSP);
        ensure!(
            self.stack == Stack::Own || uses.all(|used| used.access() == OpAccess::Write),
            "it uses %rsp, which is the host's"
        );
        for memory in info.used_memory() {
            self.access(instruction, memory, image)?;
        }
        for used in info.used_registers().iter().filter(|used| used.register().is_gpr() && writes(used.access())) {
            self.forget_addresses_using(used.register().full_register());
            match used.register().full_register() {
                Register::RSP => self.move_stack(instruction, info, &before, image)?,
                register => self.values[register.number()] = Value::Unknown,
            }
        }
        self.learn(instruction, &before, image.has_threads());
        self.branch(instruction, &before, image)
    }

    fn forget_addresses_using(&mut self, register: Register) {
        self.proved = self.proved.filter(|address| !address.uses(register));
        for value in &mut self.values {
            *value = match *value {
                Value::Sum(Address(Register::RSP, Register::None, _, distance))
                    if register == Register::RSP && (distance as i64).unsigned_abs() < self.margin =>
                {
                    Value::InDomain
                }
                Value::Sum(address) | Value::Difference(address) if address.uses(register) => Value::Unknown,
                other => other,
            };
        }
    }

    fn access(&mut self, instruction: &Instruction, memory: &UsedMemory, image: &VerifiedImage) -> Result<()> {
        if writes(memory.access()) {
            self.stored = None;
        }
        if memory.segment() == Register::FS {
            ensure!(image.has_threads() && is_private(instruction, memory), "it uses the host's thread pointer");
            return Ok(());
        }
        let distance = (memory.displacement() as i64).unsigned_abs();
        let is_contained = if memory.segment() == Register::GS {
            memory.address_size() == CodeSize::Code32
        } else if memory.address_size() == CodeSize::Code64
            && !instruction.is_ip_rel_memory_operand()
            && self.proved.is_some()
            && self.proved == Address::new(memory.base(), memory.index(), memory.scale(), memory.displacement())
        {
            true
        } else if memory.address_size() != CodeSize::Code64 || memory.index() != Register::None {
            false
        } else if memory.base() == Register::RSP {
            let is_near = self.overhang.saturating_add(distance) <= u64::from(GUARD_ZONE) - LONGEST_ACCESS;
            let is_certain = matches!(memory.access(), OpAccess::Read | OpAccess::Write | OpAccess::ReadWrite);
            if is_near && is_certain && instruction.encoding() == iced_x86::EncodingKind::Legacy {
                // It did not fault, so it was between the guard zones, and `%rsp` is that near to it.
                self.overhang = 0;
                self.margin = self.margin.max(u64::from(GUARD_ZONE) - distance);
            }
            is_near
        } else if memory.base() == Register::None {
            instruction.memory_base() == Register::RIP && memory.displacement() < DOMAIN_SIZE
        } else {
            distance == 0 && self.value(memory.base()).is_in_domain()
        };
        let is_permitted = image.protect() == Protect::Writes && !writes(memory.access());
        ensure!(is_contained || is_permitted, "it reaches {memory:?}");
        Ok(())
    }

    fn move_stack(
        &mut self,
        instruction: &Instruction,
        info: &InstructionInfo,
        before: &Self,
        image: &VerifiedImage,
    ) -> Result<()> {
        use Mnemonic as M;
        self.stored.take_if(|(slot, _)| *slot == Slot::StackTop);
        self.margin = 0;
        let is_named = registers(instruction)
            .any(|(operand, register)| register.full_register() == Register::RSP && writes(info.op_access(operand)));
        if !is_named {
            // It has accessed the stack, so `%rsp` is further from either end than this.
            ensure!(instruction.stack_pointer_increment().unsigned_abs() < GUARD_ZONE / 2 && self.overhang == 0);
            return Ok(());
        }
        ensure!(instruction.op0_register() == Register::RSP, "it writes part of %rsp, or as a second result");
        if let Some(stack) = hop(instruction) {
            self.stack = stack;
            return Ok(());
        }
        self.stack = Stack::Own;
        let constant = instruction.try_immediate(1).ok().map(|constant| constant as i64);
        let is_from_rsp = instruction.memory_base() == Register::RSP && instruction.memory_index() == Register::None;
        self.overhang = match (instruction.mnemonic(), constant) {
            (M::Add | M::Sub, Some(constant)) | (M::And, Some(constant @ ..0)) => {
                self.overhang + constant.unsigned_abs()
            }
            (M::Lea, _) if is_from_rsp => self.overhang + (instruction.memory_displacement64() as i64).unsigned_abs(),
            (M::Mov, _) if before.value(instruction.op1_register()).is_in_domain() => {
                let is_promised = image.heeds_stack_limit() && !image.has_threads();
                let is_limited = before.value(instruction.op1_register()) == Value::Limited;
                ensure!(is_limited || !is_promised, "%rsp could be past the stack limit");
                0
            }
            _ => bail!("%rsp could be anything"),
        };
        ensure!(self.overhang < GUARD_ZONE.into(), "%rsp could be past a guard zone");
        Ok(())
    }

    fn learn(&mut self, instruction: &Instruction, before: &Self, threads: bool) {
        let destination = instruction.op0_register();
        self.looked_up = None;
        self.compared = None;
        self.measured = None;
        if let Some(register) = before.measured.filter(|&register| before.value(register) == Value::Offset)
            && instruction.mnemonic() == Mnemonic::Jae
        {
            self.values[register.number()] = Value::LimitedOffset;
        }
        if let Some((register, other)) = before.looked_up
            && instruction.is_jcc_short_or_near()
            && before.value(register) == Value::Offset
        {
            let landings = Landings::past(instruction.condition_code(), other, threads);
            self.values[register.number()] = Value::TargetOffset(landings);
        }
        match instruction.mnemonic() {
            // With no register in it, only the size of the displacement shows a 32-bit address.
            Mnemonic::Lea if destination.is_gpr64() && instruction.memory_displ_size() != 4 => {
                let (base, index) = (instruction.memory_base(), instruction.memory_index());
                let address =
                    Address::new(base, index, instruction.memory_index_scale(), instruction.memory_displacement64());
                if let Some(address) =
                    address.filter(|address| !address.uses(destination) && destination != Register::RSP)
                {
                    self.values[destination.number()] = Value::Sum(address);
                }
            }
            Mnemonic::Xor if instruction.op1_register() == Register::RSP && before.overhang == 0 => {
                if let Value::Sum(address) = before.value(destination) {
                    self.values[destination.number()] = Value::Difference(address);
                }
            }
            Mnemonic::Shr if matches!(instruction.try_immediate(1), Ok(1..=32)) => {
                if let Value::Difference(address) = before.value(destination) {
                    self.compared = Some(address);
                }
            }
            Mnemonic::Jne => self.proved = before.compared,
            Mnemonic::Mov | Mnemonic::Lea if destination.is_gpr32() => {
                self.values[destination.number()] = Value::Offset
            }
            Mnemonic::Mov => {
                if let (Value::Target(landings), Some(slot)) =
                    (before.value(instruction.op1_register()), slot(instruction))
                    && (!threads || matches!(slot, Slot::Private(_)))
                {
                    self.stored = Some((slot, landings));
                }
            }
            Mnemonic::Add if destination.is_gpr64() && slot(instruction) == Some(Slot::At(BASE_SLOT.into())) => {
                self.values[destination.number()] = match before.value(destination) {
                    Value::Offset => Value::InDomain,
                    Value::LimitedOffset => Value::Limited,
                    Value::TargetOffset(landings) => Value::Target(landings),
                    _ => Value::Unknown,
                };
            }
            Mnemonic::Cmp if destination.is_gpr32() && slot(instruction) == Some(Slot::At(STACK_LIMIT_SLOT.into())) => {
                self.measured = Some(destination.full_register());
            }
            Mnemonic::Cmp => {
                let is_map_byte = instruction.op0_kind() == OpKind::Memory
                    && instruction.memory_size().size() == 1
                    && instruction.memory_segment() == Register::GS
                    && instruction.memory_base().is_gpr32()
                    && instruction.memory_index() == Register::None
                    && instruction.memory_displacement32().wrapping_add(MAP_DISTANCE) == 0;
                let other = instruction.try_immediate(1).ok().map(|constant| constant as u8);
                self.looked_up = is_map_byte.then(|| (instruction.memory_base().full_register(), other));
            }
            _ => {}
        }
    }

    fn branch(&self, instruction: &Instruction, before: &Self, image: &VerifiedImage) -> Result<()> {
        let taken_from = |source| before.stored.filter(|&(slot, _)| Some(slot) == source).map(|(_, landings)| landings);
        let landings = match (instruction.flow_control(), instruction.code()) {
            (FlowControl::Next | FlowControl::Exception | FlowControl::Interrupt, _) => return Ok(()),
            _ if instruction.op0_kind() == OpKind::NearBranch64 => {
                let offset = u32::try_from(instruction.near_branch64()).context("it leaves the domain")?;
                // This gate trusts no register.
                let is_exit = offset == return_gate(image);
                Some(if is_exit {
                    Landings { illegal: false, target: true, site: false }
                } else {
                    Landings::at(offset, image)
                })
            }
            (_, Code::Retnq) if let Stack::Pushed(landings) = before.stack => Some(landings),
            (_, Code::Retnq) if before.stack == Stack::Hopped => {
                taken_from(Some(Slot::Private(private::TARGET.into())))
            }
            (_, Code::Retnq | Code::Retnq_imm16) => taken_from(Some(Slot::StackTop)),
            (_, Code::Jmp_rm64 | Code::Call_rm64) => match before.value(instruction.op0_register()) {
                Value::Target(landings) => Some(landings),
                _ => taken_from(slot(instruction)),
            },
            _ => None,
        };
        let landings = landings.filter(|landings| !landings.illegal).context("it could go anywhere")?;
        ensure!(!landings.target || self.stack == Stack::Own, "it branches with the host's %rsp");
        ensure!(!landings.site || self.value(Register::R11).is_in_domain(), "a return site could get any %r11");
        ensure!(self.overhang == 0, "it branches with %rsp untried");
        Ok(())
    }
}

/// Where the instruction takes `%rsp`, if that is to the host's memory.
fn hop(instruction: &Instruction) -> Option<Stack> {
    let loads_stack_pointer = instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::RSP;
    match slot(instruction).filter(|_| loads_stack_pointer)? {
        Slot::Private(word) if word == u64::from(private::HOP_STACK) => Some(Stack::Hopped),
        Slot::Private(word) if word == u64::from(private::HOST_STACK) => Some(Stack::AtHost),
        _ => None,
    }
}

/// Whether an access through `%fs` shows nothing of the host's, and changes nothing that is trusted.
fn is_private(instruction: &Instruction, memory: &UsedMemory) -> bool {
    let (Some(Slot::Private(start)), size @ 1..) = (slot(instruction), memory.memory_size().size() as u64) else {
        return false;
    };
    let lies_in = |from: u32, to: u32| start >= from.into() && start.saturating_add(size) <= to.into();
    lies_in(private::SPILL.start, private::SPILL.end)
        || lies_in(private::THREAD_POINTER, private::THREAD_POINTER + 8) && !writes(memory.access())
        || hop(instruction).is_some()
}

fn slot(instruction: &Instruction) -> Option<Slot> {
    if !has_memory(instruction) || instruction.memory_index() != Register::None {
        return None;
    }
    match (instruction.memory_segment(), instruction.memory_base(), instruction.memory_displacement64()) {
        (Register::FS, Register::None, offset) => Some(Slot::Private(offset)),
        (Register::FS | Register::GS, ..) => None,
        (_, Register::RSP, 0) => Some(Slot::StackTop),
        (_, Register::RIP, offset) => Some(Slot::At(offset)),
        _ => None,
    }
}
