//! Driving a call. Each *step* runs from the stub until the next time that the program must run.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use sfi_loader::sync::locked;
use sfi_loader::{Arguments, Error, Guest, Results};
use sfi_marshal::description::{Allocator, Described, Passes};
use sfi_marshal::{Call, REGISTER_WORDS, Sides, Words, objects_of};
use sfi_verifier::escape;
use smallvec::SmallVec;

use crate::activation::Activation;
use crate::files::{RUNNING, identity};
use crate::frame::Frame;
use crate::homes::Home;
use crate::host::Host;
use crate::proxy::Proxy;
use crate::recipe::Recipe;
use crate::replicas::{Found, Replica};
use crate::tenant::{Record, Stack, Tenant};
use crate::{format, program, report};

const MOST_FAILURE_CALLS: usize = 4;
/// What the program's own error function is told. The report has the rest.
const FAILURE_TEXT: &std::ffi::CStr = c"the library has failed in its sandbox";

/// What to do once the function that a step has named returns. It owns nothing, as that may never be.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a box would leak if that function left by `longjmp`")]
pub enum Next {
    Resume {
        home: &'static Home,
        activation: u64,
    },
    /// Call these of the program's functions, and then return the result if there is one.
    Fail {
        calls: [Option<(u64, [u64; REGISTER_WORDS])>; MOST_FAILURE_CALLS],
        result: Option<u64>,
    },
}

/// One step of one stub's call.
pub struct Step<'f> {
    pub proxy: &'static Proxy,
    pub frame: &'f mut Frame<Next>,
    /// The program's, which the proxy's own system calls must not change.
    pub errno: i32,
}

/// A function of the program's to call, or None to return.
type Outcome = Option<(u64, Next)>;

fn next_number() -> u64 {
    /// Each thread takes many at once.
    const BATCH: u64 = 1 << 20;
    static TAKEN: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NEXT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    let number = if NEXT.get().is_multiple_of(BATCH) { TAKEN.fetch_add(1, Relaxed) * BATCH } else { NEXT.get() };
    NEXT.set(number + 1);
    number
}

