//! The inside of a domain, as its owner and its host functions see it.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use once_cell::race::OnceBox;
use sfi_core::arch::registers::{Arguments, Results};
use sfi_core::instance::Instance;
use sfi_core::threads::canceller::Canceller;
use sfi_memory::{Memory, is_on_own_stack};
use sfi_module::{Attachments, Error, Function, Offset};
use sfi_os::watchdog;
use sfi_verifier::ExportKind;

use crate::module::Module;

/// Calls into a domain, and its memory. A `Domain` dereferences to this, and a
/// host function receives it.
///
/// It is unsized only so that safe code cannot swap it with another in the middle of a call. It stays
/// on its thread, which alone knows of the calls in progress; it is the `Domain` that can move.
#[repr(transparent)]
pub struct Guest(pub(crate) Instance);

/// What lasts from one start of a domain until the next reset.
struct Tenancy {
    number: u64,
    attachments: Attachments,
    /// One more, which is quicker to find.
    marshalling: OnceBox<Box<dyn Any + Send + Sync>>,
}

impl Tenancy {
    fn new() -> Self {
        static TENANTS: AtomicU64 = AtomicU64::new(0);
        let number = TENANTS.fetch_add(1, Relaxed) + 1;
        Self { number, attachments: Attachments::default(), marshalling: OnceBox::new() }
    }
}

/// An instance, with only the methods that are for hosts.
#[inline(always)]
pub fn guest_of(instance: &Instance) -> &Guest {
    // SAFETY: a `Guest` is transparent.
    unsafe { &*(ptr::from_ref(instance) as *const Guest) }
}

#[inline(always)]
pub fn guest_of_mut(instance: &mut Instance) -> &mut Guest {
    // SAFETY: a `Guest` is transparent.
    unsafe { &mut *(ptr::from_mut(instance) as *mut Guest) }
}

impl Guest {
    /// What errors call the domain. It is escaped.
    #[inline]
    pub fn name(&self) -> &str {
        self.0.name()
    }

    #[inline]
    pub fn module(&self) -> &Module {
        Module::of(self.0.module())
    }

    /// The domain's first address.
    #[inline]
    pub fn base(&self) -> u64 {
        self.0.base()
    }

    #[inline]
    pub fn memory(&self) -> &Memory {
        self.0.memory()
    }

    #[inline]
    pub fn memory_mut(&mut self) -> &mut Memory {
        self.0.memory_mut()
    }

    #[inline]
    pub fn needs_reset(&self) -> bool {
        self.0.needs_reset()
    }

    /// Calls a function that takes up to six integers or pointers, and returns `%rax`.
    #[inline(always)]
    pub fn call<const N: usize>(&mut self, function: Function, arguments: [u64; N]) -> Result<u64, Error> {
        self.0.call(function, arguments)
    }

    /// Calls a function with any System V signature.
    ///
    /// `stack` is copied to just above the return address, aligned to 64 bytes. `x87_count` is how
    /// many values the function leaves on the x87 stack: one for `long double`, two if complex.
    #[inline]
    pub fn call_with(
        &mut self,
        function: Function,
        arguments: &Arguments,
        stack: &[u8],
        x87_count: usize,
    ) -> Result<Results, Error> {
        self.0.call_with(function, arguments, stack, x87_count)
    }

    /// A handle with which another thread can end this domain's later calls.
    #[inline]
    pub fn canceller(&mut self) -> Canceller {
        self.0.canceller()
    }

    /// Makes each call from now on end as a timeout once `deadline` has passed. None, or a reset, takes it away.
    ///
    /// With threads, each of the host's has its own.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_nanos());
        self.0.set_deadline(left.map_or(0, |left| watchdog::now().saturating_add(left.try_into().unwrap_or(u64::MAX))));
    }

    /// The last few system calls that the domain was refused, oldest first, each with the reason.
    pub fn refusals(&self) -> Vec<String> {
        self.0.domain().kernel.refusals(&*self.0.thread().kernel_state).last
    }

    /// Gives the domain an open file until it is [removed](Self::remove_file) or the domain is reset.
    ///
    /// The module can use the descriptor that this returns, or open `name`, which is any absolute path.
    pub fn add_file(&mut self, name: impl AsRef<Path>, file: OwnedFd) -> Result<u32, Error> {
        sfi_linux::add_file(&self.0, name.as_ref(), file)
    }

    /// The same for a copy of some bytes, as a file that can only be read.
    pub fn add_bytes(&mut self, name: impl AsRef<Path>, bytes: &[u8]) -> Result<u32, Error> {
        sfi_linux::add_bytes(&self.0, name.as_ref(), bytes)
    }

    /// Takes a given file back, with every descriptor that the module has of it, and says whether there was one.
    pub fn remove_file(&mut self, name: impl AsRef<Path>) -> bool {
        sfi_linux::remove_file(&self.0, name.as_ref())
    }

    /// The address of an exported variable.
    pub fn variable(&self, name: &str) -> Result<u64, Error> {
        Ok(self.memory().address(self.module().loaded().export(name, ExportKind::Data)?).get())
    }

    /// The threads that count against the limit.
    pub fn thread_count(&self) -> usize {
        self.0.threads().filter(|threads| threads.check_process().is_ok()).map_or(1, |threads| threads.count())
    }

    /// A number that no other domain has had, and that each reset changes.
    #[inline]
    pub fn tenant(&self) -> u64 {
        self.tenancy().number
    }

    /// The domain's one value of a type of the host's, which it keeps until its next reset.
    pub fn attachment<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.tenancy().attachments.get_or_make(T::default)
    }

    /// The same for marshalling, which alone may use this.
    #[doc(hidden)]
    #[inline]
    pub fn marshalling_state<T: Any + Default + Send + Sync>(&self) -> &T {
        let state = self.tenancy().marshalling.get_or_init(|| Box::new(Box::new(T::default())));
        state.downcast_ref().expect("only one type fills the slot")
    }

    /// Calls the module's `malloc`, and checks its answer.
    pub fn allocate(&mut self, size: usize) -> Result<u64, Error> {
        match self.call(self.module().function("__sfi_malloc")?, [size as u64])? {
            0 => Err(Error::OutOfMemory(size)),
            address if is_on_own_stack(Offset::truncating(address)) => {
                Err(Error::BadRange { address, length: size, wanted: "heap", about: "" })
            }
            address => self.memory().check_range(address, size, true).map(|_| address),
        }
    }

    pub fn free(&mut self, address: u64) -> Result<(), Error> {
        self.call(self.module().function("__sfi_free")?, [address]).map(drop)
    }

    /// Writes out what the module's C library has buffered. Otherwise that waits until the domain is closed.
    ///
    /// A write that fails, as on a full disk, is an error. The domain can still be used.
    pub fn flush(&mut self) -> Result<(), Error> {
        let fflush = self.module().function("__sfi_fflush")?;
        sfi_linux::flushing(&mut self.0, |instance| instance.call(fflush, [0]))
    }

    #[inline]
    fn tenancy(&self) -> &Tenancy {
        let tenancy = self.0.thread().tenancy.get_or_init(|| Box::new(Box::new(Tenancy::new())));
        tenancy.downcast_ref().expect("only this function fills the slot")
    }
}
