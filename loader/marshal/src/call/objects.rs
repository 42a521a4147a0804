//! Pointers that the other side must not see: the callee's objects, and the caller's data and functions.

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;

use super::back::{free_with, receive_flat};
use super::{Call, Sides};
use crate::caller::Caller;
use crate::connection::{Object, SharedConnection, Thunk, require_room};
use crate::context::{Context, Copied, Held, SharedContext};
use crate::description::{Described, Lent, Names};

/// What the callee holds in place of the caller's data. Each is a multiple of 4 GiB, so following one faults.
const IN_A_SLOT: u64 = 1 << 32;
const FIRST_DATA: u64 = 2 << 32;
const FIRST_LENT: u64 = 1 << 62;

pub fn read_word(caller: &dyn Caller, address: u64) -> Result<u64, Error> {
    let mut bytes = [0; 8];
    caller.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
}

/// What may be tokens among a call's arguments, in their order.
#[inline]
pub fn objects_of(
    described: &Described,
    words: &[u64],
    read: impl Fn(u64) -> Option<u64>,
) -> impl Iterator<Item = u64> {
    let given = described.token_places.iter().map(|&(word, offset)| (words[word], offset)).filter(|it| it.0 != 0);
    given
        .filter_map(move |(word, offset)| offset.map_or(Some(word), |offset| read(word.wrapping_add(offset as u64))))
        .filter(|&token| token != 0)
}

/// `had_object` is false for the context of a call that has failed to make one.
pub fn end_context(
    context: &SharedContext,
    caller: &mut dyn Caller,
    mut callee: Option<&mut Guest>,
    had_object: bool,
) -> Result<(), Error> {
    let Held { kept, results, rooms, growing, grants, .. } = context.end();
    let mut outcome = Ok(());
    for grant in grants {
        outcome = outcome.and(caller.revoke(callee.as_deref_mut(), grant, had_object));
    }
    for block in results.blocks().chain(rooms.iter().map(|room| room.place.original)) {
        outcome = outcome.and(caller.free(block));
    }
    let Some(callee) = callee else { return outcome };
    outcome?;
    growing.iter().try_for_each(|(copied, free)| free_with(callee, free, copied.copy))?;
    kept.iter().flat_map(|kept| kept.room.blocks()).try_for_each(|block| callee.free(block))
}

impl<'a> Call<'a> {
    #[inline]
    pub(super) fn connection(&mut self, sides: &mut Sides) -> &SharedConnection {
        self.connection.get_or_insert_with(|| sides.caller.connection(sides.callee))
    }

    /// For a driver that may need the call to [fail](Self::fail) with no callee, or that knows its context already.
    pub fn connect(&mut self, connection: SharedConnection, context: Option<SharedContext>) {
        (self.connection, self.context) = (Some(connection), context);
    }

    /// It is found when it is first needed.
    #[inline]
    pub fn context_of(&mut self, sides: &mut Sides) -> &SharedContext {
        if self.context.is_none() {
            self.connection(sides);
            self.find_context(sides.caller);
        }
        self.context.as_ref().expect("it has just been found")
    }

    /// It does nothing unless the call is connected.
    pub(super) fn find_context(&mut self, caller: &dyn Caller) {
        let Some(connection) = &self.connection else { return };
        let mut tokens = objects_of(self.described, &self.words, |address| read_word(caller, address).ok());
        // The caller's memory is not read under the lock, as that may fault.
        let owner = tokens.find_map(|token| Some((token, locked(connection).object(token)?.context.clone())));
        self.has_spare_context = owner.is_none() && self.described.makes_object;
        let (owner, context) = owner.unwrap_or_else(|| {
            let connection = &mut *locked(connection);
            if self.has_spare_context {
                connection.families += 1;
                return (0, Context::new(self.tables, connection.families));
            }
            (0, connection.context.get_or_insert_with(|| Context::new(self.tables, 0)).clone())
        });
        (self.owner, self.context) = (owner, Some(context));
    }

    pub(super) fn handle_there(&mut self, sides: &mut Sides, kind: &str, ends: bool, token: u64) -> Result<u64, Error> {
        self.context_of(sides);
        let mut connection = locked(self.connection(sides));
        let object = connection.live(kind, token)?;
        // A host may use an object in the callbacks of the call that ends it. Another domain's threads may not.
        if object.is_ending && (ends || sides.caller.domain().is_some()) {
            return Err(Error::Invalid(format!("{token:#x} is not a live handle of this type: it is being ended")));
        }
        object.is_ending |= ends;
        let address = object.address;
        drop(connection);
        self.ending.extend(ends.then_some(token));
        Ok(address)
    }

