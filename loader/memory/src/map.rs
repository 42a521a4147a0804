//! The record of a domain's mappings, and its fixed part.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::mm::MprotectFlags;
use sfi_module::{Error, LoadedModule};
use sfi_os::sync::Mutex;
use sfi_verifier::layout::{BASE_SLOT, IMAGE_START, MAP_DISTANCE, PAGE_SIZE, STACK_TOP};

use crate::areas::{HEAP_END, MAP_START, STACK_BOTTOM, STACK_PAGES, page_end};
use crate::arenas::Paging;
use crate::code::{Code, Form};
use crate::extents::{Extents, Protection};
use crate::pinned::Pin;
use crate::region::Region;
use crate::return_mode::Returns;
use crate::space::{Part, Space};
use crate::{segments, space};

/// What the host chooses of a domain's memory.
pub struct MapOptions {
    /// For errors, already escaped.
    pub name: String,
    pub memory_limit: u64,
    pub mapping_limit: usize,
    pub at_address_zero: bool,
}

pub struct Window {
    pub(crate) region: Region,
    pub(crate) pages: Range<u32>,
    pub(crate) protection: Protection,
}

pub struct Map {
    pub(crate) space: Arc<Space>,
    /// The domain's own pages, which no window is among.
    pub(crate) extents: Extents,
    /// The pages of the data that are mapped from the module's file, in order. `data` describes them.
    pub(crate) file_pages: Vec<Part>,
    /// The pages that were filled from a file. Their protection here means nothing.
    pub(crate) file_copies: Extents,
    /// Likewise those that were mapped with `MAP_SHARED`, whose content Linux would never drop.
    pub(crate) shared_mappings: Extents,
    /// The sizes of the files that the domain keeps in memory, for as long as each is open.
    pub(crate) file_charges: Vec<Weak<AtomicU64>>,
    /// In order of offset.
    pub(crate) windows: Vec<Window>,
    pub(crate) paging: Paging,
    pub(crate) heap_area: Range<u32>,
    /// From the first break to the present one.
    pub(crate) break_span: Range<u32>,
    pub(crate) memory_limit: u64,
    pub(crate) mapping_limit: usize,
    pub(crate) pins: Mutex<Vec<Weak<Pin>>>,
    pub(crate) has_threads: bool,
    pub(crate) module: LoadedModule,
    code: Arc<Code>,
    pub(crate) name: String,
    pub(crate) returns: Returns,
    /// None after a change of form has failed, when the lazy pages may hold anything.
    code_form: Option<Form>,
    is_lazy_code_executable: AtomicBool,
    /// Outside these pages the heap area's mappings are the last snapshot's. It may be empty.
    pub(crate) rearranged: Range<u32>,
    /// The kernel's last refusal of something that was within the domain's limits.
    pub shortage: Option<Errno>,
}

impl Map {
    /// Maps the fixed part of a new domain.
    pub fn new(module: &LoadedModule, code: Arc<Code>, options: MapOptions) -> Result<Self, Error> {
        if space::read_implies_exec() {
            return Err(Error::invalid(
                "this process runs with READ_IMPLIES_EXEC, which would make a domain's data executable",
            ));
        }
        // Each segment may take one of the kernel's mappings for its bytes, and another for its zeros.
        let needed = module.image().data().count() + segments::shared_parts(module.image()).count();
        if needed > options.mapping_limit.max(1) {
            return Err(Error::invalid(format!("{}: its {needed} mappings are over the mapping limit", options.name)));
        }
        let space = match if options.at_address_zero { Space::reserve_at_zero() } else { Space::reserve() } {
            Err(Errno::EXIST) => {
                return Err(Error::invalid(
                    "address 0 is taken: by another domain, or by a host that is not position-independent",
                ));
            }
            space => space.map_err(Error::system("reserve a domain"))?,
        };
        let mut map = Self {
            space: Arc::new(space),
            extents: Extents::default(),
            file_pages: Vec::new(),
            file_copies: Extents::default(),
            shared_mappings: Extents::default(),
            file_charges: Vec::new(),
            heap_area: module.image().data_span().start..HEAP_END,
            break_span: 0..0,
            memory_limit: options.memory_limit,
            mapping_limit: options.mapping_limit,
            windows: Vec::new(),
            paging: Paging::default(),
            pins: Mutex::default(),
            has_threads: module.image().has_threads(),
            module: module.clone(),
            code,
            name: options.name,
            returns: Returns::at_start(module),
            code_form: Some(Form::WithReturns),
            is_lazy_code_executable: false.into(),
            rearranged: 0..0,
            shortage: None,
        };
        let failed = Error::system("map a domain");
        let space = map.space.clone();
        let image = IMAGE_START..module.code().end;
        map.code.map(&space, module)?;

        (space.protect(STACK_BOTTOM..MAP_START, Protection::Write.flags())).map_err(&failed)?;
        space.populate(STACK_TOP - PAGE_SIZE..MAP_START);
        map.extents.set(STACK_PAGES, Some(Protection::Write));
        space.set_base_page(map.returns.words()).map_err(&failed)?;
        (map.extents).set(BASE_SLOT..image.end - MAP_DISTANCE, Some(Protection::Read));
        (map.extents).set(image, Some(Protection::Read));
        map.unite_heap_area().map_err(&failed)?;
        map.map_file_pages().map_err(&failed)?;
        Ok(map)
    }

