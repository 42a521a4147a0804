//! The gate area's code, and the frames that it builds on the host's stack.

use std::arch::global_asm;
use std::cell::Cell;
use std::mem::offset_of;

use sfi_verifier::layout::{
    BASE_SLOT, CPUID_SYSCALL, GATE_AREA_SIZE, GATE_SIZE, JUMP_TABLE_OFFSET, MAP_DISTANCE, RETURN_GATE, RETURN_SITE,
    SYSCALL_GATE, private,
};
use sfi_verifier::{VectorRegisters, VerifiedImage};

use super::quick_syscalls;
use super::registers::{Arguments, Registers, Results};
use crate::guest::{Core, flag};
use crate::host::supervision::UNSTAMPED;
use crate::host::thread::Thread;
use crate::loan::HAS_BORROWERS;
use crate::memory::RETURNS_BY_JUMP_SLOT;
use crate::table::function::Slot;
use crate::table::link::{self, Stub};
use crate::{Error, SharedDomain};

/// What the gates keep for each thread. It comes first in `sfi_thread`, and starts as zeros.
#[repr(C)]
pub struct GateState {
    /// The innermost call's.
    pub frame: Cell<*const Frame>,
    /// What the gates last put in `%gs`, or something that is no domain's base.
    known_gs: Cell<u64>,
    /// One, once other code has been seen to change `%gs`.
    shares_gs: Cell<u64>,
}

/// What a call from the host leaves on the host's stack.
#[repr(C)]
pub struct Frame {
    return_address: u64,
    pub outer: *const Frame,
    pub guest: *mut Core,
}

impl Frame {
    /// Set in a pointer to the frame of a suspended call, which may be on a stack that is gone. Only a debugger follows it.
    pub const HIDDEN: usize = 1;

    #[inline(always)]
    pub fn hidden(frame: *const Self) -> *const Self {
        frame.map_addr(|address| address | Self::HIDDEN)
    }

    /// # Safety
    ///
    /// Unless the pointer is null or hidden, its call must be running.
    #[inline(always)]
    pub unsafe fn visible<'a>(frame: *const Self) -> Option<&'a Self> {
        // SAFETY: a running call's frame is on the stack.
        if frame.addr() & Self::HIDDEN == 0 { unsafe { frame.as_ref() } } else { None }
    }
}

/// What an import's gate builds below the [`Frame`].
#[repr(C)]
pub struct ImportFrame {
    pub arguments: Arguments,
    /// The module's `%rsp`, where its return address should be.
    pub stack_pointer: u64,
    pub results: std::mem::MaybeUninit<Results>,
    /// Of the jump table entry.
    pub number: usize,
    _padding: u64,
}

/// What the system call gate builds below the [`Frame`]. From `rip` on, it is what `iretq` takes.
#[repr(C)]
pub struct SyscallFrame {
    pub registers: Registers,
    _cs: u64,
    pub flags: u64,
    _rsp_ss: [u64; 2],
}

/// What the system call gate does next.
#[repr(u32)]
pub enum Resume {
    Never = 0,
    AtRcx = 1,
    AtRip = 2,
}

/// Stands for the offset from `%fs` of the thread's [`Thread`].
const PLACEHOLDER: i32 = 0x7a5b_3c00;

/// x87, SSE, AVX and the three parts of AVX-512, which end by `XSAVE_SIZE` in the standard format.
const XSAVE_MASK: u32 = 0xe7;
pub const XSAVE_SIZE: u32 = 2688;

// The gates call Rust with the stack aligned: a frame lies at 8 modulo 16.
const _: () = assert!(size_of::<ImportFrame>() % 16 == 8 && size_of::<SyscallFrame>() == 168);
const _: () = assert!(size_of::<Slot>() == 32 && size_of::<Thread>() <= 256);

