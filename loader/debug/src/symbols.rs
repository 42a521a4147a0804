//! Names for addresses.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use object::read::elf::{ElfFile64, FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, SectionIndex, elf};
use rustix::time::{ClockId, clock_gettime};
use sfi_module::LoadedModule;
use sfi_verifier::escape;

/// No name is read, or shown, past this many bytes.
pub const LONGEST_NAME: usize = 1024;
/// The processor time that one C++ name may take. A real one takes well under a millisecond.
const PARSING_TIME: Duration = Duration::from_millis(10);
const COLD: &[u8] = b"__sfi_cold";
const MISSED_JUMP: &[u8] = b"__sfi_miss_jump_";
const TRANSLATE: &[u8] = b"__sfi_translate";

struct Symbol {
    address: u64,
    /// Where the name starts in the file.
    name: usize,
}

/// A module's code symbols, in order of address.
#[derive(Default)]
pub struct Symbols(Vec<Symbol>);

impl Symbols {
    pub fn of(module: &LoadedModule) -> Arc<Self> {
        module.attachments().get_or_make(|| Self::read(module.image().bytes()).unwrap_or_default())
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let file = ElfFile64::<LE>::parse(bytes).ok()?;
        let table = file.elf_symbol_table();
        let strings: SectionIndex = table.string_section();
        let (names, _) = file.section_by_index(strings).ok()?.file_range()?;
        let mut ranked: Vec<_> = (table.iter())
            .filter(|symbol| {
                [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE].contains(&symbol.st_type())
                    && !symbol.is_undefined(LE)
                    && symbol.st_name(LE) != 0
            })
            .filter_map(|symbol| {
                let name = usize::try_from(names).ok()?.checked_add(symbol.st_name(LE) as usize)?;
                let text = bytes.get(name..)?;
                // Of several names for an address, prefer the one that the programmer wrote.
                let underscores = text.iter().take(4).take_while(|&&byte| byte == b'_').count();
                let rank = (!text.starts_with(COLD), symbol.st_type() == elf::STT_NOTYPE, underscores);
                Some((symbol.st_value(LE), rank, name))
            })
            .collect();
        ranked.sort_unstable();
        ranked.dedup_by_key(|symbol| symbol.0);
        let symbols = ranked.into_iter().map(|(address, _, name)| Symbol { address, name });
        Some(Self(symbols.collect()))
    }

    fn find<'a>(&self, module: &'a LoadedModule, address: u64) -> Option<(&'a [u8], u64)> {
        let after = self.0.partition_point(|symbol| symbol.address <= address);
        let symbol = &self.0[after.checked_sub(1)?];
        Some((name_at(module.image().bytes(), symbol.name)?, address - symbol.address))
    }

    /// Whether the address is in the out-of-line part of a guard.
    pub fn is_cold(&self, module: &LoadedModule, address: u64) -> bool {
        self.find(module, address).is_some_and(|(name, _)| name.starts_with(COLD))
    }

    /// Whether the address is in the routine that an indirect call's guard calls when its check fails.
    pub fn is_translation(&self, module: &LoadedModule, address: u64) -> bool {
        self.find(module, address).is_some_and(|(name, _)| name == TRANSLATE)
    }

    /// Whether the address is in a routine that an indirect jump's guard jumps to when its check fails.
    pub fn is_missed_jump(&self, module: &LoadedModule, address: u64) -> bool {
        self.find(module, address).is_some_and(|(name, _)| name.starts_with(MISSED_JUMP))
    }

    pub fn function(&self, module: &LoadedModule, address: u64) -> Option<(String, u64)> {
        let (name, offset) = self.find(module, address)?;
        Some((readable(name), offset))
    }
}

/// The symbol of any type that starts at or covers an address, and the offset in it.
pub fn covering(module: &LoadedModule, address: u64) -> Option<(String, u64)> {
    let bytes = module.image().bytes();
    let file = ElfFile64::<LE>::parse(bytes).ok()?;
    let table = file.elf_symbol_table();
    let (names, _) = file.section_by_index(table.string_section()).ok()?.file_range()?;
    let candidates = table.iter().filter_map(|symbol| {
        let offset = address.wrapping_sub(symbol.st_value(LE));
        let is_address = ![elf::STT_FILE, elf::STT_TLS].contains(&symbol.st_type()) && !symbol.is_undefined(LE);
        if !is_address || symbol.st_name(LE) == 0 || offset >= symbol.st_size(LE).max(1) {
            return None;
        }
        let name = (names as usize).checked_add(symbol.st_name(LE) as usize)?;
        Some((bytes.get(name..)?.starts_with(b"__sfi_"), offset, name))
    });
    let (_, offset, name) = candidates.min()?;
    Some((readable(name_at(bytes, name)?), offset))
}

/// The shared object whose image holds an address, and the offset in it.
pub fn library(module: &LoadedModule, address: u64) -> Option<(String, u64)> {
    let file = ElfFile64::<LE>::parse(module.image().bytes()).ok()?;
    let is_image = |section| name_of_section(&file, section).is_some_and(|name| name.starts_with(b".sfi.image"));
    let covering = file.symbols().filter(|it| address.wrapping_sub(it.address()) < it.size());
    let whole = covering.filter(|it| it.section_index().is_some_and(is_image)).max_by_key(ObjectSymbol::size)?;
    let name = whole.name_bytes().ok()?;
    Some((escape(&name[..name.len().min(LONGEST_NAME)]), address - whole.address()))
}

fn name_of_section<'a>(file: &ElfFile64<'a, LE>, section: SectionIndex) -> Option<&'a [u8]> {
    let (table, bytes) = (file.elf_section_table(), file.data());
    let names = table.iter().nth(file.elf_header().shstrndx(LE, bytes).ok()? as usize)?.data(LE, bytes).ok()?;
    name_at(names, table.section(section).ok()?.sh_name(LE) as usize)
}

fn name_at(bytes: &[u8], start: usize) -> Option<&[u8]> {
    let text = bytes.get(start..)?;
    text[..text.len().min(LONGEST_NAME)].split(|&byte| byte == 0).next()
}

pub fn readable(name: &[u8]) -> String {
    demangle(name).map_or_else(|| escape(name), escape)
}

/// Refuses to grow past the limit: a short mangled name can stand for an enormous one.
#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > LONGEST_NAME {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

/// The parser backtracks and cannot be stopped, and each few bytes of a hostile name double its time.
/// So it gets ever longer prefixes, and the name stays mangled once those take too long.
fn parse_in_time(name: &[u8]) -> Option<cpp_demangle::Symbol<&[u8]>> {
    let limit = cpp_demangle::ParseOptions::default().recursion_limit(48);
    let parse = |length| cpp_demangle::Symbol::new_with_options(&name[..length], &limit).ok();
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).ok();
    let deadline = now()? + PARSING_TIME;
    for length in (0..name.len()).step_by(2) {
        parse(length);
        if now()? > deadline {
            return None;
        }
    }
    parse(name.len())
}

fn demangle(name: &[u8]) -> Option<String> {
    let mut text = Bounded::default();
    if let Ok(rust) = rustc_demangle::try_demangle(str::from_utf8(name).ok()?) {
        write!(text, "{rust:#}").ok()?;
    } else if name.starts_with(b"_Z") {
        let symbol = parse_in_time(name)?;
        let options = cpp_demangle::DemangleOptions::default().recursion_limit(48);
        symbol.structured_demangle(&mut text, &options).ok()?;
    } else {
        return None;
    }
    Some(text.0)
}
