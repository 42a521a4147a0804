//! Gathers violations, then adds the symbols and disassembly that help a reader.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};

use crate::layout::IMAGE_START;
use crate::limits::{MAX_QUOTED_NAME, MAX_VIOLATIONS};
use crate::{Rejection, Rule, Segment, Violation, escape};

#[derive(Default)]
pub(crate) struct Report {
    violations: Vec<Violation>,
}

impl Report {
    #[cold]
    fn add(&mut self, rule: Rule, address: Option<u64>, message: &str) {
        if !self.is_full() {
            let message = message.to_owned();
            self.violations.push(Violation { rule, message, address, symbol: None, disassembly: None });
        }
    }

    /// Records a fault of the file's structure.
    pub fn file(&mut self, rule: Rule, message: &str) {
        self.add(rule, None, message);
    }

    /// Records a fault of the file's structure unless `holds`.
    pub fn require(&mut self, holds: bool, rule: Rule, message: &str) {
        if !holds {
            self.file(rule, message);
        }
    }

    /// Records a fault unless `count` is within `limit`, and says whether it is.
    pub fn within(&mut self, count: usize, limit: usize, things: &str) -> bool {
        if count > limit {
            self.file(Rule::Limit, &format!("more than {limit} {things}"));
        }
        count <= limit
    }

    /// Records a fault of the instruction at a domain offset.
    pub fn instruction(&mut self, rule: Rule, offset: u64, message: &str) {
        self.add(rule, Some(offset - u64::from(IMAGE_START)), message);
    }

    pub fn is_clean(&self) -> bool {
        self.violations.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.violations.len() >= MAX_VIOLATIONS
    }

    pub fn into_rejection(self) -> Rejection {
        Rejection::Violations(self.violations)
    }

    /// Each symbol is an address and a name.
    pub fn describe_instructions<'a>(&mut self, code: Segment<'_>, symbols: impl Iterator<Item = (u64, &'a [u8])>) {
        self.violations.sort_by_key(|violation| violation.address);
        let first = self.violations.partition_point(|violation| violation.address.is_none());
        let violations = &mut self.violations[first..];
        let addresses: Vec<u64> = violations.iter().filter_map(|v| v.address).collect();

        // Each symbol competes only for the first violation at or after it.
        let mut nearest = vec![None; addresses.len()];
        for (start, name) in symbols {
            if let Some(best) = nearest.get_mut(addresses.partition_point(|&a| a < start))
                && best.is_none_or(|(best_start, _)| start >= best_start)
            {
                *best = Some((start, name));
            }
        }

        let mut formatter = formatter();
        let mut symbol = None;
        for ((violation, address), nearest) in violations.iter_mut().zip(addresses).zip(nearest) {
            symbol = nearest.or(symbol);
            violation.symbol = symbol.map(|(start, name)| format!("{}+{:#x}", quote(name), address - start));
            let position = address + u64::from(IMAGE_START) - u64::from(code.offset);
            let bytes = &code.bytes[position as usize..];
            let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
            formatter.format(&instruction, violation.disassembly.insert(String::new()));
        }
    }
}

/// The start of a name, up to any zero byte, fit to print.
pub(crate) fn quote(name: &[u8]) -> String {
    let start = name.iter().copied().take(MAX_QUOTED_NAME);
    escape(start.take_while(|&byte| byte != 0).collect::<Vec<u8>>())
}

fn formatter() -> GasFormatter {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_rip_relative_addresses(true);
    options.set_show_useless_prefixes(true);
    formatter
}
