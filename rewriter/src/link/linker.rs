//! Runs the system's assembler and linker in a directory of their own.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sfi_verifier::layout;

use super::copies::Room;
use super::image::Image;
use super::images::Arrangement;
use super::libraries::Starter;
use super::patch;
use super::toolchain::{BINUTILS, Killed, run};
use crate::output::Details;
use crate::output::scratch::Folder;
use crate::read::shared_object::{FINI_SECTION, INIT_SECTION, READY_SECTION, THREAD_LOCAL_SECTION};
use crate::write::exact;

/// As many as stay inside the guard zone.
const MISSING_ADDRESSES: usize = 1 << 16;

const MOST_MESSAGES: usize = 20;
/// The first line of an error has this many undefined symbols, and the last lines have the rest.
const MOST_NAMES: usize = 16;
const NAMES_IN_A_LINE: usize = 4;

const CXX_PREFIXES: [&str; 4] = ["__gxx_personality", "__cxa_", "std::", "operator "];

#[derive(Clone)]
pub struct Operand {
    pub path: PathBuf,
    /// What the user calls it.
    pub original: PathBuf,
    pub is_whole: bool,
    pub is_glibc: bool,
}

impl Operand {
    /// One that the link makes for itself.
    pub fn of_our_own(path: PathBuf) -> Self {
        Self { original: path.clone(), path, is_whole: false, is_glibc: false }
    }
}

pub struct Options {
    /// How many shared objects are linked.
    pub libraries: usize,
    /// Whose constructors run before the program's, in order.
    pub starters: Vec<Starter>,
    pub threads: bool,
    pub allow_undefined: bool,
    /// Whether to drop the code that nothing reaches, and the symbols to keep even so.
    pub drops_code: bool,
    pub wanted: Vec<String>,
    pub allow_duplicates: bool,
    /// Whether the output must say what a profile may copy.
    pub makes_copies: bool,
    /// The symbols of the libraries that are left out. Each faults when it is used, unless something else defines it.
    pub left_out: BTreeSet<String>,
}

pub struct Linker {
    directory: Folder,
    options: Options,
    /// Symbols that are to fault when used.
    missing: BTreeSet<String>,
    /// Functions whose callers get the one with `__wrap_` before its name.
    wrapped: Vec<String>,
    /// How many shared objects' images there are: the libraries', and those of supplements.
    images: usize,
    /// The size of an executable's own thread-local data.
    thread_local: Option<u64>,
    pub arrangement: Arrangement,
    stubs_preserve: bool,
}

impl Linker {
    pub fn new(interface: Vec<u8>, options: Options) -> Result<Self> {
        let directory = Folder::new()?;
        directory.write("interface.o", interface)?;
        directory.write("runtime.s", include_str!("runtime.s"))?;
        Ok(Self {
            directory,
            images: options.libraries,
            options,
            missing: BTreeSet::new(),
            wrapped: Vec::new(),
            thread_local: None,
            arrangement: Arrangement::default(),
            stubs_preserve: false,
        })
    }

    pub fn wrap(&mut self, functions: &[&str]) {
        self.wrapped.extend(functions.iter().map(ToString::to_string));
    }

    pub fn reserve_thread_local(&mut self, size: Option<u64>) {
        self.thread_local = size;
    }

    /// The symbols that nothing defines, and that will fault when they are used.
    pub fn missing(&self) -> &BTreeSet<String> {
        &self.missing
    }

    /// Whether the stubs of PLT entries are to leave `%r11` and the flags alone, which is slower. Returns whether
    /// that is a change.
    pub fn preserve_in_stubs(&mut self, preserves: bool) -> bool {
        std::mem::replace(&mut self.stubs_preserve, preserves) != preserves
    }

    pub fn add_images(&mut self, count: usize) {
        self.images += count;
    }

    pub fn images(&self) -> usize {
        self.images
    }

