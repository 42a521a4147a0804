//! The description's JSON, which `py/sfi/stubs/links` writes. `docs/marshalling.md` says what each rule means.
//!
//! A *word* numbers an argument: 0 to 5 are the integer registers, and the stack's eightbytes follow. *Notes* and *slots*
//! are numbered too, and each [context](crate::context) has its own values of them.

use serde::Deserialize;

use crate::length::Length;
pub use crate::names::{Name, Names};

/// A function of the library's, or a callback.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Described {
    pub arguments: Masks,
    pub results: Masks,
    pub x87_results: usize,
    /// Whether word 0 points to room for the result.
    pub has_hidden_pointer: bool,
    pub pointers: Vec<Pointer>,
    /// For a result that is a pointer.
    pub result: Option<Passes>,
    pub checks_before: Vec<Check>,
    pub checks_after: Vec<Check>,
    pub notes_before: Vec<(usize, Count)>,
    pub notes_after: Vec<(usize, Count)>,
    /// For the object that it returns.
    pub notes_new: Vec<(usize, Count)>,
    /// The slots of results that the caller fills, and how many bytes of each go to the library now.
    pub sends: Vec<(usize, Count)>,
    /// The slots that the library has no more use for afterwards.
    pub clears: Vec<usize>,
    /// Unless this holds after the call, the handles that it would end live on.
    pub ends_if: Option<Count>,
    /// Unless this holds after the call, no slot is cleared.
    pub clears_if: Option<Count>,
    /// Whether it may give the caller a new object.
    pub makes_object: bool,
    /// If that object never changes, so that the same call can make its like elsewhere: the function that ends one.
    pub replicas_ended_by: Option<String>,
    /// Whether it gives the same for the same words, until a function of another kind has been called.
    pub is_getter: bool,
    /// Whether any [`Kept`] names it.
    pub uses_kept: bool,
    /// Whether any [`Returned`] names it.
    pub changes_results: bool,
    pub allocator: Option<Allocator>,
    pub format: Option<Format>,
    pub failure: Option<Failure>,
    /// For a callback: the slot that holds the caller's function.
    pub slot: Option<usize>,
    /// For a callback: the only functions during which it may be called.
    pub used_by: Option<Names>,
    /// For a callback: whether it is expected to leave by `longjmp`, so that output must go back first.
    pub may_jump: bool,
    /// How many elements of its arrays of buffers it has filled so far, going round again after the last.
    pub has_filled: Option<Count>,
    /// For a function: its place in the table, counted from 1.
    #[serde(skip)]
    pub(crate) number: usize,
    /// Where its objects' tokens may be, in their order: a word, and any offset in the struct that it points to.
    #[serde(skip)]
    pub(crate) token_places: Vec<(usize, Option<usize>)>,
}

/// For each register and stack word, a bit for each byte that is not padding.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Masks {
    pub integers: Vec<u8>,
    pub vectors: Vec<u16>,
    pub stack: Vec<u8>,
}

/// A condition, and how the marshalling file put it.
#[derive(Clone, Deserialize)]
pub struct Check(pub Count, pub String);

/// A function like `malloc`, `free` or, with both, `realloc`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Allocator {
    pub size: Option<Count>,
    /// The word of the block that it frees.
    pub frees: Option<usize>,
    #[serde(default)]
    pub is_zeroed: bool,
}

/// A function like `printf`. Both numbers are words.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Format {
    pub at: usize,
    /// Without a `va_list`, the values follow the named arguments.
    pub list: Option<usize>,
}

/// How the library's interface says that a call has failed.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Failure {
    /// None if the function must not return.
    pub result: Option<u64>,
    /// Whether the result is a string that says so.
    pub gives_message: bool,
    /// Numbers to put behind arguments.
    pub stores: Vec<(Number, u64)>,
    /// Callbacks with slots, each to be called if its slot is set.
    pub calls: Vec<String>,
}

