//! Changes of membership, and the deadlines of the calls that wait.

use std::time::Duration;

use paceline::Error;
use paceline::collective::{Algorithm, Barriers, CollectiveError, Group, Reduce, Topology};

use crate::harness::never_held_up;

/// A call may pass, or find the other thread gone or late. Any other error is a refusal of the call.
#[track_caller]
fn assert_attempted<T>(result: paceline::Result<T>) {
    use CollectiveError::{Departed, Missing};
    let error = result.err();
    assert!(
        matches!(error, None | Some(Error::Collective(Departed { .. } | Missing { .. }))),
        "{error:?}"
    );
}

#[test]
fn seats_and_the_deadline_of_a_barrier() {
    let barriers = &Barriers::new();
    never_held_up(|thread| {
        move || {
            let mut seat = barriers.join(thread).unwrap();
            assert_attempted(seat.wait("x", Duration::ZERO));
            let _evicted = barriers.join(thread + 2).unwrap();
            barriers.evict(thread + 2).unwrap();
            assert!(barriers.open().len() <= 1);
        }
    });
}

#[test]
fn members_links_and_the_deadline_of_a_call() {
    let builder = Group::builder(Topology::mesh(4).unwrap()).algorithm(Algorithm::Central);
    let (ref group, members) = builder.timeout(Duration::from_micros(1)).build().unwrap();
    drop(members);
    never_held_up(|thread| {
        move || {
            let mut member = group.join(thread).unwrap();
            let _evicted = group.join(thread + 2).unwrap();
            group.evict(thread + 2).unwrap();
            // The first call reports the departure.
            assert_attempted(member.all_reduce(&mut [1.0; 4], Reduce::Sum));
            assert_attempted(member.broadcast(&mut [1.0; 4], thread));
            assert_eq!(group.links().len(), 12);
        }
    });
}
