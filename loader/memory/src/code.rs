//! A module's fixed pages: its read-only data, gates and code, and the target map.
//!
//! Domains share them through a sealed file, which is made again from the verified image if the host closes it.
//! A large module is in a sealed file already, and its read-only data and code are mapped from there.
//! Where there can be no such file, as under a low `RLIMIT_FSIZE`, each domain gets a copy.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::MprotectFlags;
use sfi_module::{Error, LoadedModule, MOST_ZEROS};
use sfi_os::descriptor::{Descriptor, Renewable, check_file_size};
use sfi_os::sealed;
use sfi_os::sync::cancellation;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{CODE_LIMIT, IMAGE_START, MAP_DISTANCE};

use crate::areas::{MAP_START, page_end};
use crate::extents::Protection;
use crate::segments;
use crate::space::{Part, Space};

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
    /// The second has only its code.
    files: [Renewable; 2],
}

/// The files that one form is mapped from.
struct Source {
    spaced: Arc<Descriptor>,
    /// The module's own file, and the parts that the other lacks.
    module: Option<(Arc<Descriptor>, [Part; 2])>,
}

/// The pages of a domain that the spaced file stands for, in the file's order.
fn ranges(image: &VerifiedImage) -> [Range<u32>; 2] {
    // Reading a hole in the file takes memory, so the map's zeros are anonymous if there are many.
    let most = image.code().offset + image.code().memory_size + MOST_ZEROS - MAP_DISTANCE;
    [IMAGE_START..image.code().offset + image.code().memory_size, MAP_START..target_map_end(image).min(most)]
}

/// Nothing is readable from here up to the image.
pub(crate) fn target_map_end(image: &VerifiedImage) -> u32 {
    // The target map covers the data from the module's file too, since the original bytes of code may be there.
    let stored = image.data().filter(|data| !data.bytes.is_empty() && data.offset < CODE_LIMIT);
    let end = stored
        .last()
        .map_or(image.code().offset + image.code().memory_size, |data| data.offset + data.bytes.len() as u32);
    page_end(end.min(CODE_LIMIT)) - MAP_DISTANCE
}

impl Code {
    pub fn new(module: &LoadedModule, gates: Vec<u8>, make_file: Option<MakeFile>) -> Result<Self, Error> {
        let code = Self { gates, make_file, files: Default::default() };
        if segments::shared_parts(module.image()).next().is_some() {
            // Without it, each domain copies the data.
            let _ = module.file();
        }
        match code.source(module, Form::WithReturns) {
            Err(error) if make_file.is_some() => Err(Error::system("store the module's code for perf")(error)),
            _ => Ok(code),
        }
    }

