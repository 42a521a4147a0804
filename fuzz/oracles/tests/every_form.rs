//! Every form that the decoder knows, against every operand shape and protected register.
//!
//! What is expected comes from the decoder's account of each instance, not from the verifier's table.

use std::collections::BTreeSet;

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpAccess, OpKind, Register,
};
use sfi_oracles::forms::{SAMPLES, SHAPES, Safety, decode, encode, general_register, has_memory, registers};
use sfi_oracles::model;
use sfi_oracles::module::{self, CODE};
use sfi_oracles::program::{NEAR_PRIVATE_WORDS, private_word};
use sfi_verifier::forms::{self, MemoryUse};
use sfi_verifier::layout::{BASE_SLOT, private};
use sfi_verifier::{Protect, Rule, verify};

/// The same with threads and without.
fn broken(bytes: &[u8], protect: Protect) -> BTreeSet<Rule> {
    let rules = broken_in(bytes, protect, false);
    assert_eq!(broken_in(bytes, protect, true), rules, "with threads: {bytes:02x?}");
    rules
}

/// The rules that `bytes` break when a touch of the stack follows. The model must agree if none.
fn broken_in(bytes: &[u8], protect: Protect, threads: bool) -> BTreeSet<Rule> {
    const PUSH: u8 = 0x50;
    match verify(module::build(&[bytes, &[PUSH]].concat(), protect, threads), protect) {
        Ok(image) => {
            model::check(&image).unwrap();
            BTreeSet::new()
        }
        Err(rejection) => rejection.violations().iter().map(|violation| violation.rule).collect(),
    }
}

fn allowed() -> impl Iterator<Item = &'static Instruction> {
    SAMPLES.iter().filter(|sample| forms::is_allowed(sample))
}

