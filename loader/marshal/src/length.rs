//! A length that a marshalling file gives as an expression.

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum Operator {
    #[serde(rename = "+")]
    Add,
    #[serde(rename = "-")]
    Subtract,
    #[serde(rename = "*")]
    Multiply,
    /// Rounds down.
    #[serde(rename = "/")]
    Divide,
}

impl Operator {
    /// From its sign: `+`, `-`, `*` or `/`.
    pub fn parse(sign: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<Error>::new(sign)).ok()
    }

    #[inline]
    pub fn apply(self, left: u64, right: u64) -> Option<u64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
        }
    }
}

/// A `Leaf` says where to find a number, in the terms of whoever makes the call.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(untagged)]
pub enum Length<Leaf> {
    Leaf(Leaf),
    Operation(Operator, Box<Self>, Box<Self>),
}

impl<Leaf> Length<Leaf> {
    /// Whether `holds` is true of any of its leaves.
    pub fn any(&self, holds: &impl Fn(&Leaf) -> bool) -> bool {
        match self {
            Self::Leaf(leaf) => holds(leaf),
            Self::Operation(_, left, right) => left.any(holds) || right.any(holds),
        }
    }

    /// Gives `None` if an operand or a step is negative or needs over 64 bits, or divides by zero.
    pub fn evaluate<E>(&self, leaf: &mut impl FnMut(&Leaf) -> Result<i128, E>) -> Result<Option<u64>, E> {
        Ok(match self {
            Self::Leaf(each) => u64::try_from(leaf(each)?).ok(),
            Self::Operation(operator, left, right) => {
                let operands = left.evaluate(leaf)?.zip(right.evaluate(leaf)?);
                operands.and_then(|(left, right)| operator.apply(left, right))
            }
        })
    }
}