/// What a host finds if it follows a handle.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StandIn {
    pub size: usize,
    /// A slot whose value is the first word. The rest is zeros.
    pub starts_with: Option<usize>,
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
    /// The offset of a field that the callee points at its state. There the caller has a token for the twin.
    pub state: Option<usize>,
    /// Each number that adds up how far a field has advanced, and that field's offset.
    #[serde(default)]
    pub totals: Vec<(Number, usize)>,
    /// The last byte of each array that holds a string.
    #[serde(default)]
    pub terminators: Vec<usize>,
    /// The words that only the callee uses, but that must go along when the caller copies the struct.
    #[serde(default)]
    pub sealed: Vec<usize>,
    /// These hold whenever it comes from the callee.
    #[serde(default)]
    pub checks: Vec<Check>,
    #[serde(skip)]
    pub(crate) has_tags: bool,
}

/// An argument or a field. Several in a row may have one place, and then the first that applies is used.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pointer {
    pub name: String,
    /// An argument's word, or a field's offset.
    pub at: usize,
    pub passes: Passes,
    pub used_by: Option<Names>,
    pub when: Option<Count>,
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
        /// Whether it is a new object, whatever its address.
        #[serde(default)]
        begins: bool,
    },
    String,
    Buffer(Buffer),
    Struct {
        name: Name,
        direction: Direction,
        ends: bool,
        /// Whether the call initialises it, so that its numbers and its state are not read.
        #[serde(default)]
        begins: bool,
        /// Whether the callee gets one even for null, as other rules need what it puts there.
        #[serde(default)]
        is_needed: bool,
    },
    /// Elements that hold pointers.
    Array {
        name: Name,
        direction: Direction,
        extent: Extent,
    },
    /// The callee points it into something that was copied.
    Argument,
    /// The same, with this many bytes of that before it and after it.
    Within(Count, Count),
    /// The callee points it at memory of its own, and the caller gets a copy.
    Returned(Box<Returned>),
    /// Such a copy, which the caller has owned and now frees.
    GivenBack,
    /// For a callback: the handle of the object that the call is about.
    Owner,
    Kept(Box<Kept>),
    /// The callee may not make it null.
    Required(Box<Self>),
    /// A pointer that only the caller follows.
    Data(Lent),
    Callback(String, Lent),
    /// A result for which the caller gets this many bytes of its own, and the slot gets their address.
    Room(usize, Count),
    Grant(Grant),
    /// The `va_list` of a [`Format`].
    List,
    /// Version 1's forms of `Returned`.
    Message,
    Copy {
        count: Option<Count>,
        step: usize,
        is_owned: bool,
    },
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Count(Count),
    /// The last element is the first of which this is true.
    Until(Count),
    /// Output, in which the callee chooses the last element.
    Room(Box<ArrayRoom>),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArrayRoom {
    pub capacity: Count,
    /// After the call: the most elements that go back. Unless that is none, the last must be among them.
    pub filled: Option<Count>,
    pub is_last: Count,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Buffer {
    pub direction: Direction,
    pub count: Count,
    /// How many of its elements go back. It is evaluated after the call.
    pub filled: Option<Count>,
    pub step: usize,
    pub align: usize,
    /// Whether the callee moves the field past what it has read or written.
    #[serde(default)]
    pub advances: bool,
    /// The first element that the callee may use. It moves this past those that it has.
    pub position: Option<Count>,
    /// Whether the callee most often reads only its start.
    #[serde(default)]
    pub is_partial: bool,
    /// Whether what is filled ends in a zero.
    #[serde(default)]
    pub is_string: bool,
    /// For a pointer that is not always to the start: the bytes that lie before it, and those that must lie after it.
    pub reach: Option<Box<(Count, Count)>>,
    /// For a callback's argument: the copy has room for this many bytes at least.
    pub capacity: Option<Box<Count>>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Returned {
    pub of: Passes,
    /// The function that frees the original. The copy is then the caller's to free.
    pub free: Option<String>,
    /// For such a field: the functions that free the caller's copy.
    #[serde(default)]
    pub freed_by: Names,
    /// The functions that change the original, after each of which the copy is brought up to date.
    #[serde(default)]
    pub changed_by: Names,
    /// Otherwise a copy that is not the caller's lasts as long as the connection.
    #[serde(default)]
    pub ends_with_object: bool,
    /// The copy has room for this many bytes at least.
    pub capacity: Option<Count>,
    /// For bytes: the caller fills the copy, and a later call sends it. For the rest: what is [`Kept`] there comes first.
    pub slot: Option<usize>,
}

/// A copy that lasts as long as the call's context.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kept {
    pub of: Passes,
    /// It replaces an earlier one with this slot.
    pub slot: Option<usize>,
    /// Each of these copies it there and back again, as if it were an argument.
    #[serde(default)]
    pub used_by: Names,
    /// That stops once this is true after a call.
    pub until: Option<Count>,
}

/// How long the callee may use a callback, or give a pointer back.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lent {
    /// It replaces an earlier one with this slot.
    pub slot: Option<usize>,
    pub ends_with_call: bool,
}

