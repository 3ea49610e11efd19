//! Timing on a noisy machine: contenders take turns, and each reports its median.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

/// Turns that each contender gets.
const ROUNDS: usize = 11;
/// The least that a turn lasts, in seconds.
const TURN: f64 = 0.04;

/// Does its work a given number of times, and returns the seconds that took.
pub type Contender<'a> = &'a mut dyn FnMut(u64) -> f64;

/// Makes a contender of one operation.
pub fn repeat<T>(mut operation: impl FnMut() -> T) -> impl FnMut(u64) -> f64 {
    move |count| seconds(|| (0..count).for_each(|_| drop(black_box(operation()))))
}

/// The seconds that `work` takes, once.
pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Each contender's median seconds an operation, over interleaved turns.
pub fn race<const N: usize>(mut contenders: [Contender<'_>; N]) -> [f64; N] {
    let counts = contenders.each_mut().map(|contender| {
        // The first call pays for page faults and lazy set-up.
        contender(2);
        let mut count = 2;
        while contender(count) < TURN {
            count *= 2;
        }
        count
    });
    let mut times = [(); N].map(|()| Vec::with_capacity(ROUNDS));
    for _ in 0..ROUNDS {
        for ((contender, times), count) in contenders.iter_mut().zip(&mut times).zip(counts) {
            times.push(contender(count) / count as f64);
        }
    }
    times.map(|mut times| quantile(&mut times, 0.5))
}

/// The `q` quantile of `samples`, by nearest rank.
pub fn quantile(samples: &mut [f64], q: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * q).ceil() as usize).clamp(1, samples.len()) - 1]
}

/// Runs `foreground` while another thread repeats `background`.
pub fn beside<T>(mut background: impl FnMut() + Send, foreground: impl FnOnce() -> T) -> T {
    /// Stops the other thread also when `foreground` panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    // Relaxed: the flag publishes nothing.
    let stop = AtomicBool::new(false);
    let started = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            started.wait();
            while !stop.load(Ordering::Relaxed) {
                background();
            }
        });
        let _stop = Stop(&stop);
        started.wait();
        foreground()
    })
}
