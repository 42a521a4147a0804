//! The inside of a proxy: a shared object that stands in for a library, and runs that library in fault domains.
//!
//! `sfi-marshal` copies and checks each call. This crate is its caller for a program that knows nothing of domains.
//!
//! No frame of the loader's, and no lock, is ever beneath a callback. The library runs on a stack of its own, and asks for
//! a callback by *returning* from the domain. The program's function is then called from the stub, and the library is
//! resumed with its answer. So a callback may `longjmp`, throw, fork or switch coroutines, just as it could before.
//!
//! | module | job |
//! |---|---|
//! | `settings`, `report` | what the proxy was made with, and what it says on standard error |
//! | `frame` | the stubs' common code, and its frame |
//! | `program` | the program's memory and its C library |
//! | `format` | functions like `printf` |
//! | `windows` | large buffers, which are copied only as far as the library touches them |
//! | `files` | paths, descriptors and streams that the program passes |
//! | `tenant` | one domain, and the glue that runs the library in it |
//! | `activation`, `homes`, `waiting` | a call in progress, which domain serves it, and those that may have been left |
//! | `recipe`, `replicas` | objects that never change, of which each domain may have its own |
//! | `getters` | answers that need not be asked for again |
//! | `host` | all of those as a `Caller` |
//! | `proxy`, `steps`, `own_threads` | opening the proxy, and driving its calls |
//! | `entry` | where the stubs come in |

#![deny(unsafe_code)]
#![deny(clippy::disallowed_types)]

mod activation;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod files;
mod format;
#[allow(unsafe_code)]
mod frame;
mod getters;
mod homes;
mod host;
mod own_threads;
#[allow(unsafe_code)]
mod program;
mod proxy;
mod recipe;
mod replicas;
mod report;
mod settings;
mod steps;
mod tenant;
mod waiting;
mod windows;
