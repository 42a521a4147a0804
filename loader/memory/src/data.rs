//! A module's data in a domain.
//!
//! Most of it is mapped from the module's sealed file, so a domain has its own copy only of the pages that it writes.
//! These *file pages* keep that mapping for the domain's whole life, and only their protection changes. Discarding one
//! brings the file's bytes back, which is all that a reset needs.

use sfi_module::Error;

use crate::areas::page_end;
use crate::extents::Protection;
use crate::map::Map;
use crate::segments::whole_pages;

impl Map {
    /// Gives an empty heap area the module's data and a first break.
    pub fn load_data(&mut self, first_break: u32) -> Result<(), Error> {
        let module = self.module.clone();
        let mut plan = Vec::new();
        for segment in module.image().data() {
            let (whole, _) = whole_pages(segment);
            let shared = if self.file_parts(&whole).next().is_some() { whole.len() } else { 0 };
            let protection = match segment.is_writable {
                true => Protection::Write,
                false if shared == segment.bytes.len() => Protection::Constant,
                false => Protection::Read,
            };
            let pages = segment.offset..page_end(segment.offset + segment.memory_size);
            plan.push((pages, protection, segment.offset + shared as u32, &segment.bytes[shared..]));
        }
        let counted = plan.iter().filter(|(_, protection, ..)| protection.is_counted());
        let size: usize = counted.map(|(pages, ..)| pages.len()).sum();
        if size as u64 > self.memory_limit {
            return Err(Error::invalid(format!("{}: its {size} bytes of data are over the memory limit", self.name)));
        }
        let failed = Error::system("map a domain");
        for (pages, protection, start, bytes) in plan {
            if !bytes.is_empty() {
                self.set_protection(pages.clone(), Some(Protection::Write)).map_err(&failed)?;
                self.space.populate(start..page_end(start + bytes.len() as u32));
                self.put(start, bytes)?;
            }
            if bytes.is_empty() || protection != Protection::Write {
                self.set_protection(pages, Some(protection)).map_err(&failed)?;
            }
        }
        self.break_span = first_break..first_break;
        Ok(())
    }
}
