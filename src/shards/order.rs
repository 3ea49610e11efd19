//! A seeded permutation that takes no memory.
//!
//! A Feistel network permutes the numbers below a power of two. Applying it again until the result
//! is in range, which takes under two tries on average, permutes any smaller range.
//!
//! Saved progress depends on every bit of this file's results, so they must never change.

/// A network over fewer bits than this mixes too little.
const LEAST_BITS: u32 = 8;
const ROUNDS: u64 = 3;

/// Hashes `value` into `state`, with the finaliser of SplitMix64.
#[inline]
pub(super) fn mix(state: u64, value: u64) -> u64 {
    let mut word = state ^ value.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    word = (word ^ word >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ word >> 31
}

/// A permutation of `0..len`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Permutation {
    len: u64,
    key: u64,
    low_bits: u32,
    high_bits: u32,
}

impl Permutation {
    pub(super) fn new(len: u64, key: u64) -> Self {
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(LEAST_BITS);
        Self { len, key, low_bits: bits / 2, high_bits: bits - bits / 2 }
    }

    /// The number at `position`, which is below the length.
    #[inline]
    pub(super) fn at(&self, position: u64) -> u64 {
        let (low_mask, high_mask) = ((1 << self.low_bits) - 1, (1 << self.high_bits) - 1);
        let (mut low, mut high) = (position & low_mask, position >> self.low_bits);
        loop {
            for round in 0..ROUNDS {
                high ^= mix(self.key, (2 * round) << 32 | low) & high_mask;
                low ^= mix(self.key, (2 * round + 1) << 32 | high) & low_mask;
            }
            let number = high << self.low_bits | low;
            if number < self.len {
                return number;
            }
        }
    }
}
