//! A recommender in a pod: two embedding tables, and a dense tower on the product of their rows.
//!
//! The ratings are synthetic: the product of a user's and an item's hidden tastes, cut off at the
//! ends of the scale, plus noise. The error is measured on pairs that training never sees, and
//! cannot fall below the noise.
//!
//! Give it a folder to save in. However often it is killed and started again, it ends with the
//! same checksum.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use paceline::Result;
use paceline::checkpoint::Folder;
use paceline::optim::{Adagrad, AdamW, Schedule};
use paceline::params::{Embedding, Snapshot, Store};
use paceline::pod::{Every, Lease, Mode, Pod};
use paceline::shards::Shards;

const USERS: usize = 2_000;
const ITEMS: usize = 500;
const WIDTH: usize = 8;
const HIDDEN: usize = 8;
const NOISE: f32 = 0.1;
const BATCH: usize = 64;
const EPOCHS: u64 = 4;
const TOWER: [&str; 3] = ["hidden.weight", "hidden.bias", "output.weight"];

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
        value: dot(&users[user], &items[item]).clamp(-2.0, 2.0) + draw(rng, NOISE),
    }))
}

/// The gradients of a batch's mean loss: by each gathered vector, and by the tensors of `TOWER`.
struct Gradients {
    users: Vec<f32>,
    items: Vec<f32>,
    tower: [Vec<f32>; 3],
}

struct Recommender {
    users: Embedding,
    items: Embedding,
    seen: Vec<Rating>,
    unseen: Vec<Rating>,
}

impl Recommender {
    /// The root mean square error over `batch`, and the gradients of half its square.
    ///
    /// A prediction is the sum of `x`, the product of the two rows, plus a ReLU layer on `x`.
    fn pass(&self, snapshot: &Snapshot, batch: &[Rating]) -> Result<(f32, Gradients)> {
        let [mut users, mut items] = [(); 2].map(|()| vec![0.0; batch.len() * WIDTH]);
        self.users.gather(&Vec::from_iter(batch.iter().map(|it| it.user)), &mut users)?;
        self.items.gather(&Vec::from_iter(batch.iter().map(|it| it.item)), &mut items)?;
        let [weight, bias, output] = TOWER.map(|name| snapshot.get(name));
        let (weight, bias, output) = (weight?, bias?, output?);
        let [mut d_weight, mut d_bias, mut d_output] =
            [weight, bias, output].map(|it| vec![0.0; it.len()]);

        let mut squares = 0.0;
        for ((u, v), rating) in users.chunks_mut(WIDTH).zip(items.chunks_mut(WIDTH)).zip(batch) {
            let x: [f32; WIDTH] = std::array::from_fn(|i| u[i] * v[i]);
            let hidden: [f32; HIDDEN] =
                std::array::from_fn(|h| (dot(&weight[h * WIDTH..], &x) + bias[h]).max(0.0));
            let error = x.iter().sum::<f32>() + dot(output, &hidden) - rating.value;
            squares += error * error;

            let error = error / batch.len() as f32;
            let mut d_x = [error; WIDTH];
            for h in (0..HIDDEN).filter(|&h| hidden[h] > 0.0) {
                d_output[h] += error * hidden[h];
                d_bias[h] += error * output[h];
                for i in 0..WIDTH {
                    d_weight[h * WIDTH + i] += error * output[h] * x[i];
                    d_x[i] += error * output[h] * weight[h * WIDTH + i];
                }
            }
            // Each vector is replaced by its gradient.
            (0..WIDTH).for_each(|i| (u[i], v[i]) = (d_x[i] * v[i], d_x[i] * u[i]));
        }
        let gradients = Gradients { users, items, tower: [d_weight, d_bias, d_output] };
        Ok(((squares / batch.len() as f32).sqrt(), gradients))
    }

    /// One commit carries the dense gradients, the sparse ones and the error.
    fn fill(&self, lease: &mut Lease) -> Result<()> {
        let (batch, snapshot, mut update) = lease.split();
        let batch = Vec::from_iter(batch.samples().map(|sample| self.seen[sample]));
        let (error, gradients) = self.pass(snapshot, &batch)?;
        for (name, gradient) in TOWER.into_iter().zip(&gradients.tower) {
            update.gradient_mut(name)?.copy_from_slice(gradient);
        }
        let (users, items): (Vec<_>, Vec<_>) = batch.iter().map(|it| (it.user, it.item)).unzip();
        update.sparse_gradient("users", &users, &gradients.users)?;
        update.sparse_gradient("items", &items, &gradients.items)?;
        update.figure("error", error.into())
    }

    fn error_on_unseen(&self, snapshot: &Snapshot) -> Result<f32> {
        Ok(self.pass(snapshot, &self.unseen)?.0)
    }

