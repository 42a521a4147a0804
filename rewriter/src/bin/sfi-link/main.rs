mod depfile;
mod foreign;
mod response;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser};
use sfi_rewriter::link::{self, Input, Request, Source};
use sfi_rewriter::read::input::File;
use sfi_rewriter::{Policy, output, provenance};

/// Links objects, archives, shared objects or an executable, with the C library, into a verified module
///
/// Whatever is not yet rewritten is rewritten first. Libraries are cached: see sfi-cache.
/// @FILE stands for the arguments in FILE. The output of `pkg-config --static --libs` may be given as it is.
#[derive(Parser)]
#[command(name = "sfi-link", version, after_help = EXAMPLES)]
struct Arguments {
    /// The module to write
    #[arg(short, value_name = "M.sfi", required_unless_present_any = ["list_files", "cached", "identify"])]
    output: Option<PathBuf>,
    /// Link nothing, and print the path of each file that would be read, ended by a zero byte
    #[arg(long, conflicts_with_all = ["output", "depfile"])]
    list_files: bool,
    /// Keep the module in the cache, where it may be already, and print its path
    #[arg(long, conflicts_with_all = ["output", "depfile", "list_files"])]
    cached: bool,
    /// Link nothing, and print each INPUT's digest, build ID and package as a line of JSON, as a module records them
    #[arg(long, conflicts_with_all = ["output", "depfile", "list_files", "cached", "libraries"])]
    identify: bool,
    /// Objects, archives and shared objects, rewritten or not, and at most one executable
    #[arg(value_name = "INPUT", required_unless_present = "libraries")]
    paths: Vec<PathBuf>,
    /// Link in a library, or a folder of them, for dlopen
    #[arg(long = "plugin", value_name = "PATH")]
    plugins: Vec<PathBuf>,
    /// Leave out a library that a shared object needs, such as libicuuc; its symbols then fault when they are used
    #[arg(long, value_name = "LIBRARY")]
    without: Vec<String>,
    /// Link libNAME.a, or libNAME.so if there is no archive
    #[arg(short, value_name = "NAME")]
    libraries: Vec<String>,
    /// Look for libraries here first
    #[arg(short = 'L', value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Look here too for the libraries that shared objects need
    #[arg(long = "rpath-link", value_name = "DIR", value_delimiter = ':')]
    run_directories: Vec<PathBuf>,
    /// Let the host use this symbol [default: the inputs' global functions, unless there is a main]
    #[arg(long = "export", value_name = "SYMBOL")]
    exports: Vec<String>,
    /// A function that the host will supply
    #[arg(long = "import", value_name = "SYMBOL")]
    imports: Vec<String>,
    /// Import each function that nothing defines
    #[arg(long)]
    import_undefined: bool,
    /// Link every member of the archives that follow
    #[arg(long, action = ArgAction::Append, num_args = 0, default_missing_value = "true")]
    whole_archive: Vec<bool>,
    /// End --whole-archive
    #[arg(long, action = ArgAction::Append, num_args = 0, default_missing_value = "false")]
    no_whole_archive: Vec<bool>,
    /// Remember whether --whole-archive is on
    #[arg(long, hide = true, action = ArgAction::Append, num_args = 0, default_missing_value = "true")]
    push_state: Vec<bool>,
    /// Go back to what --push-state remembered
    #[arg(long, hide = true, action = ArgAction::Append, num_args = 0, default_missing_value = "true")]
    pop_state: Vec<bool>,
    /// Link the archive member that defines this symbol, even if nothing uses it
    #[arg(short = 'u', value_name = "SYMBOL")]
    wanted: Vec<String>,
    /// Also write a rule for Make or Ninja that lists every file that was read
    #[arg(long, value_name = "FILE")]
    depfile: Option<PathBuf>,
    /// The target of that rule [default: the module]
    #[arg(long, value_name = "TARGET", requires = "depfile")]
    depfile_target: Option<PathBuf>,
    /// Make a symbol that nothing defines a fault when it is used, and not an error now
    #[arg(long)]
    allow_undefined: bool,
    /// Make a module that counts what it runs, for `sfi-run --profile-out` or a host to save as a profile
    #[arg(long, conflicts_with = "profiles")]
    instrument: bool,
    /// Lay the code out for the runs in this profile; several add up
    #[arg(long = "profile", value_name = "FILE")]
    profiles: Vec<PathBuf>,
    #[command(flatten)]
    policy: Policy,
    /// Give an executable no threads, even if it may start some
    #[arg(long, conflicts_with = "threads")]
    no_threads: bool,
}

