//! Threads' homes, and the counters that rest on them. Under loom one home has a stripe.

use paceline_loom::sync::{Homes, StripedCounters};

use crate::race;

#[test]
fn threads_that_come_and_go_lose_no_count() {
    let visit = |(homes, counters): &(Homes, StripedCounters)| {
        let home = homes.take().unwrap();
        counters.add_from(home, 0, 1);
        homes.give_back(home);
    };
    race(3, Default::default, visit, visit, |(_, counters), (), ()| {
        assert_eq!(counters.sum(0), 2);
    });
}
