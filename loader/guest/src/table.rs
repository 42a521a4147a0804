//! A domain's jump table, and the array from which the import gate reads it.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use sfi_core::arch::frames::{ImportFrame, Slot};
use sfi_core::arch::registers::{Arguments, Registers, STACK_POINTER};
use sfi_core::context::{Context, Flags};
use sfi_core::host::{masks, supervision};
use sfi_core::instance::{DomainState, Instance, JumpTable};
use sfi_module::halt::{Halt, returned};
use sfi_module::{Error, HostAddress};
use sfi_os::sync::cancellation::HashMap;
use sfi_os::sync::{Mutex, MutexGuard, locked};
use sfi_os::syscall::Syscall;
use sfi_verifier::layout::{GATE_COUNT, GATE_SIZE, IN_USE_BELOW_STACK};

use crate::function::{HostFunction, serve_import};
use crate::guest::{Guest, guest_of_mut};
use crate::link;
use crate::module::Module;
use crate::wrappers::{
    Crossing, Entries, Entry, FIRST_IMPORT, LAST_SYSCALL, Layer, Route, Target, Wrapper, callback_pointer, entry_of,
};

const LOOK_UP: Slot = Slot { run: look_up, closure_address: HostAddress::NULL, stub_address: HostAddress::NULL };

/// All of a domain's threads use one.
#[derive(Default)]
pub struct Table {
    content: Mutex<Content>,
    /// Locked after `content`. With threads every entry is looked up, and this stays as it starts.
    slots: Mutex<Slots>,
    /// A bit for each system call that may have a wrapper, so that the others take no lock.
    wrapped_syscalls: [AtomicU64; LAST_SYSCALL as usize / 64 + 1],
    /// Whether any came after the configuration's. What those do to start-up must not outlast them in a snapshot.
    has_later_wrappers: AtomicBool,
}

#[derive(Default)]
struct Content {
    /// By entry number.
    functions: Vec<Option<HostFunction>>,
    /// Innermost first.
    layers: Arc<[Layer]>,
    /// Those that have been looked up since the last change, by entry number.
    routes: Vec<Option<Arc<Route>>>,
    /// Entries are taken in rotation, so that a stale pointer stays dead for as long as it can.
    next_callback: usize,
}

/// What the import gate reads. An entry that is not here, or is [`LOOK_UP`], is looked up in the [`Table`].
struct Slots {
    slots: Vec<Slot>,
    /// What the slots of wrapped entries point to, by entry number.
    routes: HashMap<usize, Arc<Route>>,
    /// Functions and routes that were taken out during a call, so are perhaps still running.
    retired: Vec<Box<dyn Send>>,
    /// Entries that were set while any were retired. They are looked up, which keeps each alive while it runs. So
    /// a long call can add and remove callbacks for ever, and retire none of them.
    postponed: BTreeSet<usize>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { slots: vec![LOOK_UP], routes: HashMap::default(), retired: Vec::new(), postponed: BTreeSet::new() }
    }
}

impl Slots {
    fn retire(&mut self, old: impl Send + 'static) {
        self.retired.push(Box::new(old));
    }

    /// Whether the gate calls the entry's function with no look-up.
    fn is_direct(&self, number: usize) -> bool {
        self.slots.get(number).is_some_and(|slot| slot.closure_address != HostAddress::NULL)
    }

    fn set(&mut self, number: usize, slot: Slot, route: Option<Arc<Route>>) {
        if let Some(old) = self.routes.remove(&number) {
            self.retire(old);
        }
        self.routes.extend(route.map(|route| (number, route)));
        self.slots.resize(self.slots.len().max(number + 1), LOOK_UP);
        self.slots[number] = slot;
    }

    /// As a context has it.
    fn place(&self) -> [usize; 2] {
        [self.slots.as_ptr().expose_provenance(), self.slots.len()]
    }
}

impl Table {
    #[inline]
    fn of(domain: &DomainState) -> &Self {
        (&*domain.table as &dyn Any).downcast_ref().expect("a domain is made with one")
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        locked(&self.slots)
    }

