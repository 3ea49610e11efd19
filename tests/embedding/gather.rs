//! Reading rows and bags.

use paceline::params::{Bags, Embedding};

use crate::allocations;

fn gather<const N: usize>(bags: Bags<'_>) -> [f32; N] {
    let weights = [1.0, -1.0, 10.0, -10.0, 100.0, -100.0];
    let table = Embedding::builder(3, 2).weights(&weights).build().unwrap();
    let mut out = [f32::NAN; N];
    assert_eq!(allocations::during(|| table.gather(bags, &mut out).unwrap()), 0);
    out
}

#[test]
fn a_list_gives_its_rows_in_order_without_allocating() {
    assert_eq!(gather((&[2, 0, 2]).into()), [100.0, -100.0, 1.0, -1.0, 100.0, -100.0]);
    assert_eq!(gather((&[]).into()), [0.0; 0]);
}

#[test]
fn bags_are_summed_or_averaged() {
    let (rows, offsets) = ([0, 1, 2, 2, 2, 0], [0, 2]);
    assert_eq!(gather(Bags::sum(&rows, &offsets)), [11.0, -11.0, 301.0, -301.0]);
    assert_eq!(gather(Bags::mean(&rows, &offsets)), [5.5, -5.5, 75.25, -75.25]);
}

#[test]
fn an_empty_bag_is_zero_wherever_it_stands() {
    for pool in [Bags::sum, Bags::mean] {
        assert_eq!(gather(pool(&[1], &[0, 0, 1])), [0.0, 0.0, 10.0, -10.0, 0.0, 0.0]);
        assert_eq!(gather(pool(&[], &[0])), [0.0, 0.0]);
        assert_eq!(gather(pool(&[], &[])), [0.0; 0]);
    }
}

#[test]
fn a_bag_of_any_length_adds_its_rows_in_order() {
    let mut rng = fastrand::Rng::with_seed(2);
    let weights = crate::random(&mut rng, 50 * 19);
    let table = Embedding::builder(50, 19).weights(&weights).build().unwrap();
    for len in 0..30 {
        let rows = Vec::from_iter((0..len).map(|_| rng.usize(..50)));
        let column = |at| rows.iter().fold(0.0, |sum, row| sum + weights[row * 19 + at]);
        let mut out = [f32::NAN; 19];
        table.gather(Bags::sum(&rows, &[0]), &mut out).unwrap();
        assert_eq!(out, std::array::from_fn::<f32, 19, _>(column), "{len} rows");
    }
}

#[test]
fn a_bag_of_any_size_is_summed_in_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut values = vec![[0.0; 3]; 40];
    values.as_flattened_mut().fill_with(|| rng.f32() * 10_f32.powi(rng.i32(-4..4)));
    let fill = |row: usize, to: &mut [f32]| to.copy_from_slice(&values[row]);
    let table = Embedding::builder(40, 3).weights_with(fill).build().unwrap();
    for len in 0..40 {
        let (rows, mut out) = (Vec::from_iter((0..len).map(|_| rng.usize(..40))), [9.0; 3]);
        table.gather(Bags::sum(&rows, &[0]), &mut out).unwrap();
        let sum = |at: usize| rows.iter().fold(0.0, |sum, &row| sum + values[row][at]);
        assert_eq!(out, [0, 1, 2].map(sum), "{len} rows");
    }
}