global_asm!(
    include_str!("gates.s"),
    FRAME = const PLACEHOLDER,
    KNOWN_GS = const PLACEHOLDER + offset_of!(GateState, known_gs) as i32,
    SHARES_GS = const PLACEHOLDER + offset_of!(GateState, shares_gs) as i32,
    GUEST_SECRET = const offset_of!(Core, secret),
    FRAME_GUEST = const offset_of!(Frame, guest),
    GUEST_BASE = const offset_of!(Core, base),
    GUEST_FLAGS = const offset_of!(Core, flags),
    GUEST_TABLE = const offset_of!(Core, slots.address),
    GUEST_TABLE_LENGTH = const offset_of!(Core, slots.count),
    GUEST_ON_SYSCALL = const offset_of!(Core, handlers.on_syscall),
    GUEST_ON_QUICK_SYSCALL = const offset_of!(Core, handlers.on_quick_syscall),
    GUEST_ON_DIRECT_RETURN = const offset_of!(Core, handlers.on_direct_return),
    GUEST_STACK = const offset_of!(Core, stack_pointer),
    RETURNS_BY_JUMP = const RETURNS_BY_JUMP_SLOT,
    GUEST_HAS_VIEWS = const offset_of!(Core, has_views),
    SHARING = const flag::SHARING,
    GUEST_DEADLINE = const offset_of!(Core, direct_deadline),
    GUEST_CANCEL_WORD = const offset_of!(Core, cancel_word),
    GUEST_HAS_MET_HOST = const offset_of!(Core, has_met_host),
    STACK_FLOOR = const PLACEHOLDER + offset_of!(Thread, stack_floor) as i32,
    STACK_SPAN = const PLACEHOLDER + offset_of!(Thread, stack_span) as i32,
    GUEST_USERS = const offset_of!(Core, loans.users),
    HAS_BORROWERS = const HAS_BORROWERS,
    WATCH = const PLACEHOLDER + offset_of!(Thread, watch) as i32,
    TICKS = const PLACEHOLDER + offset_of!(Thread, watch.ticks) as i32,
    ATTENTION = const PLACEHOLDER + offset_of!(Thread, watch.attention) as i32,
    SLOT_CLOSURE = const offset_of!(Slot, closure_address),
    SLOT_STUB = const offset_of!(Slot, stub_address),
    STUB_INTEGERS = const offset_of!(Stub, masks.integers),
    STUB_VECTORS = const offset_of!(Stub, masks.vectors),
    STUB_VECTOR_COUNT = const offset_of!(Stub, masks.vector_count),
    STUB_INTEGER_RESULTS = const offset_of!(Stub, masks.integer_results),
    STUB_VECTOR_RESULTS = const offset_of!(Stub, masks.vector_results),
    STUB_CONSTANT = const offset_of!(Stub, constant),
    STUB_LOCK = const offset_of!(Stub, lock_address),
    STUB_CORE = const offset_of!(Stub, core_address),
    STUB_GATE = const offset_of!(Stub, gate),
    STUB_TARGET = const offset_of!(Stub, target),
    STUB_R11 = const offset_of!(Stub, r11),
    STUB_EXTRAS = const offset_of!(Stub, extras),
    PREPENDS = const link::PREPENDS,
    HAS_VECTORS = const link::HAS_VECTORS,
    DECLINES = const link::DECLINES,
    THREAD_ID = const PLACEHOLDER + offset_of!(Thread, known_id) as i32,
    LOCK_BIAS = const offset_of!(SharedDomain, biased_to),
    LOCK_INSIDE = const offset_of!(SharedDomain, holders),
    GUEST_THREAD_POINTER = const offset_of!(Core, thread_pointer),
    THREAD_POINTER = const private::THREAD_POINTER,
    HOP_STACK = const private::HOP_STACK,
    HOST_STACK = const private::HOST_STACK,
    PRIVATE_TARGET = const private::TARGET,
    SPILL = const private::SPILL.start,
    SPILL_SIZE = const private::SPILL.end - private::SPILL.start,
    RETURN_SITE = const RETURN_SITE,
    UNSTAMPED = const UNSTAMPED,
    SUPERVISED = const flag::SUPERVISED,
    CAREFUL = const flag::CAREFUL,
    UNSETTLED = const flag::STOPPED | flag::FLOAT_LIVE | flag::RETIRING,
    IMPORT_NUMBER = const offset_of!(ImportFrame, number),
    RESULTS_X87_COUNT = const offset_of!(ImportFrame, results) + offset_of!(Results, x87_count),
    RESULTS_X87 = const offset_of!(ImportFrame, results) + offset_of!(Results, x87),
    FLOAT_LIVE = const flag::FLOAT_LIVE,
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

/// The host's functions that the gates call.
#[repr(C)]
pub struct Handlers {
    on_syscall: unsafe extern "sysv64" fn(*mut Core, &mut SyscallFrame) -> Resume,
    on_quick_syscall: unsafe extern "sysv64" fn(),
    on_direct_return: unsafe extern "sysv64" fn(*mut Core, &mut ImportFrame, &Stub, u32) -> bool,
}

pub const HANDLERS: Handlers = Handlers {
    on_syscall: crate::crossing::on_syscall,
    on_quick_syscall: quick_syscalls::sfi_quick_syscall,
    on_direct_return: link::on_direct_return,
};

/// Places in a module's gate area, as offsets in a domain.
#[derive(Clone, Copy)]
pub struct GateArea {
    pub enter_integers: u32,
    pub enter_general: u32,
    /// Where the code for imports and for system calls starts, for a debugger's unwind rules.
    pub import: u32,
    pub syscall: u32,
    jump_table: u32,
    /// Each probe of `%gs`, and where to go on if it faults.
    pub probes: [[u32; 2]; 2],
}

impl GateArea {
    pub fn gate(&self, number: u32) -> u32 {
        self.jump_table + number * GATE_SIZE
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
        let state = Thread::offset() as i32;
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
        let gates = Self {
            enter_integers: image.gate_area() + start + page.enter_integers,
            enter_general: image.gate_area() + start + page.enter_general,
            import: image.gate_area() + start + page.import,
            syscall: image.gate_area() + start + page.syscall,
            jump_table: image.gate_area() + JUMP_TABLE_OFFSET,
            probes: page.probes.map(|pair| pair.map(|offset| image.gate_area() + start + offset)),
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