    fn content(&self) -> MutexGuard<'_, Content> {
        locked(&self.content)
    }

    /// None if no wrapper wants this system call.
    #[inline]
    fn layers_for_syscall(&self, number: u64) -> Option<Arc<[Layer]>> {
        let bit = number.min(LAST_SYSCALL);
        let is_wrapped = self.wrapped_syscalls[bit as usize / 64].load(Relaxed) >> (bit % 64) & 1 != 0;
        is_wrapped.then(|| self.content().layers.clone())
    }
}

// SAFETY: `slots` has the array, and keeps each function that it has named until no call is in progress.
unsafe impl JumpTable for Table {
    /// Where the import gate finds the entries at first.
    fn entries(&self) -> [usize; 2] {
        self.slots().place()
    }

    /// The word that has the bit for `clock_gettime`.
    fn clock_wrappers(&self) -> &AtomicU64 {
        &self.wrapped_syscalls[libc::SYS_clock_gettime as usize / 64]
    }

    fn on_direct_return(&self) -> *const () {
        link::on_direct_return as _
    }

    fn syscall(&self, instance: &mut Instance, syscall: Syscall, registers: &mut Registers) -> Result<u64, Halt> {
        syscall_through_wrappers(self, guest_of_mut(instance), syscall, registers)
    }

    fn drop_retired(&self, instance: &mut Instance) {
        guest_of_mut(instance).drop_retired();
    }

    fn remove_callbacks(&self, instance: &mut Instance) {
        guest_of_mut(instance).remove_callbacks();
    }
}

/// Makes the imports and wrappers these, and no others.
pub fn fill_table(
    guest: &mut Guest,
    import: &dyn Fn(&str) -> Option<HostFunction>,
    layers: Vec<Layer>,
) -> Result<(), Error> {
    guest.fill_table(import, layers)
}

/// Leaves none of the host's code that the module can reach. A system call that had a wrapper is refused from now on,
/// as the wrapper might have done.
pub fn empty_table(guest: &mut Guest) {
    guest.remove_callbacks();
    (FIRST_IMPORT..first_callback(guest.module())).for_each(|number| _ = guest.set_entry(number, None));
    let wrapper = Wrapper::new(|call| {
        call.refuse(libc::EPERM);
        Ok(())
    });
    let refusing = |layer: &Layer| match layer.entries {
        Entries::All | Entries::Syscalls => Some(Layer { entries: Entries::Syscalls, wrapper: wrapper.clone() }),
        Entries::Syscall(number) => Some(Layer { entries: Entries::Syscall(number), wrapper: wrapper.clone() }),
        _ => None,
    };
    guest.change_layers(|layers| *layers = layers.iter().filter_map(refusing).collect());
}

/// Whether the module has any import, callback or wrapper.
pub fn reaches_host(guest: &Guest) -> bool {
    has_wrappers(guest) || guest.table().content().functions.iter().any(Option::is_some)
}

pub fn has_wrappers(guest: &Guest) -> bool {
    !guest.table().content().layers.is_empty()
}

fn first_callback(module: &Module) -> usize {
    FIRST_IMPORT + module.image().imports().len()
}

fn import_number(module: &Module, name: &str) -> Result<usize, Error> {
    let index = module.image().imports().iter().position(|import| import == name);
    let missing = || Error::NoSuchImport { module: module.name().into(), name: name.into() };
    Ok(FIRST_IMPORT + index.ok_or_else(missing)?)
}

impl Guest {
    fn fill_table(&mut self, import: &dyn Fn(&str) -> Option<HostFunction>, layers: Vec<Layer>) -> Result<(), Error> {
        let module = self.module().clone();
        self.change_layers(|old| *old = layers);
        self.table().has_later_wrappers.store(false, Relaxed);
        for (number, name) in (FIRST_IMPORT..).zip(module.image().imports()) {
            let missing = || Error::MissingImport { module: module.name().into(), name: name.clone() };
            self.set_entry(number, Some(import(name).ok_or_else(missing)?));
        }
        Ok(())
    }

    #[inline]
    fn table(&self) -> &Table {
        Table::of(self.0.domain())
    }

    /// Makes an import lead elsewhere, from its next call on. Its wrappers stay, and a reset keeps the change.
    pub fn rebind(&mut self, import: &str, to: HostFunction) -> Result<(), Error> {
        self.set_entry(import_number(self.module(), import)?, Some(to));
        self.drop_retired();
        Ok(())
    }

