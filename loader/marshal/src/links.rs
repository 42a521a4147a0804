//! Making jump table entries from a description.

use std::fmt;
use std::sync::Arc;

use sfi_guest::{HostFunction, Module, SharedDomain, Signature};
use sfi_module::Error;
use sfi_verifier::escape;

use crate::description::{Count, Described, Operand, Passes};
use crate::serve::Plan;
use crate::tables::Tables;

/// Where [`Description::link_all`] puts its links: a `Config`.
pub trait Imports {
    fn supply(&mut self, name: &str, function: HostFunction);
}

/// How each function of a library passes between domains, as `sfi-stubs --lang links` writes it.
#[derive(Clone)]
pub struct Description(Arc<Tables>);

impl Description {
    pub fn parse(text: impl AsRef<[u8]>) -> Result<Self, Error> {
        Ok(Self(Arc::new(Tables::parse(text.as_ref())?)))
    }

    /// An entry for another domain's table, which calls the export `name` in `callee`.
    pub fn link(&self, callee: &Arc<SharedDomain>, name: &str) -> Result<HostFunction, Error> {
        self.link_with(callee, name, &[])
    }

    /// The same, with `constants` as the first integer or pointer arguments. The caller passes the rest,
    /// and can neither see nor forge these. A pointer among them is the callee's own, and passes as it is.
    ///
    /// [`HostFunction::with_constant`] does the same, but has no way to refuse until the call.
    pub fn link_with(&self, callee: &Arc<SharedDomain>, name: &str, constants: &[u64]) -> Result<HostFunction, Error> {
        let function = self.make_link(callee, name, constants)?;
        let (this, callee, name, earlier) = (self.clone(), callee.clone(), name.to_owned(), constants.to_vec());
        Ok(function.remade_by(move |value| {
            this.link_with(&callee, &name, &[&earlier[..], &[value]].concat()).unwrap_or_else(|error| {
                let reason = error.to_string();
                HostFunction::new(move |_, _| Err(Error::invalid(&reason).into()))
            })
        }))
    }

    fn make_link(&self, callee: &Arc<SharedDomain>, name: &str, constants: &[u64]) -> Result<HostFunction, Error> {
        let refuse = |reason: &str| {
            let (module, name) = (callee.module().name(), escape(name));
            Error::Invalid(format!("{module}: another domain cannot call `{name}`: {reason}"))
        };
        let function = callee.module().function(name)?;
        let described = self.0.function(name).map_err(|reason| refuse(&reason.to_string()))?;
        if !described.takes_constants(constants.len()) {
            return Err(refuse("a constant needs an integer register, in a call that uses no stack or hidden pointer"));
        }
        if let Some(signature) = described.direct_signature(constants) {
            return HostFunction::link(callee, function, &signature);
        }
        let plan = Plan {
            tables: self.0.clone(),
            name: name.into(),
            described: described.clone(),
            callee: callee.clone(),
            function,
            constants: constants.into(),
        };
        Ok(HostFunction::of_loader(move |caller, arguments, stack, results| {
            Ok(plan.serve(caller, arguments, stack, results)?)
        }))
    }

    /// Links each import of `caller` that is a function of this library.
    pub fn link_all(
        &self,
        callee: &Arc<SharedDomain>,
        caller: &Module,
        config: &mut impl Imports,
    ) -> Result<(), Error> {
        for name in self.imports_of(caller) {
            config.supply(name, self.link(callee, name)?);
        }
        Ok(())
    }

    /// Those of a module's imports that are this library's functions, whether they can be linked or not.
    pub fn imports_of<'a>(&self, caller: &'a Module) -> impl Iterator<Item = &'a str> {
        caller.image().imports().iter().map(String::as_str).filter(|name| self.0.knows(name))
    }
}

impl fmt::Debug for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Description({} functions)", self.0.function_count())
    }
}

impl Described {
    fn takes_constants(&self, count: usize) -> bool {
        let is_behind_constant =
            |counted: &Count| counted.any(&|each| matches!(each, Operand::Behind(number) if number.at < count));
        let needs_copy = |passes: &Passes| match passes.bare() {
            Passes::Buffer(buffer) | Passes::SharedBuffer(buffer) => {
                is_behind_constant(&buffer.count) || buffer.filled.iter().any(is_behind_constant)
            }
            Passes::Returned(returned) => matches!(&returned.of, Passes::Buffer(it) if is_behind_constant(&it.count)),
            _ => false,
        };
        let has_room = count <= self.arguments.integers.len() && self.arguments.stack.is_empty();
        let mut all = self.pointers.iter().map(|pointer| &pointer.passes).chain(&self.result);
        count == 0 || has_room && !self.has_hidden_pointer && !all.any(needs_copy)
    }

    /// If there is nothing to copy, and no padding but at the ends of registers.
    fn direct_signature(&self, constants: &[u64]) -> Option<Signature> {
        fn lengths<T: Copy + Into<u32>>(masks: &[T]) -> Option<Vec<u8>> {
            // A link lets four bytes through at least.
            let length = |mask: u32| (mask >= 0xf && (mask + 1).is_power_of_two()).then(|| mask.count_ones() as u8);
            masks.iter().map(|&mask| length(mask.into())).collect()
        }
        let has_padded_stack = self.arguments.stack.iter().any(|&mask| mask != u8::MAX);
        let has_effects =
            self.checks_before.len() + self.checks_after.len() + self.notes_before.len() + self.notes_after.len() != 0;
        if self.pointers.iter().any(|pointer| pointer.at >= constants.len())
            || self.result.is_some()
            || has_padded_stack
            || has_effects
        {
            return None;
        }
        Some(Signature {
            integers: lengths(&self.arguments.integers[constants.len()..])?,
            vectors: lengths(&self.arguments.vectors)?,
            stack: self.arguments.stack.len() * 8,
            integer_results: lengths(&self.results.integers)?,
            vector_results: lengths(&self.results.vectors)?,
            x87_results: self.x87_results,
            constants: constants.iter().copied().enumerate().collect(),
        })
    }
}
