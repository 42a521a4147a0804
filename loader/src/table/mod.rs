//! A domain's side of its jump table: what each import and callback leads to, and what wraps them.

#[allow(unsafe_code)]
pub(crate) mod function;
#[allow(unsafe_code)]
pub(crate) mod link;
mod signature;
mod wrappers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use sfi_verifier::layout::{FIRST_IMPORT_GATE, GATE_COUNT, GATE_SIZE};

pub use function::HostFunction;
use function::{LOOK_UP, Slot};
pub use signature::Signature;
pub(crate) use wrappers::Layer;
use wrappers::Route;
pub use wrappers::{Crossing, Entries, Entry, Wrapper};

use crate::guest::flag;
use crate::sync::cancellation::HashMap;
use crate::sync::{Mutex, MutexGuard, locked};
use crate::{Config, Error, Guest, Module};

const FIRST_IMPORT: usize = FIRST_IMPORT_GATE as usize;
/// Linux's x86-64 numbers end here. Any later one shares this one's bit.
const LAST_SYSCALL: u64 = 511;

/// All of a domain's threads use one.
#[derive(Default)]
pub struct Table {
    content: Mutex<Content>,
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
#[repr(C)]
pub struct Slots {
    /// Of `slots`. The gate takes the first for any number past the count.
    pub address: usize,
    pub count: usize,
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
        let slots = vec![LOOK_UP];
        let (address, count) = (slots.as_ptr().expose_provenance(), slots.len());
        Self { address, count, slots, routes: HashMap::default(), retired: Vec::new(), postponed: BTreeSet::new() }
    }
}

impl Slots {
    fn retire(&mut self, old: impl Send + 'static) {
        self.retired.push(Box::new(old));
    }

    /// Whether the gate calls the entry's function with no look-up.
    fn is_direct(&self, number: usize) -> bool {
        self.slots.get(number).is_some_and(|slot| slot.closure_address != 0)
    }

    fn set(&mut self, number: usize, slot: Slot, route: Option<Arc<Route>>) {
        if let Some(old) = self.routes.remove(&number) {
            self.retire(old);
        }
        self.routes.extend(route.map(|route| (number, route)));
        self.slots.resize(self.slots.len().max(number + 1), LOOK_UP);
        self.slots[number] = slot;
        (self.address, self.count) = (self.slots.as_ptr().expose_provenance(), self.slots.len());
    }
}

