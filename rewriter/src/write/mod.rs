//! The last phase for one object: puts the new code in it, and makes all that refers to code follow.
//!
//! | part | modules |
//! |---|---|
//! | code, symbols and relocations | `relink`, `join` |
//! | original bytes, and the tables that lead from them | `kept`, `image_table` |
//! | unwind and debug information | `unwind`, `debug`, `inlined_calls` |
//! | records for `sfi-link` and `sfi-inspect` | `exact`, `late_fields`, `needs`, `report`, `roots`, `stamp` |

pub mod debug;
pub mod exact;
pub mod image_table;
pub mod inlined_calls;
pub mod join;
pub mod kept;
pub mod late_fields;
pub mod needs;
pub mod relink;
pub mod report;
pub mod roots;
pub mod stamp;
pub mod unwind;
