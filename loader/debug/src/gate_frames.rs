//! A name and unwind rules for the gate area, so that a backtrace crosses between stacks.
//!
//! The host's side of each crossing hangs from a `CallFrame`. The thread points to its innermost one. The
//! rule for a way in leaves the next one out, tagged, as the caller's `%r11`, which other rules pass on unchanged.

use std::mem::offset_of;

use gimli::write::{
    Address, AttributeValue, CallFrameInstruction as Rule, CommonInformationEntry, DwarfUnit, EndianVec, Expression,
    FrameDescriptionEntry, FrameTable, Result, Sections,
};
use gimli::{DwOp, Encoding, Format, LittleEndian, Register, X86_64};
use object::bytes_of_slice;
use object::elf::{SHF_ALLOC, SHF_EXECINSTR, SHT_NOBITS, SHT_STRTAB, SHT_SYMTAB};
use once_cell::race::OnceBox;
use sfi_core::arch::cross::{POPPING_LENGTH, SAVED_ABOVE_FRAME};
use sfi_core::arch::frames::{ImportFrame, SyscallFrame};
use sfi_core::arch::gates::GateArea;
use sfi_core::arch::machine;
use sfi_core::arch::registers::{DWARF_NUMBERS, RSP, Registers};
use sfi_core::context::{CallFrame, Context, GateState};
use sfi_module::Offset;
use sfi_os::sync::fork;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{FIRST_IMPORT_GATE, GATE_AREA_SIZE, RETURN_GATE, SYSCALL_GATE};

use crate::elf;
use crate::elf::{GATE_NAME, Section};
use crate::jit_list::first_tls_block;

const ENCODING: Encoding = Encoding { format: Format::Dwarf32, version: 4, address_size: 8 };
/// Just below its `ImportFrame`, in this order.
const PUSHED_BY_DIRECT_CALL: [Register; 6] =
    [X86_64::RBX, X86_64::RBP, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];
/// `rex pop %rbx`, by which `cross!` is known.
const LAST_POP: [u8; 2] = [0x40, 0x5b];
/// The top 16 bits of a `%r11` that holds a frame.
const TAG: u64 = 0x5f1f;
const TAG_SHIFT: u64 = 48;

/// GDB ends a backtrace where the stack moves down, unless the function there has this ELF symbol.
/// It shows the name from DWARF.
const SYMBOL_NAMES: &[u8] = b"\0__morestack\0";

pub fn file(image: &VerifiedImage, area: &GateArea, base: u64) -> Result<Vec<u8>> {
    let (address, size) = (base + u64::from(image.gate_area()), GATE_AREA_SIZE.into());
    let mut dwarf = Sections::new(EndianVec::new(LittleEndian));
    function(address, size).write(&mut dwarf)?;
    unwind_table(image, area, base).write_debug_frame(&mut dwarf.debug_frame)?;
    let symbols = [Default::default(), elf::function(1, 1, address, size)];
    let flags = SHF_ALLOC | SHF_EXECINSTR;
    Ok(elf::file(
        address,
        vec![
            Section { kind: SHT_NOBITS, flags, address, size, ..Section::holding(b".text", &[]) },
            Section { kind: SHT_SYMTAB, ..Section::holding(b".symtab", bytes_of_slice(&symbols)) },
            Section { kind: SHT_STRTAB, ..Section::holding(b".strtab", SYMBOL_NAMES) },
            Section::holding(b".debug_abbrev", dwarf.debug_abbrev.slice()),
            Section::holding(b".debug_info", dwarf.debug_info.slice()),
            Section::holding(b".debug_frame", dwarf.debug_frame.slice()),
        ],
    ))
}

fn function(address: u64, size: u64) -> DwarfUnit {
    let mut dwarf = DwarfUnit::new(ENCODING);
    let root = dwarf.unit.root();
    // GDB 13 heeds the unwind rules at a `ret` only in what it takes for a recent GCC's code.
    dwarf.unit.get_mut(root).set(gimli::DW_AT_producer, AttributeValue::String("GNU C 5.0".into()));
    for id in [root, dwarf.unit.add(root, gimli::DW_TAG_subprogram)] {
        let entry = dwarf.unit.get_mut(id);
        entry.set(gimli::DW_AT_name, AttributeValue::String(GATE_NAME.into()));
        entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(address)));
        entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(size));
    }
    dwarf
}

