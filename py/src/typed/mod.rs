//! Calls and values with C's types, for `sfi.stubs.runtime`.
//!
//! This has the common cases: numbers, pointers, fields and buffers. Whatever is rare, it asks of the Python classes that
//! extend these. Each module uses only those before it.
//!
//! | module | job |
//! |---|---|
//! | `names`, `recycling`, `ctype` | C's types, and numbers |
//! | `owner`, `memory` | what keeps memory alive, and a domain between two resets |
//! | `place` | reading values |
//! | `buffers`, `store` | writing them, which for a pointer may make a twin |
//! | `methods`, `member` | what Python sees of those |
//! | `plan`, `call`, `quick`, `stub` | calls, with the loader's frames, lengths and checks |
//! | `incoming` | the same for callbacks |

mod buffers;
mod call;
pub mod ctype;
pub mod incoming;
pub mod member;
pub mod memory;
mod methods;
pub mod names;
pub mod owner;
pub mod place;
mod plan;
mod quick;
#[allow(unsafe_code)]
mod recycling;
pub mod store;
pub mod stub;
