//! How many guards of each kind a section has, for `sfi-inspect`.

#[derive(Clone, Copy)]
pub enum Guard {
    Load,
    Store,
    ThreadLocal,
    String,
    Jump,
    Call,
    Return,
    SavingReturn,
    StackPointer,
    Probe,
    SystemCall,
    AbsoluteAddress,
    Match,
}

#[derive(Default)]
pub struct Tally {
    pub guards: [u32; Guard::Match as usize + 1],
    /// The original offsets of the instructions that became traps.
    pub traps: Vec<u32>,
}
