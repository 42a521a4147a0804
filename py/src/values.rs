//! Python's integers and bytes, as registers.

use std::ops::RangeInclusive;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

/// 64 bits, from a signed or an unsigned integer.
#[derive(Clone, Copy)]
pub struct Word(pub u64);

impl FromPyObject<'_, '_> for Word {
    type Error = PyErr;

    fn extract(value: Borrowed<PyAny>) -> PyResult<Self> {
        let signed = value.extract::<i64>().map(|signed| signed as u64);
        signed.or_else(|_| value.extract::<u64>()).map(Self)
    }
}

/// Fills the first registers, and leaves the rest zero.
pub fn integers<const N: usize>(words: &[Word]) -> PyResult<[u64; N]> {
    if words.len() > N {
        return Err(PyValueError::new_err(format!("there are only {N} integer registers")));
    }
    Ok(std::array::from_fn(|index| words.get(index).map_or(0, |word| word.0)))
}

/// Fills registers from 16 bytes each, and counts those that it used.
pub fn vectors<const N: usize>(bytes: &[u8]) -> PyResult<([[u64; 2]; N], u64)> {
    let mut padded = [[[0; 8]; 2]; N];
    (padded.as_flattened_mut().as_flattened_mut().get_mut(..bytes.len()))
        .ok_or_else(|| PyValueError::new_err(format!("there are only {N} registers of 16 bytes")))?
        .copy_from_slice(bytes);
    let registers = padded.map(|halves| halves.map(u64::from_le_bytes));
    Ok((registers, bytes.len().div_ceil(16) as u64))
}

pub fn vector_bytes(registers: &[[u64; 2]]) -> Vec<u8> {
    registers.as_flattened().iter().flat_map(|half| half.to_le_bytes()).collect()
}

/// A C integer type, as a register holds it.
#[derive(Clone, Copy)]
pub enum Integer {
    Signed(u32),
    Unsigned(u32),
    Bool,
}

impl Integer {
    pub fn parse(name: &str) -> PyResult<Self> {
        let bits = |digits: &str| digits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits));
        let found = match name.split_at_checked(1) {
            _ if name == "bool" => Some(Self::Bool),
            Some(("i", digits)) => bits(digits).map(Self::Signed),
            Some(("u", digits)) => bits(digits).map(Self::Unsigned),
            _ => None,
        };
        found.ok_or_else(|| PyValueError::new_err(format!("{name:?} is not i8 to i64, u8 to u64, or bool")))
    }

    pub fn size(self) -> usize {
        match self {
            Self::Signed(bits) | Self::Unsigned(bits) => bits as usize / 8,
            Self::Bool => 1,
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Signed(bits) | Self::Unsigned(bits) => bits,
            Self::Bool => 1,
        }
    }

    /// Only as much of the word counts as the type has.
    #[inline]
    pub fn value(self, word: u64) -> i128 {
        match self {
            Self::Signed(bits) => ((word << (64 - bits)) as i64 >> (64 - bits)).into(),
            Self::Unsigned(bits) => (word << (64 - bits) >> (64 - bits)).into(),
            Self::Bool => (word as u8 != 0).into(),
        }
    }

    #[inline]
    pub fn to_python(self, py: Python<'_>, word: u64) -> Bound<'_, PyAny> {
        match self {
            Self::Signed(_) => PyInt::new(py, self.value(word) as i64).into_any(),
            Self::Unsigned(_) => PyInt::new(py, self.value(word) as u64).into_any(),
            Self::Bool => PyBool::new(py, self.value(word) != 0).to_owned().into_any(),
        }
    }

    #[inline]
    pub fn range(self) -> RangeInclusive<i128> {
        match self {
            Self::Signed(bits) => -(1 << (bits - 1))..=(1 << (bits - 1)) - 1,
            Self::Unsigned(bits) => 0..=(1 << bits) - 1,
            Self::Bool => 0..=1,
        }
    }
}
