//! Refusing a size that a container would abort on.

use super::{Error, Result};

/// Asks the allocator whether it has `bytes`, before they go to a container that cannot fail.
pub(crate) fn require_memory(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    let granted = trial.try_reserve_exact(bytes);
    // Or the compiler would leave the request out.
    std::hint::black_box(&mut trial);
    granted.map_err(|_| Error::OutOfMemory { bytes })
}