fn is_written(instruction: &Instruction, operand: u32) -> bool {
    use OpAccess::*;
    let access = InstructionInfoFactory::new().info(instruction).op_access(operand);
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

#[test]
fn the_sweep_finds_every_allowed_form() {
    let found: BTreeSet<_> = SAMPLES.iter().map(Instruction::code).collect();
    let is_allowed = |&code: &Code| {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        forms::is_allowed(&instruction)
    };
    let missed: Vec<_> = Code::values().filter(is_allowed).filter(|code| !found.contains(code)).collect();
    assert_eq!(missed, []);
}

#[test]
fn a_form_that_is_not_allowed_is_refused_whatever_its_operand() {
    let mut count = 0;
    for sample in SAMPLES.iter().filter(|sample| !forms::is_allowed(sample)) {
        let safest = if has_memory(sample) { SHAPES[1].apply(*sample).unwrap() } else { *sample };
        let bytes = encode(&safest, CODE).or_else(|| encode(sample, CODE)).unwrap();
        // A reserved no-op is encoded again as whatever took its place.
        if !forms::is_allowed(&decode(&bytes)) {
            assert_eq!(broken(&bytes, Protect::Writes), [Rule::ForbiddenInstruction].into(), "{safest}");
            count += 1;
        }
    }
    assert!(count > 400, "only {count} forms");
}

#[test]
fn every_memory_form_with_every_shape() {
    let mut count = 0;
    for sample in allowed().filter(|sample| has_memory(sample)) {
        let operand = sample.op_kinds().position(|kind| kind == OpKind::Memory).unwrap() as u32;
        let memory_use = match sample.mnemonic() {
            Mnemonic::Lea | Mnemonic::Nop | Mnemonic::Ud1 => MemoryUse::NotAccessed,
            Mnemonic::Clwb => MemoryUse::Written,
            _ if is_written(sample, operand) => MemoryUse::Written,
            _ => MemoryUse::Read,
        };
        assert_eq!(forms::memory_use(sample), memory_use, "{sample}");
        let before = count;
        for shape in SHAPES {
            let Some(bytes) = shape.apply(*sample).and_then(|instruction| encode(&instruction, CODE)) else {
                continue;
            };
            for protect in [Protect::All, Protect::Writes] {
                let mut expected = BTreeSet::from_iter(match (memory_use, shape.safety, protect) {
                    (MemoryUse::NotAccessed, ..) | (_, Safety::Always, _) => None,
                    (MemoryUse::Read, Safety::Wild, Protect::Writes) => None,
                    (MemoryUse::Read, ..) => Some(Rule::UnguardedRead),
                    (MemoryUse::Written, ..) => Some(Rule::UnguardedWrite),
                });
                if matches!(sample.code(), Code::Jmp_rm64 | Code::Call_rm64) {
                    expected.insert(Rule::UnguardedBranch);
                }
                // To save time, one case in three has threads, and which ones differs from form to form.
                let rules = broken_in(&bytes, protect, count % 3 == 0);
                assert_eq!(rules, expected, "{} under {protect}: {bytes:02x?}", decode(&bytes));
                count += 1;
            }
        }
        assert!(count - before >= 8, "{sample} was hardly tried");
    }
    println!("{count} cases");
}

#[test]
fn every_memory_form_on_each_private_word() {
    let mut accepted = 0;
    for sample in allowed().filter(|sample| forms::memory_use(sample) != MemoryUse::NotAccessed) {
        for offset in NEAR_PRIVATE_WORDS {
            let mut access = *sample;
            access.set_segment_prefix(Register::FS);
            access.set_memory_base(Register::None);
            access.set_memory_index(if sample.is_vsib() { sample.memory_index() } else { Register::None });
            access.set_memory_index_scale(1);
            access.set_memory_displ_size(8);
            access.set_memory_displacement64(offset.into());
            let bytes = encode(&access, CODE).unwrap();
            let is_spill = private::SPILL.contains(&offset) && offset.is_multiple_of(8);
            let expected = match sample.code() {
                Code::Mov_r64_rm64 => is_spill || offset == private::THREAD_POINTER,
                Code::Mov_rm64_r64 | Code::Mov_r32_rm32 | Code::Mov_rm32_r32 => is_spill,
                Code::Push_rm64 => offset == private::TARGET,
                _ => false,
            };
            assert_eq!(broken_in(&bytes, Protect::Writes, true).is_empty(), expected, "{access}");
            assert!(!broken_in(&bytes, Protect::Writes, false).is_empty(), "{access}");
            accepted += usize::from(expected);
        }
    }
    assert_eq!(accepted, 10);
}

/// Only a call makes a return site, and only a restore fits into a return guard.
#[test]
fn every_form_before_a_return_site_and_inside_a_return_guard() {
    const SITE: &[u8] = b"\x4c\x89\xdc"; // mov %r11,%rsp
    // mov (%rsp),%eax; cmpb $1,%gs:-0x10000000(%eax); jne to the mov
    const CHECK: &[u8] = b"\x8b\x04\x24\x65\x67\x80\xb8\0\0\0\xf0\x01\x75\xf2";
    let base = MemoryOperand::with_base_displ(Register::RIP, BASE_SLOT.into());
    let add_base = Instruction::with2(Code::Add_r64_rm64, Register::RAX, base).unwrap();
    let check = [CHECK, &encode(&add_base, CODE + CHECK.len() as u64).unwrap()].concat();
    let rest = [
        Instruction::with2(Code::Mov_rm64_r64, private_word(private::TARGET), Register::RAX),
        Instruction::with2(Code::Lea_r64_m, Register::R11, MemoryOperand::with_base_displ(Register::RSP, 8)),
        Instruction::with2(Code::Mov_r64_rm64, Register::RSP, private_word(private::HOST_STACK)),
        Instruction::with1(Code::Push_rm64, private_word(private::TARGET)),
        Ok(Instruction::with(Code::Retnq)),
    ]
    .map(|instruction| encode(&instruction.unwrap(), CODE).unwrap());
    let is_accepted = |parts: &[&[u8]]| broken_in(&parts.concat(), Protect::All, true).is_empty();
    assert!(is_accepted(&[&check, &rest.concat()]));

    for sample in allowed() {
        let mut instruction = if has_memory(sample) { SHAPES[1].apply(*sample).unwrap() } else { *sample };
        if instruction.op0_kind() == OpKind::NearBranch64 {
            instruction.set_near_branch64(CODE);
        }
        let Some(bytes) = encode(&instruction, CODE) else { continue };
        assert_eq!(is_accepted(&[&bytes, SITE]), sample.code() == Code::Call_rel32_64, "{instruction}");
        let is_restore = matches!(sample.code(), Code::Sahf | Code::Add_AL_imm8 | Code::Add_rm8_imm8)
            && matches!(sample.op0_register(), Register::None | Register::AL)
            && !has_memory(sample);
        for place in 0..rest.len() {
            let parts: [&[u8]; 4] = [&check, &rest[..place].concat(), &bytes, &rest[place..].concat()];
            assert_eq!(is_accepted(&parts), is_restore && place == 1, "{instruction} at {place}");
        }
    }
}

#[test]
fn every_memory_form_as_a_checked_access() {
    // lea 0x40(%rbx,%rsi,4),%r11; xor %rsp,%r11; shr $32,%r11; jnz to the lea
    const CHECK: &[u8] = b"\x4c\x8d\x5c\xb3\x40\x49\x31\xe3\x49\xc1\xeb\x20\x75\xf2";
    for sample in allowed().filter(|sample| forms::memory_use(sample) != MemoryUse::NotAccessed) {
        for displacement in [0x40, 0x80] {
            let mut access = *sample;
            access.set_memory_base(Register::RBX);
            access.set_memory_index(if sample.is_vsib() { sample.memory_index() } else { Register::RSI });
            access.set_memory_index_scale(4);
            access.set_memory_displ_size(1);
            access.set_memory_displacement64(displacement);
            // The forms with a 64-bit constant address have no base.
            let Some(bytes) = encode(&access, CODE) else { continue };
            let is_excepted =
                sample.is_vsib() || matches!(sample.code(), Code::Pop_rm64 | Code::Jmp_rm64 | Code::Call_rm64);
            let is_accepted = broken(&[CHECK, &bytes].concat(), Protect::All).is_empty();
            assert_eq!(is_accepted, displacement == 0x40 && !is_excepted, "{access}");
        }
    }
}

#[test]
fn every_form_with_the_stack_pointer_in_each_place() {
    let mut count = 0;
    for sample in allowed() {
        for (operand, register) in registers(sample).filter(|(_, register)| register.is_gpr()) {
            let mut instruction = *sample;
            instruction.set_op_register(operand, general_register(4, register.size()));
            // Some operands are fixed, as `%cl` is in a shift.
            let Some(bytes) = encode(&instruction, CODE) else {
                continue;
            };
            let is_constant_change = instruction.op0_register() == Register::RSP
                && instruction.try_immediate(1).is_ok_and(|constant| {
                    let constant = constant as i64;
                    matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Sub) && constant.abs() <= 1 << 20
                        || instruction.mnemonic() == Mnemonic::And && (-1 << 20..0).contains(&constant)
                });
            let expected = is_written(&instruction, operand) && !is_constant_change;
            assert_eq!(broken(&bytes, Protect::Writes).contains(&Rule::StackPointer), expected, "{instruction}");
            count += usize::from(expected);
        }
    }
    assert!(count > 500, "only {count} writes");
}

