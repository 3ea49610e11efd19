//! Two threads share a structure. One is frozen again and again, and each time the other must get
//! through all of its own operations.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::freezer::Freezer;

/// The number that the frozen thread gets. The other gets 1.
pub const FROZEN: usize = 0;

/// A test goes on until it has had this long, and at least so many freezes and rounds.
const LENGTH: Duration = Duration::from_millis(1500);
const FREEZES: u64 = 200;
const ROUNDS: u64 = 20;
/// Far above any wait that the guarantees allow, also on a busy machine.
const PATIENCE: Duration = Duration::from_secs(20);

/// `rounds(thread)` gives one thread's round of operations. The frozen thread repeats its round for
/// as long as it runs, and the other does its own once in each freeze.
pub fn never_held_up<R: FnMut()>(rounds: impl Fn(usize) -> R + Sync) {
    let length = std::env::var("FROZEN_SECONDS").map(|it| it.parse().expect("seconds"));
    let length = length.map_or(LENGTH, Duration::from_secs_f64);
    assert!(!is_held_up(length, PATIENCE, rounds), "a round waited for the frozen thread");
}

fn is_held_up<R: FnMut()>(
    length: Duration,
    patience: Duration,
    rounds: impl Fn(usize) -> R + Sync,
) -> bool {
    let (freezer, over, done) = (Freezer::new(patience), AtomicBool::new(false), AtomicU64::new(0));
    let (ready, warm) = mpsc::channel();
    let mut ours = rounds(1);
    let (over, done, rounds) = (&over, &done, &rounds);
    thread::scope(|scope| {
        let victim = scope.spawn(move || {
            let mut round = rounds(FROZEN);
            // A thread's first use of a thread-local calls the C library's allocator directly.
            round();
            freezer.adopt();
            ready.send(()).unwrap();
            while !over.load(SeqCst) {
                round();
                done.fetch_add(1, SeqCst);
            }
        });
        let held_up = catch_unwind(AssertUnwindSafe(|| {
            warm.recv().unwrap();
            let (began, mut freezes, mut random) = (Instant::now(), 0, fastrand::Rng::with_seed(1));
            while began.elapsed() < length || freezes < FREEZES || done.load(SeqCst) < ROUNDS {
                thread::sleep(Duration::from_nanos(random.u64(..100_000)));
                assert!(!victim.is_finished(), "the frozen thread has panicked");
                if !freezer.while_frozen(&mut ours) {
                    return true;
                }
                freezes += 1;
            }
            println!("{freezes} freezes in {} rounds", done.load(SeqCst));
            false
        }));
        over.store(true, SeqCst);
        held_up.unwrap_or_else(|panic| resume_unwind(panic))
    })
}

#[test]
fn a_mutex_is_caught_although_it_is_held_for_a_small_part_of_the_time() {
    let count = Mutex::new(0_u64);
    let round = || {
        (0..1000).for_each(|step| _ = black_box(step));
        *count.lock().unwrap() += 1;
    };
    assert!(is_held_up(Duration::from_secs(60), Duration::from_secs(2), |_| &round));
}

/// Large blocks are freed under the lock of the arena that they came from.
#[test]
fn the_locks_of_the_allocator_are_left_out() {
    let handed = crossbeam::atomic::AtomicCell::new(None);
    let round = || drop(handed.swap(Some(Box::new([0_u8; 4096]))));
    never_held_up(|_| &round);
}
