//! The manual clock.

use std::time::Duration;

use paceline_loom::clock::{ManualClock, Time};

use crate::{Note, race};

const SECOND: Duration = Duration::from_secs(1);

fn elapsed(time: &ManualClock) -> Duration {
    time.clock().now().since(Time::default())
}

#[test]
fn two_advances_add_up() {
    let advance = |time: &ManualClock| time.advance(SECOND);
    race(2, ManualClock::new, advance, advance, |time, (), ()| {
        assert_eq!(elapsed(time), 2 * SECOND);
    });
}

#[test]
fn whoever_reads_the_new_time_sees_what_came_before() {
    race(
        2,
        || (ManualClock::new(), Note::default()),
        |(time, note)| {
            note.write();
            time.advance(SECOND);
        },
        |(time, note)| elapsed(time).is_zero() || note.is_seen(),
        |_, (), in_order| assert!(in_order),
    );
}

#[test]
fn the_example_in_the_docs_is_the_model_above() {
    let page = include_str!("../../../docs/testing.md");
    let (example, _) = page.split_once("```rust,ignore\n").unwrap().1.split_once("```").unwrap();
    assert!(include_str!("clock.rs").contains(example), "{example}");
}
