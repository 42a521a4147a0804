//! Clocks and waiting.

use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::watchdog;

use crate::kernel;
use crate::state::{Call, deadlock};

/// `poll`'s limit, where a negative one is none.
pub fn milliseconds(count: u64) -> Option<Duration> {
    u64::try_from(count as i32).ok().map(Duration::from_millis)
}

#[derive(Clone, Copy)]
pub enum TimeForm {
    Timespec,
    Timeval,
}

fn now(clock: clockid_t) -> Outcome<Duration> {
    kernel::clock(clock as u64, false)
}

pub fn timespec(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_nanos().into()]
}

pub fn timeval(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_micros().into()]
}

impl Call<'_> {
    fn duration(&self, address: u64) -> Outcome<Duration> {
        let [seconds, nanoseconds] = self.words(address)?;
        if (seconds as i64) < 0 || nanoseconds >= 1_000_000_000 {
            return Err(Errno::INVAL.into());
        }
        Ok(Duration::new(seconds, nanoseconds as u32))
    }

    pub(crate) fn optional_duration(&self, address: u64) -> Outcome<Option<Duration>> {
        (address != 0).then(|| self.duration(address)).transpose()
    }

    /// What is left of a call's limit on waiting. That is all of it, unless the call is being made again.
    pub(crate) fn left_of(&mut self, limit: Duration) -> Duration {
        let now = Duration::from_nanos(watchdog::now());
        self.wait_end.get_or_insert(now.saturating_add(limit)).saturating_sub(now)
    }

    /// Runs `wait` with the limit at an address, if that is not null, and leaves there the time that is left.
    pub(crate) fn counting_down(
        &mut self,
        address: u64,
        form: TimeForm,
        wait: impl FnOnce(&mut Self, Option<Duration>) -> Outcome,
    ) -> Outcome {
        let limit = match form {
            _ if address == 0 => return wait(self, None),
            TimeForm::Timespec => self.duration(address)?,
            // Here Linux takes any number of microseconds.
            TimeForm::Timeval => match self.words(address)? {
                parts if parts.iter().any(|&part| (part as i64) < 0) => return Err(Errno::INVAL.into()),
                [seconds, microseconds] => Duration::from_secs(seconds) + Duration::from_micros(microseconds),
            },
        };
        let left = self.left_of(limit);
        let outcome = wait(self, Some(left));
        if matches!(outcome, Err(Failure::Errno(errno, _)) if errno != Errno::INTR) {
            return outcome;
        }
        let left = self.left_of(limit);
        // As in Linux, a limit in read-only memory is no error.
        let _ =
            self.put_words(address, &if matches!(form, TimeForm::Timeval) { timeval(left) } else { timespec(left) });
        outcome
    }

    /// `pthread_getcpuclockid` makes a clock's number out of a thread's. Only its own is served.
    fn real_clock(&self, clock: u64) -> u64 {
        const THREAD_RUN_TIME: u32 = 6;
        if clock as u32 == !self.task.id << 3 | THREAD_RUN_TIME { CLOCK_THREAD_CPUTIME_ID as u64 } else { clock }
    }

    pub(crate) fn clock_gettime(&mut self, clock: u64, address: u64) -> Outcome {
        self.put_words(address, &timespec(kernel::clock(self.real_clock(clock), false)?))
    }

    pub(crate) fn clock_getres(&mut self, clock: u64, address: u64) -> Outcome {
        self.offer_words(address, &timespec(kernel::clock(self.real_clock(clock), true)?))
    }

    pub(crate) fn gettimeofday(&mut self, address: u64, zone: u64) -> Outcome {
        self.offer_words(zone, &[0])?;
        self.offer_words(address, &timeval(now(CLOCK_REALTIME)?))
    }

    pub(crate) fn time(&mut self, address: u64) -> Outcome {
        let seconds = now(CLOCK_REALTIME)?.as_secs();
        self.offer_words(address, &[seconds]).map(|_| seconds)
    }

    pub(crate) fn times(&mut self, address: u64) -> Outcome {
        let ticks = |time: Duration| time.as_millis() as u64 / 10;
        self.offer_words(address, &[ticks(now(CLOCK_PROCESS_CPUTIME_ID)?), 0, 0, 0])?;
        Ok(ticks(now(CLOCK_MONOTONIC)?))
    }

    pub(crate) fn getrusage(&mut self, who: u64, address: u64) -> Outcome {
        let time = match who as c_int {
            RUSAGE_SELF => now(CLOCK_PROCESS_CPUTIME_ID)?,
            RUSAGE_THREAD => now(CLOCK_THREAD_CPUTIME_ID)?,
            RUSAGE_CHILDREN => Duration::ZERO,
            _ => return Err(Errno::INVAL.into()),
        };
        let mut usage = [0; size_of::<rusage>() / 8];
        usage[..2].copy_from_slice(&timeval(time));
        self.put_words(address, &usage)
    }

    pub(crate) fn wait(&self, limit: Option<Duration>) -> Outcome<()> {
        if limit.is_none() && self.is_alone() {
            return Err(deadlock());
        }
        kernel::poll(&[], limit).map(drop)
    }

    pub(crate) fn sleep(&mut self, clock: u64, flags: u64, address: u64, remainder: u64) -> Outcome {
        kernel::clock(clock, false)?;
        if ![CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_BOOTTIME, CLOCK_TAI].contains(&(clock as c_int)) {
            return Err(refusal(Errno::OPNOTSUPP, "a domain cannot sleep by this clock"));
        }
        let (time, start) = (self.duration(address)?, kernel::clock(clock, false)?);
        let is_absolute = flags as c_int & TIMER_ABSTIME != 0;
        let left = if is_absolute { time.saturating_sub(start) } else { self.left_of(time) };
        let outcome = self.wait(Some(left));
        if outcome.is_err() && !is_absolute {
            let left = self.left_of(time);
            self.offer_words(remainder, &timespec(left))?;
        }
        outcome.map(|()| 0)
    }
}
