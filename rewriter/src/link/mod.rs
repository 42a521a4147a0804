//! Links objects, archives and shared objects, rewritten or not, into a verified module.

mod bound;
pub mod cache;
mod compile;
mod configured;
mod copies;
mod dynamic;
pub mod embed;
mod image;
mod images;
mod interface;
mod inventory;
mod jobs;
mod libraries;
mod linker;
mod patch;
mod plugins;
mod program;
mod rewriting;
pub mod stored;
mod summary;
mod supplements;
mod toolchain;
mod undefined;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::CHECKSUM_MARK;

use crate::guard::callees::Callees;
use crate::output::{Details, progress};
use crate::policy::Policy;
use crate::read::input::{self, File, SearchPath};
use crate::read::needs::Needs;
use crate::read::shared_object::is_program;

use bound::Binder;
use cache::Cache;
use copies::{Outcome, Profile, Purpose, Room};
use dynamic::Bindings;
use interface::{Interface, Renames};
use libraries::Libraries;
use linker::{Linker, Operand};
use patch::Patched;
use program::Program;
use rewriting::Rewriter;
use summary::{Rank, Summary};
use supplements::Supplements;
use toolchain::Toolchain;
pub use toolchain::search_path;

/// Libraries that belong to the languages. Naming one exports nothing.
const RUNTIME_LIBRARIES: [&str; 15] = [
    "c",
    "c_nonshared",
    "m",
    "mvec",
    "dl",
    "rt",
    "pthread",
    "util",
    "gcc",
    "gcc_eh",
    "stdc++",
    "supc++",
    "c++",
    "c++abi",
    "atomic",
];

/// Enough for the PLT entries of the C library and libm.
const USUAL_STUBS: u64 = 128;
/// To spare a large link a second run.
const STUBS_PER_LIBRARY: u64 = 8;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub inputs: Vec<Input>,
    /// Libraries for `dlopen`: paths, folders, or names to search for.
    pub plugins: Vec<PathBuf>,
    pub library_directories: Vec<PathBuf>,
    /// More places to look for what shared objects need.
    pub run_directories: Vec<PathBuf>,
    pub exports: Vec<String>,
    pub imports: Vec<String>,
    /// Symbols whose archive members are linked even if nothing uses them.
    pub wanted: Vec<String>,
    /// Needed libraries to leave out, by name. What only they define faults when it is used.
    pub without: Vec<String>,
    /// A symbol that nothing defines faults when it is used, and is no error.
    pub allow_undefined: bool,
    /// Each function that nothing defines is an import.
    pub import_undefined: bool,
    /// The module is to count what it runs, to make a profile.
    pub instrument: bool,
    /// Files of such counts, by which to lay the module out.
    pub profiles: Vec<PathBuf>,
    pub policy: Policy,
    /// An executable that may start threads gets them, whatever the policy says.
    pub picks_threads: bool,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub source: Source,
    /// Link every member of an archive, needed or not.
    pub is_whole: bool,
}

#[derive(Clone, Debug)]
pub enum Source {
    Path(PathBuf),
    Library(String),
}

pub struct Linked {
    /// Verified.
    pub module: Vec<u8>,
    /// Every file that it was made from.
    pub sources: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

/// One object, archive or shared object of the link.
struct Unit {
    file: File,
    is_whole: bool,
    /// Part of a language's runtime, not of what the user asked to sandbox.
    is_runtime: bool,
    /// The user named it. Otherwise a shared object needs it.
    is_named: bool,
}

impl Unit {
    /// The linker takes only the members that something needs.
    fn is_optional(&self) -> bool {
        self.file.is_archive() && !self.is_whole
    }

    /// Whether what is made of it goes in the cache. A thin archive's bytes do not change when its members do.
    fn is_library(&self) -> bool {
        self.is_runtime || self.file.is_shared_object() || self.file.is_archive() && !self.file.is_thin()
    }

    fn rank(&self) -> Rank {
        match self.glibc_soname() {
            Some(soname) if soname.starts_with("libc.") => Rank::CLibrary,
            _ if crate::read::shared_object::original(&self.file.bytes).is_some() => Rank::SharedObject,
            _ if self.is_runtime => Rank::Runtime,
            _ => Rank::User,
        }
    }

