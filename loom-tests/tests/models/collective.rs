//! Collectives and mailboxes against evictions and deadlines. A lost wake-up shows as a deadlock.

use std::time::Duration;

use loom::thread;
use paceline_loom::collective::{Algorithm, Group, Member, Message, MessageKind, Reduce, Topology};

use crate::model;

fn pair(algorithm: Algorithm) -> (Group<u8>, [Member<u8>; 2]) {
    let builder = Group::builder(Topology::mesh(2).unwrap()).algorithm(algorithm);
    let (group, members) = builder.payload().mailbox_capacity(1).build().unwrap();
    (group, members.try_into().unwrap())
}

/// The sum of `scale` from rank 0 and twice that from rank 1, unless the call failed.
fn sum(member: &mut Member<u8>, scale: f32) -> Option<f32> {
    let own = scale * (member.rank() + 1) as f32;
    let mut values = [own; 2];
    let succeeded = member.all_reduce(&mut values, Reduce::Sum).is_ok();
    assert!(values[0] == values[1] && (succeeded || values[0] == own));
    succeeded.then_some(values[0])
}

/// A direct all-reduce has one round; the others have two, with an exchange between them.
fn both_protocols(scenario: fn(Algorithm)) {
    for algorithm in [Algorithm::Auto, Algorithm::Central] {
        model(1, move || scenario(algorithm));
    }
}

/// Both members do `work`.
fn on_both(algorithm: Algorithm, work: fn(&mut Member<u8>)) {
    let (_, [mut a, mut b]) = pair(algorithm);
    let other = thread::spawn(move || (work(&mut b), b));
    work(&mut a);
    drop(other.join().unwrap());
}

#[test]
fn a_direct_call_against_the_next_ones_notice_and_offer() {
    model(2, || {
        on_both(Algorithm::Auto, |member| {
            assert_eq!(sum(member, 1.0), Some(3.0));
            assert!(member.all_reduce(&mut [0.0], Reduce::Mean).is_ok());
        });
    });
}

#[test]
fn a_mismatch_against_the_call_after_it() {
    both_protocols(|algorithm| {
        on_both(algorithm, |member| {
            assert!(member.all_reduce(&mut vec![0.0; member.rank()], Reduce::Sum).is_err());
            assert_eq!(sum(member, 1.0), Some(3.0));
        });
    });
}

#[test]
fn eviction_against_every_stage_of_a_call() {
    both_protocols(|algorithm| {
        let (group, [mut a, mut b]) = pair(algorithm);
        let other = thread::spawn(move || (sum(&mut b, 1.0), b));
        let evictor = thread::spawn(move || group.evict(1).unwrap());
        let (ours, (theirs, _b)) = (sum(&mut a, 1.0), other.join().unwrap());
        evictor.join().unwrap();
        assert_eq!(ours, theirs);
        if ours.is_some() {
            assert_eq!([ours, sum(&mut a, 1.0)], [Some(3.0), None]);
        }
        assert_eq!(sum(&mut a, 1.0), Some(1.0));
    });
}

#[test]
fn timeout_against_every_stage_of_a_call() {
    both_protocols(|algorithm| {
        let (_, [mut a, mut b]) = pair(algorithm);
        let other = thread::spawn(move || ([sum(&mut b, 1.0), sum(&mut b, 10.0)], b));
        a.set_timeout(Duration::ZERO);
        let first = sum(&mut a, 1.0);
        a.set_timeout(Duration::MAX);
        assert_eq!(sum(&mut a, 10.0), Some(30.0));
        assert!(first.is_none_or(|sum| sum == 3.0));
        assert_eq!(other.join().unwrap().0, [first, Some(30.0)]);
    });
}

#[test]
fn a_join_against_a_timeout() {
    model(2, || {
        let (group, [mut a, b]) = pair(Algorithm::Auto);
        drop(b);
        assert_eq!(sum(&mut a, 1.0), None);
        let newcomer = thread::spawn(move || {
            let mut b = group.join(1).unwrap();
            // It skips a call that fails, as the other does.
            (sum(&mut b, 1.0).ok_or_else(|| sum(&mut b, 10.0)), b)
        });
        a.set_timeout(Duration::ZERO);
        let first = sum(&mut a, 1.0);
        a.set_timeout(Duration::MAX);
        match first {
            None => {
                assert_eq!(sum(&mut a, 10.0), Some(30.0));
                assert_eq!(newcomer.join().unwrap().0, Err(Some(30.0)));
            }
            // The join came later. The newcomer hears of this departure, unless that came first.
            Some(1.0) => {
                drop(a);
                assert!([Err(Some(20.0)), Ok(2.0)].contains(&newcomer.join().unwrap().0));
            }
            Some(both) => assert_eq!((both, newcomer.join().unwrap().0), (3.0, Ok(3.0))),
        }
    });
}

#[test]
fn a_full_mailbox_against_an_empty_one() {
    model(2, || {
        let (_, [a, b]) = pair(Algorithm::Auto);
        let sender = thread::spawn(move || {
            (1..=2).for_each(|number| a.send(1, Message::new(MessageKind::Data, number)).unwrap());
            a
        });
        assert_eq!([(); 2].map(|()| b.receive().unwrap().message.payload), [1, 2]);
        drop(sender.join().unwrap());
    });
}

#[test]
fn eviction_against_a_sender_and_a_receiver_going_to_sleep() {
    model(2, || {
        let (group, [a, _b]) = pair(Algorithm::Auto);
        a.send(1, Message::new(MessageKind::Data, 1)).unwrap();
        let a = std::sync::Arc::new(a);
        let same = a.clone();
        let sender =
            thread::spawn(move || same.send(1, Message::new(MessageKind::Data, 2)).unwrap_err());
        let evictor = thread::spawn(move || group.evict(0).unwrap());
        assert!(a.receive().is_err());
        assert_eq!(sender.join().unwrap().value.payload, 2);
        evictor.join().unwrap();
    });
}
