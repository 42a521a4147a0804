//! A domain's timers. No real timer is involved: each is a time on a clock, and queues a signal once it is found past.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::{CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, c_int, clockid_t};
use sfi_core::threads::task::Task;
use sfi_os::signals::mask::bit;

use crate::kernel;
use crate::pending::{Information, Queue};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimerId {
    /// One of `setitimer`'s three.
    Interval(c_int),
    /// From `timer_create`.
    Created(c_int),
}

/// The time until a timer expires, which is zero if it is stopped, and the time between its later expiries.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    pub value: Duration,
    pub interval: Duration,
}

pub struct Timer {
    clock: clockid_t,
    /// None if it is only ever read.
    signal: Option<Information>,
    /// None if any thread may take the signal.
    thread: Option<Weak<Task>>,
    /// With the clock that it is by. A length of time is not by the real-time clock, which can be set.
    end: Option<(clockid_t, Duration)>,
    interval: Duration,
    /// The expiries that were merged into its last signal, and into the one before.
    overruns: [u32; 2],
}

fn now(clock: clockid_t) -> Duration {
    kernel::clock(clock as u64, false).unwrap_or_default()
}

impl Timer {
    pub fn new(clock: clockid_t, signal: Option<Information>, thread: Option<Weak<Task>>) -> Self {
        Self { clock, signal, thread, end: None, interval: Duration::ZERO, overruns: [0; 2] }
    }

    pub fn setting(&self) -> Setting {
        // One that is running never reads as stopped, even in microseconds.
        let left = |(clock, end): (_, Duration)| end.saturating_sub(now(clock)).max(Duration::from_micros(1));
        Setting { value: self.end.map(left).unwrap_or_default(), interval: self.interval }
    }

    pub fn start_after(&mut self, setting: Setting) {
        let clock = if self.clock == libc::CLOCK_REALTIME { CLOCK_MONOTONIC } else { self.clock };
        self.start_at(setting);
        self.end = self.end.map(|(_, length)| (clock, now(clock).saturating_add(length)));
    }

    pub fn start_at(&mut self, Setting { value, interval }: Setting) {
        self.end = (!value.is_zero()).then_some((self.clock, value));
        self.interval = if value.is_zero() { Duration::ZERO } else { interval };
        self.overruns = [0; 2];
    }

    /// Of the last signal that a thread has taken.
    pub fn overrun(&self, signals: &mut Queue) -> u32 {
        let is_queued = self.signal.is_some_and(|signal| signals.find_timer(&signal).is_some());
        self.overruns[usize::from(is_queued)]
    }

    /// How often it has expired since this was last asked.
    fn take_expiries(&mut self) -> u32 {
        let Some((clock, end)) = self.end else { return 0 };
        let now = now(clock);
        let Some(late) = now.checked_sub(end).map(|late| late.as_nanos()) else { return 0 };
        let Some(missed) = late.checked_div(self.interval.as_nanos()) else {
            self.end = None;
            return 1;
        };
        let since_last = Duration::from_nanos((late % self.interval.as_nanos()) as u64);
        self.end = Some((clock, now.saturating_add(self.interval - since_last)));
        (missed + 1).try_into().unwrap_or(u32::MAX)
    }

    fn send(&mut self, mut signal: Information, expiries: u32, signals: &mut Queue, first: &Arc<Task>) {
        let plus = |overrun: u32, more| overrun.saturating_add(more).min(c_int::MAX as u32);
        if let Some(queued) = signals.find_timer(&signal) {
            self.overruns[0] = plus(self.overruns[0], expiries);
            return set_overrun(queued, self.overruns[0]);
        }
        self.overruns = [plus(0, expiries - 1), self.overruns[0]];
        set_overrun(&mut signal, self.overruns[0]);
        let thread = match &self.thread {
            Some(thread) if thread.strong_count() == 0 => return,
            Some(thread) => thread.upgrade(),
            // Linux prefers the first thread, and programs that sleep in it rely on that.
            None => {
                (first.takes() & bit(signal[0] as c_int) != 0 && first.call.load(SeqCst) != 0).then(|| first.clone())
            }
        };
        // With the queue full there is one like it already.
        let _ = signals.send(first, thread.as_ref(), signal);
    }
}

fn set_overrun(signal: &mut Information, overrun: u32) {
    if signal[1] as c_int == libc::SI_TIMER {
        signal[2] = signal[2] & u64::from(u32::MAX) | u64::from(overrun) << 32;
    }
}

#[derive(Default)]
pub struct Timers {
    pub all: BTreeMap<TimerId, Timer>,
    pub next_id: c_int,
}

impl Timers {
    /// Queues the signals of those whose time has come. `first` is the domain's first thread.
    pub fn expire(&mut self, signals: &mut Queue, first: &Arc<Task>, is_ignored: impl Fn(c_int) -> bool) {
        for timer in self.all.values_mut() {
            let (expiries @ 1.., Some(signal)) = (timer.take_expiries(), timer.signal) else { continue };
            let target = timer.thread.as_ref().and_then(Weak::upgrade).unwrap_or_else(|| first.clone());
            let held = target.blocked.load(SeqCst) | target.awaited.load(SeqCst);
            // One that is ignored must not break a system call.
            if held & bit(signal[0] as c_int) != 0 || !is_ignored(signal[0] as c_int) {
                timer.send(signal, expiries, signals, first);
            }
        }
    }

    /// How long until [`expire`](Self::expire) may have work. None if no signal is to come.
    pub fn time_to_next(&self) -> Option<Duration> {
        let wait = |(clock, end): (_, Duration)| {
            // Other clocks can jump, or run faster than time does.
            let longest = match clock {
                CLOCK_MONOTONIC => Duration::MAX,
                CLOCK_PROCESS_CPUTIME_ID => Duration::from_millis(10),
                _ => Duration::from_secs(1),
            };
            end.saturating_sub(now(clock)).min(longest)
        };
        self.all.values().filter(|timer| timer.signal.is_some()).filter_map(|timer| timer.end.map(wait)).min()
    }
}