    fn is_glibc(&self) -> bool {
        self.glibc_soname().is_some()
    }

    /// For one of its archives, whose name may end in a release, as `libm-2.36.a` does.
    fn glibc_soname(&self) -> Option<String> {
        let name = self.file.path.file_name().and_then(|name| input::short_name(name.to_str()?)?.split('-').next());
        input::glibc_soname(name.filter(|_| self.is_runtime && self.file.is_archive())?)
    }
}

pub fn link(request: &Request) -> Result<Linked> {
    let toolchain = Toolchain::find()?;
    let mut sources = Vec::new();
    let mut libraries = Libraries::new(request, &toolchain.libraries);
    let units = gather(request, &toolchain, &mut libraries, &mut sources)?;
    let policy = Policy { threads: has_threads(request, &libraries), ..request.policy };
    let request = &Request { policy, ..request.clone() };
    let program = Program::find(&libraries)?;
    let interface = Interface::choose(request, &units, &libraries)?;
    let linked = (0..units.len()).filter_map(|unit| Some((unit, libraries.of_unit(unit)?))).collect::<Vec<_>>();
    let bindings = match linked.is_empty() {
        true => Bindings::default(),
        false => Bindings::new(&libraries.all, &units, request)?,
    };

    let unneeded = libraries.unneeded().map(|name| format!("--without {name}: nothing here needs such a library"));
    let mut warnings: Vec<String> = unneeded.collect();
    let purpose = purpose_of_copies(request, &mut warnings)?;
    let cache = Cache::open(&toolchain.last_files)?;
    let summaries = summarise(&units, request.policy, &cache)?;
    // The dynamic linker too lets a program start that lacks a function.
    let allow_undefined = request.allow_undefined || program.is_some();
    let options = linker::Options {
        libraries: linked.len(),
        starters: libraries.starters(),
        threads: request.policy.threads,
        allow_undefined: allow_undefined || request.import_undefined,
        drops_code: !units.iter().zip(&summaries).any(|(unit, (summary, _))| unit.is_whole || summary.lacks_roots),
        makes_copies: purpose.is_some(),
        left_out: libraries.left_out_symbols()?,
        wanted: [request.wanted.clone(), summary::weakly_wanted(&summaries, request.policy.threads)].concat(),
        // The start-up files and the parts of the C library overlap when all of one is linked.
        allow_duplicates: units.iter().any(|unit| unit.is_runtime && unit.is_whole),
    };
    let renames = bindings.renames();
    let mut linker = Linker::new(interface.object(request.policy, &renames)?, options)?;
    let mut support = match linked.is_empty() {
        true => Vec::new(),
        false => dynamic::support(&bindings, request.policy, &cache, &linker, units.len())?,
    };
    if let Some(program) = &program {
        support.extend(program.prepare(&mut linker, request.policy, &cache)?);
    }
    let callees = find_callees(&summaries, &support, &renames, request)?;
    let mut supplements = Supplements::new(&toolchain.gconv_directory, request, &units, &cache)?;
    let mut needs = Needs::default();
    let rewriter = Rewriter { units: &units, summaries: &summaries, callees: &callees, policy, cache: &cache };
    supplements.add_for_references(&bindings.archived_references(), &mut linker)?;
    let mut binder = Binder::new(&units, &libraries, &bindings, &renames);
    let mut stubs = USUAL_STUBS + STUBS_PER_LIBRARY * linked.len() as u64;
    let mut room = Room::default();
    // Once, unless the objects turn out to need supplements, more of each other or of the runtime, or room for copies.
    let module = loop {
        let mut operands = rewriter.operands(&mut needs, &linker)?;
        let asked = summary::needs_of_each(&summaries, &needs);
        binder.bind(&mut operands, &mut linker)?;
        if let Some(program) = &program {
            program.serve_copies(&bindings, &libraries, &units, &mut operands, &linker)?;
        }
        // First, so that what they need comes from an old libpthread before the C library offers its own copy.
        operands.splice(0..0, support.iter().chain(&supplements.operands).cloned());
        let held = Vec::from_iter(units.iter().map(|unit| &unit.file).chain(&supplements.files));
        let inventory = linker.stage("inventory", inventory::FILE_NAME.as_ref(), &inventory::object(&held, &cache)?)?;
        operands.push(Operand::of_our_own(inventory));
        progress::stage("linking");
        let image = linker.run(&operands, stubs, &room)?;
        // Imports bear on how names are bound and what may be inlined, so the link starts again.
        if request.import_undefined && !linker.missing().is_empty() {
            let found = undefined::functions(linker.missing(), &units, &summaries, allow_undefined)?;
            let imports = [request.imports.clone(), found].concat();
            return link(&Request { imports, import_undefined: false, ..request.clone() });
        }
        program.iter().try_for_each(|program| program.check(&image))?;
        patch::add_needs(&image, &mut needs)?;
        let has_new_stubs = linker.preserve_in_stubs(summary::stubs_must_preserve(&summaries, &needs));
        let asks_more = summary::needs_of_each(&summaries, &needs) != asked;
        if supplements.add_for(&image, &mut linker)? || asks_more || has_new_stubs {
            continue;
        }
        let module = match patch::finish(image, stubs, linker.images(), request.policy.threads)? {
            Patched::Module(module) => verify(module, request.policy)?,
            Patched::NeedsStubs(count) => {
                stubs = count;
                continue;
            }
        };
        let Some(purpose) = &purpose else { break module };
        progress::stage("copying code");
        match copies::add(&module, purpose, &room)? {
            Outcome::Module(module, warning) => {
                warnings.extend(warning);
                break verify(module, request.policy)?;
            }
            Outcome::Needs(needed) => room = needed,
        }
    };
    sources.append(&mut supplements.sources);
    if !request.allow_undefined && !linker.missing().is_empty() {
        let names = Vec::from_iter(linker.missing().iter().map(String::as_str)).join(", ");
        warnings.push(format!("no library here defines these, so the program faults if it uses them: {names}"));
    }
    Ok(Linked { module: with_checksum(module.into_bytes()), sources, warnings })
}

/// The loader must give gdb a checksum of the file, and this saves every load from reading it all for that.
fn with_checksum(mut module: Vec<u8>) -> Vec<u8> {
    let trailer = [&CHECKSUM_MARK[..], &crc32fast::hash(&module).to_le_bytes()].concat();
    module.reserve_exact(trailer.len());
    module.extend(trailer);
    module
}

fn has_threads(request: &Request, libraries: &Libraries) -> bool {
    request.policy.threads
        || request.picks_threads && libraries.program().is_some() && program::starts_threads(&libraries.all)
}

fn purpose_of_copies(request: &Request, warnings: &mut Vec<String>) -> Result<Option<Purpose>> {
    if request.instrument || request.profiles.is_empty() {
        return Ok(request.instrument.then_some(Purpose::Instrument));
    }
    let mut profile = Profile::default();
    for path in &request.profiles {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        warnings.extend(profile.add_file(path, &bytes));
    }
    Ok(Some(Purpose::Optimise(profile)))
}

fn verify(module: Vec<u8>, policy: Policy) -> Result<VerifiedImage> {
    progress::stage("verifying");
    let verified = sfi_verifier::verify(module, policy.protect).map_err(|rejection| Details {
        summary: format!("the linked module does not verify: {rejection}"),
        lines: rejection.violations().iter().take(10).map(ToString::to_string).collect(),
    })?;
    Ok(verified)
}

/// Every file that a link would read, but for those of supplements, which only linking shows.
pub fn sources(request: &Request) -> Result<Vec<PathBuf>> {
    Ok(files_of(request)?.0)
}

/// Those, and the other paths that decided which they are.
fn files_of(request: &Request) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let toolchain = Toolchain::find()?;
    let mut sources = Vec::new();
    let mut libraries = Libraries::new(request, &toolchain.libraries);
    gather(request, &toolchain, &mut libraries, &mut sources)?;
    Ok((sources, libraries.consulted))
}

