//! Embedding tables, through the public API.

#[path = "../support/allocations.rs"]
mod allocations;
mod builder;
mod concurrency;
mod gather;
mod memory;
mod push;
mod pytorch;
mod refusals;

use paceline::optim::Optimizer;
use paceline::params::{Bags, Embedding};

type Push = fn(&Embedding, Bags<'_>, &[f32]) -> paceline::Result<()>;

/// Both ways to push. On one thread they must not differ.
const PUSHES: [Push; 2] = [|it, bags, g| it.push(bags, g), |it, bags, g| it.push_lossy(bags, g)];

fn zeros(optimizer: impl Into<Optimizer>, rows: usize, width: usize) -> Embedding {
    Embedding::builder(rows, width).optimizer(optimizer).build().unwrap()
}

fn weights(table: &Embedding) -> Vec<f32> {
    let mut all = vec![f32::NAN; table.rows() * table.width()];
    table.gather(&Vec::from_iter(0..table.rows()), &mut all).unwrap();
    all
}

/// The bits of every weight, then of every accumulator.
fn bits(table: &Embedding) -> Vec<u32> {
    let accumulators = (0..table.rows()).filter_map(|row| table.accumulator(row));
    weights(table).into_iter().chain(accumulators).map(f32::to_bits).collect()
}

fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}
