//! The parts of the loader that its locks guard. loom reports any use of a domain that races another.

use std::any::Any;
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::time::Duration;

use loom::cell::UnsafeCell;

use self::arch::gates::GateArea;
use self::arch::registers::Arguments;
use crate::host::waiting::Interruption;
use crate::platform::sync::atomic::AtomicUsize;
use crate::shared::Lifecycle;
use crate::threads::bias::Owner;
use crate::threads::group::ThreadGroup;
use crate::threads::task::Task;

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

pub struct HostAddress;

impl HostAddress {
    pub fn of<T>(_: *const T) -> Self {
        Self
    }
}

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

pub enum Halt {
    Fault,
    Host(Error),
    Panic(Box<dyn Any + Send>),
}

impl From<Cause> for Halt {
    fn from(_: Cause) -> Self {
        Self::Fault
    }
}

#[derive(Clone, Copy, Default)]
pub struct Module(pub u64);

impl Module {
    pub fn loaded(&self) -> &Self {
        self
    }

    pub fn id(&self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct Function;

#[derive(Clone, Default)]
pub struct Config {
    pub stamp: u64,
    pub timeout: Option<Duration>,
    pub poll: Option<fn() -> Result<(), Error>>,
    pub has_threads: bool,
    /// Each domain that is alive has a clone.
    pub census: Arc<()>,
}

/// All of a domain's threads read it, and a reset writes it.
#[derive(Clone, Default)]
pub struct Memory(Arc<UnsafeCell<()>>);

impl Memory {
    pub fn end_every_view(&mut self) {}

    pub fn use_beside_others(&self) {
        self.0.with(|_| ());
    }

    /// Stands for code that counts on no other thread being inside.
    pub fn use_alone(&self) {
        self.0.with_mut(|_| ());
    }
}

pub struct Member {
    pub threads: Arc<ThreadGroup>,
    pub role: Role,
    pub owner: Owner,
    pub slots: Option<Weak<dyn HostThreads>>,
}

pub enum Role {
    First,
    Unattached,
    Parked(()),
}

pub trait HostThreads {
    fn prepare_call(&self, instance: &mut Instance) -> Result<(), Error>;

    fn try_bias(&self, has_other_writers: &dyn Fn() -> bool);
}

#[derive(Default, PartialEq)]
pub enum ThreadKind {
    #[default]
    Only,
    Host,
    Own,
}

#[derive(Default)]
pub struct Calls {
    pub settings: Config,
    pub kind: ThreadKind,
    pub has_timed_callee: bool,
    pub deadline: u64,
    pub suspended: Cell<u32>,
}

pub const UNSTAMPED: u64 = 1;

pub struct Flags;

impl Flags {
    pub const STOPPED: Self = Self;
}

/// Loans stay on one thread, so the checks make none.
#[derive(Clone, Copy)]
pub struct Borrowed;

pub type Context = Instance;
pub type OwnedInstance = Instance;

/// It has the fields of the real one's parts too.
#[derive(Default)]
pub struct Instance {
    pub module: Module,
    pub gates: GateArea,
    pub calls: Calls,
    pub memory: Memory,
    pub member: Option<Member>,
    pub task: Arc<Task>,
    /// A reset makes a new one.
    pub tenancy: Arc<()>,
    pub cancel_word: *const AtomicUsize,
    pub direct_deadline: Cell<u64>,
    pub thread_pointer: u64,
    /// Since the last reset.
    runs: UnsafeCell<u32>,
}

impl Instance {
    /// # Safety
    ///
    /// The instance must be alive, and nobody else may be using it.
    pub unsafe fn at<'a>(context: *mut Context) -> &'a mut Self {
        // SAFETY: the caller vouches for it.
        unsafe { &mut *context }
    }

    /// # Safety
    ///
    /// The instance must be alive, and nobody may be changing it.
    pub unsafe fn shared_at<'a>(context: *mut Context) -> &'a Self {
        // SAFETY: the caller vouches for it.
        unsafe { &*context }
    }

    /// Stands for a call, and returns how many came before it.
    pub fn run(&mut self) -> u32 {
        self.memory.use_beside_others();
        // SAFETY: loom runs one thread at a time.
        self.runs.with_mut(|runs| unsafe { runs.replace(*runs + 1) })
    }

    pub fn context_pointer(&mut self) -> *mut Context {
        self
    }

    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.memory
    }

    pub fn threads(&self) -> Option<&Arc<ThreadGroup>> {
        self.member.as_ref().map(|member| &member.threads)
    }

    pub fn sibling(&self, member: Member) -> Box<Self> {
        let (memory, tenancy) = (self.memory.clone(), self.tenancy.clone());
        Box::new(Self { memory, tenancy, member: Some(member), ..Self::default() })
    }

    /// It lists the new task, as a revocation of the bias waits only for those that are listed.
    pub fn spawn_for_host(&mut self) -> Result<(Arc<Task>, ()), Error> {
        self.run();
        Ok((self.threads().unwrap().enlist(false, &self.task).unwrap(), ()))
    }

    pub fn attach(&mut self, task: &Arc<Task>, _: ()) -> Result<(), Error> {
        self.task = task.clone();
        self.member.as_mut().unwrap().role = Role::Parked(());
        Ok(())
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

macro_rules! parts {
    ($($name:ident)*) => {
        impl Instance {
            $(pub fn $name(&self) -> &Self { self })*
        }
    };
}

parts! { context domain thread }

/// Methods that the checks do not depend on.
macro_rules! constant_methods {
    ($($name:ident($($parameter:ty),*) -> $result:ty = $value:expr;)*) => {
        impl Instance {
            $(pub fn $name(&self, $(_: $parameter),*) -> $result { $value })*
        }
    };
}

constant_methods! {
    abandon_calls() -> () = ();
    base() -> u64 = 0;
    borrow(Option<&AtomicUsize>) -> Result<Borrowed, Error> = Err(Error::Busy);
    give_back(Borrowed) -> () = ();
    call_carefully_inline(Function, [u64; 6]) -> Result<u64, Error> = Ok(0);
    leave_to_borrowers(&AtomicUsize) -> () = ();
    call(Function, [u64; 6]) -> Result<u64, Error> = Ok(0);
    call_with(Function, &Arguments, &[u8], usize) -> Result<Arguments, Error> = Err(Error::Invalid);
    has(Flags) -> bool = false;
    is_quick(Function) -> bool = false;
    leave() -> Result<(), Error> = Ok(());
    name() -> &str = "it";
    needs_reset() -> bool = false;
    refuse_if_stopped() -> Result<(), Error> = Ok(());
    set_deadline(u64) -> () = ();
    stop_error() -> Error = Error::NeedsReset;
}

impl Instance {
    /// # Safety
    ///
    /// It is unsafe only as the real one is.
    pub unsafe fn call_quickly(&self, function: Function, arguments: [u64; 6]) -> Result<u64, Error> {
        self.call(function, arguments)
    }
}

pub fn padded(_: &[u64]) -> [u64; 6] {
    [0; 6]
}

pub struct IdleInstance(pub Box<Instance>);

impl IdleInstance {
    pub fn into_instance(self) -> Box<Instance> {
        self.0
    }
}

#[repr(transparent)]
pub struct Guest(pub Instance);

impl Guest {
    pub fn module(&self) -> &Module {
        &self.0.module
    }
}

impl Deref for Guest {
    type Target = Instance;

    fn deref(&self) -> &Instance {
        &self.0
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Instance {
        &mut self.0
    }
}

pub fn guest_of(instance: &Instance) -> &Guest {
    // SAFETY: a `Guest` is transparent.
    unsafe { &*std::ptr::from_ref(instance).cast() }
}

pub fn guest_of_mut(instance: &mut Instance) -> &mut Guest {
    // SAFETY: a `Guest` is transparent.
    unsafe { &mut *std::ptr::from_mut(instance).cast() }
}

pub struct Domain(pub Box<Instance>);

// SAFETY: loom's threads all run on one.
unsafe impl Send for Domain {}

impl Domain {
    pub fn new(module: &Module, config: &Config) -> Result<Self, Error> {
        let member = config.has_threads.then(|| Member {
            threads: Arc::new(ThreadGroup::new(8)),
            role: Role::First,
            owner: Owner::FIRST_THREAD,
            slots: None,
        });
        let kind = if config.has_threads { ThreadKind::Host } else { ThreadKind::Only };
        let calls = Calls { settings: config.clone(), kind, ..Calls::default() };
        let mut domain = Self(Box::new(Instance { module: *module, calls, member, ..Instance::default() }));
        domain.reset().map(|()| domain)
    }
}

impl Lifecycle for Domain {
    fn finish(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn owned_instance(&mut self) -> &mut OwnedInstance {
        &mut self.0
    }

    fn reset(&mut self) -> Result<(), Error> {
        let first = &mut *self.0;
        first.memory.use_alone();
        // SAFETY: loom runs one thread at a time.
        first.runs.with_mut(|runs| unsafe { *runs = 0 });
        (first.task, first.tenancy) = (Arc::new(Task::first()), Arc::default());
        first.cancel_word = &first.task.call;
        first.threads().inspect(|threads| threads.begin(first.task.clone()));
        Ok(())
    }

    fn renew(&mut self) -> Result<(), Error> {
        self.reset()
    }
}

pub mod arch {
    pub mod gates {
        #[derive(Clone, Copy, Default)]
        pub struct GateArea;
    }

    pub mod registers {
        #[derive(Default)]
        pub struct Arguments {
            pub integer: [u64; 6],
            pub sse: (),
        }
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

pub mod after_fork {
    pub trait AfterFork {
        fn in_child(&self, survivor: &crate::watchdog::Watch);
    }

    pub fn register<T>(record: T) -> std::sync::Arc<T> {
        record.into()
    }
}

pub mod barrier {
    use crate::platform::sync::atomic::{Ordering, compiler_fence};

    pub fn on_all_threads() -> bool {
        compiler_fence(Ordering::SeqCst);
        true
    }
}

pub mod masks {
    pub fn heed_interrupt(_: &crate::thread::Thread) -> Result<(), crate::Halt> {
        Ok(())
    }

    pub fn letting_signals_in<T>(body: impl FnOnce() -> T) -> T {
        body()
    }
}

pub mod signals {
    loom::lazy_static! {
        pub static ref WOKEN: loom::sync::Notify = Default::default();
    }

    pub mod chain {
        pub fn check_wake_signal() -> std::io::Result<()> {
            Ok(())
        }

        pub fn may_have_unseen_changes() -> bool {
            true
        }

        pub fn put_in_front() -> std::io::Result<()> {
            Ok(())
        }

        pub fn send_wake_signal<T>(_: i32, _: &T) {
            super::WOKEN.notify();
        }
    }
}

pub mod stack {
    pub fn on_host_stack<T>(body: impl FnOnce() -> T) -> T {
        body()
    }
}

pub mod suspension {
    pub fn suspend<T>(body: impl FnOnce(()) -> T) -> T {
        body(())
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
