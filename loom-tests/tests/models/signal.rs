//! Waiting and waking. loom never times a wait out, so a lost wake-up shows as a deadlock.

use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use loom::thread;
use paceline_loom::sync::{Deadline, Signal};

use crate::model;

#[test]
fn notify_against_two_waiters_going_to_sleep() {
    model(2, || {
        let shared = Arc::new((Signal::new(), AtomicBool::new(false)));
        let waiters = [(); 2].map(|()| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                let (signal, ready) = &*shared;
                signal.wait(Deadline::NEVER, || ready.load(Relaxed).then_some(7))
            })
        });
        shared.1.store(true, Relaxed);
        shared.0.notify();
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap(), Some(7));
        }
    });
}
