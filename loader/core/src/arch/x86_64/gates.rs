//! The gate area's code: `gates.s`, and the jump table that [`GateArea::build`] puts after it.

use std::arch::global_asm;
use std::mem::offset_of;

use sfi_memory::RETURNS_BY_JUMP_SLOT;
use sfi_module::{Error, Offset};
use sfi_os::lock::{BiasedLock, HAS_BORROWERS};
use sfi_verifier::layout::{
    BASE_SLOT, CPUID_SYSCALL, GATE_AREA_SIZE, GATE_SIZE, JUMP_TABLE_OFFSET, MAP_DISTANCE, RETURN_GATE, RETURN_SITE,
    SYSCALL_GATE, private,
};
use sfi_verifier::{VectorRegisters, VerifiedImage};

use crate::arch::frames::{DECLINES, HAS_VECTORS, ImportFrame, PREPENDS, Resume, Slot, Stub, SyscallFrame, XSAVE_SIZE};
use crate::arch::registers::{Arguments, Results};
use crate::arch::{machine, quick_syscalls};
use crate::context::{CallFrame, Context, Flags, GateState, UNSTAMPED};

/// Stands for the offset from `%fs` of the thread's [`GateState`].
const PLACEHOLDER: i32 = 0x7a5b_3c00;

/// x87, SSE, AVX and the three parts of AVX-512, which end by `XSAVE_SIZE` in the standard format.
const XSAVE_MASK: u32 = 0xe7;

// The gates call Rust with the stack aligned: a frame lies at 8 modulo 16.
const _: () = assert!(size_of::<ImportFrame>() % 16 == 8 && size_of::<SyscallFrame>() == 168);
const _: () = assert!(size_of::<Slot>() == 32 && size_of::<GateState>() <= 256);

