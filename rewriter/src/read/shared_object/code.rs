//! Makes the object's code sections, and the relocations that the linker had used up.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, elf};

use super::file::SharedObject;
use super::frames::LinkedFrames;
use super::pieces::Plan;
use super::spans::spans;
use super::survey::Survey;
use super::{is_list, symbols, tables, unnamed_function};
use crate::elf::image::{Image, Oddity, Piece, index_at};
use crate::elf::{Object, Place, Relocation, Section};
use crate::limits;

/// A range of addresses that may hold code, and the most that anything in it can have been aligned to.
type Area = (Range<u64>, u64);

pub fn add<'data>(
    object: &mut Object<'data>,
    image: &mut Image,
    file: &SharedObject<'data>,
    frames: &LinkedFrames,
) -> Result<()> {
    let in_image = object.symbols.iter().filter(|symbol| symbol.section == Some(image.section));
    let named_functions = in_image.clone().filter(|symbol| symbol.is_function());
    let named_functions: Vec<_> = named_functions.map(|it| it.value..it.value.saturating_add(it.size)).collect();
    let functions: Vec<_> = frames.extents().filter(|it| !it.is_empty()).chain(named_functions.clone()).collect();
    let pointers = |only_lists: bool| {
        let sections = object.sections.iter().filter(move |section| !only_lists || is_list(section));
        sections.flat_map(|it| &it.relocations).filter(|it| it.symbol == image.symbol).map(|it| it.addend as u64)
    };
    let entries = sorted(functions.iter().map(|function| function.start).chain(pointers(true)));
    let areas = areas(file, &entries)?;

    let memory = &object[image.section].data;
    let spans = spans(&areas.iter().map(|area| area.0.clone()).collect::<Vec<_>>(), functions);
    let survey = Survey::new(memory, &spans, &image.slots);
    let entries = sorted(entries.into_iter().chain(survey.called.iter().copied()));
    let taken = survey.taken.iter().map(|&(_, address)| address);
    let named =
        sorted(taken.chain(survey.accessed.iter().copied()).chain(pointers(false)).chain(in_image.map(|it| it.value)));
    let mut plan = Plan::new(memory, &spans, &survey, &entries, &named);
    let tables = tables::jump_tables(memory, &mut plan, &survey, &named);
    let mut at_a_distance = tables::functions_at_a_distance(memory, &plan, &tables, &named);
    let exported =
        object.symbols.iter().filter(|it| it.section == Some(image.section) && !it.is_local()).map(|it| it.value);
    let taken = survey.taken.iter().map(|&(_, address)| address).chain(pointers(false)).chain(exported);
    let taken = sorted(taken.filter(|&it| plan.is_function(it)));
    at_a_distance.extend(tables::functions_in_structures(memory, &data(file, &areas, frames), &tables, &named, &taken));
    let unused_labels = tables::unused_labels(&mut plan, &survey, pointers(false));

    // Each function gets a symbol, for backtraces and so that the passes know it for one.
    let has_name: HashSet<u64> = named_functions.iter().map(|function| function.start).collect();
    for function in frames.extents().chain(std::mem::take(&mut plan.found)) {
        if !function.is_empty() && !has_name.contains(&function.start) && plan.is_function(function.start) {
            object.add_symbol(unnamed_function(image.section, function));
        }
    }
    add_pieces(object, image, file, &areas, &sorted(frames.extents().map(|it| it.start)), &mut plan)?;
    symbols::place_in_pieces(object, image);
    move_text_relocations(object, image);
    add_table_relocations(object, image, &tables, &named);

    let oddity = |oddity| {
        let image = &*image;
        move |&address: &u64| (image.place(address), oddity)
    };
    let mut oddities: Vec<_> = plan.unknown.iter().map(oddity(Oddity::Undescribed)).collect();
    oddities.extend(at_a_distance.iter().map(oddity(Oddity::UnexplainedOffset)));
    oddities.extend(unused_labels.iter().map(oddity(Oddity::InteriorAddress)));
    if survey.is_large_model {
        oddities.extend(plan.pieces.iter().map(|piece| &piece.addresses.start).map(oddity(Oddity::LargeModel)));
    }
    image.oddities = oddities;
    image.stubs = survey.stubs;
    image.descriptor_calls = survey.descriptor_calls.into_iter().collect();
    Ok(())
}

