//! Finds the tables of distances to code, whose relocations the linker has used up.
//!
//! A jump table gets them back. If no jump is then seen to use it, its cases are kept, and the
//! relocations yield the bytes that were there. The same goes for entries that the jump is not seen to
//! reach. So a wrong guess costs only speed.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::pieces::{Plan, Start};
use super::survey::Survey;

/// In bytes, for one of structures. A larger array is much likelier to hold numbers.
const LARGEST_TABLE: u64 = 4096;

/// Each table's address, with its cases.
pub type Tables = BTreeMap<u64, Vec<u64>>;

/// `named` are all the addresses that anything refers to, in order.
pub fn jump_tables(memory: &[u8], plan: &mut Plan, survey: &Survey, named: &[u64]) -> Tables {
    let dispatching: HashSet<u32> = survey.dispatches.iter().filter_map(|&jump| plan.family_at(jump)).collect();
    // Each candidate, with a piece that takes its address.
    let mut users = BTreeMap::new();
    for &(from, start) in &survey.taken {
        if plan.piece_at(start).is_none()
            && let Some(user) = plan.piece_at(from)
            && dispatching.contains(&plan.family(user))
            && case(memory, plan, user, start, start).is_some()
        {
            users.insert(start, user);
        }
    }
    let mut tables = Tables::new();
    let mut end = memory.len() as u64;
    for (&start, &user) in users.iter().rev() {
        let mut cases = Vec::new();
        let mut has_own_case = false;
        for at in (start..end.saturating_sub(3)).step_by(4) {
            let Some((case, is_own)) = case(memory, plan, user, start, at) else { break };
            // Other data may start here. But code also points a little before an array, and so into a table.
            if !is_own && at != start && named.binary_search(&at).is_ok() {
                break;
            }
            has_own_case |= is_own;
            cases.push(case);
        }
        // Even one that is no table ends the walk of the one before, which keeps the time linear.
        end = start;
        if has_own_case {
            tables.insert(start, cases);
        }
    }
    for (start, cases) in &tables {
        for &case in cases {
            let piece = plan.piece_at(case).unwrap_or(users[start]);
            plan.relate(users[start], piece);
        }
    }
    tables
}

/// Where the word at `at` leads as an entry, if that could be a case, and whether it is in the user's family.
fn case(memory: &[u8], plan: &mut Plan, user: usize, table: u64, at: u64) -> Option<(u64, bool)> {
    let case = table.wrapping_add_signed(word(memory, at)?);
    // A case that cannot happen may be a label after the last instruction.
    let Some(piece) = plan.piece_at(case) else {
        return plan.piece_at(case.checked_sub(1)?).map(|_| (case, false));
    };
    let is_own = plan.family(piece) == plan.family(user);
    match plan.starts[case as usize] {
        Start::None => None,
        Start::Inner => is_own.then_some((case, true)),
        Start::Block => Some((case, is_own)),
    }
}

/// The functions that other tables reach, from the table's start or from each entry. A program gets
/// their original addresses that way, so it must get no other.
pub fn functions_at_a_distance(memory: &[u8], plan: &Plan, tables: &Tables, named: &[u64]) -> Vec<u64> {
    let mut functions = Vec::new();
    for is_from_entry in [false, true] {
        let mut walked = 0;
        for &start in named.iter().filter(|start| !tables.contains_key(start)) {
            for at in (start.max(walked)..u64::MAX).step_by(4) {
                let base = if is_from_entry { at } else { start };
                let target = word(memory, at).filter(|&it| it != 0).map(|it| base.wrapping_add_signed(it));
                let Some(function) = target.filter(|&it| plan.is_function(it)) else { break };
                functions.push(function);
                walked = at + 4;
            }
        }
    }
    functions
}

/// The functions that a word in a structure reaches, from itself or from the last address before it that anything names.
/// `wanted` are the functions whose address the program can get another way too, in order.
pub fn functions_in_structures(
    memory: &[u8],
    data: &[Range<u64>],
    tables: &Tables,
    named: &[u64],
    wanted: &[u64],
) -> Vec<u64> {
    let (Some(&lowest), Some(&highest)) = (wanted.first(), wanted.last()) else { return Vec::new() };
    let mut functions = Vec::new();
    for range in data {
        let mut starts = named[named.partition_point(|&it| it < range.start)..].iter().peekable();
        let (mut start, mut table_end) = (None, 0);
        for at in (range.start.next_multiple_of(4)..range.end).step_by(4) {
            while let Some(&next) = starts.next_if(|&&it| it <= at) {
                start = Some(next);
                table_end = table_end.max(tables.get(&next).map_or(0, |cases| next + cases.len() as u64 * 4));
            }
            let Some(distance) = word(memory, at).filter(|_| at >= table_end) else { continue };
            // The file's header is at zero, with the dynamic linker's tables after it.
            let Some(start) = start.filter(|&start| start != 0 && at - start < LARGEST_TABLE) else { continue };
            let targets = [at, start].map(|base| base.wrapping_add_signed(distance));
            let is_wanted = |it: &u64| (lowest..=highest).contains(it) && wanted.binary_search(it).is_ok();
            functions.extend(targets.into_iter().filter(is_wanted));
        }
    }
    functions
}

/// The pointers into the middle of a function that has no jump to use them. They may be meant for an array
/// further on, so they must keep their distance from it. A return address has a use without any jump.
pub fn unused_labels(plan: &mut Plan, survey: &Survey, pointers: impl Iterator<Item = u64>) -> Vec<u64> {
    let jumps = survey.dispatches.iter().chain(&survey.loaded_jumps);
    let jumping: HashSet<u32> = jumps.filter_map(|&jump| plan.family_at(jump)).collect();
    pointers
        .filter(|it| survey.return_addresses.binary_search(it).is_err())
        .filter(|&it| !plan.is_function(it) && plan.family_at(it).is_some_and(|it| !jumping.contains(&it)))
        .collect()
}

fn word(memory: &[u8], address: u64) -> Option<i64> {
    Some(i32::from_le_bytes(*memory.get(address as usize..)?.first_chunk()?).into())
}
