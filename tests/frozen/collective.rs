//! Changes of membership, and the deadlines of the calls that wait.

use std::time::Duration;

use paceline::collective::{Algorithm, Barriers, Group, Reduce, Topology};

use crate::harness::never_held_up;

#[test]
fn seats_and_the_deadline_of_a_barrier() {
    let barriers = &Barriers::new();
    never_held_up(|thread| {
        move || {
            let mut seat = barriers.join(thread).unwrap();
            let _ = seat.wait("x", Duration::ZERO);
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
            let _ = member.all_reduce(&mut [1.0; 4], Reduce::Sum);
            let _ = member.broadcast(&mut [1.0; 4], thread);
            assert_eq!(group.links().len(), 12);
        }
    });
}
