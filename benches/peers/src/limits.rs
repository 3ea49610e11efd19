//! What the hardware allows: the unavoidable part of some work, with all else left out.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use paceline::params::Gradients;

use crate::measure::repeat;
use crate::model::floats;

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

/// The traffic of a push that fits a cache: adds a gradient to weights and two moments, from
/// the buffers of one version into those of the next.
pub fn pass_to_copy(len: usize) -> impl FnMut(u64) -> f64 {
    let (gradient, [mut old, mut new]) = (floats(len), [[len; 3]; 2].map(|it| it.map(floats)));
    repeat(move || {
        let [w, m, v] = old.each_ref().map(Gradients::as_slice);
        let from = gradient.as_slice().iter().zip(w).zip(m).zip(v);
        let [w, m, v] = black_box(&mut new).each_mut().map(Gradients::as_mut_slice);
        let rows = from.zip(w.iter_mut().zip(m).zip(v));
        with_avx2(
            #[inline(always)]
            || {
                rows.for_each(|((((g, a), b), c), ((w, m), v))| {
                    (*w, *m, *v) = (a + g, b + g, c + g)
                })
            },
        );
        std::mem::swap(&mut old, &mut new);
    })
}

/// Two threads take turns at `work`, so that what it wrote last is always in the other's cache.
pub fn on_each_core(work: impl FnMut(u64) -> f64 + Send) -> impl FnMut(u64) -> f64 {
    let work = Mutex::new(work);
    move |count| {
        // Relaxed: the mutex orders the work.
        let next = AtomicU64::new(0);
        let take_turns = |first: u64| {
            let turn = |number| {
                while next.load(Relaxed) != number {
                    std::hint::spin_loop();
                }
                let seconds = work.lock().unwrap()(1);
                next.store(number + 1, Relaxed);
                seconds
            };
            (first..count).step_by(2).map(turn).sum::<f64>()
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| take_turns(1));
            take_turns(0) + other.join().unwrap()
        })
    }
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
