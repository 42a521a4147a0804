//! What `cpuid` tells a domain: the machine, less the features that the verifier refuses and the
//! number of the processor that answered.

use std::arch::x86_64::__cpuid_count;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// Basic leaves in the table. As many extended ones follow.
pub const LEAVES: u32 = 0x20;
/// The last stands for all from there up.
pub const SUBLEAVES: u32 = 16;
const EXTENDED: u32 = 0x8000_0000;

#[repr(C)]
pub struct Entry {
    registers: [AtomicU32; 4],
    filled: AtomicBool,
}

/// Filled on demand, because each real `cpuid` is a trip to the hypervisor. gates.s reads it too.
pub static TABLE: [Entry; (2 * LEAVES * SUBLEAVES) as usize] =
    [const { Entry { registers: [const { AtomicU32::new(0) }; 4], filled: AtomicBool::new(false) } }; _];

/// `%eax`, `%ebx`, `%ecx` and `%edx`.
pub fn answer(leaf: u32, subleaf: u32) -> [u32; 4] {
    let row = match leaf {
        0..LEAVES => leaf,
        _ if leaf.wrapping_sub(EXTENDED) < LEAVES => leaf - EXTENDED + LEAVES,
        _ => return [0; 4],
    };
    let subleaf = subleaf.min(SUBLEAVES - 1);
    let entry = &TABLE[(row * SUBLEAVES + subleaf) as usize];
    if !entry.filled.load(Ordering::Acquire) {
        let has_subleaves = matches!(leaf, 4 | 7 | 0xb | 0xd | 0x8000_001d);
        let values = match subleaf {
            1.. if !has_subleaves => answer(leaf, 0),
            _ => ask(leaf, subleaf),
        };
        for (register, value) in entry.registers.iter().zip(values) {
            register.store(value, Ordering::Relaxed);
        }
        entry.filled.store(true, Ordering::Release);
    }
    (entry.registers.each_ref()).map(|register| register.load(Ordering::Relaxed))
}

fn ask(leaf: u32, subleaf: u32) -> [u32; 4] {
    let first = leaf & EXTENDED;
    let mask = visible(leaf, subleaf);
    if mask == [0; 4] || leaf != first && leaf > answer(first, 0)[0] {
        return [0; 4];
    }
    let real = __cpuid_count(leaf, subleaf);
    let real = [real.eax, real.ebx, real.ecx, real.edx];
    std::array::from_fn(|index| real[index] & mask[index])
}

fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |mask, number| mask | 1 << number)
}

/// The bits that a domain sees. A feature that is not listed, or not yet invented, is absent.
fn visible(leaf: u32, subleaf: u32) -> [u32; 4] {
    const ALL: u32 = u32::MAX;
    match (leaf, subleaf) {
        // Vendor, caches, brand and address sizes.
        (0 | 2 | 4 | EXTENDED | 0x8000_0002..=0x8000_0006 | 0x8000_001d, _) => [ALL; 4],
        (0x8000_0008, _) => [ALL, 0, ALL, 0],
        // Less the APIC identifier, and MONITOR, VMX and SMX.
        (1, _) => [ALL, 0x00ff_ffff, !bits(&[3, 5, 6]), ALL],
        (7, 0) => [
            ALL,
            // BMI1, AVX2, BMI2, ERMS, AVX-512 F and DQ, RDSEED, ADX, IFMA, CLFLUSHOPT, CLWB, CD,
            // SHA, BW, VL.
            bits(&[3, 5, 8, 9, 16, 17, 18, 19, 21, 23, 24, 28, 29, 30, 31]),
            // VBMI, VBMI2, GFNI, VAES, VPCLMULQDQ, VNNI, BITALG, VPOPCNTDQ.
            bits(&[1, 6, 8, 9, 10, 11, 12, 14]),
            // FSRM, VP2INTERSECT, FP16.
            bits(&[4, 8, 23]),
        ],
        (7, 1) => [
            // SHA512, SM3, SM4, AVX-VNNI, BF16, three fast string forms, AVX-IFMA.
            bits(&[0, 1, 2, 4, 5, 10, 11, 12, 23]),
            0,
            0,
            // AVX-VNNI-INT8, AVX-NE-CONVERT, AVX-VNNI-INT16.
            bits(&[4, 5, 10]),
        ],
        // Topology, less the x2APIC identifier. glibc divides the cache by it.
        (0xb, _) => [ALL, ALL, ALL, 0],
        // The state components up to AVX-512, and none of the later forms of `xsave`.
        (0xd, 0) => [0xe7, ALL, ALL, 0],
        (0xd, 2 | 5..=7) => [ALL; 4],
        (0x8000_0001, _) => [
            ALL,
            0,
            // LAHF, LZCNT, SSE4a, misaligned SSE, PREFETCHW, topology extensions.
            bits(&[0, 5, 6, 7, 8, 22]),
            // Less RDTSCP, which gives the processor's number, and 3DNow!.
            !bits(&[27, 30, 31]),
        ],
        // Invariant TSC.
        (0x8000_0007, _) => [0, 0, 0, bits(&[8])],
        // ThreadGroup in a core.
        (0x8000_001e, _) => [0, 0xff00, 0, 0],
        _ => [0; 4],
    }
}
