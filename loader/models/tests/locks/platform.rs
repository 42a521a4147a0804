//! `std` and `rustix`, with loom's threads, locks and atomics, and a clock that no stall affects.

pub use std::*;

pub mod sync {
    pub use std::sync::{Arc, PoisonError, Weak};

    pub use loom::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

    pub struct Condvar(loom::sync::Condvar);

    impl Condvar {
        pub fn new() -> Self {
            Self(loom::sync::Condvar::new())
        }

        pub fn wait_while<'a, T>(
            &self,
            mut guard: MutexGuard<'a, T>,
            waits: impl Fn(&mut T) -> bool,
        ) -> MutexGuard<'a, T> {
            while waits(&mut guard) {
                guard = self.0.wait(guard).unwrap();
            }
            guard
        }

        pub fn notify_all(&self) {
            self.0.notify_all();
        }
    }

    pub mod atomic {
        pub use loom::sync::atomic::{AtomicI32, AtomicPtr, Ordering, fence};

        loom::lazy_static! {
            static ref BARRIERS: loom::sync::atomic::AtomicUsize = Default::default();
        }

        /// It and `membarrier` order each other, and nothing else. So a lock that lacks either fails its check.
        pub fn compiler_fence(_: Ordering) {
            BARRIERS.fetch_add(1, Ordering::AcqRel);
        }

        /// loom takes `SeqCst` on an access for `AcqRel`, so this adds the fence that the processor has.
        fn fenced<T>(result: T, order: Ordering) -> T {
            if order == Ordering::SeqCst {
                fence(order);
            }
            result
        }

        macro_rules! atomics {
            ($($name:ident($value:ty): $($change:ident)*;)*) => {$(
                #[derive(Debug, Default)]
                pub struct $name(loom::sync::atomic::$name);

                impl $name {
                    pub fn new(value: $value) -> Self {
                        Self(value.into())
                    }

                    pub fn store(&self, value: $value, order: Ordering) {
                        self.0.store(value, order);
                        fenced((), order);
                    }

                    pub fn compare_exchange(
                        &self,
                        old: $value,
                        new: $value,
                        success: Ordering,
                        failure: Ordering,
                    ) -> Result<$value, $value> {
                        self.0.compare_exchange(old, new, success, failure).map(|old| fenced(old, success))
                    }

                    $(pub fn $change(&self, value: $value, order: Ordering) -> $value {
                        fenced(self.0.$change(value, order), order)
                    })*
                }

                impl From<$value> for $name {
                    fn from(value: $value) -> Self {
                        Self::new(value)
                    }
                }

                impl std::ops::Deref for $name {
                    type Target = loom::sync::atomic::$name;

                    fn deref(&self) -> &Self::Target {
                        &self.0
                    }
                }
            )*};
        }

        atomics! {
            AtomicBool(bool): swap fetch_or;
            AtomicU64(u64): swap fetch_add;
            AtomicUsize(usize): swap fetch_add fetch_sub;
        }
    }
}

pub mod thread {
    pub use loom::thread::yield_now;

    pub fn sleep(_: std::time::Duration) {
        yield_now();
    }

    /// It never times out, but a check can [`tick`](crate::spawn::tick).
    pub fn park_timeout(_: std::time::Duration) {
        crate::spawn::park();
    }
}

pub mod time {
    pub use std::time::Duration;

    pub struct Instant;

    impl Instant {
        pub fn now() -> Self {
            Self
        }

        pub fn elapsed(&self) -> Duration {
            Duration::ZERO
        }
    }
}

pub mod rustix {
    pub mod time {
        pub enum ClockId {
            Monotonic,
        }

        pub struct Timespec {
            pub tv_sec: i64,
            pub tv_nsec: i64,
        }

        pub fn clock_gettime(_: ClockId) -> Timespec {
            Timespec { tv_sec: 1, tv_nsec: 0 }
        }
    }

    pub mod thread {
        pub struct Pid;

        impl Pid {
            pub fn as_raw_nonzero(&self) -> std::num::NonZeroI32 {
                std::num::NonZeroI32::MAX
            }
        }

        pub fn gettid() -> Pid {
            Pid
        }
    }
}
