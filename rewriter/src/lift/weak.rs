//! Code built with `-fno-pic` reaches a weak variable from `%rip`. If it is missing its address is zero,
//! which is no fixed distance from a module's code, so the linker would refuse.

use iced_x86::Register;
use object::elf;

use super::Program;
use crate::elf::Object;
use crate::x86::operation::{Reference, Target};

/// Makes those operands absolute. Their guards then take the address from the GOT.
pub fn make_absolute(object: &Object, program: &mut Program) {
    for node in &mut program.nodes {
        if let Some(reference) = node.operation.displacement
            && let Target::Symbol(symbol) = reference.target
            && reference.r_type == elf::R_X86_64_PC32
            && node.operation.instruction.memory_base() == Register::RIP
            && object[symbol].is_undefined()
            && object[symbol].st_bind == elf::STB_WEAK
        {
            let operation = &mut node.form_mut().operation;
            operation.displacement = Some(Reference { r_type: elf::R_X86_64_32S, ..reference });
            operation.instruction.set_memory_base(Register::None);
        }
    }
}
