//! Completes the functions of the C library that count on something that a domain lacks.
//!
//! | file | what it stands in for |
//! |---|---|
//! | `gconv.rs`, `gconv.c` | the shared objects that `iconv` and locales load, and the list of them |
//! | `categories.c` | the parts of a locale that a static link leaves out |
//! | `accounts.c` | `/etc/passwd` and `/etc/group` |
//! | `main_stack.c` | `/proc/self/maps` |
//! | `processor.c` | the dynamic linker's early look at the processor, in an old glibc |
//! | `weak_threads.c` | the dynamic linker's binding of weak references to thread functions |
//!
//! For most, only the linker's output shows whether a module reaches such a function. One that does is linked again
//! with the supplement, so the others pay nothing.

mod gconv;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use memchr::memmem;
use object::{Object, ObjectSymbol};
use sfi_verifier::layout::STACK_TOP;

use super::cache::Cache;
use super::compile::{IRELATIVE, cached_object};
use super::image::Image;
use super::linker::{Linker, Operand};
use super::{Request, Unit};
use crate::read::input::File;
use gconv::Converters;

const ICONV_OPEN: &str = "iconv_open";
/// `setlocale` and `newlocale` both call it.
const FIND_LOCALE: &str = "_nl_find_locale";
const GETATTR: &str = "pthread_getattr_np";
/// Every module has it with a glibc before 2.34.
const OLD_START: &str = "__libc_csu_init";
/// gcc's runtimes test a weak reference to it, to learn whether there are threads.
const THREADS_PROBE: &str = "__pthread_key_create";

/// The C library itself calls each with two underscores before its name.
const ACCOUNT_LOOKUPS: [&str; 4] = ["getpwuid_r", "getpwnam_r", "getgrgid_r", "getgrnam_r"];

/// Parts of the names of all that picks a locale by its name: in C, and as constructors of `std::locale` and facets.
const LOCALE_CHOOSERS: [&str; 8] = [
    "setlocale",
    "newlocale",
    "St6localeC1EPKc",
    "St6localeC2EPKc",
    "St6localeC1ERKS_PKc",
    "St6localeC2ERKS_PKc",
    "_bynameI",
    "_S_create_c_locale",
];

/// Those that a link has so far.
pub struct Supplements<'a> {
    gconv_directory: &'a Path,
    request: &'a Request,
    units: &'a [Unit],
    cache: &'a Cache,
    /// The functions that have been seen to, whether or not they needed anything.
    seen: HashSet<String>,
    has_converters: bool,
    pub operands: Vec<Operand>,
    /// The files and folders that they were made from.
    pub sources: Vec<PathBuf>,
    /// Those whose code they hold.
    pub files: Vec<File>,
}

impl<'a> Supplements<'a> {
    pub fn new(gconv_directory: &'a Path, request: &'a Request, units: &'a [Unit], cache: &'a Cache) -> Result<Self> {
        let (seen, has_converters, operands, sources, files) = Default::default();
        let mut this = Self { gconv_directory, request, units, cache, seen, has_converters, operands, sources, files };
        // The unwinder is in every module, and uses only functions that glibc brings in by itself.
        if this.is_named_outside("libgcc_eh.a", &[THREADS_PROBE])? {
            this.add("weak_threads", include_str!("weak_threads.c").into())?;
        }
        Ok(this)
    }

    /// Adds what the linker's output turns out to need, and returns whether there was any.
    pub fn add_for(&mut self, image: &[u8], linker: &mut Linker) -> Result<bool> {
        let image = Image::parse(image)?;
        let names = image.file.symbols().filter(ObjectSymbol::is_definition).map(|symbol| symbol.name_bytes());
        self.add_for_functions(&names.collect::<Result<Vec<_>, _>>()?, linker)
    }

