//! Four threads learn to predict ratings by matrix factorisation, on two shared embedding tables.
//!
//! The ratings are synthetic: the product of a user's and an item's hidden tastes, plus noise. The
//! error is measured on pairs that training never sees, and cannot fall below the noise.

use fastrand::Rng;
use paceline::Result;
use paceline::optim::Adagrad;
use paceline::params::Embedding;

const USERS: usize = 2_000;
const ITEMS: usize = 500;
const WIDTH: usize = 8;
const NOISE: f32 = 0.1;
const THREADS: usize = 4;
const BATCH: usize = 64;

#[derive(Clone, Copy)]
struct Rating {
    user: usize,
    item: usize,
    value: f32,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A uniform value with a mean of 0 and the standard deviation `spread`.
fn draw(rng: &mut Rng, spread: f32) -> f32 {
    (rng.f32() - 0.5) * 12f32.sqrt() * spread
}

/// Ratings of a fifth of all pairs, in random order.
fn ratings(rng: &mut Rng) -> Vec<Rating> {
    let [users, items] = [USERS, ITEMS]
        .map(|count| Vec::from_iter((0..count).map(|_| [(); WIDTH].map(|()| draw(rng, 0.6)))));
    let mut pairs = Vec::from_iter(0..USERS * ITEMS);
    rng.shuffle(&mut pairs);
    let pairs = pairs[..pairs.len() / 5].iter().map(|pair| (pair / ITEMS, pair % ITEMS));
    Vec::from_iter(pairs.map(|(user, item)| Rating {
        user,
        item,
        value: dot(&users[user], &items[item]) + draw(rng, NOISE),
    }))
}

/// The sum of squared errors over `batch`. With `learn`, it also takes a step against them.
fn step([users, items]: &[Embedding; 2], batch: &[Rating], learn: bool) -> Result<f32> {
    let (user_rows, item_rows): (Vec<_>, Vec<_>) = batch.iter().map(|r| (r.user, r.item)).unzip();
    let [mut u, mut v] = [(); 2].map(|()| vec![0.0; batch.len() * WIDTH]);
    users.gather(&user_rows, &mut u)?;
    items.gather(&item_rows, &mut v)?;
    let mut squares = 0.0;
    for ((u, v), rating) in u.chunks_mut(WIDTH).zip(v.chunks_mut(WIDTH)).zip(batch) {
        let error = dot(u, v) - rating.value;
        squares += error * error;
        // Each vector, times the error, is the other one's gradient.
        u.iter_mut().chain(v).for_each(|value| *value *= error);
    }
    if learn {
        users.push(&user_rows, &v)?;
        items.push(&item_rows, &u)?;
    }
    Ok(squares)
}

/// The root mean square error on unseen pairs, before training and after each epoch.
fn train(epochs: usize) -> Result<Vec<f32>> {
    let rng = &mut Rng::with_seed(0);
    let ratings = ratings(rng);
    let (unseen, seen) = ratings.split_at(ratings.len() / 10);
    let mut table = |rows| {
        Embedding::builder(rows, WIDTH)
            .optimizer(Adagrad::new(0.3))
            .weights_with(|_, values| values.fill_with(|| draw(rng, 0.1)))
            .build()
    };
    let tables = &[table(USERS)?, table(ITEMS)?];

    let error = || step(tables, unseen, false).map(|sum| (sum / unseen.len() as f32).sqrt());
    let learn = |share: &[Rating]| {
        share.chunks(BATCH).try_for_each(|batch| step(tables, batch, true).map(drop))
    };
    let mut errors = vec![error()?];
    for _ in 0..epochs {
        std::thread::scope(|scope| {
            let shares = seen.chunks(seen.len().div_ceil(THREADS));
            let threads = Vec::from_iter(shares.map(|share| scope.spawn(move || learn(share))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
        })?;
        errors.push(error()?);
    }
    Ok(errors)
}

fn main() -> Result<()> {
    for (epoch, error) in train(4)?.iter().enumerate() {
        println!("epoch {epoch}: error {error:.3} on unseen pairs (noise {NOISE})");
    }
    Ok(())
}

#[test]
fn the_error_falls_to_near_the_noise() {
    let errors = train(4).unwrap();
    assert!(errors[0] > 9.0 * NOISE && errors[4] < 1.3 * NOISE, "{errors:?}");
}
