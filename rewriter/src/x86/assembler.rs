//! Collects one section's new code, then chooses the size of each jump and of each padding.

use anyhow::{Result, anyhow, ensure};
use iced_x86::{Encoder, OpKind};

use crate::limits;
use crate::x86::operation::{Operation, Reference};

/// After this many rounds every jump is made long, so that no input takes quadratic time.
const RELAXATION_ROUNDS: usize = 24;

/// The no-operation instructions that both vendors recommend, by length.
const NOPS: [&[u8]; 10] = [
    &[],
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0x00],
    &[0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
    &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u32);

/// A point in the code whose offset is not yet known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    bytes: u32,
    fragments: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Jump {
    Always,
    /// The condition as the low four bits of the opcode.
    If(u8),
    /// `jrcxz` or a `loop`, by opcode. These have no long form.
    Counted(u8),
}

impl Jump {
    pub const IF_NOT_CARRY: Self = Self::If(0x3);
    pub const IF_ZERO: Self = Self::If(0x4);
    pub const IF_NOT_ZERO: Self = Self::If(0x5);
    pub const IF_NOT_ABOVE: Self = Self::If(0x6);
    pub const IF_RCX_ZERO: Self = Self::Counted(0xe3);

    fn short_opcode(self) -> u8 {
        match self {
            Self::Always => 0xeb,
            Self::If(condition) => 0x70 | condition,
            Self::Counted(opcode) => opcode,
        }
    }

    /// What precedes a 32-bit displacement.
    fn write_long_opcode(self, code: &mut Vec<u8>) {
        match self {
            Self::Always => code.push(0xe9),
            Self::If(condition) => code.extend([0x0f, 0x80 | condition]),
            // Taken, it hops over a short jump that hops over the long one.
            Self::Counted(opcode) => code.extend([opcode, 2, 0xeb, 5, 0xe9]),
        }
    }