fn unwind_table(image: &VerifiedImage, area: &GateArea, base: u64) -> FrameTable {
    let entering = Value::default().by_stack(base, Value::frame, |host| host.register(X86_64::RSP));
    let mut parts = [
        (area.syscall, system_call(base)),
        (area.import, import(base)),
        (area.enter_general.min(area.enter_integers), way_in(entering)),
        (area.gate(RETURN_GATE), way_in(Value::default().frame())),
        (area.gate(SYSCALL_GATE), system_call(base)),
        (area.gate(FIRST_IMPORT_GATE), import(base)),
    ];
    parts.sort_by_key(|part| part.0);
    let ends: Vec<_> = parts.iter().skip(1).map(|(Offset(start), _)| *start).chain([image.code().offset]).collect();
    let mut table = FrameTable::default();
    let common = table.add_cie(CommonInformationEntry::new(Encoding { version: 1, ..ENCODING }, 1, -8, X86_64::RA));
    for ((Offset(start), rules), end) in parts.into_iter().zip(ends) {
        let mut entry = FrameDescriptionEntry::new(Address::Constant(base + u64::from(start)), end - start);
        for rule in rules {
            entry.add_instruction(0, rule);
        }
        table.add_fde(common, entry);
    }
    table
}

/// A caller that used `cross!` is shown as it will be once it has popped its `CallFrame`, as its own rules know
/// nothing of that. Any other has rules that do, or is another domain's import gate, making a direct call.
fn way_in(frame: Value) -> Vec<Rule> {
    let size = size_of::<CallFrame>() + 8 * SAVED_ABOVE_FRAME.len();
    // Each takes the canonical frame address from the stack.
    let field = |value: Value, offset: usize| value.minus(size - offset).load();
    let outer = |value| field(value, offset_of!(CallFrame, outer)).unhidden();
    let by_caller = |direct: &dyn Fn(Value) -> Value, host: &dyn Fn(Value) -> Value| {
        let is_elsewhere = |value: Value| {
            let caller = outer(value.op(gimli::DW_OP_dup)).plus(offset_of!(CallFrame, context)).load();
            let caller_base = caller.plus(offset_of!(Context, base)).load();
            field(caller_base.op(gimli::DW_OP_over), 0).differs_in_upper_half()
        };
        let has_outer = outer(Value::default().op(gimli::DW_OP_dup));
        has_outer.choose(|value| value.constant(1), is_elsewhere).choose(direct, host).0
    };

    let by_code = |value: Value, cross: &dyn Fn(Value) -> Value, other: &dyn Fn(Value) -> Value| {
        let mut ending = field(value.op(gimli::DW_OP_dup), 0).plus(POPPING_LENGTH - LAST_POP.len());
        ending.0.op_deref_size(LAST_POP.len() as u8);
        ending.constant(u16::from_le_bytes(LAST_POP).into()).op(gimli::DW_OP_xor).choose(cross, other)
    };

    let return_address = |value| field(value, 0);
    let resumption = by_code(Value::default(), &|value| return_address(value).plus(POPPING_LENGTH), &return_address);
    let mut rules = vec![
        Rule::CfaExpression(frame.plus(size).0),
        Rule::ValExpression(X86_64::RA, resumption.0),
        Rule::ValExpression(X86_64::RSP, by_code(Value::default(), &|value| value, &|value| value.minus(size - 8)).0),
        Rule::ValExpression(X86_64::R11, outer(Value::default()).constant(TAG << TAG_SHIFT).op(gimli::DW_OP_or).0),
    ];
    for (register, slot) in PUSHED_BY_DIRECT_CALL.into_iter().zip(1..) {
        let direct = |value| outer(value).minus(size_of::<ImportFrame>() + 8 * slot).load();
        let unchanged = |value: Value| value.register(register);
        let pushed = |value: Value| match SAVED_ABOVE_FRAME.iter().position(|&saved| DWARF_NUMBERS[saved] == register.0)
        {
            Some(index) => field(value, size_of::<CallFrame>() + 8 * index),
            None if register == X86_64::R15 => field(value, offset_of!(CallFrame, context)),
            None => unchanged(value),
        };
        let host = |value| by_code(value, &pushed, &unchanged);
        rules.push(Rule::ValExpression(register, by_caller(&direct, &host)));
    }
    rules
}

