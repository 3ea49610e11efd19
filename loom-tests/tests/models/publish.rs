//! The board and the inboxes of a segment. Cells stand for the slots, so loom reports a read that
//! races with a write. A mutex stands for a lock of the kernel's.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use paceline_loom::publish::board::{Board, ModelBoard, Seat, Stamp};

use crate::{model, race};

/// Memory that the protocol guards.
#[derive(Default)]
struct Memory(UnsafeCell<u64>);

#[allow(unsafe_code)]
impl Memory {
    fn read(&self) -> u64 {
        // SAFETY: loom panics first if a write races with this.
        self.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u64) {
        // SAFETY: loom panics first if any access races with this.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

struct Segment {
    words: ModelBoard,
    slots: Vec<Memory>,
    first: Stamp,
}

impl Segment {
    /// It has one publication.
    fn new(seats: usize) -> Self {
        let slots = (0..Board::slots(seats)).map(|_| Memory::default()).collect();
        let mut this = Self { words: ModelBoard::new(seats, 0), slots, first: Stamp::default() };
        this.first = this.publish(this.first, 1);
        this
    }

    /// Publishes `count` versions after `newest`, each in the lowest slot that it may write.
    fn publish(&self, mut newest: Stamp, count: usize) -> Stamp {
        let mut busy = vec![false; self.slots.len()];
        for _ in 0..count {
            self.words.board().mark_busy(newest, &mut busy);
            newest = newest.next(busy.iter().position(|busy| !busy).expect("no slot is free"));
            self.slots[newest.slot()].write(newest.sequence());
            self.words.board().publish(newest);
        }
        newest
    }

    fn take(&self, seat: &Seat) -> Stamp {
        let stamp = self.words.board().take(seat);
        self.check(stamp);
        stamp
    }

    fn check(&self, stamp: Stamp) {
        assert_eq!(self.slots[stamp.slot()].read(), stamp.sequence());
    }
}

#[test]
fn two_takes_against_three_publications() {
    race(
        3,
        || Segment::new(1),
        |segment| segment.publish(segment.first, 3),
        |segment| {
            let seat = segment.words.board().sit(0);
            [segment.take(&seat), segment.take(&seat)]
        },
        |segment, _, [first, second]| {
            assert!(first.sequence() <= second.sequence());
            // The follower has stopped for good, and still holds its version.
            segment.check(second);
        },
    );
}

#[test]
fn a_slot_is_written_again_only_after_the_reads_of_a_follower_that_has_moved_or_left() {
    let setup = || {
        let segment = Segment::new(1);
        let seat = segment.words.board().sit(0);
        let held = segment.take(&seat);
        let newest = segment.publish(segment.first, 1);
        (segment, seat, held, newest)
    };
    for leaves in [false, true] {
        race(
            3,
            setup,
            |(segment, _, _, newest)| segment.publish(*newest, 1),
            move |(segment, seat, held, _)| {
                segment.check(*held);
                if leaves { segment.words.board().leave(seat) } else { _ = segment.take(seat) }
            },
            |_, _, ()| {},
        );
    }
}

#[test]
fn two_followers_never_leave_the_publisher_without_a_slot() {
    model(2, || {
        let segment = Rc::new(Segment::new(2));
        let followers = [0, 1].map(|index| {
            let segment = segment.clone();
            loom::thread::spawn(move || segment.take(&segment.words.board().sit(index)))
        });
        segment.publish(segment.first, 3);
        followers.into_iter().for_each(|follower| segment.check(follower.join().unwrap()));
    });
}

#[test]
fn evicting_a_dead_follower_against_the_next_tenant_of_its_seat() {
    race(
        3,
        || {
            let segment = Segment::new(1);
            segment.take(&segment.words.board().sit(0));
            (segment, Mutex::new(false))
        },
        |(segment, locked)| segment.words.board().evict(|_| *locked.lock().unwrap()),
        |(segment, locked)| {
            *locked.lock().unwrap() = true;
            segment.take(&segment.words.board().sit(0))
        },
        |(segment, _), (), held| {
            segment.publish(segment.first, 2);
            segment.check(held);
        },
    );
}

/// An inbox, and its memory.
struct Exchange(ModelBoard, Memory);

impl Exchange {
    fn new() -> Self {
        Self(ModelBoard::new(0, 1), Memory::default())
    }

    fn request(&self) {
        self.1.write(1);
        self.0.board().inbox(0).request();
    }

    /// Looks twice, and gives the number of requests that it answered.
    fn serve(&self) -> usize {
        let inbox = self.0.board().inbox(0);
        let answer = |_| {
            assert_eq!(self.1.read(), 1);
            self.1.write(2);
            inbox.answer();
        };
        (0..2).filter(|_| inbox.is_requested()).map(answer).fold(0, |count, ()| count + 1)
    }
}

#[test]
fn a_request_is_read_whole_and_once() {
    race(3, Exchange::new, Exchange::request, Exchange::serve, |exchange, (), answered| {
        assert_eq!(answered + exchange.serve(), 1);
    });
}

#[test]
fn an_answer_is_read_whole() {
    race(
        3,
        || {
            let exchange = Exchange::new();
            exchange.request();
            exchange
        },
        |exchange| !exchange.0.board().inbox(0).is_answered() || exchange.1.read() == 2,
        Exchange::serve,
        |_, whole, _| assert!(whole),
    );
}

#[test]
fn a_publisher_that_has_heard_the_doorbell_sees_the_request() {
    race(
        3,
        || ModelBoard::new(0, 1),
        |words| words.board().inbox(0).request(),
        |words| words.board().inbox(0).rings() == 0 || words.board().inbox(0).is_requested(),
        |_, (), may_sleep| assert!(may_sleep),
    );
}
