//! The entries of `.debug_info`: their code addresses, their lengths, and the lists that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use gimli::constants::*;
use gimli::{Abbreviations, AttributeSpecification, DebugAbbrev, Encoding, EntriesRaw, Format, Reader, UnitOffset};

use super::cursor::{ADDRESS_SIZE, Cursor, Field, Record};
use super::each_record;
use super::editor::Editor;
use super::lists::{Bases, Kind, Lists, table_entry};
use crate::elf::{Object, Place};

/// An attribute can take no room, so a short entry could stand for any amount of work.
const MOST_ATTRIBUTES_PER_BYTE: usize = 32;

/// These give entries' offsets from their unit's start, with no relocation.
const NAME_INDEXES: [&[u8]; 5] =
    [b".debug_names", b".debug_pubnames", b".debug_pubtypes", b".debug_gnu_pubnames", b".debug_gnu_pubtypes"];

pub struct Units {
    /// Each table is parsed when a unit first needs it, and ends by the start of the next.
    abbreviations: BTreeMap<Place, Option<Rc<Abbreviations>>>,
    /// The units that a name index describes.
    indexed: BTreeSet<Place>,
    lists: Lists,
    count: u32,
}

struct Header<'a> {
    encoding: Encoding,
    abbreviations: Place,
    dwo_id: Option<Field>,
    entries: Cursor<'a>,
}

#[derive(Clone, Copy)]
struct Attribute {
    name: DwAt,
    form: DwForm,
    field: Field,
}

/// One unit, while its entries are read.
#[derive(Default)]
struct Unit<'a> {
    bases: Bases<'a>,
    range_table: Option<Place>,
    location_table: Option<Place>,
}

impl Units {
    pub fn new(object: &Object) -> Result<Self> {
        let mut abbreviations = BTreeMap::new();
        each_record(object, b".debug_info", |record| {
            abbreviations.extend(Header::read(object, record)?.map(|header| (header.abbreviations, None)));
            Ok(())
        })?;
        let indexes = object.sections.iter().filter(|section| NAME_INDEXES.contains(&&*section.name));
        let targets = indexes.flat_map(|it| &it.relocations).filter_map(|it| object.place(it.symbol, it.addend));
        let indexed = targets.filter(|place| *object[place.section].name == *b".debug_info").collect();
        Ok(Self { abbreviations, indexed, lists: Lists::default(), count: 0 })
    }

    pub fn follow<'a>(&mut self, editor: &mut Editor<'a>, record: Record<'a>) -> Result<()> {
        let Some(header) = Header::read(editor.object, record)? else { return Ok(()) };
        let abbreviations = self.table_at(editor.object, header.abbreviations)?;
        let section = record.body.section;
        let splices = editor.splice_count(section);
        self.count += 1;
        let mut unit = None;
        let wanted = |spec: &AttributeSpecification| Ok(concerns_code(spec, header.encoding.version));
        header.each_entry(&abbreviations, wanted, |tag, attributes| {
            let unit = match &mut unit {
                Some(unit) => unit,
                None => {
                    disown_split_half(editor, &header, attributes)?;
                    unit.insert(Unit::new(editor, self.count, attributes)?)
                }
            };
            unit.follow_entry(editor, &mut self.lists, record.offset_size(), tag, attributes)
        })?;
        if editor.splice_count(section) == splices {
            return Ok(());
        }

        // A length has grown and moved the entries after it. Only assemblers write lengths that can.
        let start = Place { section, offset: record.offset as i64 };
        ensure!(!self.indexed.contains(&start), "a unit with a name index would have to grow");
        editor.keep_length(&record)?;
        header.each_entry(&abbreviations, is_reference, |_, references| {
            references.iter().try_for_each(|reference| editor.span(reference.field, record.offset))
        })
    }

    fn table_at(&mut self, object: &Object, place: Place) -> Result<Rc<Abbreviations>> {
        let mut tables = self.abbreviations.range_mut(place..);
        let (_, table) = tables.next().expect("every unit's table was noted");
        if let Some(table) = table {
            return Ok(table.clone());
        }
        let mut bytes = Cursor::at(object, place)?;
        if let Some((next, _)) = tables.next().filter(|(next, _)| next.section == place.section) {
            bytes = bytes.take((next.offset - place.offset) as u64)?;
        }
        let parsed = DebugAbbrev::from(*bytes).abbreviations(gimli::DebugAbbrevOffset(0))?;
        Ok(table.insert(parsed.into()).clone())
    }
}

