//! Where the host has passed an object, for errors.

use std::sync::Arc;

/// Such as "crc32: argument buf", or "z_stream.next_in". It is escaped.
pub type Label = Arc<str>;

const MOST_LABELS: usize = 6;

/// Any of them may be the one by which the library has kept a pointer.
#[derive(Clone, Default)]
pub struct Labels(Vec<Label>);

impl Labels {
    #[inline]
    pub fn add(&mut self, label: &Label) {
        if !self.0.iter().rev().any(|known| Arc::ptr_eq(known, label) || known == label) {
            // The first are the likeliest to have been kept, and the last is the likeliest to have been misused.
            self.0.truncate(MOST_LABELS - 1);
            self.0.push(label.clone());
        }
    }

    pub fn describe(&self) -> String {
        self.0.join(", or ")
    }

    /// `fate` is such as "been freed".
    pub fn describe_late_use(&self, fate: &str) -> String {
        format!("{}: the library used it after it had {fate}", self.describe())
    }
}
