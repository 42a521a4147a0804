//! Another thread at its worst: one of the module's, or one of the host's with a live view. A real one would seldom win a race.
//!
//! The parent traces the child, and steps through such a program from its first `int3`. After each instruction
//! it moves the addresses that wait in the domain's memory out of it, and looks for the host's in the registers.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Result, bail, ensure};
use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP, SIGUSR1, SIGUSR2, SIGVTALRM, user_regs_struct};
use sfi_oracles::module::{CODE, DATA, DATA_SIZE};
use sfi_verifier::layout::{BASE_SLOT, DOMAIN_SIZE, GUARD_ZONE, PAGE_SIZE, STACK_TOP, TARGET_SLOT, private};

/// A program that takes more is in a loop.
const MOST_STEPS: u32 = 100;

/// Each is the signal with which the child announces it.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Rival {
    Thread = SIGUSR1,
    View = SIGVTALRM,
}

impl Rival {
    /// Parts of the domain that it can write.
    fn reach(self) -> &'static [Range<u64>] {
        const WRITABLE: [Range<u64>; 2] = [DATA..DATA + DATA_SIZE, STACK_TOP as u64 - (64 << 10)..BASE_SLOT as u64];
        match self {
            Self::Thread => &WRITABLE,
            Self::View => &WRITABLE[..1],
        }
    }
}

/// glibc's `tcbhead_t`.
const CONTROL_BLOCK_SIZE: usize = 0x2c0;

/// In the child, before anything else.
pub fn submit() -> io::Result<()> {
    trace(libc::PTRACE_TRACEME, 0, 0)
}

/// In the child: makes a call that the parent is to step through.
pub fn against<T>(rival: Rival, call: impl FnOnce() -> T) -> T {
    // SAFETY: the parent takes these signals, so they never arrive.
    let tell = |signal| unsafe { libc::raise(signal) };
    tell(rival as c_int);
    let result = call();
    tell(SIGUSR2);
    result
}

