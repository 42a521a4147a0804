//! A C type, as far as native code knows it.

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyFloat, PyType};
use pyo3::{PyTraverseError, PyVisit};

use crate::buffer::Source;
use crate::cell::GilCell;
use crate::values::Integer;
use crate::{builtin, gil};

const MOST_VERDICTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Number {
    Integer(Integer),
    Float,
    Double,
}

pub enum Kind {
    Void,
    Number(Number),
    /// With its target, and whether that is const.
    Pointer(Py<CType>, bool),
    /// With its element, and how many there are if that is known.
    Array(Py<CType>, Option<u64>),
    Record,
    /// The subclass has its `load` and `store`.
    Other,
}

/// A kind of value that the subclass has let a pointer to this type stand for.
enum Verdict {
    Pointer(Py<CType>),
    Buffer { class: Py<PyType>, format: Vec<u8>, item_size: usize },
}

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct CType {
    pub kind: Kind,
    pub size: u64,
    pub align: usize,
    /// Whether `bytes` and `str` can stand for an array of it.
    pub takes_text: bool,
    /// Of a pointer to it.
    pub class: GilCell<Option<Py<PyType>>>,
    verdicts: GilCell<Vec<Verdict>>,
}

#[pymethods]
impl CType {
    #[new]
    fn new(
        kind: PyBackedStr,
        layout: (u64, usize),
        inner: Option<(Py<CType>, u64)>,
        class: Py<PyType>,
    ) -> PyResult<Self> {
        let (size, align) = layout;
        let kind = match (&*kind, inner) {
            ("void", _) => Kind::Void,
            ("f32", _) => Kind::Number(Number::Float),
            ("f64", _) => Kind::Number(Number::Double),
            ("pointer", Some((target, is_const))) => Kind::Pointer(target, is_const != 0),
            ("array", Some((element, count))) => Kind::Array(element, Some(count).filter(|&count| count != 0)),
            ("record", _) => Kind::Record,
            ("other", _) => Kind::Other,
            (name, _) => Kind::Number(Number::Integer(Integer::parse(name)?)),
        };
        let takes_text =
            matches!(kind, Kind::Void | Kind::Number(Number::Integer(Integer::Signed(8) | Integer::Unsigned(8))));
        let (align, class) = (align.max(1).next_power_of_two(), GilCell::new(Some(class)));
        Ok(Self { kind, size, align, takes_text, class, verdicts: GilCell::default() })
    }

    fn set_class(&self, py: Python, class: Py<PyType>) {
        self.class.replace(py, Some(class));
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        if let Kind::Pointer(inner, _) | Kind::Array(inner, _) = &self.kind {
            visit.call(inner)?;
        }
        self.class.visit(&visit)?;
        self.verdicts.traverse(&visit, |verdicts| {
            verdicts.iter().try_for_each(|verdict| match verdict {
                Verdict::Pointer(ctype) => visit.call(ctype),
                Verdict::Buffer { class, .. } => visit.call(class),
            })
        })
    }

    fn __clear__(&self) {
        Python::attach(|py| (self.class.replace(py, None), self.verdicts.replace(py, Vec::new())));
    }
}

impl CType {
    /// The size of one element behind a pointer. A pointer to void counts in bytes.
    #[inline]
    pub fn step(&self) -> u64 {
        if matches!(self.kind, Kind::Void) { 1 } else { self.size }
    }

    fn remember(&self, py: Python, verdict: Verdict) {
        let mut verdicts = self.verdicts.get_mut(py);
        verdicts.push(verdict);
        let _oldest = (verdicts.len() > MOST_VERDICTS).then(|| verdicts.remove(0));
        drop(verdicts);
    }

    pub fn knows_buffer(&self, object: &Bound<PyAny>, source: &Source) -> bool {
        self.verdicts.get(object.py()).iter().any(|verdict| {
            matches!(verdict, Verdict::Buffer { class, format, item_size }
                if class.as_ptr() == object.get_type_ptr().cast() && (&format[..], *item_size) == source.format())
        })
    }

    pub fn learn_buffer(&self, object: &Bound<PyAny>, source: &Source) {
        let (format, item_size) = source.format();
        self.remember(
            object.py(),
            Verdict::Buffer { class: object.get_type().unbind(), format: format.into(), item_size },
        );
    }

    /// Fails unless a pointer to `given` can stand for a pointer to `target`.
    #[inline]
    pub fn check_pointer(target: &Bound<Self>, given: &Py<Self>) -> PyResult<()> {
        let is_given = |verdict: &Verdict| matches!(verdict, Verdict::Pointer(known) if known.is(given));
        if !(given.is(target) || target.get().verdicts.get(target.py()).iter().any(is_given)) {
            gil::call_method(target, "check_pointer", (given,))?;
            target.get().remember(target.py(), Verdict::Pointer(given.clone_ref(target.py())));
        }
        Ok(())
    }
}

impl Number {
    /// Only as much of the word counts as the type has.
    #[inline]
    pub fn to_python(self, py: Python<'_>, word: u64) -> Bound<'_, PyAny> {
        match self {
            Self::Integer(integer) => integer.to_python(py, word),
            Self::Float => PyFloat::new(py, f32::from_bits(word as u32).into()).into_any(),
            Self::Double => PyFloat::new(py, f64::from_bits(word)).into_any(),
        }
    }

    /// A narrow integer is extended, which Clang's code counts on.
    #[inline(always)]
    pub fn word(self, ctype: &Bound<CType>, value: &Bound<PyAny>) -> PyResult<u64> {
        self.plain_word(ctype, value).or_else(|error| match error.is_instance_of::<PyTypeError>(value.py()) {
            true => self.plain_word(ctype, &gil::call_method(ctype, "adapt_number", (value,))?),
            false => Err(error),
        })
    }

    #[inline(always)]
    fn plain_word(self, ctype: &Bound<CType>, value: &Bound<PyAny>) -> PyResult<u64> {
        match self {
            Self::Integer(integer) => fitting(ctype, value, integer).map(|number| number as u64),
            Self::Double => value.extract().map(f64::to_bits),
            Self::Float => match value.extract::<f64>()? {
                wide if (wide as f32).is_finite() == wide.is_finite() => Ok((wide as f32).to_bits().into()),
                wide => Err(PyOverflowError::new_err(format!("{wide:e} does not fit a float"))),
            },
        }
    }
}

/// `integer` may be narrower than the type, for a bit-field.
#[inline(always)]
pub fn fitting(ctype: &Bound<CType>, value: &Bound<PyAny>, integer: Integer) -> PyResult<i128> {
    let number = builtin::integer(value)?;
    if integer.range().contains(&number) {
        return Ok(number);
    }
    let (bits, (least, most)) = (integer.bits(), integer.range().into_inner());
    let name = ctype.getattr("name")?;
    Err(PyOverflowError::new_err(format!(
        "{number} does not fit {bits} bits of {name}, which go from {least} to {most}"
    )))
}
