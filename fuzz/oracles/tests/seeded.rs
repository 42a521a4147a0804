//! A few seconds of what the fuzz targets do.

use sfi_oracles::judge_file;
use sfi_oracles::program::Program;

#[test]
fn the_model_agrees_with_every_generated_program_that_is_accepted() {
    const PROGRAMS: u64 = 30_000;
    let mut accepted = [0, 0];
    for program in (0..2 * PROGRAMS).map(Program::from_seed) {
        accepted[usize::from(program.threads)] += u64::from(judge_file(program.module()));
    }
    let is_balanced = |count| (PROGRAMS / 5..PROGRAMS * 4 / 5).contains(count);
    assert!(accepted.iter().all(is_balanced), "{accepted:?} accepted: too one-sided a test");
}

#[test]
fn a_damaged_file_is_refused_or_still_safe() {
    const FILES: usize = 30_000;
    let intact = [false, true].map(|threads| sfi_oracles::module::build(&[], sfi_verifier::Protect::All, threads));
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..FILES {
        let mut file = intact[usize::from(random.bool())].clone();
        for _ in 0..random.usize(1..4) {
            let (position, any) = (random.usize(..0x260), random.u8(..));
            let run = random.choice([1, 1, 4, 8]).unwrap();
            file[position..][..run].fill(random.choice([0, 0xff, 0x10, any]).unwrap());
        }
        if random.u8(..16) == 0 {
            file.truncate(random.usize(..file.len()));
        }
        accepted += usize::from(judge_file(file));
    }
    assert!((FILES / 10..FILES * 9 / 10).contains(&accepted), "{accepted} accepted: too one-sided a test");
}