    /// The call has not ended them after all.
    pub(super) fn spare_handles(&mut self, sides: &mut Sides) {
        let connection = self.connection(sides).clone();
        for token in std::mem::take(&mut self.ending) {
            if let Some(object) = locked(&connection).object(token) {
                object.is_ending = false;
            }
        }
    }

    pub(super) fn handle_back(
        &mut self,
        sides: &mut Sides,
        kind: &str,
        begins: bool,
        address: u64,
    ) -> Result<u64, Error> {
        let connection = self.connection(sides).clone();
        let known = {
            let mut connection = locked(&connection);
            let token = connection.token(kind, address).filter(|_| !begins);
            token.filter(|&token| self.is_callback || connection.object(token).is_some_and(|it| !it.is_ending))
        };
        known.map_or_else(|| self.add_object(sides, kind, address, None, self.is_callback && !begins), Ok)
    }

    /// One that `is_borrowed` ends with the call.
    pub(super) fn add_object(
        &mut self,
        sides: &mut Sides,
        kind: &str,
        address: u64,
        block: Option<u64>,
        is_borrowed: bool,
    ) -> Result<u64, Error> {
        let (connection, mut context) = (self.connection(sides).clone(), self.context_of(sides).clone());
        require_room(locked(&connection).object_count())?;
        let stand_in = self.tables.stand_ins.get(kind);
        let token = sides.caller.issue_token(stand_in.map_or(0, |it| it.size))?;
        if is_borrowed {
            self.ending.push(token);
        } else if std::mem::take(&mut self.has_spare_context) {
            self.owner = token;
        } else {
            context = context.inherited();
        }
        if let Some(slot) = stand_in.and_then(|it| it.starts_with) {
            let value = context.slot(slot);
            sides.caller.write(token, &value.to_le_bytes())?;
        }
        let object = Object { kind: kind.into(), address, context, block, is_borrowed, is_ending: false };
        locked(&connection).add(token, object);
        Ok(token)
    }

    pub(super) fn end_object(
        &mut self,
        caller: &mut dyn Caller,
        mut callee: Option<&mut Guest>,
        token: u64,
    ) -> Result<(), Error> {
        let Some(object) = self.connection.as_ref().and_then(|it| locked(it).remove(token)) else { return Ok(()) };
        caller.withdraw_token(token);
        if !object.is_borrowed {
            end_context(&object.context, caller, callee.as_deref_mut(), true)?;
        }
        callee.zip(object.block).map_or(Ok(()), |(callee, block)| callee.free(block))
    }

    /// Brings up to date the earlier results that this call may have changed, of any object that it was passed.
    pub(super) fn update_results(&mut self, sides: &mut Sides) -> Result<(), Error> {
        let tokens: Vec<_> =
            objects_of(self.described, &self.words, |address| read_word(sides.caller, address).ok()).collect();
        let connection = self.connection(sides).clone();
        let of_objects =
            tokens.iter().filter_map(|&token| locked(&connection).object(token).map(|it| it.context.clone()));
        let own = locked(&connection).context.clone();
        for context in of_objects.chain(own) {
            let is_changed = |followed: &&(Copied, Names)| followed.1.contains(self.name);
            let places: Vec<_> = context.held().followed.iter().filter(is_changed).map(|it| it.0).collect();
            places.into_iter().try_for_each(|place| receive_flat(sides, place).map(drop))?;
        }
        Ok(())
    }

    pub(super) fn set_slot(&mut self, sides: &mut Sides, slot: usize, value: u64) -> Result<(), Error> {
        self.context_of(sides).set_slot(slot, value)?;
        self.mirror_slot(sides.caller, slot, value)
    }