    fn long_size(self) -> u32 {
        match self {
            Self::Always => 5,
            Self::If(_) => 6,
            Self::Counted(_) => 9,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Label(Label),
    Linked(Reference),
}

/// A part of the code whose size depends on the layout.
enum Fragment {
    Jump { jump: Jump, label: Label, is_long: bool },
    Align { boundary: u32, most: u32 },
}

/// A field that the linker fills in.
#[derive(Clone, Copy, Debug)]
pub struct Fixup<At> {
    pub at: At,
    pub reference: Reference,
    /// From the field to the end of its instruction, if the processor adds `%rip` to it.
    pub bias: u8,
    pub is_branch: bool,
}

pub struct Assembler {
    bytes: Vec<u8>,
    /// Each with the number of `bytes` before it.
    fragments: Vec<(u32, Fragment)>,
    labels: Vec<Position>,
    fixups: Vec<Fixup<Position>>,
    /// The ends of 32-bit fields that hold the distance to a label.
    distances: Vec<(Position, Label)>,
    encoder: Encoder,
}

pub struct Assembled {
    pub code: Vec<u8>,
    pub fixups: Vec<Fixup<u32>>,
    /// The total size of the fragments before each one.
    growth: Vec<u32>,
    labels: Vec<Position>,
}

impl Assembler {
    /// Labels numbered below `labels` exist from the start.
    pub fn new(labels: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(labels * 6),
            fragments: Vec::new(),
            labels: vec![Position::default(); labels],
            fixups: Vec::new(),
            distances: Vec::new(),
            encoder: Encoder::new(64),
        }
    }

    pub fn position(&self) -> Position {
        Position { bytes: self.bytes.len() as u32, fragments: self.fragments.len() as u32 }
    }

    pub fn new_label(&mut self) -> Label {
        self.labels.push(self.position());
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.position();
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Code that is already assembled, and has no branch out of itself.
    pub fn append(&mut self, code: &[u8], fixups: &[Fixup<u32>]) {
        let start = self.position();
        self.fixups.extend(fixups.iter().map(|&Fixup { at, reference, bias, is_branch }| Fixup {
            at: Position { bytes: start.bytes + at, ..start },
            reference,
            bias,
            is_branch,
        }));
        self.raw(code);
    }

    pub fn operation(&mut self, operation: Operation) -> Result<()> {
        let mut instruction = operation.instruction;
        let is_from_rip = instruction.is_ip_rel_memory_operand();
        if is_from_rip {
            instruction.set_memory_displacement64(0);
        }
        let start = self.position();
        self.encoder.set_buffer(std::mem::take(&mut self.bytes));
        let encoded = self.encoder.encode(&instruction, 0);
        self.bytes = self.encoder.take_buffer();
        let length = encoded.map_err(|error| anyhow!("cannot encode `{instruction}`: {error}"))?;
        if !operation.is_linked() {
            return Ok(());
        }
        let fields = self.encoder.get_constant_offsets();
        let fields = [
            (operation.displacement, fields.displacement_offset(), fields.displacement_size(), is_from_rip),
            (operation.immediate, fields.immediate_offset(), fields.immediate_size(), false),
        ];
        for (reference, offset, size, is_from_rip) in fields {
            let Some(reference) = reference else { continue };
            ensure!(Some(size as u64) == crate::elf::field_size(reference.r_type), "no room for a relocation");
            let at = Position { bytes: start.bytes + offset as u32, ..start };
            self.bytes[at.bytes as usize..][..size].fill(0);
            let bias = if is_from_rip { (length - offset) as u8 } else { 0 };
            self.fixups.push(Fixup { at, reference, bias, is_branch: false });
        }
        debug_assert!(operation.displacement.is_none() || instruction.op_kinds().any(|it| it == OpKind::Memory));
        Ok(())
    }

    pub fn jump(&mut self, jump: Jump, destination: Destination) {
        match destination {
            Destination::Label(label) => self.fragment(Fragment::Jump { jump, label, is_long: false }),
            Destination::Linked(_) => {
                jump.write_long_opcode(&mut self.bytes);
                self.distance(destination);
            }
        }
    }

    pub fn call(&mut self, destination: Destination) {
        self.bytes.push(0xe8);
        self.distance(destination);
    }

    /// Ends an instruction with the 32-bit distance to a destination in code.
    pub fn distance(&mut self, destination: Destination) {
        let at = self.position();
        self.bytes.extend([0; 4]);
        match destination {
            Destination::Label(label) => self.distances.push((self.position(), label)),
            Destination::Linked(reference) => self.fixups.push(Fixup { at, reference, bias: 4, is_branch: true }),
        }
    }

    /// Pads to a multiple of `boundary`, unless that takes more than `most` bytes.
    pub fn align(&mut self, boundary: u32, most: u32) {
        self.fragment(Fragment::Align { boundary, most });
    }

    fn fragment(&mut self, fragment: Fragment) {
        self.fragments.push((self.bytes.len() as u32, fragment));
    }

    /// Forgets everything since `position`, but for labels.
    pub fn rewind(&mut self, position: Position) {
        self.bytes.truncate(position.bytes as usize);
        self.fragments.truncate(position.fragments as usize);
        while self.fixups.pop_if(|fixup| fixup.at.bytes >= position.bytes).is_some() {}
        while self.distances.pop_if(|(end, _)| end.bytes > position.bytes).is_some() {}
    }

    pub fn finish(mut self) -> Result<Assembled> {
        let growth = self.relax()?;
        let offset = |position: Position| position.bytes + growth[position.fragments as usize];
        let label_offset = |label: Label| offset(self.labels[label.0 as usize]);
        for &(end, label) in &self.distances {
            let distance = label_offset(label).wrapping_sub(offset(end));
            self.bytes[end.bytes as usize - 4..][..4].copy_from_slice(&distance.to_le_bytes());
        }

        let mut code = Vec::with_capacity(offset(self.position()) as usize);
        let mut copied = 0;
        for (index, (at, fragment)) in self.fragments.iter().enumerate() {
            code.extend_from_slice(&self.bytes[copied..*at as usize]);
            copied = *at as usize;
            let end = at + growth[index + 1];
            match *fragment {
                Fragment::Jump { jump, label, is_long } => {
                    let distance = label_offset(label).wrapping_sub(end);
                    if is_long {
                        jump.write_long_opcode(&mut code);
                        code.extend(distance.to_le_bytes());
                    } else {
                        code.extend([jump.short_opcode(), distance as u8]);
                    }
                }
                Fragment::Align { .. } => {
                    while code.len() < end as usize {
                        code.extend_from_slice(NOPS[(end as usize - code.len()).min(NOPS.len() - 1)]);
                    }
                }
            }
        }
        code.extend_from_slice(&self.bytes[copied..]);
        let fixups = self.fixups.iter().map(|it| Fixup {
            at: offset(it.at),
            reference: it.reference,
            bias: it.bias,
            is_branch: it.is_branch,
        });
        let fixups = fixups.collect();
        Ok(Assembled { code, fixups, growth, labels: self.labels })
    }

    /// Starts with every jump short and lengthens those that do not reach. None is ever shortened
    /// again, so this ends.
    fn relax(&mut self) -> Result<Vec<u32>> {
        let mut growth = vec![0; self.fragments.len() + 1];
        for round in 0.. {
            for (index, (at, fragment)) in self.fragments.iter().enumerate() {
                let start = at + growth[index];
                ensure!(u64::from(start) <= limits::CODE_SIZE, "the code grows past {} MiB", limits::CODE_SIZE >> 20);
                growth[index + 1] = growth[index]
                    + match *fragment {
                        Fragment::Jump { is_long: false, .. } => 2,
                        Fragment::Jump { jump, .. } => jump.long_size(),
                        Fragment::Align { boundary, most } => {
                            Some(start.next_multiple_of(boundary) - start).filter(|&gap| gap <= most).unwrap_or(0)
                        }
                    };
            }
            let mut is_settled = true;
            for (index, (at, fragment)) in self.fragments.iter_mut().enumerate() {
                if let Fragment::Jump { label, is_long: is_long @ false, .. } = fragment {
                    let to = self.labels[label.0 as usize];
                    let distance = (to.bytes + growth[to.fragments as usize]).wrapping_sub(*at + growth[index + 1]);
                    *is_long = i8::try_from(distance as i32).is_err() || round == RELAXATION_ROUNDS;
                    is_settled &= !*is_long;
                }
            }
            if is_settled {
                break;
            }
        }
        Ok(growth)
    }
}

impl Assembled {
    pub fn offset(&self, position: Position) -> u32 {
        position.bytes + self.growth[position.fragments as usize]
    }

    pub fn label_offset(&self, label: Label) -> u32 {
        self.offset(self.labels[label.0 as usize])
    }
}
