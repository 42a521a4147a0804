//! Instructions that have a memory operand, and yet may not access it.

use iced_x86::{Code, Instruction, Mnemonic};

pub fn may_access_nothing(instruction: &Instruction) -> bool {
    is_hint(instruction) || is_masked(instruction)
}

pub fn is_masked(instruction: &Instruction) -> bool {
    instruction.has_op_mask() || mask_in_vector(instruction).is_some()
}

/// The forms that gather the mask's signs from a 128-bit and a 256-bit register, and the mask's operand.
pub fn mask_in_vector(instruction: &Instruction) -> Option<(Code, Code, u32)> {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Vmaskmovps | Vpmaskmovd => Some((Code::VEX_Vmovmskps_r32_xmm, Code::VEX_Vmovmskps_r32_ymm, 1)),
        Vmaskmovpd | Vpmaskmovq => Some((Code::VEX_Vmovmskpd_r32_xmm, Code::VEX_Vmovmskpd_r32_ymm, 1)),
        Vmaskmovdqu => Some((Code::VEX_Vpmovmskb_r32_xmm, Code::INVALID, 2)),
        Maskmovdqu => Some((Code::Pmovmskb_r32_xmm, Code::INVALID, 2)),
        Maskmovq => Some((Code::Pmovmskb_r32_mm, Code::INVALID, 2)),
        _ => None,
    }
}

/// It cannot fault, so a stray address is no bug.
pub fn is_hint(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Prefetch
            | Prefetchnta
            | Prefetcht0
            | Prefetcht1
            | Prefetcht2
            | Prefetchw
            | Prefetchwt1
            | Prefetchit0
            | Prefetchit1
            | Cldemote
    )
}
