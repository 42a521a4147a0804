//! The second phase: turns an object's code sections into one graph of instructions, and decides for each
//! section whether every reference to it is understood.

mod bodies;
mod callees;
mod decode;
mod exactness;
mod explore;
mod follow;
mod forms;
mod graph;
mod narrow;
mod queries;
mod return_addresses;
pub mod split;
pub mod tables;
mod tls;
mod trace;
mod uses;
mod weak;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::elf::{Object, Place, SectionId, SymbolId, text};
use crate::limits;
use crate::read::frames::Frames;
use crate::read::needs::Needs;

pub use exactness::Doubt;
pub use forms::Form;
pub use graph::Edges;
pub use tables::Table;
pub use uses::Use;

/// In instructions.
const LONGEST_PADDING: usize = 64;

/// In bytes, of those that lie in the code after a call.
const LONGEST_ARGUMENTS: u32 = 128;

/// An index into [`Program::nodes`].
pub type NodeId = u32;

/// An `Option<NodeId>` in half the room.
#[derive(Clone, Copy, Default)]
pub struct MaybeNode(Option<NonZeroU32>);

impl MaybeNode {
    pub fn new(id: Option<NodeId>) -> Self {
        Self(id.and_then(|id| NonZeroU32::new(id + 1)))
    }

    pub fn get(self) -> Option<NodeId> {
        self.0.map(|number| number.get() - 1)
    }
}

/// One decoding of the bytes at one offset. Decodings may overlap.
#[derive(Clone)]
pub struct Node {
    /// Shared with other nodes that have the same bytes. Its fields read as the node's own.
    form: Arc<Form>,
    pub offset: u32,
    pub length: u8,
    pub flow: Flow,
    pub role: Role,
    next_node: MaybeNode,
    target_node: MaybeNode,
    /// Control can get here by a path that was understood.
    pub is_reached: bool,
    /// Control can get here other than from the instruction before.
    pub is_label: bool,
    /// Control can get here by no edge of the graph.
    pub is_root: bool,
    pub starts_function: bool,
    pub is_address_taken: bool,
    /// A call whose callee is seen never to return.
    pub is_dead_end: bool,
    /// A call whose callee calls unknown code, so that no compiler would keep a value in `%r11` across it.
    pub calls_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Stop,
    Jump,
    Branch,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The operation is what the original bytes say.
    Original,
    /// The operation stands in for the original bytes.
    Replaced,
    /// It does nothing, and may be there to align what follows.
    Padding,
    /// It has no counterpart in a domain.
    Omitted,
    /// A call of `__tls_get_addr`, now with an offset from the thread pointer in `%rdi`.
    ThreadLocalAddress,
    /// A call whose callee uses the return address to find the bytes after the call.
    CallForAddress,
    /// Only its length is known.
    Unsupported,
    Undecodable,
    /// A relocation lies on it that is not one of its fields.
    Misrelocated,
}

pub struct CodeSection {
    pub id: SectionId,
    pub symbol: SymbolId,
    pub nodes: Range<NodeId>,
    /// Why, and first where, the original bytes have to be kept.
    pub doubt: Option<(Doubt, i64)>,
    /// A computed branch may land on any of its instructions. That is so of all that are kept, and of
    /// the other parts of a shared object's function.
    pub is_open: bool,
    /// A jump to an unknown label stays among the sections with the same number: all those of a relocatable object.
    pub family: u32,
}

pub struct Program {
    /// By section, then by offset.
    pub nodes: Vec<Node>,
    /// That of each node. A search of these touches far less memory than one of the nodes.
    offsets: Vec<u32>,
    /// By id.
    pub sections: Vec<CodeSection>,
    pub tables: Vec<Table>,
    /// Each indirect jump whose every destination is in these of `tables`.
    pub switches: Vec<(NodeId, Vec<usize>)>,
    /// In order, the indirect calls whose target is made by arithmetic.
    pub computed_calls: Vec<NodeId>,
    /// The functions in kept sections whose symbols name the rewritten code even so.
    pub directly_named: BTreeSet<Place>,
    /// The labels there whose addresses name it too, because they must equal the return address of the call before them.
    pub return_labels: BTreeSet<Place>,
    pub return_addresses: return_addresses::ReturnAddresses,
    /// The instructions whose 32-bit result is an address.
    pub narrow_addresses: BTreeSet<NodeId>,
    pub overlaps: Vec<tables::Overlap>,
}

