//! A module's fixed pages: its read-only data, gates and code, and the target map.
//!
//! Domains share them through a sealed file, which is made again from the verified image if the host closes it.
//! Where there can be no such file, as under a low `RLIMIT_FSIZE`, each domain gets a copy.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::SealFlags;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use sfi_module::{Error, LoadedModule, MOST_ZEROS};
use sfi_os::descriptor::{Descriptor, Renewable, check_file_size, memory_file};
use sfi_os::sync::cancellation;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{CODE_LIMIT, IMAGE_START, MAP_DISTANCE};

use crate::areas::{MAP_START, page_end};
use crate::extents::Protection;
use crate::space::{Space, without_a_hole};

/// `returns.rs` says when a domain has which.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    WithReturns,
    WithoutReturns,
}

impl Form {
    fn bytes(self, image: &VerifiedImage) -> Cow<'_, [u8]> {
        match self {
            Self::WithReturns => image.code().bytes.into(),
            Self::WithoutReturns => image.code_without_returns().into(),
        }
    }
}

/// Makes a file in place of the sealed one, has the function fill it, and leaves nothing that can write it.
pub type MakeFile = fn(&VerifiedImage, &dyn Fn(&File) -> io::Result<()>) -> io::Result<File>;

/// What all of a module's domains map.
pub struct Code {
    gates: Vec<u8>,
    /// Only under a profiler, which cannot read symbols from a sealed file.
    make_file: Option<MakeFile>,
    /// For each form: the image up to the end of the code, spaced as in a domain, and then the target map for it.
    files: [Renewable; 2],
}

/// The pages of a domain that come from the file, in the file's order.
fn ranges(image: &VerifiedImage) -> [Range<u32>; 2] {
    let (code_end, data) = (image.code().offset + image.code().memory_size, image.data());
    // The target map covers the data from the module's file too, where the kept bytes of code go if they hold
    // pointers. More would let a module allocate memory by reading it.
    let covered_end = (data.offset.min(code_end + MOST_ZEROS) + data.bytes.len() as u32).min(CODE_LIMIT);
    [IMAGE_START..code_end, MAP_START..page_end(covered_end) - MAP_DISTANCE]
}

/// Nothing is readable from here up to the image.
pub(crate) fn target_map_end(image: &VerifiedImage) -> u32 {
    let [_, target_map] = ranges(image);
    target_map.end
}

impl Code {
    pub fn new(image: &VerifiedImage, gates: Vec<u8>, make_file: Option<MakeFile>) -> Result<Self, Error> {
        let code = Self { gates, make_file, files: Default::default() };
        match code.file(image, Form::WithReturns) {
            Err(error) if make_file.is_some() => Err(Error::system("store the module's code for perf")(error)),
            _ => Ok(code),
        }
    }