fn sorted(addresses: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut addresses: Vec<u64> = addresses.collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

/// The executable sections, if they hold every known function. Otherwise the executable segments.
fn areas(file: &SharedObject, entries: &[u64]) -> Result<Vec<Area>> {
    let executable = || file.loads.iter().filter(|load| load.flags.contains(elf::PF_X));
    ensure!(
        executable().all(|load| !load.flags.contains(elf::PF_W)),
        "a segment is both writable and executable, and a domain cannot change or make code at run time"
    );
    let segments: Vec<Area> = executable().map(|load| (load.stored(), load.alignment)).collect();
    let size: u64 = segments.iter().map(|(range, _)| range.end - range.start).sum();
    limits::check_code_size(size)?;

    let table = file.sections();
    let code =
        table.iter().filter(|it| it.sh_flags(LE).contains(elf::SHF_ALLOC | elf::SHF_EXECINSTR) && it.sh_size(LE) != 0);
    let mut sections: Vec<Area> =
        code.map(|it| (it.sh_addr(LE)..it.sh_addr(LE).saturating_add(it.sh_size(LE)), it.sh_addralign(LE))).collect();
    sections.sort_unstable_by_key(|(range, _)| range.start);
    let is_mapped =
        |(range, _): &Area| area_at(&segments, range.start).is_some_and(|(segment, _)| range.end <= segment.end);
    let is_believable = !table.is_empty()
        && sections.iter().all(is_mapped)
        && sections.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start)
        && entries.iter().all(|&entry| area_at(&sections, entry).is_some() || area_at(&segments, entry).is_none());
    Ok(if is_believable { sections } else { segments })
}

/// The stored bytes that are neither code nor unwind tables, which hold the distance of every function.
fn data(file: &SharedObject, areas: &[Area], frames: &LinkedFrames) -> Vec<Range<u64>> {
    let index = file.unwind_index.iter().map(|it| it.addresses.clone());
    let others: Vec<_> =
        areas.iter().map(|area| area.0.clone()).chain(index).chain([frames.addresses.clone()]).collect();
    let stored: Vec<_> = file.loads.iter().map(|load| load.stored()).collect();
    spans(&stored, others).into_iter().filter(|span| !span.is_described).map(|span| span.addresses).collect()
}

fn area_at(areas: &[Area], address: u64) -> Option<&Area> {
    index_at(areas, address, |area| &area.0).map(|index| &areas[index])
}

/// `unwound` are the starts of the unwind entries, in order.
fn add_pieces<'data>(
    object: &mut Object<'data>,
    image: &mut Image,
    file: &SharedObject<'data>,
    areas: &[Area],
    unwound: &[u64],
    plan: &mut Plan,
) -> Result<()> {
    ensure!(plan.pieces.len() <= limits::SECTIONS, "more than {} functions", limits::SECTIONS);
    for index in 0..plan.pieces.len() {
        let span = plan.pieces[index].clone();
        let Range { start, end } = span.addresses;
        let most = area_at(areas, start).map_or(1, |&(_, alignment)| alignment).clamp(1, limits::ALIGNMENT);
        let starts = plan.functions_in(&span.addresses).iter().chain([&start]);
        let sh_addralign = starts.map(|start| 1 << (start | most).trailing_zeros()).max().unwrap_or(1);
        let section = object.add_section(Section {
            name: format!(".text.{start:#x}").into_bytes().into(),
            sh_addralign,
            data: match file.from(start)?.get(..(end - start) as usize) {
                Some(bytes) => bytes.into(),
                None => object[image.section].data[start as usize..end as usize].to_vec().into(),
            },
            ..Section::new(b"", elf::SHF_ALLOC | elf::SHF_EXECINSTR, Vec::new())
        });
        let (symbol, family) = (object.section_symbol(section), plan.family(index));
        image.pieces.push(Piece {
            addresses: span.addresses,
            section,
            symbol,
            family,
            is_described: span.is_described,
            has_unwind_entry: unwound.get(unwound.partition_point(|&it| it < start)).is_some_and(|&it| it < end),
        });
    }
    Ok(())
}

/// Code that is not position-independent has dynamic relocations among its instructions.
fn move_text_relocations(object: &mut Object, image: &Image) {
    for relocation in std::mem::take(&mut object[image.section].relocations) {
        let place = image.place(relocation.offset);
        let size = crate::elf::field_size(relocation.r_type).unwrap_or_default();
        let fits = place.offset as u64 + size <= object[place.section].data.len() as u64;
        let Place { section, offset } =
            if fits { place } else { Place { section: image.section, offset: relocation.offset as i64 } };
        object[section].relocations.push(Relocation { offset: offset as u64, ..relocation });
    }
}

fn add_table_relocations(object: &mut Object, image: &mut Image, tables: &tables::Tables, named: &[u64]) {
    let mut added = Vec::new();
    for (&start, cases) in tables {
        let end = start + cases.len() as u64 * 4;
        if !object[image.section].relocations_in(start.saturating_sub(7), end).is_empty() {
            continue;
        }
        let next = named.get(named.partition_point(|&it| it <= start)).map_or(end, |&it| it.min(end));
        image.tables.insert(Place { section: image.section, offset: start as i64 }, (next - start) as usize / 4);
        for (&case, distance) in cases.iter().zip((0..).step_by(4)) {
            // A label after the last instruction belongs to the piece before it.
            let past = u64::from(image.piece_at(case).is_none());
            let (symbol, addend) = image.name(case - past);
            let addend = addend + (past + distance) as i64;
            added.push(Relocation { offset: start + distance, r_type: elf::R_X86_64_PC32, symbol, addend });
        }
    }
    let relocations = &mut object[image.section].relocations;
    relocations.extend(added);
    relocations.sort_by_key(|it| it.offset);
}