/// The user's inputs between the C runtime's, in the order that a C compiler would give the linker.
fn gather(
    request: &Request,
    toolchain: &Toolchain,
    libraries: &mut Libraries,
    sources: &mut Vec<PathBuf>,
) -> Result<Vec<Unit>> {
    let directories = [&request.library_directories[..], &toolchain.libraries.directories].concat();
    let search = SearchPath { directories, sysroot: toolchain.libraries.sysroot.clone() };
    let mut units: Vec<Unit> = Vec::new();
    let read = |path: &Path, is_whole: bool, is_runtime: bool, sources: &mut Vec<PathBuf>| {
        let expansion = File::read(path)?.expand(&search)?;
        sources.extend(expansion.sources);
        anyhow::Ok(expansion.files.into_iter().map(move |file| Unit { file, is_whole, is_runtime, is_named: true }))
    };
    let mut named = Vec::new();
    for path in &toolchain.first_files {
        named.extend(read(path, false, true, sources)?);
    }
    for input in &request.inputs {
        let path = match &input.source {
            Source::Path(path) => path.clone(),
            // Rust's and gcc's own lists of libraries name the shared unwinder, whose static twin is linked anyway.
            Source::Library(name) if name == "gcc_s" => continue,
            Source::Library(name) => input::find_library(name, &search.directories)?,
        };
        let name = path.file_name().and_then(|name| input::short_name(name.to_str()?));
        named.extend(read(&path, input.is_whole, name.is_some_and(|name| RUNTIME_LIBRARIES.contains(&name)), sources)?);
    }
    // An executable's symbols come before those of any library.
    named[toolchain.first_files.len()..].sort_by_cached_key(|unit| !is_program(&unit.file.bytes));
    for unit in named {
        libraries.add(unit, &mut units, sources)?;
    }
    libraries.follow(&mut units, sources)?;
    libraries.add_plugins(&mut units, sources)?;
    if has_threads(request, libraries)
        && let Some(path) = input::find("libpthread.a".as_ref(), &toolchain.libraries.directories)
    {
        // It has been empty since glibc 2.34. Before that the runtimes called it by weak references, which fetch no
        // member, and some distributions made it one object for that reason.
        for unit in read(&path, false, true, sources)? {
            let members = unit.file.members()?.len();
            if members > 0 {
                libraries.add(Unit { is_whole: members > 1, ..unit }, &mut units, sources)?;
            }
        }
    }
    for path in &toolchain.last_files {
        for unit in read(path, false, true, sources)? {
            libraries.add(unit, &mut units, sources)?;
        }
    }
    sources.extend_from_slice(&request.profiles);
    Ok(units)
}

