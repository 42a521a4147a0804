//! The loader's own threads.
//!
//! In a Rust program, each thread of `std::thread` takes a process-wide lock as it starts and ends. The child of a fork
//! may find that held, and its watchdog would then never run. So these come straight from the C library.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{io, ptr};

use once_cell::race::OnceBox;

use crate::signals::mask;
use crate::sync::{cancellation, fork};

/// Dropping it detaches the thread.
pub struct JoinHandle {
    id: libc::pthread_t,
    /// The thread fills it in as it starts, and has a clone until its work is done.
    parker: Arc<OnceBox<std::thread::Thread>>,
}

type Start = Box<dyn FnOnce() + Send>;

/// The thread starts with all signals blocked.
pub fn spawn(name: &'static CStr, stack_size: usize, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle> {
    let parker = Arc::new(OnceBox::new());
    let own_parker = parker.clone();
    let start: *mut Start = Box::into_raw(Box::new(Box::new(move || {
        let _ = rustix::thread::set_name(name);
        own_parker.get_or_init(|| Box::new(std::thread::current()));
        // The panic has been reported, and must not unwind into the C library.
        let _ = catch_unwind(AssertUnwindSafe(body));
    })));
    let (mut id, mut attributes) = (0, MaybeUninit::uninit());
    // SAFETY: the attributes are set up before use. `start` is freed by the new thread, or here if there is none.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack_size + thread_local_size());
        let code = mask::with_all_blocked(|| libc::pthread_create(&mut id, attributes.as_ptr(), run, start.cast()));
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if code != 0 {
            drop(Box::from_raw(start));
            return Err(io::Error::from_raw_os_error(code));
        }
    }
    Ok(JoinHandle { id, parker })
}

/// Calls `work` on this thread and, as far as threads can be had, on one for each other processor, up to `most` in
/// all. Returns when they all have.
pub fn on_all_processors(name: &'static CStr, stack_size: usize, most: usize, work: &(dyn Fn() + Sync)) {
    // SAFETY: each thread that gets it is joined below, even if `work` panics here.
    let lasting = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| most.min(set.count() as usize));
    let mut threads = Vec::with_capacity(processors);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        threads.extend((1..processors).map_while(|_| spawn(name, stack_size, lasting).ok()));
        work();
    }));
    threads.into_iter().for_each(JoinHandle::join);
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
}

/// glibc takes the host's thread-local data out of each stack, and it may be larger than a small one.
fn thread_local_size() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, total: *mut c_void) -> libc::c_int {
        // SAFETY: the C library describes an object, and passes on the pointer to `total` below.
        unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            for header in headers.iter().filter(|header| header.p_type == libc::PT_TLS) {
                *total.cast::<usize>() += (header.p_memsz + header.p_align) as usize;
            }
        }
        0
    }
    static TOTAL: OnceBox<usize> = OnceBox::new();
    *TOTAL.get_or_init(|| {
        // A child would find the dynamic linker's list of objects locked.
        let (_forks, mut total) = (fork::postpone(), 0usize);
        // SAFETY: `add` writes only `total`.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut total).cast()) };
        Box::new(total)
    })
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` gave up this box when the thread was made.
    let start = unsafe { Box::from_raw(start.cast::<Start>()) };
    start();
    ptr::null_mut()
}

impl JoinHandle {
    pub fn is_current(&self) -> bool {
        // SAFETY: it only reads this thread's id.
        self.id == unsafe { libc::pthread_self() }
    }

    /// Whether [`join`](Self::join) would wait only for the thread's last steps.
    pub fn is_finished(&self) -> bool {
        Arc::strong_count(&self.parker) == 1
    }

    /// It does nothing to a thread whose work has not begun.
    pub fn unpark(&self) {
        self.parker.get().inspect(|thread| thread.unpark());
    }

    pub fn join(self) {
        let (mut this, _cancellation) = (ManuallyDrop::new(self), cancellation::postpone());
        // SAFETY: the thread is joined once and never detached, and `parker` is not used again.
        unsafe {
            libc::pthread_join(this.id, ptr::null_mut());
            ptr::drop_in_place(&raw mut this.parker);
        }
    }
}

impl Drop for JoinHandle {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.id) };
    }
}