    /// Shows a slot's new value in the object's handle, if that starts with it.
    pub(super) fn mirror_slot(&self, caller: &mut dyn Caller, slot: usize, value: u64) -> Result<(), Error> {
        if self.tables.stand_ins.values().all(|it| it.starts_with != Some(slot)) {
            return Ok(());
        }
        let kind = self.connection.as_ref().and_then(|it| locked(it).object(self.owner).map(|it| it.kind.clone()));
        match kind.and_then(|kind| self.tables.stand_ins.get(&*kind)) {
            Some(stand_in) if stand_in.starts_with == Some(slot) => caller.write(self.owner, &value.to_le_bytes()),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn slot(&mut self, sides: &mut Sides, slot: usize) -> u64 {
        match self.lent.iter().find(|lent| lent.0 == Some(slot)) {
            Some(&(_, value)) => value,
            None => self.context_of(sides).slot(slot),
        }
    }

    /// Records a pointer that has a slot, or that ends with the call.
    fn lend(&mut self, sides: &mut Sides, lent: Lent, value: u64) -> Result<(), Error> {
        match lent {
            Lent { slot, ends_with_call: true } => self.lent.push((slot, value)),
            Lent { slot: Some(slot), .. } => self.set_slot(sides, slot, value)?,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn data_there(&mut self, sides: &mut Sides, lent: Lent, value: u64) -> Result<u64, Error> {
        self.lend(sides, lent, value)?;
        match lent {
            _ if value == 0 => Ok(0),
            Lent { slot: Some(_), .. } => Ok(IN_A_SLOT),
            Lent { ends_with_call: true, .. } => Ok(FIRST_LENT + ((self.lent.len() as u64 - 1) << 32)),
            _ => {
                let connection = &mut *locked(self.connection(sides));
                let next = connection.data.len();
                if !connection.data_places.contains_key(&value) {
                    require_room(next)?;
                    connection.data.push(value);
                }
                Ok(FIRST_DATA + ((*connection.data_places.entry(value).or_insert(next) as u64) << 32))
            }
        }
    }

    /// With a slot the callee has no say, so it can neither mix two pointers up nor bring an old one back.
    pub(super) fn data_back(&mut self, sides: &mut Sides, lent: Lent, token: u64) -> Result<u64, Error> {
        let place = |first: u64| token.checked_sub(first).filter(|&it| it as u32 == 0).map(|it| (it >> 32) as usize);
        let found = match lent.slot {
            Some(slot) => Some(self.slot(sides, slot)),
            None if token == 0 => Some(0),
            None if token >= FIRST_LENT => place(FIRST_LENT).and_then(|at| self.lent.get(at)).map(|lent| lent.1),
            None => place(FIRST_DATA).and_then(|at| locked(self.connection(sides)).data.get(at).copied()),
        };
        found.ok_or_else(|| Error::invalid("the callee gave a pointer that the caller has not lent it"))
    }

    pub(super) fn callback_there(
        &mut self,
        sides: &mut Sides,
        name: &str,
        lent: Lent,
        value: u64,
    ) -> Result<u64, Error> {
        self.lend(sides, lent, value)?;
        if value == 0 {
            return Ok(0);
        }
        let function = if lent.slot.is_some() { 0 } else { value };
        let thunks = &mut locked(self.connection(sides)).thunks;
        let known = thunks.iter().position(|thunk| thunk.function == function && *thunk.name == *name);
        let number = known.unwrap_or(thunks.len());
        if known.is_none() {
            let address = sides.caller.thunk(sides.callee, number)?;
            thunks.push(Thunk { address, name: name.into(), function, outlasts_calls: false });
        }
        thunks[number].outlasts_calls |= !lent.ends_with_call;
        Ok(thunks[number].address)
    }

    /// The caller's function that a thunk stands for, if the callee may still use it.
    pub(super) fn function_of(&mut self, sides: &mut Sides, thunk: &Thunk) -> Result<Option<u64>, Error> {
        Ok(match self.tables.callback(&thunk.name)?.slot {
            Some(slot) => Some(self.slot(sides, slot)).filter(|&function| function != 0),
            None => (thunk.outlasts_calls || self.lent.contains(&(None, thunk.function))).then_some(thunk.function),
        })
    }

    /// None if it is not one of the caller's functions of this type.
    pub(super) fn callback_back(&mut self, sides: &mut Sides, name: &str, address: u64) -> Result<Option<u64>, Error> {
        let thunk =
            locked(self.connection(sides)).thunks.iter().find(|it| it.address == address && *it.name == *name).cloned();
        thunk.map_or(Ok(None), |thunk| self.function_of(sides, &thunk))
    }
}
