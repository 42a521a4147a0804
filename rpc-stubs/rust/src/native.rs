//! `--backend none`: the library is plainly linked, and trusted as any C library is.

use std::any::Any;
use std::arch::{asm, global_asm};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{Arguments, Results};

use crate::machine::Machine;
use crate::{Error, HostError, Result, Target, invalid};

global_asm!(include_str!("../../sfi_stubs/support/sfi_native.s"), options(att_syntax, raw));

const THUNK_COUNT: usize = 1024;
const THUNK_SIZE: usize = 16;
const NULL_PAGE: u64 = 4096;

#[repr(C)]
struct Call {
    function: usize,
    arguments: *const Arguments,
    stack: *const u8,
    size: usize,
    x87_count: usize,
    results: *mut Results,
    frame: usize,
}

#[repr(C)]
struct Entry {
    function: AtomicUsize,
    data: AtomicUsize,
}

unsafe extern "C" {
    fn sfi_native_call(call: *mut Call) -> bool;
    fn sfi_native_thunks();
    safe static sfi_native_table: [Entry; THUNK_COUNT];
    safe fn malloc(size: usize) -> *mut c_void;
    fn free(block: *mut c_void);
    fn strnlen(text: *const u8, limit: usize) -> usize;
}

type Function = Arc<dyn Fn(Machine, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync>;
type Failure = Result<HostError, Box<dyn Any + Send>>;

thread_local! {
    static INNERMOST: Cell<*mut Call> = const { Cell::new(ptr::null_mut()) };
    static FAILURE: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

/// By the `data` of their entries, which is their number plus one.
static CALLBACKS: Mutex<Option<HashMap<usize, (Native, Function)>>> = Mutex::new(None);

/// The addresses of a library's functions and variables.
#[derive(Default)]
pub struct Linked(Vec<usize>, Vec<usize>);

impl Linked {
    /// # Safety
    ///
    /// They must be what the interface says, and the library and its callers must make no mistake
    /// with a pointer: nothing checks them.
    pub unsafe fn new(functions: Vec<usize>, variables: Vec<usize>) -> Self {
        Self(functions, variables)
    }
}

/// The flag says that a call did not return.
#[derive(Clone)]
pub(crate) struct Native(Arc<(Linked, AtomicBool)>);

fn thunks() -> usize {
    sfi_native_thunks as *const () as usize
}

/// Returns zero, or the frame of the call to end.
extern "C" fn enter(data: usize, arguments: &Arguments, stack: u64, results: &mut Results) -> usize {
    let found = locked(&CALLBACKS).as_ref().and_then(|all| all.get(&data).cloned());
    let run = || {
        let (native, function) = found.ok_or("the library used a callback that has been dropped")?;
        function(Machine::Native(native.clone()), arguments, stack, results)?;
        if native.0.1.load(SeqCst) { Err(Error::NeedsReset.into()) } else { Ok(()) }
    };
    FAILURE.set(Some(match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => Ok(error),
        Err(payload) => Err(payload),
    }));
    // SAFETY: `call` lists its frame only while it lives.
    unsafe { INNERMOST.get().as_ref() }.expect("the library was entered without its stubs").frame
}

impl Native {
    pub fn new(linked: Linked) -> Self {
        Self(Arc::new((linked, AtomicBool::new(false))))
    }

    fn checked(address: u64, size: usize) -> Result<*mut [u8]> {
        let start =
            if size == 0 { NonNull::dangling().as_ptr() } else { ptr::with_exposed_provenance_mut(address as usize) };
        if u32::try_from(size).is_err() || size > 0 && !(NULL_PAGE..1 << 63).contains(&address) {
            return Err(Error::BadRange { address, length: size, wanted: "usable", about: "" });
        }
        Ok(ptr::slice_from_raw_parts_mut(start, size))
    }

    pub fn view(&self, address: u64, size: usize) -> Result<&[u8]> {
        // SAFETY: the promise of `Linked::new`.
        Ok(unsafe { &*Self::checked(address, size)? })
    }

    pub fn view_mut(&mut self, address: u64, size: usize) -> Result<&mut [u8]> {
        // SAFETY: the promise of `Linked::new`.
        Ok(unsafe { &mut *Self::checked(address, size)? })
    }

    pub fn string(&self, address: u64, limit: usize) -> Result<&[u8]> {
        // SAFETY: the promise of `Linked::new`.
        let length = unsafe { strnlen(Self::checked(address, 1)?.cast(), limit.min(u32::MAX as usize)) };
        if length == limit { invalid("a string does not end within its limit") } else { self.view(address, length) }
    }

    pub fn variable(&self, index: usize) -> u64 {
        self.0.0.1[index] as u64
    }

    pub fn allocate(&self, size: usize) -> Result<u64> {
        NonNull::new(malloc(size.max(1))).map(|it| it.expose_provenance().get() as u64).ok_or(Error::OutOfMemory(size))
    }

    pub fn free(&self, address: u64) -> Result<()> {
        // SAFETY: it came from `allocate`, and its one handle is gone.
        unsafe { free(ptr::with_exposed_provenance_mut(address as usize)) };
        Ok(())
    }

    pub fn call(&self, target: Target, arguments: &Arguments, stack: &[u8], x87_count: usize) -> Result<Results> {
        if self.0.1.load(SeqCst) {
            return Err(Error::NeedsReset);
        }
        let function = match target {
            Target::Export(index) => self.0.0.0[index],
            Target::Pointer(pointer) => pointer.non_null()?.0 as usize,
        };
        let mut results = Results::default();
        let (size, stack) = (stack.len(), stack.as_ptr());
        let mut call = Call { function, arguments, stack, size, x87_count, results: &raw mut results, frame: 0 };
        let outer = INNERMOST.replace(&raw mut call);
        // SAFETY: the promise of `Linked::new`. Only the library's frames are ever abandoned.
        let returned = unsafe { sfi_native_call(INNERMOST.get()) };
        INNERMOST.set(outer);
        if returned {
            return Ok(results);
        }
        self.0.1.store(true, SeqCst);
        match FAILURE.take() {
            Some(Ok(error)) => Err(Error::Host(error.into())),
            Some(Err(payload)) => resume_unwind(payload),
            None => Err(Error::NeedsReset),
        }
    }

    pub fn add_callback(&self, function: Function) -> Result<u64> {
        // In rotation, so that a stale pointer stays dead for as long as it can.
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        for index in (0..THUNK_COUNT).map(|_| NEXT.fetch_add(1, SeqCst) % THUNK_COUNT) {
            if sfi_native_table[index].data.compare_exchange(0, index + 1, SeqCst, SeqCst).is_ok() {
                sfi_native_table[index].function.store(enter as *const () as usize, SeqCst);
                locked(&CALLBACKS).get_or_insert_default().insert(index + 1, (self.clone(), function));
                return Ok((thunks() + index * THUNK_SIZE) as u64);
            }
        }
        invalid("all the thunks for callbacks are in use")
    }

    pub fn remove_callback(&self, pointer: u64) -> Result<()> {
        let index = (pointer as usize - thunks()) / THUNK_SIZE;
        let _dropped_after_the_lock = locked(&CALLBACKS).get_or_insert_default().remove(&(index + 1));
        sfi_native_table[index].data.store(0, SeqCst);
        Ok(())
    }

    /// The library's own state stays as it is.
    pub fn reset(&self) {
        let is_mine = |_: &usize, (owner, _): &mut (Self, _)| Arc::ptr_eq(&owner.0, &self.0);
        let removed: Vec<_> = locked(&CALLBACKS).get_or_insert_default().extract_if(is_mine).collect();
        for (data, _) in removed {
            sfi_native_table[data - 1].data.store(0, SeqCst);
        }
        self.0.1.store(false, SeqCst);
    }
}

macro_rules! x87_conversion {
    ($name:ident: $from:ty => $to:ty, $load:literal, $store:literal) => {
        pub(crate) fn $name(from: &$from) -> $to {
            let mut to = <$to>::default();
            // SAFETY: it reads `from`, writes `to`, and leaves the x87 stack empty.
            unsafe { asm!($load, $store, in("rdi") from, in("rsi") &raw mut to, clobber_abi("C"), options(att_syntax)) };
            to
        }
    };
}

x87_conversion!(narrow: u128 => f64, "fldt (%rdi)", "fstpl (%rsi)");
x87_conversion!(widen: f64 => u128, "fldl (%rdi)", "fstpt (%rsi)");
