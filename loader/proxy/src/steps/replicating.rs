//! The calls that make and end [replicas](crate::replicas), which the program has not asked for.

use std::mem::MaybeUninit;

use sfi_loader::sync::locked;
use sfi_loader::{Arguments, Results};
use sfi_marshal::Words;
use sfi_marshal::description::{Described, Passes};
use smallvec::SmallVec;

use super::Step;
use crate::frame::Frame;
use crate::homes::Entry;
use crate::program;
use crate::recipe::Recipe;
use crate::replicas::{Found, Replica};

impl Step<'_> {
    /// Puts replicas in the places of originals that live elsewhere, and says whether it could make them all.
    pub(super) fn enter_with_replicas(
        &self,
        described: &Described,
        words: &mut Words,
        tokens: &[u64],
    ) -> (Entry, bool) {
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
        // Making a replica may start the home's domain, so its state is read afterwards.
        let (home, _) = self.enter(&fixed);
        let entry = || Entry::new(home, locked(&home.state));
        for (word, _) in handles {
            words[word] = match replicas.find(words[word], home) {
                Found::Token(token) => token,
                Found::ToBeMade(recipe) => match self.repeat(Entry::new(home, home.enter()), &recipe) {
                    0 => return (entry(), false),
                    token => {
                        replicas.add_replica(words[word], token, home);
                        token
                    }
                },
            };
        }
        (entry(), true)
    }

    pub(super) fn end_replicas(&self, replicas: Vec<Replica>) {
        for Replica { token, ended_by, .. } in replicas {
            let function = self.proxy.settings.functions.iter().position(|name| name == ended_by);
            let (function, described) = function
                .zip(self.proxy.tables.function(ended_by).ok())
                .unwrap_or_else(|| self.stop("the proxy is damaged"));
            let words = described.words(&[token, 0, 0, 0, 0, 0], &[]);
            let recipe = Recipe { function, described, registers: Arguments::default(), words, inputs: Vec::new() };
            let (home, state) = self.enter(&[token]);
            self.repeat(Entry::new(home, state), &recipe);
        }
    }

    /// Makes a call that the program has not asked for, in a home that has been entered for it, and gives its result. No stub
    /// is waiting on it, so its callbacks are made from here.
    fn repeat(&self, mut entry: Entry, recipe: &Recipe) -> u64 {
        let mut frame = Frame {
            stack_words: [MaybeUninit::uninit(); _],
            arguments: recipe.registers,
            results: Results::default(),
            function: recipe.function,
            ..*self.frame
        };
        let mut step = Step { proxy: self.proxy, frame: &mut frame, errno: self.errno };
        let activation = step.activate(&mut entry, recipe.described, recipe.words.clone(), None);
        let mut outcome = step.start(entry, recipe.described, activation);
        while let Some((function, next)) = outcome {
            step.frame.results = program::call(function, &step.frame.arguments, &[]);
            outcome = step.go_on(next);
        }
        frame.results.integer[0]
    }
}
