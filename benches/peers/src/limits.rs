//! What the hardware allows: the unavoidable part of some work, with all else left out.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use arc_swap::ArcSwap;
use paceline::clock::Clock;

use crate::measure::repeat;

/// Runs `work`, which must be inlined, compiled for AVX2 if the CPU has it.
#[inline(always)]
pub fn with_avx2(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn run(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the CPU has AVX2, as just checked.
        return unsafe { run(work) };
    }
    work();
}

/// A square root and a division for each of `len` values, within the nearest cache.
pub fn divider(len: usize) -> impl FnMut(u64) -> f64 {
    let mut values = [1.5_f32; 2048];
    repeat(move || {
        for _ in 0..len / values.len() {
            let values = black_box(&mut values);
            with_avx2(
                #[inline(always)]
                || values.iter_mut().for_each(|value| *value = 2.0 / value.sqrt()),
            );
        }
    })
}

/// A `memcpy` that reads and writes `bytes` in all, back and forth between two buffers.
pub fn copy(bytes: usize) -> impl FnMut(u64) -> f64 {
    let (mut from, mut to) = (vec![1_u8; bytes / 2], vec![2_u8; bytes / 2]);
    repeat(move || {
        black_box(&mut to).copy_from_slice(&from);
        std::mem::swap(&mut from, &mut to);
    })
}

/// Adds up `len` atomic floats from the nearest cache, four rows of 64 at a time.
pub fn atomic_loads(len: usize) -> impl FnMut(u64) -> f64 {
    let rows = [(); 4].map(|()| [(); 64].map(|()| AtomicU32::new(0)));
    let mut sums = [0.0; 64];
    repeat(move || {
        for _ in 0..len / 256 {
            let rows = black_box(&rows);
            for (at, sum) in black_box(&mut sums).iter_mut().enumerate() {
                // Relaxed: nothing writes them.
                *sum =
                    rows.iter().fold(*sum, |sum, row| sum + f32::from_bits(row[at].load(Relaxed)));
            }
        }
    })
}

#[derive(Default)]
#[repr(align(64))]
struct Line([AtomicU64; 2]);

/// The memory accesses of a heartbeat: a random handle of a node's size, then two
/// compare-and-swaps on the cache line that it names. If `chained`, each waits for the last, so
/// that their cache misses cannot overlap.
pub fn heartbeat(nodes: usize, chained: bool) -> impl FnMut(u64) -> f64 {
    const WORDS: usize = size_of::<paceline::cluster::Node>() / size_of::<usize>();
    let handles = Vec::from_iter((0..nodes).map(|node| [node; WORDS]));
    let lines = Vec::from_iter((0..nodes).map(|_| Line::default()));
    let (mut random, mut zero) = (fastrand::Rng::with_seed(0), 0);
    repeat(move || {
        for word in &lines[handles[random.usize(..nodes) + zero][0]].0 {
            // Relaxed: as in a heartbeat.
            let (Ok(old) | Err(old)) = word.fetch_update(Relaxed, Relaxed, |old| Some(old + 1));
            if black_box(chained) {
                zero = black_box(old >> 63) as usize;
            }
        }
    })
}

/// The steps that placing and releasing need without a lock, with no checks and no statistics: read
/// the time and the list of devices, find the least loaded, reserve it, hold it against removal,
/// release it, and fence for those who wait. The orderings are those of the real placement.
pub fn placement(devices: usize) -> impl FnMut(u64) -> f64 {
    let list = ArcSwap::from_pointee(Vec::from_iter((0..devices).map(|_| Arc::<Line>::default())));
    let clock = Clock::system();
    repeat(move || {
        let now = clock.now();
        let device = list.load().iter().min_by_key(|it| it.0[0].load(Relaxed))?.clone();
        let _ = device.0[0].fetch_update(Acquire, Relaxed, |jobs| Some(jobs + 1));
        let _ = black_box(&device).0[0].fetch_update(AcqRel, Acquire, |jobs| Some(jobs - 1));
        fence(SeqCst);
        Some(now)
    })
}
