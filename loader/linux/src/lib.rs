//! The arbiter: what a domain's system calls mean, and starting a module as Linux starts a process.
//!
//! Others may write the domain's memory meanwhile. So whatever is checked is copied out first, and only
//! buffers whose content does not matter go to the kernel in place.
//!
//! | module | job |
//! |---|---|
//! | `kernel` | the real system calls on the domain's buffers, and those that may block |
//! | `passages`, `beneath`, `directories`, `closing`, `public`, `grants` | what the host has granted |
//! | `files`, `given` | a domain's descriptors, and the files that it is given as it runs |
//! | `namespace`, `links` | staying inside all that |
//! | `pending`, `timers`, `signal_stack`, `modes`, `state` | what Linux would keep for a process and for a thread |
//! | `locks`, `temporary`, `descriptors`, `epoll`, `paths`, `mappings`, `futex`, `time`, `timer_calls`, `signals` | the system calls, by subject |
//! | `shared_copies` | keeping a shared mapping in step with the domain's writes to its file |
//! | `aliases` | `/dev/stdin` and the other names of a domain's own descriptors |
//! | `process`, `scheduling` | those that tell a domain about itself |
//! | `timer_thread` | waking a domain when a timer expires |
//! | `trace`, `refusals` | a finished call in words, and the last few that were refused |
//! | `dispatch` | the list of those that are offered |
//! | `arbiter` | the core's `Kernel` |
//! | `start`, `host` | the initial stack, and what a host asks of the arbiter |

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

mod aliases;
mod arbiter;
mod beneath;
mod closing;
mod descriptors;
mod directories;
mod dispatch;
mod epoll;
mod files;
mod futex;
mod given;
mod grants;
mod host;
#[allow(unsafe_code)]
mod kernel;
mod links;
mod locks;
mod mappings;
mod modes;
mod namespace;
mod passages;
mod paths;
mod pending;
mod process;
mod public;
mod refusals;
mod scheduling;
mod shared_copies;
mod signal_stack;
mod signals;
mod start;
mod state;
mod temporary;
mod time;
mod timer_calls;
mod timer_thread;
mod timers;
mod trace;

pub use arbiter::Arbiter;
pub use grants::Grants;
pub use host::{add_bytes, add_file, flushing, has_writable_file, remove_file};
pub use start::start;
pub use trace::Trace;