impl<'a> Header<'a> {
    /// None for a type unit, which says nothing of code.
    fn read(object: &Object, record: Record<'a>) -> Result<Option<Self>> {
        let mut body = record.body;
        let version = body.read_u16()?;
        ensure!((2..=5).contains(&version), "unsupported version {version}");
        let (kind, address_size, table) = if version == 5 {
            (DwUt(body.read_u8()?), body.read_u8()?, body.fixed(record.offset_size())?)
        } else {
            let table = body.fixed(record.offset_size())?;
            (DW_UT_compile, body.read_u8()?, table)
        };
        ensure!(address_size == ADDRESS_SIZE, "its addresses are not of 64 bits");
        let dwo_id = match kind {
            gimli::DW_UT_type => return Ok(None),
            gimli::DW_UT_compile | gimli::DW_UT_partial => None,
            gimli::DW_UT_skeleton => Some(body.fixed(8)?),
            _ => bail!("unsupported unit type {:#x}", kind.0),
        };
        let abbreviations = table.target(object).filter(|place| object[place.section].is_debug());
        let format = if record.offset_size() == 8 { Format::Dwarf64 } else { Format::Dwarf32 };
        Ok(Some(Self {
            encoding: Encoding { address_size, format, version },
            abbreviations: abbreviations.context("a unit has no abbreviations")?,
            dwo_id,
            entries: body,
        }))
    }

    /// Visits each entry with those of its attributes that are `wanted`, all of which must be numbers.
    fn each_entry(
        &self,
        abbreviations: &Abbreviations,
        wanted: impl Fn(&AttributeSpecification) -> Result<bool>,
        mut visit: impl FnMut(DwTag, &[Attribute]) -> Result<()>,
    ) -> Result<()> {
        let mut entries = EntriesRaw::new(*self.entries, self.encoding, abbreviations, UnitOffset(0));
        let mut allowance = self.entries.len() * MOST_ATTRIBUTES_PER_BYTE;
        let mut attributes = Vec::new();
        while !entries.is_empty() {
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            let specs = abbreviation.attributes();
            allowance = allowance.checked_sub(specs.len()).context("its entries have too many empty attributes")?;
            attributes.clear();
            let mut passed = 0;
            for (index, spec) in specs.iter().enumerate() {
                if wanted(spec)? {
                    entries.skip_attributes(&specs[std::mem::replace(&mut passed, index)..index])?;
                    attributes.push(self.attribute(entries.next_offset().0, spec)?);
                }
            }
            entries.skip_attributes(&specs[passed..])?;
            visit(abbreviation.tag(), &attributes)?;
        }
        Ok(())
    }

    #[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
    fn attribute(&self, offset: usize, spec: &AttributeSpecification) -> Result<Attribute> {
        let (name, form) = (spec.name(), spec.form());
        let mut rest = self.entries;
        rest.skip(offset)?;
        let field = match form {
            DW_FORM_data1 | DW_FORM_ref1 | DW_FORM_addrx1 => rest.fixed(1),
            DW_FORM_data2 | DW_FORM_ref2 | DW_FORM_addrx2 => rest.fixed(2),
            DW_FORM_addrx3 => rest.fixed(3),
            DW_FORM_data4 | DW_FORM_ref4 | DW_FORM_addrx4 => rest.fixed(4),
            DW_FORM_data8 | DW_FORM_ref8 | DW_FORM_addr => rest.fixed(8),
            DW_FORM_sec_offset => rest.fixed(self.encoding.format.word_size()),
            DW_FORM_udata | DW_FORM_ref_udata | DW_FORM_addrx | DW_FORM_GNU_addr_index => rest.leb(),
            DW_FORM_rnglistx | DW_FORM_loclistx => rest.leb(),
            _ => bail!("{name} has the unsupported form {form}"),
        }?;
        Ok(Attribute { name, form, field })
    }
}

impl<'a> Unit<'a> {
    fn new(editor: &mut Editor<'a>, number: u32, root: &[Attribute]) -> Result<Self> {
        let table = |name| find(root, name)?.field.target(editor.object);
        let address_table = table(DW_AT_addr_base).or(table(DW_AT_GNU_addr_base));
        let mut unit = Self {
            bases: Bases { unit: number, address: None, address_table },
            range_table: table(DW_AT_rnglists_base),
            location_table: table(DW_AT_loclists_base),
        };
        if let Some(low_pc) = find(root, DW_AT_low_pc) {
            unit.bases.address = editor.address(unit.address_field(editor.object, low_pc)?);
        }
        Ok(unit)
    }

