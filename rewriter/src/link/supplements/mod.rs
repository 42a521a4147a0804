//! Completes the functions of the C library that count on something that a domain lacks.
//!
//! | file | what it stands in for |
//! |---|---|
//! | `gconv.rs`, `gconv.c` | the shared objects that `iconv` loads |
//! | `accounts.c` | `/etc/passwd` and `/etc/group` |
//! | `main_stack.c` | `/proc/self/maps` |
//!
//! Only the linker's output shows whether a module reaches such a function. One that does is linked again with the
//! supplement, so the others pay nothing.

mod gconv;

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use object::{Object, ObjectSymbol};
use sfi_verifier::layout::STACK_TOP;

use super::cache::Cache;
use super::compile::cached_object;
use super::image::Image;
use super::linker::{Linker, Operand};
use crate::policy::Policy;

struct Supplement {
    /// A module needs it if it has this function. The source is compiled with `WANT_` and this name defined.
    function: &'static str,
    source: &'static str,
    /// The functions whose callers the linker sends to the source's `__wrap_` ones.
    wraps: &'static [&'static str],
}

const ICONV_OPEN: &str = "iconv_open";
const ACCOUNTS: &str = include_str!("accounts.c");

const ALL: [Supplement; 6] = [
    Supplement {
        function: ICONV_OPEN,
        source: include_str!("gconv.c"),
        wraps: &["__libc_dlopen_mode", "__libc_dlsym", "__libc_dlclose"],
    },
    Supplement { function: "__getpwuid_r", source: ACCOUNTS, wraps: &["getpwuid_r", "__getpwuid_r"] },
    Supplement { function: "__getpwnam_r", source: ACCOUNTS, wraps: &["getpwnam_r", "__getpwnam_r"] },
    Supplement { function: "__getgrgid_r", source: ACCOUNTS, wraps: &["getgrgid_r", "__getgrgid_r"] },
    Supplement { function: "__getgrnam_r", source: ACCOUNTS, wraps: &["getgrnam_r", "__getgrnam_r"] },
    Supplement { function: "pthread_getattr_np", source: include_str!("main_stack.c"), wraps: &["pthread_getattr_np"] },
];

/// Those that a link has so far.
pub struct Supplements<'a> {
    gconv_directory: &'a Path,
    policy: Policy,
    cache: &'a Cache,
    functions: HashSet<&'static str>,
    pub operands: Vec<Operand>,
}

impl<'a> Supplements<'a> {
    pub fn new(gconv_directory: &'a Path, policy: Policy, cache: &'a Cache) -> Self {
        Self { gconv_directory, policy, cache, functions: HashSet::new(), operands: Vec::new() }
    }

    /// Adds what the linker's output turns out to need, and returns whether there was any.
    pub fn add_for(&mut self, image: &[u8], linker: &mut Linker) -> Result<bool> {
        let image = Image::parse(image)?;
        let known = self.functions.len();
        for symbol in image.file.symbols().filter(ObjectSymbol::is_definition) {
            let name = symbol.name_bytes()?;
            if let Some(supplement) = ALL.iter().find(|it| it.function.as_bytes() == name)
                && self.functions.insert(supplement.function)
            {
                self.add(supplement, linker)?;
            }
        }
        Ok(self.functions.len() > known)
    }

    fn add(&mut self, &Supplement { function, source, wraps }: &Supplement, linker: &mut Linker) -> Result<()> {
        if function == ICONV_OPEN {
            let modules = gconv::find(self.gconv_directory)?;
            if modules.is_empty() {
                return Ok(());
            }
            let archive = gconv::cached_archive(&modules, self.policy, self.cache)?;
            self.operands.push(Operand { is_whole: true, ..Operand::of_our_own(archive) });
            linker.add_images(modules.len());
        }
        let source = format!("#define WANT_{function}\n#define STACK_TOP {STACK_TOP}u\n{source}");
        let object = cached_object(&format!("sfi-{function}.o"), source, self.policy, self.cache)?;
        self.operands.push(Operand::of_our_own(object));
        linker.wrap(wraps);
        Ok(())
    }
}
