//! Keeping `pthread_cancel` out of the loader.
//!
//! The C library acts on a request by unwinding from its next *cancellation point*, such as `close`, `nanosleep` or
//! `pthread_join`, which would abort the process in the loader's code. So each stretch of the loader that can reach one
//! postpones the request, which then takes effect at the host's own next one. A quick call reaches none.

use std::ffi::c_int;
use std::hash::{BuildHasher, DefaultHasher, RandomState};
use std::marker::PhantomData;
use std::time::Duration;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// This thread cannot be cancelled while it exists.
pub struct Postponed {
    old_state: c_int,
    _unsendable: PhantomData<*const ()>,
}

#[must_use]
pub fn postpone() -> Postponed {
    let mut old_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old_state);
    Postponed { old_state, _unsendable: PhantomData }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        pthread_setcancelstate(self.old_state, &mut 0);
    }
}

pub fn sleep(time: Duration) {
    let _cancellation = postpone();
    std::thread::sleep(time);
}

/// The standard library's own gets its keys from `getrandom`, which is a cancellation point.
pub type HashMap<K, V> = std::collections::HashMap<K, V, HashKeys>;

#[derive(Clone)]
pub struct HashKeys(RandomState);

impl Default for HashKeys {
    fn default() -> Self {
        let _cancellation = postpone();
        Self(RandomState::new())
    }
}

impl BuildHasher for HashKeys {
    type Hasher = DefaultHasher;

    #[inline]
    fn build_hasher(&self) -> DefaultHasher {
        self.0.build_hasher()
    }
}
