//! The parts of a module that verification finds, and that the loader is told of.

/// `memory_size` bytes at the page boundary `offset`: `bytes`, then zeros.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub offset: u32,
    pub bytes: &'a [u8],
    pub memory_size: u32,
    pub is_writable: bool,
    /// Where `bytes` start in the module's file, on a page boundary.
    pub file_offset: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// Untrusted text, with no zero byte. No two exports share one.
    pub name: String,
    pub offset: u32,
    pub kind: ExportKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportKind {
    /// A legal target.
    Function,
    /// An address in the image or at its end. Nothing says that it is mapped, or for how far.
    Data,
}
