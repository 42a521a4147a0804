//! Structs that are passed by pointer, and the pointers in them.

use sfi_memory::Memory;
use sfi_module::Error;
use sfi_os::sync::locked;

use crate::call::{Call, Copied, Field, Passed, about, size_of_array};
use crate::description::{Buffer, Direction, Passes, Pointer, Struct};

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| bytes[at + index]))
}

fn set_word(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
}

impl Struct {
    /// Leaves padding and private fields as they are.
    fn write(&self, memory: &mut Memory, address: u64, bytes: &[u8]) -> Result<(), Error> {
        self.data.iter().try_for_each(|&(start, end)| memory.write(address + start as u64, &bytes[start..end]))
    }
}

impl<'a> Call<'a> {
    pub fn struct_there(
        &mut self,
        argument: &'a Pointer,
        name: &'a str,
        direction: Direction,
        ends: bool,
        original: u64,
    ) -> Result<u64, Error> {
        let layout = &self.plan.tables.structs[name];
        self.caller.memory().check_range(original, layout.size, direction != Direction::In)?;
        let mut bytes = vec![0; layout.size];
        if direction != Direction::Out {
            self.caller.memory().read_into(original, &mut bytes)?;
        }
        let (mut given, mut fields) = (bytes.clone(), Vec::with_capacity(layout.pointers.len()));
        for (index, pointer) in layout.pointers.iter().enumerate() {
            let field = self.field_there(pointer, index, &bytes);
            let field = field.map_err(|error| about(error, &pointer.name))?;
            set_word(&mut given, pointer.at, field.place.copy);
            fields.push(field);
        }
        let copy = match layout.has_twin {
            true => self.twin(name, layout, original)?,
            false => {
                let copy = self.scratch.reserve(self.callee, layout.size, layout.align)?;
                self.callee.memory_mut().fill(copy, layout.size, 0).map(|()| copy)?
            }
        };
        layout.write(self.callee.memory_mut(), copy, &given)?;
        let place = Copied { original, copy, size: layout.size };
        self.copies.push(place);
        self.structs.push(Passed { argument, bytes, name, layout, direction, ends, place, fields });
        Ok(copy)
    }

    fn field_there(&mut self, pointer: &Pointer, index: usize, holder: &[u8]) -> Result<Field, Error> {
        let original = word(holder, pointer.at);
        let is_unused = pointer.used_by.as_ref().is_some_and(|users| !users.contains(&self.plan.name));
        let is_withheld = original == 0 || is_unused || matches!(pointer.passes, Passes::Message);
        let mut place = Copied { original, copy: 0, size: 0 };
        match &pointer.passes {
            Passes::Buffer(buffer) if is_withheld => {
                place.size = size_of_array(self.count(&buffer.count, &[], holder), buffer.step);
            }
            Passes::Buffer(buffer) => {
                place = self.buffer_there(buffer, original, self.count(&buffer.count, &[], holder))?
            }
            passes if !is_withheld => place.copy = self.there(passes, original)?,
            _ => {}
        }
        if is_withheld && original != 0 {
            // Each field of a call has its own, in the guard zone at the start of the domain.
            let earlier: usize = self.structs.iter().map(|each| each.fields.len()).sum();
            place.copy = self.callee.base() + 16 * (earlier + index + 1) as u64;
        }
        Ok(Field { place, is_withheld })
    }

    /// The callee's lasting copy, which holds its values of the private fields. It starts as zeros.
    fn twin(&mut self, name: &str, layout: &Struct, original: u64) -> Result<u64, Error> {
        let (key, align) = ((name.to_owned(), original), layout.align as u64);
        if let Some(block) = locked(self.connection()).twins.get(&key) {
            return Ok(block.next_multiple_of(align));
        }
        locked(self.connection()).require_room()?;
        let block = self.callee.allocate(layout.size + layout.align)?;
        self.callee.memory_mut().fill(block, layout.size + layout.align, 0)?;
        let first = *locked(self.connection()).twins.entry(key).or_insert(block);
        if first != block {
            self.callee.free(block)?;
        }
        Ok(first.next_multiple_of(align))
    }

    pub fn structs_back(&mut self) -> Result<(), Error> {
        for index in 0..self.structs.len() {
            self.struct_back(index).map_err(|error| about(error, &self.structs[index].argument.name))?;
        }
        Ok(())
    }

    fn struct_back(&mut self, index: usize) -> Result<(), Error> {
        let Passed { layout, direction, place, .. } = self.structs[index];
        let mut bytes = self.callee.memory().read_vec(place.copy, layout.size)?;
        for (number, pointer) in layout.pointers.iter().enumerate() {
            let (field, now) = (self.structs[index].fields[number], word(&bytes, pointer.at));
            let back = match &pointer.passes {
                Passes::Buffer(buffer) => self.buffer_back(buffer, field, pointer, &bytes),
                _ if now == field.place.copy || direction == Direction::In => Ok(field.place.original),
                passes => self.back(passes, now),
            };
            set_word(&mut bytes, pointer.at, back.map_err(|error| about(error, &pointer.name))?);
        }
        if direction != Direction::In {
            layout.write(self.caller.memory_mut(), place.original, &bytes)?;
            self.structs[index].bytes = bytes;
        }
        Ok(())
    }

    /// The caller's next call goes by the pointer and the count that it gets back, so the two must
    /// stay within what it offered.
    fn buffer_back(&mut self, buffer: &Buffer, field: Field, pointer: &Pointer, holder: &[u8]) -> Result<u64, Error> {
        let (now, left) =
            (word(holder, pointer.at), size_of_array(self.count(&buffer.count, &[], holder), buffer.step));
        let has_output = buffer.advances && buffer.direction != Direction::In && !field.is_withheld;
        if now == 0 && !has_output {
            return Ok(0);
        }
        let wrong = || Error::invalid("the callee moved it or its length outside the caller's buffer");
        if field.is_withheld {
            // It may have come from the same field of another struct, as when a stream is copied.
            let all = self.structs.iter().flat_map(|each| each.layout.pointers.iter().zip(&each.fields));
            let mut same = all.filter(|(other, _)| std::ptr::eq(*other, pointer)).map(|(_, field)| field.place);
            return same
                .find(|place| place.copy == now && left <= place.size)
                .map(|place| place.original)
                .ok_or_else(wrong);
        }
        let place = field.place;
        let used = place.distance(now).filter(|used| left <= place.size - used).ok_or_else(wrong)?;
        if has_output {
            self.caller.memory_mut().copy_from(place.original, self.callee.memory(), place.copy, used)?;
        }
        Ok(place.original + used as u64)
    }

    pub fn end_twins(&mut self) -> Result<(), Error> {
        for ended in std::mem::take(&mut self.structs).iter().filter(|each| each.ends) {
            let block = locked(self.connection()).twins.remove(&(ended.name.to_owned(), ended.place.original));
            block.into_iter().try_for_each(|block| self.callee.free(block))?;
        }
        Ok(())
    }
}
