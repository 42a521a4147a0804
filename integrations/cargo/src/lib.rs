//! Links a module and generates its stubs from a Cargo build script. `docs/builds.md` is the manual.
//!
//! ```ignore
//! sfi_build::Sandbox::new("z").library("z").header("zlib.h").build();
//! ```
//!
//! The crate then says `include!(concat!(env!("OUT_DIR"), "/z.rs"));`, which defines a module `z` with the stubs, and
//! `z::embedded` with the module itself.

#![forbid(unsafe_code)]

mod tools;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

/// What to put in a module, and how to describe it to the host. Paths are relative to the package.
pub struct Sandbox {
    name: String,
    link_arguments: Vec<OsString>,
    /// Only for the last link, as the one before it lacks the glue.
    profile_arguments: Vec<OsString>,
    stub_arguments: Vec<OsString>,
    /// `-I` and `-D`.
    header_flags: Vec<OsString>,
    has_glue: bool,
}

impl Sandbox {
    /// `name` is an identifier, for the files and the Rust module.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            link_arguments: Vec::new(),
            profile_arguments: Vec::new(),
            stub_arguments: Vec::new(),
            header_flags: Vec::new(),
            has_glue: false,
        }
    }

    /// An object or a library, by its path.
    pub fn input(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.link_args([Path::new(".").join(path)])
    }

    /// As `-l`.
    pub fn library(&mut self, name: &str) -> &mut Self {
        self.link_args(["-l", name])
    }

    pub fn export(&mut self, symbol: &str) -> &mut Self {
        self.link_args(["--export", symbol])
    }

    pub fn import(&mut self, symbol: &str) -> &mut Self {
        self.link_args(["--import", symbol])
    }

    /// Makes the module count what it runs, for the host to save as a profile.
    pub fn instrument(&mut self) -> &mut Self {
        self.profile_arguments.push("--instrument".into());
        self
    }

    /// Lays the module out by a profile. Several add up.
    pub fn profile(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.profile_arguments.extend(["--profile".into(), Path::new(".").join(path).into()]);
        self
    }

    /// Any other arguments of `sfi-link`.
    pub fn link_args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.link_arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// A path, or a name to search for. With none, the module's DWARF is read.
    pub fn header(&mut self, header: impl AsRef<Path>) -> &mut Self {
        self.stub_args([Path::new("--header"), header.as_ref()])
    }

    /// As `-I`.
    pub fn include(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.header_flags.extend(["-I".into(), folder.as_ref().into()]);
        self
    }

    /// As `-D`: `NAME` or `NAME=VALUE`.
    pub fn define(&mut self, definition: &str) -> &mut Self {
        self.header_flags.extend(["-D".into(), definition.into()]);
        self
    }

    /// Gives stubs to the headers' macros and inline functions too, unless `export` is used.
    pub fn glue(&mut self) -> &mut Self {
        self.has_glue = true;
        self
    }

    pub fn marshalling(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.stub_args([Path::new("--marshalling"), path.as_ref()])
    }

    /// Any other arguments of `sfi-stubs`.
    pub fn stub_args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.stub_arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Writes `NAME.rs` in `OUT_DIR`, and returns the module's path. A failure ends the build script.
    pub fn build(&self) -> PathBuf {
        self.try_build().unwrap_or_else(|message| {
            eprintln!("sfi-build: {message}");
            std::process::exit(1)
        })
    }

    pub fn try_build(&self) -> Result<PathBuf, String> {
        let name = &self.name;
        let folder = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set; call this from build.rs")?);
        let [module, stubs, glue, glue_object] =
            [".sfi", "_stubs.rs", "_glue.c", "_glue.o"].map(|suffix| folder.join(format!("{name}{suffix}")));
        let link = |more: &[OsString]| {
            let mut linker = tools::find("sfi-link")?;
            tools::run_and_watch(linker.arg("-o").arg(&module).args(more).args(&self.link_arguments), &module)
        };
        let generate = |language: &str, output: &Path| {
            let mut generator = tools::find("sfi-stubs")?;
            generator.arg(&module).args(["--lang", language, "--name", name, "-o"]).arg(&folder);
            tools::run_and_watch(generator.args(&self.header_flags).args(&self.stub_arguments), output)
        };

        let mut last_arguments = self.profile_arguments.clone();
        if self.has_glue {
            link(&[])?;
            generate("glue", &glue)?;
            let mut compiler = Command::new("cc");
            tools::run(
                compiler.args(["-c", "-O2", "-fPIE"]).args(&self.header_flags).arg(&glue).arg("-o").arg(&glue_object),
            )?;
            last_arguments.push(glue_object.into());
        }
        link(&last_arguments)?;
        generate("rust", &stubs)?;

        // The stubs start with attributes of their own, which `include!` would refuse.
        let source = format!(include_str!("module.rs.in"), name = name, stubs = stubs, module = module);
        let path = folder.join(format!("{name}.rs"));
        std::fs::write(&path, source).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        Ok(module)
    }
}
