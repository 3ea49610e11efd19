use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::collective::{
    CollectiveError, Group, Link, LinkStatus, Message, MessageKind, Reduce, Topology,
};

use crate::{cause, each, refused_setting};

fn link(group: &Group, from: usize, to: usize) -> Link {
    group.links().into_iter().find(|link| (link.from, link.to) == (from, to)).unwrap()
}

fn message() -> Message<()> {
    Message::new(MessageKind::Data, ())
}

#[test]
fn latency_and_bandwidth_are_measured() {
    let time = ManualClock::new();
    let builder = Group::builder(Topology::mesh(2).unwrap()).clock(time.clock());
    let (group, members) = builder.build().unwrap();
    let carry = |bytes, millis| {
        members[0].send(1, message().bytes(bytes)).unwrap();
        time.advance(Duration::from_millis(millis));
        members[1].receive().unwrap();
        let link = link(&group, 0, 1);
        (link.latency.unwrap().as_millis(), link.bytes_per_second)
    };
    assert_eq!(carry(1000, 250), (250, 4000.0));
    assert_eq!(carry(5000, 750), (300, 6000.0));
    assert_eq!(carry(1000, 500), (320, 6000.0));
    time.advance(Duration::from_millis(9500));

    let (there, back) = (link(&group, 0, 1), link(&group, 1, 0));
    assert_eq!((there.transfers, there.bytes, there.bytes_per_second), (3, 7000, 100.0));
    assert_eq!((back.transfers, back.latency, back.bytes_per_second), (0, None, 0.0));
}

#[test]
fn a_link_shows_each_state() {
    let builder = Group::builder(Topology::mesh(2).unwrap()).mailbox_capacity(1);
    let (group, mut members) = builder.build().unwrap();
    let statuses = || Vec::from_iter(group.links().iter().map(|link| link.status));
    members[0].send(1, message()).unwrap();
    assert_eq!(statuses(), [LinkStatus::Congested, LinkStatus::Active]);
    members[1].receive().unwrap();
    for status in [LinkStatus::Failed, LinkStatus::Maintenance] {
        group.set_link_status(1, 0, status).unwrap();
        assert_eq!(statuses(), [status; 2]);
        assert!(matches!(cause(members[0].send(1, message())), CollectiveError::LinkDown { .. }));
        assert!(members[1].neighbors().is_empty());
    }
    group.set_link_status(0, 1, LinkStatus::Active).unwrap();
    assert_eq!(refused_setting(group.set_link_status(0, 1, LinkStatus::Congested)), "link status");
    assert!(matches!(
        cause(group.set_link_status(0, 2, LinkStatus::Failed)),
        CollectiveError::NotLinked { .. }
    ));
    assert_eq!(statuses(), [LinkStatus::Active; 2]);

    members.pop();
    assert_eq!(statuses(), [LinkStatus::Failed; 2]);
    let _back = group.join(1).unwrap();
    assert_eq!(statuses(), [LinkStatus::Active; 2]);
}

#[test]
fn collectives_avoid_links_that_are_down_and_fail_if_they_cannot() {
    let (group, mut members) = Group::builder(Topology::ring(4).unwrap()).build().unwrap();
    let mut sum =
        || each(&mut members, |member| member.all_reduce(&mut [1.0; 4000], Reduce::Sum).map(drop));
    group.set_link_status(0, 1, LinkStatus::Maintenance).unwrap();
    assert!(sum().iter().all(Result::is_ok));
    let idle = group.links().into_iter().filter(|link| link.transfers == 0);
    assert_eq!(Vec::from_iter(idle.map(|link| (link.from, link.to))), [(0, 1), (1, 0)]);

    group.set_link_status(2, 3, LinkStatus::Failed).unwrap();
    for outcome in sum() {
        assert_eq!(cause(outcome).to_string(), "no links lead from rank 0 to ranks [1, 2]");
    }
    group.set_link_status(0, 1, LinkStatus::Active).unwrap();
    assert!(sum().iter().all(Result::is_ok));
}
