//! One line on a terminal that says how far long work has come. A pipe or a file gets nothing.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Work that ends sooner shows nothing.
const PATIENCE: Duration = Duration::from_millis(400);
const TICK: Duration = Duration::from_millis(100);

static LINE: LazyLock<ProgressBar> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("{elapsed:>3} [{pos}/{len}] {wide_msg}").expect("a valid template");
    ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::hidden()).with_style(style)
});

/// For a tool's `main`. Without it, the other functions only count.
pub fn show() {
    let terminal = ProgressDrawTarget::stderr();
    if !terminal.is_hidden() {
        LINE.reset_elapsed();
        std::thread::spawn(move || {
            std::thread::sleep(PATIENCE);
            LINE.set_draw_target(terminal);
            LINE.enable_steady_tick(TICK);
        });
    }
}

/// There are this many more objects to rewrite.
pub(crate) fn expect(objects: usize) {
    LINE.inc_length(objects as u64);
}

pub(crate) fn rewriting<T>(file: &Path, work: impl FnOnce() -> T) -> T {
    let name = file.file_name().unwrap_or_default();
    stage(&format!("rewriting {}", name.display()));
    let result = work();
    LINE.inc(1);
    result
}

pub(crate) fn stage(name: &str) {
    LINE.set_message(sfi_verifier::escape(name).to_string());
}

pub(super) fn finish() {
    LINE.finish_and_clear();
}
