//! Finds the shared objects that others need, as the dynamic linker would.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use object::{LittleEndian as LE, elf};

use super::{Request, Unit, configured, plugins};
use crate::elf::{NOTE_SECTION, text};
use crate::limits;
use crate::read::input::{self, File, SearchPath};
use crate::read::shared_object::{self, DynamicSymbol, Kind, SharedObject};

/// Their static forms end every link.
const ALWAYS_LINKED: [&[u8]; 3] = [C_LIBRARY, b"ld-linux-x86-64.so.2", b"libgcc_s.so.1"];

/// The compiler's runtimes. The system's own copy gives way to its archive, if that is installed.
const COMPILER_LIBRARIES: [&str; 3] = ["stdc++", "gomp", "atomic"];

const C_LIBRARY: &[u8] = b"libc.so.6";

pub struct Library {
    pub path: PathBuf,
    /// With every link followed.
    pub real_path: Option<PathBuf>,
    /// Its `DT_SONAME`, or else its file's name.
    pub name: Vec<u8>,
    /// The shared object itself, even if the input was rewritten.
    pub bytes: Bytes,
    pub role: Role,
    pub loading: Loading,
    /// The indexes of the libraries that it needs.
    pub needs: Vec<usize>,
    /// The `DT_RPATH` of those that led to it.
    inherited: Vec<PathBuf>,
}

#[derive(PartialEq)]
pub enum Role {
    /// It is this unit of the link.
    Linked(usize),
    /// An archive stands in for it, and it only tells which names and versions that has.
    Replaced(Option<PathBuf>),
}

/// When and why the dynamic linker would map a library.
#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    /// It is the executable.
    Program,
    AtStart,
    /// When `dlopen` asks for the plugin with this index, which is the library or the first to need it.
    WithPlugin(usize),
}

impl Library {
    /// Its constructors wait for `dlopen`, and its symbols are not everyone's. An archive's cannot be held back so.
    pub fn is_deferred(&self) -> bool {
        matches!((&self.role, self.loading), (Role::Linked(_), Loading::WithPlugin(_)))
    }
}

/// The library and all that it needs, breadth first.
pub fn scope(libraries: &[Library], root: usize) -> Vec<usize> {
    let (mut order, mut seen) = (vec![root], HashSet::from([root]));
    for next in 0.. {
        let Some(&library) = order.get(next) else { break };
        order.extend(libraries[library].needs.iter().filter(|&&needed| seen.insert(needed)));
    }
    order
}

/// In the order in which the dynamic linker would search them.
pub struct Libraries<'a> {
    pub all: Vec<Library>,
    /// What is not read into the link, but decides what is: settings, folders, and where a library was not.
    pub consulted: Vec<PathBuf>,
    /// The dynamic linker's own folders, if there is an executable.
    configured: Vec<PathBuf>,
    /// The needed libraries that `--without` names, each with its file if that is installed.
    left_out: BTreeMap<Vec<u8>, Option<File>>,
    /// That of the next library to be added.
    loading: Loading,
    request: &'a Request,
    system: &'a SearchPath,
}

/// What has constructors that run before the program's.
pub enum Starter {
    /// A shared object, by its number.
    Library(usize),
    /// The file name of an archive that stands in for one.
    Archive(String),
}

impl<'a> Libraries<'a> {
    pub fn new(request: &'a Request, system: &'a SearchPath) -> Self {
        Self {
            all: Vec::new(),
            consulted: Vec::new(),
            configured: Vec::new(),
            left_out: BTreeMap::new(),
            loading: Loading::AtStart,
            request,
            system,
        }
    }

    pub fn program(&self) -> Option<usize> {
        self.all.iter().position(|library| library.loading == Loading::Program)
    }

