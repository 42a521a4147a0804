//! The quick way for a stub with pointers or floating-point numbers.
//!
//! It serves the commonest arguments. Given anything else, right or wrong, it calls the general stub
//! in `sfi.stubs.runtime.calls`, which defines what every call means and words every error.

use std::ffi::CStr;

use arrayvec::ArrayVec;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use sfi_loader::{Arguments, Error, Guest, Results, Scratch};

use crate::buffer::Source;
use crate::builtin::{self, Callable};
use crate::domain::Domain;
use crate::errors::raise;
use crate::gil::{self, Pace};
use crate::greenlet;
use crate::values::Integer;

const MOST_PARAMETERS: usize = 14;

/// The attributes that a call reads. PyO3's `intern!` takes a lock at first, which the child of a fork could find held.
struct Names {
    retain: Py<PyString>,
    address: Py<PyString>,
    place: Py<PyString>,
    session: Py<PyString>,
    memory: Py<PyString>,
    block: Py<PyString>,
}

impl Names {
    fn new(py: Python) -> Self {
        let [retain, address, place, session, memory, block] =
            ["retain", "address", "_sfi_place", "session", "memory", "block"]
                .map(|name| PyString::intern(py, name).unbind());
        Self { retain, address, place, session, memory, block }
    }
}

#[derive(Clone, Copy)]
enum Number {
    Integer(Integer),
    Float,
    Double,
}

impl FromPyObject<'_, '_> for Number {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(match &*name.extract::<PyBackedStr>()? {
            "f32" => Self::Float,
            "f64" => Self::Double,
            name => Self::Integer(Integer::parse(name)?),
        })
    }
}

/// `sfi.stubs.runtime.quick.QuickPointer` documents these.
#[derive(FromPyObject)]
struct Pointer {
    target: Py<PyAny>,
    step: usize,
    align: usize,
    formats: String,
    is_any_size: bool,
    cell: Option<Number>,
    is_string: bool,
    is_input: bool,
    is_output: bool,
    must_be_writable: bool,
    is_kept: bool,
    is_retained: bool,
    length: Option<Length>,
}

#[derive(FromPyObject)]
struct Length {
    position: Option<usize>,
    step: usize,
    slack: usize,
    is_exact: bool,
}

#[derive(FromPyObject)]
enum Parameter {
    Number(Number),
    Pointer(Pointer),
}

/// What the host gave for a pointer that needs a copy.
enum Original<'py> {
    Buffer(Source<'py>),
    Bytes(Bound<'py, PyBytes>),
    Text(PyBackedStr),
    Cell(Integer, [u8; 8]),
}

struct Copied<'a, 'py> {
    index: usize,
    pointer: &'a Pointer,
    original: Original<'py>,
    size: usize,
    /// The index of an earlier argument that is the same object.
    same_as: Option<usize>,
    /// The allocation, if the copy outlasts the call.
    retained: Option<Bound<'py, PyAny>>,
}

type Copies<'a, 'py> = ArrayVec<Copied<'a, 'py>, MOST_PARAMETERS>;

impl Original<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Buffer(source) => source.bytes(),
            Self::Bytes(bytes) => bytes.as_bytes(),
            Self::Text(text) => text.as_bytes(),
            Self::Cell(integer, bytes) => &bytes[..integer.size()],
        }
    }
}

enum Outcome {
    Returned(Results),
    /// The general stub's method of this name says what the library did to that argument.
    Misused(&'static str, usize),
}

#[pyclass(frozen, module = "sfi._native")]
pub struct Stub {
    #[pyo3(get)]
    general: Py<PyAny>,
    domain: Py<Domain>,
    function: sfi_loader::Function,
    parameters: Vec<Parameter>,
    returns: Option<Number>,
    guard: [u8; 16],
    pace: Pace,
    names: Names,
}

#[pymethods]
impl Stub {
    #[staticmethod]
    fn bind<'py>(
        py: Python<'py>,
        general: Py<PyAny>,
        domain: Py<Domain>,
        target: crate::domain::Target,
        parameters: Vec<Parameter>,
        returns: Option<Number>,
        guard: [u8; 16],
    ) -> PyResult<Bound<'py, PyAny>> {
        let function = domain.get().find(target)?;
        let floats = parameters.iter().filter(|each| each.is_float()).count();
        if floats > 8 || parameters.len() > MOST_PARAMETERS {
            return Err(pyo3::exceptions::PyValueError::new_err("too many parameters"));
        }
        builtin::new(
            py,
            Self {
                general,
                domain,
                function,
                parameters,
                returns,
                guard,
                pace: Pace::default(),
                names: Names::new(py),
            },
        )
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.general).and_then(|()| visit.call(&self.domain))
    }
}

impl Callable for Stub {
    const HELP: &CStr = c"A function in a fault domain, with the types that its header declares.";

