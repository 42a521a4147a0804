//! Decodes one instruction, and makes every address in it symbolic.

use std::sync::Arc;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, MemoryOperand, Mnemonic, OpKind, Register};
use object::elf;

use super::forms::{Form, KnownForms};
use super::{CodeSection, Flow, MaybeNode, Node, Role};
use crate::elf::image::{Image, Piece, Slot};
use crate::elf::{Object, Relocation, Section, SymbolId, field_size, is_pc_relative};
use crate::x86::apx;
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::{Effects, Registers};

const OUTSIDE_LIMIT: i64 = 1 << 20;
const FOLDED_LIMIT: i64 = 1 << 30;

pub struct SectionDecoder<'a> {
    section: &'a Section<'a>,
    symbol: SymbolId,
    /// For a piece of a shared object.
    origin: Option<(&'a Image, &'a Piece)>,
    decoder: Decoder<'a>,
    /// Those at or after the decoder's position.
    relocations: &'a [Relocation],
}

/// A node whose operation may still change.
struct Draft {
    operation: Operation,
    offset: u32,
    length: u8,
    flow: Flow,
    role: Role,
}

impl Draft {
    fn with_effects(&self, effects: Effects) -> Node {
        self.with_form(Arc::new(Form { operation: self.operation, effects }))
    }

    fn with_form(&self, form: Arc<Form>) -> Node {
        Node {
            form,
            offset: self.offset,
            length: self.length,
            flow: self.flow,
            role: self.role,
            next_node: MaybeNode::default(),
            target_node: MaybeNode::default(),
            is_reached: false,
            is_label: false,
            is_root: false,
            starts_function: false,
            is_address_taken: false,
            is_dead_end: false,
            calls_out: false,
        }
    }
}

impl<'a> SectionDecoder<'a> {
    pub fn new(object: &'a Object<'a>, code: &CodeSection) -> Self {
        let section = &object[code.id];
        let origin = object.image.as_ref().and_then(|image| Some((image, image.piece(code.id)?)));
        let decoder = Decoder::new(64, &section.data, DecoderOptions::NONE);
        Self { section, symbol: code.symbol, origin, decoder, relocations: &section.relocations }
    }

    pub fn decode(&mut self, offset: u32, known: &mut KnownForms) -> Node {
        if self.decoder.position() != offset as usize {
            self.decoder.set_position(offset as usize).expect("the offset is in the section");
            self.relocations = self.section.relocations_in(offset.into(), u64::MAX);
        }
        self.decoder.set_ip(offset.into());
        let instruction = self.decoder.decode();
        let end = self.decoder.position() as u64;
        let count = self.relocations.iter().take_while(|it| it.offset < end).count();
        let relocations = self.relocations.split_off(..count).unwrap_or_default();

        let mut node = Draft {
            operation: instruction.into(),
            offset,
            length: instruction.len() as u8,
            flow: flow(&instruction),
            role: role(&instruction),
        };
        if instruction.is_invalid() {
            let mut effects = Effects::default();
            node.length = 1;
            if let Some(extent) = apx::measure(&self.section.data[offset as usize..]) {
                // Nothing runs after the trap, but what follows is code all the same.
                let all = Registers::CONVENTIONAL | Registers::SCRATCH;
                (node.length, node.role, effects.kills) = (extent.length, Role::Unsupported, all);
                node.flow = if extent.falls_through { Flow::Next } else { Flow::Stop };
            }
            return node.with_effects(effects);
        }
        let resolved = match node.flow.is_direct() {
            true => Some(instruction.near_branch_target()),
            false if node.role == Role::Original && instruction.is_ip_rel_memory_operand() => {
                Some(instruction.ip_rel_memory_address())
            }
            false => None,
        };
        node.operation.displacement = resolved.map(|offset| self.reference(&node, offset));
        if node.flow == Flow::IndirectCall && self.is_descriptor_call(offset) {
            let offset = MemoryOperand::with_base_displ(Register::RAX, 8);
            let load = Instruction::with2(Code::Mov_r64_rm64, Register::RAX, offset);
            node.operation = load.expect("the operands fit the form").into();
            (node.role, node.flow) = (Role::Replaced, Flow::Next);
        }
        for relocation in relocations {
            if self.attach(&mut node, relocation).is_none() {
                node.role = Role::Misrelocated;
                node.flow = Flow::Stop;
                node.operation = instruction.into();
                return node.with_effects(Effects::default());
            }
        }
        if relocations.is_empty() && resolved.is_some_and(|offset| self.is_far_outside(&instruction, offset)) {
            (node.role, node.flow, node.operation) = (Role::Undecodable, Flow::Stop, instruction.into());
            return node.with_effects(Effects::default());
        }
        bypass_got(&mut node);
        let is_padding = node.role == Role::Padding;
        let is_same_anywhere = (is_padding || node.role == Role::Original)
            && !node.operation.is_linked()
            && !instruction.is_ip_rel_memory_operand();
        let form = if node.flow.is_direct() {
            known.branch(node.operation)
        } else if is_same_anywhere {
            known.shared(node.operation, &self.section.data[offset as usize..], instruction.len(), is_padding)
        } else if is_padding {
            return node.with_effects(Effects::default());
        } else {
            known.own(node.operation)
        };
        node.with_form(form)
    }

