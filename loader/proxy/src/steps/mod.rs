//! Driving a call. Each *step* runs from the stub until the next time that the program must run.

mod left_calls;
mod replicating;

use std::cell::RefCell;
use std::time::Instant;

use sfi_loader::sync::locked;
use sfi_loader::{Arguments, Error, Guest, Results};
use sfi_marshal::description::{Allocator, Described};
use sfi_marshal::{Call, REGISTER_WORDS, Sides, Words, objects_of};
use sfi_verifier::escape;
use smallvec::SmallVec;

use crate::activation::Activation;
use crate::files::{RUNNING, identity};
use crate::frame::Frame;
use crate::getters::{Question, Transcript};
use crate::homes::{Entered, Entry, Home};
use crate::host::Host;
use crate::proxy::Proxy;
use crate::recipe::Recipe;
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

/// A domain that has been entered, or None for one that has failed.
type InDomain<'d> = Option<(&'d Tenant, &'d mut Guest)>;

impl Step<'_> {
    fn name(&self) -> &'static str {
        &self.proxy.settings.functions[self.frame.function]
    }

    fn stop(&self, cause: impl std::fmt::Display) -> ! {
        report::stop(format_args!("{}: {}: {cause}", self.proxy.settings.name, escape(self.name())))
    }

    pub fn begin(&mut self) -> Outcome {
        let proxy = self.proxy;
        let described = proxy.function(self.frame.function).unwrap_or_else(|reason| {
            self.stop(format_args!("the program has called it, and the proxy cannot pass it on: {reason}"))
        });
        let words = |stack: &[u8]| described.words(&self.frame.arguments.integer, stack);
        let mut words = program::with_bytes(self.frame.stack, described.stack_size(), words);
        // With replicas, its objects may be in several homes.
        let question = Question::new(described, &words).filter(|_| !proxy.replicas.is_in_use());
        if let Some(result) = question.as_ref().and_then(Question::answer_again) {
            self.frame.results.integer[0] = result;
            return None;
        }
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

        let mut tokens = SmallVec::<[u64; 4]>::new();
        objects_of(described, &words, |address| Some(program::word_at(address))).for_each(|token| tokens.push(token));
        let (mut entry, is_ready) = if proxy.replicas.is_in_use() {
            self.enter_with_replicas(described, &mut words, &tokens)
        } else {
            let (home, state) = self.enter(&tokens);
            (Entry::new(home, state), true)
        };
        let recipe = (described.replicas_ended_by.is_some() && proxy.settings.is_independent).then(|| {
            let (function, registers) = (self.frame.function, self.frame.arguments);
            Box::new(Recipe { function, described, registers, words: words.clone(), inputs: Vec::new() })
        });
        let mut activation = self.activate(&mut entry, described, words, recipe);
        activation.question = question.filter(|_| !tokens.is_empty()).map(|it| (it, entry.home.changes.so_far()));
        let outcome = match is_ready {
            true => self.start(entry, described, activation),
            false => self.fail(entry.home, activation, Some(Error::invalid("the library could not make a replica"))),
        };
        drop(text);
        outcome
    }

    #[inline]
    fn enter(&self, tokens: &[u64]) -> Entered {
        self.proxy.homes.enter(tokens).unwrap_or_else(|| {
            self.stop("its arguments are objects that were made apart, and each is in a domain of its own")
        })
    }

    /// `has_ended` says that the call has ended an object, which may have been the last to use the home's replicas.
    #[inline]
    fn leave(&self, home: &'static Home, mut activation: Box<Activation>, has_ended: bool) {
        let may_be_empty = has_ended || activation.call.owner() == 0;
        activation.call.tidy();
        if has_ended && self.proxy.replicas.is_in_use() {
            self.end_replicas(self.proxy.replicas.take_unused(home));
        }
        self.proxy.leave(home, Some(activation), may_be_empty);
    }

    #[inline]
    fn activate(
        &self,
        entry: &mut Entry,
        described: &'static Described,
        words: Words,
        recipe: Option<Box<Recipe>>,
    ) -> Box<Activation> {
        let name = self.name();
        let mut activation = match entry.spare.take() {
            Some(mut spare) => {
                spare.renew(name, described, words);
                spare
            }
            None => {
                let mut call = Call::new(&self.proxy.tables, name, described, words);
                call.connect(entry.home.connection.clone(), None);
                Activation::new(name, call)
            }
        };
        (activation.frame, activation.recipe) = (std::ptr::from_ref(&*self.frame).addr(), recipe);
        activation
    }

    #[inline]
    fn start(&mut self, entry: Entry, described: &Described, activation: Box<Activation>) -> Outcome {
        let (home, name) = (entry.home, activation.name);
        self.run(entry, activation, |step, activation, sides, tenant| {
            let stack = *activation.stack.insert(tenant.take_stack(sides.callee)?);
            // Whatever the arguments, the library may use a file that it has kept, or call back from a thread.
            if sides.callee.memory().has_threads() {
                let context = activation.call.context_of(sides).clone();
                locked(&home.state).latest = Some((name, context));
            } else if step.proxy.settings.takes_files {
                activation.call.context_of(sides);
            }
            activation.call.send(sides, 0)?;
            step.prepare_to_run(activation)?;
            let words = activation.call.passed();
            let arguments = (&described.registers(words, &step.frame.arguments), &words[REGISTER_WORDS..]);
            tenant.start(sides.callee, stack, step.frame.function, arguments, step.errno)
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
            Next::Fail { mut calls, result } => match calls.iter_mut().find_map(Option::take) {
                Some((function, integer)) => {
                    self.frame.arguments = Arguments { integer, ..Arguments::default() };
                    Some((function, Next::Fail { calls, result }))
                }
                None => {
                    let cause =
                        "it has failed, and has no way to tell the program, as its description has no `on-fault`";
                    let result = result.unwrap_or_else(|| self.stop(cause));
                    self.frame.results = Results { integer: [result, 0], ..Results::default() };
                    None
                }
            },
        }
    }

    fn resume(&mut self, home: &'static Home, number: u64) -> Outcome {
        let activation = home.take_suspended(number).unwrap_or_else(|| {
            self.stop("a callback has returned, but the program has freed the object, or seemed to have left the call")
        });
        let entry = Entry::again(home, &locked(&home.state));
        self.run(entry, activation, |step, activation, sides, tenant| {
            let (callback, stack) =
                activation.callback.take().zip(activation.stack).expect("it was suspended with both");
            if activation.has_windows {
                tenant.windows.set_running(number, true);
            }
            activation.call.answer(sides, callback, &mut step.frame.results)?;
            Record::answer(sides.callee, stack.record, &step.frame.results, step.errno)?;
            step.prepare_to_run(activation)?;
            tenant.resume(sides.callee, stack)
        })
    }

    /// A deadline may not catch stretches that are all short, so their sum is checked here too.
    #[inline]
    fn prepare_to_run(&self, activation: &Activation) -> Result<(), Error> {
        RUNNING.set((activation.name, activation.call.known_context().map_or(0, identity), activation.number));
        if self.proxy.settings.timeout().is_some_and(|limit| activation.spent > limit) {
            return Err(Error::Invalid(format!("{}: timeout: the time limit ran out", escape(activation.name))));
        }
        Ok(())
    }

    /// `enter` runs the library, and gives the number of any callback that it then asks for.
    fn run(
        &mut self,
        Entry { home, tenant, has_suspended_calls, .. }: Entry,
        mut activation: Box<Activation>,
        enter: impl FnOnce(&mut Self, &mut Activation, &mut Sides, &Tenant) -> Result<Option<usize>, Error>,
    ) -> Outcome {
        let tenant = match tenant.map_or_else(|| self.proxy.tenant(home), |tenant| Ok(Some(tenant))) {
            Ok(Some(tenant)) => tenant,
            other => return self.fail(home, activation, other.err()),
        };
        let mut host = Host::new(self.proxy.common(), home, Some(&tenant), activation.number);
        let question = activation.question.take();
        let outcome = tenant.enter().and_then(|mut callee| {
            // With threads, the library may run between two calls.
            host.transcript = question.filter(|_| !callee.memory().has_threads()).map(|_| RefCell::default());
            // The time limit is for all that runs in the domain, the library's `malloc` too, in all of the call's steps.
            let timing = self.proxy.settings.timeout().map(|limit| (Instant::now(), limit));
            if let Some((start, limit)) = timing {
                callee.set_deadline(start.checked_add(limit.saturating_sub(activation.spent)));
            }
            let mut sides = Sides { caller: &mut host, callee: &mut callee };
            let asked = enter(self, &mut activation, &mut sides, &tenant)?;
            let function = self.after_library(home, &mut activation, &mut sides, asked)?;
            activation.has_windows |= host.has_lent;
            match function {
                Some(_) if activation.has_windows => tenant.windows.set_running(activation.number, false),
                Some(_) => {}
                None => self.release(&mut activation, &mut host, Some((&tenant, &mut callee)))?,
            }
            // A function that always jumps never ends, so a callback is a time for this too.
            if has_suspended_calls {
                self.release_left_calls(home, &activation, &mut host, Some((&tenant, &mut callee)))?;
            }
            if let Some((start, _)) = timing {
                activation.spent += start.elapsed();
                callee.set_deadline(None);
            }
            Ok(function)
        });
        if outcome.is_err() {
            // Another thread may keep the domain running, after the program has freed this call's buffers.
            tenant.windows.set_running(activation.number, false);
        }
        let transcript = host.transcript.take().map(RefCell::into_inner).filter(Transcript::is_whole);
        match question.zip(transcript).filter(|_| matches!(outcome, Ok(None)) && !activation.call.has_changed_notes()) {
            Some(((question, since), transcript)) => {
                question.remember(since, transcript, self.frame.results.integer[0])
            }
            None => home.changes.note(),
        }
        RUNNING.set(("", 0, 0));
        let has_ended = !host.ended.is_empty();
        drop(host);
        drop(tenant);
        match outcome {
            Ok(Some(function)) => Some((function, self.suspend(home, activation))),
            Ok(None) => {
                let token = self.frame.results.integer[0];
                if let Some(mut recipe) = activation.recipe.take().filter(|_| token != 0) {
                    recipe.copy_inputs(&activation.call);
                    self.proxy.replicas.add_original(token, home, *recipe);
                }
                self.leave(home, activation, has_ended);
                None
            }
            Err(error) => self.fail(home, activation, Some(error)),
        }
    }

    fn suspend(&self, home: &'static Home, mut activation: Box<Activation>) -> Next {
        let (frame, number) = (activation.frame, activation.number);
        let is_new = activation.call.owner() == 0 && !activation.is_listed;
        activation.is_listed |= is_new;
        locked(&home.state).suspended.push(activation);
        if is_new && let Some((home, number)) = self.proxy.waiting.add(frame, home, number) {
            self.release_crowded_out(home, number);
        }
        Next::Resume { home, activation: number }
    }

    /// Fills the frame with the call's results, or with a callback's arguments. For a callback it gives the function.
    #[inline]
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

    #[inline]
    fn release(&self, activation: &mut Activation, host: &mut Host, domain: InDomain) -> Result<(), Error> {
        if std::mem::take(&mut activation.is_listed) {
            self.proxy.waiting.remove(activation.frame, activation.number);
        }
        let (tenant, mut callee) = domain.unzip();
        let callback = activation.callback.as_mut().map_or(Ok(()), |it| it.release(host, callee.as_deref_mut()));
        activation.callback = None;
        let outcome = callback.and(activation.call.release(host, callee.as_deref_mut()));
        let (stack, Some((tenant, callee))) = (activation.stack.take(), tenant.zip(callee)) else { return outcome };
        stack.into_iter().for_each(|stack| tenant.give_back(stack));
        if activation.has_windows {
            tenant.windows.take_back(callee.memory_mut(), activation.number)?;
        }
        outcome
    }

    /// Frees the domain, whichever side is at fault. `error` is None if that has happened before.
    #[cold]
    fn give_up(&self, home: &Home, function: &str, error: Option<Error>) {
        let mut state = locked(&home.state);
        let (tenant, had_failed) = (state.take_tenant(), std::mem::replace(&mut state.has_failed, true));
        drop(state);
        drop(tenant);
        home.changes.note();
        let (library, name) = (&self.proxy.settings.name, escape(function));
        match error.filter(|_| !had_failed) {
            Some(Error::Fault(fault)) => report::say(format_args!("{name} has failed: {fault}")),
            // The engine's own errors start with the function.
            Some(Error::Invalid(text)) if text.starts_with(&name) => report::say(format_args!("{library}: {text}")),
            Some(error) => report::say(format_args!("{library}: {name}: {error}")),
            None => {}
        }
    }

    #[cold]
    fn fail(&mut self, home: &'static Home, mut activation: Box<Activation>, error: Option<Error>) -> Outcome {
        self.give_up(home, activation.name, error);
        activation.question = None;
        let mut host = Host::new(self.proxy.common(), home, None, activation.number);
        let report = activation.call.fail(&mut host, FAILURE_TEXT.as_ptr().expose_provenance() as u64);
        // With no domain, these only free the program's memory, which cannot fail.
        let _ = self.release(&mut activation, &mut host, None);
        let _ = self.release_left_calls(home, &activation, &mut host, None);
        // The step that failed may have ended an object already.
        self.leave(home, activation, true);
        self.errno = libc::EIO;

        let report = report.unwrap_or_else(|error| self.stop(error));
        let mut calls =
            report.calls.into_iter().map(|(function, words)| (function, std::array::from_fn(|index| words[index])));
        self.go_on(Next::Fail { calls: std::array::from_fn(|_| calls.next()), result: report.result })
    }
}