impl Table {
    fn content(&self) -> MutexGuard<'_, Content> {
        locked(&self.content)
    }

    /// The word that has the bit for `clock_gettime`.
    pub(crate) fn clock_wrappers(&self) -> &AtomicU64 {
        &self.wrapped_syscalls[libc::SYS_clock_gettime as usize / 64]
    }

    /// None if no wrapper wants this system call.
    #[inline]
    fn layers_for_syscall(&self, number: u64) -> Option<Arc<[Layer]>> {
        let bit = number.min(LAST_SYSCALL);
        let is_wrapped = self.wrapped_syscalls[bit as usize / 64].load(Relaxed) >> (bit % 64) & 1 != 0;
        is_wrapped.then(|| self.content().layers.clone())
    }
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
    /// Gives the imports and wrappers what `config` says.
    pub(crate) fn fill_table(&mut self, config: &Config) -> Result<(), Error> {
        let module = self.module.clone();
        self.change_layers(|layers| *layers = config.layers.iter().chain(&config.tracer).cloned().collect());
        self.table.has_later_wrappers.store(false, Relaxed);
        for (number, name) in (FIRST_IMPORT..).zip(module.image().imports()) {
            let missing = || Error::MissingImport { module: module.name().into(), name: name.clone() };
            self.set_entry(number, Some(config.imports.get(name).ok_or_else(missing)?.clone()));
        }
        Ok(())
    }

    /// Makes an import lead elsewhere, from its next call on. Its wrappers stay, and a reset keeps the change.
    pub fn rebind(&mut self, import: &str, to: HostFunction) -> Result<(), Error> {
        self.set_entry(import_number(&self.module, import)?, Some(to));
        self.drop_retired();
        Ok(())
    }

    /// Returns a function pointer for the module. It works until it is removed or the domain reset.
    pub fn add_callback(&mut self, function: HostFunction) -> Result<u64, Error> {
        let (table, first) = (self.table.clone(), first_callback(&self.module));
        let mut content = table.content();
        let next = content.next_callback.max(first);
        let mut numbers = (next..GATE_COUNT as usize).chain(first..next);
        let number = (numbers.find(|&number| content.functions.get(number).is_none_or(Option::is_none)))
            .ok_or_else(|| Error::invalid(format!("all {GATE_COUNT} entries of the jump table are in use")))?;
        content.next_callback = number + 1;
        self.put_entry(&mut content, number, Some(function));
        Ok(self.callback_pointer(number))
    }

    /// Takes back a pointer from [`add_callback`](Self::add_callback). Calling it is then a fault.
    pub fn remove_callback(&mut self, pointer: u64) -> Result<(), Error> {
        let distance = pointer.wrapping_sub(self.callback_pointer(0));
        let number = (distance / u64::from(GATE_SIZE)) as usize;
        let is_callback = distance.is_multiple_of(GATE_SIZE.into())
            && (first_callback(&self.module)..GATE_COUNT as usize).contains(&number);
        if !(is_callback && self.set_entry(number, None)) {
            return Err(Error::Invalid(format!("{pointer:#x} is not one of this domain's callbacks")));
        }
        self.drop_retired();
        Ok(())
    }

    /// No call may be in progress.
    pub(crate) fn remove_callbacks(&mut self) {
        let (mut content, first) = (self.table.content(), first_callback(&self.module));
        let first = first.min(content.functions.len());
        self.slots.retire(content.functions.split_off(first));
        content.routes.clear();
        content.next_callback = 0;
        drop(content);
        self.slots.slots.truncate(first.max(1));
        self.slots.count = self.slots.slots.len();
        self.slots.routes.retain(|&number, _| number < first);
        self.slots.postponed.retain(|&number| number < first);
        self.drop_retired();
    }

    /// Puts a wrapper round some entries, outside those that they have. A reset keeps it.
    pub fn wrap(&mut self, entries: Entries, wrapper: Wrapper) -> Result<(), Error> {
        if let Entries::Import(name) = &entries {
            import_number(&self.module, name)?;
        }
        self.table.has_later_wrappers.store(true, Relaxed);
        self.change_layers(|layers| layers.push(Layer { entries, wrapper }));
        Ok(())
    }

    /// Takes a wrapper off every entry, and says whether it was on any.
    pub fn unwrap(&mut self, wrapper: &Wrapper) -> bool {
        self.change_layers(|layers| layers.extract_if(.., |layer| layer.wrapper == *wrapper).count() != 0)
    }

    fn change_layers<T>(&mut self, change: impl FnOnce(&mut Vec<Layer>) -> T) -> T {
        let table = self.table.clone();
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

    fn callback_pointer(&self, number: usize) -> u64 {
        self.memory.address(self.module.0.gates.gate(number as u32))
    }

    fn entry<'a>(&self, module: &'a Module, number: usize) -> Entry<'a> {
        match module.image().imports().get(number.wrapping_sub(FIRST_IMPORT)) {
            Some(name) => Entry::Import(name),
            None => Entry::Callback(self.callback_pointer(number)),
        }
    }

    /// Says whether the entry was bound.
    fn set_entry(&mut self, number: usize, function: Option<HostFunction>) -> bool {
        let table = self.table.clone();
        let old = self.put_entry(&mut table.content(), number, function);
        old.is_some()
    }

    /// Returns the old function, whose destructor must not run under the lock.
    fn put_entry(
        &mut self,
        content: &mut Content,
        number: usize,
        function: Option<HostFunction>,
    ) -> Option<HostFunction> {
        if function.as_ref().is_some_and(HostFunction::leads_to_time_limit) {
            self.has_timed_callee = true;
            self.flags |= flag::SUPERVISED;
        }
        content.functions.resize(content.functions.len().max(number + 1), None);
        let old = std::mem::replace(&mut content.functions[number], function);
        content.routes.get_mut(number).map(Option::take);
        if self.slots.is_direct(number) {
            self.slots.retire(old.clone());
        }
        self.update_slot(content, number);
        old
    }

    fn update_slot(&mut self, content: &Content, number: usize) {
        let entry = self.entry(&self.module, number);
        let is_wrapped = content.layers.iter().any(|layer| layer.entries.cover(entry));
        let is_postponed = self.has(flag::RETIRING);
        if is_postponed {
            self.slots.postponed.insert(number);
        }
        // Another thread could drop a function while this one runs it.
        match content.functions[number].as_ref().filter(|_| self.member.is_none() && !is_postponed) {
            Some(_) if is_wrapped => {
                let route = Arc::new(self.route(content, number));
                self.slots.set(number, route.slot(), Some(route));
            }
            function => self.slots.set(number, function.map_or(LOOK_UP, HostFunction::slot), None),
        }
    }

    fn look_up(&self, number: usize) -> Arc<Route> {
        let mut content = self.table.content();
        if let Some(Some(route)) = content.routes.get(number) {
            return route.clone();
        }
        let (route, count) = (Arc::new(self.route(&content, number)), content.routes.len().max(number + 1));
        content.routes.resize(count, None);
        content.routes[number].insert(route).clone()
    }

    /// During a call, it has the end of the outermost do this.
    pub(crate) fn drop_retired(&mut self) {
        if self.is_in_a_call() {
            self.flags |= if self.slots.retired.is_empty() { 0 } else { flag::RETIRING };
            return;
        }
        self.flags &= !flag::RETIRING;
        let (table, postponed) = (self.table.clone(), std::mem::take(&mut self.slots.postponed));
        postponed.into_iter().for_each(|number| self.update_slot(&table.content(), number));
        self.slots.retired.clear();
    }
}
