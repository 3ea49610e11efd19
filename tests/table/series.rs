use std::ops::Bound::{Excluded, Unbounded};

use paceline::table::Series;

#[test]
fn kernels_match_plain_loops_at_every_length() {
    let mut random = fastrand::Rng::with_seed(5);
    for len in (0..200).chain([1_000, 4_097]) {
        let value = |_| if random.u8(0..8) == 0 { f64::NAN } else { random.i32(-50..50).into() };
        let series: Series = (0..len).map(value).collect();
        let present = || series.values().iter().copied().filter(|it| !it.is_nan());
        let positions = |keep: fn(f64) -> bool| -> Vec<usize> {
            (0..len).filter(|&at| keep(series.values()[at])).collect()
        };
        assert_eq!((series.count(), series.sum()), (present().count(), present().sum()));
        assert_eq!(series.min(), present().reduce(f64::min));
        assert_eq!(series.max(), present().reduce(f64::max));

        let (low, high) = (series.within(..10.0), series.within(-5.0..=30.0));
        assert_eq!(Vec::from_iter(low.iter()), positions(|it| it < 10.0));
        assert_eq!(Vec::from_iter(low.or(&high).iter()), positions(|it| it <= 30.0));
        assert_eq!(low.and(&high).count(), positions(|it| (-5.0..10.0).contains(&it)).len());
        assert_eq!(series.only(&low).sum(), present().filter(|&it| it < 10.0).sum::<f64>());
    }
}

#[test]
fn missing_values_and_infinities() {
    let none = Series::from(vec![f64::NAN; 3]);
    assert_eq!((none.mean(), none.min(), none.within(..).count()), (None, None, 0));
    assert_eq!(Series::from(vec![1.0, f64::NAN, 2.0]).mean(), Some(1.5));

    let infinite = Series::from(vec![f64::INFINITY]);
    assert_eq!(infinite.min(), Some(f64::INFINITY));
    assert_eq!(infinite.within((Excluded(f64::INFINITY), Unbounded)).count(), 0);
    // A selection from a longer series selects nothing past the end.
    assert_eq!(infinite.only(&Series::from(vec![0.0; 100]).within(..)).count(), 1);
}
