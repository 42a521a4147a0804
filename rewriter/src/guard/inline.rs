//! Makes direct calls cheaper. A small leaf runs in place of its call, which saves the call, the return and its guard.
//! A call of an IFUNC goes straight to the resolver's choice, and not by way of a stub.
//!
//! What is inlined is the callee's *guarded* code, so it changes just what a call of it would, whatever object it is
//! from. A debugger could not show its lines or variables, so objects with DWARF are neither inlined nor inlined into.

use std::collections::{BTreeMap, HashMap};

use object::elf;

use super::callees::{Body, Callee, Callees, Name, Portable};
use super::shortcuts::{Shortcut, Shortcuts, guard_leaf};
use crate::analyse::Analysis;
use crate::analyse::leaves::{self, LARGEST_LEAF};
use crate::elf::{Object, Symbol, SymbolId};
use crate::lift::{Flow, NodeId, Program, Role};
use crate::x86::operation::Target;
use crate::x86::registers::Registers;
use crate::x86::runtime::Runtime;

/// Adds the symbols that bodies from other objects refer to. The callees' own stay, so that their objects are still linked.
pub fn plan(object: &mut Object, analysis: Analysis, callees: &Callees) -> Shortcuts {
    let Analysis { program, liveness, .. } = analysis;
    add_aliases(object, callees);
    let may_inline = !object.has_dwarf();
    let mut own: HashMap<NodeId, Option<Body>> = HashMap::new();
    let mut globals = Globals::default();
    let mut shortcuts = BTreeMap::new();
    let sections = program.sections.iter().filter(|section| section.doubt.is_none() && !section.is_open);
    for id in sections.flat_map(|section| section.nodes.clone()).filter(|&id| is_plain_call(program, id)) {
        let node = &program[id];
        let Some(reference) = node.operation.displacement else { continue };
        let Target::Symbol(symbol) = reference.target else { continue };
        let callee = callees.get(&object[symbol]).filter(|_| reference.addend == 0);
        // Guards in a callee's code may change these, as the guard on a call through a pointer does.
        if liveness.after_call(id).meets(Registers::SCRATCH) {
            continue;
        }
        let body = match (callee, node.target()) {
            (Some(Callee::Ifunc), _) if !liveness.at_destination(id).meets(Registers::SCRATCH) => {
                shortcuts.insert(id, Shortcut::ThroughGot(symbol));
                continue;
            }
            _ if !may_inline => None,
            (_, Some(entry)) if matches!(callee, Some(Callee::Leaf(_))) || leaves::is_local_branch(object, node) => {
                own.entry(entry).or_insert_with(|| body_at(object, analysis, entry)).clone()
            }
            // A weak reference would not make the linker take the callee's object.
            (Some(Callee::Leaf(Some(portable))), None) if object[symbol].st_bind == elf::STB_GLOBAL => {
                Some(globals.adopt(object, portable))
            }
            _ => None,
        };
        shortcuts.extend(body.map(|body| (id, Shortcut::Inlined(body))));
    }
    shortcuts
}

/// The global functions that could be inlined, by name.
pub fn offers(object: &Object, analysis: Analysis) -> Vec<(Vec<u8>, Callee)> {
    let offer = |symbol: &Symbol| {
        let body = body_at(object, analysis, analysis.program.node_at(symbol.place()?)?)?;
        Some((symbol.name.to_vec(), Callee::Leaf(portable(object, &symbol.name, body))))
    };
    object.symbols.iter().filter(|symbol| may_be_offered(symbol)).filter_map(offer).collect()
}

/// A quick test, which spares most objects the analysis that [`offers`] needs.
pub fn may_have_offers(object: &Object) -> bool {
    !object.has_dwarf()
        && object.symbols.iter().any(|it| may_be_offered(it) && it.section.is_some_and(|it| object[it].group.is_none()))
}

fn may_be_offered(symbol: &Symbol) -> bool {
    !symbol.is_local()
        && symbol.st_type == elf::STT_FUNC
        && symbol.size <= LARGEST_LEAF.into()
        && !symbol.name.contains(&b'@')
}

