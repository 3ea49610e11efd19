//! Barrier rounds against changes of membership. A lost wake-up shows as a deadlock.

use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::thread;
use paceline_loom::collective::{Barriers, Seat};

use crate::model;

/// Seats that have all heard of the names, so that the race under test is the only one.
fn seats<const N: usize>(names: &[&str]) -> (Barriers, [Seat; N]) {
    let barriers = Barriers::new();
    let mut first = barriers.join(0).unwrap();
    names.iter().for_each(|name| assert!(first.wait(name, Duration::MAX).is_ok()));
    let mut first = Some(first);
    let seat = |rank| first.take().unwrap_or_else(|| barriers.join(rank).unwrap());
    let seats = std::array::from_fn(seat);
    (barriers, seats)
}

/// The ranks that took part and the number that had gone, unless the wait failed.
fn pass(seat: &mut Seat, name: &str) -> Option<(Vec<usize>, usize)> {
    seat.wait(name, Duration::MAX)
        .ok()
        .map(|round| (round.ranks().to_vec(), round.departures().len()))
}

/// Runs `work` on another thread, which then hands the seat back.
fn spawn<R: 'static>(
    mut seat: Seat,
    work: impl FnOnce(&mut Seat) -> R + 'static,
) -> thread::JoinHandle<(R, Seat)> {
    thread::spawn(move || (work(&mut seat), seat))
}

#[test]
fn reuse_against_a_slow_waker() {
    model(2, || {
        let (_, [mut a, b]) = seats(&["x"]);
        let written = Arc::new([(); 2].map(|()| AtomicUsize::new(0)));
        let work = move |seat: &mut Seat| {
            for round in 1..=2 {
                written[seat.rank()].store(round, Relaxed);
                assert_eq!(pass(seat, "x"), Some((vec![0, 1], 0)));
                assert!(written[1 - seat.rank()].load(Relaxed) >= round);
            }
        };
        let other = spawn(b, work.clone());
        work(&mut a);
        drop(other.join().unwrap());
    });
}

#[test]
fn a_new_name_from_both_at_once() {
    model(2, || {
        let (_, [mut a, b]) = seats(&[]);
        let other = spawn(b, |seat| pass(seat, "x"));
        assert_eq!(pass(&mut a, "x"), Some((vec![0, 1], 0)));
        assert_eq!(other.join().unwrap().0, Some((vec![0, 1], 0)));
    });
}

#[test]
fn eviction_against_arrival() {
    model(2, || {
        let (barriers, seats) = seats::<2>(&["x"]);
        let waiters = seats.map(|seat| spawn(seat, |seat| pass(seat, "x")));
        barriers.evict(1).unwrap();
        let [(ours, mut a), (theirs, _b)] = waiters.map(|waiter| waiter.join().unwrap());
        let next = pass(&mut a, "x");
        if theirs.is_some() {
            assert_eq!(
                [ours, theirs, next],
                [Some((vec![0, 1], 0)), Some((vec![0, 1], 0)), Some((vec![0], 1))]
            );
        } else {
            assert_eq!([ours, next], [Some((vec![0], 1)), Some((vec![0], 0))]);
        }
    });
}

#[test]
fn join_against_release() {
    model(1, || {
        let (barriers, [mut a, b]) = seats(&["x"]);
        let other = spawn(b, |seat| pass(seat, "x").unwrap().0);
        // The newcomer never arrives, so a round that the join overtook passes when it leaves.
        let visitor = thread::spawn(move || drop(barriers.join(2).unwrap()));
        assert_eq!(pass(&mut a, "x").unwrap().0, [0, 1]);
        assert_eq!(other.join().unwrap().0, [0, 1]);
        visitor.join().unwrap();
    });
}

#[test]
fn a_newcomer_arriving_against_release() {
    model(2, || {
        let (barriers, [a]) = seats(&["x"]);
        // It leaves after its round, which frees a newcomer that came too late for that.
        let first = thread::spawn(move || pass(&mut { a }, "x").unwrap().0);
        let newcomer = pass(&mut barriers.join(1).unwrap(), "x").unwrap().0;
        let both = [first.join().unwrap(), newcomer];
        assert!(both == [[0, 1]; 2] || both == [[0], [1]]);
    });
}

#[test]
fn two_departures_against_a_waiter_going_to_sleep() {
    model(2, || {
        let (_, [mut a, b, c]) = seats(&["x"]);
        let leavers = [b, c].map(|seat| thread::spawn(move || drop(seat)));
        assert_eq!(pass(&mut a, "x"), Some((vec![0], 2)));
        leavers.into_iter().for_each(|leaver| leaver.join().unwrap());
    });
}

#[test]
fn timeout_against_the_last_arrival() {
    model(3, || {
        let (_, [mut a, b]) = seats(&["x"]);
        let hasty = |seat: &mut Seat| seat.wait("x", Duration::ZERO).is_ok();
        let other = spawn(b, hasty);
        assert_eq!(hasty(&mut a), other.join().unwrap().0);
    });
}

#[test]
fn withdrawal_against_a_waiter_at_another_name() {
    model(2, || {
        let (_, [mut a, b]) = seats(&["x", "y"]);
        let other = spawn(b, |seat| pass(seat, "y"));
        assert!(a.wait("x", Duration::ZERO).is_err());
        assert_eq!(pass(&mut a, "y"), Some((vec![0, 1], 0)));
        drop(other.join().unwrap());
    });
}
