//! Works out, before anything is rewritten, what each input may assume of the functions that it calls.
//!
//! A name that only one object defines can mean nothing else, whichever archive members the linker takes.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use gimli::leb128::write::{signed, unsigned};
use gimli::{LittleEndian, Reader};
use object::elf;
use rayon::prelude::*;

use crate::elf::{Object, SectionId, SymbolId, unversioned};
use crate::guard::callees::{Body, Callee, Callees, Name, Portable};
use crate::passes;
use crate::policy::Policy;
use crate::read::frames::Bytes;
use crate::read::input::{File, Member};
use crate::read::needs::{ANY_FUNCTION, Needs};
use crate::read::shared_object::{self, SharedObject};
use crate::read::stamp;
use crate::x86::assembler::Fixup;
use crate::x86::operation::{Reference, Target};
use crate::x86::runtime::Runtime;

type Text = Vec<u8>;

/// Libraries test these for null to learn whether they may start threads.
const SIGNS_OF_THREADS: [&str; 5] =
    ["pthread_create", "pthread_cancel", "pthread_key_create", "__pthread_key_create", "thrd_create"];

/// Of one object, archive or shared object. Damage is for the rewriter to report.
#[derive(Default)]
pub struct Summary {
    /// Once for each object that defines it.
    definitions: Vec<Text>,
    /// For a shared object, all that it refers to.
    pub calls: BTreeSet<Text>,
    weak_references: BTreeSet<Text>,
    offers: Vec<(Text, Callee)>,
    /// It has an object of format 1, which may not say what the linker must keep.
    pub lacks_roots: bool,
}

/// Which other inputs' functions an input may inline.
#[derive(Clone, Copy, PartialEq)]
pub enum Rank {
    /// Only those of its own rank, so that the C library is rewritten once for all programs.
    CLibrary,
    /// Only those of the C library, and its own.
    Runtime,
    User,
    /// None, as its symbols are bound by other rules.
    SharedObject,
}

impl Summary {
    pub fn of(file: &File, policy: Policy) -> Self {
        if let Some(bytes) = shared_object::original(&file.bytes) {
            let symbols = SharedObject::parse(bytes).and_then(|file| file.symbols()).unwrap_or_default();
            let names = |is_defined: bool| {
                symbols.iter().filter(move |it| it.is_defined() == is_defined).map(|it| it.name.to_vec())
            };
            let is_old = |object: Object| matches!(stamp::format_of(&object, policy), Ok(Some(1)));
            let lacks_roots = Object::read(&file.bytes).is_ok_and(is_old) && !stamp::is_intact(&file.bytes);
            let (definitions, calls) = (names(true).collect(), names(false).collect());
            return Self { definitions, calls, lacks_roots, ..Self::default() };
        }
        let members = file.members().unwrap_or_default();
        let parts: Vec<Self> = members.par_iter().filter_map(|member| Self::of_member(member, policy)).collect();
        parts.into_iter().fold(Self::default(), |mut whole, part| {
            whole.definitions.extend(part.definitions);
            whole.calls.extend(part.calls);
            whole.weak_references.extend(part.weak_references);
            whole.offers.extend(part.offers);
            whole.lacks_roots |= part.lacks_roots;
            whole
        })
    }

    fn of_member(member: &Member, policy: Policy) -> Option<Self> {
        let given = Object::read(&member.bytes).ok()?;
        let original = stamp::original(&given).filter(|_| stamp::is_intact(&member.bytes));
        let object = Object::read(original.unwrap_or(&member.bytes)).ok()?;
        let defined = object.symbols.iter().filter(|symbol| !symbol.is_local() && !symbol.is_undefined());
        let code = object.sections.iter().filter(|section| section.is_code());
        let is_call = |r_type| matches!(r_type, elf::R_X86_64_PLT32 | elf::R_X86_64_GOTPCRELX);
        let callees = code.flat_map(|it| &it.relocations).filter(|it| is_call(it.r_type)).map(|it| &object[it.symbol]);
        let ifuncs = defined.clone().filter(|symbol| symbol.st_type == elf::STT_GNU_IFUNC);
        let weak = object.symbols.iter().filter(|symbol| symbol.is_undefined() && symbol.st_bind == elf::STB_WEAK);
        let format = stamp::format_of(&object, policy);
        let mut summary = Self {
            calls: callees.filter(|symbol| !symbol.is_local()).map(|symbol| symbol.name.to_vec()).collect(),
            weak_references: weak.map(|symbol| symbol.name.to_vec()).collect(),
            offers: ifuncs.map(|symbol| (symbol.name.to_vec(), Callee::Ifunc)).collect(),
            lacks_roots: matches!(format, Ok(Some(1))),
            definitions: defined.map(|symbol| unversioned(&symbol.name).to_vec()).collect(),
        };
        if matches!(format, Ok(None)) {
            summary.offers.extend(passes::offers(object, policy).unwrap_or_default());
        }
        Some(summary)
    }