/// Not one whose return address the program may look for.
fn is_plain_call(program: &Program, id: NodeId) -> bool {
    let node = &program[id];
    node.flow == Flow::Call
        && matches!(node.role, Role::Original | Role::Replaced)
        && node.next().is_some_and(|next| !program[next].is_address_taken)
}

fn body_at(object: &Object, analysis: Analysis, entry: NodeId) -> Option<Body> {
    guard_leaf(object, analysis, leaves::leaf_at(object, analysis.program, analysis.liveness, entry)?)
}

fn portable(object: &Object, function: &[u8], mut body: Body) -> Option<Portable> {
    let mut names = Vec::new();
    for fixup in &mut body.fixups {
        let symbol = match fixup.reference.target {
            Target::Runtime(Runtime::Base) => continue,
            Target::Symbol(id) if !fixup.is_branch => &object[id],
            _ => return None,
        };
        // An address in code has moved, and only its own object knows where to.
        let is_in_code = symbol.section.is_some_and(|section| object[section].is_code());
        if is_in_code || symbol.st_bind == elf::STB_WEAK && symbol.is_undefined() || symbol.name.contains(&b'@') {
            return None;
        }
        let mut name =
            Name { text: symbol.name.to_vec(), is_thread_local: symbol.st_type == elf::STT_TLS, alias_of: None };
        if symbol.is_local() {
            let section = symbol
                .section
                .filter(|&it| object[it].group.is_none() && !object[it].sh_flags.contains(elf::SHF_TLS))?;
            // The linker picks a constant from a mergeable section by the addend, and by a named symbol's own place.
            let is_chosen_by_addend =
                symbol.st_type == elf::STT_SECTION && object[section].sh_flags.contains(elf::SHF_MERGE);
            let mut value = symbol.value as i64;
            if is_chosen_by_addend {
                (value, fixup.reference.addend) = (fixup.reference.addend, 0);
            }
            name.text = [b"__sfi_static.", function, format!(".{}", names.len()).as_bytes()].concat();
            name.alias_of = Some((section, value.try_into().ok()?));
        }
        fixup.reference.target = Target::Symbol(SymbolId(names.len() as u32));
        names.push(name);
    }
    Some(Portable { body, names })
}

/// Gives global names to the static data that this object's leaves use, for the objects that inline them.
fn add_aliases(object: &mut Object, callees: &Callees) {
    let own = object.symbols.iter().filter(|symbol| symbol.section.is_some()).filter_map(|symbol| callees.get(symbol));
    let aliases = own.flat_map(Callee::aliases).map(|(name, (section, value))| Symbol {
        name: name.text.clone().into(),
        st_type: elf::STT_OBJECT,
        st_bind: elf::STB_GLOBAL,
        section: Some(section),
        value: value.into(),
        ..Symbol::default()
    });
    let aliases: Vec<Symbol> = aliases.collect();
    object.symbols.extend(aliases);
}

/// An object's global symbols by name, read when they are first needed.
#[derive(Default)]
struct Globals(Option<HashMap<Vec<u8>, SymbolId>>);

impl Globals {
    fn adopt(&mut self, object: &mut Object, portable: &Portable) -> Body {
        let mut body = portable.body.clone();
        for fixup in &mut body.fixups {
            let Target::Symbol(SymbolId(index)) = fixup.reference.target else { continue };
            let Name { text: name, is_thread_local, .. } = &portable.names[index as usize];
            let known = self.0.get_or_insert_with(|| {
                let globals = object.symbols.iter().zip(0..).filter(|(symbol, _)| !symbol.is_local());
                globals.map(|(symbol, id)| (symbol.name.to_vec(), SymbolId(id))).collect()
            });
            let st_type = if *is_thread_local { elf::STT_TLS } else { elf::STT_NOTYPE };
            let undefined =
                || Symbol { name: name.clone().into(), st_type, st_bind: elf::STB_GLOBAL, ..Symbol::default() };
            let id = *known.entry(name.clone()).or_insert_with(|| object.add_symbol(undefined()));
            fixup.reference.target = Target::Symbol(id);
        }
        body
    }
}
