//! A length, or a condition, that a marshalling file gives as an expression.

use serde::Deserialize;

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
    #[serde(rename = "&")]
    And,
    #[serde(rename = "|")]
    Or,
    #[serde(rename = "<<")]
    ShiftLeft,
    #[serde(rename = "==")]
    Equals,
    #[serde(rename = "<")]
    IsLess,
    #[serde(rename = "min")]
    Least,
    #[serde(rename = "max")]
    Greatest,
    /// How far apart the two are.
    #[serde(rename = "distance")]
    Distance,
}

/// What starts a [`Length::Choice`] in JSON.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum If {
    #[serde(rename = "?")]
    If,
}

impl Operator {
    #[inline]
    pub fn apply(self, left: u64, right: u64) -> Option<u64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::ShiftLeft => left.checked_mul(1u64.checked_shl(right.try_into().ok()?)?),
            _ => self.apply_signed(left.into(), right.into())?.try_into().ok(),
        }
    }

    /// Arithmetic takes no negative operand, and the rest do.
    fn apply_signed(self, left: i128, right: i128) -> Option<i128> {
        match self {
            Self::And => Some(left & right),
            Self::Or => Some(left | right),
            Self::Equals => Some((left == right).into()),
            Self::IsLess => Some((left < right).into()),
            Self::Least => Some(left.min(right)),
            Self::Greatest => Some(left.max(right)),
            Self::Distance => left.abs_diff(right).try_into().ok(),
            _ => self.apply(left.try_into().ok()?, right.try_into().ok()?).map(i128::from),
        }
    }
}

/// A `Leaf` says where to find a number, in the terms of whoever makes the call.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(untagged)]
pub enum Length<Leaf> {
    Leaf(Leaf),
    Operation(Operator, Box<Self>, Box<Self>),
    /// A condition, the value if that is not zero, and the value otherwise.
    Choice(If, Box<Self>, Box<Self>, Box<Self>),
}

impl<Leaf> Length<Leaf> {
    /// Whether `holds` is true of any of its leaves.
    pub fn any(&self, holds: &impl Fn(&Leaf) -> bool) -> bool {
        match self {
            Self::Leaf(leaf) => holds(leaf),
            Self::Operation(_, left, right) => left.any(holds) || right.any(holds),
            Self::Choice(_, condition, yes, no) => [condition, yes, no].iter().any(|part| part.any(holds)),
        }
    }

    /// Gives `None` if an operand or a step is negative or needs over 64 bits, or divides by zero.
    pub fn evaluate<E>(&self, leaf: &mut impl FnMut(&Leaf) -> Result<i128, E>) -> Result<Option<u64>, E> {
        Ok(self.value(leaf)?.and_then(|value| value.try_into().ok()))
    }

    /// The same, but a value that is not the result of arithmetic may be negative.
    pub fn value<E>(&self, leaf: &mut impl FnMut(&Leaf) -> Result<i128, E>) -> Result<Option<i128>, E> {
        Ok(match self {
            Self::Leaf(each) => Some(leaf(each)?),
            Self::Operation(operator, left, right) => {
                let operands = left.value(leaf)?.zip(right.value(leaf)?);
                operands.and_then(|(left, right)| operator.apply_signed(left, right))
            }
            Self::Choice(_, condition, yes, no) => match condition.value(leaf)? {
                Some(0) => no.value(leaf)?,
                Some(_) => yes.value(leaf)?,
                None => None,
            },
        })
    }
}