    /// The assembler resolved this reference itself, so it is to the same section. Or the linker did.
    fn reference(&self, node: &Draft, offset: u64) -> Reference {
        let Some((image, piece)) = self.origin else {
            return Reference::relative(Target::Symbol(self.symbol), offset as i64);
        };
        unlinked_reference(
            image,
            &node.operation.instruction,
            piece.addresses.start.wrapping_add(offset),
            node.flow.is_direct(),
        )
    }

    /// A descriptor's second word is the variable's offset, which is all that its function returns.
    fn is_descriptor_call(&self, offset: u32) -> bool {
        self.origin
            .is_some_and(|(image, piece)| image.descriptor_calls.contains(&(piece.addresses.start + u64::from(offset))))
    }

    /// Real code may point a little before a table. Only data that is read as code points this far.
    fn is_far_outside(&self, instruction: &Instruction, offset: u64) -> bool {
        let alone = (0, self.section.data.len() as u64);
        let (start, size) = self.origin.map_or(alone, |(image, piece)| (piece.addresses.start, image.size));
        // A compiler folds the constant part of an index into an array's address, and the linker has added that in.
        let is_folded =
            self.origin.is_some_and(|(_, piece)| piece.is_described) && instruction.mnemonic() == Mnemonic::Lea;
        let limit = if is_folded { FOLDED_LIMIT } else { OUTSIDE_LIMIT };
        !(-limit..size as i64 + limit).contains(&(start.wrapping_add(offset) as i64))
    }

    fn attach(&self, node: &mut Draft, relocation: &Relocation) -> Option<()> {
        let instruction = node.operation.instruction;
        let r_type = relocation.r_type;
        let position = (relocation.offset - u64::from(node.offset)) as usize;
        if r_type == elf::R_X86_64_TLSDESC_CALL {
            // The instruction before it already yields the offset: see `tls`.
            (node.role, node.flow) = (Role::Omitted, Flow::Next);
            node.operation = Instruction::with(Code::Nopd).into();
            return (position == 0).then_some(());
        }
        let fields = self.decoder.get_constant_offsets(&instruction);
        let field = (position, field_size(r_type)? as usize);
        let is_displacement = field == (fields.displacement_offset(), fields.displacement_size());
        let is_immediate = field == (fields.immediate_offset(), fields.immediate_size());
        let is_from_rip =
            is_displacement && instruction.is_ip_rel_memory_operand() || is_immediate && node.flow.is_direct();

        let mut reference = Reference { r_type, target: Target::Symbol(relocation.symbol), addend: relocation.addend };
        match (is_pc_relative(r_type), is_from_rip) {
            (true, true) => {
                reference.addend = reference.addend.wrapping_add((instruction.len() - position) as i64);
            }
            (true, false) => {
                reference.target = Target::OriginalField(self.symbol);
                reference.addend = relocation.offset as i64;
            }
            (false, true) => return None,
            (false, false) => {}
        }
        if field.1 < 4 && !node.flow.is_direct() {
            return None;
        }
        if is_displacement || is_from_rip {
            node.operation.displacement = Some(reference);
        } else if is_immediate {
            node.operation.immediate = Some(reference);
        } else {
            return None;
        }
        Some(())
    }
}