    /// Stores a rewritten input under its own file name, which the linker puts in the symbol table.
    pub fn stage(&self, index: impl ToString, original: &Path, bytes: &[u8]) -> Result<PathBuf> {
        let name = original.file_name().unwrap_or("input".as_ref());
        self.directory.write(Path::new(&index.to_string()).join(name), bytes)
    }

    /// The runtime gets room for this many `stubs`, which `patch` fills in.
    pub fn run(&mut self, operands: &[Operand], stubs: u64, room: &Room) -> Result<Vec<u8>> {
        self.assemble_runtime(stubs)?;
        loop {
            let messages = match self.link(operands, room) {
                Ok(Ok(image)) if self.arrangement.correct(Image::parse(&image)?.data_end()) => continue,
                Ok(Ok(image)) => return Ok(image),
                Ok(Err(messages)) => messages,
                // The linker recurses to find what is reached, and a long enough chain of calls overflows its stack.
                Err(error) if self.options.drops_code && error.downcast_ref().is_some_and(Killed::has_crashed) => {
                    self.options.drops_code = false;
                    continue;
                }
                Err(error) => return Err(error),
            };
            // The dynamic linker lets anything define a name that the C library has too.
            let is_dynamic = self.options.libraries != 0;
            if is_dynamic && !self.options.allow_duplicates && only_glibc_repeats(&messages, operands) {
                self.options.allow_duplicates = true;
                continue;
            }
            let undefined: BTreeSet<String> = messages.lines().filter_map(undefined_symbol).map(String::from).collect();
            if !self.options.allow_undefined || undefined.is_subset(&self.missing) {
                return Err(explain(&messages, &undefined, operands).into());
            }
            self.missing.extend(undefined);
        }
    }

