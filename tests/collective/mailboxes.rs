use std::sync::Arc;
use std::thread;
use std::time::Duration;

use paceline::Error;
use paceline::Priority;
use paceline::collective::{
    CollectiveError, Group, LinkStatus, Member, Message, MessageKind, Received, Topology,
};

use crate::{BRIEF, cause, each, panic_holding};

fn ring<T>(capacity: usize) -> (Group<T>, Vec<Member<T>>) {
    Group::builder(Topology::ring(4).unwrap()).payload().mailbox_capacity(capacity).build().unwrap()
}

fn data<T>(payload: T) -> Message<T> {
    Message::new(MessageKind::Data, payload)
}

#[test]
fn messages_come_by_priority_and_then_in_order() {
    use Priority::{Critical, High, Low, Normal};
    let (_, members) = ring(2);
    let sent = [
        (MessageKind::Data, Low),
        (MessageKind::Sync, Normal),
        (MessageKind::Error, Critical),
        (MessageKind::Control, Normal),
        (MessageKind::Heartbeat, High),
    ]
    .map(|(kind, priority)| Message::new(kind, format!("{kind:?}")).priority(priority));
    sent.iter().for_each(|message| members[0].try_send(1, message.clone()).unwrap());
    for at in [2, 4, 1, 3, 0] {
        let received = members[1].try_receive().unwrap().unwrap();
        assert_eq!((received.from, &received.message), (0, &sent[at]));
    }
    assert_eq!(members[1].try_receive().unwrap(), None);
}

#[test]
fn a_full_mailbox_hands_the_message_back_and_still_takes_other_priorities() {
    let (_, mut members) = ring(2);
    (1..=2).for_each(|number| members[0].try_send(1, data(number)).unwrap());
    let refused = members[2].try_send(1, data(3)).unwrap_err();
    assert_eq!(refused.to_string(), "the mailbox of rank 1 is full");

    members[2].set_timeout(BRIEF);
    let refused = members[2].send(1, refused.value).unwrap_err();
    assert_eq!(
        refused.to_string(),
        "timed out after 20ms waiting for room in the mailbox of rank 1"
    );
    members[2].try_send(1, refused.value.priority(Priority::High)).unwrap();
    assert_eq!(members[1].receive().unwrap().message.payload, 3);
}

#[test]
fn a_receive_times_out() {
    let (_, members) = Group::builder(Topology::mesh(2).unwrap()).timeout(BRIEF).build().unwrap();
    assert!(matches!(members[0].receive(), Err(Error::Timeout { after: BRIEF, .. })));
}

#[test]
fn only_a_living_neighbour_can_be_sent_to() {
    let (_, mut members) = ring(2);
    for to in [0, 2, 4, usize::MAX] {
        let refused = members[0].send(to, data("mine")).unwrap_err();
        assert_eq!(refused.to_string(), format!("rank 0 has no link to rank {to}"));
        assert_eq!(refused.value.payload, "mine");
    }
    members[3].send(0, data("last words")).unwrap();
    members.pop();
    assert!(matches!(
        cause(members[0].send(3, data(""))),
        CollectiveError::RankVacant { rank: 3, .. }
    ));
    let received = members[0].receive().unwrap();
    assert_eq!((received.from, received.message), (3, data("last words")));
}

#[test]
fn a_waiting_sender_gets_its_message_back_when_the_way_closes() {
    type Close = fn(&Group<u8>, &mut Vec<Member<u8>>);
    let ways: [(Close, &str); 3] = [
        (|_, rest| panic_holding(rest.remove(0)), "no member holds rank 1"),
        (|group, _| group.evict(0).unwrap(), "this member, rank 0, has been evicted"),
        (
            |group, _| group.set_link_status(1, 0, LinkStatus::Failed).unwrap(),
            "the link from rank 0 to rank 1 is down",
        ),
    ];
    for (close, expected) in ways {
        let (group, mut members) = ring(1);
        let sender = members.remove(0);
        sender.send(1, data(1)).unwrap();
        let waiter = thread::spawn(move || sender.send(1, data(2)).unwrap_err());
        (0..200).for_each(|_| thread::yield_now());
        close(&group, &mut members);
        let refused = waiter.join().unwrap();
        assert_eq!((refused.to_string().as_str(), refused.value.payload), (expected, 2));
    }
}

#[test]
fn an_evicted_member_gets_what_it_had_and_its_successor_starts_empty() {
    let (group, members) = ring(2);
    members[0].send(1, data(1)).unwrap();
    group.evict(1).unwrap();
    let successor = group.join(1).unwrap();
    members[0].send(1, data(2)).unwrap();
    assert_eq!(members[1].receive().unwrap().message.payload, 1);
    assert!(matches!(cause(members[1].receive()), CollectiveError::Evicted { .. }));
    assert_eq!(successor.receive().unwrap().message.payload, 2);
}

#[test]
fn no_message_is_lost_or_reordered_under_pressure() {
    const COUNT: usize = 2000;
    let (_, mut members) = ring(2);
    each(&mut members[..3], |member| {
        member.set_timeout(Duration::from_secs(20));
        if member.rank() != 1 {
            return (0..COUNT).for_each(|number| member.send(1, data(number)).unwrap());
        }
        let mut next = [0; 3];
        for _ in 0..2 * COUNT {
            let Received { from, message, .. } = member.receive().unwrap();
            assert_eq!(message.payload, next[from]);
            next[from] += 1;
        }
    });
}

#[test]
fn unread_messages_are_dropped_with_the_group() {
    let payload = Arc::new(());
    let (group, members) = ring(2);
    members[0].send(1, data(Arc::clone(&payload))).unwrap();
    drop((group, members));
    assert_eq!(Arc::strong_count(&payload), 1);
}
