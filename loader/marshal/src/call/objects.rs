//! Pointers that the other side must not see: the callee's objects, and the caller's data and functions.

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;
use smallvec::SmallVec;

use super::back::{free_with, receive_flat};
use super::{Call, Sides};
use crate::caller::Caller;
use crate::connection::{Object, SharedConnection, Thunk, require_room};
use crate::context::{Context, Copied, SharedContext};
use crate::description::{Described, Lent, Names, Passes};
use crate::tables::Tables;

/// What the callee holds in place of the caller's data. Each is a multiple of 4 GiB, so following one faults.
const IN_A_SLOT: u64 = 1 << 32;
const FIRST_DATA: u64 = 2 << 32;
const FIRST_LENT: u64 = 1 << 62;

pub fn is_handle(passes: &Passes) -> bool {
    matches!(passes.bare(), Passes::Handle { .. })
}

pub fn read_word(caller: &dyn Caller, address: u64) -> Result<u64, Error> {
    let mut bytes = [0; 8];
    caller.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
}

/// What may be tokens among a call's arguments, in their order. A struct's state may be anything before it begins.
pub fn objects_of(
    tables: &Tables,
    described: &Described,
    words: &[u64],
    read: impl Fn(u64) -> Option<u64>,
) -> SmallVec<[u64; 4]> {
    let mut found = SmallVec::<[(usize, u64); 4]>::new();
    for pointer in described.pointers.iter().filter(|pointer| words[pointer.at] != 0) {
        let word = words[pointer.at];
        match pointer.passes.bare() {
            Passes::Handle { .. } => found.push((pointer.at, word)),
            Passes::Struct { name, direction, begins: false, .. } if direction.is_sent() => {
                let Ok(layout) = tables.layout(name) else { continue };
                let handles = layout.pointers.iter().filter(|field| is_handle(&field.passes)).map(|field| field.at);
                let read = |offset| read(word.wrapping_add(offset as u64)).filter(|&it| it != 0);
                found.extend(layout.state.into_iter().chain(handles).filter_map(read).map(|it| (pointer.at, it)));
            }
            _ => {}
        }
    }
    found.sort_by_key(|&(word, _)| word);
    found.iter().map(|&(_, token)| token).collect()
}

/// `had_object` is false for the context of a call that has failed to make one.
pub fn end_context(
    context: &SharedContext,
    caller: &mut dyn Caller,
    mut callee: Option<&mut Guest>,
    had_object: bool,
) -> Result<(), Error> {
    let Context { kept, results, rooms, growing, grants, .. } = std::mem::take(&mut *locked(context));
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
    pub(super) fn connection(&mut self, caller: &mut dyn Caller, callee: &Guest) -> SharedConnection {
        self.connection.get_or_insert_with(|| caller.connection(callee)).clone()
    }

    /// For a driver that may need the call to [fail](Self::fail) with no callee, or that knows its context already.
    pub fn connect(&mut self, connection: SharedConnection, context: Option<SharedContext>) {
        (self.connection, self.context) = (Some(connection), context);
    }

    /// It is found when it is first needed.
    pub fn context(&mut self, caller: &mut dyn Caller, callee: &Guest) -> SharedContext {
        match &self.context {
            Some(context) => context.clone(),
            None => {
                let connection = self.connection(caller, callee);
                self.find_context(caller, &connection)
            }
        }
    }

    pub(super) fn find_context(&mut self, caller: &dyn Caller, connection: &SharedConnection) -> SharedContext {
        let tokens = objects_of(self.tables, self.described, &self.words, |address| read_word(caller, address).ok());
        let mut connection = locked(connection);
        let first = || Context::with_notes(&self.tables.notes);
        let owner = tokens.iter().find_map(|&token| Some((token, connection.object(token)?.context.clone())));
        self.has_spare_context = owner.is_none() && self.described.makes_object;
        let context;
        (self.owner, context) = match owner {
            Some(owner) => owner,
            None if self.has_spare_context => (0, first()),
            None => (0, connection.context.get_or_insert_with(first).clone()),
        };
        self.context.insert(context).clone()
    }

    pub(super) fn handle_there(&mut self, sides: &mut Sides, kind: &str, ends: bool, token: u64) -> Result<u64, Error> {
        self.context(sides.caller, sides.callee);
        let connection = self.connection(sides.caller, sides.callee);
        let mut connection = locked(&connection);
        let object = connection.live(kind, token)?;
        // A host may use an object in the callbacks of the call that ends it. Another domain's threads may not.
        if object.is_ending && (ends || sides.caller.domain().is_some()) {
            return Err(Error::Invalid(format!("{token:#x} is not a live handle of this type: it is being ended")));
        }
        if ends {
            object.is_ending = true;
            self.ending.push(token);
        }
        Ok(object.address)
    }

    /// The call has not ended them after all.
    pub(super) fn spare_handles(&mut self, sides: &mut Sides) {
        let connection = self.connection(sides.caller, sides.callee);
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
        let connection = self.connection(sides.caller, sides.callee);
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
        let (connection, mut context) =
            (self.connection(sides.caller, sides.callee), self.context(sides.caller, sides.callee));
        require_room(locked(&connection).object_count())?;
        let stand_in = self.tables.stand_ins.get(kind);
        let token = sides.caller.issue_token(stand_in.map_or(0, |it| it.size))?;
        if is_borrowed {
            self.ending.push(token);
        } else if std::mem::take(&mut self.has_spare_context) {
            self.owner = token;
        } else {
            let inherited = locked(&context).inherited();
            context = inherited;
        }
        if let Some(slot) = stand_in.and_then(|it| it.starts_with) {
            let value = locked(&context).slot(slot);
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
        let tokens =
            objects_of(self.tables, self.described, &self.words, |address| read_word(sides.caller, address).ok());
        let connection = self.connection(sides.caller, sides.callee);
        let of_objects =
            tokens.iter().filter_map(|&token| locked(&connection).object(token).map(|it| it.context.clone()));
        let own = locked(&connection).context.clone();
        for context in of_objects.chain(own) {
            let is_changed = |followed: &&(Copied, Names)| followed.1.contains(self.name);
            let places: Vec<_> = locked(&context).followed.iter().filter(is_changed).map(|it| it.0).collect();
            places.into_iter().try_for_each(|place| receive_flat(sides, place).map(drop))?;
        }
        Ok(())
    }

    pub(super) fn set_slot(&mut self, sides: &mut Sides, slot: usize, value: u64) -> Result<(), Error> {
        locked(&self.context(sides.caller, sides.callee)).set_slot(slot, value);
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

    pub(super) fn slot(&mut self, sides: &mut Sides, slot: usize) -> u64 {
        match self.lent.iter().find(|lent| lent.0 == Some(slot)) {
            Some(&(_, value)) => value,
            None => locked(&self.context(sides.caller, sides.callee)).slot(slot),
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
                let connection = self.connection(sides.caller, sides.callee);
                let connection = &mut *locked(&connection);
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
            None => {
                let connection = self.connection(sides.caller, sides.callee);
                place(FIRST_DATA).and_then(|at| locked(&connection).data.get(at).copied())
            }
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
        let connection = self.connection(sides.caller, sides.callee);
        let thunks = &mut locked(&connection).thunks;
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
        let connection = self.connection(sides.caller, sides.callee);
        let thunk = locked(&connection).thunks.iter().find(|it| it.address == address && *it.name == *name).cloned();
        thunk.map_or(Ok(None), |thunk| self.function_of(sides, &thunk))
    }
}