    #[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
    fn follow_entry(
        &self,
        editor: &mut Editor<'a>,
        lists: &mut Lists,
        offset_size: u8,
        tag: DwTag,
        attributes: &[Attribute],
    ) -> Result<()> {
        let object = editor.object;
        let mut low_pc = None;
        for &attribute in attributes.iter().filter(|it| is_address(it.form)) {
            let field = self.address_field(object, attribute)?;
            match (tag, attribute.name) {
                (DW_TAG_GNU_call_site, DW_AT_low_pc) | (_, DW_AT_call_return_pc) => editor.return_address(field),
                (_, DW_AT_low_pc) => low_pc = Some(editor.address(field)),
                _ => _ = editor.address(field),
            }
        }
        for &Attribute { name, form, field } in attributes.iter().filter(|it| !is_address(it.form)) {
            match (name, form) {
                (DW_AT_high_pc | DW_AT_entry_pc, _) => {
                    editor.distance(low_pc.with_context(|| format!("{name} has no address to count from"))?, field)?;
                }
                (_, DW_FORM_rnglistx | DW_FORM_loclistx) => {
                    let table = if form == DW_FORM_rnglistx { self.range_table } else { self.location_table };
                    let entry = table_entry(object, table, field.value, offset_size)?;
                    let table = table.expect("it has an entry");
                    let list = Place { offset: table.offset.saturating_add_unsigned(entry.value), ..table };
                    lists.follow(editor, list, self.bases)?;
                }
                // These point into the sections of lists, but not at a list.
                (DW_AT_rnglists_base | DW_AT_loclists_base | DW_AT_GNU_ranges_base | DW_AT_GNU_locviews, _) => {}
                _ => match field.target(object).filter(|list| Kind::of(&object[list.section]).is_some()) {
                    Some(list) => lists.follow(editor, list, self.bases)?,
                    None => ensure!(!matches!(name, DW_AT_ranges | DW_AT_start_scope), "{name} names no list"),
                },
            }
        }
        Ok(())
    }

    fn address_field(&self, object: &Object, attribute: Attribute) -> Result<Field> {
        ensure!(is_address(attribute.form), "{} is not an address", attribute.name);
        match attribute.form {
            gimli::DW_FORM_addr => Ok(attribute.field),
            _ => self.bases.indexed_address(object, attribute.field.value),
        }
    }
}

/// A `.dwo` file has lengths and locations that are now wrong. With another identifier in the skeleton,
/// a debugger says that it cannot find that half, and goes on with the lines and symbols.
fn disown_split_half(editor: &mut Editor, header: &Header, root: &[Attribute]) -> Result<()> {
    let has_code = root.iter().any(|it| it.name == DW_AT_low_pc || it.name == DW_AT_ranges);
    match header.dwo_id.or(find(root, DW_AT_GNU_dwo_id).map(|it| it.field)) {
        Some(id) if has_code => editor.set(id, id.value ^ 1),
        _ => Ok(()),
    }
}

fn find(attributes: &[Attribute], name: DwAt) -> Option<Attribute> {
    attributes.iter().copied().find(|attribute| attribute.name == name)
}

#[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
fn is_address(form: DwForm) -> bool {
    matches!(
        form,
        DW_FORM_addr
            | DW_FORM_addrx
            | DW_FORM_addrx1
            | DW_FORM_addrx2
            | DW_FORM_addrx3
            | DW_FORM_addrx4
            | DW_FORM_GNU_addr_index
    )
}

#[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
fn concerns_code(spec: &AttributeSpecification, version: u16) -> bool {
    match (spec.name(), spec.form()) {
        (DW_AT_high_pc | DW_AT_entry_pc | DW_AT_start_scope | DW_AT_GNU_dwo_id, _) => true,
        (_, DW_FORM_sec_offset | DW_FORM_rnglistx | DW_FORM_loclistx | DW_FORM_indirect) => true,
        (_, DW_FORM_data4 | DW_FORM_data8) => version < 4,
        (_, form) => is_address(form),
    }
}

/// Whether the attribute holds an offset from the unit's start.
#[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
fn is_reference(spec: &AttributeSpecification) -> Result<bool> {
    let is_expression = matches!(spec.form(), DW_FORM_exprloc | DW_FORM_loclistx) || spec.name() == DW_AT_location;
    ensure!(!is_expression, "a unit with expressions, which may name entries, would have to grow");
    Ok(matches!(spec.form(), DW_FORM_ref1 | DW_FORM_ref2 | DW_FORM_ref4 | DW_FORM_ref8 | DW_FORM_ref_udata))
}
