//! The counters in an instrumented module, and the files that a host makes of them. `docs/format.md` has the layout.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::blocks::{TARGETS, counters_of};
use super::functions::Functions;

const MAGIC: &[u8; 8] = b"SFIPROF\n";
const VERSION: u32 = 1;
/// Each can cost a pass over the rest of the file, so reading stops after this many.
const MOST_DAMAGED_RUNS: usize = 64;

/// The magic number, the version with a checksum, and the size.
pub const HEADER_WORDS: usize = 3;
/// A function's key, its address with its size, and how many counters follow.
pub const FUNCTION_WORDS: usize = 3;

/// The sum of several runs.
#[derive(Default)]
pub struct Profile {
    runs: Vec<Vec<Record>>,
}

struct Record {
    key: u64,
    /// In the instrumented module.
    code: std::ops::Range<u64>,
    counters: Vec<u64>,
}

/// How often a block ran, and where it went.
#[derive(Clone, Default)]
pub struct Counts {
    pub runs: f64,
    /// For a conditional branch.
    pub not_taken: f64,
    /// For an indirect one, the commonest first.
    pub targets: Vec<(u64, f64)>,
}

/// The counters as a module starts with them.
pub fn blank(functions: &Functions) -> Vec<u8> {
    let mut words = vec![u64::from_le_bytes(*MAGIC), VERSION.into(), 0];
    for function in &functions.all {
        let count: usize = function.blocks.iter().map(counters_of).sum();
        words.extend([
            function.key,
            (function.code.end - function.code.start) << 32 | function.code.start,
            count as u64,
        ]);
        words.resize(words.len() + count, 0);
    }
    words[HEADER_WORDS - 1] = size_of_val(&words[..]) as u64;
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

impl Profile {
    /// Adds each whole run in a file. Returns a warning if the file holds anything else.
    pub fn add_file(&mut self, path: &Path, mut bytes: &[u8]) -> Option<String> {
        let before = self.runs.len();
        let mut causes = Vec::new();
        if bytes.is_empty() {
            causes.push(anyhow!("no run was saved in it"));
        }
        while !bytes.is_empty() && causes.len() < MOST_DAMAGED_RUNS {
            let after_first_byte = &bytes[1..];
            match take_run(&mut bytes) {
                Ok(run) => self.runs.push(run),
                // A process that is killed as it saves leaves half a run, and later ones add theirs behind it.
                Err(cause) => {
                    causes.push(cause);
                    let next = after_first_byte.windows(MAGIC.len()).position(|it| it == MAGIC);
                    bytes = next.map_or(&[], |start| &after_first_byte[start..]);
                }
            }
        }
        let effect = match self.runs.len() - before {
            0 => "it is ignored".into(),
            1 => "only 1 run of it is used".into(),
            count => format!("only {count} runs of it are used"),
        };
        Some(format!("{}: {}, so {effect} and the module may be slower", path.display(), causes.first()?))
    }

    /// For each function that ran, the counts of each block. Also a warning, if the profile is of other code.
    pub(super) fn counts_for(&self, functions: &Functions) -> (Vec<Vec<Counts>>, Option<String>) {
        let by_key: HashMap<u64, usize> = functions.all.iter().zip(0..).map(|(it, id)| (it.key, id)).collect();
        let function_of = |record: &Record| {
            let fits =
                |&id: &usize| functions.all[id].blocks.iter().map(counters_of).sum::<usize>() == record.counters.len();
            by_key.get(&record.key).copied().filter(fits)
        };
        let mut counts: Vec<Vec<Counts>> = vec![Vec::new(); functions.all.len()];
        let mut is_stale: HashMap<u64, bool> = HashMap::new();
        for run in &self.runs {
            // From an offset in the instrumented module's domain to an address in this one.
            let moved = |offset: u64| {
                let address = offset.checked_sub(sfi_verifier::layout::IMAGE_START.into())?;
                let record = run[..run.partition_point(|it| it.code.start <= address)].last()?;
                let function = &functions.all[function_of(record).filter(|_| record.code.contains(&address))?];
                Some(function.code.start + (address - record.code.start)).filter(|&it| function.block_at(it).is_some())
            };
            for record in run {
                let id = function_of(record);
                is_stale.insert(record.key, id.is_none());
                let Some(id) = id else { continue };
                let (blocks, mut rest) = (&functions.all[id].blocks, &record.counters[..]);
                counts[id].resize(blocks.len(), Counts::default());
                for (block, counts) in blocks.iter().zip(&mut counts[id]) {
                    counts.add(rest.split_off(..counters_of(block)).unwrap_or_default(), moved);
                }
            }
        }
        let stale = is_stale.values().filter(|&&is_stale| is_stale).count();
        let warning = if stale != 0 {
            Some(format!(
                "the profile is stale: {stale} of its {} functions have changed or gone, and may be slower until it is made again",
                is_stale.len()
            ))
        } else {
            (is_stale.is_empty() && !self.runs.is_empty()).then(|| "the profile is empty: no code ran".into())
        };
        (counts, warning)
    }
}

impl Counts {
    fn add(&mut self, counters: &[u64], moved: impl Fn(u64) -> Option<u64>) {
        let [runs, rest @ ..] = counters else { return };
        self.runs += *runs as f64;
        // Threads may lose each other's counts.
        if let [not_taken] = rest {
            self.not_taken += *not_taken.min(runs) as f64;
        }
        let targets = rest.as_chunks::<2>().0;
        // A target that found no room took one from each count, and was not counted itself.
        let lost = targets.iter().fold(*runs, |left, [_, count]| left.saturating_sub(*count)) / (TARGETS as u64 + 1);
        for &[target, count] in targets.iter().filter(|[_, count]| *count != 0) {
            let Some(target) = moved(target) else { continue };
            let count = count.saturating_add(lost / 2).min(*runs) as f64;
            match self.targets.iter_mut().find(|(known, _)| *known == target) {
                Some((_, sum)) => *sum += count,
                None => self.targets.push((target, count)),
            }
        }
        self.targets.sort_by(|one, other| other.1.total_cmp(&one.1).then(one.0.cmp(&other.0)));
    }
}

fn take_run(bytes: &mut &[u8]) -> Result<Vec<Record>> {
    ensure!(bytes.starts_with(MAGIC), "it is not a profile");
    let words = |bytes: &[u8]| -> Vec<u64> { bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect() };
    let header = words(bytes.get(..HEADER_WORDS * 8).context("it is cut short")?);
    let (version, checksum, size) = (header[1] as u32, (header[1] >> 32) as u32, header[2]);
    ensure!(version == VERSION, "it has version {version}, and this release reads version {VERSION}");
    let run = bytes.split_off(..size as usize).context("it is cut short")?;
    let body = run.get(HEADER_WORDS * 8..).filter(|body| crc32fast::hash(body) == checksum).context("it is damaged")?;

    let (words, mut records) = (words(body), Vec::new());
    let mut rest = &words[..];
    while let Some(&[key, place, count]) = rest.split_off(..FUNCTION_WORDS) {
        let counters = rest.split_off(..count as usize).context("it is damaged")?.to_vec();
        let start = place & u64::from(u32::MAX);
        records.push(Record { key, code: start..start + (place >> 32), counters });
    }
    ensure!(rest.is_empty(), "it is damaged");
    records.sort_by_key(|record| record.code.start);
    Ok(records)
}
