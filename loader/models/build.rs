//! Copies the loader's files that hold locks, so that they use loom's threads and atomics. Their logic is untouched.

use std::path::Path;

/// No two may have the same last part, which names the copy.
const FILES: [&str; 15] = [
    "core/src/host/checkpoint.rs",
    "core/src/host/supervision.rs",
    "core/src/host/waiting.rs",
    "core/src/threads/bias.rs",
    "core/src/threads/group.rs",
    "core/src/threads/task.rs",
    "guest/src/shared.rs",
    "guest/src/thread_slots.rs",
    "os/src/lock.rs",
    "os/src/sync/fair.rs",
    "os/src/sync/finally.rs",
    "os/src/sync/fork.rs",
    "os/src/sync/mutex.rs",
    "os/src/watchdog.rs",
    "src/pool.rs",
];

const REPLACEMENTS: [(&str, &str); 8] = [
    ("std::", "crate::platform::"),
    ("rustix::", "crate::platform::rustix::"),
    // Nothing of loom's can be made in a constant, or from zeros.
    ("thread_local!", "loom::thread_local!"),
    ("const fn", "fn"),
    ("= const {", "= {"),
    ("pub struct Watch {", "#[derive(Default)] pub struct Watch {"),
    // Smaller numbers leave fewer steps to permute.
    ("[Count; 64] = [const { Count(AtomicUsize::new(0)) }; _]", "[Count; 2] = [0; 2].map(|it| Count(it.into()))"),
    ("STREAK_FOR_BIAS: u32 = 256", "STREAK_FOR_BIAS: u32 = 2"),
];

/// None for a line that `include!` refuses.
fn adapt(line: &str) -> Option<String> {
    if line.starts_with("//!") || line.starts_with("#![") {
        return None;
    }
    let line = REPLACEMENTS.iter().fold(line.to_owned(), |line, (old, new)| line.replace(old, new));
    // Each execution starts with statics of its own.
    Some(match line.trim_start().strip_prefix("static ").filter(|_| !line.contains("Cell::new")) {
        Some(rest) => format!("loom::lazy_static! {{ static ref {rest} }}\n"),
        None => line.replace("in &COUNTS", "in &*COUNTS") + "\n",
    })
}

fn main() -> std::io::Result<()> {
    let output = std::env::var_os("OUT_DIR").expect("Cargo sets it");
    for file in FILES {
        let source = Path::new("..").join(file);
        println!("cargo::rerun-if-changed={}", source.display());
        let text: String = std::fs::read_to_string(&source)?.lines().filter_map(adapt).collect();
        std::fs::write(Path::new(&output).join(source.file_name().expect("it is a file")), text)?;
    }
    Ok(())
}