global_asm!(
    include_str!("gates.s"),
    FRAME = const PLACEHOLDER,
    KNOWN_GS = const PLACEHOLDER + offset_of!(GateState, known_gs) as i32,
    SHARES_GS = const PLACEHOLDER + offset_of!(GateState, shares_gs) as i32,
    CONTEXT_SECRET = const offset_of!(Context, secret),
    FRAME_CONTEXT = const offset_of!(CallFrame, context),
    CONTEXT_BASE = const offset_of!(Context, base),
    CONTEXT_FLAGS = const offset_of!(Context, flags),
    CONTEXT_TABLE = const offset_of!(Context, entries),
    CONTEXT_TABLE_LENGTH = const offset_of!(Context, entries) + size_of::<usize>(),
    CONTEXT_ON_SYSCALL = const offset_of!(Context, handlers.on_syscall),
    CONTEXT_ON_QUICK_SYSCALL = const offset_of!(Context, handlers.on_quick_syscall),
    CONTEXT_ON_DIRECT_RETURN = const offset_of!(Context, handlers.on_direct_return),
    CONTEXT_STACK = const offset_of!(Context, stack_pointer),
    RETURNS_BY_JUMP = const RETURNS_BY_JUMP_SLOT,
    CONTEXT_HAS_VIEWS = const offset_of!(Context, has_views),
    SHARING = const Flags::SHARING.bits(),
    CONTEXT_DEADLINE = const offset_of!(Context, direct_deadline),
    CONTEXT_CANCEL_WORD = const offset_of!(Context, cancel_word),
    CONTEXT_HAS_MET_HOST = const offset_of!(Context, has_met_host),
    STACK_FLOOR = const PLACEHOLDER + offset_of!(GateState, stack_floor) as i32,
    STACK_SPAN = const PLACEHOLDER + offset_of!(GateState, stack_span) as i32,
    CONTEXT_USERS = const offset_of!(Context, users),
    HAS_BORROWERS = const HAS_BORROWERS,
    WATCH = const PLACEHOLDER + offset_of!(GateState, watch) as i32,
    TICKS = const PLACEHOLDER + offset_of!(GateState, watch.ticks) as i32,
    ATTENTION = const PLACEHOLDER + offset_of!(GateState, watch.attention) as i32,
    SLOT_CLOSURE = const offset_of!(Slot, closure_address),
    SLOT_STUB = const offset_of!(Slot, stub_address),
    STUB_INTEGERS = const offset_of!(Stub, masks.integers),
    STUB_VECTORS = const offset_of!(Stub, masks.vectors),
    STUB_VECTOR_COUNT = const offset_of!(Stub, masks.vector_count),
    STUB_INTEGER_RESULTS = const offset_of!(Stub, masks.integer_results),
    STUB_VECTOR_RESULTS = const offset_of!(Stub, masks.vector_results),
    STUB_CONSTANT = const offset_of!(Stub, constant),
    STUB_LOCK = const offset_of!(Stub, lock_address),
    STUB_CONTEXT = const offset_of!(Stub, context_address),
    STUB_ENTRY = const offset_of!(Stub, entry_stub),
    STUB_TARGET = const offset_of!(Stub, target),
    STUB_R11 = const offset_of!(Stub, r11),
    STUB_EXTRAS = const offset_of!(Stub, extras),
    PREPENDS = const PREPENDS,
    HAS_VECTORS = const HAS_VECTORS,
    DECLINES = const DECLINES,
    THREAD_ID = const PLACEHOLDER + offset_of!(GateState, known_id) as i32,
    LOCK_BIAS = const offset_of!(BiasedLock, biased_to),
    LOCK_INSIDE = const offset_of!(BiasedLock, holders),
    CONTEXT_THREAD_POINTER = const offset_of!(Context, thread_pointer),
    THREAD_POINTER = const private::THREAD_POINTER,
    HOP_STACK = const private::HOP_STACK,
    HOST_STACK = const private::HOST_STACK,
    PRIVATE_TARGET = const private::TARGET,
    SPILL = const private::SPILL.start,
    SPILL_SIZE = const private::SPILL.end - private::SPILL.start,
    RETURN_SITE = const RETURN_SITE,
    UNSTAMPED = const UNSTAMPED,
    SUPERVISED = const Flags::SUPERVISED.bits(),
    PAUSED = const Flags::PAUSED.bits(),
    CAREFUL = const Flags::CAREFUL.bits(),
    UNSETTLED = const Flags::UNSETTLED.bits(),
    IMPORT_NUMBER = const offset_of!(ImportFrame, number),
    RESULTS_X87_COUNT = const offset_of!(ImportFrame, results) + offset_of!(Results, x87_count),
    RESULTS_X87 = const offset_of!(ImportFrame, results) + offset_of!(Results, x87),
    FLOAT_LIVE = const Flags::FLOAT_LIVE.bits(),
    IMPORT_FRAME_SIZE = const size_of::<ImportFrame>(),
    IMPORT_STACK = const offset_of!(ImportFrame, stack_pointer),
    ARGUMENTS_SSE = const offset_of!(Arguments, sse),
    ARGUMENTS_SSE_COUNT = const offset_of!(Arguments, sse_count),
    RESULTS_INTEGER = const offset_of!(ImportFrame, results) + offset_of!(Results, integer),
    RESULTS_SSE = const offset_of!(ImportFrame, results) + offset_of!(Results, sse),
    SYSCALL_FRAME_SIZE = const size_of::<SyscallFrame>(),
    RESUME_AT_RCX = const Resume::AtRcx as u32,
    XSAVE_MASK = const XSAVE_MASK,
    XSAVE_SIZE = const XSAVE_SIZE,
    MAP_DISTANCE = const MAP_DISTANCE,
    BASE_SLOT = const BASE_SLOT,
    CPUID_SYSCALL = const CPUID_SYSCALL,
    CLOCK_SYSCALL = const libc::SYS_clock_gettime,
    options(att_syntax)
);

/// The header of one form of the loader's page: its length, and its entry points' offsets.
#[repr(C)]
struct Page {
    length: u32,
    enter_integers: u32,
    enter_general: u32,
    import: u32,
    syscall: u32,
    probes: [[u32; 2]; 2],
}

unsafe extern "sysv64" {
    static sfi_gate_page_sse: Page;
    static sfi_gate_page_avx: Page;
    static sfi_gate_page_avx512: Page;
    static sfi_gate_page_sse_threads: Page;
    static sfi_gate_page_avx_threads: Page;
    static sfi_gate_page_avx512_threads: Page;
}