    fn call<'py>(&self, py: Python<'py>, given: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
        let (mut words, mut copies) = ([0; MOST_PARAMETERS], Copies::new());
        if self.convert(given, &mut words, &mut copies).is_none() {
            return gil::call(self.general.bind(py), PyTuple::new(py, given)?);
        }
        for copy in copies.iter_mut().filter(|copy| copy.is_retained()) {
            let wanted = (&given[copy.index], copy.size + self.guard.len(), copy.pointer.align);
            let allocation = gil::call(&self.general.bind(py).getattr(&self.names.retain)?, wanted)?;
            words[copy.index] = allocation.getattr(&self.names.address)?.extract()?;
            copy.retained = Some(allocation);
        }
        let outcome = {
            let (mut guest, mut scratch) = (greenlet::enter(&self.domain.get().shared)?, Scratch::default());
            let outcome = self.run(py, &mut guest, &mut scratch, &mut words, &mut copies);
            let released = gil::hold(py, || scratch.release(&mut guest)).0;
            outcome.and_then(|outcome| released.map(|()| outcome))
        };
        let results = match outcome.map_err(raise)? {
            Outcome::Returned(results) => results,
            Outcome::Misused(how, index) => return gil::call(&self.general.bind(py).getattr(how)?, (index,)),
        };
        for copy in copies.iter().filter(|copy| copy.pointer.is_output) {
            if let Original::Cell(integer, bytes) = copy.original {
                given[copy.index].set_item(0, integer.to_python(py, u64::from_le_bytes(bytes)))?;
            }
        }
        match self.returns {
            None => Ok(py.None().into_bound(py)),
            Some(Number::Integer(integer)) => Ok(integer.to_python(py, results.integer[0])),
            Some(Number::Float) => f32::from_bits(results.sse[0][0] as u32).into_bound_py_any(py),
            Some(Number::Double) => f64::from_bits(results.sse[0][0]).into_bound_py_any(py),
        }
    }
}

impl Parameter {
    fn is_float(&self) -> bool {
        matches!(self, Self::Number(Number::Float | Number::Double))
    }
}

impl Copied<'_, '_> {
    fn is_retained(&self) -> bool {
        self.pointer.is_retained && self.same_as.is_none() && !matches!(self.original, Original::Cell(..))
    }
}

impl Number {
    fn word(self, value: &Bound<PyAny>) -> Option<u64> {
        let real = || (value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>()).then(|| value.extract());
        match self {
            Self::Integer(integer) => {
                let number = builtin::integer(value).ok()?;
                integer.range().contains(&number).then_some(number as u64)
            }
            Self::Double => real()?.ok().map(f64::to_bits),
            Self::Float => {
                let wide: f64 = real()?.ok()?;
                ((wide as f32).is_finite() == wide.is_finite()).then(|| (wide as f32).to_bits().into())
            }
        }
    }
}

