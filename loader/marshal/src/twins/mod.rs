//! Lasting copies of a host's objects, for pointers of which nobody has said how long the library keeps them.
//!
//! A *twin* stands in the domain for one writable object, its *original*, at one address for as long as that lives. Only
//! the parts that the host has *offered* are ever copied in. Its pages lie in an arena, so they are closed until a call is
//! given them or touches them. Each run of open pages has a *baseline*, the bytes that both sides last agreed on. Whatever
//! differs from that on one side is copied to the other, as a call starts or ends.
//!
//! A *constant* is the copy of an object that cannot change. Many share a block, which stays open, so they need neither
//! system calls nor upkeep.
//!
//! An address is used again only once no word of the domain's memory points to it, as in a conservative garbage collector.
//! Until then a dead twin leaves a *grave*, where a touch is a fault that can be explained.
//!
//! | module | job |
//! |---|---|
//! | `ranges`, `labels` | what was offered, and to which parameters |
//! | `room` | free pages |
//! | `marks` | which pages the domain points to |
//! | `twin`, `constants` | the two kinds of copy |
//! | `table` | all of a domain's, and collecting them |

mod constants;
mod labels;
mod marks;
mod ranges;
mod room;
mod table;
mod twin;

pub use labels::Label;
pub use room::Handle;
pub use table::{Found, Key, Mortal, Placement, Twins};
pub use twin::{Misuse, Twin};
