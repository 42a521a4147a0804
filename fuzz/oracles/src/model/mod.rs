//! A second opinion on code that the verifier has accepted.
//!
//! The verifier matches patterns backwards and takes its facts from its own table. This runs
//! forwards, tracks what is known of each register, and asks the decoder about every access, implicit
//! ones included. It knows nothing of guards but that all knowledge is lost at a legal target.
//!
//! With threads it remembers nothing that is stored in the domain, as another thread may change it.
//! A branch to a return site owes it `%r11` in the domain, and may leave `%rsp` with the host.

mod landing;
mod state;

use anyhow::{Context, Result, ensure};
use iced_x86::{
    CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind,
};
use sfi_verifier::layout::{
    CODE_LIMIT, GATE_AREA_SIZE, GATE_SIZE, IMAGE_LIMIT, IMAGE_START, JUMP_TABLE_OFFSET, LEGAL_TARGET, PAGE_SIZE,
    RETURN_GATE, RETURN_SITE,
};
use sfi_verifier::{ExportKind, VectorRegisters, VerifiedImage};

use self::landing::Landings;
use self::state::State;
use crate::forms::{has_memory, registers};

pub fn check(image: &VerifiedImage) -> Result<()> {
    check_layout(image)?;
    check_code(image, image.code().bytes, true)?;
    if image.has_threads() {
        return Ok(());
    }
    let without_returns = image.code_without_returns();
    ensure!(without_returns.len() == image.code().bytes.len());
    check_code(image, &without_returns, false).context("in the code for a stack that others can write")
}

fn check_code(image: &VerifiedImage, bytes: &[u8], may_return: bool) -> Result<()> {
    let [mut intel, mut amd] = [DecoderOptions::NONE, DecoderOptions::AMD]
        .map(|options| Decoder::with_ip(64, bytes, image.code().offset.into(), options));
    let mut factory = InstructionInfoFactory::new();
    let mut state = State::default();
    // The last gate does not run on into the code, but nothing here shows that.
    let mut is_fallen_into = true;
    for instruction in &mut intel {
        let offset = instruction.ip32();
        let landings = Landings::at(offset, image);
        let is_reached = is_fallen_into || !landings.illegal;
        state.enter(landings, is_fallen_into);
        is_fallen_into = is_reached && may_fall_through(&instruction);
        let mut step = || {
            let other = amd.decode();
            ensure!(instruction == other && instruction.len() == other.len(), "AMD reads it as {other}");
            let mut inside = offset + 1..instruction.next_ip32();
            ensure!(inside.all(|byte| Landings::at(byte, image).illegal), "it holds a target");
            if !is_reached && !may_return {
                return Ok(());
            }
            ensure!(may_return || instruction.flow_control() != FlowControl::Return, "it can still run");
            let info = factory.info(&instruction);
            check_effects(&instruction, info, image)?;
            state.run(&instruction, info, image)
        };
        step().map_err(|fault| anyhow::anyhow!("{offset:#x}: `{instruction}`: {fault}"))?;
    }
    Ok(())
}

/// What follows a call is reached by another branch. The loader may go on past a trap.
fn may_fall_through(instruction: &Instruction) -> bool {
    use FlowControl::*;
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Call | IndirectCall | Return)
}

fn return_gate(image: &VerifiedImage) -> u32 {
    image.gate_area() + JUMP_TABLE_OFFSET + RETURN_GATE * GATE_SIZE
}