    /// Gives `put` the bytes by their offsets in a domain, less the first `skipped` of the read-only data and of the
    /// code. All else is zeros.
    fn contents<E>(
        &self,
        image: &VerifiedImage,
        form: Form,
        skipped: [usize; 2],
        mut put: impl FnMut(u32, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        put(image.code().offset + skipped[1] as u32, &form.bytes(image)[skipped[1]..])?;
        if form == Form::WithoutReturns {
            return Ok(());
        }
        put(image.read_only().offset + skipped[0] as u32, &image.read_only().bytes[skipped[0]..])?;
        put(image.gate_area(), &self.gates)?;
        let mut offset = image.gate_area() - MAP_DISTANCE;
        image.target_map().try_for_each(|chunk| put(offset, &chunk).map(|()| offset += chunk.len() as u32))
    }

    /// Nothing can write the files. The spaced one is sparse: only pages that hold something take memory.
    fn source(&self, module: &LoadedModule, form: Form) -> io::Result<Source> {
        let image = module.image();
        let uses_module = module.is_in_file() && form == Form::WithReturns && self.make_file.is_none();
        let parts = uses_module.then(|| [image.read_only(), image.code()].map(segments::whole_pages));
        let spaced = self.files[form as usize].get_or_open(|| {
            let _cancellation = cancellation::postpone();
            let [first, second] = ranges(image);
            let size = (first.len() + second.len()) as u64;
            let position =
                |offset| offset - if offset >= first.start { first.start } else { second.start - first.len() as u32 };
            let skipped = parts.clone().map_or([0; 2], |parts| parts.map(|(pages, _)| pages.len()));
            let fill = |file: &File| {
                self.contents(image, form, skipped, |offset, bytes| file.write_all_at(bytes, position(offset).into()))
            };
            let Some(make_file) = self.make_file else { return sealed::file("sfi-module", size, fill) };
            check_file_size(size)?;
            Ok(Descriptor::new(make_file(image, &|file| file.set_len(size).and_then(|()| fill(file)))?.into())?)
        })?;
        Ok(Source { spaced, module: parts.map(|parts| module.file().map(|file| (file, parts))).transpose()? })
    }

    /// Gives a new domain the module's pages. All but the lazy code is executable. After a failure the space must be dropped.
    pub(crate) fn map(&self, space: &Space, module: &LoadedModule) -> Result<(), Error> {
        let (image, failed) = (module.image(), Error::system("map a domain"));
        let ([first, second], eager) = (ranges(image), image.gate_area()..module.lazy_code().start);
        let zeros = second.end..target_map_end(image);
        if !zeros.is_empty() {
            space.protect(zeros.clone(), MprotectFlags::READ).map_err(&failed)?;
        }
        match self.source(module, Form::WithReturns) {
            Ok(source) => {
                // Past the map's last page, the mapping runs off the end of the file and faults. That saves one.
                let target_map = second.start..if zeros.is_empty() { IMAGE_START } else { second.end };
                source
                    .map(space, first.clone(), Some((target_map, first.len() as u32)), MprotectFlags::READ)
                    .map_err(&failed)?;
                self.set_executable(space, module, Form::WithReturns, eager, true).map_err(failed)
            }
            Err(reason) => {
                self.copy(space, image, Form::WithReturns, &[first, second]).map_err(&failed)?;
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
        match self.source(module, form) {
            Ok(source) => source.map(space, pages.clone(), None, MprotectFlags::READ),
            Err(_) => self.copy(space, image, form, std::slice::from_ref(&pages)),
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
                self.source(module, form).map_err(|_| Errno::ACCESS)?.map(space, pages, None, flags)
            }
            outcome => outcome,
        }
    }

    /// Makes pages that nothing is using read-only, with those of the contents that belong in them.
    fn copy(&self, space: &Space, image: &VerifiedImage, form: Form, ranges: &[Range<u32>]) -> Result<(), Errno> {
        let protect =
            |access: Protection| ranges.iter().try_for_each(|pages| space.protect(pages.clone(), access.flags()));
        protect(Protection::Write)?;
        let Ok(()) = self.contents(image, form, [0; 2], |offset, bytes| {
            if let Some(pages) = ranges.iter().find(|pages| pages.contains(&offset)) {
                assert!(offset as usize + bytes.len() <= pages.end as usize);
                // SAFETY: they lie in pages of the domain that are writable, and nothing refers to those.
                unsafe { space.pointer(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            }
            Ok::<_, Infallible>(())
        });
        protect(Protection::Read)
    }
}

impl Source {
    /// Maps some pages of the image, and any other part of the spaced file. No page gets the hole that the spaced file
    /// has in place of the module's own, even for a moment, as zeros are not verified code.
    fn map(&self, space: &Space, pages: Range<u32>, other: Option<Part>, access: MprotectFlags) -> Result<(), Errno> {
        let (mut spaced, mut next) = (Vec::from_iter(other), pages.start);
        if let Some((file, parts)) = &self.module {
            for (whole, offset) in parts {
                let part = whole.start.max(pages.start)..whole.end.min(pages.end);
                if !part.is_empty() {
                    space.map_file(&[(part.clone(), offset + (part.start - whole.start))], access, file)?;
                    spaced.push((next..part.start, next - IMAGE_START));
                    next = part.end;
                }
            }
        }
        spaced.push((next..pages.end, next - IMAGE_START));
        spaced.retain(|(pages, _)| !pages.is_empty());
        space.map_file(&spaced, access, &self.spaced)
    }
}
