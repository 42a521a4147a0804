//! What a process has mapped.

use std::io;
use std::ops::Range;

/// Each range with its rights, such as `r-xp`. `process` is a folder of `/proc`.
pub fn of(process: &str) -> io::Result<Vec<(Range<u64>, String)>> {
    let address = |text| u64::from_str_radix(text, 16).map_err(io::Error::other);
    let text = std::fs::read_to_string(format!("/proc/{process}/maps"))?;
    let mut mappings = Vec::new();
    for line in text.lines() {
        if let Some((range, rest)) = line.split_once(' ')
            && let Some((start, end)) = range.split_once('-')
        {
            mappings.push((address(start)?..address(end)?, rest.chars().take(4).collect()));
        }
    }
    Ok(mappings)
}
