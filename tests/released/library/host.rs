//! Written for the first release's stubs. It is run as `host MODULE`.

#[path = "tiny_stubs.rs"]
mod tiny;

use sfi_tainted::{Record, Result, Tainted};

fn main() -> Result<()> {
    let mut library = tiny::Library::open(std::env::args().nth(1).expect("a module"))?;
    let s = &mut library.enter();
    let sides = tiny::box_::default().with(tiny::box_::width, 6).with(tiny::box_::height, 7);
    let area = tiny::area(s, sides)?.unverified();
    let twice = tiny::apply_function_fn::register(s, |_, value| Ok(2 * value.unverified()))?;
    let applied = tiny::apply(s, &twice, i64::from(tiny::SIDES))?.unverified();
    let total = tiny::total(s, &[1, 2, 3], 3)?.unverified();
    let mut filled = Tainted::new(vec![0; 3]);
    tiny::fill(s, &mut filled, 3)?;
    let [filled, name] = [filled.unverified(), tiny::name(s)?.unverified().unwrap_or_default()];
    println!("{area} {applied} {total} {} {}", filled.escape_ascii(), name.escape_ascii());
    Ok(())
}