    /// Returns a function pointer for the module. It works until it is removed or the domain reset.
    pub fn add_callback(&mut self, function: HostFunction) -> Result<u64, Error> {
        let (domain, first) = (self.0.domain().clone(), first_callback(self.module()));
        let mut content = Table::of(&domain).content();
        let next = content.next_callback.max(first);
        let mut numbers = (next..GATE_COUNT as usize).chain(first..next);
        let number = (numbers.find(|&number| content.functions.get(number).is_none_or(Option::is_none)))
            .ok_or_else(|| Error::invalid(format!("all {GATE_COUNT} entries of the jump table are in use")))?;
        content.next_callback = number + 1;
        self.put_entry(&mut content, number, Some(function));
        Ok(callback_pointer(self, number))
    }

    /// Takes back a pointer from [`add_callback`](Self::add_callback). Calling it is then a fault.
    pub fn remove_callback(&mut self, pointer: u64) -> Result<(), Error> {
        let distance = pointer.wrapping_sub(callback_pointer(self, 0));
        let number = (distance / u64::from(GATE_SIZE)) as usize;
        let is_callback = distance.is_multiple_of(GATE_SIZE.into())
            && (first_callback(self.module())..GATE_COUNT as usize).contains(&number);
        if !(is_callback && self.set_entry(number, None)) {
            return Err(Error::Invalid(format!("{pointer:#x} is not one of this domain's callbacks")));
        }
        self.drop_retired();
        Ok(())
    }

    /// No call may be in progress.
    fn remove_callbacks(&mut self) {
        let (mut content, first) = (self.table().content(), first_callback(self.module()));
        let first = first.min(content.functions.len());
        let mut slots = self.table().slots();
        slots.retire(content.functions.split_off(first));
        content.routes.clear();
        content.next_callback = 0;
        slots.slots.truncate(first.max(1));
        slots.routes.retain(|&number, _| number < first);
        slots.postponed.retain(|&number| number < first);
        let entries = slots.place();
        drop((slots, content));
        // SAFETY: they are the table's own.
        unsafe { self.0.set_entries(entries) };
        self.drop_retired();
    }

    /// Puts a wrapper round some entries, outside those that they have. A reset keeps it.
    pub fn wrap(&mut self, entries: Entries, wrapper: Wrapper) -> Result<(), Error> {
        if let Entries::Import(name) = &entries {
            import_number(self.module(), name)?;
        }
        self.table().has_later_wrappers.store(true, Relaxed);
        self.change_layers(|layers| layers.push(Layer { entries, wrapper }));
        Ok(())
    }

    /// Takes a wrapper off every entry, and says whether it was on any.
    pub fn unwrap(&mut self, wrapper: &Wrapper) -> bool {
        self.change_layers(|layers| layers.extract_if(.., |layer| layer.wrapper == *wrapper).count() != 0)
    }

    fn change_layers<T>(&mut self, change: impl FnOnce(&mut Vec<Layer>) -> T) -> T {
        let domain = self.0.domain().clone();
        let table = Table::of(&domain);
        let mut content = table.content();
        // A wrapper's destructor is the host's code, which must not run under the lock.
        let old = content.layers.clone();
        let mut layers = old.to_vec();
        let result = change(&mut layers);
        let mut words = [0; LAST_SYSCALL as usize / 64 + 1];
        for layer in &layers {
            match layer.entries {
                Entries::All | Entries::Syscalls => words.fill(!0),
                Entries::Syscall(number) => {
                    let bit = number.min(LAST_SYSCALL);
                    words[bit as usize / 64] |= 1 << (bit % 64);
                }
                _ => {}
            }
        }
        table.wrapped_syscalls.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        content.layers = layers.into();
        content.routes.clear();
        (0..content.functions.len()).for_each(|number| self.update_slot(&content, number));
        drop(content);
        self.drop_retired();
        result
    }

    /// Says whether the entry was bound.
    fn set_entry(&mut self, number: usize, function: Option<HostFunction>) -> bool {
        let domain = self.0.domain().clone();
        let old = self.put_entry(&mut Table::of(&domain).content(), number, function);
        old.is_some()
    }

