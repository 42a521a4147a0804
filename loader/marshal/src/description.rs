//! The description's JSON, which `py/sfi/stubs/links.py` writes.
//!
//! A *word* numbers an argument: 0 to 5 are the integer registers, and the stack's eightbytes follow.

use serde::Deserialize;
use sfi_guest::Signature;
use sfi_os::sync::cancellation::HashMap;

use crate::length::Length;

pub const VERSION: u32 = 1;
pub const REGISTER_WORDS: usize = 6;
const LARGEST_STRUCT: usize = 1 << 20;

#[derive(Deserialize)]
pub struct Tables {
    pub functions: HashMap<String, Described>,
    pub structs: HashMap<String, Struct>,
    /// Why each of these functions is not described.
    pub refused: HashMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Described {
    pub arguments: Masks,
    pub results: Masks,
    pub x87_results: usize,
    /// Whether word 0 points to room for the result.
    pub has_hidden_pointer: bool,
    /// Structs come first, as a buffer's count may be behind one.
    pub pointers: Vec<Pointer>,
    /// For a result that is a pointer.
    pub result: Option<Passes>,
}

/// For each register and stack word, a bit for each byte that is not padding.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Masks {
    pub integers: Vec<u8>,
    pub vectors: Vec<u16>,
    pub stack: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Struct {
    pub size: usize,
    pub align: usize,
    /// The start and end of each run of bytes that is neither padding nor private.
    pub data: Vec<(usize, usize)>,
    pub pointers: Vec<Pointer>,
    /// Whether the callee's copy lasts between calls, at one address.
    pub has_twin: bool,
}

/// An argument or a field.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pointer {
    pub name: String,
    /// An argument's word, or a field's offset.
    pub at: usize,
    pub passes: Passes,
    pub used_by: Option<Vec<String>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Passes {
    Null,
    /// It points into a region that both sides have.
    Shared,
    /// The same, for an argument whose length is known.
    SharedBuffer(Buffer),
    Handle {
        kind: String,
        ends: bool,
    },
    String,
    Buffer(Buffer),
    Struct {
        name: String,
        direction: Direction,
        ends: bool,
    },
    /// A field that the callee points at a string of its own.
    Message,
    /// A result that points into an argument.
    Argument,
    /// A result that is copied to the caller's heap. It is a string if it has no count.
    Copy {
        count: Option<Count>,
        step: usize,
        is_owned: bool,
    },
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Buffer {
    pub direction: Direction,
    pub count: Count,
    /// For an argument: how many of its elements go back. It is evaluated after the call.
    pub filled: Option<Count>,
    pub step: usize,
    pub align: usize,
    /// Whether the callee moves the field past what it has read or written.
    #[serde(default)]
    pub advances: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    In,
    Out,
    InOut,
}

pub type Count = Length<Operand>;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Fixed(u64),
    Word(Number),
    /// At the start of the struct that this word points to.
    Behind(Number),
    /// In the same struct as the pointer.
    Field(Number),
    /// The function's result.
    Result(Number),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Number {
    pub at: usize,
    size: usize,
    signed: bool,
}

impl Number {
    pub fn read(self, bytes: &[u8]) -> i128 {
        let is_negative = self.signed && bytes[self.size - 1] >= 0x80;
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..self.size].copy_from_slice(&bytes[..self.size]);
        i128::from_le_bytes(wide)
    }

    fn fits(self, offset: usize, size: usize) -> bool {
        (1..=8).contains(&self.size) && offset.saturating_add(self.size) <= size
    }
}

fn is_alignment(align: usize) -> bool {
    align.is_power_of_two() && align <= LARGEST_STRUCT
}

impl Struct {
    fn is_consistent(&self) -> bool {
        let lacks = |operand: &Operand| match *operand {
            Operand::Fixed(_) => false,
            Operand::Field(number) => !number.fits(number.at, self.size),
            _ => true,
        };
        let is_field = |pointer: &Pointer| match &pointer.passes {
            Passes::Buffer(buffer) => {
                is_alignment(buffer.align) && !buffer.count.any(&lacks) && buffer.filled.is_none()
            }
            Passes::Struct { .. } | Passes::SharedBuffer(_) | Passes::Argument | Passes::Copy { .. } => false,
            _ => true,
        };
        (self.size <= LARGEST_STRUCT && is_alignment(self.align))
            && self.data.iter().all(|&(start, end)| start <= end && end <= self.size)
            && self.pointers.iter().all(|each| each.at.saturating_add(8) <= self.size && is_field(each))
    }
}

impl Described {
    /// A call indexes with what this has checked.
    pub fn is_consistent(&self, tables: &Tables) -> bool {
        let (given, returned) = (&self.arguments, &self.results);
        let words = REGISTER_WORDS + given.stack.len();
        let struct_of = |pointer: &Pointer| match &pointer.passes {
            Passes::Struct { name, .. } => tables.structs.get(name),
            _ => None,
        };
        let is_known = |operand, earlier: &[Pointer], has_returned| match operand {
            Operand::Fixed(_) => true,
            Operand::Word(number) => number.at < words && number.fits(0, 8),
            Operand::Behind(number) => {
                let holder = earlier.iter().find(|each| each.at == number.at).and_then(struct_of);
                holder.is_some_and(|holder| number.fits(0, holder.size))
            }
            Operand::Field(_) => false,
            Operand::Result(number) => has_returned && number.fits(0, 8),
        };
        let has = |count: &Count, earlier, has_returned| !count.any(&|&each| !is_known(each, earlier, has_returned));
        let is_argument = |(index, pointer): (usize, &Pointer)| match &pointer.passes {
            _ if pointer.at >= words || self.pointers[..index].iter().any(|each| each.at == pointer.at) => false,
            Passes::Buffer(buffer) | Passes::SharedBuffer(buffer) => {
                let can_fill = |filled| buffer.direction != Direction::In && has(filled, &self.pointers, true);
                is_alignment(buffer.align)
                    && has(&buffer.count, &self.pointers[..index], false)
                    && buffer.filled.iter().all(can_fill)
            }
            Passes::Struct { .. } => struct_of(pointer).is_some_and(Struct::is_consistent),
            Passes::Message | Passes::Argument | Passes::Copy { .. } => false,
            _ => true,
        };
        let is_result = |passes: &Passes| match passes {
            Passes::Copy { count, .. } => count.iter().all(|count| has(count, &self.pointers, false)),
            other => matches!(other, Passes::Shared | Passes::Handle { .. } | Passes::Argument),
        };
        (given.integers.len() <= REGISTER_WORDS && given.vectors.len() <= 8)
            && (returned.integers.len().max(returned.vectors.len()).max(self.x87_results) <= 2)
            && self.pointers.iter().enumerate().all(is_argument)
            && self.result.iter().all(is_result)
    }

