//! Many threads in one domain, from Rust. It is run as `crew_host MODULE`.

#[path = "crew_stubs.rs"]
mod crew;

use sfi_tainted::{Error, Result};

fn work(library: &crew::Library, number: i32) -> Result<()> {
    let s = &mut library.enter_shared();
    assert_eq!(crew::meet(s, 4)?.unverified(), 4);
    for round in 1..=500 {
        let job = crew::job_fn::register(s, move |_, value| Ok(value.unverified() + i64::from(number)))?;
        assert_eq!(crew::apply(s, &job, i64::from(round))?.unverified(), i64::from(round + number));
        assert_eq!(crew::sum(s, &[round, number], 2)?.unverified(), i64::from(round + number));
        assert_eq!(crew::my_calls(s)?.unverified(), i64::from(round));
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut library = crew::Library::open(std::env::args().nth(1).unwrap())?;
    std::thread::scope(|scope| {
        let library = &library;
        let threads = [0, 1, 2, 3].map(|number| scope.spawn(move || work(library, number)));
        threads.into_iter().try_for_each(|each| each.join().unwrap())
    })?;

    let s = &mut library.enter();
    let failing = crew::job_fn::register(s, |_, _| Err("on a worker".into()))?;
    assert!(matches!(crew::on_workers(s, &failing, 3), Err(Error::Host(error)) if error.to_string() == "on a worker"));
    library.reset()?;
    for _ in 0..2000 {
        let text = crew::shifting_text(&mut library.enter())?.unverified().unwrap();
        assert!(!text.contains(&0) && [1, 2000].contains(&text.len()));
    }
    println!("done");
    Ok(())
}
