//! `epoll`, which is the kernel's own on the domain's descriptors.

use std::sync::Arc;
use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use sfi_core::host::checkpoint::checkpoint;
use sfi_module::halt::{Outcome, refusal};

use crate::closing::{MAX_DESCRIPTORS, OpenFile};
use crate::files::File;
use crate::kernel::{self, EVENT_SIZE};
use crate::state::Call;

impl Call<'_> {
    pub(crate) fn epoll_create(&mut self, flags: u64) -> Outcome {
        if flags as c_int & !EPOLL_CLOEXEC != 0 {
            return Err(Errno::INVAL.into());
        }
        let file = OpenFile::nameless(kernel::new_epoll()?)?;
        let table = &mut self.common().descriptors;
        let file = table.count(file)?;
        table.add(File::Epoll(file), flags as c_int)
    }

    /// One that the host has granted holds the host's own events, so it does not count.
    fn epoll(&mut self, number: u64) -> Outcome<Arc<File>> {
        let file = self.file(number)?;
        if matches!(*file, File::Epoll(_)) { Ok(file) } else { Err(Errno::INVAL.into()) }
    }

    pub(crate) fn epoll_control(&mut self, number: u64, operation: u64, watched: u64, address: u64) -> Outcome {
        let is_removal = operation as c_int == EPOLL_CTL_DEL;
        let mut event: [u8; EVENT_SIZE] = if is_removal { [0; _] } else { self.memory.read(address)? };
        // The first would keep the machine awake, and the second could take a wake-up from the host.
        let events = u32::from_le_bytes([event[0], event[1], event[2], event[3]]);
        event[..4].copy_from_slice(&(events & !(EPOLLWAKEUP | EPOLLEXCLUSIVE) as u32).to_le_bytes());
        let (watched, epoll) = (self.file(watched)?, self.epoll(number)?);
        match *watched {
            // The kernel would go on watching it after the host had taken it back.
            File::Granted(_) => Err(refusal(Errno::PERM, "the host shares this descriptor; use poll")),
            File::Epoll(_) => Err(refusal(Errno::INVAL, "one epoll cannot watch another")),
            _ => kernel::control_epoll(epoll.fd(), operation, watched.fd(), &event),
        }
    }

    pub(crate) fn epoll_wait(&mut self, number: u64, address: u64, most: u64, limit: Option<Duration>) -> Outcome {
        let most = usize::try_from(most as c_int).ok().filter(|&most| most != 0).ok_or(Errno::INVAL)?;
        let epoll = self.epoll(number)?;
        loop {
            let events = kernel::take_events(epoll.fd(), most.min(MAX_DESCRIPTORS))?;
            if !events.is_empty() {
                self.memory.write(address, events.as_flattened())?;
                return Ok(events.len() as u64);
            }
            if kernel::poll(&[(Some(epoll.fd()), POLLIN)], limit.map(|limit| self.left_of(limit)))? == [0] {
                return Ok(0);
            }
            // Another thread may take the events first, time after time.
            checkpoint()?;
        }
    }
}