const EXAMPLES: &str = "Examples:
  sfi-link -o app.sfi app.o -lz -lm
  sfi-link -o pdftotext.sfi /usr/bin/pdftotext
  sfi-link -o z.sfi -lz --export compress --export uncompress
  sfi-link -o shape.sfi shape.o vendor/libshape.so -lharfbuzz
  sfi-link -o plugin.sfi plugin.o --import host_log
  sfi-link -o png.sfi $(pkg-config --static --libs libpng) --depfile png.sfi.d
  sfi-link -o app.sfi app.o -lsqlite3 --profile app.profile
  sfi-link -o big.sfi @objects.txt --whole-archive libplugins.a --no-whole-archive -lstdc++";

/// glibc's allocator gives memory back between objects, and takes page faults to get it again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    output::run_tool("sfi-link", run)
}

fn run() -> Result<()> {
    let mut sources = Vec::new();
    let words = foreign::translate(response::expand(std::env::args_os().skip(1).collect(), &mut sources)?)?;
    let matches = Arguments::command().no_binary_name(true).get_matches_from(words);
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());

    if arguments.identify {
        let files = arguments.paths.iter().map(|path| File::read(path)).collect::<Result<Vec<_>>>()?;
        return output::print(&provenance::encode(&provenance::identify_afresh(&Vec::from_iter(&files))));
    }
    let paths = match &arguments.paths[..] {
        [only] => vec![installed(only.clone())],
        _ => arguments.paths,
    };
    let request = Request {
        inputs: inputs(paths, arguments.libraries, &matches)?,
        library_directories: arguments.directories,
        run_directories: arguments.run_directories,
        exports: arguments.exports,
        imports: arguments.imports,
        wanted: arguments.wanted,
        allow_undefined: arguments.allow_undefined,
        import_undefined: arguments.import_undefined,
        instrument: arguments.instrument,
        profiles: arguments.profiles,
        policy: arguments.policy,
        plugins: arguments.plugins,
        without: arguments.without,
        picks_threads: !arguments.no_threads,
    };
    if arguments.cached {
        output::progress::show();
        return output::print(&[link::stored::module(&request)?.as_os_str().as_encoded_bytes(), b"\n"].concat());
    }
    let Some(destination) = arguments.output else {
        let paths =
            link::sources(&request)?.into_iter().map(|path| [path.as_os_str().as_encoded_bytes(), b"\0"].concat());
        return output::print(&paths.flatten().collect::<Vec<_>>());
    };
    output::progress::show();
    let linked = link::link(&request)?;
    linked.warnings.iter().for_each(|warning| output::warn("sfi-link", warning));

    sources.extend(linked.sources);
    sources.push(std::env::current_exe().context("cannot find the running program")?);
    output::ensure_distinct(&destination, &sources)?;
    // The rule goes first: a new module beside an old rule would pass for up to date when it is not.
    if let Some(path) = &arguments.depfile {
        ensure!(*path != destination, "{}: it cannot be both the module and the depfile", path.display());
        output::ensure_distinct(path, &sources)?;
        let target = arguments.depfile_target.as_ref().unwrap_or(&destination);
        output::write_atomically(path, &depfile::text(target, &sources)?)?;
    }
    output::write_atomically(&destination, &linked.module)
}

/// If it is the only input, a bare name that no file here has may be that of a program in `PATH`.
fn installed(path: PathBuf) -> PathBuf {
    if path.exists() || path.as_os_str().as_encoded_bytes().contains(&b'/') {
        return path;
    }
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_program = |it: &PathBuf| it.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    std::env::split_paths(&folders).map(|folder| folder.join(&path)).find(is_program).unwrap_or(path)
}

enum Step {
    Add(Source),
    SetWhole(bool),
    Push,
    Pop,
}

/// Paths, libraries and switches count in the order that they were given.
fn inputs(paths: Vec<PathBuf>, libraries: Vec<String>, matches: &ArgMatches) -> Result<Vec<Input>> {
    let positions = |name| matches.indices_of(name).into_iter().flatten();
    let mut steps = BTreeMap::new();
    steps.extend(positions("paths").zip(paths.into_iter().map(Source::Path).map(Step::Add)));
    steps.extend(positions("libraries").zip(libraries.into_iter().map(Source::Library).map(Step::Add)));
    steps.extend(positions("whole_archive").map(|position| (position, Step::SetWhole(true))));
    steps.extend(positions("no_whole_archive").map(|position| (position, Step::SetWhole(false))));
    steps.extend(positions("push_state").map(|position| (position, Step::Push)));
    steps.extend(positions("pop_state").map(|position| (position, Step::Pop)));

    let (mut inputs, mut is_whole, mut pushed) = (Vec::new(), false, Vec::new());
    for step in steps.into_values() {
        match step {
            Step::Add(source) => inputs.push(Input { source, is_whole }),
            Step::SetWhole(setting) => is_whole = setting,
            Step::Push => pushed.push(is_whole),
            Step::Pop => is_whole = pushed.pop().context("--pop-state has no --push-state before it")?,
        }
    }
    Ok(inputs)
}
