//! Builds the modules in `guest/`, which the Python tests use too.

#![allow(dead_code, reason = "each test program uses a part")]

pub mod peers;
pub mod storm;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sfi_loader::Module;

/// Only there so that a wait for something that never comes is a failure.
pub const HANG: Duration = Duration::from_secs(120);

/// `name` is the module's, and must differ between options.
pub fn build(source: &str, name: &str, options: &[&str]) -> Module {
    let work = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME"));
    std::fs::create_dir_all(&work).unwrap();
    let source = format!("{}/tests/guest/{source}.c", env!("CARGO_MANIFEST_DIR"));
    let (object, module) = (format!("{name}.o"), format!("{name}.sfi"));
    let beside = Path::new(env!("CARGO_BIN_EXE_sfi-run")).with_file_name("sfi-link");
    let linker = if beside.exists() { beside } else { "sfi-link".into() };
    for command in [
        // Code that shares a section with x87 code would never take the quick ways.
        Command::new("gcc").args(["-O2", "-ffunction-sections", "-c", &source, "-o", &object]),
        Command::new(linker).args(["-o", &module, &object]).args(options),
    ] {
        assert!(command.current_dir(&work).status().expect("the tool is built or on PATH").success());
    }
    Module::open(work.join(module)).unwrap()
}
