//! `sfi.Crossing`: what a wrapper is shown.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use sfi_loader::{Entries, Entry, Error, LentCrossing, Module, Wrapper};

use crate::buffer::{Source, read, string};
use crate::errors::raise;
use crate::gil;
use crate::host::{Callable, Described, Held};
use crate::values::{Word, integers};

#[derive(FromPyObject)]
enum Syscall {
    Number(u64),
    Name(String),
}

/// Imports, callbacks and system calls. None in place of a list means all of that kind.
#[derive(FromPyObject)]
pub struct Chosen(Option<Vec<String>>, bool, Option<Vec<Syscall>>);

impl Chosen {
    /// It checks every name first, so that a wrong one leaves nothing wrapped.
    pub fn entries(self, module: &Module) -> Result<Vec<Entries>, Error> {
        let Self(imports, callbacks, syscalls) = self;
        let wholes = [
            (imports.is_none(), Entries::Imports),
            (callbacks, Entries::Callbacks),
            (syscalls.is_none(), Entries::Syscalls),
        ];
        let wholes = wholes.into_iter().filter_map(|(is_chosen, entries)| is_chosen.then_some(Ok(entries)));
        let imports = imports.into_iter().flatten().map(|name| match module.image().imports().contains(&name) {
            true => Ok(Entries::Import(name)),
            false => Err(Error::NoSuchImport { module: module.name().into(), name }),
        });
        let syscalls = syscalls.into_iter().flatten().map(|call| match call {
            Syscall::Number(number) => Ok(Entries::Syscall(number)),
            Syscall::Name(name) => Entries::syscall_named(&name),
        });
        wholes.chain(imports).chain(syscalls).collect()
    }
}

pub fn new(callable: Callable) -> Wrapper {
    Wrapper::new(move |crossing| {
        crossing.lend(|lent| callable.run(|callable| gil::call(callable, (Crossing(lent),)).map(drop)))
    })
}

/// One call through a wrapped entry. It can be used until the wrapper returns.
#[pyclass(frozen, module = "sfi")]
pub struct Crossing(LentCrossing);

impl Crossing {
    fn with<T>(&self, body: impl FnOnce(&mut sfi_loader::Crossing) -> Result<T, Error>) -> PyResult<T> {
        crate::greenlet::identify();
        self.0.with(body).map_err(raise)
    }

    fn get<T>(&self, body: impl FnOnce(&mut sfi_loader::Crossing) -> T) -> PyResult<T> {
        self.with(|crossing| Ok(body(crossing)))
    }
}

#[pymethods]
impl Crossing {
    #[getter]
    fn kind(&self) -> PyResult<&'static str> {
        self.get(|crossing| match crossing.entry() {
            Entry::Import(_) => "import",
            Entry::Callback(_) => "callback",
            Entry::Syscall(_) => "syscall",
        })
    }

    #[getter]
    fn name(&self) -> PyResult<Option<String>> {
        self.get(|crossing| crossing.name().map(String::from))
    }

    #[getter]
    fn number(&self) -> PyResult<Option<u64>> {
        self.get(|crossing| match crossing.entry() {
            Entry::Import(_) => None,
            Entry::Callback(number) | Entry::Syscall(number) => Some(number),
        })
    }

    #[getter]
    fn caller(&self) -> PyResult<String> {
        self.get(|crossing| crossing.guest().name().into())
    }

    #[getter]
    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.get(|crossing| crossing.arguments.integer.map(|value| value as i64))?)
    }

    #[setter]
    fn set_arguments(&self, words: Vec<Word>) -> PyResult<()> {
        let integer = integers(&words)?;
        self.get(|crossing| crossing.arguments.integer = integer)
    }

    #[getter]
    fn stack(&self) -> PyResult<u64> {
        self.get(|crossing| crossing.stack)
    }

    #[getter]
    fn trace(&self) -> PyResult<Option<String>> {
        self.get(|crossing| crossing.trace().map(|trace| trace.to_string()))
    }

    fn proceed(&self, py: Python) -> PyResult<i64> {
        self.with(|crossing| gil::without(py, || crossing.proceed()).map(|()| crossing.results.integer[0] as i64))
    }

    fn redirect(&self, py: Python, to: Bound<PyAny>) -> PyResult<i64> {
        let described: Described = gil::call(&py.import("sfi._targets")?.getattr("describe")?, (&to,))?.extract()?;
        let to = Held::default().bind(described);
        self.with(|crossing| gil::without(py, || crossing.redirect(&to)).map(|()| crossing.results.integer[0] as i64))
    }

    fn answer(&self, value: Word) -> PyResult<()> {
        self.get(|crossing| crossing.answer(value.0))
    }

    fn refuse(&self, errno: i32) -> PyResult<()> {
        self.get(|crossing| crossing.refuse(errno))
    }

    fn read<'py>(&self, py: Python<'py>, address: Word, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.with(|crossing| read(py, crossing.guest().memory(), address.0, size))
    }

    #[pyo3(signature = (address, limit = usize::MAX))]
    fn read_string<'py>(&self, py: Python<'py>, address: Word, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.with(|crossing| string(py, crossing.guest().memory(), address.0, limit))
    }

    fn write(&self, address: Word, data: Source) -> PyResult<()> {
        self.with(|crossing| crossing.guest().memory_mut().write(address.0, data.bytes()))
    }
}