    /// A shared object stays whole, so what it calls is sure to be reached. To see to that now spares a second link.
    pub fn add_for_references(&mut self, references: &HashSet<&[u8]>, linker: &mut Linker) -> Result<()> {
        let calls = |name: &str| references.contains(name.as_bytes());
        let mut reached: Vec<String> =
            [ICONV_OPEN, GETATTR].into_iter().filter(|name| calls(name)).map(Into::into).collect();
        let lookups = ACCOUNT_LOOKUPS.into_iter().filter(|name| calls(name) || calls(name.trim_end_matches("_r")));
        reached.extend(lookups.map(|name| format!("__{name}")));
        // Which converters the locales get must wait while something else may turn out to need them all.
        if (calls("setlocale") || calls("newlocale"))
            && (calls(ICONV_OPEN) || !self.is_named_outside("libstdc++.a", &[ICONV_OPEN])?)
        {
            reached.push(FIND_LOCALE.into());
        }
        self.add_for_functions(&Vec::from_iter(reached.iter().map(String::as_bytes)), linker).map(drop)
    }

    fn add_for_functions(&mut self, names: &[&[u8]], linker: &mut Linker) -> Result<bool> {
        let lookups = ACCOUNT_LOOKUPS.map(|name| format!("__{name}"));
        let watched =
            Vec::from_iter(lookups.iter().map(String::as_str).chain([ICONV_OPEN, FIND_LOCALE, GETATTR, OLD_START]));
        let mut reached = HashSet::<&str>::new();
        for &name in names {
            reached.extend(watched.iter().filter(|it| it.as_bytes() == name && self.seen.insert(it.to_string())));
        }

        let known = self.operands.len();
        // Any C++ stream reaches `newlocale` and `iconv_open`, but libstdc++ uses no locale that it is not asked for.
        if reached.contains(&ICONV_OPEN) && self.is_named_outside("libstdc++.a", &[ICONV_OPEN])? {
            self.add_converters(Converters::All, linker)?;
        }
        if reached.contains(&FIND_LOCALE) && self.is_named_outside("libstdc++.a", &LOCALE_CHOOSERS)? {
            self.add_converters(Converters::OfLocales, linker)?;
            self.add("categories", include_str!("categories.c").into())?;
        }
        for (name, inner) in ACCOUNT_LOOKUPS.iter().zip(&lookups).filter(|it| reached.contains(&it.1.as_str())) {
            self.add(name, format!("#define WANT_{name}\n#define LOOKUP {name}\n{}", include_str!("accounts.c")))?;
            linker.wrap(&[name, inner]);
        }
        if reached.contains(&GETATTR) {
            self.add("main_stack", format!("#define STACK_TOP {STACK_TOP}u\n{}", include_str!("main_stack.c")))?;
            linker.wrap(&[GETATTR]);
        }
        if reached.contains(&OLD_START) {
            self.add("processor", [IRELATIVE, include_str!("processor.c")].concat())?;
        }
        Ok(self.operands.len() > known)
    }

    /// Whether one of these is in the options or the bytes of the inputs, apart from glibc and that `runtime`.
    fn is_named_outside(&self, runtime: &str, names: &[&str]) -> Result<bool> {
        let has_name = |bytes: &[u8]| names.iter().any(|name| memmem::find(bytes, name.as_bytes()).is_some());
        for unit in self.units {
            let is_exempt = unit.is_glibc() || unit.is_runtime && unit.file.path.ends_with(runtime);
            if !is_exempt && unit.file.members()?.iter().any(|member| has_name(&member.bytes)) {
                return Ok(true);
            }
        }
        Ok(self.request.exports.iter().chain(&self.request.wanted).any(|name| has_name(name.as_bytes())))
    }

    fn add_converters(&mut self, which: Converters, linker: &mut Linker) -> Result<()> {
        if std::mem::replace(&mut self.has_converters, true) {
            return Ok(());
        }
        let found = gconv::find(self.gconv_directory, which)?;
        self.sources.extend(found.sources());
        if !found.modules.is_empty() {
            let archive = gconv::cached_archive(&found.modules, self.request.policy, self.cache)?;
            self.operands.push(Operand { is_whole: true, ..Operand::of_our_own(archive) });
            linker.add_images(found.modules.len());
            self.add("gconv", found.loader_source(which))?;
            linker.wrap(&["__libc_dlopen_mode", "__libc_dlsym", "__libc_dlclose", "_IO_new_fopen"]);
        }
        self.files.extend(found.modules);
        Ok(())
    }

    fn add(&mut self, name: &str, source: String) -> Result<()> {
        let object = cached_object(&format!("sfi-{name}.o"), source, self.request.policy, self.cache)?;
        self.operands.push(Operand::of_our_own(object));
        Ok(())
    }
}
