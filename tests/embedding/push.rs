//! What a push does, on one thread.

use std::collections::BTreeMap;

use paceline::optim::{Adagrad, Optimizer, Sgd};
use paceline::params::{Bags, Embedding};

use crate::{PUSHES, allocations, bits, random, weights, zeros};

#[test]
fn duplicates_are_summed_first() {
    for push in PUSHES {
        let table = zeros(Adagrad::new(1.0), 4, 1);
        push(&table, (&[3, 3]).into(), &[1.0, 1.0]).unwrap();
        assert_eq!(table.accumulator(3), Some(4.0));
        assert_eq!(weights(&table), [0.0, 0.0, 0.0, -1.0]);
    }
}

#[test]
fn no_rows_change_nothing() {
    for push in PUSHES {
        let table = zeros(Adagrad::new(1.0), 2, 2);
        push(&table, (&[]).into(), &[]).unwrap();
        push(&table, Bags::sum(&[], &[]), &[]).unwrap();
        push(&table, Bags::mean(&[], &[0]), &[1.0, 1.0]).unwrap();
        assert_eq!(bits(&table), [0; 6]);
    }
}

#[test]
fn adagrad_divides_a_whole_row_by_one_root_and_eps() {
    let table = zeros(Adagrad::new(2.0).eps(3.0), 1, 2);
    table.push(&[0], &[1.0, -7.0]).unwrap();
    assert_eq!(table.accumulator(0), Some(25.0));
    assert_eq!(weights(&table), [-0.25, 1.75]);
}

#[test]
fn zero_and_tiny_gradients_divide_by_no_zero() {
    let table = zeros(Adagrad::new(1.0).eps(0.0), 3, 1);
    table.push(&[0, 1, 1, 2], &[0.0, 1.0, -1.0, 1e-30]).unwrap();
    assert_eq!(weights(&table)[..2], [0.0, 0.0]);
    assert!((-1.0..0.0).contains(&weights(&table)[2]));
    assert_eq!([0, 1, 2].map(|row| table.accumulator(row).unwrap()), [0.0, 0.0, f32::MIN_POSITIVE]);
}

#[test]
fn a_new_rate_reaches_every_handle() {
    let table = zeros(Sgd::new(1.0), 1, 1);
    table.clone().set_learning_rate(0.25).unwrap();
    assert!(table.set_learning_rate(f64::NAN).is_err());
    table.push(&[0], &[1.0]).unwrap();
    assert_eq!((weights(&table), table.learning_rate()), (vec![-0.25], 0.25));
}

#[test]
fn a_steady_push_allocates_nothing() {
    let table = zeros(Adagrad::new(1.0), 100, 8);
    let (rows, gradient) = (Vec::from_iter((0..64).map(|i| i * i % 100)), [1.0; 64 * 8]);
    table.push(&rows, &gradient).unwrap();
    for push in PUSHES {
        assert_eq!(allocations::during(|| push(&table, (&rows).into(), &gradient).unwrap()), 0);
    }
}

#[test]
fn a_thread_does_not_keep_the_memory_of_a_huge_push() {
    let (rows, width) = (5_000, 1_000);
    let table = zeros(Sgd::new(1.0), rows, width);
    table.push(&Vec::from_iter(0..rows), &vec![0.0; rows * width]).unwrap();
    assert!(allocations::during(|| table.push(&[0], &[0.0; 1_000]).unwrap()) > 0);
}

/// The rules as the documentation gives them, in `f64`.
struct Naive {
    weights: Vec<Vec<f64>>,
    accumulators: Option<Vec<f64>>,
}

impl Naive {
    const RATE: f64 = 0.1;
    const EPS: f64 = 1e-3;

    fn push(&mut self, bags: &[Vec<usize>], mean: bool, gradient: &[f32]) {
        let width = self.weights[0].len();
        let mut sums = BTreeMap::new();
        for (bag, vector) in bags.iter().zip(gradient.chunks(width)) {
            let count = if mean { bag.len() as f64 } else { 1.0 };
            for &row in bag {
                let sum = sums.entry(row).or_insert(vec![0.0; width]);
                sum.iter_mut().zip(vector).for_each(|(sum, &g)| *sum += f64::from(g) / count);
            }
        }
        for (row, sum) in sums {
            let divisor = self.accumulators.as_mut().map_or(1.0, |all| {
                all[row] += sum.iter().map(|g| g * g).sum::<f64>() / width as f64;
                all[row].sqrt() + Self::EPS
            });
            self.weights[row].iter_mut().zip(sum).for_each(|(w, g)| *w -= Self::RATE * g / divisor);
        }
    }
}

#[test]
fn random_pushes_follow_the_formulas_and_both_kinds_give_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(4);
    for case in 0..100 {
        let (rows, width, adagrad) = (rng.usize(1..300), rng.usize(1..80), rng.bool());
        let optimizer: Optimizer = match adagrad {
            true => Adagrad::new(Naive::RATE).eps(Naive::EPS).into(),
            false => Sgd::new(Naive::RATE).into(),
        };
        let start = random(&mut rng, rows * width);
        let builder = || Embedding::builder(rows, width).optimizer(optimizer).weights(&start);
        let tables = PUSHES.map(|_| builder().build().unwrap());
        let mut naive = Naive {
            weights: start.chunks(width).map(|it| it.iter().map(|&w| w.into()).collect()).collect(),
            accumulators: adagrad.then(|| vec![0.0; rows]),
        };
        for _ in 0..5 {
            let bags: Vec<Vec<usize>> = (0..rng.usize(..40))
                .map(|_| (0..rng.usize(..6)).map(|_| rng.usize(..rows)).collect())
                .collect();
            let offsets = Vec::from_iter((0..bags.len()).map(|bag| bags[..bag].concat().len()));
            let (mean, gradient) = (rng.bool(), random(&mut rng, bags.len() * width));
            let (pool, rows) = (if mean { Bags::mean } else { Bags::sum }, bags.concat());
            for (push, table) in PUSHES.iter().zip(&tables) {
                push(table, pool(&rows, &offsets), &gradient).unwrap();
            }
            naive.push(&bags, mean, &gradient);
        }
        assert_eq!(bits(&tables[0]), bits(&tables[1]), "case {case}");
        for (got, expected) in weights(&tables[0]).into_iter().zip(naive.weights.concat()) {
            assert!((f64::from(got) - expected).abs() < 1e-5, "case {case}: {got} for {expected}");
        }
    }
}

/// Run under each `PACELINE_SIMD`, and on each platform, this shows that all agree.
#[test]
fn the_bits_are_the_same_everywhere() {
    let mut rng = fastrand::Rng::with_seed(1);
    let table = zeros(Adagrad::new(0.1), 50, 83);
    for _ in 0..20 {
        let rows = Vec::from_iter((0..30).map(|_| rng.u32(..50) as usize));
        let gradient = Vec::from_iter((0..3 * 83).map(|_| f32::from(rng.i16(..)) / 9_999.0));
        table.push(Bags::mean(&rows, &[0, 7, 18]), &gradient).unwrap();
    }
    let bytes = Vec::from_iter(bits(&table).into_iter().flat_map(u32::to_le_bytes));
    assert_eq!(crc32fast::hash(&bytes), 2_520_181_303);
}