impl Stub {
    /// Fills in each word that needs no copy. None leaves the call to the general stub.
    fn convert<'a, 'py>(
        &'a self,
        given: &[Bound<'py, PyAny>],
        words: &mut [u64],
        copies: &mut Copies<'a, 'py>,
    ) -> Option<()> {
        (given.len() == self.parameters.len()).then_some(())?;
        for (index, (parameter, value)) in self.parameters.iter().zip(given).enumerate() {
            let pointer = match parameter {
                Parameter::Number(number) => {
                    words[index] = number.word(value)?;
                    continue;
                }
                Parameter::Pointer(_) if value.is_none() => continue,
                Parameter::Pointer(pointer) => (!pointer.is_kept).then_some(pointer)?,
            };
            let original = if let Ok(bytes) = value.cast_exact::<PyBytes>() {
                pointer.accepts((b'B', 1), false).then(|| Original::Bytes(bytes.clone()))?
            } else if let Ok(list) = value.cast_exact::<PyList>() {
                let Number::Integer(integer) = pointer.cell.filter(|_| list.len() == 1)? else { return None };
                Original::Cell(integer, Number::Integer(integer).word(&list.get_item(0).ok()?)?.to_le_bytes())
            } else if let Ok(text) = value.cast_exact::<PyString>() {
                let text = PyBackedStr::try_from(text.clone()).ok()?;
                (pointer.is_string && !text.contains('\0')).then_some(Original::Text(text))?
            } else if Source::is_offered_by(value) {
                let source = Source::typed(value)?;
                pointer.accepts(source.element()?, source.is_writable()).then_some(Original::Buffer(source))?
            } else {
                words[index] = self.reference(pointer, value)?;
                continue;
            };
            let size = original.bytes().len();
            copies.push(Copied { index, pointer, original, size, same_as: None, retained: None });
        }
        for at in 0..copies.len() {
            copies[at].size = self.size_to_copy(&copies[at], words, copies)?;
        }
        let base = self.domain.get().base;
        copies.retain(|copy| match &copy.original {
            Original::Buffer(source) if source.is_writable() && source.address() >> 32 == base >> 32 => {
                words[copy.index] = source.address();
                false
            }
            _ => true,
        });
        for at in 0..copies.len() {
            let copy = &copies[at];
            if let Some(first) = copies[..at].iter().find(|other| given[other.index].is(&given[copy.index])) {
                let is_alike = first.size == copy.size && first.pointer.align >= copy.pointer.align;
                let is_buffer = !matches!(copy.original, Original::Cell(..));
                (is_alike && is_buffer && first.pointer.is_input && copy.pointer.is_input).then_some(())?;
                copies[at].same_as = Some(first.index);
            }
        }
        Some(())
    }

    /// None if the buffer is too short for what the library is told of it.
    fn size_to_copy(&self, copy: &Copied, words: &[u64], copies: &[Copied]) -> Option<usize> {
        let whole = copy.size;
        let Some(length) = &copy.pointer.length else {
            return (whole == 0 || whole >= copy.pointer.step).then_some(whole);
        };
        let count = match length.position.map(|position| (position, &self.parameters[position])) {
            None => 1,
            Some((position, Parameter::Number(_))) => words[position],
            Some((position, Parameter::Pointer(_))) => match copies.iter().find(|it| it.index == position)?.original {
                Original::Cell(_, bytes) => u64::from_le_bytes(bytes),
                _ => return None,
            },
        };
        let told = (count as usize).checked_mul(length.step).filter(|&told| told <= whole + length.slack)?;
        if length.is_exact { Some(told) } else { (whole == 0 || whole >= copy.pointer.step).then_some(whole) }
    }

    /// The address of a live pointer into this domain, of just the right type.
    fn reference(&self, pointer: &Pointer, value: &Bound<PyAny>) -> Option<u64> {
        let py = value.py();
        pointer.length.as_ref().is_none_or(|length| !length.is_exact).then_some(())?;
        let place = value.getattr(&self.names.place).ok()?.cast_into::<PyTuple>().ok()?;
        let [memory, address, target, _, owner] = place.as_slice() else { return None };
        let session = self.general.bind(py).getattr(&self.names.session).ok()?;
        let is_ours = memory.is(session.getattr(&self.names.memory).ok()?) && target.is(&pointer.target);
        let is_live = owner.is_none() || owner.getattr(&self.names.block).ok()?.is_truthy().ok()?;
        (is_ours && is_live).then(|| address.extract().ok())?
    }

    fn run(
        &self,
        py: Python,
        guest: &mut Guest,
        scratch: &mut Scratch,
        words: &mut [u64],
        copies: &mut [Copied],
    ) -> Result<Outcome, Error> {
        for copy in &*copies {
            if let Some(first) = copy.same_as {
                words[copy.index] = words[first];
                continue;
            }
            if copy.retained.is_none() {
                let reserve = || scratch.reserve(guest, copy.size + self.guard.len(), copy.pointer.align);
                words[copy.index] = gil::hold(py, reserve).0?;
            }
            let (address, memory) = (words[copy.index], guest.memory_mut());
            match copy.pointer.is_input {
                true => memory.write(address, &copy.original.bytes()[..copy.size])?,
                false => memory.fill(address, copy.size, 0)?,
            }
            memory.write(address + copy.size as u64, &self.guard)?;
        }
        let results = self.pace.run(py, || self.cross(guest, words))?;
        for copy in copies.iter_mut().filter(|copy| copy.pointer.is_output) {
            let (address, memory) = (words[copy.index], guest.memory());
            if memory.read(address + copy.size as u64)? != self.guard {
                return Ok(Outcome::Misused("refuse_overrun", copy.index));
            }
            match &mut copy.original {
                Original::Cell(_, bytes) => memory.read_into(address, &mut bytes[..copy.size])?,
                Original::Buffer(source) if source.is_writable() => source.fill_from(memory, address, copy.size)?,
                other if memory.view(address, copy.size)? == &other.bytes()[..copy.size] => {}
                _ => return Ok(Outcome::Misused("refuse_write", copy.index)),
            }
        }
        Ok(Outcome::Returned(results))
    }

    fn cross(&self, guest: &mut Guest, words: &[u64]) -> Result<Results, Error> {
        let (mut arguments, mut integers, mut stack) = (Arguments::default(), 0, Vec::new());
        for (parameter, &word) in self.parameters.iter().zip(words) {
            if parameter.is_float() {
                arguments.sse[arguments.sse_count as usize][0] = word;
                arguments.sse_count += 1;
            } else if let Some(register) = arguments.integer.get_mut(integers) {
                (*register, integers) = (word, integers + 1);
            } else {
                stack.extend(word.to_le_bytes());
            }
        }
        guest.call_with(self.function, &arguments, &stack, 0)
    }
}

impl Pointer {
    fn accepts(&self, (code, size): (u8, usize), is_writable: bool) -> bool {
        let is_element = self.formats.bytes().any(|each| each == code) && (self.is_any_size || size == self.step);
        is_element && (is_writable || !self.must_be_writable)
    }
}