    /// For the cache, which keeps it only for this very program.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Output(Vec::new());
        out.number(self.lacks_roots.into());
        out.list(&self.definitions, |out, name| out.bytes(name));
        out.list(&self.calls, |out, name| out.bytes(name));
        out.list(&self.weak_references, |out, name| out.bytes(name));
        out.list(&self.offers, |out, (name, callee)| {
            out.bytes(name);
            out.number(match callee {
                Callee::Ifunc => 0,
                Callee::Leaf(None) => 1,
                Callee::Leaf(Some(_)) => 2,
            });
            let Callee::Leaf(Some(Portable { body, names })) = callee else { return };
            out.bytes(&body.code);
            out.list(names, |out, name| {
                out.bytes(&name.text);
                // No section is numbered zero.
                let (SectionId(section), value) = name.alias_of.unwrap_or((SectionId(0), 0));
                [name.is_thread_local.into(), section, value].into_iter().for_each(|it| out.number(it));
            });
            out.list(&body.fixups, |out, Fixup { at, reference, bias, .. }| {
                let symbol = if let Target::Symbol(SymbolId(index)) = reference.target { index + 1 } else { 0 };
                [*at, { reference.r_type }.0, symbol, (*bias).into()].into_iter().for_each(|it| out.number(it));
                signed(&mut out.0, reference.addend).expect("a vector takes any write");
            });
        });
        out.0
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut input = Input(Bytes::new(bytes, LittleEndian));
        let mut read = || {
            let lacks_roots = input.number()? != 0;
            let (definitions, calls) = (input.list(Input::bytes)?, input.list(Input::bytes)?.into_iter().collect());
            gimli::Result::Ok(Self {
                lacks_roots,
                definitions,
                calls,
                weak_references: input.list(Input::bytes)?.into_iter().collect(),
                offers: input.list(|it| Ok((it.bytes()?, it.callee()?)))?,
            })
        };
        read().context("a library's summary in the cache is damaged")
    }
}

/// For each input, the callees that it may count on. `others` are the names that the link itself defines or renames.
pub fn callees_of_each<'a>(inputs: &'a [(Summary, Rank)], others: impl Iterator<Item = &'a [u8]>) -> Vec<Callees> {
    let mut definitions: HashMap<&[u8], u32> = HashMap::new();
    for name in inputs.iter().flat_map(|(summary, _)| &summary.definitions) {
        *definitions.entry(name).or_default() += 1;
    }
    definitions.extend(others.map(|name| (name, u32::MAX)));
    let is_certain = |name: &Text| definitions.get(&name[..]) == Some(&1);

    let mut offers: HashMap<&[u8], (usize, &Callee)> = HashMap::new();
    for (owner, (summary, _)) in inputs.iter().enumerate() {
        // A call through the GOT is right whatever the name turns out to mean.
        let usable = summary.offers.iter().filter(|(name, callee)| matches!(callee, Callee::Ifunc) || is_certain(name));
        offers.extend(usable.map(|(name, callee)| (&name[..], (owner, callee))));
    }
    let callees = |(caller, (summary, rank)): (usize, &(Summary, Rank))| {
        let known = |name: &Text| {
            let &(owner, callee) = offers.get(&name[..])?;
            let is_allowed = match (rank, callee) {
                (Rank::SharedObject, Callee::Leaf(_)) => false,
                (Rank::User | Rank::SharedObject, _) => true,
                _ => owner == caller || inputs[owner].1 == Rank::CLibrary,
            };
            let callee = match callee {
                Callee::Leaf(Some(portable))
                    if !portable.names.iter().all(|it| it.alias_of.is_some() || is_certain(&it.text)) =>
                {
                    Callee::Leaf(None)
                }
                _ => callee.clone(),
            };
            is_allowed.then(|| (name.clone(), callee))
        };
        // It must define the aliases that others may use, whether or not any does.
        let aliased =
            summary.offers.iter().filter(|(name, callee)| is_certain(name) && callee.aliases().next().is_some());
        Callees(summary.calls.iter().chain(aliased.map(|(name, _)| name)).filter_map(known).collect())
    };
    inputs.iter().enumerate().map(callees).collect()
}