    /// Gives the code this form, unless it has it. No thread may be running it.
    pub(crate) fn set_code_form(&mut self, form: Form) -> Result<(), Error> {
        if self.code_form.take() != Some(form) {
            self.code.replace(&self.space, &self.module, form, self.is_lazy_code_executable.load(Relaxed))?;
        }
        self.code_form = Some(form);
        Ok(())
    }

    /// It is safe in a handler whose signal interrupted the module.
    pub(crate) fn set_lazy_code_executable(&self, executable: bool) -> Result<(), Errno> {
        let form = self.code_form.ok_or(Errno::ACCESS)?;
        self.code.set_executable(&self.space, &self.module, form, self.module.lazy_code(), executable)?;
        self.is_lazy_code_executable.store(executable, Relaxed);
        Ok(())
    }

    /// The kernel never joins mappings that were first written while apart, as each then has its own
    /// `anon_vma`. A module could so use up the process's mappings while staying under its own limit.
    /// A page that is written and then rejoins the empty heap area gives all of it one.
    fn unite_heap_area(&mut self) -> Result<(), Errno> {
        let page = self.heap_area.start..self.heap_area.start + PAGE_SIZE;
        self.space.protect(page.clone(), Protection::Write.flags())?;
        self.write_first_byte(page.start)?;
        self.space.protect(page, MprotectFlags::empty())
    }

    /// Of a page that is writable, though the record says that it is not mapped.
    fn write_first_byte(&mut self, start: u32) -> Result<(), Errno> {
        self.extents.set(start..start + PAGE_SIZE, Some(Protection::Write));
        let written = self.put(start, &[0]);
        self.extents.set(start..start + PAGE_SIZE, None);
        written.map_err(|_| Errno::FAULT)
    }

    /// Leaves them inaccessible. Each mapping is written once first, as the heap area was and for the same reason.
    fn map_file_pages(&mut self) -> Result<(), Errno> {
        let parts: Vec<Part> = segments::shared_parts(self.module.image()).collect();
        // Where there can be no file, the data is copied.
        let Some(Ok(file)) = (!parts.is_empty()).then(|| self.module.file()) else { return Ok(()) };
        self.space.map_file(&parts, Protection::Write.flags(), &file)?;
        parts.iter().try_for_each(|(pages, _)| self.write_first_byte(pages.start))?;
        self.file_pages = parts;
        let data = self.heap_area.start..self.data_end();
        self.space.protect(data.clone(), MprotectFlags::empty())?;
        self.space.discard(data)
    }

    /// The parts of a range that are mapped from the module's file.
    pub(crate) fn file_parts(&self, range: &Range<u32>) -> impl Iterator<Item = Part> {
        let first = self.file_pages.partition_point(|(pages, _)| pages.end <= range.start);
        let parts = self.file_pages[first..].iter().map(|(pages, offset)| {
            let start = pages.start.max(range.start);
            (start..pages.end.min(range.end), offset + (start - pages.start))
        });
        parts.take_while(|(pages, _)| !pages.is_empty())
    }

    /// Of the pages of the module's last segment.
    pub(crate) fn data_end(&self) -> u32 {
        page_end(self.module.image().data_span().end)
    }

    #[inline]
    pub fn address(&self, offset: u32) -> u64 {
        self.space.base() + u64::from(offset)
    }

    pub fn limit(&self) -> u64 {
        self.memory_limit
    }

    /// The parts of a range that no window covers.
    pub(crate) fn between_windows(&self, range: Range<u32>) -> Vec<Range<u32>> {
        let mut covered = Extents::default();
        self.windows.iter().for_each(|window| covered.set(window.pages.clone(), Some(Protection::Read)));
        covered.holes(range)
    }

    /// Zeroes the stack and empties the heap area, whatever the record says is there.
    pub fn wipe(&mut self) -> Result<(), Errno> {
        self.forget_arenas()?;
        self.space.discard(STACK_PAGES)?;
        self.empty(self.heap_area.clone())
    }

    /// For pages of the heap area, outside which the domain has made no mapping of its own.
    pub(crate) fn empty(&mut self, pages: Range<u32>) -> Result<(), Errno> {
        self.note_rearranged(&pages);
        self.extents.set(pages.clone(), None);
        self.file_copies = Extents::default();
        self.shared_mappings = Extents::default();
        self.file_charges.clear();
        for pages in self.between_windows(pages) {
            self.space.discard(pages.clone())?;
            self.space.protect(pages, MprotectFlags::empty())?;
        }
        Ok(())
    }

    pub(crate) fn note_rearranged(&mut self, pages: &Range<u32>) {
        let old = if self.rearranged.is_empty() { pages } else { &self.rearranged };
        self.rearranged = old.start.min(pages.start)..old.end.max(pages.end);
    }
}