/// An argument that lets the callee use one of the caller's files.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub by: FileBy,
    pub access: Access,
    /// Whether it lasts as long as the call's context.
    #[serde(default)]
    pub is_kept: bool,
    /// Whether the caller's descriptor is closed at the end.
    #[serde(default)]
    pub is_closed: bool,
    pub slot: Option<usize>,
    pub used_by: Option<Names>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum FileBy {
    Path,
    Descriptor,
    /// A `FILE *`.
    Stream,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Write,
    ReadWrite,
    /// As this word says, which is a mode for `fopen`.
    Mode(usize),
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    In,
    Out,
    InOut,
    /// The callee needs only the room.
    None,
}

impl Direction {
    pub fn is_sent(self) -> bool {
        matches!(self, Self::In | Self::InOut)
    }

    pub fn comes_back(self) -> bool {
        matches!(self, Self::Out | Self::InOut)
    }
}

pub type Count = Length<Operand>;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Fixed(u64),
    Negative(i64),
    Word(Number),
    /// In the struct that this word points to. It is zero if the word is.
    Behind(Number),
    /// Of the array that this word points to.
    Sum(Number),
    /// In the same struct as the pointer.
    Field(Number),
    /// The function's result.
    Result(Number),
    Note(usize),
    /// How many elements come before the terminator, in the array that this word of a callback points to.
    Elements(usize),
    /// The length of the caller's string that this word points to, or zero for null.
    Characters(usize),
    /// As it was before the call.
    Old(Box<Self>),
    /// Whether the callee has left a pointer of its own in the place that this word points to.
    IsSet(usize),
    /// What the callee was given for this word.
    Passed(usize),
    /// The result of one of the library's functions, for these arguments.
    Query(String, Vec<Count>, Number),
    Bytes(Box<Bytes>),
}

/// A number in an input buffer, with its lowest byte first. A byte that is outside the buffer counts as zero.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bytes {
    /// The buffer's word.
    pub at: usize,
    /// The buffer's, in bytes.
    pub length: Count,
    pub start: Count,
    pub size: usize,
    /// How far into a stream the buffer starts. `start` counts from that stream's first byte.
    pub skipped: Count,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Number {
    pub at: usize,
    /// For one that is behind a word.
    #[serde(default)]
    pub offset: usize,
    pub size: usize,
    pub signed: bool,
}

impl Number {
    /// None if it does not fit there.
    #[inline]
    pub fn read(self, bytes: &[u8], start: usize) -> Option<i128> {
        let bytes = bytes.get(start..)?.get(..self.size).filter(|bytes| bytes.len() <= 8)?;
        Some(self.of_word(match *bytes {
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
            _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        }))
    }

    #[inline]
    pub fn of_word(self, word: u64) -> i128 {
        let unused = 64 - 8 * self.size.clamp(1, 8);
        if self.signed { ((word << unused) as i64 >> unused).into() } else { (word << unused >> unused).into() }
    }
}

impl Count {
    #[inline]
    pub(crate) fn reads_struct(&self) -> bool {
        self.any(&|each| matches!(each, Operand::Field(_) | Operand::Behind(_)))
    }
}

impl Pointer {
    /// Whether it is a member of a union, which a field chooses.
    pub(crate) fn has_tag(&self) -> bool {
        self.when.as_ref().is_some_and(Count::reads_struct)
    }
}

impl Passes {
    /// Without what says only whether it may be null.
    #[inline]
    pub fn bare(&self) -> &Self {
        if let Self::Required(inner) = self { inner } else { self }
    }

    #[inline]
    pub fn is_handle(&self) -> bool {
        matches!(self.bare(), Self::Handle { .. })
    }

    /// Whether the callee sets it, so that the caller's value means nothing.
    #[inline]
    pub fn is_set_by_callee(&self) -> bool {
        matches!(self.bare(), Self::Returned(_) | Self::Argument | Self::Within(..))
    }
}