fn summarise(units: &[Unit], policy: Policy, cache: &Cache) -> Result<Vec<(Summary, Rank)>> {
    let summarise = |unit: &Unit| Summary::of(&unit.file, policy);
    let uncached: Vec<_> = units.par_iter().map(|unit| (!unit.is_library()).then(|| summarise(unit))).collect();
    let mut summaries = Vec::new();
    for (unit, summary) in units.iter().zip(uncached) {
        let cached = || {
            let path = cache.get_or_make(&unit.file, "summary", policy, &(), || Ok(summarise(unit).to_bytes()))?;
            Summary::from_bytes(&File::read(&path)?.bytes)
        };
        summaries.push((summary.map_or_else(cached, Ok)?, unit.rank()));
    }
    Ok(summaries)
}

/// For each unit.
fn find_callees(
    summaries: &[(Summary, Rank)],
    support: &[Operand],
    renames: &Renames,
    request: &Request,
) -> Result<Vec<Callees>> {
    let mut others: Vec<Vec<u8>> = request.imports.iter().map(|name| name.clone().into()).collect();
    others.extend(renames.keys().cloned());
    for operand in support {
        others.extend(File::read(&operand.path)?.definitions().unwrap_or_default());
    }
    Ok(summary::callees_of_each(summaries, others.iter().map(Vec::as_slice)))
}
