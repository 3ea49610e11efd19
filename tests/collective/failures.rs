use std::thread;
use std::time::Duration;

use paceline::collective::{
    Algorithm, CollectiveError, Exit, Group, LinkStatus, Member, Reduce, Topology,
};

use crate::{ALGORITHMS, BRIEF, cause, each, exits, missing, panic_holding, topologies};

fn mesh(size: usize) -> (Group, Vec<Member>) {
    Group::builder(Topology::mesh(size).unwrap()).build().unwrap()
}

/// Sums `len` copies of the member's bit, which shows exactly who was counted.
fn roll_call(member: &mut Member, len: usize) -> paceline::Result<u32> {
    let own = (1 << member.rank()) as f32;
    let mut values = vec![own; len];
    let outcome = member.all_reduce(&mut values, Reduce::Sum);
    let expected = if outcome.is_ok() { values[0] } else { own };
    assert!(values.iter().all(|value| *value == expected), "half-changed values");
    outcome.map(|round| {
        assert_eq!(expected as u32, round.ranks().iter().map(|rank| 1 << rank).sum::<u32>());
        expected as u32
    })
}

#[track_caller]
fn departed(outcome: paceline::Result<u32>) -> Vec<(usize, Exit)> {
    match cause(outcome) {
        CollectiveError::Departed { departures, .. } => exits(&departures),
        other => panic!("expected a departure, got {other}"),
    }
}

#[test]
fn unequal_lengths_are_an_error_for_all() {
    each(&mut mesh(3).1, |member| {
        let error = roll_call(member, if member.rank() == 2 { 50_000 } else { 3 }).unwrap_err();
        let expected = "rank 0 called a sum of 3 values, but rank 2 called a sum of 50000 values";
        assert_eq!(error.to_string(), expected);
        assert_eq!(roll_call(member, 3).unwrap(), 0b111);
    });
}

#[test]
fn different_calls_and_vacant_roots_are_an_error_for_all() {
    each(&mut mesh(2).1, |member| {
        let rank = member.rank();
        let mut values = [rank as f32];
        let reduce = [Reduce::Sum, Reduce::Mean][rank];
        assert!(matches!(
            cause(member.all_reduce(&mut values, reduce)),
            CollectiveError::Mismatch { .. }
        ));
        assert!(matches!(
            cause(member.broadcast(&mut values, rank)),
            CollectiveError::Mismatch { .. }
        ));
        for root in [2, usize::MAX] {
            assert!(matches!(
                cause(member.broadcast(&mut values, root)),
                CollectiveError::RankVacant { .. }
            ));
        }
        assert_eq!(values, [rank as f32]);
    });
}

#[test]
fn after_any_deaths_the_rest_are_told_once_and_go_on() {
    let mut rng = fastrand::Rng::with_seed(4);
    for size in 2..=9 {
        for topology in topologies(size, &mut rng) {
            for algorithm in ALGORITHMS {
                let builder = Group::builder(topology.clone()).algorithm(algorithm);
                let (_, mut members) = builder.build().unwrap();
                let mut dead = Vec::new();
                for _ in 0..rng.usize(1..size) {
                    let member = members.remove(rng.usize(..members.len()));
                    dead.push((member.rank(), Exit::Panicked));
                    panic_holding(member);
                }
                let living: u32 = members.iter().map(|member| 1 << member.rank()).sum();
                each(&mut members, |member| {
                    assert_eq!(departed(roll_call(member, 20)), dead);
                    assert_eq!(roll_call(member, 20).unwrap(), living);
                });
            }
        }
    }
}

#[test]
fn a_mean_is_over_those_who_remain() {
    let (_, mut members) = mesh(3);
    members.pop();
    each(&mut members, |member| {
        let mut values = [member.rank() as f32];
        let error = member.all_reduce(&mut values, Reduce::Mean).unwrap_err();
        assert_eq!(error.to_string(), "rank 2 left; call again to go on with the rest");
        assert_eq!(member.all_reduce(&mut values, Reduce::Mean).unwrap().ranks().len(), 2);
        assert_eq!(values, [0.5]);
    });
}

#[test]
fn a_timeout_names_the_absent_and_the_rest_can_evict_them() {
    let (group, mut members) = mesh(2);
    let mut hung = members.pop().unwrap();
    let mut member = members.pop().unwrap();
    member.set_timeout(BRIEF);
    let error = roll_call(&mut member, 4).unwrap_err();
    assert_eq!(error.to_string(), "a sum of 4 values timed out after 20ms waiting for ranks [1]");
    group.evict(1).unwrap();
    assert_eq!(departed(roll_call(&mut member, 4)), [(1, Exit::Evicted)]);
    assert_eq!(roll_call(&mut member, 4).unwrap(), 0b01);
    assert!(matches!(cause(roll_call(&mut hung, 4)), CollectiveError::Evicted { rank: 1, .. }));
}

#[test]
fn one_timeout_ends_the_call_for_those_who_would_wait_longer() {
    let (_, mut members) = mesh(3);
    members[0].set_timeout(25 * BRIEF);
    members[1].set_timeout(Duration::MAX);
    assert_eq!(each(&mut members[..2], |member| missing(roll_call(member, 4))), [[2], [2]]);
}

#[test]
fn a_late_member_is_never_summed_into_a_later_call() {
    let (_, mut members) = mesh(2);
    members[0].set_timeout(Duration::ZERO);
    for rank in [0, 0, 1, 1] {
        assert_eq!(missing(roll_call(&mut members[rank], 1)), [1]);
    }
    members[0].set_timeout(Duration::MAX);
    assert_eq!(each(&mut members, |member| roll_call(member, 1).unwrap()), [0b11; 2]);
}

