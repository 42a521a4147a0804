//! A whole description. Each entry is parsed and checked when it is first used, so a large one costs little to open.

use once_cell::race::OnceBox;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use sfi_module::Error;
use sfi_verifier::escape;

use crate::description::{
    Buffer, Count, Described, Direction, Number, Operand, Passes, Pointer, Returned, StandIn, Struct,
};
use crate::words::REGISTER_WORDS;

const VERSIONS: [u32; 2] = [1, 2];
const LARGEST_STRUCT: usize = 1 << 20;

struct Entry<T> {
    text: Box<RawValue>,
    parsed: OnceBox<Option<T>>,
}

impl<'de, T> Deserialize<'de> for Entry<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Ok(Self { text: Deserialize::deserialize(source)?, parsed: OnceBox::new() })
    }
}

fn entry<'a, T: DeserializeOwned>(
    table: &'a FxHashMap<String, Entry<T>>,
    name: &str,
    accept: impl FnOnce(&mut T) -> bool,
) -> Result<&'a T, Error> {
    let parse = |text| serde_json::from_str(text).ok().and_then(|mut parsed| accept(&mut parsed).then_some(parsed));
    let found = table.get(name).and_then(|it| it.parsed.get_or_init(|| Box::new(parse(it.text.get()))).as_ref());
    found.ok_or_else(damaged)
}

#[cold]
pub fn damaged() -> Error {
    Error::invalid("its description is damaged")
}

#[derive(Deserialize)]
pub struct Tables {
    functions: FxHashMap<String, Entry<Described>>,
    structs: FxHashMap<String, Entry<Struct>>,
    /// Why each of these functions is not described.
    refused: FxHashMap<String, String>,
    #[serde(default)]
    callbacks: FxHashMap<String, Entry<Described>>,
    #[serde(default)]
    pub(crate) stand_ins: FxHashMap<String, StandIn>,
    /// Each note's first value.
    #[serde(default)]
    pub(crate) notes: Vec<i64>,
}

impl Tables {
    pub fn parse(text: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let wrong = |error: serde_json::Error| {
            Error::Invalid(format!("not a description from sfi-stubs: {}", escape(error.to_string())))
        };
        let Head { version } = serde_json::from_slice(text).map_err(wrong)?;
        if !VERSIONS.contains(&version) {
            return Err(Error::Invalid(format!(
                "the description has version {version}; this loader reads {VERSIONS:?}"
            )));
        }
        serde_json::from_slice(text).map_err(wrong)
    }

    pub fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// Whether it is one of the library's functions, described or not.
    pub fn knows(&self, name: &str) -> bool {
        self.functions.contains_key(name) || self.refused.contains_key(name)
    }

    /// The error is the reason why it cannot be called.
    pub fn function(&self, name: &str) -> Result<&Described, Error> {
        if !self.functions.contains_key(name) {
            return Err(Error::Invalid(self.refused.get(name).map_or("it is not described".into(), escape)));
        }
        entry(&self.functions, name, |described| self.accept(described))
    }

    pub fn callback(&self, name: &str) -> Result<&Described, Error> {
        entry(&self.callbacks, name, |described| self.accept(described))
    }

    /// With a name that lasts as long.
    pub(crate) fn callback_entry(&self, name: &str) -> Result<(&str, &Described), Error> {
        Ok((self.callbacks.get_key_value(name).ok_or_else(damaged)?.0, self.callback(name)?))
    }

    pub(crate) fn layout(&self, name: &str) -> Result<&Struct, Error> {
        entry(&self.structs, name, |layout| {
            layout.pointers.iter_mut().for_each(|pointer| upgrade(&mut pointer.passes));
            is_consistent(layout)
        })
    }

    /// A call indexes with what this has checked.
    fn accept(&self, described: &mut Described) -> bool {
        described.result.iter_mut().for_each(upgrade);
        let (given, returned, pointers) = (&described.arguments, &described.results, &described.pointers);
        let words = REGISTER_WORDS + given.stack.len();
        let is_known = |operand: &Operand, has_returned| match *operand {
            Operand::Word(number) => number.at < words && fits(number, 0, 8),
            Operand::Behind(number) => pointers.iter().any(|each| {
                let holds = |name| self.layout(name).is_ok_and(|holder| fits(number, number.offset, holder.size));
                each.at == number.at && struct_name(&each.passes).is_some_and(holds)
            }),
            Operand::Field(_) => false,
            Operand::Result(number) => has_returned && fits(number, 0, 8),
            _ => true,
        };
        let has = |count: &Count, has_returned| !count.any(&|each| !is_known(each, has_returned));
        let is_buffer = |buffer: &Buffer| {
            let can_fill = |filled| buffer.direction != Direction::In && has(filled, true);
            is_alignment(buffer.align) && has(&buffer.count, false) && buffer.filled.iter().all(can_fill)
        };
        let is_argument = |pointer: &Pointer| match pointer.passes.bare() {
            _ if pointer.at >= words => false,
            Passes::Buffer(buffer) | Passes::SharedBuffer(buffer) => is_buffer(buffer),
            Passes::Struct { name, .. } => self.layout(name).is_ok(),
            _ => true,
        };
        (given.integers.len() <= REGISTER_WORDS && given.vectors.len() <= 8)
            && (returned.integers.len().max(returned.vectors.len()).max(described.x87_results) <= 2)
            && pointers.iter().all(is_argument)
            && described.allocator.iter().filter_map(|it| it.frees).all(|word| word < words)
            && described.format.iter().all(|it| it.at.max(it.list.unwrap_or(0)) < words)
    }
}

fn struct_name(passes: &Passes) -> Option<&str> {
    match passes {
        Passes::Struct { name, .. } => Some(name),
        Passes::Required(inner) => struct_name(inner),
        Passes::Kept(kept) => struct_name(&kept.of),
        _ => None,
    }
}

fn fits(number: Number, offset: usize, size: usize) -> bool {
    (1..=8).contains(&number.size) && offset.saturating_add(number.size) <= size
}

fn is_alignment(align: usize) -> bool {
    align.is_power_of_two() && align <= LARGEST_STRUCT
}

fn is_consistent(layout: &Struct) -> bool {
    let has_word = |offset: usize| offset.saturating_add(8) <= layout.size;
    ((1..=LARGEST_STRUCT).contains(&layout.size) && is_alignment(layout.align))
        && layout.data.iter().all(|&(start, end)| start <= end && end <= layout.size)
        && layout.pointers.iter().map(|each| each.at).chain(layout.state).all(has_word)
        && layout.terminators.iter().all(|&offset| offset < layout.size)
}

/// From version 1.
fn upgrade(passes: &mut Passes) {
    let (count, step, is_owned) = match passes {
        Passes::Message => (None, 1, false),
        Passes::Copy { count, step, is_owned } => (count.take(), *step, *is_owned),
        _ => return,
    };
    let buffer = |count| Buffer {
        direction: Direction::Out,
        count,
        filled: None,
        step,
        align: 1,
        advances: false,
        position: None,
        is_partial: false,
        is_string: false,
        reach: None,
    };
    *passes = Passes::Returned(Box::new(Returned {
        of: count.map(buffer).map_or(Passes::String, Passes::Buffer),
        free: is_owned.then(|| "__sfi_free".into()),
        freed_by: Default::default(),
        changed_by: Default::default(),
        ends_with_object: false,
        capacity: None,
        slot: None,
    }));
}
