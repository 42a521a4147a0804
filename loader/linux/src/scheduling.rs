//! What a domain is told of processors and priorities. Its threads run as the host's do, so it can change neither.

use libc::*;
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};

use crate::state::Call;

const SCHED_DEADLINE: c_int = 6;
/// The most bytes of a set of processors that are looked at.
const SET_SIZE: usize = size_of::<cpu_set_t>();

/// The least and the greatest that a policy has.
pub fn priorities(policy: u64) -> Outcome<[u64; 2]> {
    match policy as c_int {
        SCHED_FIFO | SCHED_RR => Ok([1, 99]),
        SCHED_OTHER | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok([0, 0]),
        _ => Err(Errno::INVAL.into()),
    }
}

impl Call<'_> {
    /// Zero stands for the caller.
    fn check_thread(&self, id: u64) -> Outcome {
        match id as c_int {
            ..0 => Err(Errno::INVAL.into()),
            0 => Ok(0),
            id => Ok(self.task_with_id(id as u32).map(|_| 0).ok_or(Errno::SRCH)?),
        }
    }

    /// As many processors as it could use, numbered from zero. Without threads that is one, so that
    /// libraries do not try to start any.
    pub(crate) fn sched_getaffinity(&mut self, size: u64, address: u64) -> Outcome {
        if size == 0 || !size.is_multiple_of(8) {
            return Err(Errno::INVAL.into());
        }
        let machine = || rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
        let count = self.threads.map_or(1, |threads| machine().min(threads.limit()).max(1));
        let length = (count.div_ceil(64) * 8).min(size as usize);
        let mask: Vec<_> =
            (0..length).map(|byte| ((1u16 << count.saturating_sub(8 * byte).min(8)) - 1) as u8).collect();
        self.memory.write(address, &mask)?;
        Ok(length as u64)
    }

    pub(crate) fn sched_setaffinity(&mut self, size: u64, address: u64) -> Outcome {
        let set = self.memory.read_vec(address, (size as u32 as usize).min(SET_SIZE))?;
        if set.iter().any(|&byte| byte != 0) { Ok(0) } else { Err(Errno::INVAL.into()) }
    }

    pub(crate) fn sched_getscheduler(&mut self, id: u64) -> Outcome {
        self.check_thread(id).map(|_| SCHED_OTHER as u64)
    }

    pub(crate) fn sched_getparam(&mut self, id: u64, parameters: u64) -> Outcome {
        if parameters == 0 {
            return Err(Errno::INVAL.into());
        }
        self.check_thread(id)?;
        Ok(self.memory.write(parameters, &[0; 4]).map(|()| 0)?)
    }

    /// As for a process without privilege, with only the policy that it has.
    pub(crate) fn set_scheduling(&mut self, id: u64, policy: u64, parameters: u64) -> Outcome {
        if parameters == 0 {
            return Err(Errno::INVAL.into());
        }
        self.check_thread(id)?;
        let priority = u32::from_le_bytes(self.memory.read(parameters)?).into();
        match priorities(policy)? {
            [least, greatest] if !(least..=greatest).contains(&priority) => Err(Errno::INVAL.into()),
            _ if policy as c_int == SCHED_OTHER => Ok(0),
            _ => Err(refusal(Errno::PERM, "a domain's threads are scheduled as the host's are")),
        }
    }

    pub(crate) fn getcpu(&mut self, processor: u64, node: u64) -> Outcome {
        for address in [processor, node].into_iter().filter(|&address| address != 0) {
            self.memory.write(address, &[0; 4])?;
        }
        Ok(0)
    }
}
