//! Pushes from a background thread.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use paceline::Error;
use paceline::params::{Applier, Gradients, Outcome, Store, Ticket};

use crate::{HANG, pair, values};

fn filled(store: &Store, value: f32) -> Gradients {
    let mut gradients = store.new_gradients().unwrap();
    gradients.as_mut_slice().fill(value);
    gradients
}

/// Submits a gradient of 1 that holds the applier up until the sender is dropped.
fn stall(store: &Store, applier: &Applier) -> (Ticket, Sender<()>) {
    let (release, released) = channel();
    let ticket = applier.submit_with(filled(store, 1.0), move |push| {
        let _ = released.recv_timeout(HANG);
        push
    });
    (ticket.unwrap(), release)
}

#[test]
fn a_full_applier_hands_the_buffer_back() {
    let store = pair().build().unwrap();
    for (applier, capacity) in [(Applier::new(&store), 10), (Applier::with_capacity(&store, 1), 1)]
    {
        let (applier, before) = (applier.unwrap(), store.version());
        let (mut ticket, release) = stall(&store, &applier);
        (1..capacity).for_each(|_| _ = applier.submit(filled(&store, 1.0)).unwrap());
        let returned = applier.submit(filled(&store, 7.0)).unwrap_err().value;
        assert_eq!((returned.as_slice(), applier.in_flight()), (&[7.0; 4][..], capacity));
        assert!(ticket.try_wait().is_none());
        assert!(matches!(ticket.wait(Duration::ZERO), Err(Error::Timeout { .. })));
        assert!(matches!(applier.flush(Duration::ZERO), Err(Error::Timeout { .. })));

        drop(release);
        applier.flush(HANG).unwrap();
        assert_eq!((store.version() - before, applier.in_flight()), (capacity as u64, 0));
        assert_eq!(
            ticket.try_wait().unwrap().outcome.unwrap().receipt().unwrap().version(),
            before + 1
        );
        assert!(matches!(ticket.wait(HANG), Err(Error::Setting { name: "ticket", .. })));
    }
    assert!(Applier::with_capacity(&store, 0).is_err());
}

#[test]
fn each_ticket_learns_its_outcome_and_one_buffer_can_go_round() {
    let store = pair().build().unwrap();
    let (applier, mut buffer) = (Applier::with_capacity(&store, 1).unwrap(), filled(&store, 2.0));
    for n in 0..2000 {
        let ticket = applier.submit_with(buffer, move |push| push.keys([(0, n / 2)]).scale(0.5));
        let pushed = ticket.unwrap().wait(HANG).unwrap();
        assert_eq!(pushed.outcome.unwrap() == Outcome::Duplicate, n % 2 == 1);
        buffer = pushed.gradients;
    }
    assert_eq!(values(&store, "a"), [-1000.0; 2]);
}

#[test]
fn a_refusal_reaches_its_ticket_or_else_the_flush() {
    let store = pair().build().unwrap();
    let applier = Applier::new(&store).unwrap();
    let mut kept = applier.submit(filled(&store, f32::NAN)).unwrap();
    applier.flush(HANG).unwrap();
    assert!(matches!(kept.try_wait().unwrap().outcome, Err(Error::NonFinite { .. })));

    drop(applier.submit_with(filled(&store, 1.0), |_| panic!("in the options")).unwrap());
    drop(applier.submit(filled(&store, 1.0)).unwrap());
    assert_eq!(applier.flush(HANG).unwrap_err().to_string(), "a callback panicked: in the options");
    applier.flush(HANG).unwrap();
    assert_eq!((values(&store, "a"), store.stats().refusals.total()), (vec![-1.0; 2], 2));
}

#[test]
fn nothing_accepted_is_lost_at_shutdown() {
    let store = pair().build().unwrap();
    let applier = Applier::with_capacity(&store, 300).unwrap();
    let (mut ticket, release) = stall(&store, &applier);
    let accepted: usize = std::thread::scope(|scope| {
        let submit = || (0..100).filter(|_| applier.submit(filled(&store, 1.0)).is_ok()).count();
        [(); 4].map(|()| scope.spawn(submit)).into_iter().map(|it| it.join().unwrap()).sum()
    });
    drop((release, applier));
    assert_eq!((accepted, values(&store, "a")), (299, vec![-300.0; 2]));
    assert!(ticket.try_wait().unwrap().outcome.is_ok());
}