/// Places in a module's gate area, as offsets in a domain.
#[derive(Clone, Copy)]
pub struct GateArea {
    pub enter_integers: Offset,
    pub enter_general: Offset,
    /// Where the code for imports and for system calls starts, for a debugger's unwind rules.
    pub import: Offset,
    pub syscall: Offset,
    jump_table: u32,
    /// Each probe of `%gs`, and where to go on if it faults.
    pub probes: [[Offset; 2]; 2],
}

impl GateArea {
    pub fn gate(&self, number: u32) -> Offset {
        Offset(self.jump_table + number * GATE_SIZE)
    }

    /// Returns the area's bytes too.
    pub fn build(image: &VerifiedImage) -> Result<(Self, Vec<u8>), Error> {
        const INT3: u8 = 0xcc;
        quick_syscalls::find_clock();
        let header = choose_page(image.vector_registers())?[usize::from(image.has_threads())];
        // SAFETY: gates.s puts `length` bytes after each header.
        let (page, code) = unsafe {
            let length = (*header).length as usize;
            let code = std::slice::from_raw_parts(header.add(1).cast::<u8>(), length);
            (&*header, code)
        };
        let state = machine::thread_block_offset() as i32;
        let start = JUMP_TABLE_OFFSET - page.length;
        let mut area = vec![INT3; start as usize];
        area.extend(code);
        for at in start as usize..area.len() - 3 {
            if area[at + 1..at + 4] == PLACEHOLDER.to_le_bytes()[1..] {
                let field = state + i32::from(area[at]);
                area[at..at + 4].copy_from_slice(&field.to_le_bytes());
            }
        }

        let jump = |area: &mut Vec<u8>, target: u32| {
            let distance = (start + target).wrapping_sub(area.len() as u32 + 5);
            area.push(0xe9);
            area.extend(distance.to_le_bytes());
        };
        for number in 0..(GATE_AREA_SIZE - JUMP_TABLE_OFFSET) / GATE_SIZE {
            match number {
                RETURN_GATE => {
                    area.extend([0x48, 0x89, 0xe6]); // mov %rsp,%rsi
                    area.extend([0x64, 0x48, 0x8b, 0x24, 0x25]); // mov %fs:FRAME,%rsp
                    area.extend(state.to_le_bytes());
                    area.push(0xc3); // ret
                }
                SYSCALL_GATE => jump(&mut area, page.syscall),
                _ => {
                    area.extend([0x41, 0xbb]); // mov $number,%r11d
                    area.extend(number.to_le_bytes());
                    jump(&mut area, page.import);
                }
            }
            area.resize(area.len().next_multiple_of(GATE_SIZE as usize), INT3);
        }
        let in_page = |offset| Offset(image.gate_area() + start + offset);
        let gates = Self {
            enter_integers: in_page(page.enter_integers),
            enter_general: in_page(page.enter_general),
            import: in_page(page.import),
            syscall: in_page(page.syscall),
            jump_table: image.gate_area() + JUMP_TABLE_OFFSET,
            probes: page.probes.map(|pair| pair.map(in_page)),
        };
        Ok((gates, area))
    }
}

/// The form that scrubs every vector register that the machine has and the module can name:
/// without threads, and with.
fn choose_page(named: VectorRegisters) -> Result<[*const Page; 2], Error> {
    use std::arch::is_x86_feature_detected as has;
    const HWCAP2_FSGSBASE: u64 = 2;
    // SAFETY: it only reads the auxiliary vector.
    let hwcap2 = unsafe { libc::getauxval(libc::AT_HWCAP2) };
    if hwcap2 & HWCAP2_FSGSBASE == 0 || !has!("xsave") || has!("avx512f") && !(has!("avx512vl") && has!("xsavec")) {
        return Err(Error::invalid(
            "domains need Linux 5.9 and a processor with FSGSBASE and XSAVE, other than Xeon Phi",
        ));
    }
    Ok(if named == VectorRegisters::Zmm && has!("avx512f") {
        [&raw const sfi_gate_page_avx512, &raw const sfi_gate_page_avx512_threads]
    } else if has!("avx") {
        [&raw const sfi_gate_page_avx, &raw const sfi_gate_page_avx_threads]
    } else {
        [&raw const sfi_gate_page_sse, &raw const sfi_gate_page_sse_threads]
    })
}
