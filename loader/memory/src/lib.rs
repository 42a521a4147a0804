//! A domain's address space: what is mapped in it, and the only ways to change that. It runs nothing.
//!
//! Everything below the module's data is fixed. From there up is the *heap area*, which the module
//! may rearrange and which is never executable. *Windows* in it show shared regions, and *arenas* hold
//! pages that the host fills on demand.
//!
//! It keeps these promises for the core:
//!
//! 1. The domain and its guard zones stay reserved for its whole life, so no host mapping can land in them (`space`).
//! 2. Only the verified code and the gates are ever executable, and never writable (`code`, `heap`).
//! 3. No `ret` runs on a stack that someone else can write (`returns`).
//! 4. The host gets no reference to bytes that can change under it, and no pointer that was not checked (`views`).
//! 5. What domains share of a module is in sealed files, so no domain's write shows in another (`code`, `data`).

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

mod areas;
mod arenas;
#[allow(unsafe_code)]
mod arguments;
#[allow(unsafe_code)]
mod code;
mod data;
mod extents;
mod heap;
mod map;
mod memory;
#[allow(unsafe_code)]
mod paging;
mod pinned;
#[allow(unsafe_code)]
mod region;
mod return_mode;
mod returns;
mod seeds;
mod segments;
#[allow(unsafe_code)]
mod shared_pages;
mod snapshot;
#[allow(unsafe_code)]
mod space;
#[allow(unsafe_code)]
mod views;
#[allow(unsafe_code)]
mod volatile;
mod windows;
#[allow(unsafe_code)]
mod words;

pub use areas::{STACK_BOTTOM, STACK_SIZE, is_on_own_stack};
pub use arguments::{Buffer, Futex};
pub use code::{Code, MakeFile};
pub use extents::Protection;
pub use heap::Placement;
pub use map::{Map, MapOptions};
pub use memory::Memory;
pub use paging::Pager;
pub use pinned::Pinned;
pub use region::{ForkStage, Region, copy_regions_at_fork};
pub use return_mode::RETURNS_BY_JUMP_SLOT;
pub use seeds::Seeds;
pub use snapshot::Snapshot;
pub use volatile::Volatile;
pub use windows::{Grant, pages_of};
pub use words::has_word_in;
