//! Clocks and waiting.

use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use sfi_core::halt::Outcome;

use crate::kernel;
use crate::state::Call;

/// `poll`'s limit, where a negative one is none.
pub fn milliseconds(count: u64) -> Option<Duration> {
    u64::try_from(count as i32).ok().map(Duration::from_millis)
}

fn now(clock: clockid_t) -> Outcome<Duration> {
    kernel::clock(clock as u64, false)
}

fn timespec(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_nanos().into()]
}

fn timeval(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_micros().into()]
}

impl Call<'_> {
    fn duration(&self, address: u64, nanoseconds_in_unit: u64) -> Outcome<Duration> {
        let [seconds, fraction] = self.words(address)?;
        if (seconds as i64) < 0 || fraction >= 1_000_000_000 / nanoseconds_in_unit {
            return Err(Errno::INVAL.into());
        }
        Ok(Duration::new(seconds, (fraction * nanoseconds_in_unit) as u32))
    }

    pub(crate) fn optional_duration(&self, address: u64) -> Outcome<Option<Duration>> {
        (address != 0).then(|| self.duration(address, 1)).transpose()
    }

    pub(crate) fn optional_timeval(&self, address: u64) -> Outcome<Option<Duration>> {
        (address != 0).then(|| self.duration(address, 1000)).transpose()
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

    pub(crate) fn getrusage(&mut self, address: u64) -> Outcome {
        let mut usage = [0; size_of::<rusage>() / 8];
        usage[..2].copy_from_slice(&timeval(now(CLOCK_PROCESS_CPUTIME_ID)?));
        self.put_words(address, &usage)
    }

    pub(crate) fn wait(&self, limit: Option<Duration>) -> Outcome<()> {
        kernel::poll(&[], limit).map(drop)
    }

    pub(crate) fn sleep(&mut self, clock: u64, flags: u64, address: u64, remainder: u64) -> Outcome {
        let (time, start) = (self.duration(address, 1)?, kernel::clock(clock, false)?);
        let is_absolute = flags as c_int & TIMER_ABSTIME != 0;
        let outcome = self.wait(Some(if is_absolute { time.saturating_sub(start) } else { time }));
        if outcome.is_err() && !is_absolute {
            let slept = kernel::clock(clock, false)?.saturating_sub(start);
            self.offer_words(remainder, &timespec(time.saturating_sub(slept)))?;
        }
        outcome.map(|()| 0)
    }
}
