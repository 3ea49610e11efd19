//! Settings and samples as lists of numbered fields, so that new ones need no new function.

use std::time::Duration;

use crate::status::{Failure, Result};

/// Names a setting or a measurement. No two have the same number.
pub type PacelineKey = i32;

/// One entry in a list of settings or measurements. What a list leaves out keeps its default, and
/// a key that the function does not take is an error. Counts are whole numbers up to 2^53.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PacelineField {
    /// What the value is.
    pub key: PacelineKey,
    /// The value.
    pub value: f64,
}

/// Applies each field of a list in turn.
#[inline(always)]
pub(crate) fn fold<T>(
    mut value: T,
    fields: &[PacelineField],
    mut apply: impl FnMut(T, PacelineField) -> Result<T>,
) -> Result<T> {
    // Not `try_fold`, which stays out of line and copies `value` through memory.
    for &field in fields {
        value = apply(value, field)?;
    }
    Ok(value)
}

#[cold]
pub(crate) fn unknown(key: PacelineKey, owner: &str) -> Failure {
    Failure::argument("key", key, &format!("one of {owner}"))
}

impl PacelineField {
    #[inline]
    pub(crate) fn whole<N: TryFrom<u64>>(self, name: &str) -> Result<N> {
        let number = self.value as i64;
        let exact = number as f64 == self.value && (0..=1 << 53).contains(&number);
        let number = N::try_from(number as u64).ok().filter(|_| exact);
        number.ok_or_else(|| Failure::argument(name, self.value, "a whole number in its range"))
    }

    pub(crate) fn flag(self, name: &str) -> Result<bool> {
        match self.value {
            0.0 => Ok(false),
            1.0 => Ok(true),
            value => Err(Failure::argument(name, value, "0 or 1")),
        }
    }

    /// To the nearest nanosecond.
    #[inline]
    pub(crate) fn seconds(self, name: &str) -> Result<Duration> {
        if !(0.0..=9e9).contains(&self.value) {
            return Err(Failure::argument(name, self.value, "from 0 to 9e9"));
        }
        Ok(Duration::from_nanos((self.value * 1e9 + 0.5) as i64 as u64))
    }
}
