//! Copying a large tensor into shared memory, past the cache.
//!
//! That saves reading the lines that are about to be overwritten, and leaves the cache to the
//! store.

#![allow(unsafe_code)]

use crate::simd::{Isa, Kernel, Lanes, MAX_LANES, StreamFence, dispatch};

/// Smaller tensors stay in the cache, where a follower will find them.
const STREAM_FROM: usize = 256 << 10;

/// As `copy_from_slice`. `to` starts on a cache line.
pub(super) fn copy(from: &[f32], to: &mut [f32]) {
    let whole = if from.len() < STREAM_FROM { 0 } else { from.len() / MAX_LANES * MAX_LANES };
    to[whole..].copy_from_slice(&from[whole..]);
    if whole > 0 {
        dispatch(Stream(&from[..whole], &mut to[..whole]));
    }
}

struct Stream<'a>(&'a [f32], &'a mut [f32]);

impl Kernel for Stream<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let (Self(from, to), _fence) = (self, StreamFence);
        // A load waits for a recent store to the same offset in a page, so go the way that has
        // none.
        let backwards = to.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) % 4096 < 1024;
        let vectors = from.chunks_exact(I::LANES).zip(to.chunks_exact_mut(I::LANES));
        if backwards {
            for (from, to) in vectors.rev() {
                // SAFETY: each value is written once, and the fence is dropped before `to` is free.
                unsafe { isa.load(from).stream(to) };
            }
        } else {
            for (from, to) in vectors {
                // SAFETY: as above.
                unsafe { isa.load(from).stream(to) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Buffer;

    #[test]
    fn a_copy_is_exact_in_both_directions_and_with_a_tail() {
        let from: Vec<f32> = (0..STREAM_FROM + 2000).map(|it| it as f32).collect();
        let mut to = Buffer::zeroed(STREAM_FROM + 5).unwrap();
        for start in (0..1024).step_by(127) {
            let from = &from[start..][..to.len()];
            copy(from, &mut to);
            assert!(from == &to[..]);
        }
    }
}
