//! Contenders that are several threads.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

/// The cores of this machine.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// 1, 2, 4 and so on, up to the number of cores and at least to 2.
pub fn thread_counts() -> Vec<usize> {
    let most = cores().max(2);
    let powers = std::iter::successors(Some(1), |count| Some(count * 2));
    powers.take_while(|&count| count < most).chain([most]).collect()
}

/// A contender in which the `members` share the operations, each on a thread of its own.
pub fn team(mut members: Vec<impl FnMut() + Send>) -> impl FnMut(u64) -> f64 {
    move |count| {
        // Enough for every member to have some. They are dealt in batches, so that the counter
        // costs little. Relaxed: it only deals out work.
        let (total, dealt) = ((2 * count).max(4 * members.len() as u64), &AtomicU64::new(0));
        let (batch, start) = ((count / 256).clamp(1, 256), &Barrier::new(members.len()));
        let spans = thread::scope(|scope| {
            let threads = Vec::from_iter(members.iter_mut().map(|member| {
                scope.spawn(move || {
                    start.wait();
                    let began = Instant::now();
                    while let left @ 1.. = total.saturating_sub(dealt.fetch_add(batch, Relaxed)) {
                        (0..left.min(batch)).for_each(|_| member());
                    }
                    (began, Instant::now())
                })
            }));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let (began, ended) = (spans.iter().map(|it| it.0).min(), spans.iter().map(|it| it.1).max());
        (ended.unwrap() - began.unwrap()).as_secs_f64() * count as f64 / total as f64
    }
}
