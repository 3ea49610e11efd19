//! The update rules, through `State`, `ModelState` and through a store.

mod bits;
mod cases;
mod compact;
mod model;
mod oracle;
mod pytorch;
mod state;

fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}
