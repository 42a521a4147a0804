//! The system calls on timers.

use std::sync::Arc;
use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::syscall::Syscall;

use crate::kernel;
use crate::state::Call;
use crate::time::{timespec, timeval};
use crate::timers::{Setting, Timer, TimerId};

const MOST_TIMERS: usize = 256;

/// What glibc passes for `CLOCK_PROCESS_CPUTIME_ID`.
const OWN_RUN_TIME: clockid_t = -6;

/// Whether the call may start a timer, and so needs the thread that watches them.
pub fn may_start_timer(Syscall { number, arguments }: Syscall) -> bool {
    let number = number as c_long;
    number == SYS_alarm && arguments[0] as u32 != 0 || number == SYS_setitimer || number == SYS_timer_settime
}

/// As an `itimerval` or an `itimerspec`.
fn words_of(setting: Setting, form: fn(Duration) -> [u64; 2]) -> [u64; 4] {
    let ([a, b], [c, d]) = (form(setting.interval), form(setting.value));
    [a, b, c, d]
}

impl Call<'_> {
    /// Reads an `itimerval` or an `itimerspec`, whose fractions are of this many parts to a second.
    fn setting(&self, address: u64, parts: u64) -> Outcome<Setting> {
        let [a, b, c, d] = self.words(address)?;
        let time = |seconds: u64, fraction: u64| match seconds as i64 >= 0 && fraction < parts {
            true => Ok(Duration::new(seconds, (fraction * (1_000_000_000 / parts)) as u32)),
            false => Err(Errno::INVAL),
        };
        Ok(Setting { interval: time(a, b)?, value: time(c, d)? })
    }

    /// Gives the timer's setting from before `change`.
    fn with_timer(&self, id: TimerId, change: Option<impl FnOnce(&mut Timer)>) -> Outcome<Setting> {
        let common = &mut *self.common();
        common.expire_timers();
        let timer = common.timers.all.get_mut(&id).ok_or(Errno::INVAL)?;
        let before = timer.setting();
        if let Some(change) = change {
            change(timer);
            common.timer_thread.as_ref().inspect(|thread| thread.handle.unpark());
        }
        Ok(before)
    }

    fn interval_timer(&self, which: c_int, new: Option<Setting>) -> Outcome<Setting> {
        // A domain's time on the processor is all counted as the user's.
        let (clock, signal) = match which {
            ITIMER_REAL => (CLOCK_MONOTONIC, SIGALRM),
            ITIMER_VIRTUAL => (CLOCK_PROCESS_CPUTIME_ID, SIGVTALRM),
            ITIMER_PROF => (CLOCK_PROCESS_CPUTIME_ID, SIGPROF),
            _ => return Err(Errno::INVAL.into()),
        };
        let (id, signal) = (TimerId::Interval(which), [signal as u64, SI_KERNEL as u64, 0, 0, 0, 0]);
        self.common().timers.all.entry(id).or_insert_with(|| Timer::new(clock, Some(signal), None));
        self.with_timer(id, new.map(|new| move |timer: &mut Timer| timer.start_after(new)))
    }

    pub(crate) fn alarm(&mut self, seconds: u64) -> Outcome {
        let new = Setting { value: Duration::from_secs((seconds as u32).into()), ..Setting::default() };
        let left = self.interval_timer(ITIMER_REAL, Some(new))?.value;
        let nearest = left.saturating_add(Duration::from_millis(500)).as_secs();
        Ok((nearest.max((!left.is_zero()).into()) as u32).into())
    }

    pub(crate) fn getitimer(&mut self, which: u64, address: u64) -> Outcome {
        self.put_words(address, &words_of(self.interval_timer(which as c_int, None)?, timeval))
    }

    pub(crate) fn setitimer(&mut self, which: u64, new: u64, old: u64) -> Outcome {
        let new = if new == 0 { Setting::default() } else { self.setting(new, 1_000_000)? };
        self.offer_words(old, &words_of(self.interval_timer(which as c_int, Some(new))?, timeval))
    }

    pub(crate) fn timer_create(&mut self, clock: u64, event: u64, address: u64) -> Outcome {
        let event = (event != 0).then(|| self.words::<{ size_of::<sigevent>() / 8 }>(event)).transpose()?;
        let clock = match clock as clockid_t {
            clock @ (CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI) => clock,
            CLOCK_PROCESS_CPUTIME_ID | OWN_RUN_TIME => CLOCK_PROCESS_CPUTIME_ID,
            0.. if kernel::clock(clock, false).is_err() => return Err(Errno::INVAL.into()),
            _ => return Err(refusal(Errno::OPNOTSUPP, "a domain has no timers on this clock")),
        };
        let (signal, notify, thread_id) =
            event.map_or((SIGALRM, SIGEV_SIGNAL, 0), |it| (it[1] as c_int, (it[1] >> 32) as c_int, it[2] as u32));
        let thread = match notify {
            SIGEV_NONE | SIGEV_SIGNAL | SIGEV_THREAD => None,
            SIGEV_THREAD_ID => Some(Arc::downgrade(&self.task_with_id(thread_id).ok_or(Errno::INVAL)?)),
            _ => return Err(Errno::INVAL.into()),
        };
        if notify != SIGEV_NONE && !(1..=64).contains(&signal) {
            return Err(Errno::INVAL.into());
        }
        self.memory.check_range(address, size_of::<c_int>(), true)?;
        let id = {
            let timers = &mut self.common().timers;
            if timers.all.range(TimerId::Created(0)..).count() >= MOST_TIMERS {
                return Err(refusal(Errno::AGAIN, "the domain is at its limit of timers"));
            }
            let mut ids = (timers.next_id..c_int::MAX).chain(0..);
            let id = ids.find(|&id| !timers.all.contains_key(&TimerId::Created(id))).expect("few are taken");
            let value = event.map_or(id as u64, |event| event[0]);
            let signal =
                (notify != SIGEV_NONE).then_some([signal as u64, (SI_TIMER as u32).into(), id as u64, value, 0, 0]);
            timers.all.insert(TimerId::Created(id), Timer::new(clock, signal, thread));
            timers.next_id = id + 1;
            id
        };
        self.memory.write(address, &id.to_le_bytes())?;
        Ok(0)
    }

    pub(crate) fn timer_settime(&mut self, id: u64, flags: u64, new: u64, old: u64) -> Outcome {
        if new == 0 {
            return Err(Errno::INVAL.into());
        }
        let new = self.setting(new, 1_000_000_000)?;
        let start = if flags as c_int & TIMER_ABSTIME == 0 { Timer::start_after } else { Timer::start_at };
        let before = self.with_timer(TimerId::Created(id as c_int), Some(|timer: &mut Timer| start(timer, new)))?;
        self.offer_words(old, &words_of(before, timespec))
    }

    pub(crate) fn timer_gettime(&mut self, id: u64, address: u64) -> Outcome {
        let setting = self.with_timer(TimerId::Created(id as c_int), None::<fn(&mut Timer)>)?;
        self.put_words(address, &words_of(setting, timespec))
    }

    pub(crate) fn timer_getoverrun(&mut self, id: u64) -> Outcome {
        let common = &mut *self.common();
        let timer = common.timers.all.get(&TimerId::Created(id as c_int)).ok_or(Errno::INVAL)?;
        Ok(timer.overrun(&mut common.signals).into())
    }

    pub(crate) fn timer_delete(&mut self, id: u64) -> Outcome {
        self.common().timers.all.remove(&TimerId::Created(id as c_int)).ok_or(Errno::INVAL)?;
        Ok(0)
    }
}
