//! Copies code in a linked module: all of it with counters, to make a profile, or the part that a profile shows to be hot.
//!
//! **At each block of a copy, the registers and memory are what they would be at that block of the original,** but for
//! return addresses, which may name either. So control may pass between the two at any block, and the original
//! serves as the cold part of each function. An inlined callee still has its frame, with the original's return address in it.
//! A profile only chooses among such copies, so a wrong one cannot change what the module computes.
//!
//! | step | module |
//! |---|---|
//! | find the functions and their blocks | `functions`, with `blocks`, `entrances` and `frames` |
//! | choose what to write, as a `graph` | `counters`, or `profile`, `hot` and `order` |
//! | write it | `emit` |
//! | describe it to unwinders, and to debuggers | `frame_tables`, and `room` with `lines` |
//! | lead the original into it | `redirect` |

mod blocks;
mod counters;
mod emit;
mod entrances;
mod frame_tables;
mod frames;
mod functions;
mod graph;
mod hot;
mod lines;
mod order;
mod profile;
mod redirect;
mod room;

use anyhow::{Result, ensure};
use sfi_verifier::VerifiedImage;

use super::image::Image;

use functions::Functions;
pub use profile::Profile;
pub use room::Room;

const MOST_ATTEMPTS: u32 = 16;

pub enum Purpose {
    Instrument,
    Optimise(Profile),
}

pub enum Outcome {
    /// With what the user should know of the profile.
    Module(Vec<u8>, Option<String>),
    /// The module must be linked again, with this in it.
    Needs(Room),
}

/// `room` is what the module was linked with. What the copies need of it hardly ever depends on an address.
pub fn add(module: &VerifiedImage, purpose: &Purpose, room: &Room) -> Result<Outcome> {
    let mut image = Image::parse(module.bytes())?;
    let functions = Functions::find(&image, module)?;
    let (graph, counters, warning) = match purpose {
        Purpose::Instrument => {
            let counters = profile::blank(&functions);
            (counters::graph(&functions, image.symbol(room::COUNTERS_SYMBOL).unwrap_or(0)), Some(counters), None)
        }
        Purpose::Optimise(profile) => {
            let (counts, warning) = profile.counts_for(&functions);
            (order::arrange(hot::graph(&functions, &counts)), None, warning)
        }
    };
    let start = image.section(room::CODE_SECTION).start;
    let copies = emit::emit(&functions, &graph, start, module.has_threads())?;
    let tables = frame_tables::Tables::new(&image, &functions, &copies)?;
    let needed = |attempt| Room::new(&image, &functions, &copies, &tables, counters.as_deref(), attempt);
    if needed(room.attempt)? != *room {
        ensure!(room.attempt < MOST_ATTEMPTS, "the copies of the code change each time that they are given room");
        return Ok(Outcome::Needs(needed(room.attempt + 1)?));
    }
    if let Some(counters) = counters {
        image.write(image.symbol(room::COUNTERS_SYMBOL)?, counters)?;
    }
    tables.install(&mut image)?;
    redirect::redirect(&mut image, &functions, &copies)?;
    image.write(start, copies.code)?;
    Ok(Outcome::Module(image.edited(), warning))
}
