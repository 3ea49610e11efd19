use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use paceline::collective::{Barriers, CollectiveError, Exit, Seat};

use crate::{BRIEF, cause, each, exits, missing, panic_holding, refused_setting, until};

const HANG: Duration = Duration::from_secs(30);

fn seats<const N: usize>() -> (Barriers, [Seat; N]) {
    let barriers = Barriers::new();
    let seats = std::array::from_fn(|rank| barriers.join(rank).unwrap());
    (barriers, seats)
}

/// Who took part, and who had gone.
fn pass(seat: &mut Seat, name: &str) -> (Vec<usize>, Vec<(usize, Exit)>) {
    let round = seat.wait(name, HANG).unwrap();
    (round.ranks().to_vec(), exits(round.departures()))
}

fn until_waiting(barriers: &Barriers, count: usize) {
    until(|| barriers.open().iter().map(|open| open.waiting.len()).sum::<usize>() == count);
}

#[test]
fn a_lone_member_passes_at_once() {
    let (_, [mut seat]) = seats();
    assert_eq!(seat.wait("", Duration::ZERO).unwrap().ranks(), [0]);
    assert_eq!(seat.wait("x", Duration::MAX).unwrap().ranks(), [0]);
}

#[test]
fn nobody_passes_early_however_often_names_are_reused_or_replaced() {
    let (_, mut seats) = seats::<4>();
    let arrivals = AtomicUsize::new(0);
    each(&mut seats, |seat| {
        for round in 0..1000 {
            arrivals.fetch_add(1, Relaxed);
            let name = if round % 2 == 0 { "even".into() } else { format!("step {}", round % 300) };
            assert_eq!(seat.wait(&name, HANG).unwrap().ranks(), [0, 1, 2, 3]);
            assert_eq!(arrivals.load(Relaxed) / 4, round + 1);
        }
    });
}

#[test]
fn members_at_different_barriers_never_pass_and_name_each_other() {
    let (barriers, [mut a, mut b, mut c]) = seats();
    thread::scope(|scope| {
        let at_x = scope.spawn(|| cause(a.wait("x", HANG)));
        until_waiting(&barriers, 1);
        let at_y = scope.spawn(|| pass(&mut c, "y"));
        until_waiting(&barriers, 2);

        let open = barriers.open().into_iter().map(|it| (it.name, it.waiting, it.missing));
        let expected = [("x".into(), vec![0], vec![1, 2]), ("y".into(), vec![2], vec![0, 1])];
        assert_eq!(Vec::from_iter(open), expected);
        let error = b.wait("x", BRIEF).unwrap_err();
        assert_eq!(error.to_string(), r#"barrier "x" timed out after 20ms waiting for ranks [2]"#);
        assert_eq!(missing(b.wait("y", BRIEF)), [0]);
        assert!(!at_x.is_finished() && !at_y.is_finished());

        scope.spawn(|| pass(&mut b, "y"));
        barriers.evict(0).unwrap();
        assert_eq!(at_y.join().unwrap().0, [1, 2]);
        assert!(matches!(at_x.join().unwrap(), CollectiveError::Evicted { .. }));
    });
    assert_eq!(barriers.open(), []);
}

#[test]
fn a_member_that_times_out_makes_way_for_another_barrier() {
    let (barriers, [mut a, mut b]) = seats();
    thread::scope(|scope| {
        let first = scope.spawn(|| {
            assert_eq!(missing(a.wait("x", 5 * BRIEF)), [1]);
            pass(&mut a, "y")
        });
        until_waiting(&barriers, 1);
        assert_eq!(pass(&mut b, "y"), first.join().unwrap());
    });
}

#[test]
fn a_member_that_timed_out_is_no_longer_counted() {
    let (barriers, [mut a, mut b]) = seats();
    assert_eq!(missing(a.wait("x", Duration::ZERO)), [1]);
    assert_eq!(barriers.open(), []);
    assert_eq!(missing(b.wait("x", Duration::ZERO)), [0]);
    assert_eq!(each(&mut [a, b], |seat| pass(seat, "x").0), [[0, 1]; 2]);
}

#[test]
fn members_that_time_out_together_blame_only_the_absent() {
    let (barriers, [mut a, mut b, _absent]) = seats();
    thread::scope(|scope| {
        let longer = scope.spawn(|| missing(a.wait("x", 25 * BRIEF)));
        until_waiting(&barriers, 1);
        assert_eq!(missing(b.wait("x", Duration::ZERO)), [2]);
        assert_eq!(longer.join().unwrap(), [2]);
    });
}

#[test]
fn a_panic_releases_the_waiters_and_they_are_told_once() {
    let (barriers, [a, b, c]) = seats();
    let mut rest = [a, b];
    thread::scope(|scope| {
        let rounds = scope.spawn(|| each(&mut rest, |seat| [pass(seat, "x"), pass(seat, "x")]));
        until_waiting(&barriers, 2);
        panic_holding(c);
        let expected = [(vec![0, 1], vec![(2, Exit::Panicked)]), (vec![0, 1], vec![])];
        assert_eq!(rounds.join().unwrap(), [expected.clone(), expected]);
    });
}

#[test]
fn departures_between_rounds_add_up() {
    let (barriers, [mut a, b, _c]) = seats();
    drop(b);
    barriers.evict(2).unwrap();
    assert_eq!(pass(&mut a, "x"), (vec![0], vec![(1, Exit::Left), (2, Exit::Evicted)]));
    assert_eq!(pass(&mut a, "y"), (vec![0], vec![]));
}

#[test]
fn an_evicted_waiter_is_told_and_cannot_unseat_its_successor() {
    let (barriers, [mut a, mut b]) = seats();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| cause(b.wait("x", HANG)));
        until_waiting(&barriers, 1);
        barriers.evict(1).unwrap();
        assert!(matches!(waiter.join().unwrap(), CollectiveError::Evicted { rank: 1, .. }));
    });
    let _successor = barriers.join(1).unwrap();
    assert!(matches!(cause(b.wait("x", HANG)), CollectiveError::Evicted { .. }));
    drop(b);
    assert_eq!(missing(a.wait("x", Duration::ZERO)), [1]);
}