/// The host function keeps the registers that a callee must.
fn import(base: u64) -> Vec<Rule> {
    let saved = size_of::<ImportFrame>() - offset_of!(ImportFrame, stack_pointer);
    let stack =
        Value::default().by_stack(base, |domain| domain.register(X86_64::RSP), |host| host.frame().minus(saved).load());
    vec![Rule::CfaExpression(stack.plus(8).0), Rule::Offset(X86_64::RA, -8)]
}

fn system_call(base: u64) -> Vec<Rule> {
    let value = |register: Register, offset: usize| {
        let saved = size_of::<SyscallFrame>() - offset_of!(SyscallFrame, registers) - offset;
        let value = Value::default();
        value.by_stack(base, |domain| domain.register(register), |host| host.frame().minus(saved).load()).0
    };
    let general = |index: usize| value(Register(DWARF_NUMBERS[index]), offset_of!(Registers, general) + 8 * index);
    let mut rules = vec![
        Rule::CfaExpression(general(RSP)),
        Rule::ValExpression(X86_64::RA, value(X86_64::RCX, offset_of!(Registers, rip))),
    ];
    for (index, register) in DWARF_NUMBERS.map(Register).into_iter().enumerate() {
        if ![X86_64::RSP, X86_64::R11].contains(&register) {
            rules.push(Rule::ValExpression(register, general(index)));
        }
    }
    rules
}

/// A DWARF expression. In a register's rule, it starts with the canonical frame address on its stack.
#[derive(Default)]
struct Value(Expression);

impl Value {
    fn op(mut self, op: DwOp) -> Self {
        self.0.op(op);
        self
    }

    fn constant(mut self, value: u64) -> Self {
        self.0.op_constu(value);
        self
    }

    fn register(mut self, register: Register) -> Self {
        self.0.op_breg(register, 0);
        self
    }

    fn load(mut self) -> Self {
        self.0.op_deref();
        self
    }

    fn plus(self, amount: usize) -> Self {
        self.constant(amount as u64).op(gimli::DW_OP_plus)
    }

    fn minus(self, amount: usize) -> Self {
        self.constant(amount as u64).op(gimli::DW_OP_minus)
    }

    /// Compares the two values on top.
    fn differs_in_upper_half(self) -> Self {
        self.op(gimli::DW_OP_xor).constant(32).op(gimli::DW_OP_shr)
    }

    /// Pops a condition.
    fn choose(mut self, if_zero: impl FnOnce(Self) -> Self, otherwise: impl FnOnce(Self) -> Self) -> Self {
        let branch = self.0.op_bra();
        self = if_zero(self);
        let skip = self.0.op_skip();
        self.0.set_target(branch, self.0.next_index());
        self = otherwise(self);
        self.0.set_target(skip, self.0.next_index());
        self
    }

    /// Chooses by whose stack the gate is on.
    fn by_stack(mut self, base: u64, domain: impl FnOnce(Self) -> Self, host: impl FnOnce(Self) -> Self) -> Self {
        self.0.op_addr(Address::Constant(base));
        self.register(X86_64::RSP).differs_in_upper_half().choose(domain, host)
    }

    /// A suspended call's frame is on the stack that is being unwound, if the unwinding gets that far.
    fn unhidden(self) -> Self {
        self.constant(!CallFrame::HIDDEN as u64).op(gimli::DW_OP_and)
    }

    /// The `CallFrame` of the call that is being unwound. GDB 13 has no DWARF number for the base of `%fs`.
    fn frame(self) -> Self {
        static IN_TLS: OnceBox<usize> = OnceBox::new();
        let in_tls = IN_TLS.get_or_init(|| {
            // A child would find the dynamic linker's list of objects locked.
            let _forks = fork::postpone();
            Box::new(
                machine::thread_pointer()
                    .wrapping_add_signed(machine::thread_block_offset())
                    .wrapping_sub(first_tls_block()),
            )
        });
        let untagged = |value: Self| value.register(X86_64::R11).constant(TAG << TAG_SHIFT).op(gimli::DW_OP_xor);
        let innermost = |value: Self| {
            let block = value.constant(0).op(gimli::DW_OP_form_tls_address);
            block.plus(in_tls.wrapping_add(offset_of!(GateState, frame))).load().unhidden()
        };
        untagged(self).constant(TAG_SHIFT).op(gimli::DW_OP_shr).choose(untagged, innermost)
    }
}
