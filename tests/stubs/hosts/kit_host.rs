#[path = "kit_stubs.rs"]
mod kit;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use kit::{Sandbox, node, operation_fn};
use sfi_tainted::{Config, Error, Module, Ptr, Record, Result, Tainted};

#[cfg(native)]
#[unsafe(no_mangle)]
extern "C" fn host_scale(value: f64, _: *const u8) -> f64 {
    value * 10.0
}

#[track_caller]
fn fails<T>(outcome: Result<T>, start: &str) {
    let message = outcome.err().unwrap().to_string();
    assert!(message.starts_with(start), "{message}");
}

fn taint(s: &mut Sandbox) -> Result<()> {
    let five = kit::add_ten(s, -5)?;
    assert_eq!((five * 2 + five).in_range(0..=15)?, 15);
    assert_eq!((kit::subtract_from(s, five, i32::MIN + 5)? - 1).unverified(), i32::MAX);
    fails(five.in_range(0..5), &format!("{}:{}:", file!(), line!()));
    fails(five.checked_div(five - 5), &format!("{}:{}:", file!(), line!()));
    assert_eq!(kit::greeting_length(s)?.unverified(), 5);
    assert_eq!(kit::ask_host(s)?.unverified(), 15);
    assert_eq!((kit::ANSWER, kit::GREETING), (42, &b"hi\n\"there\" */ \xff"[..]));
    Ok(())
}

fn copies(s: &mut Sandbox) -> Result<()> {
    assert_eq!(kit::sum(s, &[1, 2, 3], 3)?.unverified(), 6);
    fails(kit::sum(s, &[1, 2, 3], 4), "sum: values: its length is 4 elements, and its buffer has 3");
    let mut values = Tainted::new(vec![1, 2, 3]);
    kit::negate(s, &mut values, 2)?;
    assert!(kit::negate(s, &mut values, -1).is_err());
    assert_eq!(values.unverified(), [-1, -2, 3]);
    let (mut text, mut size) = (Tainted::new(vec![0; 9]), Tainted::new(9));
    kit::fill(s, &mut text, &mut size)?;
    assert_eq!(text.clone().unverified()[..size.in_range(..=9)? as usize], *b"abc");
    let word = s.copy_in(b"x")?;
    kit::format(s, &mut text, 9, "%d %.1f %s", &[&-1_i16, &2.5_f32, &word.ptr()])?;
    assert_eq!(text.unverified(), b"-1 2.5 x\0");
    assert_eq!(kit::shout(s, c"hey")?.unverified(), Some(b"HEY".to_vec()));
    assert_eq!(kit::released(s)?.unverified(), 1);
    assert_eq!(kit::text_length(s, Ptr::NULL)?.unverified(), 99);
    fails(kit::text_length(s, "a\0b"), "text_length: text: a C string cannot hold a zero");
    fails(kit::overlong(s, &mut size), "overlong: its result: ");
    Ok(())
}

fn pointers(s: &mut Sandbox) -> Result<()> {
    let head = kit::list(s)?;
    let second = s.read(head.field(node::next))?;
    assert_eq!(s.read_string(s.read(second.field(node::name))?, 7)?.unverified(), b"second");
    assert_eq!(s.read(kit::primes(s)?.at(3)?)?.unverified(), 7);
    fails(second.field(node::cells).at(3), &format!("node.cells: {}:{}:", file!(), line!()));
    let null = s.read(second.field(node::next))?;
    fails(s.read(null.field(node::class)), "node.class: the 4 bytes at 0x0");
    fails(s.write_bits(null, node::high, 1), "node.high: ");
    fails(null.non_null(), &format!("{}:{}:", file!(), line!()));
    assert_eq!(s.read(second)?.get_bits(node::high).unverified(), -3);
    let made = s.copy_in(&[node::default().with(node::next, head).with_bits(node::high, -16)])?;
    assert_eq!(kit::walk(s, &made)?.unverified(), -16);
    if !cfg!(native) {
        let wild = kit::wild(s)?;
        assert!(matches!(s.read(wild), Err(Error::BadRange { .. })));
        assert!(matches!(kit::endless(s), Err(Error::BadRange { about: "endless: its result", .. })));
    }
    Ok(())
}

fn callbacks(library: &mut kit::Library) -> Result<()> {
    let s = &mut library.enter();
    let adder = kit::adder(s)?;
    assert_eq!(operation_fn::call(s, adder, 20, 1)?.unverified(), 21);
    let state = Arc::new(100);
    let held = state.clone();
    let multiply = operation_fn::register(s, move |s, a, b| Ok(kit::add(s, a * b, *held)?.unverified()))?;
    kit::keep_operation(s, &multiply)?;
    assert_eq!(kit::use_operation(s)?.unverified(), 112);
    drop(multiply);
    assert_eq!(Arc::strong_count(&state), 1);
    assert!(matches!(kit::use_operation(s), Err(Error::Host(_))));
    assert!(matches!(kit::add(s, 1, 1), Err(Error::NeedsReset)));

    library.reset()?;
    let s = &mut library.enter();
    let panics = operation_fn::register(s, |_, _, _| std::panic::panic_any(7))?;
    let payload = catch_unwind(AssertUnwindSafe(|| kit::apply(s, &panics, 1, 2))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&7));
    library.reset()?;
    assert!(cfg!(native) || matches!(kit::crash(&mut library.enter()), Err(Error::Fault(_))));
    Ok(())
}

fn main() -> Result<()> {
    let mut builder = kit::Library::builder(&Module::open("kit.sfi")?, Config::new())?;
    kit::import_host_scale(&mut builder, |_, value, _| Ok(value.in_range(0.0..9.0)? * 10.0));
    let mut library = builder.start()?;
    taint(&mut library.enter())?;
    copies(&mut library.enter())?;
    pointers(&mut library.enter())?;
    callbacks(&mut library)
}
