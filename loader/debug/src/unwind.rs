//! Walking a stopped domain's stack with its `.eh_frame`.

use std::sync::Arc;

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext, UnwindSection};
use iced_x86::{Mnemonic, OpKind};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf};
use sfi_core::arch::registers::{DWARF_NUMBERS, RSP, Registers};
use sfi_core::arch::trap::decode;
use sfi_memory::Memory;
use sfi_module::{LoadedModule, Offset};
use sfi_verifier::layout::IMAGE_START;

use crate::symbols::Symbols;

const MOST_FRAMES: usize = 64;
const LONGEST_ENTRY: usize = 256 << 10;
const LONGEST_COLD_PATH: usize = 256;
const LONGEST_CALL: u64 = 8;
const RETURN_ADDRESS: gimli::Register = gimli::X86_64::RA;

/// A domain that is not running.
pub struct Stopped<'a> {
    pub module: &'a LoadedModule,
    pub memory: &'a Memory,
    pub symbols: Arc<Symbols>,
}

/// The module's virtual addresses of the stopped instruction, and of the calls that led to it.
pub fn walk(domain: &Stopped, registers: &Registers) -> Vec<u64> {
    let mut registers = *registers;
    let mut addresses = Vec::new();
    let tables = tables_address(domain);
    let mut context = UnwindContext::new();
    let mut is_return = code_address(domain, registers.rip).is_none();
    if is_return {
        // In a gate or in the wild, with luck just after a call.
        registers = returned(domain, &registers);
    }
    while addresses.len() < MOST_FRAMES
        && let Some(address) = code_address(domain, registers.rip.wrapping_sub(is_return.into()))
    {
        let is_cold = domain.symbols.is_cold(domain.module, address);
        let address = is_cold.then(|| site(domain, registers.rip)).flatten().unwrap_or(address);
        addresses.push(address);
        // Nothing says where a jump came from, but most that go wild are tail calls.
        let is_missed_jump = domain.symbols.is_missed_jump(domain.module, address);
        let caller = match is_missed_jump {
            true => Some(returned(domain, &registers)).filter(|caller| follows_call(domain, caller.rip)),
            false => tables.and_then(|tables| step(domain, tables, &mut context, address, &registers)),
        };
        match caller {
            Some(caller) => (registers, is_return) = (caller, true),
            None => break,
        }
    }
    // The call that went wild is what the user wants to see.
    if addresses.len() > 1 && domain.symbols.is_translation(domain.module, addresses[0]) {
        addresses.remove(0);
    }
    addresses
}

/// After a `ret`.
fn returned(domain: &Stopped, registers: &Registers) -> Registers {
    let (mut caller, stack) = (*registers, registers.general[RSP]);
    caller.rip = word(domain, stack).unwrap_or(0);
    caller.general[RSP] = stack.wrapping_add(8);
    caller
}

fn follows_call(domain: &Stopped, address: u64) -> bool {
    let mut before = (2..=LONGEST_CALL).map(|length| decode(domain.memory, address.wrapping_sub(length)));
    before.any(|instruction| instruction.mnemonic() == Mnemonic::Call && instruction.next_ip() == address)
}

fn word(domain: &Stopped, address: u64) -> Option<u64> {
    domain.memory.read(address).ok().map(u64::from_le_bytes)
}

fn code_address(domain: &Stopped, address: u64) -> Option<u64> {
    let Offset(offset) = domain.memory.offset(address)?;
    (domain.module.code().contains(&offset)).then(|| (offset - IMAGE_START).into())
}

/// The instruction that an out-of-line part of a guard serves.
fn site(domain: &Stopped, mut at: u64) -> Option<u64> {
    // A stub that stands in for an access goes back to after it, which may be the next instruction.
    let first = decode(domain.memory, at);
    let stands_in = match first.mnemonic() {
        Mnemonic::Ud1 => [iced_x86::Register::R13D, iced_x86::Register::R14D].contains(&first.op0_register()),
        _ => first.segment_prefix() == iced_x86::Register::GS,
    };
    for _ in 0..LONGEST_COLD_PATH {
        let instruction = decode(domain.memory, at);
        if instruction.mnemonic() == Mnemonic::Jmp && instruction.op0_kind() == OpKind::NearBranch64 {
            return code_address(domain, instruction.near_branch_target().wrapping_sub(stands_in.into()));
        }
        at = instruction.next_ip();
    }
    None
}

fn tables_address(domain: &Stopped) -> Option<u64> {
    let file = ElfFile64::<LE>::parse(domain.module.image().bytes()).ok()?;
    let mut headers = file.elf_program_headers().iter();
    Some(headers.find(|header| header.p_type(LE) == elf::PT_GNU_EH_FRAME)?.p_vaddr(LE))
}

/// The caller's registers.
fn step(
    domain: &Stopped,
    header_address: u64,
    context: &mut UnwindContext<usize>,
    address: u64,
    registers: &Registers,
) -> Option<Registers> {
    let from = |address: u64| domain.module.image().read_only().bytes.get(address as usize..);
    let bases = BaseAddresses::default().set_eh_frame_hdr(header_address);
    let header = EhFrameHdr::new(from(header_address)?, LittleEndian).parse(&bases, 8).ok()?;
    let frames_address = header.eh_frame_ptr().direct().ok()?;
    let frames = EhFrame::new(from(frames_address)?, LittleEndian);
    let bases = bases.set_eh_frame(frames_address);
    let pointer = header.table()?.lookup(address, &bases).ok()?.direct().ok()?;
    let offset = gimli::EhFrameOffset(pointer.checked_sub(frames_address)? as usize);
    let entry = frames.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
    if entry.entry_len() + entry.cie().entry_len() > LONGEST_ENTRY {
        return None;
    }
    let row = entry.unwind_info_for_address(&frames, &bases, context, address).ok()?;

    let value = |register: gimli::Register| {
        let index = DWARF_NUMBERS.iter().position(|&number| number == register.0)?;
        Some(registers.general[index])
    };
    let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else {
        return None;
    };
    let frame = value(register)?.wrapping_add_signed(offset);
    let recover = |register| match row.register(register)? {
        RegisterRule::Offset(offset) => word(domain, frame.wrapping_add_signed(offset)),
        RegisterRule::ValOffset(offset) => Some(frame.wrapping_add_signed(offset)),
        RegisterRule::Register(other) => value(other),
        _ => None,
    };
    let mut caller = *registers;
    for (register, number) in caller.general.iter_mut().zip(DWARF_NUMBERS) {
        *register = recover(gimli::Register(number)).unwrap_or(*register);
    }
    caller.general[RSP] = frame;
    caller.rip = recover(RETURN_ADDRESS)?;
    Some(caller)
}