/// The relocation that the instruction would have had before it was linked.
fn unlinked_reference(image: &Image, instruction: &Instruction, address: u64, is_branch: bool) -> Reference {
    let to = |r_type, symbol| Reference { r_type, target: Target::Symbol(symbol), addend: 0 };
    let unlinked = match is_branch {
        true => image.stubs.get(&address).map(|&function| to(elf::R_X86_64_PLT32, function)),
        false => match (image.slots.get(&address), instruction.code()) {
            (Some(&Slot::Address(symbol)), Code::Mov_r64_rm64) => Some(to(elf::R_X86_64_REX_GOTPCRELX, symbol)),
            (Some(&Slot::Address(symbol)), _) if instruction.memory_size().size() == 8 => {
                Some(to(elf::R_X86_64_GOTPCREL, symbol))
            }
            (Some(&Slot::ThreadLocal(symbol)), Code::Lea_r64_m) => Some(to(elf::R_X86_64_TLSGD, symbol)),
            _ => None,
        },
    };
    unlinked.unwrap_or_else(|| {
        let (symbol, addend) = image.name(address);
        Reference::relative(Target::Symbol(symbol), addend)
    })
}

/// In a static link the GOT entry of a function is a constant, so a branch through it is direct.
fn bypass_got(node: &mut Draft) {
    let (flow, code) = match node.flow {
        Flow::IndirectCall => (Flow::Call, Code::Call_rel32_64),
        Flow::IndirectJump => (Flow::Jump, Code::Jmp_rel32_64),
        _ => return,
    };
    if let Some(reference) = &mut node.operation.displacement
        && matches!(reference.r_type, elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX)
        && matches!(reference.target, Target::Symbol(_))
        && reference.addend == 0
    {
        reference.r_type = elf::R_X86_64_PLT32;
        node.operation.instruction = Instruction::with_branch(code, 0).expect("the form is a near branch");
        (node.flow, node.role) = (flow, Role::Replaced);
    }
}

fn flow(instruction: &Instruction) -> Flow {
    let is_near = instruction.op0_kind() == OpKind::NearBranch64;
    match instruction.code() {
        Code::Retnq | Code::Retnq_imm16 => Flow::Return,
        Code::Jmp_rm64 => Flow::IndirectJump,
        Code::Call_rm64 => Flow::IndirectCall,
        Code::Call_rel32_64 => Flow::Call,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Flow::Jump,
        _ if is_near => Flow::Branch,
        _ if instruction.flow_control() == FlowControl::Exception => Flow::Stop,
        _ => Flow::Next,
    }
}

fn role(instruction: &Instruction) -> Role {
    match instruction.mnemonic() {
        Mnemonic::INVALID => Role::Undecodable,
        Mnemonic::Nop => Role::Padding,
        // Old assemblers pad with these.
        Mnemonic::Xchg if instruction.op0_register() == Register::AX && instruction.op1_register() == Register::AX => {
            Role::Padding
        }
        // With no shadow stack this does nothing, and callers test for just that.
        Mnemonic::Rdsspd | Mnemonic::Rdsspq => Role::Omitted,
        // Hints for extensions that a domain does not have, such as MPX.
        Mnemonic::Reservednop => Role::Omitted,
        _ => Role::Original,
    }
}
