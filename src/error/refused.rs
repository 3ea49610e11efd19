//! A refusal that hands back what it refused.

use std::fmt;

use super::Error;

/// A job, a message or a buffer that was not accepted, and why. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Refused<T> {
    /// What was given, unchanged.
    pub value: T,
    /// Why it was refused.
    pub error: Error,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}
