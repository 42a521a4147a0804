//! The parts of the loader that its locks guard. loom reports any use of a domain that races another.

use std::any::Any;
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;

use crate::host::supervision::Canceller;
use crate::host::waiting::Interruption;
use crate::platform::sync::atomic::AtomicUsize;
use crate::threads::bias::Owner;
use crate::threads::{Member, Role, Task, Threads};

#[derive(Clone, Debug)]
pub enum Error {
    Busy,
    Closed,
    Invalid,
    NeedsReset,
    PoolFull(usize),
    TooDeep,
}

impl Error {
    pub fn invalid(_: &str) -> Self {
        Self::Invalid
    }

    pub fn system(_: &str) -> fn(std::io::Error) -> Self {
        |_| Self::Invalid
    }

    pub fn passed_on(&self) -> Option<Self> {
        Some(self.clone())
    }
}

#[derive(Clone, Copy, Default)]
pub struct Module(pub Loaded);

#[derive(Clone, Copy, Default)]
pub struct Loaded {
    pub id: u64,
}

#[derive(Clone, Copy)]
pub struct Function;

#[derive(Default)]
pub struct Arguments {
    pub integer: [u64; 6],
    pub sse: (),
}

#[derive(Clone, Default)]
pub struct Config {
    pub stamp: u64,
    pub timeout: Option<Duration>,
    pub poll: Option<Arc<config::Poll>>,
    pub has_threads: bool,
    /// Each domain that is alive has a clone.
    pub census: Arc<()>,
}

/// All of a domain's threads read it, and a reset writes it.
#[derive(Clone, Default)]
pub struct Memory(Arc<UnsafeCell<()>>);

impl Memory {
    pub fn end_every_view(&mut self) {}

    /// Stands for code that counts on no other thread being inside.
    pub fn use_alone(&self) {
        self.0.with_mut(|_| ());
    }
}

/// A reset makes a new one.
#[derive(Clone, Default)]
pub struct Arbiter {
    pub task: Arc<Task>,
}

impl Arbiter {
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.task, &other.task)
    }
}

#[derive(Default)]
pub struct Guest {
    pub base: u64,
    pub module: Module,
    pub config: Config,
    pub memory: Memory,
    pub arbiter: Arbiter,
    pub member: Option<Member>,
    pub canceller: Option<Canceller>,
    pub cancel_word: *const AtomicUsize,
    pub direct_deadline: Cell<u64>,
    pub has_timed_callee: bool,
    pub suspended_calls: Cell<u32>,
    pub thread_pointer: u64,
    /// Since the last reset.
    calls: UnsafeCell<u32>,
}

impl Guest {
    /// Stands for a call, and returns how many came before it.
    pub fn run(&mut self) -> u32 {
        self.memory.0.with(|_| ());
        // SAFETY: loom runs one thread at a time.
        self.calls.with_mut(|calls| unsafe { calls.replace(*calls + 1) })
    }

    pub fn core(&mut self) -> *mut Self {
        self
    }

    pub fn name(&self) -> &str {
        "it"
    }

    pub fn sibling(&self, member: Member) -> Box<Self> {
        let (memory, arbiter) = (self.memory.clone(), self.arbiter.clone());
        Box::new(Self { memory, arbiter, member: Some(member), ..Self::default() })
    }

    pub fn usher(&mut self) -> Result<((), u32), Error> {
        Ok(((), self.run()))
    }

    pub fn lend_out<T>(&mut self, body: impl FnOnce() -> T) -> T {
        body()
    }

    pub fn supervised<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        Ok(body(self))
    }

    pub fn unless_interrupted<T>(&mut self, waited: Result<T, Interruption>) -> Option<T> {
        waited.ok()
    }
}

/// Methods that the checks do not depend on.
macro_rules! constant_methods {
    ($($name:ident($($parameter:ty),*) -> $result:ty = $value:expr;)*) => {
        impl Guest {
            $(pub fn $name(&self, $(_: $parameter),*) -> $result { $value })*
        }
    };
}

constant_methods! {
    abandon_calls() -> () = ();
    borrow(Option<&AtomicUsize>) -> Result<loan::Borrowed, Error> = Err(Error::Busy);
    give_back(loan::Borrowed) -> () = ();
    is_in_a_call_on(&crate::host::thread::Thread) -> bool = false;
    call_in_line(Function, [u64; 6]) -> Result<u64, Error> = Ok(0);
    leave_to_borrowers(&AtomicUsize) -> () = ();
    call(Function, [u64; 6]) -> Result<u64, Error> = Ok(0);
    call_with(Function, &Arguments, &[u8], usize) -> Result<Arguments, Error> = Err(Error::Invalid);
    configure() -> Result<(), Error> = Ok(());
    has(u8) -> bool = false;
    is_quick(Function) -> bool = false;
    leave() -> Result<(), Error> = Ok(());
    needs_reset() -> bool = false;
    refuse_if_stopped() -> Result<(), Error> = Ok(());
    sit_down(&(), u32) -> Result<(), Error> = Ok(());
    stop_error() -> Error = Error::NeedsReset;
}

impl Guest {
    /// # Safety
    ///
    /// It is unsafe only as the real one is.
    pub unsafe fn call_quickly(&self, function: Function, arguments: [u64; 6]) -> Result<u64, Error> {
        self.call(function, arguments)
    }
}

pub struct Domain(Box<Guest>);