pub fn lift(object: &mut Object, frames: &Frames, asked: &Needs) -> Result<Program> {
    let ids: Vec<SectionId> = object.section_ids().filter(|&id| object[id].is_code()).collect();
    let size: u64 = ids.iter().map(|&id| object[id].data.len() as u64).sum();
    limits::check_code_size(size)?;
    let mut sections = Vec::with_capacity(ids.len());
    for id in ids {
        ensure!(
            !object[id].sh_flags.contains(object::elf::SHF_WRITE) && object[id].zero_fill == 0,
            "{} is both writable and executable, and a domain cannot change or make code at run time",
            text(&object[id].name)
        );
        let symbol = object.section_symbol(id);
        let family = object.image.as_ref().and_then(|image| image.piece(id)).map_or(0, |piece| piece.family + 1);
        sections.push(CodeSection { id, symbol, nodes: 0..0, doubt: None, is_open: false, family });
    }
    let tables = tables::find(object);
    let mut program = Program {
        nodes: Vec::new(),
        offsets: Vec::new(),
        sections,
        tables,
        switches: Vec::new(),
        computed_calls: Vec::new(),
        directly_named: BTreeSet::new(),
        return_labels: BTreeSet::new(),
        return_addresses: Default::default(),
        narrow_addresses: BTreeSet::new(),
        overlaps: Vec::new(),
    };
    let mut roots = explore::roots(object, frames, &program.tables);
    build_graph(object, &roots, &mut program, asked);
    // Control comes back somewhere after a call's arguments, which are no guide to where instructions start.
    roots.guesses = return_addresses::resumptions(&program);
    if !roots.guesses.is_empty() {
        build_graph(object, &roots, &mut program, asked);
    }
    program.narrow_addresses = narrow::find(&program);
    if object.image.is_some() {
        callees::classify(&mut program);
    }
    exactness::judge(object, &bodies::Bodies::find(object, frames), &mut program, asked)?;
    Ok(program)
}

fn build_graph(object: &Object, roots: &explore::Roots, program: &mut Program, asked: &Needs) {
    forms::KNOWN_FORMS.with_borrow_mut(|known| explore::decode_all(object, roots, program, known));
    tls::lower(object, program);
    weak::make_absolute(object, program);
    graph::connect(object, roots, program);
    return_addresses::find(object, program, asked);
}

impl Program {
    /// They are most of the rewriter's memory, and the last steps need only the sections and tables.
    pub fn drop_nodes(&mut self) {
        (self.nodes, self.offsets) = Default::default();
    }

    pub fn section_index(&self, id: SectionId) -> Option<usize> {
        id.index_in(&self.sections, |section| section.id)
    }

    pub fn section_index_of(&self, node: NodeId) -> usize {
        self.sections.partition_point(|section| section.nodes.end <= node)
    }

    pub fn nodes_of(&self, section: &CodeSection) -> &[Node] {
        &self.nodes[section.nodes.start as usize..section.nodes.end as usize]
    }

    pub fn node_at(&self, place: Place) -> Option<NodeId> {
        let nodes = &self.sections[self.section_index(place.section)?].nodes;
        let offsets = &self.offsets[nodes.start as usize..nodes.end as usize];
        Some(nodes.start + offsets.binary_search(&place.offset.try_into().ok()?).ok()? as NodeId)
    }

    /// The section's nodes that start at or before an offset.
    pub fn nodes_up_to(&self, section: &CodeSection, offset: i64) -> &[Node] {
        let offsets = &self.offsets[section.nodes.start as usize..section.nodes.end as usize];
        &self.nodes_of(section)[..offsets.partition_point(|&start| i64::from(start) <= offset)]
    }

    pub fn place_of(&self, node: NodeId) -> Place {
        Place { section: self.sections[self.section_index_of(node)].id, offset: self[node].offset.into() }
    }

    /// The first instruction after this one that is not padding.
    pub fn following(&self, node: &Node) -> Option<&Node> {
        let nodes = std::iter::successors(node.next(), |&id| self[id].next()).take(LONGEST_PADDING).map(|id| &self[id]);
        nodes.into_iter().find(|node| node.role != Role::Padding || node.is_label)
    }

    pub fn switch_tables(&self, jump: NodeId) -> Option<&[usize]> {
        Some(&self.switches[self.switches.binary_search_by_key(&jump, |switch| switch.0).ok()?].1)
    }

    pub fn node_ids(&self) -> Range<NodeId> {
        0..self.nodes.len() as NodeId
    }
}

impl CodeSection {
    /// It is a piece of a shared object that looks like a compiler's work.
    pub fn is_plain(&self, object: &Object) -> bool {
        self.piece(object).is_some_and(|piece| piece.is_described && piece.has_unwind_entry) && !self.is_open
    }

    pub fn piece<'a>(&self, object: &'a Object) -> Option<&'a crate::elf::image::Piece> {
        object.image.as_ref()?.piece(self.id)
    }
}

impl Node {
    /// The instruction after this one, if control can get there from here.
    pub fn next(&self) -> Option<NodeId> {
        self.next_node.get()
    }

    /// A direct branch's destination, if it is in this object.
    pub fn target(&self) -> Option<NodeId> {
        self.target_node.get()
    }

    pub fn end(&self) -> u32 {
        self.offset + u32::from(self.length)
    }

    /// Gives the node a form of its own, so that a change affects no other.
    fn form_mut(&mut self) -> &mut Form {
        Arc::make_mut(&mut self.form)
    }
}

impl std::ops::Deref for Node {
    type Target = Form;
    fn deref(&self) -> &Form {
        &self.form
    }
}

impl Flow {
    pub fn falls_through(self) -> bool {
        matches!(self, Self::Next | Self::Branch | Self::Call | Self::IndirectCall)
    }

    pub fn is_direct(self) -> bool {
        matches!(self, Self::Jump | Self::Branch | Self::Call)
    }

    pub fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }
}

impl std::ops::Index<NodeId> for Program {
    type Output = Node;
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl std::ops::IndexMut<NodeId> for Program {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