    fn assemble_runtime(&self, stubs: u64) -> Result<()> {
        let sizes = [
            ("STUBS", stubs as i64),
            ("STUB_SIZE", patch::stub_size(self.options.threads) as i64),
            ("STUBS_PRESERVE", self.stubs_preserve.into()),
            ("LIBRARIES", self.images as i64),
        ];
        let constants = sizes.into_iter().chain(crate::x86::slots::constants(self.options.threads));
        let mut command = self.directory.command("as");
        command.args(["--64", "-mx86-used-note=no", "-o", "runtime.o", "runtime.s"]);
        command.args(constants.map(|(name, value)| format!("--defsym=.L{name}={value}")));
        let output = run(&mut command, BINUTILS)?;
        ensure!(output.status.success(), "the assembler failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// The inner error is what the linker said.
    fn link(&self, operands: &[Operand], room: &Room) -> Result<Result<Vec<u8>, String>> {
        let constants = [
            ("BASE_DISTANCE", layout::IMAGE_START - layout::BASE_SLOT),
            ("GATE_AREA_SIZE", layout::GATE_AREA_SIZE),
            ("JUMP_TABLE_OFFSET", layout::JUMP_TABLE_OFFSET),
            ("SYSCALL_GATE_OFFSET", layout::SYSCALL_GATE * layout::GATE_SIZE),
        ];
        let mut script = include_str!("module.ld").to_string();
        for (name, value) in constants {
            script = script.replace(&format!("@{name}@"), &format!("{value:#x}"));
        }
        let [headers, sections] = self.arrangement.script()?;
        script = script.replace("@IMAGE_HEADERS@", &headers).replace("@IMAGES@", &sections);
        script = script.replace("@UNUSED@", if self.options.makes_copies { "" } else { exact::SECTION });
        let gaps =
            [("FRAME_INDEX", room.frame_index), ("FRAMES", room.frames), ("EXCEPTION_TABLES", room.exception_tables)];
        for (name, size) in gaps {
            // The linker refuses even an empty gap in a section that it leaves out.
            let gap = if size == 0 { String::new() } else { format!(". += {size};") };
            script = script.replace(&format!("@{name}_ROOM@"), &gap);
        }
        for (name, list, array) in [("INIT", INIT_SECTION, ".init_array"), ("FINI", FINI_SECTION, ".fini_array")] {
            let statement = |starter: &Starter| match starter {
                Starter::Library(number) => format!("KEEP(*({list}.{number}))\n"),
                Starter::Archive(file) => {
                    format!("KEEP(*/{file}:*(SORT_BY_INIT_PRIORITY({array}.*))) KEEP(*/{file}:*({array}))\n")
                }
            };
            let statements: String = self.options.starters.iter().map(statement).collect();
            script = script.replace(&format!("@LIBRARIES_{name}@"), &statements);
        }
        let flags = self.options.starters.iter().filter_map(|starter| match starter {
            Starter::Library(number) => Some(format!("KEEP(*({READY_SECTION}.{number}))\n")),
            Starter::Archive(_) => None,
        });
        script = script.replace("@LIBRARIES_READY@", &flags.collect::<String>());
        // The thread pointer comes at the next multiple of the alignment, so the executable's data must end at one.
        let pinned = self.thread_local.map(|size| {
            let zeros = "*(.tbss .tbss.* .gnu.linkonce.tb.* .tcommon)";
            format!("{zeros} . = ALIGN(. + {size}, ALIGNOF(.tdata)) - {size}; KEEP(*({THREAD_LOCAL_SECTION}))")
        });
        script = script.replace("@PROGRAM_THREAD_LOCAL@", &pinned.unwrap_or_default());
        // With shared objects `startup.c` runs the destructors, and the C library is to see none.
        let last = if self.options.libraries == 0 { "__sfi_destructors_start" } else { "__sfi_destructors_end" };
        script += &format!("PROVIDE_HIDDEN(__fini_array_start = {last});\n");
        // Each gets an address of its own, so that a fault can name it.
        for (index, name) in self.missing.iter().filter(|name| !name.contains('"')).enumerate() {
            script += &format!("\"{name}\" = __sfi_nowhere + {};\n", index % MISSING_ADDRESSES * 16);
        }
        let left_out = self.options.left_out.iter().filter(|name| !name.contains('"'));
        for (name, index) in left_out.zip(self.missing.len()..) {
            script += &format!("PROVIDE(\"{name}\" = __sfi_nowhere + {});\n", index % MISSING_ADDRESSES * 16);
        }
        self.directory.write("module.ld", script)?;

        // A response file, since there may be more objects than a command line holds.
        let mut arguments: Vec<OsString> = ["runtime.o", "interface.o", "--start-group"].map(Into::into).into();
        arguments.extend(self.options.drops_code.then(|| "--gc-sections".into()));
        arguments.extend(self.options.wanted.iter().map(|name| format!("--undefined={name}").into()));
        arguments.extend(self.wrapped.iter().map(|name| format!("--wrap={name}").into()));
        for operand in operands {
            arguments.push(if operand.is_whole { "--whole-archive" } else { "--no-whole-archive" }.into());
            arguments.push(operand.path.clone().into());
        }
        arguments.push("--end-group".into());
        if let Some(object) = &room.object {
            arguments.push(self.stage(operands.len(), "copies.o".as_ref(), object)?.into());
        }
        let escaped = |argument: &OsString| {
            argument.as_bytes().iter().flat_map(|&byte| [b'\\', byte]).chain([b'\n']).collect::<Vec<_>>()
        };
        self.directory.write("inputs", arguments.iter().flat_map(escaped).collect::<Vec<_>>())?;

        let mut command = self.directory.command("ld.bfd");
        command.args(["-m", "elf_x86_64", "-static", "-pie", "--no-dynamic-linker", "--eh-frame-hdr"]);
        command.args(["-z", "text", "-z", "now", "-z", "norelro", "-z", "noexecstack", "-z", "max-page-size=4096"]);
        command.args(["--hash-style=gnu", "-T", "module.ld", "-o", "module", "@inputs"]);
        command.args(self.options.allow_undefined.then_some("--no-demangle"));
        command.args(self.options.allow_duplicates.then_some("--allow-multiple-definition"));
        let output = run(&mut command, BINUTILS)?;
        let module = self.directory.path().join("module");
        Ok(match output.status.success() {
            true => Ok(fs::read(&module).with_context(|| format!("cannot read {}", module.display()))?),
            false => Err(String::from_utf8_lossy(&output.stderr).into()),
        })
    }
}

fn undefined_symbol(line: &str) -> Option<&str> {
    line.split_once("undefined reference to `")?.1.strip_suffix('\'')
}

/// Whether symbols are defined twice, and each time the later definition, which would lose, is the C library's.
fn only_glibc_repeats(messages: &str, operands: &[Operand]) -> bool {
    let is_in_glibc = |line: &str| operands.iter().any(|it| it.is_glibc && line.contains(&*it.path.to_string_lossy()));
    let with_previous = messages.lines().zip([""].into_iter().chain(messages.lines()));
    let mut verdicts = with_previous.filter_map(|(line, previous)| {
        let (place, _) = line.split_once("multiple definition of `")?;
        Some(is_in_glibc(place) || previous.ends_with(':') && is_in_glibc(previous))
    });
    verdicts.next() == Some(true) && verdicts.all(|it| it)
}

/// The shared object beside an archive that the linker complains of.
fn shared_object_beside(operand: &Operand, messages: &str) -> Option<PathBuf> {
    let is_blamed = !operand.is_glibc && messages.contains(&format!("{}(", operand.path.display()));
    Some(operand.original.with_extension("so")).filter(|path| is_blamed && path.is_file())
}

fn explain(messages: &str, undefined: &BTreeSet<String>, operands: &[Operand]) -> Details {
    let in_users_terms = |line: &str| {
        let line = line.trim_start_matches("ld.bfd:").trim_start().replace("interface.o", "--export");
        operands.iter().fold(line, |line, it| line.replace(&*it.path.to_string_lossy(), &it.original.to_string_lossy()))
    };
    // A line that ends in a colon only says where the next one is.
    let with_next = messages.lines().zip(messages.lines().skip(1).chain([""]));
    let is_warning =
        |(line, next): (&str, &str)| line.contains("warning: ") || line.ends_with(':') && next.contains("warning: ");
    let errors = with_next.filter(|&pair| !is_warning(pair)).map(|(line, _)| line);
    let mut lines: Vec<String> = errors.take(MOST_MESSAGES).map(in_users_terms).collect();
    let summary = match undefined.len() {
        0 => {
            format!("the linker failed: {}", lines.iter().find(|line| !line.ends_with(':')).map_or("", String::as_str))
        }
        count => {
            let names = Vec::from_iter(undefined.iter().map(String::as_str));
            let (names, rest) = names.split_at(count.min(MOST_NAMES));
            let mut summary = format!("undefined symbol{}: {}", if count == 1 { "" } else { "s" }, names.join(", "));
            if !rest.is_empty() {
                summary += &format!(" and {} more, which are listed last", rest.len());
                lines.extend(rest.chunks(NAMES_IN_A_LINE).map(|names| format!("also undefined: {}", names.join(", "))));
            }
            let is_cxx = |name: &String| CXX_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            if undefined.iter().any(|name| name.contains(" (version ")) {
                summary += "; a shared object wants a version that the libraries here lack, and an archive has only the newest";
            } else if undefined.iter().any(is_cxx) && !operands.iter().any(|it| it.original.ends_with("libstdc++.a")) {
                summary += "; C++ needs -lstdc++";
            } else if let Some(path) = operands.iter().find_map(|it| shared_object_beside(it, messages)) {
                summary += &format!(
                    "; an archive does not say what it needs, so add those libraries, or link {} instead",
                    path.display()
                );
            } else if !rest.is_empty() {
                summary += "; if the host supplies them all, use --import-undefined";
            }
            summary
        }
    };
    Details { summary, lines }
}
