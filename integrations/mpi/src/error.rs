//! The crate's error type.

use std::fmt;

/// The result of anything in this crate that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. A refused step has changed no store, unless one rank alone ran out of
/// memory: see [`Step::commit`](crate::Step::commit).
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// This process cannot join the job.
    #[non_exhaustive]
    Init {
        /// Why not.
        message: String,
    },
    /// A rank could not make, send or receive the first store.
    #[non_exhaustive]
    Start {
        /// The lowest rank that failed.
        rank: usize,
        /// The error that it met.
        message: String,
    },
    /// A rank gave an argument outside its range.
    #[non_exhaustive]
    Argument {
        /// The lowest rank that did.
        rank: usize,
        /// The argument, as the API names it.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// What the argument accepts.
        expected: &'static str,
    },
    /// The gradients or assigned values of some ranks hold a NaN or an infinity.
    #[non_exhaustive]
    NonFinite {
        /// Those ranks, ascending.
        ranks: Vec<usize>,
        /// The store's refusal, which names a tensor.
        source: paceline::Error,
    },
    /// A rank has dropped its [`World`](crate::World), so no collective call can succeed.
    #[non_exhaustive]
    Left {
        /// The lowest rank that has.
        rank: usize,
    },
    /// Two ranks made different collective calls.
    #[non_exhaustive]
    OutOfStep {
        /// The two.
        ranks: [usize; 2],
        /// The call of each.
        calls: [&'static str; 2],
    },
    /// Two ranks' stores are no longer the same. Make new replicas, or end the job.
    #[non_exhaustive]
    Diverged {
        /// The two.
        ranks: [usize; 2],
        /// What differs.
        what: String,
    },
    /// The store refused something.
    Paceline(paceline::Error),
}

impl Error {
    pub(crate) fn argument(
        rank: usize,
        name: &'static str,
        value: impl fmt::Debug,
        expected: &'static str,
    ) -> Self {
        Self::Argument { rank, name, value: format!("{value:?}"), expected }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Init { message } => write!(f, "cannot join the MPI job: {message}"),
            Self::Start { rank, message } => write!(f, "rank {rank} cannot start: {message}"),
            Self::Argument { rank, name, value, expected } => {
                write!(f, "{name} is {value} on rank {rank}, expected {expected}")
            }
            Self::NonFinite { ranks, source } => write!(f, "{source}, from ranks {ranks:?}"),
            Self::Left { rank } => write!(f, "rank {rank} has left the job"),
            Self::OutOfStep { ranks: [a, b], calls: [first, second] } => {
                write!(f, "rank {a} called {first} while rank {b} called {second}")
            }
            Self::Diverged { ranks: [a, b], what } => {
                write!(f, "ranks {a} and {b} differ in their {what}")
            }
            Self::Paceline(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<paceline::Error> for Error {
    fn from(error: paceline::Error) -> Self {
        Self::Paceline(error)
    }
}