    /// By their offsets in a domain. All else is zeros.
    fn contents<'a>(&'a self, image: &'a VerifiedImage, code: &'a [u8]) -> [(u32, &'a [u8]); 4] {
        [
            (image.read_only().offset, image.read_only().bytes),
            (image.gate_area(), &self.gates),
            (image.code().offset, code),
            (image.gate_area() - MAP_DISTANCE, image.target_map()),
        ]
    }

    /// Nothing can write it. It is sparse: only pages that hold something take memory.
    fn file(&self, image: &VerifiedImage, form: Form) -> io::Result<Arc<Descriptor>> {
        self.files[form as usize].get_or_open(|| {
            let _cancellation = cancellation::postpone();
            let [first, second] = ranges(image);
            let size = (first.len() + second.len()) as u64;
            let position =
                |offset| offset - if first.contains(&offset) { first.start } else { second.start - first.len() as u32 };
            let fill = |file: &File| {
                let code = form.bytes(image);
                let mut contents = self.contents(image, &code).into_iter();
                contents.try_for_each(|(offset, bytes)| file.write_all_at(bytes, position(offset).into()))
            };
            let file = if let Some(make_file) = self.make_file {
                check_file_size(size)?;
                make_file(image, &|file| file.set_len(size).and_then(|()| fill(file)))?
            } else {
                let file = memory_file("sfi-module", size)?;
                fill(&file)?;
                let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
                rustix::fs::fcntl_add_seals(&file, seals)?;
                file
            };
            Ok(Descriptor::new(file.into())?)
        })
    }

    /// Gives a new domain the module's pages. All but the lazy code is executable. After a failure the space must be dropped.
    pub(crate) fn map(&self, space: &Space, module: &LoadedModule) -> Result<(), Error> {
        let (image, failed) = (module.image(), Error::system("map a domain"));
        let ([first, second], eager) = (ranges(image), image.gate_area()..module.lazy_code().start);
        match self.file(image, Form::WithReturns) {
            Ok(file) => {
                // Past the map's last page, the second runs off the end of the file and faults.
                let parts = [(first.clone(), 0), (second.start..IMAGE_START, first.len() as u32)];
                map_file(space, &parts, MprotectFlags::READ, &file).map_err(&failed)?;
                self.set_executable(space, module, Form::WithReturns, eager, true).map_err(failed)
            }
            Err(reason) => {
                copy(space, &[first, second], &self.contents(image, image.code().bytes)).map_err(&failed)?;
                self.set_executable(space, module, Form::WithReturns, eager, true).map_err(|errno| match errno {
                    Errno::ACCESS => {
                        Error::system("store the module's code, which needs a file in this process")(reason)
                    }
                    _ => failed(errno),
                })
            }
        }
    }

    /// Puts another form of the code in place of a domain's. After a failure no page may be made executable.
    pub(crate) fn replace(
        &self,
        space: &Space,
        module: &LoadedModule,
        form: Form,
        is_lazy_executable: bool,
    ) -> Result<(), Error> {
        let (image, pages) = (module.image(), module.code());
        let end = if is_lazy_executable { pages.end } else { module.lazy_code().start };
        match self.file(image, form) {
            Ok(file) => map_file(space, &[(pages.clone(), pages.start - IMAGE_START)], MprotectFlags::READ, &file),
            Err(_) => copy(space, std::slice::from_ref(&pages), &[(pages.start, &form.bytes(image))]),
        }
        .and_then(|()| self.set_executable(space, module, form, pages.start..end, true))
        .map_err(Error::system("replace a domain's code"))
    }

    /// For some of the module's code and gates. It is safe in a handler whose signal interrupted the module.
    pub(crate) fn set_executable(
        &self,
        space: &Space,
        module: &LoadedModule,
        form: Form,
        pages: Range<u32>,
        executable: bool,
    ) -> Result<(), Errno> {
        let mut flags = MprotectFlags::READ;
        flags.set(MprotectFlags::EXEC, executable);
        match space.protect(pages.clone(), flags) {
            // Where the process denies write-execute, only a new mapping of a file can be executable.
            Err(Errno::ACCESS | Errno::PERM) if executable => {
                let file = self.file(module.image(), form).map_err(|_| Errno::ACCESS)?;
                map_file(space, &[(pages.clone(), pages.start - IMAGE_START)], flags, &file)
            }
            outcome => outcome,
        }
    }
}

/// Maps some pages from each offset of the module's file, never for writing.
fn map_file(space: &Space, parts: &[(Range<u32>, u32)], access: MprotectFlags, file: &Descriptor) -> Result<(), Errno> {
    let (access, flags) = (ProtFlags::from_bits_retain(access.bits()), MapFlags::PRIVATE | MapFlags::FIXED);
    let number = file.get()?;
    let outcome = parts.iter().try_for_each(|(pages, offset)| {
        let (at, length) = (space.pointer(pages.start).cast(), pages.len());
        // SAFETY: the pages are the domain's, and are unused or hold code that no thread is running or that stays the same.
        without_a_hole(at, length, unsafe { mm::mmap(at, length, access, flags, number, (*offset).into()) })
    });
    // Another thread may have closed it and opened another meanwhile. What is ours afterwards was ours throughout.
    if let Err(errno) = file.get() {
        for (pages, _) in parts {
            space.reserve_again(pages.clone()).unwrap_or_else(|_| std::process::abort());
        }
        return Err(errno);
    }
    outcome
}

/// Makes pages that nothing is using read-only, with these bytes at these offsets in them.
fn copy(space: &Space, ranges: &[Range<u32>], contents: &[(u32, &[u8])]) -> Result<(), Errno> {
    let protect = |access: Protection| ranges.iter().try_for_each(|pages| space.protect(pages.clone(), access.flags()));
    protect(Protection::Write)?;
    for &(offset, bytes) in contents {
        assert!(
            ranges.iter().any(|pages| pages.start <= offset && offset as usize + bytes.len() <= pages.end as usize)
        );
        // SAFETY: they lie in pages of the domain that are writable, and nothing refers to those.
        unsafe { space.pointer(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
    protect(Protection::Read)
}
