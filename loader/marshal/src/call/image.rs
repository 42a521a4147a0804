//! A copy of what the callee points to, with all that that points to in turn, as one block.

use std::collections::VecDeque;

use sfi_module::Error;

use super::structs::MOST_ELEMENTS;
use super::{Call, Holder, Sides, about};
use crate::caller::Caller;
use crate::description::{Count, Extent, Passes, Struct};
use crate::words::{set_word, word_at};

/// The callee's pointers may go round in a circle, or all lead to one large buffer.
const LARGEST: usize = 2 << 30;
const ALIGN: usize = 16;

/// What a pointer leads to.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    String,
    Bytes(usize),
    /// With their size in all.
    Elements(&'a Struct, usize),
    Until(&'a Struct, &'a Count),
}

#[derive(Default)]
pub struct Image {
    pub bytes: Vec<u8>,
    /// The words that are offsets into `bytes`, and will be pointers.
    pub relocations: Vec<usize>,
}

impl Image {
    pub fn of_zeros(size: usize) -> Self {
        Self { bytes: vec![0; size], relocations: Vec::new() }
    }

    /// Gives a new block of the caller's.
    pub fn place(&self, caller: &mut dyn Caller) -> Result<u64, Error> {
        let (block, mut bytes) = (caller.allocate(self.bytes.len().max(1))?, self.bytes.clone());
        for &at in &self.relocations {
            let offset = word_at(&bytes, at);
            set_word(&mut bytes, at, block + offset);
        }
        caller.write(block, &bytes).map(|()| block)
    }

    /// Adds zeros, and gives where they start.
    fn grow(&mut self, size: usize, caller: &dyn Caller) -> Result<usize, Error> {
        let (start, limit) = (self.bytes.len().next_multiple_of(ALIGN), caller.memory_limit().min(LARGEST));
        if size > limit.saturating_sub(start) || self.relocations.len() > MOST_ELEMENTS {
            return Err(Error::invalid("it leads to too much to copy"));
        }
        self.bytes.resize(start + size, 0);
        Ok(start)
    }
}

pub fn read_callee(sides: &Sides, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
    sides.callee.memory().read_into(address, bytes)
}

/// A pointer that has yet to be followed: its rule's name, its shape, its value, and where it is in the image.
type Queue<'a> = VecDeque<(&'a str, Shape<'a>, u64, usize)>;

impl<'a> Call<'a> {
    /// None for a pointer with nothing to copy.
    pub(super) fn shape(
        &self,
        sides: &mut Sides,
        passes: &'a Passes,
        holder: Holder,
    ) -> Result<Option<Shape<'a>>, Error> {
        Ok(Some(match passes {
            Passes::Required(inner) => return self.shape(sides, inner, holder),
            Passes::Returned(returned) => return self.shape(sides, &returned.of, holder),
            Passes::Kept(kept) => return self.shape(sides, &kept.of, holder),
            Passes::String => Shape::String,
            Passes::Buffer(buffer) => Shape::Bytes(self.size(sides, &buffer.count, buffer.step, holder)?),
            Passes::Struct { name, .. } => self.tables.layout(name).map(|it| Shape::Elements(it, it.size))?,
            Passes::Array { name, extent, .. } => match (self.tables.layout(name)?, extent) {
                (layout, Extent::Count(count)) => {
                    Shape::Elements(layout, self.size(sides, count, layout.size, holder)?)
                }
                (layout, Extent::Until(is_last)) => Shape::Until(layout, is_last),
                (_, Extent::Room(_)) => return Ok(None),
            },
            _ => return Ok(None),
        }))
    }

    /// `read` is what has been read at `address` already. The first part has at least `capacity` bytes.
    pub(super) fn image(
        &mut self,
        sides: &mut Sides,
        (shape, address): (Shape<'a>, u64),
        read: Option<Vec<u8>>,
        capacity: usize,
    ) -> Result<Image, Error> {
        let (mut image, mut queue) = (Image::default(), Queue::new());
        self.append(sides, (&mut image, &mut queue), shape, address, read)?;
        image.grow(capacity.saturating_sub(image.bytes.len()), sides.caller)?;
        while let Some((name, shape, address, at)) = queue.pop_front() {
            let outcome = self.append(sides, (&mut image, &mut queue), shape, address, None);
            let start = outcome.map_err(|error| about(error, name))?;
            set_word(&mut image.bytes, at, start as u64);
        }
        Ok(image)
    }

    fn append(
        &mut self,
        sides: &mut Sides,
        (image, queue): (&mut Image, &mut Queue<'a>),
        shape: Shape<'a>,
        address: u64,
        read: Option<Vec<u8>>,
    ) -> Result<usize, Error> {
        let memory = sides.callee.memory();
        let (layout, theirs) = match shape {
            Shape::String | Shape::Bytes(_) => {
                let size =
                    if let Shape::Bytes(size) = shape { size } else { memory.string_length(address, usize::MAX)? };
                memory.check_range(address, size, false)?;
                let start = image.grow(size + 1, sides.caller)?;
                return memory.read_into(address, &mut image.bytes[start..start + size]).map(|()| start);
            }
            Shape::Elements(layout, size) => (layout, read.map_or_else(|| memory.read_vec(address, size), Ok)?),
            Shape::Until(layout, is_last) => {
                (layout, read.map_or_else(|| self.read_until(sides, layout, is_last, address, read_callee), Ok)?)
            }
        };
        let first = image.grow(theirs.len(), sides.caller)?;
        for (element, start) in theirs.chunks(layout.size).zip((first..).step_by(layout.size)) {
            let holder = Holder::Bytes(element);
            self.require(sides, &layout.checks, holder, "the callee has broken a rule")?;
            for &(from, to) in &layout.data {
                image.bytes[start + from..start + to].copy_from_slice(&element[from..to]);
            }
            layout.terminators.iter().for_each(|at| image.bytes[start + at] = 0);
            layout.seal(&mut image.bytes[start..], sides.callee.base())?;
            for rules in layout.pointers.chunk_by(|one, other| one.at == other.at) {
                let Some((rule, _)) = self.choose(sides, rules, holder)? else { continue };
                let (pointer, at) = (word_at(element, rule.at), start + rule.at);
                let is_last = matches!(shape, Shape::Until(..)) && start + layout.size == first + theirs.len();
                let mut follow = || match self.shape(sides, &rule.passes, holder) {
                    _ if is_last => Ok(0),
                    Ok(Some(shape)) if pointer != 0 => {
                        queue.push_back((&rule.name, shape, pointer, at));
                        image.relocations.push(at);
                        Ok(0)
                    }
                    // Nothing is lost by having no room for nothing.
                    Ok(Some(Shape::Bytes(0) | Shape::Elements(_, 0))) => Ok(0),
                    Err(error) if pointer != 0 => Err(error),
                    _ => self.back(sides, &rule.passes, pointer, holder),
                };
                let word = follow().map_err(|error| about(error, &rule.name))?;
                set_word(&mut image.bytes, at, word);
            }
        }
        Ok(first)
    }
}
