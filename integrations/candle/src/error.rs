//! The crate's error type.

use std::fmt;

/// The result of anything in this crate that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused. A refused operation has changed nothing.
///
/// It converts into candle's error, which keeps the message.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// paceline refused a setting, a name or a gradient.
    Paceline(paceline::Error),
    /// One of candle's operations failed.
    Candle(candle_core::Error),
    /// A tensor is not on the CPU, or holds floats other than f32, bf16 and f16.
    #[non_exhaustive]
    Unsupported {
        /// The tensor: `variable "fc.bias"`, say.
        what: String,
        /// Its type and device.
        found: String,
    },
    /// A gradient does not have its variable's shape, or a variable that of the store's tensor.
    #[non_exhaustive]
    Shape {
        /// The gradient or the variable.
        what: String,
        /// Its shape.
        shape: Vec<usize>,
        /// The shape that it should have.
        expected: Vec<usize>,
    },
    /// A gradient is finite, but the square of its norm is beyond an `f32`.
    #[non_exhaustive]
    Overflow {
        /// The gradient.
        what: String,
        /// Its L2 norm.
        norm: f64,
    },
    /// A `VarMap` has no variable of floats.
    #[non_exhaustive]
    NoVariables,
    /// A replica has no variable of this name.
    #[non_exhaustive]
    UnknownVariable {
        /// The name that was asked for.
        name: String,
    },
    /// An optimizer trains a variable that the `VarMap` for its checkpoint does not have.
    #[non_exhaustive]
    Unnamed {
        /// The variable, by its position and shape.
        what: String,
    },
    /// A checkpoint and an optimizer do not have the same variables, of the same sizes and types.
    #[non_exhaustive]
    OtherVariables {
        /// One that only one of them has, or that they have otherwise.
        name: String,
    },
    /// A `GradStore` has no gradient for any variable that the replica trains.
    #[non_exhaustive]
    NoGradients,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paceline(error) => error.fmt(f),
            Self::Candle(error) => error.fmt(f),
            Self::Unsupported { what, found } => {
                write!(f, "{what} is {found}, expected f32, bf16 or f16 on the CPU")
            }
            Self::Shape { what, shape, expected } => {
                write!(f, "{what} has the shape {shape:?}, expected {expected:?}")
            }
            Self::Overflow { what, norm } => {
                write!(f, "{what} has the norm {norm:.1e}, whose square overflows an f32")
            }
            Self::NoVariables => {
                f.write_str("the VarMap has no variable of floats: build the model on it first")
            }
            Self::UnknownVariable { name } => write!(f, "the replica has no variable {name:?}"),
            Self::Unnamed { what } => write!(f, "the optimizer's {what} is not in the VarMap"),
            Self::OtherVariables { name } => write!(
                f,
                "variable {name:?} is not in both the checkpoint and the optimizer with one size \
                 and type"
            ),
            Self::NoGradients => f.write_str(
                "the GradStore has no gradient for a trained variable of this replica: \
                 the loss must come from a model built on the replica's own VarMap",
            ),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // The wrapped errors show as themselves, so the next cause is theirs.
        match self {
            Self::Paceline(error) => error.source(),
            Self::Candle(error) => error.source(),
            _ => None,
        }
    }
}

impl From<paceline::Error> for Error {
    fn from(error: paceline::Error) -> Self {
        Self::Paceline(error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Candle(error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