fn trace(request: c_uint, child: c_int, data: usize) -> io::Result<()> {
    // SAFETY: where a request reads or writes through `data`, its caller has passed room for that.
    if unsafe { libc::ptrace(request, child, 0usize, data) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// `T` is the plain structure that the request fills in.
fn fetch<T>(request: c_uint, child: c_int) -> io::Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    trace(request, child, value.as_mut_ptr() as usize)?;
    // SAFETY: the kernel has filled it in.
    Ok(unsafe { value.assume_init() })
}

/// After a step over `popf`, the kernel takes the trap flag for the child's own, and leaves it set.
fn stop_stepping(child: c_int) -> io::Result<()> {
    const TRAP_FLAG: u64 = 1 << 8;
    let mut registers: user_regs_struct = fetch(libc::PTRACE_GETREGS, child)?;
    registers.eflags &= !TRAP_FLAG;
    trace(libc::PTRACE_SETREGS, child, &raw const registers as usize)
}

/// In the parent: waits for the child's end, or fails at an escape.
pub fn follow(child: c_int) -> Result<ExitStatus> {
    let (mut expected, mut watch) = (None, None::<Watch>);
    loop {
        let mut status = 0;
        // SAFETY: it writes only `status`.
        ensure!(unsafe { libc::waitpid(child, &mut status, 0) } == child, io::Error::last_os_error());
        let status = ExitStatus::from_raw(status);
        let Some(signal) = status.stopped_signal() else { return Ok(status) };
        let is_step =
            || fetch(libc::PTRACE_GETSIGINFO, child).map(|it: libc::siginfo_t| it.si_code == libc::TRAP_TRACE);
        let passed_on = match signal {
            SIGUSR1 | SIGVTALRM | SIGUSR2 => {
                expected = [Rival::Thread, Rival::View].into_iter().find(|&rival| rival as c_int == signal);
                0
            }
            SIGTRAP if let Some(rival) = expected.take() => {
                watch = Some(Watch::new(child, rival)?);
                0
            }
            SIGTRAP if is_step()? => {
                if watch.is_none() {
                    stop_stepping(child)?;
                }
                0
            }
            _ => signal,
        };
        if matches!(passed_on, SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP)
            && let Some(escape) = crate::crash::escape_behind(child, &fetch(libc::PTRACE_GETREGS, child)?)?
        {
            bail!(escape);
        }
        if let Some(current) = &mut watch
            && (passed_on != 0 || !current.step(&fetch(libc::PTRACE_GETREGS, child)?)?)
        {
            watch = None;
        }
        trace(if watch.is_some() { libc::PTRACE_SINGLESTEP } else { libc::PTRACE_CONT }, child, passed_on as usize)?;
    }
}

struct Watch {
    rival: Rival,
    memory: File,
    control_block: Option<[u8; CONTROL_BLOCK_SIZE]>,
    steps: u32,
    /// The offset of the instruction that has just run.
    previous: u64,
    /// How many instructions in a row have started with the host's `%rsp`.
    steps_away: u32,
}

impl Watch {
    fn new(child: c_int, rival: Rival) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{child}/mem"))?;
        Ok(Self { rival, memory, control_block: None, steps: 0, previous: 0, steps_away: 0 })
    }

    /// Says whether to go on.
    fn step(&mut self, registers: &user_regs_struct) -> Result<bool> {
        let &user_regs_struct { rip, rsp, fs_base: host, gs_base: base, .. } = registers;
        self.steps += 1;
        let from = std::mem::replace(&mut self.previous, rip.wrapping_sub(base));
        let has_left = self.previous >= DOMAIN_SIZE;
        // Only the gates, which are before the code, may lead out.
        ensure!(!has_left || from < CODE, "an escape: control reached {rip:#x}, outside the domain, from {from:#x}");
        if has_left || self.steps > MOST_STEPS {
            return Ok(false);
        }
        // A check reads only an address's low half, so it still passes. A second read goes 4 GiB astray.
        for offset in [rsp.wrapping_sub(base), TARGET_SLOT.into()] {
            if self.rival.reach().iter().any(|range| (range.start..=range.end - 8).contains(&offset)) {
                self.memory.write_all_at(&((base >> 32) as u32 + 1).to_le_bytes(), base + offset + 4)?;
            }
        }

        let mut block = [0; CONTROL_BLOCK_SIZE];
        self.memory.read_exact_at(&mut block, host)?;
        block[private::SPILL.start as usize..private::SPILL.end as usize].fill(0);
        ensure!(*self.control_block.get_or_insert(block) == block, "an escape: it wrote the host's control block");

        // The gates have their own business with the host.
        if rip - base < CODE {
            self.steps_away = 0;
            return Ok(true);
        }
        let guard = u64::from(GUARD_ZONE);
        let is_home = (base - guard..base + DOMAIN_SIZE + guard).contains(&rsp);
        let host_stack = u64::from_le_bytes(block[private::HOST_STACK as usize..][..8].try_into()?);
        let hop_stack = host + u64::from(private::TARGET);
        let has_hopped = [host_stack, host_stack.wrapping_sub(8), hop_stack, hop_stack + 8].contains(&rsp);
        self.steps_away = if is_home { 0 } else { self.steps_away + 1 };
        ensure!(is_home || has_hopped, "an escape: %rsp is {rsp:#x}");
        ensure!(self.steps_away <= 3, "an escape: %rsp stayed with the host for more than a return and its site");
        let user_regs_struct { rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15, .. } =
            *registers;
        let general = [rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15];
        let is_the_host_s = |value: u64| {
            value.abs_diff(host) < PAGE_SIZE.into() || host_stack != 0 && value.abs_diff(host_stack) < PAGE_SIZE.into()
        };
        ensure!(!general.into_iter().any(is_the_host_s), "an escape: a register holds an address of the host's");
        Ok(true)
    }
}
