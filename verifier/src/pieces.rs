//! Checks large code in pieces, on several threads, and joins what the passes have found.
//!
//! A pass leaves nothing open after a `ret`: no guard goes on past one, and `%rsp` has been tried. So a piece that
//! ends with a `ret` can be checked alone, and the next starts as the code itself does. Where to cut is only a
//! guess. Unless every piece passes and ends so, one pass over all the code gives the verdict.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use iced_x86::{Code, Decoder, DecoderOptions};

use crate::Segment;
use crate::code::{self, Findings};
use crate::notes::Claim;
use crate::report::Report;

const PIECE_SIZE: usize = 1 << 20;

/// Less code than this is not worth a thread.
const SMALLEST_TO_CUT: usize = 4 * PIECE_SIZE;

/// A decoding that starts inside an instruction nearly always falls into step within this many.
const INSTRUCTIONS_TO_SETTLE: usize = 64;

/// How far past a multiple of the piece size a cut may be.
const SEARCH_LENGTH: usize = 32 << 10;

/// Lends the verifier threads. No verdict depends on what it does.
pub trait Workers: Sync {
    /// Calls `work` on as many threads at once as it likes. More than `most` would find nothing to do.
    fn share(&self, most: usize, work: &(dyn Fn() + Sync));

    /// Hears of bytes of the module that the verifier does not expect to read again.
    fn done_with(&self, _bytes: &[u8]) {}
}

/// A thread for each processor.
pub(crate) struct AllProcessors;

impl Workers for AllProcessors {
    fn share(&self, most: usize, work: &(dyn Fn() + Sync)) {
        thread::scope(|scope| {
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(most) {
                // If there can be no more threads, the others do more.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }
}

pub(crate) fn check(code: Segment<'_>, claim: Claim, workers: &dyn Workers, report: &mut Report) -> Findings {
    let mut findings = in_pieces(code, claim, workers).unwrap_or_else(|| {
        let mut findings = Findings::of_gate_area(code);
        findings.add(code::check(code, claim, report));
        findings
    });
    findings.finish(code, claim, report);
    findings
}

fn in_pieces(code: Segment<'_>, claim: Claim, workers: &dyn Workers) -> Option<Findings> {
    let size = Some(code.bytes.len()).filter(|&size| size >= SMALLEST_TO_CUT)?;
    let cuts = (PIECE_SIZE..size).step_by(PIECE_SIZE).filter_map(|near| cut_after(code.bytes, near));
    let bounds: Vec<usize> = [0].into_iter().chain(cuts).chain([size]).collect();
    workers.done_with(code.bytes);

    let next = AtomicUsize::new(0);
    let passed = Mutex::new((0, Findings::of_gate_area(code)));
    workers.share(bounds.len() - 1, &|| {
        while let Some(&[start, end]) = bounds.windows(2).nth(next.fetch_add(1, Relaxed)) {
            let piece = Segment { offset: code.offset + start as u32, bytes: &code.bytes[start..end], ..code };
            let mut report = Report::default();
            let findings = code::check(piece, claim, &mut report);
            workers.done_with(piece.bytes);
            if !report.is_clean() || end != size && !findings.ends_with_return {
                return;
            }
            let Ok(mut passed) = passed.lock() else { return };
            passed.1.add(findings);
            passed.0 += 1;
        }
    });
    let (count, findings) = passed.into_inner().ok()?;
    (count == bounds.len() - 1).then_some(findings)
}

/// The end of what looks like a `ret`, soon after `near` and before the end of the code.
fn cut_after(code: &[u8], near: usize) -> Option<usize> {
    let bytes = code.get(near..(near + SEARCH_LENGTH).min(code.len() - 1))?;
    let mut instructions = Decoder::with_ip(64, bytes, near as u64, DecoderOptions::NONE).into_iter();
    instructions.nth(INSTRUCTIONS_TO_SETTLE);
    Some(instructions.find(|instruction| instruction.code() == Code::Retnq)?.next_ip() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::{BASE_SLOT, IMAGE_START};
    use crate::{Kind, Mode, Protect};

    const START: u32 = IMAGE_START + (1 << 20);
    const CLAIM: Claim =
        Claim { version: 2, mode: Mode::Sandbox, protect: Protect::All, threads: false, kind: Kind::Library };

    /// Guarded returns at every alignment, with an x87 and an AVX-512 instruction in different pieces.
    fn code() -> Vec<u8> {
        let mut code = Vec::new();
        for count in 0..200_000 {
            code.extend(&[0x90; 8][..count % 8]);
            code.extend(match count {
                70_000 | 150_000 => &b"\xd9\xee"[..],
                110_000 => b"\x62\xf1\x7d\x48\xef\xc0",
                _ => b"",
            });
            code.extend(b"\x44\x8b\x1c\x24\x65\x67\x41\x80\xbb\0\0\0\xf0\0\x76\xf0\x4c\x03\x1d");
            code.extend(BASE_SLOT.wrapping_sub(START + code.len() as u32 + 4).to_le_bytes());
            code.extend(b"\x4c\x89\x1c\x24\xc3");
        }
        code
    }

    fn segment(bytes: &[u8]) -> Segment<'_> {
        Segment { offset: START, bytes, memory_size: bytes.len() as u32, is_writable: false, file_offset: 0 }
    }

    struct Idle;

    impl Workers for Idle {
        fn share(&self, _: usize, _: &(dyn Fn() + Sync)) {}
    }

    #[test]
    fn pieces_find_what_one_pass_does() {
        let (code, mut report) = (code(), Report::default());
        let mut ours = in_pieces(segment(&code), CLAIM, &AllProcessors).expect("every piece passes");
        let whole = check(segment(&code), CLAIM, &Idle, &mut report);
        ours.finish(segment(&code), CLAIM, &mut report);
        assert!(report.is_clean());
        assert!(ours.targets.chunks().eq(whole.targets.chunks()));
        ours.return_checks.sort_by_key(|check| check.start);
        assert!(ours.return_checks == whole.return_checks && whole.return_checks.len() == 200_000);
        assert!(ours.first_lazy_page == whole.first_lazy_page && whole.first_lazy_page.is_some());
        assert_eq!(ours.facts.vector_registers(), crate::VectorRegisters::Zmm);
    }

    #[test]
    fn workers_that_do_nothing_pass_nothing() {
        let (mut code, mut report) = (code(), Report::default());
        code.extend(b"\x0f\x05");
        check(segment(&code), CLAIM, &Idle, &mut report);
        assert!(!report.is_clean());
    }
}
