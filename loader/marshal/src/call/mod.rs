//! One call's copies. [`Call::send`] takes its arguments there, and [`Call::receive`] brings its output back.
//!
//! The caller's structs are written last, once every check has passed. Its buffers may have been written before one fails,
//! but only within what it offered.
//!
//! | module | job |
//! |---|---|
//! | `operands` | the numbers in lengths and conditions |
//! | `objects` | handles, contexts, and the pointers that the caller lends |
//! | `there`, `structs`, `structs_back` | arguments and their fields, there and back |
//! | `sealed` | the callee's own words, in a struct that the caller may copy |
//! | `image`, `back` | copies of what the callee points to |
//! | `callbacks` | the same steps the other way round |
//! | `allocators` | callbacks that are the caller's allocator |
//! | `failure` | a call that the callee cannot serve |

mod allocators;
mod back;
mod callbacks;
mod failure;
mod image;
mod objects;
mod operands;
mod sealed;
mod structs;
mod structs_back;
mod there;

use sfi_core::arch::registers::Results;
use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;
use sfi_verifier::escape;
use smallvec::SmallVec;

pub use self::back::free_with;
pub use self::callbacks::Callback;
pub use self::failure::Report;
pub use self::objects::objects_of;
use crate::caller::Caller;
use crate::connection::SharedConnection;
use crate::context::{Copied, SharedContext};
use crate::description::{Buffer, Check, Count, Described, Direction, Extent, Names, Passes, Pointer, Struct};
use crate::scratch::{Lasting, Scratch};
use crate::tables::Tables;
use crate::words::Words;

pub struct Sides<'s> {
    pub caller: &'s mut dyn Caller,
    pub callee: &'s mut Guest,
}

/// The struct that a pointer is in.
#[derive(Clone, Copy)]
enum Holder<'h> {
    None,
    /// A record's number, and the element's offset in it.
    Element(usize, usize),
    Bytes(&'h [u8]),
}

/// A struct, or an array of them, that the callee has a copy of.
struct Record<'a> {
    /// Of the argument that it belongs to.
    name: &'a str,
    /// If it is that argument itself.
    word: Option<usize>,
    kind: &'a str,
    layout: &'a Struct,
    direction: Direction,
    ends: bool,
    begins: bool,
    /// For an array.
    extent: Option<&'a Extent>,
    /// Whether it belongs to something that the callee keeps.
    is_kept: bool,
    place: Copied,
    /// As the caller gave it.
    old: Vec<u8>,
    /// As the callee left it, or empty until then.
    now: Vec<u8>,
    fields: Vec<Field<'a>>,
    /// For a struct with state: its token, or zero if its twin is new, and the twin's block.
    twin: Option<(u64, u64)>,
}

/// A record's vectors, emptied for another's use.
#[derive(Default)]
struct Spare<'a> {
    old: Vec<u8>,
    now: Vec<u8>,
    fields: Vec<Field<'a>>,
}

/// What a pointer field held on each side, before the call.
#[derive(Clone, Copy)]
struct Field<'a> {
    rule: &'a Pointer,
    /// Of its element, in the record.
    start: usize,
    place: Copied,
    /// Whether the callee got null or an address that faults, as it has no use for what is there.
    is_withheld: bool,
    /// Whether the caller just gets its own pointer back, if the callee leaves the field as it is.
    is_inert: bool,
    /// After the call: what the caller gets, and how far it has advanced.
    back: (u64, usize),
}

/// A buffer that needs attention after the call.
#[derive(Clone, Copy)]
struct Output<'a> {
    name: &'a str,
    buffer: &'a Buffer,
    holder: Holder<'a>,
    /// From its position, if it has one.
    place: Copied,
    /// That position, and the count.
    elements: (u64, u64),
}

