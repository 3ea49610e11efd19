//! The soak: everything that can come and go does so for minutes, and memory must stay flat.
//!
//! `SOAK_SECONDS=600 cargo test --features publish --test soak -- --ignored --nocapture`

#![cfg(target_os = "linux")]

mod churn;
mod memory;
mod run;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use churn::World;
use memory::Usage;

/// The first quarter of the readings is the warm-up.
const READINGS: u32 = 400;
/// A thread sleeps this many times as long as it has worked, so a soak can run beside other work.
const REST: u32 = 19;
/// Growth up to this is noise: what is in flight, and the pages that the allocator holds back.
const SLACK: Usage = Usage { heap: 64 << 10, resident: 1 << 20 };

/// Runs `round` over and over on each of two threads. Gives the rounds done and the readings.
fn soak(length: Duration, round: impl Fn(usize, u64) + Sync) -> (u64, Vec<Usage>) {
    let (over, mut readings) = (AtomicBool::new(false), Vec::with_capacity(READINGS as usize));
    let work = |thread| {
        let mut rounds = 0;
        while !over.load(Relaxed) {
            let began = Instant::now();
            (rounds..rounds + 20).for_each(|number| round(thread, number));
            rounds += 20;
            // Capped, since the time may have gone to other processes.
            thread::sleep(began.elapsed().min(Duration::from_millis(3)) * REST);
        }
        rounds
    };
    let rounds = thread::scope(|scope| {
        let threads = [0, 1].map(|thread| scope.spawn(move || work(thread)));
        while readings.len() < READINGS as usize && !threads.iter().any(|it| it.is_finished()) {
            thread::sleep(length / READINGS);
            readings.push(Usage::now());
        }
        over.store(true, Relaxed);
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    (rounds, readings)
}

/// The lowest reading of each quarter. A leak raises the floor, and what is in flight does not.
fn floors(readings: &[Usage]) -> Vec<Usage> {
    let floor = |quarter: &[Usage]| quarter.iter().copied().reduce(Usage::least).unwrap();
    readings.chunks(readings.len() / 4).map(floor).collect()
}

fn is_flat(floors: &[Usage]) -> bool {
    let (warm, last) = (floors[1], floors[3]);
    last.heap <= warm.heap + SLACK.heap && last.resident <= warm.resident + SLACK.resident
}

#[test]
#[ignore = "takes ten minutes"]
fn memory_stays_flat() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(600, |it| it.parse().expect("seconds"));
    let world = World::new();
    let (rounds, readings) = soak(Duration::from_secs(seconds), |at, it| world.round(at, it));
    let floors = floors(&readings);
    println!("{rounds} rounds in {seconds} s. The lowest bytes of each quarter: {floors:#?}");
    assert!(is_flat(&floors), "memory has grown since the warm-up");
}

/// It also keeps the churn itself working between soaks.
#[test]
fn a_leak_is_noticed() {
    let world = World::new();
    (0..200).for_each(|number| world.round(number as usize % 2, number / 2));
    drop(world);
    let leak = |_, _| std::mem::forget(std::hint::black_box(vec![1_u8; SLACK.heap / 16]));
    let paced = |thread, number| {
        leak(thread, number);
        thread::sleep(Duration::from_micros(10));
    };
    assert!(!is_flat(&floors(&soak(Duration::from_secs(1), paced).1)));
}
