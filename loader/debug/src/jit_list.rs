//! The list of symbol files that a debugger reads, as GDB's manual lays it out.

use std::arch::{global_asm, naked_asm};
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use sfi_os::sync::{Mutex, MutexGuard, locked};

use crate::elf::EMPTY;

const REGISTER: u32 = 1;
const UNREGISTER: u32 = 2;

#[repr(C)]
struct Entry {
    next: AtomicPtr<Entry>,
    previous: AtomicPtr<Entry>,
    file: AtomicPtr<u8>,
    size: usize,
}

#[repr(C)]
struct Descriptor {
    version: u32,
    action: AtomicU32,
    relevant: AtomicPtr<Entry>,
    first: AtomicPtr<Entry>,
}

/// Another JIT in the process may bind to this descriptor, and use it under a lock of its own. Its
/// entries then go before this one, which is never freed, and ours after it.
static HEAD: Entry = Entry {
    next: AtomicPtr::new(ptr::null_mut()),
    previous: AtomicPtr::new(ptr::null_mut()),
    file: AtomicPtr::new(EMPTY.as_ptr().cast_mut()),
    size: EMPTY.len(),
};

#[unsafe(export_name = "__jit_debug_descriptor")]
static DESCRIPTOR: Descriptor = Descriptor {
    version: 1,
    action: AtomicU32::new(0),
    relevant: AtomicPtr::new(ptr::null_mut()),
    first: AtomicPtr::new(ptr::null_mut()),
};

/// GDB reads an executable's descriptor before relocations are applied, so the file must hold no address there.
/// This priority comes before that of any constructor in which another JIT could add an entry.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static START_LIST: extern "C" fn() = {
    extern "C" fn start_list() {
        DESCRIPTOR.first.store((&raw const HEAD).cast_mut(), Release);
    }
    start_list
};

/// A debugger keeps a breakpoint here.
#[unsafe(naked)]
#[unsafe(export_name = "__jit_debug_register_code")]
extern "sysv64" fn tell_debugger() {
    naked_asm!(".cfi_startproc", "ret", ".cfi_endproc")
}

// GDB wants both exported, but the loader must reach its own and not another JIT's.
global_asm!(".protected __jit_debug_descriptor, __jit_debug_register_code");

/// Whether a debugger that reads the list is attached. It makes no system call.
pub fn is_attached() -> bool {
    const INT3: u8 = 0xcc;
    // SAFETY: code is readable.
    unsafe { (tell_debugger as *const u8).read_volatile() == INT3 }
}

/// Only its holder changes the list.
pub type Turn = MutexGuard<'static, ()>;

pub fn take_turn() -> Turn {
    static TURN: Mutex<()> = Mutex::new(());
    locked(&TURN)
}

/// A symbol file's place in the list.
pub struct Listed(NonNull<Entry>);

// SAFETY: the entry is used only under the list's lock.
unsafe impl Send for Listed {}
// SAFETY: a shared reference gives no way to reach the entry.
unsafe impl Sync for Listed {}

impl Listed {
    /// Only a debugger reads `file`, which should stay as it is until [`remove`](Self::remove).
    pub fn new(file: &[u8], lock: &Turn) -> Self {
        let next = HEAD.next.load(Relaxed);
        let entry = NonNull::from(Box::leak(Box::new(Entry {
            next: AtomicPtr::new(next),
            previous: AtomicPtr::new((&raw const HEAD).cast_mut()),
            file: AtomicPtr::new(file.as_ptr().cast_mut()),
            size: file.len(),
        })));
        // SAFETY: listed entries are alive while the lock is held.
        if let Some(next) = unsafe { next.as_ref() } {
            next.previous.store(entry.as_ptr(), Relaxed);
        }
        HEAD.next.store(entry.as_ptr(), Release);
        publish(REGISTER, entry, lock);
        Self(entry)
    }

    pub fn remove(self, lock: &Turn) {
        // SAFETY: listed entries are alive while the lock is held, and ours came from a `Box`.
        unsafe {
            let entry = self.0.as_ref();
            let (previous, next) = (entry.previous.load(Relaxed), entry.next.load(Relaxed));
            (*previous).next.store(next, Relaxed);
            if let Some(next) = next.as_ref() {
                next.previous.store(previous, Relaxed);
            }
            publish(UNREGISTER, self.0, lock);
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

fn publish(action: u32, entry: NonNull<Entry>, _: &Turn) {
    DESCRIPTOR.relevant.store(entry.as_ptr(), Relaxed);
    DESCRIPTOR.action.store(action, Relaxed);
    tell_debugger();
}

/// This thread's block of the first object that has thread-local data. It is as far from `%fs` in
/// every thread, and GDB looks there for the thread-local data of a file that is no shared library.
pub fn first_tls_block() -> usize {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, block: *mut c_void) -> c_int {
        // SAFETY: the C library describes an object, and passes on the pointer from below.
        unsafe {
            block.cast::<usize>().write((*object).dlpi_tls_data.addr());
            ((*object).dlpi_tls_modid == 1).into()
        }
    }
    let mut block = 0usize;
    // SAFETY: `visit` writes only `block`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut block).cast()) };
    block
}
