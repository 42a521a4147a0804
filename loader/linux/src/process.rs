//! What a domain is told about its process and machine: next to nothing of the host's.

use libc::*;
use rustix::io::Errno;
use sfi_core::thread_life::CloneRequest;
use sfi_core::threads::task::FIRST_ID;
use sfi_memory::{Map, STACK_SIZE};
use sfi_module::halt::{Failure, Halt, Outcome, refusal};
use sfi_module::{Cause, FaultKind, Offset};
use sfi_os::cpuid;
use sfi_os::syscall::Syscall;
use sfi_verifier::layout::THREAD_POINTER;

use crate::closing::MAX_DESCRIPTORS;
use crate::kernel;
use crate::pending::MOST_QUEUED;
use crate::state::Call;

pub const ID: u64 = FIRST_ID as u64;

const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;

#[derive(Debug, thiserror::Error)]
#[error("the module wants its thread pointer at {address:#x}, but it is fixed at {fixed:#x}")]
pub struct MisplacedThreadPointer {
    pub address: u64,
    fixed: u64,
    /// Whether start-up has done nothing yet that would show if it ran again.
    pub is_early: bool,
}

pub(crate) fn exit(status: u64) -> Failure {
    Halt::Fault(Cause::numbered(FaultKind::Exit, status as u8)).into()
}

pub(crate) fn no_processes() -> Failure {
    refusal(Errno::AGAIN, "a domain cannot start processes")
}

impl Call<'_> {
    pub(crate) fn clone_request(&self, syscall: Syscall) -> Outcome<CloneRequest> {
        const NEEDED: c_int = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
        const OPTIONAL: c_int = CLONE_SYSVSEM
            | CLONE_SETTLS
            | CLONE_PARENT_SETTID
            | CLONE_CHILD_SETTID
            | CLONE_CHILD_CLEARTID
            | CLONE_DETACHED;
        let [mut flags, mut stack_pointer, mut parent, mut child, mut pointer, _] = syscall.arguments;
        if syscall.number == SYS_clone3 as u64 {
            let (start, size);
            [flags, _, child, parent, _, start, size, pointer] = self.words(syscall.arguments[0])?;
            stack_pointer = start.wrapping_add(size);
        }
        if flags & !(OPTIONAL as u64) != NEEDED as u64 {
            return Err(no_processes());
        }
        let given = |flag: c_int, address| (flags & flag as u64 != 0).then_some(address);
        Ok(CloneRequest {
            stack_pointer,
            thread_pointer: given(CLONE_SETTLS, pointer),
            id_addresses: [given(CLONE_PARENT_SETTID, parent), given(CLONE_CHILD_SETTID, child)]
                .map(|it| it.unwrap_or(0)),
            clear_address: given(CLONE_CHILD_CLEARTID, child).unwrap_or(0),
        })
    }

    pub(crate) fn cpuid(&mut self, [leaf, subleaf, address, ..]: [u64; 6]) -> Outcome {
        let answer = cpuid::answer(leaf as u32, subleaf as u32).map(u32::to_le_bytes);
        self.memory.write(self.memory.confine(address).get(), answer.as_flattened())?;
        Ok(0)
    }

    pub(crate) fn arch_prctl(&mut self, code: u64, address: u64) -> Outcome {
        let fixed = self.memory.address(Offset(THREAD_POINTER)).get();
        match code {
            ARCH_SET_FS if address == fixed => {
                self.state.has_thread_pointer = true;
                Ok(0)
            }
            ARCH_SET_FS => {
                let is_early = !*self.has_met_host && !self.state.has_thread_pointer;
                Err(Halt::Host(MisplacedThreadPointer { address, fixed, is_early }.into()).into())
            }
            ARCH_GET_FS => self.put_words(address, &[self.thread_pointer]),
            _ => Err(refusal(Errno::INVAL, "the arbiter does not offer this operation")),
        }
    }

    pub(crate) fn getrandom(&mut self, address: u64, length: u64, flags: u64) -> Outcome {
        if ![0, GRND_RANDOM, GRND_INSECURE].contains(&(flags as u32 & !GRND_NONBLOCK)) {
            return Err(Errno::INVAL.into());
        }
        if let Some(word) = self.state.first_random_word.take_if(|_| length == 8) {
            return self.put_words(address, &[word]).map(|_| length);
        }
        self.state.is_unrepeatable = true;
        kernel::random(&self.memory.buffer(address, length, true)?)
    }

    pub(crate) fn prlimit(&mut self, resource: u64, new: u64, old: u64) -> Outcome {
        if new != 0 {
            return Err(refusal(Errno::PERM, "the host sets a domain's limits"));
        }
        let limit = match resource as u32 {
            RLIMIT_STACK => STACK_SIZE.into(),
            RLIMIT_NOFILE => MAX_DESCRIPTORS as u64,
            RLIMIT_DATA => self.memory.map(Map::limit),
            RLIMIT_SIGPENDING => MOST_QUEUED as u64,
            RLIMIT_CORE => 0,
            0..=RLIMIT_RTTIME => RLIM_INFINITY,
            _ => return Err(Errno::INVAL.into()),
        };
        self.offer_words(old, &[limit; 2])
    }

    pub(crate) fn sysinfo(&mut self, address: u64) -> Outcome {
        use std::mem::offset_of;
        let total = self.memory.map(Map::limit).min(1 << 32);
        let mut words = [0; size_of::<sysinfo>() / 8];
        words[offset_of!(sysinfo, totalram) / 8] = total;
        words[offset_of!(sysinfo, freeram) / 8] = total.saturating_sub(self.memory.map(Map::bytes_in_use));
        words[offset_of!(sysinfo, procs) / 8] = 1;
        words[offset_of!(sysinfo, mem_unit) / 8] = 1;
        self.put_words(address, &words)
    }

    pub(crate) fn uname(&mut self, address: u64) -> Outcome {
        let fields = ["Linux", "sfi", "5.9.0", "#1", "x86_64", "(none)"];
        let mut name = [0; size_of::<utsname>()];
        for (place, field) in name.chunks_mut(size_of::<utsname>() / fields.len()).zip(fields) {
            place[..field.len()].copy_from_slice(field.as_bytes());
        }
        self.memory.write(address, &name)?;
        Ok(0)
    }
}