    /// Adds a file to the link, unless it is a library that is there already or has a static stand-in.
    pub fn add(&mut self, unit: Unit, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<Option<usize>> {
        let path = unit.file.path.clone();
        let Some(bytes) = shared_object::original(&unit.file.bytes).map(|it| unit.file.bytes.slice_ref(it)) else {
            // All archives are searched as one group, so once is enough.
            match units.iter_mut().find(|known| unit.file.is_archive() && known.file.path == path) {
                Some(known) => known.is_whole |= unit.is_whole,
                None => units.push(unit),
            }
            return Ok(None);
        };
        let mut loading = self.loading;
        if shared_object::is_program(&bytes) {
            self.check_program(&bytes, &unit).with_context(|| path.display().to_string())?;
            (loading, self.configured) = (Loading::Program, configured::directories(&mut self.consulted));
        } else if unit.is_named {
            self.need_named_glibc(units, sources)?;
        }
        let soname = SharedObject::parse(&bytes).and_then(|file| file.string_of(elf::DT_SONAME));
        let soname = soname.with_context(|| path.display().to_string())?;
        let name = soname.unwrap_or(path.file_name().unwrap_or_default().as_bytes()).to_vec();
        // `dlopen` tells plugins apart by their paths.
        let has_own_name = soname.is_some() && loading != Loading::WithPlugin(self.all.len());
        let real_path = path.canonicalize().ok();
        let is_same = |known: &Library| {
            (has_own_name || !known.is_deferred() && soname.is_some()) && known.name == name
                || real_path.is_some() && known.real_path == real_path
        };
        if let Some(known) = self.all.iter().position(is_same) {
            return Ok(Some(known));
        }
        ensure!(self.all.len() < limits::LIBRARIES, "more than {} shared objects", limits::LIBRARIES);
        let role = self.role(&name, &unit, units)?;
        match &role {
            // No part of glibc is linked as a shared object, so one with such a name is the user's.
            Role::Linked(_) => {
                let is_namesake = input::short_name(&text(&name)).is_some_and(input::is_named_like_glibc);
                units.push(Unit { is_runtime: unit.is_runtime && !is_namesake, ..unit });
            }
            Role::Replaced(Some(archive)) if units.iter().all(|known| known.file.path != *archive) => {
                let expansion = File::read(archive)?.expand(self.system)?;
                sources.extend(expansion.sources);
                for file in expansion.files.into_iter().filter(File::is_archive) {
                    self.add(Unit { file, is_whole: false, is_runtime: true, is_named: false }, units, sources)?;
                }
            }
            Role::Replaced(_) => {}
        }
        self.all.push(Library {
            path,
            real_path,
            name,
            bytes,
            role,
            loading,
            needs: Vec::new(),
            inherited: Vec::new(),
        });
        Ok(Some(self.all.len() - 1))
    }

    fn check_program(&self, bytes: &[u8], unit: &Unit) -> Result<()> {
        ensure!(unit.is_named, "an executable, not a library");
        ensure!(self.program().is_none(), "a second executable, and a module holds one");
        let file = SharedObject::parse(bytes)?;
        ensure!(file.sections().section_by_name(LE, NOTE_SECTION.as_bytes()).is_none(), "a module already");
        let is_alone = self.request.inputs.len() == 1 && self.request.plugins.is_empty();
        ensure!(
            is_alone || file.kind() != Kind::StaticProgram,
            "a static executable, which can use no library or plugin"
        );
        Ok(())
    }

    fn role(&self, name: &[u8], unit: &Unit, units: &[Unit]) -> Result<Role> {
        if ALWAYS_LINKED.contains(&name) {
            return Ok(Role::Replaced(None));
        }
        if let Some(part) = input::part_of_glibc(name) {
            return Ok(Role::Replaced(Some(input::find_library(part, &self.system.directories)?)));
        }
        let name = text(name);
        let short = input::short_name(&name).unwrap_or_default();
        let is_twin = |archive: &Path| is_same_file(&archive.with_extension("so"), &unit.file.path);
        let installed = input::find(format!("lib{short}.a").as_ref(), &self.system.directories)
            .filter(|_| COMPILER_LIBRARIES.contains(&short));
        // Two copies of one library would each have their own variables.
        let named = units.iter().filter(|it| !unit.is_named && it.file.is_archive()).map(|it| it.file.path.clone());
        let archive = named.chain(installed).find(|archive| is_twin(archive));
        Ok(archive.map_or(Role::Linked(units.len()), |archive| Role::Replaced(Some(archive))))
    }

    /// The number of the library that this unit of the link is.
    pub fn of_unit(&self, unit: usize) -> Option<usize> {
        self.all.iter().position(|library| library.role == Role::Linked(unit))
    }

    /// Adds all that the libraries so far need, breadth first.
    pub fn follow(&mut self, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<()> {
        if !self.all.is_empty() {
            self.need_named_glibc(units, sources)?;
            self.need(C_LIBRARY, &[], units, sources)?;
        }
        self.follow_from(0, units, sources)
    }

    /// Adds those for `dlopen`, and all that they need.
    pub fn add_plugins(&mut self, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<()> {
        if self.request.plugins.is_empty() {
            return Ok(());
        }
        self.need_named_glibc(units, sources)?;
        self.need(C_LIBRARY, &[], units, sources)?;
        let (search, rpath) = match self.program() {
            Some(program) => self.search_path(program)?,
            None => ([&self.request.library_directories[..], &self.request.run_directories].concat(), Vec::new()),
        };
        let first = self.all.len();
        for path in &self.request.plugins {
            let name = path.as_os_str().as_bytes();
            if !name.contains(&b'/') && !path.exists() {
                self.consulted.push(path.clone());
                self.loading = Loading::WithPlugin(self.all.len());
                let found = self.look_for(name, &search, units, sources)?;
                found.with_context(|| format!("--plugin {}: no such file, folder or library", path.display()))?;
                continue;
            }
            for file in plugins::read(path, &mut self.consulted)? {
                sources.push(file.path.clone());
                self.loading = Loading::WithPlugin(self.all.len());
                self.add(Unit { file, is_whole: false, is_runtime: false, is_named: false }, units, sources)?;
            }
        }
        self.all[first..].iter_mut().for_each(|plugin| plugin.inherited = rpath.clone());
        self.follow_from(first, units, sources)
    }

    fn follow_from(&mut self, mut next: usize, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<()> {
        while next < self.all.len() {
            let path = self.all[next].path.clone();
            if let loading @ Loading::WithPlugin(_) = self.all[next].loading {
                self.loading = loading;
            }
            self.follow_one(next, units, sources).with_context(|| path.display().to_string())?;
            next += 1;
        }
        Ok(())
    }

    /// The program's own `-lm` has its place in the order of the search, though it led to an archive.
    fn need_named_glibc(&mut self, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<()> {
        let names: Vec<String> = units.iter().filter(|unit| unit.is_named).filter_map(Unit::glibc_soname).collect();
        names.iter().try_for_each(|name| self.need(name.as_bytes(), &[], units, sources).map(drop))
    }

    /// What `$ORIGIN` means. For an executable the kernel has followed every link.
    fn origin(&self, index: usize) -> PathBuf {
        let Library { path, real_path, loading, .. } = &self.all[index];
        let real = real_path.as_ref().filter(|_| *loading == Loading::Program);
        real.unwrap_or(path).parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref()).into()
    }

    /// Where to look for what the library needs, before the compiler's folders. Then the `DT_RPATH` that those inherit.
    fn search_path(&self, index: usize) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        let (library, origin) = (&self.all[index], self.origin(index));
        let file = SharedObject::parse(&library.bytes)?;
        let folders = |tag| Ok::<_, anyhow::Error>(file.string_of(tag)?.map(|list| expand_list(list, &origin)));
        let runpath = folders(elf::DT_RUNPATH)?;
        let own_rpath = folders(elf::DT_RPATH)?.filter(|_| runpath.is_none());
        let mut rpath = [own_rpath.unwrap_or_default(), library.inherited.clone()].concat();
        rpath.truncate(limits::LIBRARIES);
        let from_environment = std::env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        let search = [
            if runpath.is_none() { rpath.clone() } else { Vec::new() },
            from_environment.iter().flat_map(std::env::split_paths).collect(),
            runpath.unwrap_or_default(),
            self.request.library_directories.clone(),
            self.request.run_directories.clone(),
            // An executable must get the very libraries that it gets natively.
            if self.program().is_some() { self.configured.clone() } else { vec![origin] },
        ];
        Ok((search.concat(), rpath))
    }

    fn follow_one(&mut self, index: usize, units: &mut Vec<Unit>, sources: &mut Vec<PathBuf>) -> Result<()> {
        let ((search, rpath), origin) = (self.search_path(index)?, self.origin(index));
        let needed = SharedObject::parse(&self.all[index].bytes)?.needed()?;
        let names: Vec<Vec<u8>> = needed.into_iter().map(|name| expand(name, &origin)).collect();
        for name in names {
            if self.leave_out(&name, &search, sources)? {
                continue;
            }
            let known = self.all.len();
            let Some(needed) = self.need(&name, &search, units, sources)? else { continue };
            self.all[index].needs.push(needed);
            if needed >= known {
                self.all[needed].inherited = rpath.clone();
            }
        }
        Ok(())
    }

    /// Whether the user does without this needed library. One that is an input stays.
    fn leave_out(&mut self, name: &[u8], search: &[PathBuf], sources: &mut Vec<PathBuf>) -> Result<bool> {
        if !self.request.without.iter().any(|word| is_named_by(name, word)) {
            return Ok(false);
        }
        ensure!(!is_system(name), "--without cannot leave out {}, which is part of the C runtime", text(name));
        if self.all.iter().any(|library| library.name == name) {
            return Ok(false);
        }
        if !self.left_out.contains_key(name) {
            let file = self.find(name, search)?;
            sources.extend(file.as_ref().map(|file| file.path.clone()));
            self.left_out.insert(name.into(), file);
        }
        Ok(true)
    }

    /// The words of `--without` that left nothing out.
    pub fn unneeded(&self) -> impl Iterator<Item = &String> {
        self.request.without.iter().filter(|word| !self.left_out.keys().any(|name| is_named_by(name, word)))
    }

    /// What those libraries define, by each name that the linker could know a reference by.
    pub fn left_out_symbols(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for file in self.left_out.values().flatten() {
            for symbol in exports_of(file)? {
                names.extend([symbol.name, &symbol.unbound_name()].map(|name| text(name).into_owned()));
            }
        }
        Ok(names)
    }

    /// The first of those libraries that defines the symbol.
    pub fn left_out_with(&self, symbol: &[u8]) -> Option<&[u8]> {
        let defines = |file: &File| exports_of(file).is_ok_and(|mut exports| exports.any(|it| it.name == symbol));
        self.left_out.iter().find(|(_, file)| file.as_ref().is_some_and(defines)).map(|(name, _)| &name[..])
    }

    fn need(
        &mut self,
        name: &[u8],
        search: &[PathBuf],
        units: &mut Vec<Unit>,
        sources: &mut Vec<PathBuf>,
    ) -> Result<Option<usize>> {
        let found = self.look_for(name, search, units, sources)?;
        ensure!(
            found.is_some() || self.request.allow_undefined,
            "cannot find {}, which it needs; install it, or name its folder with -L",
            text(name)
        );
        Ok(found)
    }

    fn look_for(
        &mut self,
        name: &[u8],
        search: &[PathBuf],
        units: &mut Vec<Unit>,
        sources: &mut Vec<PathBuf>,
    ) -> Result<Option<usize>> {
        if let Some(known) = self.all.iter().position(|library| library.name == name) {
            return Ok(Some(known));
        }
        let Some(file) = self.find(name, search)? else { return Ok(None) };
        sources.push(file.path.clone());
        self.add(Unit { file, is_whole: false, is_runtime: false, is_named: false }, units, sources)
    }

    fn find(&mut self, name: &[u8], search: &[PathBuf]) -> Result<Option<File>> {
        let relative = Path::new(OsStr::from_bytes(name));
        // What the static C library has is what the system's shared one has, whatever else is about.
        let folders = search.iter().filter(|_| !is_system(name)).chain(&self.system.directories);
        let as_given = name.contains(&b'/').then(|| relative.to_path_buf());
        let candidates = as_given.into_iter().chain(folders.map(|folder| folder.join(relative)));
        for path in candidates {
            let file = path.is_file().then(|| File::read(&path)).transpose()?;
            // The dynamic linker too passes over a library for another architecture.
            if let Some(file) = file.filter(|file| shared_object::original(&file.bytes).is_some()) {
                return Ok(Some(file));
            }
            self.consulted.push(path);
        }
        Ok(None)
    }

    /// Each library after those that it needs, in the order of glibc's depth-first sort.
    pub fn starters(&self) -> Vec<Starter> {
        let mut order = Vec::new();
        let mut seen = HashSet::new();
        let mut pending: Vec<(usize, bool)> = (0..self.all.len()).map(|index| (index, false)).collect();
        while let Some((index, is_ready)) = pending.pop() {
            if is_ready {
                order.extend(match &self.all[index].role {
                    Role::Linked(_) => Some(Starter::Library(index)),
                    Role::Replaced(archive) => archive.as_deref().and_then(as_pattern).map(Starter::Archive),
                });
            } else if seen.insert(index) {
                pending.push((index, true));
                pending.extend(self.all[index].needs.iter().rev().map(|&needed| (needed, false)));
            }
        }
        order
    }
}

fn exports_of(file: &File) -> Result<impl Iterator<Item = DynamicSymbol<'_>>> {
    let library = SharedObject::parse(shared_object::original(&file.bytes).unwrap_or_default());
    let symbols = library.and_then(|it| it.symbols()).with_context(|| file.path.display().to_string())?;
    Ok(symbols.into_iter().filter(|symbol| symbol.is_exported()))
}

fn is_system(name: &[u8]) -> bool {
    ALWAYS_LINKED.contains(&name) || input::part_of_glibc(name).is_some()
}

/// `libxml2`, `libxml2.so` and `libxml2.so.2` all name `libxml2.so.2`.
fn is_named_by(needed: &[u8], word: &str) -> bool {
    let name = needed.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let rest = name.strip_prefix(word.as_bytes());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(if word.contains(".so") { b"." } else { b".so" }))
}

/// The file's name as a linker script can have it.
fn as_pattern(archive: &Path) -> Option<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+".contains(&byte);
    Some(archive.file_name()?.as_bytes().iter().map(|&byte| if is_plain(byte) { byte as char } else { '?' }).collect())
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}

fn expand_list(list: &[u8], origin: &Path) -> Vec<PathBuf> {
    let folders = list.split(|&byte| byte == b':').take(limits::LIBRARIES);
    folders.map(|folder| OsStr::from_bytes(&expand(folder, origin)).into()).collect()
}

/// Replaces `$ORIGIN`, which is the library's own folder.
fn expand(path: &[u8], origin: &Path) -> Vec<u8> {
    let rest = [&b"$ORIGIN"[..], b"${ORIGIN}"].into_iter().find_map(|name| path.strip_prefix(name));
    rest.map_or_else(|| path.to_vec(), |rest| [origin.as_os_str().as_bytes(), rest].concat())
}