#[test]
fn a_newcomer_is_awaited_by_those_who_already_wait() {
    let (barriers, [mut a, mut b]) = seats();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pass(&mut a, "x").0);
        until_waiting(&barriers, 1);
        let mut newcomer = barriers.join(70).unwrap();
        assert_eq!(missing(b.wait("x", BRIEF)), [70]);
        each(&mut [&mut b, &mut newcomer], |seat| pass(seat, "x"));
        assert_eq!(waiter.join().unwrap(), [0, 1, 70]);
    });
}

#[test]
fn bad_joins_and_evictions_change_nothing() {
    let (barriers, _seats) = seats::<2>();
    assert_eq!(barriers.join(1).unwrap_err().to_string(), "another member holds rank 1");
    assert_eq!(barriers.evict(5).unwrap_err().to_string(), "no member holds rank 5");
    assert_eq!(barriers.ranks(), [0, 1]);
}

#[test]
fn seats_are_limited() {
    let barriers = Barriers::new();
    let _seats = Vec::from_iter((0..1024).map(|rank| barriers.join(rank).unwrap()));
    assert_eq!(refused_setting(barriers.join(1024)), "the number of seats");
}

#[test]
fn all_agree_on_each_round_while_members_come_go_and_time_out() {
    let (barriers, mut seats) = seats::<3>();
    let logs = thread::scope(|scope| {
        let steady = scope.spawn(|| {
            each(&mut seats, |seat| {
                let mut rng = fastrand::Rng::with_seed(seat.rank() as u64);
                let (mut log, mut disturbed) = (Vec::new(), 0);
                while log.len() < 500 || disturbed < 20 {
                    let timeout = Duration::from_micros(rng.u64(..200));
                    if let Ok(round) = seat.wait("x", timeout) {
                        disturbed += usize::from(!round.departures().is_empty());
                        log.push((round.ranks().to_vec(), exits(round.departures())));
                    }
                }
                log
            })
        });
        let mut rng = fastrand::Rng::with_seed(9);
        while !steady.is_finished() {
            let mut visitor = barriers.join(3).unwrap();
            let waited = visitor.wait("x", Duration::from_micros(rng.u64(..200)));
            assert!(waited.is_ok() || matches!(cause(waited), CollectiveError::Missing { .. }));
            if rng.bool() {
                barriers.evict(3).unwrap();
            }
        }
        steady.join().unwrap()
    });
    assert!(logs[0] == logs[1] && logs[1] == logs[2]);
}