    /// Returns the old function, whose destructor must not run under the lock.
    fn put_entry(
        &mut self,
        content: &mut Content,
        number: usize,
        function: Option<HostFunction>,
    ) -> Option<HostFunction> {
        if function.as_ref().is_some_and(|function| function.leads_to_time_limit) {
            self.0.note_timed_callee();
        }
        content.functions.resize(content.functions.len().max(number + 1), None);
        let old = std::mem::replace(&mut content.functions[number], function);
        content.routes.get_mut(number).map(Option::take);
        let mut slots = self.table().slots();
        if slots.is_direct(number) {
            slots.retire(old.clone());
        }
        drop(slots);
        self.update_slot(content, number);
        old
    }

    fn update_slot(&mut self, content: &Content, number: usize) {
        // Another thread could drop a function while this one runs it.
        if self.0.threads().is_some() {
            return;
        }
        let entry = entry_of(self, self.module(), number);
        let is_wrapped = content.layers.iter().any(|layer| layer.entries.cover(entry));
        let (is_postponed, mut slots) = (self.0.has(Flags::RETIRING), Table::of(self.0.domain()).slots());
        if is_postponed {
            slots.postponed.insert(number);
        }
        match content.functions[number].as_ref().filter(|_| !is_postponed) {
            Some(_) if is_wrapped => {
                let route = Arc::new(self.route(content, number));
                slots.set(number, route.slot(), Some(route));
            }
            function => slots.set(number, function.map_or(LOOK_UP, HostFunction::slot), None),
        }
        let entries = slots.place();
        drop(slots);
        // SAFETY: they are the table's own, and the caller has retired any function that was there.
        unsafe { self.0.set_entries(entries) };
    }

    fn route(&self, content: &Content, number: usize) -> Route {
        let function = content.functions.get(number).cloned().flatten();
        Route { module: self.module().clone(), number, function, layers: content.layers.clone() }
    }

    fn look_up(&self, number: usize) -> Arc<Route> {
        let mut content = self.table().content();
        if let Some(Some(route)) = content.routes.get(number) {
            return route.clone();
        }
        let (route, count) = (Arc::new(self.route(&content, number)), content.routes.len().max(number + 1));
        content.routes.resize(count, None);
        content.routes[number].insert(route).clone()
    }

    /// During a call, it has the end of the outermost do this.
    fn drop_retired(&mut self) {
        let domain = self.0.domain().clone();
        let table = Table::of(&domain);
        // With threads the gate points to none, so they need not wait.
        if self.0.threads().is_none() && self.0.is_in_a_call() {
            if !table.slots().retired.is_empty() {
                self.0.set_retiring(true);
            }
            return;
        }
        self.0.set_retiring(false);
        let postponed = std::mem::take(&mut table.slots().postponed);
        postponed.into_iter().for_each(|number| self.update_slot(&table.content(), number));
        // Their destructors are the host's code, which must not run under the lock.
        let retired = std::mem::take(&mut table.slots().retired);
        drop(retired);
    }
}

unsafe extern "sysv64" fn look_up(context: *mut Context, frame: &mut ImportFrame, _: HostAddress) -> bool {
    // SAFETY: the call in progress lent its guest to the gate.
    let guest = unsafe { guest_of_mut(Instance::at(context)) };
    let number = frame.number;
    serve_import(guest, frame, |guest, arguments, stack, results| {
        guest.look_up(number).follow(guest, arguments, stack, results)
    })
}

/// Gives the result of a system call.
fn syscall_through_wrappers(
    table: &Table,
    guest: &mut Guest,
    syscall: Syscall,
    registers: &mut Registers,
) -> Result<u64, Halt> {
    let Some(layers) = table.layers_for_syscall(syscall.number) else {
        return returned(guest.0.with_domain(|domain, instance| domain.kernel.perform(instance, syscall, registers)));
    };
    // A wrapper may call the domain, whose interrupted function may be using its red zone.
    let stack = registers.general[STACK_POINTER];
    let outer = guest.0.replace_stack_pointer(stack.wrapping_sub(IN_USE_BELOW_STACK.into()));
    let arguments = Arguments { integer: syscall.arguments, ..Arguments::default() };
    let call = (Entry::Syscall(syscall.number), Target::Kernel(registers), &layers[..]);
    let outcome = supervision::interruptible(false, || {
        masks::letting_signals_in(|| Crossing::run(guest, call, &arguments, stack))
    });
    guest.0.replace_stack_pointer(outer);
    if table.has_later_wrappers.load(Relaxed) {
        guest.0.note_host_contact();
    }
    Ok(outcome?.integer[0])
}
