//! A whole description. Each entry is parsed and checked when it is first used, so a large one costs little to open.

use std::num::NonZeroUsize;

use once_cell::race::OnceBox;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use sfi_module::Error;
use sfi_verifier::escape;

use crate::description::{
    Buffer, Count, Described, Direction, Name, Names, Number, Operand, Passes, Pointer, Returned, StandIn, Struct,
};
use crate::words::REGISTER_WORDS;

const VERSIONS: [u32; 2] = [1, 2];
const MOST_SLOTS: usize = 1 << 16;
const LARGEST_STRUCT: usize = 1 << 20;

struct Entry<T> {
    text: Box<RawValue>,
    parsed: OnceBox<Option<T>>,
}

impl<T: DeserializeOwned> Entry<T> {
    #[inline]
    fn get(&self, accept: impl FnOnce(&mut T) -> bool) -> Result<&T, Error> {
        let parse = |text| serde_json::from_str(text).ok().and_then(|mut parsed| accept(&mut parsed).then_some(parsed));
        self.parsed.get_or_init(|| Box::new(parse(self.text.get()))).as_ref().ok_or_else(damaged)
    }
}

/// Its entries are numbered from 1.
struct Table<T> {
    numbers: FxHashMap<String, NonZeroUsize>,
    entries: Vec<Entry<T>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { numbers: FxHashMap::default(), entries: Vec::new() }
    }
}

impl<'de, T> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let mut table = Self::default();
        for (name, text) in FxHashMap::<String, Box<RawValue>>::deserialize(source)? {
            table.numbers.insert(name, NonZeroUsize::MIN.saturating_add(table.entries.len()));
            table.entries.push(Entry { text, parsed: OnceBox::new() });
        }
        Ok(table)
    }
}

impl<T> Table<T> {
    #[inline]
    fn at(&self, number: NonZeroUsize) -> &Entry<T> {
        &self.entries[number.get() - 1]
    }
}

#[cold]
pub fn damaged() -> Error {
    Error::invalid("its description is damaged")
}

#[derive(Deserialize)]
pub struct Tables {
    functions: Table<Described>,
    structs: Table<Struct>,
    /// Why each of these functions is not described.
    refused: FxHashMap<String, String>,
    #[serde(default)]
    callbacks: Table<Described>,
    #[serde(default)]
    pub(crate) stand_ins: FxHashMap<String, StandIn>,
    /// Each note's first value.
    #[serde(default)]
    pub(crate) notes: Vec<i64>,
    /// How many there are.
    #[serde(default)]
    pub(crate) slots: usize,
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
        let tables: Self = serde_json::from_slice(text).map_err(wrong)?;
        if tables.slots > MOST_SLOTS { Err(damaged()) } else { Ok(tables) }
    }

    pub fn function_count(&self) -> usize {
        self.functions.entries.len()
    }

    /// Whether it is one of the library's functions, described or not.
    pub fn knows(&self, name: &str) -> bool {
        self.functions.numbers.contains_key(name) || self.refused.contains_key(name)
    }

    /// The error is the reason why it cannot be called.
    pub fn function(&self, name: &str) -> Result<&Described, Error> {
        let Some(&number) = self.functions.numbers.get(name) else {
            return Err(Error::Invalid(self.refused.get(name).map_or("it is not described".into(), escape)));
        };
        self.functions.at(number).get(|described| {
            described.number = number.get();
            self.accept(described) && self.find_token_places(described)
        })
    }

    pub fn callback(&self, name: &str) -> Result<&Described, Error> {
        self.callback_entry(name).map(|(_, described)| described)
    }

    /// With a name that lasts as long.
    pub(crate) fn callback_entry(&self, name: &str) -> Result<(&str, &Described), Error> {
        let (name, &number) = self.callbacks.numbers.get_key_value(name).ok_or_else(damaged)?;
        Ok((name, self.callbacks.at(number).get(|described| self.accept(described))?))
    }

    #[inline]
    pub(crate) fn layout(&self, name: &Name) -> Result<&Struct, Error> {
        let number = name.number.get_or_try_init(|| self.structs.numbers.get(&**name).copied().ok_or_else(damaged))?;
        self.structs.at(number).get(|layout| {
            layout.pointers.iter_mut().for_each(|pointer| upgrade(&mut pointer.passes));
            layout.has_tags = layout.pointers.iter().any(Pointer::has_tag);
            is_consistent(layout)
        })
    }

    #[inline]
    pub(crate) fn is_among(&self, described: &Described, names: &Names) -> bool {
        names.flags.get_or_init(|| Box::new(self.flags_of(names))).get(described.number) == Some(&true)
    }

    #[cold]
    fn flags_of(&self, names: &Names) -> Vec<bool> {
        let mut flags = vec![false; self.function_count() + 1];
        for number in names.texts.iter().filter_map(|name| self.functions.numbers.get(name)) {
            flags[number.get()] = true;
        }
        flags
    }

    /// A struct's state may be anything before it begins.
    fn find_token_places(&self, described: &mut Described) -> bool {
        let places = &mut described.token_places;
        for pointer in &described.pointers {
            match pointer.passes.bare() {
                Passes::Handle { .. } => places.push((pointer.at, None)),
                Passes::Struct { name, direction, begins: false, .. } if direction.is_sent() => {
                    let Ok(layout) = self.layout(name) else { return false };
                    let handles = layout.pointers.iter().filter(|field| field.passes.is_handle()).map(|field| field.at);
                    places.extend(layout.state.into_iter().chain(handles).map(|offset| (pointer.at, Some(offset))));
                }
                _ => {}
            }
        }
        places.sort_by_key(|&(word, _)| word);
        true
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
            Operand::Bytes(ref bytes) => bytes.at < words,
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

fn struct_name(passes: &Passes) -> Option<&Name> {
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
        && layout.sealed.iter().copied().all(has_word)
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
        capacity: None,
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