/// It must be [released](Self::release), whatever its outcome.
pub struct Call<'a> {
    tables: &'a Tables,
    name: &'a str,
    described: &'a Described,
    /// As they were given.
    words: Words,
    /// As the other side gets them.
    passed: Words,
    result: u64,
    /// Then it is the callee that gives the words.
    is_callback: bool,
    /// The rule that is being followed, for errors.
    subject: &'a str,
    depth: usize,

    connection: Option<SharedConnection>,
    context: Option<SharedContext>,
    /// The token of the object that has the context, or zero.
    owner: u64,
    /// Whether the context was made for this call, and no object has taken it over.
    has_spare_context: bool,
    has_changed_notes: bool,

    scratch: Scratch,
    /// Stands in for that while something that is kept is being copied.
    lasting: Option<Lasting>,
    /// Whether that has been copied before.
    is_repeating: bool,
    copies: SmallVec<[Copied; 4]>,
    /// The results that the caller is to own. If there are any, a pointer with a reach must be into one of them.
    handed_over: SmallVec<[Copied; 1]>,
    /// The originals of the copies that are strings.
    strings: SmallVec<[u64; 2]>,
    records: Vec<Record<'a>>,
    spares: Vec<Spare<'a>>,
    outputs: Vec<Output<'a>>,
    /// What [`Described::has_filled`] was when output last went back.
    filled: u64,
    /// Each kept copy's slot, what ends it, and its record.
    untils: Vec<(usize, &'a Count, Holder<'a>)>,

    /// Tokens that end with the call.
    ending: Vec<u64>,
    /// The caller's pointers that the callee has only for this call, each with its slot if it has one.
    lent: Vec<(Option<usize>, u64)>,
    grants: Vec<u64>,
    /// The callee's results that have been copied, each with the function that frees it.
    owned: Vec<(u64, &'a str)>,
    /// For each callback, the copies that its last answer needed.
    answers: Vec<(&'a Described, Scratch, SmallVec<[Copied; 4]>)>,
    /// That of its last callback, for the next to use again.
    spare_call: Option<Box<Self>>,
}

/// For a size that is about to be used.
fn checked_size(count: Option<u64>, step: usize) -> Result<usize, Error> {
    crate::counts::size_of(count, step)
        .ok_or_else(|| Error::invalid("its length is negative, overflows, or divides by zero"))
}

/// Says which function, argument or field a failure is about. A domain's own fault stays as it is.
#[cold]
fn about(error: Error, name: &str) -> Error {
    match error {
        Error::BadRange { .. } | Error::Invalid(_) if !name.is_empty() => {
            Error::Invalid(format!("{}: {error}", escape(name)))
        }
        other => other,
    }
}

impl<'a> Call<'a> {
    /// `words` come from [`Described::words`].
    #[inline]
    pub fn new(tables: &'a Tables, name: &'a str, described: &'a Described, words: Words) -> Self {
        Self {
            tables,
            name,
            described,
            passed: Words::from_slice(&words),
            words,
            result: 0,
            is_callback: false,
            subject: "",
            depth: 0,
            connection: None,
            context: None,
            owner: 0,
            has_spare_context: false,
            has_changed_notes: false,
            scratch: Scratch::default(),
            lasting: None,
            is_repeating: false,
            copies: SmallVec::new(),
            handed_over: SmallVec::new(),
            strings: SmallVec::new(),
            records: Vec::new(),
            spares: Vec::new(),
            outputs: Vec::new(),
            filled: 0,
            untils: Vec::new(),
            ending: Vec::new(),
            lent: Vec::new(),
            grants: Vec::new(),
            owned: Vec::new(),
            answers: Vec::new(),
            spare_call: None,
        }
    }

    /// Makes one that has been released into a new one, with the same connection. It then seldom needs to allocate.
    #[inline]
    pub fn renew(&mut self, name: &'a str, described: &'a Described, words: Words) {
        *self = Self {
            connection: self.connection.take(),
            records: std::mem::take(&mut self.records),
            spares: std::mem::take(&mut self.spares),
            outputs: std::mem::take(&mut self.outputs),
            spare_call: self.spare_call.take(),
            ..Self::new(self.tables, name, described, words)
        };
    }

    /// For one that has been released, and is to be kept for [`renew`](Self::renew). It lets go of all that is large.
    pub fn tidy(&mut self) {
        const MOST_KEPT: usize = 8;
        const LARGEST_KEPT: usize = 1024;
        while let Some(Record { mut old, mut now, mut fields, .. }) = self.records.pop() {
            if self.spares.len() < MOST_KEPT && old.capacity() <= LARGEST_KEPT {
                old.clear();
                now.clear();
                fields.clear();
                self.spares.push(Spare { old, now, fields });
            }
        }
        self.outputs.clear();
        self.records.shrink_to(MOST_KEPT);
        self.outputs.shrink_to(MOST_KEPT);
        self.context = None;
    }

    /// The callee's first `constants` words are its own already.
    #[inline]
    pub fn send(&mut self, sides: &mut Sides, constants: usize) -> Result<(), Error> {
        self.send_all(sides, constants).map_err(|error| about(error, self.name))
    }

    /// The callee's words, once they have been sent.
    #[inline]
    pub fn passed(&self) -> &[u64] {
        &self.passed
    }

    fn send_all(&mut self, sides: &mut Sides, constants: usize) -> Result<(), Error> {
        let described = self.described;
        if !self.tables.notes.is_empty() {
            self.context_of(sides);
        }
        let arguments =
            || described.pointers.chunk_by(|one, other| one.at == other.at).filter(|it| it[0].at >= constants);
        for rules in arguments() {
            self.read_ahead(sides, rules).map_err(|error| about(error, &rules[0].name))?;
        }
        // A query in a length or a note needs the callee's handles.
        for rules in arguments().filter(|rules| rules[0].passes.is_handle()) {
            self.argument_there(sides, rules)?;
        }
        self.take_notes(sides, &described.notes_before)?;
        self.require(sides, &described.checks_before, Holder::None, "the description does not cover this call")?;
        for rules in arguments().filter(|rules| !rules[0].passes.is_handle()) {
            self.argument_there(sides, rules)?;
        }
        if described.uses_kept {
            self.repeat_kept(sides)?;
        }
        described.sends.iter().try_for_each(|(slot, size)| self.send_room(sides, *slot, size))
    }

    /// `results` are the callee's, and become the caller's.
    pub fn receive(&mut self, sides: &mut Sides, results: &mut Results) -> Result<(), Error> {
        self.described.mask_results(results);
        self.result = results.integer[0];
        results.integer[0] = self.receive_all(sides).map_err(|error| about(error, self.name))?;
        Ok(())
    }

    fn receive_all(&mut self, sides: &mut Sides) -> Result<u64, Error> {
        let described = self.described;
        self.read_records(sides)?;
        self.require(sides, &described.checks_after, Holder::None, Check::BROKEN)?;
        self.take_notes(sides, &described.notes_after)?;
        for index in 0..self.outputs.len() {
            let output = self.outputs[index];
            self.output_back(sides, output).map_err(|error| about(error, output.name))?;
        }
        // Fields may point into a result that the caller is to own, and any other result may point into a field.
        let is_owned = |passes: &Passes| matches!(passes.bare(), Passes::Returned(it) if it.free.is_some());
        let owned = described.result.as_ref().is_some_and(is_owned).then(|| self.result_back(sides)).transpose()?;
        for index in 0..self.records.len() {
            self.record_back(sides, index).map_err(|error| about(error, self.records[index].name))?;
        }
        let result = owned.map_or_else(|| self.result_back(sides), Ok)?;
        if described.changes_results {
            self.update_results(sides)?;
        }
        if !described.notes_new.is_empty() {
            let made = locked(self.connection(sides)).object(result).map(|it| it.context.clone());
            made.map_or(Ok(false), |context| self.write_notes(sides, &described.notes_new, &context))?;
        }
        while let Some((slot, until, holder)) = self.untils.pop() {
            if self.holds(sides, until, holder)? {
                self.context_of(sides).clear(slot)?;
            }
        }
        if let Some(condition) = &described.ends_if
            && !self.holds(sides, condition, Holder::None)?
        {
            self.spare_handles(sides);
        }
        if described.clears_if.as_ref().map_or(Ok(true), |when| self.holds(sides, when, Holder::None))? {
            for &slot in &described.clears {
                self.context_of(sides).clear(slot)?;
                self.mirror_slot(sides.caller, slot, 0)?;
            }
        }
        (0..self.records.len()).try_for_each(|index| self.commit(sides, index))?;
        Ok(result)
    }

    fn result_back(&mut self, sides: &mut Sides) -> Result<u64, Error> {
        let Some(passes) = &self.described.result else { return Ok(self.result) };
        self.back(sides, passes, self.result, Holder::None).map_err(|error| about(error, "its result"))
    }

    /// Ends all that lasts only for the call. A callee that has been freed is None.
    pub fn release(&mut self, caller: &mut dyn Caller, callee: Option<&mut Guest>) -> Result<(), Error> {
        let mut callee = callee.filter(|callee| !callee.needs_reset());
        let has_more = self.ending.len() + self.grants.len() + self.owned.len() + self.answers.len() != 0;
        let outcome =
            if has_more || self.has_spare_context { self.release_all(caller, callee.as_deref_mut()) } else { Ok(()) };
        let Some(callee) = callee else { return outcome };
        outcome.and(std::mem::take(&mut self.scratch).release(callee))
    }

    /// All but the scratch, which is all that most calls have.
    fn release_all(&mut self, caller: &mut dyn Caller, mut callee: Option<&mut Guest>) -> Result<(), Error> {
        let mut outcome = Ok(());
        for token in std::mem::take(&mut self.ending) {
            outcome = outcome.and(self.end_object(caller, callee.as_deref_mut(), token));
        }
        if let Some(context) = self.context.take().filter(|_| self.has_spare_context) {
            outcome = outcome.and(objects::end_context(&context, caller, callee.as_deref_mut(), false));
        }
        for grant in std::mem::take(&mut self.grants) {
            outcome = outcome.and(caller.revoke(callee.as_deref_mut(), grant, true));
        }
        let Some(callee) = callee else { return outcome };
        for (address, free) in std::mem::take(&mut self.owned) {
            outcome = outcome.and_then(|()| back::free_with(callee, free, address));
        }
        for (_, scratch, _) in std::mem::take(&mut self.answers) {
            outcome = outcome.and(scratch.release(callee));
        }
        outcome
    }

    #[inline]
    fn is_among(&self, names: &Names) -> bool {
        // Callbacks from the callee's own threads have a call with only a name.
        match self.described.number {
            0 => names.contains(self.name),
            _ => self.tables.is_among(self.described, names),
        }
    }

    /// The token of the object that the call is about, or zero.
    pub fn owner(&self) -> u64 {
        self.owner
    }

    pub fn has_changed_notes(&self) -> bool {
        self.has_changed_notes
    }

    /// None if nothing has needed it so far.
    pub fn known_context(&self) -> Option<&SharedContext> {
        self.context.as_ref()
    }
}
