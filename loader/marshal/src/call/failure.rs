//! A call that the callee cannot serve, as it has stopped or has broken a rule. Nothing here needs the callee.

use sfi_module::Error;

use super::back::room;
use super::objects::read_word;
use super::{Call, checked_size};
use crate::caller::Caller;
use crate::context::Copied;
use crate::description::{Failure, Lent, Passes, Pointer};
use crate::words::Words;

/// What to tell the caller.
pub struct Report {
    /// Its functions to call first, each with its words.
    pub calls: Vec<(u64, Words)>,
    /// None if the interface has no way to say that the call has failed, or if the last of `calls` must not return.
    pub result: Option<u64>,
}

impl Call<'_> {
    /// Ends what the call would have ended, and gives the library's own error. `text` is a string of the caller's.
    ///
    /// The call must be [connected](Self::connect), and is still to be [released](Self::release).
    pub fn fail(&mut self, caller: &mut dyn Caller, text: u64) -> Result<Report, Error> {
        if self.context.is_none() {
            self.find_context(caller);
        }
        let context = self.context.clone().ok_or(Error::Closed)?;
        let described = self.described;
        let mut has_ended = false;
        for pointer in described.pointers.iter().filter(|pointer| self.words[pointer.at] != 0).collect::<Vec<_>>() {
            has_ended |= self.end_unserved(caller, pointer)?;
        }
        // The caller may read its own pointer back, and must not find an earlier one.
        for pointer in &described.pointers {
            if let Passes::Data(Lent { slot: Some(slot), ends_with_call: false }) = *pointer.passes.bare() {
                context.set_slot(slot, self.words[pointer.at])?;
                self.mirror_slot(caller, slot, self.words[pointer.at])?;
            }
        }
        let slot = |slot: usize| context.slot(slot);
        // A later failure must call the caller's latest functions.
        for pointer in &described.pointers {
            if let Passes::Callback(_, Lent { slot: Some(slot), ends_with_call: false }) = *pointer.passes.bare() {
                context.set_slot(slot, self.words[pointer.at])?;
            }
        }
        if let Some(Passes::Room(number, size)) = described.result.as_ref().map(Passes::bare) {
            let size = checked_size(self.count_of_arguments(size), 1)?;
            let room = room(caller, &context, *number, Copied { original: 0, copy: 0, size })?;
            context.set_slot(*number, room)?;
            return Ok(Report { calls: Vec::new(), result: Some(room) });
        }
        let Some(Failure { result, gives_message, stores, calls }) = &described.failure else {
            // The caller loses nothing if an object that has stopped is not freed, or if it gets its own pointer back.
            let result = match described.result.as_ref().map(Passes::bare) {
                Some(&Passes::Data(Lent { slot: Some(number), .. })) => Some(slot(number)),
                _ => (has_ended && described.results.integers.is_empty()).then_some(0),
            };
            return Ok(Report { calls: Vec::new(), result });
        };
        for (number, value) in stores.iter().filter(|(number, _)| self.words.get(number.at).is_some_and(|&it| it != 0))
        {
            let address = self.words[number.at] + number.offset as u64;
            caller.write(address, &value.to_le_bytes()[..number.size.min(8)])?;
        }
        let mut report = Report { calls: Vec::new(), result: if *gives_message { Some(text) } else { *result } };
        for name in calls {
            let callback = self.tables.callback(name)?;
            let Some(function) = callback.slot.map(slot).filter(|&function| function != 0) else { continue };
            let mut words = callback.words(&[1; _], &vec![0; callback.stack_size()]);
            for pointer in &callback.pointers {
                words[pointer.at] = match *pointer.passes.bare() {
                    Passes::Handle { .. } | Passes::Owner => self.owner,
                    Passes::Data(Lent { slot: Some(number), .. }) => slot(number),
                    Passes::String => text,
                    _ => 0,
                };
            }
            // With no object yet, the caller's function would be given null for it.
            if callback.pointers.iter().all(|it| words[it.at] != 0 || matches!(it.passes.bare(), Passes::Data(_))) {
                report.calls.push((function, words));
            }
        }
        Ok(report)
    }

    /// Says whether the rule ends anything.
    fn end_unserved(&mut self, caller: &mut dyn Caller, pointer: &Pointer) -> Result<bool, Error> {
        let word = self.words[pointer.at];
        let (layout, ends) = match *pointer.passes.bare() {
            Passes::Handle { ends: true, .. } => {
                self.ending.push(word);
                return Ok(true);
            }
            Passes::Struct { ref name, ends, direction, .. } if direction.is_sent() => {
                (self.tables.layout(name)?, ends)
            }
            _ => return Ok(false),
        };
        let handles = layout.pointers.iter().filter(|it| matches!(it.passes.bare(), Passes::Handle { ends: true, .. }));
        let mut has_ended = ends;
        for offset in handles.map(|field| field.at).chain(layout.state.filter(|_| ends)) {
            self.ending.push(read_word(caller, word + offset as u64)?);
            caller.write(word + offset as u64, &[0; 8])?;
            has_ended = true;
        }
        Ok(has_ended)
    }
}