impl Domain {
    pub fn new(module: &Module, config: &Config) -> Result<Self, Error> {
        let member = config.has_threads.then(|| Member {
            threads: Arc::new(Threads::new(8)),
            role: Role::First,
            owner: Owner::FIRST_THREAD,
        });
        let mut domain = Self(Box::new(Guest { module: *module, config: config.clone(), member, ..Guest::default() }));
        domain.reset().map(|()| domain)
    }

    pub fn reset(&mut self) -> Result<(), Error> {
        self.memory.0.with_mut(|_| ());
        // SAFETY: loom runs one thread at a time.
        self.calls.with_mut(|calls| unsafe { *calls = 0 });
        self.arbiter = Arbiter { task: Arc::new(Task::first()) };
        self.cancel_word = &self.arbiter.task.call;
        self.threads().inspect(|threads| threads.begin(self.arbiter.task.clone()));
        Ok(())
    }
}

impl Deref for Domain {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.0
    }
}

impl DerefMut for Domain {
    fn deref_mut(&mut self) -> &mut Guest {
        &mut self.0
    }
}

pub mod cancellation {
    pub use std::collections::HashMap;

    pub use crate::platform::thread::sleep;
}

pub mod sanitizer {
    pub fn acquire<T: ?Sized>(_: *const T) {}

    pub fn release<T: ?Sized>(_: *const T) {}
}

pub mod config {
    pub type Poll = fn() -> Result<(), super::Error>;
}

pub mod crossing {
    pub fn padded(_: &[u64]) -> [u64; 6] {
        [0; 6]
    }
}

pub mod guest {
    pub type Core = super::Guest;

    pub mod flag {
        pub const STOPPED: u8 = 1;
    }

    pub enum Halt {
        Fault,
        Host(super::Error),
        Panic(Box<dyn super::Any + Send>),
    }

    impl From<super::report::Cause> for Halt {
        fn from(_: super::report::Cause) -> Self {
            Self::Fault
        }
    }
}

pub mod life {
    pub struct Birth;
    pub struct CloneRequest;
}

/// Loans stay on one thread, so the checks make none.
pub mod loan {
    pub const HAS_BORROWERS: usize = 1;

    #[derive(Clone, Copy)]
    pub struct Borrowed;

    pub fn holder(word: usize) -> usize {
        word
    }
}

pub mod report {
    pub enum FaultKind {
        Cancelled,
        Timeout,
    }

    pub struct Cause;

    impl Cause {
        pub fn new(_: FaultKind) -> Self {
            Self
        }
    }
}

pub mod x86 {
    pub mod registers {
        pub struct Registers;
    }
}

pub mod host {
    pub mod barrier {
        use crate::platform::sync::atomic::{Ordering, compiler_fence};

        pub fn on_all_threads() -> bool {
            compiler_fence(Ordering::SeqCst);
            true
        }
    }

    pub mod forks {
        pub fn keep_linked() {}
    }

    pub mod masks {
        pub fn are_held_back() -> bool {
            false
        }

        pub fn letting_signals_in<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
    }

    pub mod signals {
        loom::lazy_static! {
            pub static ref NUDGED: loom::sync::Notify = Default::default();
        }

        pub fn check_nudges() -> Result<(), crate::Error> {
            Ok(())
        }

        pub fn claim<T>(_: &T) -> Result<(), crate::Error> {
            Ok(())
        }

        pub fn send_nudge<T>(_: i32, _: &T) {
            NUDGED.notify();
        }
    }

    pub mod stack {
        pub fn on_host_stack<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
    }

    pub mod suspension {
        pub struct Suspended;

        pub struct Call {
            pub deadline: u64,
            pub ticks: bool,
        }

        pub fn suspend<T>(body: impl FnOnce(()) -> T) -> T {
            body(())
        }

        impl Suspended {
            pub fn note_interleaving(&self) {}

            pub fn with_chain<T>(&self, _: u64, body: impl FnOnce(std::slice::Iter<Call>) -> T) -> T {
                body([].iter())
            }
        }

        impl Call {
            pub fn guest(&self) -> &crate::Guest {
                unreachable!("no call is suspended")
            }
        }
    }

    pub mod spawn {
        use std::cell::OnceCell;
        use std::rc::Rc;

        use loom::sync::Notify;

        pub struct JoinHandle(loom::thread::JoinHandle<()>, Rc<Notify>);

        loom::thread_local!(static PARKER: OnceCell<Rc<Notify>> = OnceCell::new());
        loom::lazy_static! {
            static ref PARKERS: std::cell::RefCell<Vec<Rc<Notify>>> = Default::default();
        }

        pub fn spawn(_: &std::ffi::CStr, _: usize, body: fn()) -> std::io::Result<JoinHandle> {
            let parker = Rc::new(Notify::new());
            let own = parker.clone();
            PARKERS.borrow_mut().push(parker.clone());
            let thread = loom::thread::spawn(move || {
                PARKER.with(|place| _ = place.set(own));
                body()
            });
            Ok(JoinHandle(thread, parker))
        }

        pub fn park() {
            PARKER.with(|parker| parker.get().cloned()).expect("it came from `spawn`").wait();
        }

        /// Ends each thread's timed wait.
        pub fn tick() {
            let parkers = PARKERS.borrow().clone();
            parkers.iter().for_each(|parker| parker.notify());
        }

        impl JoinHandle {
            pub fn is_current(&self) -> bool {
                PARKER.with(|parker| parker.get().is_some_and(|parker| Rc::ptr_eq(parker, &self.1)))
            }

            pub fn is_finished(&self) -> bool {
                true
            }

            pub fn unpark(&self) {
                self.1.notify();
            }

            pub fn join(self) {
                self.0.join().unwrap();
            }
        }
    }
}
