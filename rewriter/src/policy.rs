//! The choices that a user makes about guards.

use sfi_verifier::{Mode, Protect};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct Policy {
    /// Mask stray addresses into the domain, or check them and trap at the offending instruction
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// Guard loads too, or only stores and jumps
    #[arg(long, value_enum, default_value_t)]
    pub protect: Protect,
    /// Let several threads run in the domain at once, at some cost in speed
    #[arg(long)]
    pub threads: bool,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "--mode {} --protect {}{}",
            self.mode,
            self.protect,
            if self.threads { " --threads" } else { "" }
        )
    }
}
