//! Any code in a sound file: nothing accepted that the model finds unsafe.

#![no_main]

use sfi_oracles::program::Program;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The input is the choices behind a generated program, or the code itself.
    let program = match input {
        [0, policy, code @ ..] => Program { code: code.to_vec(), ..Program::from_tape(&[*policy]) },
        [_, tape @ ..] => Program::from_tape(tape),
        [] => return,
    };
    sfi_oracles::judge_file(program.module());
});