/// For each input, the needs that concern it, so that another's do not have it rewritten again.
pub fn needs_of_each(inputs: &[(Summary, Rank)], asked: &Needs) -> Vec<Needs> {
    let is_users = |rank: Rank| matches!(rank, Rank::User | Rank::SharedObject);
    let defined_in = |summary: &Summary, names: &BTreeSet<Text>| -> BTreeSet<Text> {
        summary.definitions.iter().filter(|name| names.contains(*name)).cloned().collect()
    };
    let doubted = &asked.returning - &asked.never_returning;
    let users = inputs.iter().filter(|(_, rank)| is_users(*rank));
    let returning: BTreeSet<Text> = users.flat_map(|(summary, _)| defined_in(summary, &doubted)).collect();
    let is_met = |name: &[u8], rank: Rank| is_users(rank) || asked.certain.contains(name);
    let met_of = |names: BTreeSet<Text>, rank| names.into_iter().filter(|name| is_met(name, rank)).collect();
    let part = |(summary, rank): &(Summary, Rank)| Needs {
        preserving: met_of(defined_in(summary, &asked.preserving), *rank),
        preserving_r11: met_of(defined_in(summary, &asked.preserving_r11), *rank),
        r11_everywhere: asked.r11_everywhere && is_met(ANY_FUNCTION, *rank),
        flags_everywhere: asked.flags_everywhere && is_met(ANY_FUNCTION, *rank),
        certain: defined_in(summary, &asked.certain),
        inspected: defined_in(summary, &asked.inspected),
        inspecting: &asked.inspecting & &summary.calls,
        returning: if is_users(*rank) { &returning & &summary.calls } else { BTreeSet::new() },
        never_returning: BTreeSet::new(),
    };
    inputs.iter().map(part).collect()
}

/// Whether `%r11` or the flags must get through an IFUNC, and so through the stub that leads to its resolver's choice.
pub fn stubs_must_preserve(inputs: &[(Summary, Rank)], asked: &Needs) -> bool {
    let is_asked = |name: &[u8]| asked.certain.contains(name);
    let mut offers = inputs.iter().flat_map(|(summary, _)| &summary.offers);
    is_asked(ANY_FUNCTION) || offers.any(|(name, callee)| matches!(callee, Callee::Ifunc) && is_asked(name))
}

/// What the user's objects name weakly and the C library has. The shared library would supply each, but a weak
/// reference fetches no member from an archive. So a library that tests one name and calls another would call null.
pub fn weakly_wanted(inputs: &[(Summary, Rank)], threads: bool) -> Vec<String> {
    let of_rank = |wanted: Rank| inputs.iter().filter(move |(_, rank)| *rank == wanted).map(|(summary, _)| summary);
    let weak: BTreeSet<&Text> = of_rank(Rank::User).flat_map(|it| &it.weak_references).collect();
    let defined = of_rank(Rank::CLibrary).flat_map(|it| &it.definitions).filter(|name| weak.contains(name));
    let names = defined.filter_map(|name| String::from_utf8(name.clone()).ok());
    names.filter(|name| threads || !SIGNS_OF_THREADS.contains(&name.as_str())).collect()
}

struct Output(Vec<u8>);

impl Output {
    fn number(&mut self, value: u32) {
        unsigned(&mut self.0, value.into()).expect("a vector takes any write");
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u32);
        self.0.extend(bytes);
    }

    fn list<T>(&mut self, items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>, put: impl Fn(&mut Self, T)) {
        let items = items.into_iter();
        self.number(items.len() as u32);
        items.for_each(|item| put(self, item));
    }
}

struct Input<'a>(Bytes<'a>);

impl Input<'_> {
    fn number(&mut self) -> gimli::Result<u32> {
        self.0.read_uleb128_u32()
    }

    fn bytes(&mut self) -> gimli::Result<Vec<u8>> {
        let size = self.number()?;
        Ok(self.0.split(size as usize)?.to_vec())
    }

    fn list<T>(&mut self, take: impl Fn(&mut Self) -> gimli::Result<T>) -> gimli::Result<Vec<T>> {
        (0..self.number()?).map(|_| take(self)).collect()
    }

    fn callee(&mut self) -> gimli::Result<Callee> {
        match self.number()? {
            0 => return Ok(Callee::Ifunc),
            1 => return Ok(Callee::Leaf(None)),
            _ => {}
        }
        let code = self.bytes()?;
        let names = self.list(|it| {
            let (text, is_thread_local, section, value) = (it.bytes()?, it.number()? != 0, it.number()?, it.number()?);
            Ok(Name { text, is_thread_local, alias_of: (section != 0).then_some((SectionId(section), value)) })
        })?;
        let fixups = self.list(|it| {
            let [at, r_type, symbol, bias] = [it.number()?, it.number()?, it.number()?, it.number()?];
            let target =
                symbol.checked_sub(1).map_or(Target::Runtime(Runtime::Base), |it| Target::Symbol(SymbolId(it)));
            let reference = Reference { r_type: elf::RelocationType(r_type), target, addend: it.0.read_sleb128()? };
            Ok(Fixup { at, reference, bias: bias as u8, is_branch: false })
        })?;
        Ok(Callee::Leaf(Some(Portable { body: Body { code, fixups }, names })))
    }
}
