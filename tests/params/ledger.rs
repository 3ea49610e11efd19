//! The ledger against a plain set.

use std::collections::BTreeSet;

use paceline::Error;
use paceline::ledger::Ledger;

const SOURCES: [u64; 3] = [0, 1, u64::MAX];
/// The model's numbers go up to here. The last one stands for all that are larger.
const NUMBERS: u64 = 40;

fn runs_in(set: &BTreeSet<(u64, u64)>, source: u64) -> usize {
    let done = |number| set.contains(&(source, number));
    (0..=NUMBERS).filter(|&number| done(number) && (number == 0 || !done(number - 1))).count()
}

#[test]
fn it_behaves_as_a_set_with_a_limit_on_runs() {
    let mut seen = BTreeSet::new();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limit = rng.usize(1..12);
        let (mut ledger, mut set) = (Ledger::with_max_runs(limit).unwrap(), BTreeSet::new());
        for _ in 0..60 {
            let source = SOURCES[rng.usize(..3)];
            match rng.u8(..60) {
                0 => {
                    ledger.retire(source);
                    set.extend((0..=NUMBERS).map(|number| (source, number)));
                }
                1..4 => {
                    let floor = rng.u64(..NUMBERS);
                    ledger.raise_floor(source, floor);
                    set.extend((0..floor).map(|number| (source, number)));
                }
                _ => {
                    let count = rng.usize(..4);
                    let key = |_| (SOURCES[rng.usize(..3)], rng.u64(..NUMBERS));
                    let keys: Vec<_> = (0..count).map(key).collect();
                    let new: BTreeSet<_> = keys.iter().copied().collect();
                    let (done, all) = (Vec::from_iter(&new & &set), &new | &set);
                    let full = |source| runs_in(&all, source) > limit.max(runs_in(&set, source));
                    let (case, right) = match ledger.record(keys) {
                        Ok(true) => ("new", done.is_empty() && !SOURCES.into_iter().any(full)),
                        Ok(false) => ("duplicate", !new.is_empty() && done.len() == new.len()),
                        Err(Error::KeyConflict { done: named, .. }) => {
                            ("conflict", named == done && done.len() < new.len())
                        }
                        Err(Error::LedgerFull { source, .. }) => ("full", full(source)),
                        Err(other) => panic!("{other}"),
                    };
                    assert!(right, "seed {seed}: {case} for {new:?}");
                    seen.insert(case);
                    if case == "new" {
                        set = all;
                    }
                }
            }
            for source in SOURCES {
                let open = (0..=NUMBERS).find(|&number| !set.contains(&(source, number)));
                assert_eq!(ledger.floor(source), open, "seed {seed}");
                assert_eq!(ledger.runs(source).count(), runs_in(&set, source), "seed {seed}");
                for key in (0..=NUMBERS).map(|number| (source, number)) {
                    assert_eq!(ledger.contains(key), set.contains(&key), "seed {seed}");
                }
            }
            assert!(ledger.sources().eq(set.iter().map(|key| key.0).collect::<BTreeSet<_>>()));
        }
    }
    assert_eq!(seen.len(), 4, "only {seen:?} came up");
}

#[test]
fn the_largest_numbers_do_not_wrap_into_the_next_source() {
    let mut ledger = Ledger::new();
    for key in [(0, u64::MAX), (1, 0), (0, u64::MAX - 1), (0, 0)] {
        assert!(ledger.record([key]).unwrap());
    }
    assert_eq!(ledger.runs(0).collect::<Vec<_>>(), [0..=0, u64::MAX - 1..=u64::MAX]);
    assert_eq!((ledger.floor(1), ledger.floor(2)), (Some(1), Some(0)));
    assert!(Ledger::with_max_runs(0).is_err());
}