impl Step<'_> {
    fn name(&self) -> &'static str {
        &self.proxy.settings.functions[self.frame.function]
    }

    fn stop(&self, cause: impl std::fmt::Display) -> ! {
        report::stop(format_args!("{}: {}: {cause}", self.proxy.settings.name, escape(self.name())))
    }

    pub fn begin(&mut self) -> Outcome {
        let (proxy, name) = (self.proxy, self.name());
        let described = proxy.tables.function(name).unwrap_or_else(|reason| {
            self.stop(format_args!("the program has called it, and the proxy cannot pass it on: {reason}"))
        });
        let words = |stack: &[u8]| described.words(&self.frame.arguments.integer, stack);
        let mut words = program::with_bytes(self.frame.stack, described.stack_size(), words);
        if let Some(allocator) = &described.allocator {
            self.frame.results.integer[0] = self.serve_allocator(described, allocator, words.clone());
            // If there is no memory, the library is left to raise its own error.
            if self.frame.results.integer[0] != 0 || allocator.size.is_none() || described.failure.is_none() {
                return None;
            }
        }
        let text = described.format.as_ref().filter(|format| words[format.at] != 0).map(|format| {
            let text = format::prepare(described, format, &words, (&self.frame.arguments, self.frame.stack));
            let text = text.unwrap_or_else(|error| self.stop(error));
            words[format.at] = text.as_ptr().expose_provenance() as u64;
            text
        });

        let tokens = objects_of(&proxy.tables, described, &words, |address| Some(program::word_at(address)));
        let (home, is_ready) = match proxy.replicas.is_in_use() {
            true => self.enter_with_replicas(described, &mut words, &tokens),
            false => (self.enter(&tokens), true),
        };
        let recipe = (described.replicas_ended_by.is_some() && proxy.settings.is_independent).then(|| {
            let (function, registers) = (self.frame.function, self.frame.arguments);
            Box::new(Recipe { function, described, registers, words: words.clone(), inputs: Vec::new() })
        });
        let activation = self.activate(home, described, words, recipe);
        let outcome = match is_ready {
            true => self.start(home, described, activation),
            false => self.fail(home, activation, Some(Error::invalid("the library could not make a replica"))),
        };
        drop(text);
        outcome
    }

    fn enter(&self, tokens: &[u64]) -> &'static Home {
        self.proxy.homes.enter(tokens).unwrap_or_else(|| {
            self.stop("its arguments are objects that were made apart, and each is in a domain of its own")
        })
    }

    /// Puts replicas in the places of originals that live elsewhere, and says whether it could make them all.
    fn enter_with_replicas(&self, described: &Described, words: &mut Words, tokens: &[u64]) -> (&'static Home, bool) {
        let replicas = &self.proxy.replicas;
        let handles = described.pointers.iter().filter_map(|pointer| match *pointer.passes.bare() {
            Passes::Handle { ends, .. } => Some((pointer.at, ends)),
            _ => None,
        });
        for (word, _) in handles.clone().filter(|&(_, ends)| ends) {
            self.end_replicas(replicas.take_those_of(words[word]));
        }
        let is_movable = |token| handles.clone().any(|(word, _)| words[word] == token) && replicas.is_original(token);
        let mut fixed: SmallVec<[u64; 4]> = tokens.iter().copied().filter(|&token| !is_movable(token)).collect();
        if fixed.is_empty() {
            fixed.extend(tokens.first().copied());
        }
        let home = self.enter(&fixed);
        for (word, _) in handles {
            words[word] = match replicas.find(words[word], home) {
                Found::Token(token) => token,
                Found::ToBeMade(recipe) => match self.repeat(self.proxy.homes.enter_again(home), &recipe) {
                    0 => return (home, false),
                    token => {
                        replicas.add_replica(words[word], token, home);
                        token
                    }
                },
            };
        }
        (home, true)
    }

    fn end_replicas(&self, replicas: Vec<Replica>) {
        for Replica { token, ended_by, .. } in replicas {
            let function = self.proxy.settings.functions.iter().position(|name| name == ended_by);
            let (function, described) = function
                .zip(self.proxy.tables.function(ended_by).ok())
                .unwrap_or_else(|| self.stop("the proxy is damaged"));
            let words = described.words(&[token, 0, 0, 0, 0, 0], &[]);
            let recipe = Recipe { function, described, registers: Arguments::default(), words, inputs: Vec::new() };
            self.repeat(self.enter(&[token]), &recipe);
        }
    }

    /// Makes a call that the program has not asked for, in a home that has been entered for it, and gives its result. No stub
    /// is waiting on it, so its callbacks are made from here.
    fn repeat(&self, home: &'static Home, recipe: &Recipe) -> u64 {
        let mut frame = Frame {
            stack_words: [MaybeUninit::uninit(); _],
            arguments: recipe.registers,
            results: Results::default(),
            function: recipe.function,
            ..*self.frame
        };
        let mut step = Step { proxy: self.proxy, frame: &mut frame, errno: self.errno };
        let activation = step.activate(home, recipe.described, recipe.words.clone(), None);
        let mut outcome = step.start(home, recipe.described, activation);
        while let Some((function, next)) = outcome {
            step.frame.results = program::call(function, &step.frame.arguments, &[]);
            outcome = step.go_on(next);
        }
        frame.results.integer[0]
    }

    /// `has_ended` says that the call has ended an object, which may have been the last to use the home's replicas.
    fn leave(&self, home: &'static Home, has_ended: bool) {
        if has_ended && self.proxy.replicas.is_in_use() {
            self.end_replicas(self.proxy.replicas.take_unused(home));
        }
        self.proxy.leave(home);
    }

    #[inline]
    fn activate(
        &self,
        home: &Home,
        described: &'static Described,
        words: Words,
        recipe: Option<Box<Recipe>>,
    ) -> Box<Activation> {
        let (proxy, name) = (self.proxy, self.name());
        let mut activation = Box::new(Activation {
            number: next_number(),
            name,
            call: Call::new(&proxy.tables, name, described, words),
            frame: std::ptr::from_ref(&*self.frame).addr(),
            stack: None,
            callback: None,
            recipe,
            has_windows: false,
            spent: Duration::ZERO,
        });
        activation.call.connect(home.connection.clone(), None);
        activation
    }

    #[inline]
    fn start(&mut self, home: &'static Home, described: &Described, activation: Box<Activation>) -> Outcome {
        let name = activation.name;
        self.run(home, activation, |step, activation, sides, tenant| {
            let stack = *activation.stack.insert(tenant.take_stack(sides.callee)?);
            // Whatever the arguments, the library may use a file that it has kept, or call back from a thread.
            let has_threads = sides.callee.memory().has_threads();
            if has_threads || step.proxy.settings.takes_files {
                let context = activation.call.context(sides.caller, sides.callee);
                if has_threads {
                    locked(&home.state).latest = Some((name, context));
                }
            }
            let words = activation.call.send(sides, 0)?;
            let (registers, words) = (described.registers(words, &step.frame.arguments), Words::from_slice(words));
            let (function, errno) = (step.frame.function, step.errno);
            step.timed(activation, || {
                tenant.start(sides.callee, stack, function, (&registers, &words[REGISTER_WORDS..]), errno)
            })
        })
    }

    /// The library could not use the program's memory, nor the program the library's. So these never reach the library.
    fn serve_allocator(&self, described: &'static Described, allocator: &Allocator, words: Words) -> u64 {
        let block = allocator.frees.map_or(0, |word| words[word]);
        let Some(size) = &allocator.size else {
            program::free(block);
            return 0;
        };
        let size = Call::new(&self.proxy.tables, self.name(), described, words).count_of_arguments(size);
        size.map_or(0, |size| program::reallocate(block, size as usize, allocator.is_zeroed))
    }

    pub fn go_on(&mut self, next: Next) -> Outcome {
        match next {
            Next::Resume { home, activation } => self.resume(home, activation),
            Next::Fail { mut calls, result } => {
                match calls.iter_mut().find_map(Option::take) {
                    Some((function, integer)) => {
                        self.frame.arguments = Arguments { integer, ..Arguments::default() };
                        Some((function, Next::Fail { calls, result }))
                    }
                    None => {
                        let result =
                        result.unwrap_or_else(|| self.stop("it has failed, and has no way to tell the program, as its description has no `on-fault`"));
                        self.frame.results = Results { integer: [result, 0], ..Results::default() };
                        None
                    }
                }
            }
        }
    }

    fn resume(&mut self, home: &'static Home, number: u64) -> Outcome {
        let mut state = locked(&home.state);
        let found =
            state.suspended.iter().rposition(|it| it.number == number).map(|index| state.suspended.remove(index));
        drop(state);
        let activation =
            found.unwrap_or_else(|| self.stop("a callback has returned, but the program has freed the object"));
        self.run(home, activation, |step, activation, sides, tenant| {
            let (callback, stack) =
                activation.callback.take().zip(activation.stack).expect("it was suspended with both");
            if activation.has_windows {
                tenant.windows.set_running(number, true);
            }
            activation.call.answer(sides, callback, &mut step.frame.results)?;
            Record::answer(sides.callee, stack.record, &step.frame.results, step.errno)?;
            step.timed(activation, || tenant.resume(sides.callee, stack))
        })
    }

    /// The loader limits each stretch that the library runs. This limits the sum of the steps, which has the library's
    /// `malloc` in it, and leaves the program's callbacks out.
    fn timed<T>(&self, activation: &mut Activation, body: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        RUNNING.set((activation.name, activation.call.known_context().map_or(0, identity), activation.number));
        if self.proxy.settings.timeout().is_some_and(|limit| activation.spent > limit) {
            return Err(Error::Invalid(format!("{}: timeout: the time limit ran out", escape(activation.name))));
        }
        body()
    }

    /// `enter` runs the library, and gives the number of any callback that it then asks for.
    fn run(
        &mut self,
        home: &'static Home,
        mut activation: Box<Activation>,
        enter: impl FnOnce(&mut Self, &mut Activation, &mut Sides, &Tenant) -> Result<Option<usize>, Error>,
    ) -> Outcome {
        let tenant = match self.proxy.tenant(home) {
            Ok(Some(tenant)) => tenant,
            other => return self.fail(home, activation, other.err()),
        };
        let mut host = Host::new(&self.proxy.homes, home, Some(&tenant), activation.number);
        let outcome = tenant.enter().and_then(|mut callee| {
            let mut sides = Sides { caller: &mut host, callee: &mut callee };
            let start = self.proxy.settings.seconds.map(|_| Instant::now());
            let asked = enter(self, &mut activation, &mut sides, &tenant)?;
            let function = self.after_library(home, &mut activation, &mut sides, asked)?;
            activation.spent += start.map_or(Duration::ZERO, |start| start.elapsed());
            activation.has_windows |= host.has_lent;
            match function {
                Some(_) if activation.has_windows => tenant.windows.set_running(activation.number, false),
                Some(_) => {}
                None => release(&mut activation, &mut host, Some((&tenant, &mut callee)))?,
            }
            // A function that always jumps never ends, so a callback is a time for this too.
            self.release_left_calls(home, &activation, &mut host, Some((&tenant, &mut callee)))?;
            Ok(function)
        });
        if outcome.is_err() {
            // Another thread may keep the domain running, after the program has freed this call's buffers.
            tenant.windows.set_running(activation.number, false);
        }
        RUNNING.set(("", 0, 0));
        let has_ended = !host.ended.is_empty();
        drop(host);
        drop(tenant);
        match outcome {
            Ok(Some(function)) => {
                let next = Next::Resume { home, activation: activation.number };
                locked(&home.state).suspended.push(activation);
                Some((function, next))
            }
            Ok(None) => {
                let token = self.frame.results.integer[0];
                if let Some(mut recipe) = activation.recipe.take().filter(|_| token != 0) {
                    recipe.copy_inputs(&activation.call);
                    self.proxy.replicas.add_original(token, home, *recipe);
                }
                self.leave(home, has_ended);
                None
            }
            Err(error) => self.fail(home, activation, Some(error)),
        }
    }

    /// Fills the frame with the call's results, or with a callback's arguments. For a callback it gives the function.
    fn after_library(
        &mut self,
        home: &Home,
        activation: &mut Activation,
        sides: &mut Sides,
        asked: Option<usize>,
    ) -> Result<Option<u64>, Error> {
        let Stack { record, .. } = activation.stack.expect("the library has run on one");
        let record = Record::read(sides.callee, record)?;
        self.errno = record.errno();
        home.files.settle(sides.callee)?;
        let Some(number) = asked else {
            self.frame.results = record.results();
            return activation.call.receive(sides, &mut self.frame.results).map(|()| None);
        };
        let (given, stack) = record.arguments();
        let callback = activation.callback.insert(activation.call.ask(sides, number, &given, stack)?);
        let words;
        (self.frame.arguments, words) = callback.arguments(&given);
        self.frame
            .stack_words
            .iter_mut()
            .zip(&words[REGISTER_WORDS..])
            .for_each(|(place, &word)| _ = place.write(word));
        Ok(Some(callback.function))
    }

    /// Releases the calls that the program has left by `longjmp`, now that it is sure of that: the object has ended, or
    /// a later call on it has had the very same frame.
    fn release_left_calls(
        &self,
        home: &'static Home,
        ended: &Activation,
        host: &mut Host,
        mut domain: Option<(&Tenant, &mut Guest)>,
    ) -> Result<(), Error> {
        let is_left = |other: &mut Box<Activation>| {
            let owner = other.call.owner();
            host.ended.contains(&owner) || (other.frame, owner) == (ended.frame, ended.call.owner()) && owner != 0
        };
        let left: Vec<_> = locked(&home.state).suspended.extract_if(.., is_left).collect();
        let mut outcome = Ok(());
        for mut activation in left {
            let domain = domain.as_mut().map(|(tenant, callee)| (*tenant, &mut **callee));
            outcome = outcome.and(release(&mut activation, host, domain));
            self.proxy.leave(home);
        }
        outcome
    }

    /// The domain is given up, whichever side is at fault. `error` is None if that has happened before.
    #[cold]
    fn fail(&mut self, home: &'static Home, mut activation: Box<Activation>, error: Option<Error>) -> Outcome {
        let mut state = locked(&home.state);
        let (tenant, had_failed) = (state.tenant.take(), std::mem::replace(&mut state.has_failed, true));
        state.latest = None;
        drop(state);
        drop(tenant);
        let (library, name) = (&self.proxy.settings.name, escape(activation.name));
        match error.filter(|_| !had_failed) {
            Some(Error::Fault(fault)) => report::say(format_args!("{name} has failed: {fault}")),
            // The engine's own errors start with the function.
            Some(Error::Invalid(text)) if text.starts_with(&name) => report::say(format_args!("{library}: {text}")),
            Some(error) => report::say(format_args!("{library}: {name}: {error}")),
            None => {}
        }
        let mut host = Host::new(&self.proxy.homes, home, None, activation.number);
        let report = activation.call.fail(&mut host, FAILURE_TEXT.as_ptr().expose_provenance() as u64);
        // With no domain, these only free the program's memory, which cannot fail.
        let _ = release(&mut activation, &mut host, None);
        let _ = self.release_left_calls(home, &activation, &mut host, None);
        self.leave(home, !host.ended.is_empty());
        self.errno = libc::EIO;

        let report = report.unwrap_or_else(|error| self.stop(error));
        let mut calls =
            report.calls.into_iter().map(|(function, words)| (function, std::array::from_fn(|index| words[index])));
        self.go_on(Next::Fail { calls: std::array::from_fn(|_| calls.next()), result: report.result })
    }
}

fn release(activation: &mut Activation, host: &mut Host, domain: Option<(&Tenant, &mut Guest)>) -> Result<(), Error> {
    let (tenant, mut callee) = domain.unzip();
    let callback = activation.callback.take().map_or(Ok(()), |mut it| it.release(host, callee.as_deref_mut()));
    let outcome = callback.and(activation.call.release(host, callee.as_deref_mut()));
    let Some((tenant, callee)) = tenant.zip(callee) else { return outcome };
    activation.stack.take().into_iter().for_each(|stack| tenant.give_back(stack));
    if activation.has_windows {
        tenant.windows.take_back(callee.memory_mut(), activation.number)?;
    }
    outcome
}