#[test]
fn every_form_with_no_explicit_memory_is_accepted_alone_unless_it_needs_a_guard() {
    for sample in allowed().filter(|sample| !has_memory(sample)) {
        let mut instruction = *sample;
        if instruction.op0_kind() == OpKind::NearBranch64 {
            instruction.set_near_branch64(CODE);
        }
        let mut factory = InstructionInfoFactory::new();
        let memory = factory.info(&instruction).used_memory();
        let expected = match instruction.flow_control() {
            FlowControl::Return => Some(Rule::UnguardedReturn),
            FlowControl::IndirectBranch | FlowControl::IndirectCall => Some(Rule::UnguardedBranch),
            _ => memory.iter().any(|used| used.base() != Register::RSP).then_some(Rule::UnguardedString),
        };
        let bytes = encode(&instruction, CODE).unwrap();
        assert_eq!(broken(&bytes, Protect::All), BTreeSet::from_iter(expected), "{instruction}");
    }
}

/// A prefix is plain only if the encoder would have written it for what the bytes now mean.
#[test]
fn every_form_with_each_further_prefix() {
    for sample in allowed() {
        let bytes = encode(sample, CODE).unwrap();
        assert!(forms::has_plain_prefixes(&decode(&bytes), &bytes), "{sample}");
        for prefix in [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf2, 0xf3] {
            let longer = [&[prefix], &bytes[..], &[0; 4]].concat();
            let instruction = decode(&longer);
            let is_meant = match prefix {
                0x26 | 0x2e | 0x36 | 0x3e => false,
                _ if bytes.first() == Some(&prefix) || bytes.starts_with(&[0x66, prefix]) && prefix >= 0xf2 => false,
                0x64 | 0x65 => has_memory(sample),
                0x67 if has_memory(sample) || sample.code() == Code::Call_rel32_64 => true,
                0xf3 if sample.is_string_instruction() => true,
                0xf2 if sample.is_string_instruction() => sample.rflags_modified() != 0,
                0xf2 | 0xf3 if bytes.iter().take_while(|byte| matches!(byte, 0x66 | 0xf2 | 0xf3)).count() > 0 => {
                    instruction.code().op_code().operand_size() == 16 && instruction.code() != sample.code()
                }
                _ => instruction.code() != sample.code(),
            };
            if forms::is_allowed(&instruction) {
                assert_eq!(forms::has_plain_prefixes(&instruction, &longer), is_meant, "{instruction}: {longer:02x?}");
            }
        }
    }
}

/// APX gives these bits of EVEX a meaning: they name `%r16` to `%r31`, which no gate scrubs.
#[test]
fn no_evex_form_can_name_an_extended_general_register() {
    for sample in allowed() {
        let bytes = encode(sample, CODE).unwrap();
        if bytes[0] != 0x62 {
            continue;
        }
        let (base4, index4, register4) = ((1, 0x08), (2, 0x04), (1, 0x10));
        let has_general_reg_field =
            sample.op_code().op_kinds().iter().any(|kind| {
                matches!(kind, iced_x86::OpCodeOperandKind::r32_reg | iced_x86::OpCodeOperandKind::r64_reg)
            });
        for (byte, bit) in [base4, index4].into_iter().chain(has_general_reg_field.then_some(register4)) {
            let mut bytes = bytes.clone();
            bytes[byte] ^= bit;
            assert!(decode(&bytes).is_invalid(), "{sample}: {bytes:02x?}");
        }
    }
}
