//! What a branch may find at its target, going by the target map.

use iced_x86::ConditionCode;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{LEGAL_TARGET, RETURN_SITE};

/// Each is true unless it has been ruled out. An address that is not executable faults, so needs no thought.
#[derive(Clone, Copy, PartialEq)]
pub struct Landings {
    pub illegal: bool,
    pub target: bool,
    pub site: bool,
}

impl Landings {
    pub fn at(offset: u32, image: &VerifiedImage) -> Self {
        let (target, site) = (image.is_target(offset), image.is_return_site(offset));
        Self { illegal: !target && !site, target, site }
    }

    /// After the map's byte was compared with `other`, which may be unknown, and a jump was not taken.
    pub fn past(jump: ConditionCode, other: Option<u8>, threads: bool) -> Self {
        let falls_through = |byte: u8, other: u8| match jump {
            ConditionCode::b => byte >= other,
            ConditionCode::be => byte > other,
            ConditionCode::a => byte <= other,
            ConditionCode::ae => byte < other,
            ConditionCode::e => byte != other,
            ConditionCode::ne => byte == other,
            _ => true,
        };
        let passes = |byte| other.map_or(0..=u8::MAX, |it| it..=it).any(|other| falls_through(byte, other));
        Self { illegal: passes(0), target: passes(LEGAL_TARGET), site: threads && passes(RETURN_SITE) }
    }
}
