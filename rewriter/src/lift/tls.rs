//! Lowers the dynamic TLS models to initial-exec, which is all that one static image needs.
//!
//! Left alone, the linker would do this itself and write `%fs` operands into the code.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Register};
use object::elf;

use super::{Flow, Form, Node, Program, Role};
use crate::elf::Object;
use crate::x86::operation::Operation;
use crate::x86::registers::{Effects, Registers};

/// The large code model computes the address of `__tls_get_addr` between the `lea` and the call.
const LONGEST_SEQUENCE: usize = 4;

pub fn lower(object: &Object, program: &mut Program) {
    let mut factory = InstructionInfoFactory::new();
    for section in &program.sections {
        if object[section.id].relocations.is_empty() && object.image.is_none() {
            continue;
        }
        let nodes = &mut program.nodes[section.nodes.start as usize..section.nodes.end as usize];
        for index in 0..nodes.len() {
            let node = &mut nodes[index];
            let Operation { displacement, immediate, .. } = &node.operation;
            if [displacement, immediate].into_iter().flatten().any(|it| from_thread_pointer(it.r_type).is_some()) {
                let Operation { displacement, immediate, .. } = &mut node.form_mut().operation;
                for reference in [displacement, immediate].into_iter().flatten() {
                    reference.r_type = from_thread_pointer(reference.r_type).unwrap_or(reference.r_type);
                }
            }
            let Some(r_type) = node.operation.displacement.map(|reference| reference.r_type) else { continue };
            if !matches!(r_type, elf::R_X86_64_TLSGD | elf::R_X86_64_TLSLD | elf::R_X86_64_GOTPC32_TLSDESC) {
                continue;
            }
            let is_lowered = lower_argument(node, r_type)
                && (r_type == elf::R_X86_64_GOTPC32_TLSDESC || lower_call(&mut nodes[index..]));
            let node = &mut nodes[index];
            node.form_mut().effects = Effects::of(&node.operation.instruction, &mut factory);
            if !is_lowered {
                (node.role, node.flow) = (Role::Misrelocated, Flow::Stop);
            }
        }
    }
}

/// The one module's block is addressed from the thread pointer.
fn from_thread_pointer(r_type: elf::RelocationType) -> Option<elf::RelocationType> {
    match r_type {
        elf::R_X86_64_DTPOFF32 => Some(elf::R_X86_64_TPOFF32),
        elf::R_X86_64_DTPOFF64 => Some(elf::R_X86_64_TPOFF64),
        _ => None,
    }
}

/// Makes the `lea` yield an offset from the thread pointer: the variable's, or zero for the module's.
fn lower_argument(node: &mut Node, r_type: elf::RelocationType) -> bool {
    if node.operation.instruction.code() != Code::Lea_r64_m {
        return false;
    }
    node.role = Role::Replaced;
    let operation = &mut node.form_mut().operation;
    if r_type == elf::R_X86_64_TLSLD {
        let zero = Instruction::with2(Code::Mov_r32_imm32, Register::EDI, 0);
        *operation = zero.expect("the operands fit the form").into();
    } else if let Some(reference) = &mut operation.displacement {
        operation.instruction.set_code(Code::Mov_r64_rm64);
        reference.r_type = elf::R_X86_64_GOTTPOFF;
    }
    true
}

fn lower_call(sequence: &mut [Node]) -> bool {
    let Some(call) = sequence.iter().take(LONGEST_SEQUENCE).position(|node| node.flow.is_call()) else {
        return false;
    };
    for node in &mut sequence[1..=call] {
        *node.form_mut() = Form { operation: Instruction::with(Code::Nopd).into(), effects: Effects::default() };
        (node.role, node.flow) = (Role::Omitted, Flow::Next);
    }
    let result = Registers::of(Register::RAX);
    let node = &mut sequence[call];
    node.role = Role::ThreadLocalAddress;
    node.form_mut().effects = Effects { reads: Registers::of(Register::RDI), kills: result, writes: result };
    true
}
