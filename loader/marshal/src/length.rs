//! A length that a marshalling file gives as an expression.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    /// Rounds down.
    Divide,
}

impl Operator {
    /// From its sign: `+`, `-`, `*` or `/`.
    pub fn parse(sign: &str) -> Option<Self> {
        match sign {
            "+" => Some(Self::Add),
            "-" => Some(Self::Subtract),
            "*" => Some(Self::Multiply),
            "/" => Some(Self::Divide),
            _ => None,
        }
    }

    fn apply(self, left: u64, right: u64) -> Option<u64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
        }
    }
}

/// A `Leaf` says where to find a number, in the terms of whoever makes the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Length<Leaf> {
    Leaf(Leaf),
    Operation(Operator, Box<Self>, Box<Self>),
}

impl<Leaf> Length<Leaf> {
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