    /// The CRC-32 of the tower and of both tables.
    fn checksum(&self, snapshot: &Snapshot) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for name in TOWER {
            hasher.update(snapshot.tensor_bytes(name)?);
        }
        for table in [&self.users, &self.items] {
            let mut values = vec![0.0; table.rows() * WIDTH];
            table.gather(&Vec::from_iter(0..table.rows()), &mut values)?;
            values.iter().for_each(|value| hasher.update(&value.to_le_bytes()));
        }
        Ok(hasher.finalize())
    }
}

/// The model and its pod: untrained, or as they were last saved in `folder`.
fn start(workers: usize, folder: Option<&Path>) -> Result<(Arc<Recommender>, Pod)> {
    let rng = &mut Rng::with_seed(0);
    let mut seen = ratings(rng);
    let unseen = seen.split_off(seen.len() / 10 * 9);
    let mut table = |rows| {
        Embedding::builder(rows, WIDTH)
            .optimizer(Adagrad::new(0.3))
            .weights_with(|_, values| values.fill_with(|| draw(rng, 0.1)))
            .build()
    };
    let model = Arc::new(Recommender { users: table(USERS)?, items: table(ITEMS)?, seen, unseen });

    let mode = Mode::sync(4);
    let steps = mode.steps(model.seen.len().div_ceil(BATCH) as u64, EPOCHS);
    // Each hidden unit starts as a hinge on the sum of `x`, at a place of its own.
    let slopes =
        (0..HIDDEN * WIDTH).map(|at| if (at / WIDTH).is_multiple_of(2) { 1.0 } else { -1.0 });
    let hinges = (0..HIDDEN).map(|unit| -0.5 * (unit / 2 + 1) as f32);
    let store = Store::builder()
        .tensor(TOWER[0], [HIDDEN, WIDTH], Vec::from_iter(slopes))
        .tensor(TOWER[1], [HIDDEN], Vec::from_iter(hinges))
        .tensor(TOWER[2], [HIDDEN], [0.0; HIDDEN])
        .optimizer(AdamW::new(0.003))
        .schedule(Schedule::linear(steps, 0.05))
        .build()?;

    let shards = Shards::builder(model.seen.len()).batch_size(BATCH).epochs(EPOCHS);
    let validated = model.clone();
    let pod = Pod::builder(&store, shards.workers(workers))
        .mode(mode)
        .embedding("users", &model.users)
        .embedding("items", &model.items)
        .checkpoints(folder.map(Folder::new))
        .hook(Every::Epoch, move |at| {
            let (seen, unseen) = (at.figures()[0].mean, validated.error_on_unseen(at.snapshot())?);
            println!(
                "epoch {}: error {seen:.3} in training, {unseen:.3} on unseen pairs",
                at.epoch()
            );
            Ok(())
        })
        .build()?;
    Ok((model, pod))
}

/// Trains to the end, and gives the error on unseen pairs and the checksum.
fn train((model, pod): (Arc<Recommender>, Pod)) -> Result<(f32, u32)> {
    let shared = model.clone();
    pod.run(move |worker| {
        while let Some(mut lease) = worker.take()? {
            shared.fill(&mut lease)?;
            worker.commit(lease)?;
        }
        Ok(())
    })?;
    let snapshot = pod.store().snapshot();
    Ok((model.error_on_unseen(&snapshot)?, model.checksum(&snapshot)?))
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).map(PathBuf::from);
    let (error, checksum) = train(start(4, folder.as_deref())?)?;
    println!("error {error:.3} (noise {NOISE}), checksum {checksum:08x}");
    Ok(())
}

#[test]
fn the_error_falls_to_near_the_noise() {
    let (model, pod) = start(4, None).unwrap();
    let before = model.error_on_unseen(&pod.store().snapshot()).unwrap();
    let (after, _) = train((model, pod)).unwrap();
    assert!(before > 9.0 * NOISE && after < 1.3 * NOISE, "{before} to {after}");
}

#[test]
fn it_resumes_within_a_step_with_other_workers_to_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let (model, pod) = start(1, Some(folder.path())).unwrap();
    let mut worker = pod.join(0).unwrap();
    for _ in 0..4_000 {
        let mut lease = worker.take().unwrap().unwrap();
        model.fill(&mut lease).unwrap();
        worker.commit(lease).unwrap();
    }
    pod.shutdown().unwrap();

    let resumed = start(3, Some(folder.path())).unwrap();
    assert_eq!(resumed.1.batches_done(), 3_997);
    assert_eq!(train(resumed).unwrap(), train(start(2, None).unwrap()).unwrap());
}
