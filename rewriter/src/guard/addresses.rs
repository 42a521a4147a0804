//! Guards for the program's own sake, on addresses that mean something else in a domain.

use anyhow::Result;
use iced_x86::{Code, Instruction, Register};
use sfi_verifier::layout::{CODE_LIMIT, IMAGE_LIMIT, IMAGE_START, MAP_DISTANCE};

use super::emitter::{from_rip, in_domain, memory_at, with_memory_of};
use super::{SectionGuard, Trap, plain, trap};
use crate::lift::NodeId;
use crate::x86::assembler::{Destination, Jump};
use crate::x86::registers::{Registers, part};
use crate::x86::runtime::Runtime;

impl SectionGuard<'_> {
    /// Both kinds branch.
    pub(super) fn has_address_guard(&self, id: NodeId) -> bool {
        self.program.narrow_addresses.contains(&id) || self.program.return_addresses.checks.contains_key(&id)
    }

    /// Comes before an instruction that inspects a return address, and traps if that is one in the rewritten code.
    pub(super) fn check_return_address(&mut self) -> Result<()> {
        let Some(&holder) = self.program.return_addresses.checks.get(&self.id) else { return Ok(()) };
        let keeps_flags = self.live_before().meets(Registers::FLAGS);
        if keeps_flags {
            self.out.save_flags()?;
        }
        let address = part(self.out.borrow(self.live_throughout())?, 4);
        match holder {
            Some(register) => self.out.zero_extend(address.full_register(), register.full_register())?,
            None => self.access(plain(with_memory_of(Code::Mov_r32_rm32, address, &self.node().operation)?))?,
        }
        // The same instruction may serve for other pointers, and the map covers only the code.
        let is_data = self.out.code.new_label();
        self.jump_unless_in_image(address, CODE_LIMIT, Destination::Label(is_data))?;
        self.out.put(Instruction::with2(Code::Cmp_rm8_imm8, in_domain(address, MAP_DISTANCE.wrapping_neg()), 0)?)?;
        self.out.code.jump(Jump::IF_ZERO, Destination::Label(is_data));
        self.out
            .put(from_rip(trap(Trap::Branch, memory_at(Register::RIP))?, Runtime::MovedReturnAddress.reference()))?;
        self.out.code.bind(is_data);
        self.out.repay_all()?;
        if keeps_flags { self.out.restore_flags() } else { Ok(()) }
    }

    /// Comes after an instruction that may have made a 32-bit address. Null, and any other number that is no
    /// address in the image, stays as it is.
    pub(super) fn widen_address(&mut self) -> Result<()> {
        if !self.program.narrow_addresses.contains(&self.id) {
            return Ok(());
        }
        let keeps_flags = self.live_after().meets(Registers::FLAGS);
        if keeps_flags {
            self.out.save_flags()?;
        }
        let (result, done) = (self.node().operation.instruction.op0_register(), self.out.code.new_label());
        self.jump_unless_in_image(result, IMAGE_LIMIT, Destination::Label(done))?;
        self.out.add_base(result.full_register())?;
        self.out.code.bind(done);
        if keeps_flags { self.out.restore_flags() } else { Ok(()) }
    }

    fn jump_unless_in_image(&mut self, offset: Register, limit: u32, outside: Destination) -> Result<()> {
        self.out.immediate(Code::Cmp_rm32_imm32, offset, IMAGE_START as i32 - 1)?;
        self.out.code.jump(Jump::IF_NOT_ABOVE, outside);
        self.out.immediate(Code::Cmp_rm32_imm32, offset, limit as i32)?;
        self.out.code.jump(Jump::IF_NOT_CARRY, outside);
        Ok(())
    }
}