fn check_layout(image: &VerifiedImage) -> Result<()> {
    let (read_only, code) = (image.read_only(), image.code());
    let mut free = u64::from(IMAGE_START);
    let fixed = [
        (read_only.offset, read_only.memory_size),
        (image.gate_area(), GATE_AREA_SIZE),
        (code.offset, code.memory_size),
    ];
    for (offset, size) in fixed.into_iter().chain(image.data().map(|data| (data.offset, data.memory_size))) {
        ensure!(u64::from(offset) >= free && offset.is_multiple_of(PAGE_SIZE), "two parts share a page");
        free = u64::from(offset) + u64::from(size);
    }
    ensure!(free <= IMAGE_LIMIT.into() && code.offset + code.memory_size <= CODE_LIMIT, "the image is too long");
    ensure!(image.data().chain([read_only]).all(|segment| segment.bytes.len() <= segment.memory_size as usize));
    ensure!(!code.bytes.is_empty() && code.bytes.len() == code.memory_size.next_multiple_of(PAGE_SIZE) as usize);

    let target_map = image.target_map().collect::<Vec<_>>().concat();
    let (gates, rest) = target_map.split_at(GATE_AREA_SIZE as usize);
    let (loader_code, table) = gates.split_at(JUMP_TABLE_OFFSET as usize);
    ensure!(rest.len() == code.bytes.len() && loader_code == [0; JUMP_TABLE_OFFSET as usize]);
    ensure!(table.chunks(GATE_SIZE as usize).all(|entry| entry[1..] == [0; GATE_SIZE as usize - 1]));
    let is_known = |&byte: &u8| byte == 0 || byte == LEGAL_TARGET || byte == RETURN_SITE && image.has_threads();
    ensure!(rest.iter().chain(table.iter().step_by(GATE_SIZE as usize)).all(is_known));
    let mut entries = (image.gate_area() + JUMP_TABLE_OFFSET..code.offset).step_by(GATE_SIZE as usize);
    ensure!(entries.all(|entry| !image.is_return_site(entry) || entry == return_gate(image)));
    let mut functions = image.exports().iter().filter(|export| export.kind == ExportKind::Function);
    ensure!(image.is_target(image.entry()) && functions.all(|export| image.is_target(export.offset)));
    Ok(())
}

/// Effects that no guard makes safe, and those that the loader must have been told of.
fn check_effects(instruction: &Instruction, info: &InstructionInfo, image: &VerifiedImage) -> Result<()> {
    use CpuidFeature as F;
    use Mnemonic as M;
    let mnemonic = instruction.mnemonic();
    ensure!(!instruction.is_invalid() && (!instruction.is_privileged() || mnemonic == M::Hlt));
    ensure!(!instruction.is_save_restore_instruction());
    ensure!(!matches!(mnemonic, M::Popf | M::Popfq | M::Int | M::Int1 | M::Sgdt | M::Sidt));
    let reaches_out = |feature| {
        matches!(feature, F::FSGSBASE | F::PKU | F::CET_SS | F::CLZERO | F::AMX_TILE | F::RTM | F::FXSR | F::LWP)
    };
    ensure!(!instruction.cpuid_features().iter().copied().any(reaches_out));
    let is_bit_test = matches!(mnemonic, M::Bt | M::Btc | M::Btr | M::Bts);
    ensure!(!(is_bit_test && has_memory(instruction) && instruction.op1_kind() == OpKind::Register));

    let mut is_lazy = matches!(mnemonic, M::Std | M::Ldmxcsr | M::Vldmxcsr | M::Emms | M::Wait)
        || instruction.cpuid_features().iter().any(|f| matches!(f, F::FPU | F::FPU287 | F::FPU387))
            && mnemonic != M::Fnstcw;
    for used in info.used_registers() {
        ensure!(!(used.register().is_segment_register() && writes(used.access())));
        is_lazy |= used.register().is_st() || used.register().is_mm();
    }
    ensure!(!is_lazy || image.first_lazy_page().is_some_and(|page| page <= instruction.ip32()));

    let named = registers(instruction).map(|(_, register)| register);
    for register in named.chain([instruction.memory_index(), instruction.op_mask()]) {
        if register.is_zmm() || register.is_k() || register.is_vector_register() && register.number() >= 16 {
            ensure!(image.vector_registers() == VectorRegisters::Zmm);
        }
        ensure!(!register.is_ymm() || image.vector_registers() >= VectorRegisters::Ymm);
    }
    Ok(())
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}