    pub fn takes_constants(&self, count: usize) -> bool {
        let is_behind_constant =
            |counted: &Count| counted.any(&|each| matches!(each, Operand::Behind(number) if number.at < count));
        let needs_copy = |passes: &Passes| match passes {
            Passes::Buffer(buffer) | Passes::SharedBuffer(buffer) => {
                is_behind_constant(&buffer.count) || buffer.filled.iter().any(is_behind_constant)
            }
            Passes::Copy { count, .. } => count.iter().any(is_behind_constant),
            _ => false,
        };
        let has_room = count <= self.arguments.integers.len() && self.arguments.stack.is_empty();
        let mut all = self.pointers.iter().map(|pointer| &pointer.passes).chain(&self.result);
        count == 0 || has_room && !self.has_hidden_pointer && !all.any(needs_copy)
    }

    /// If there is nothing to copy, and no padding but at the ends of registers.
    pub fn direct_signature(&self, constants: &[u64]) -> Option<Signature> {
        fn lengths<T: Copy + Into<u32>>(masks: &[T]) -> Option<Vec<u8>> {
            // A link lets four bytes through at least.
            let length = |mask: u32| (mask >= 0xf && (mask + 1).is_power_of_two()).then(|| mask.count_ones() as u8);
            masks.iter().map(|&mask| length(mask.into())).collect()
        }
        let has_padded_stack = self.arguments.stack.iter().any(|&mask| mask != u8::MAX);
        if self.pointers.iter().any(|pointer| pointer.at >= constants.len())
            || self.result.is_some()
            || has_padded_stack
        {
            return None;
        }
        Some(Signature {
            integers: lengths(&self.arguments.integers[constants.len()..])?,
            vectors: lengths(&self.arguments.vectors)?,
            stack: self.arguments.stack.len() * 8,
            integer_results: lengths(&self.results.integers)?,
            vector_results: lengths(&self.results.vectors)?,
            x87_results: self.x87_results,
            constants: constants.iter().copied().enumerate().collect(),
        })
    }
}

fn masked(word: u64, mask: u8) -> u64 {
    word & u64::from_le_bytes(std::array::from_fn(|byte| 0u8.wrapping_sub(mask >> byte & 1)))
}

/// Zeroes the padding, and the words that have no mask.
pub fn mask_words(words: &mut [u64], masks: &[u8]) {
    for (index, word) in words.iter_mut().enumerate() {
        *word = masks.get(index).map_or(0, |&mask| masked(*word, mask));
    }
}

pub fn mask_vectors(vectors: &mut [[u64; 2]], masks: &[u16]) {
    let (used, unused) = vectors.split_at_mut(masks.len());
    used.iter_mut().zip(masks).for_each(|(vector, mask)| mask_words(vector, &mask.to_le_bytes()));
    unused.fill([0; 2]);
}