/// A mesh of three with a sum and a departure behind it, whose rank 2 is vacant.
fn with_a_vacancy() -> (Group, Vec<Member>) {
    let (group, mut members) = mesh(3);
    each(&mut members, |member| roll_call(member, 1).unwrap());
    members.pop();
    each(&mut members, |member| departed(roll_call(member, 1)));
    (group, members)
}

/// Makes a call that cannot wait, and gives the ranks that its error names.
fn hasty(member: &mut Member) -> Vec<usize> {
    member.set_timeout(Duration::ZERO);
    let ranks = missing(roll_call(member, 1));
    member.set_timeout(500 * BRIEF);
    ranks
}

fn assert_in_step(members: &mut [Member]) {
    assert_eq!(each(members, |member| roll_call(member, 1).unwrap()), [0b111; 3]);
}

#[test]
fn a_newcomer_that_gives_up_its_first_call_fails_it_for_all() {
    let (group, mut members) = with_a_vacancy();
    members.push(group.join(2).unwrap());
    members.iter_mut().rev().for_each(|member| assert_eq!(hasty(member), [0, 1]));
    assert_in_step(&mut members);
}

#[test]
fn a_newcomer_fails_the_calls_given_up_since_it_joined() {
    let (group, mut members) = with_a_vacancy();
    members.push(group.join(2).unwrap());
    for rank in [0, 0, 2, 2, 1, 1] {
        assert_eq!(hasty(&mut members[rank]), [1, 2]);
    }
    assert_in_step(&mut members);
}

#[test]
fn a_newcomer_has_no_part_in_a_call_given_up_before_it_joined() {
    let (group, mut members) = with_a_vacancy();
    assert_eq!(hasty(&mut members[0]), [1]);
    members.push(group.join(2).unwrap());
    assert_eq!(hasty(&mut members[1]), [1]);
    assert_in_step(&mut members);
}

#[test]
fn a_gap_is_mended_only_if_it_splits_the_group_and_only_while_it_lasts() {
    let (group, mut members) = Group::builder(Topology::ring(6).unwrap()).build().unwrap();
    drop(members.remove(4));
    assert_eq!(members[3].neighbors(), [2]);
    drop(members.remove(1));
    assert_eq!(members[0].neighbors(), [2, 5]);
    let _back = group.join(1).unwrap();
    assert_eq!(members[0].neighbors(), [1, 5]);
    assert_eq!(group.links().len(), 12);
}

#[test]
fn without_mending_a_split_group_fails_until_the_gap_is_filled() {
    let builder = Group::builder(Topology::tree(3, 2).unwrap()).mend(false);
    let (group, mut members) = builder.build().unwrap();
    drop(members.remove(0));
    each(&mut members, |member| {
        departed(roll_call(member, 1));
        let error = roll_call(member, 1).unwrap_err();
        assert_eq!(error.to_string(), "no links lead from rank 1 to ranks [2]");
    });
    members.push(group.join(0).unwrap());
    assert_eq!(each(&mut members, |member| roll_call(member, 1).unwrap()), [0b111; 3]);
}

/// Calls are cut short at every stage: by a visitor that joins and is evicted or leaves, by a link
/// that flaps, and by the members' own deadlines. Each call has values of its own.
#[test]
fn interruptions_midway_give_everyone_the_same_outcome_and_never_a_wrong_sum() {
    for algorithm in ALGORITHMS {
        let shape = if algorithm == Algorithm::Auto { Topology::mesh } else { Topology::ring };
        let builder = Group::builder(shape(4).unwrap()).algorithm(algorithm);
        let (group, mut members) = builder.build().unwrap();
        members.pop();
        let steady = |member: &mut Member| {
            let mut rng = fastrand::Rng::with_seed(member.rank() as u64);
            let (mut log, mut sums) = (Vec::new(), 0);
            while sums < 100 || log.len() < sums + 20 {
                let own = (log.len() % 1000 + 1) as f32;
                let mut values = vec![own; 5000];
                let hasty = rng.u8(..8) == 0;
                let timeout =
                    if hasty { Duration::from_micros(rng.u64(..100)) } else { 500 * BRIEF };
                member.set_timeout(timeout);
                let count =
                    member.all_reduce(&mut values, Reduce::Sum).ok().map(|it| it.ranks().len());
                let expected = count.map_or(own, |count| 3.0 * own + (count - 3) as f32 / 2.0);
                assert!(values.iter().all(|value| *value == expected));
                sums += usize::from(count.is_some());
                log.push(count);
            }
            log
        };
        let logs = thread::scope(|scope| {
            let logs = scope.spawn(|| each(&mut members, steady));
            let mut rng = fastrand::Rng::with_seed(5);
            while !logs.is_finished() {
                let mut visitor = group.join(3).unwrap();
                visitor.set_timeout(BRIEF);
                let visit = scope.spawn(move || {
                    (0..4).for_each(|_| drop(visitor.all_reduce(&mut [0.5; 5000], Reduce::Sum)));
                });
                for state in [LinkStatus::Failed, LinkStatus::Active] {
                    (0..rng.u8(..20)).for_each(|_| thread::yield_now());
                    group.set_link_status(0, 1, state).unwrap();
                }
                if rng.bool() {
                    // It may have left already.
                    let evicted = group.evict(3);
                    assert!(
                        evicted.is_ok()
                            || matches!(cause(evicted), CollectiveError::RankVacant { .. })
                    );
                }
                visit.join().unwrap();
            }
            logs.join().unwrap()
        });
        assert!(logs[0] == logs[1] && logs[1] == logs[2], "{algorithm:?}");
    }
}
