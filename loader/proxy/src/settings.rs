//! What a proxy was made with. `rpc-stubs/sfi_stubs/proxy/build.py` writes this as JSON.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use serde::Deserialize;
use sfi_loader::{Config, Error, Grant};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The library's, as it can be printed.
    pub name: String,
    /// By their stubs' numbers.
    pub functions: Vec<String>,
    pub protect: String,
    /// Whether each object gets a domain of its own.
    pub is_independent: bool,
    /// Whether a domain is reset between two objects.
    pub is_fresh: bool,
    /// Whether any function takes a path, a descriptor or a stream.
    pub takes_files: bool,
    pub seconds: Option<f64>,
    pub memory_limit: u64,
    pub has_stdout: bool,
    pub has_system: bool,
    /// Each path's bytes, those of the library's name for it, and whether it can be written.
    pub directories: Vec<(Vec<u8>, Option<Vec<u8>>, bool)>,
}

impl Settings {
    pub fn timeout(&self) -> Option<Duration> {
        self.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    }

    pub fn config(&self) -> Result<Config, Error> {
        let mut config = Config::new();
        config.name(&self.name).memory_limit(self.memory_limit);
        if let Some(limit) = self.timeout() {
            config.timeout(limit);
        }
        if self.has_system {
            config.system()?;
        }
        for (path, name, is_writable) in &self.directories {
            let (path, grant) = (OsStr::from_bytes(path), if *is_writable { Grant::Writable } else { Grant::ReadOnly });
            match name {
                Some(name) => config.directory_as(path, OsStr::from_bytes(name), grant)?,
                None => config.directory(path, grant)?,
            };
        }
        Ok(config)
    }
}
