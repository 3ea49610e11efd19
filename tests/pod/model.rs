//! A run that uses everything a commit can carry, with a hook that lowers its rates on a plateau.

use std::sync::{Arc, Mutex};

use paceline::optim::Sgd;
use paceline::params::{DataType, Embedding};

use super::*;

const ROWS: usize = 7;
pub const MASK: [f32; 2] = [0.1, f32::NEG_INFINITY];

/// One start of the program. It has the tensors of its `Run`, and more.
#[derive(Clone)]
pub struct Model {
    pub run: Run,
    pub store: Store,
    /// Its gradient depends on its own rows and on the snapshot.
    pub items: Embedding,
    /// One value, to which each batch adds 1.
    pub tally: Embedding,
    /// The batches that were done at each call of the hook, over all starts.
    pub calls: Arc<Mutex<Vec<i64>>>,
}

pub fn rows(table: &Embedding) -> Vec<f32> {
    let mut values = vec![0.0; table.rows() * table.width()];
    table.gather(&Vec::from_iter(0..table.rows()), &mut values).unwrap();
    values
}

/// The value of the counter to which each batch adds 1.
pub fn count(snapshot: &paceline::params::Snapshot) -> i64 {
    i64::from_ne_bytes(snapshot.tensor_bytes("count").unwrap().try_into().unwrap())
}

impl Model {
    pub fn new(run: Run) -> Self {
        let store = run.store().to_builder().tensor("unused", [], [1.0]).tensor("rare", [], [1.0]);
        let store = store.tensor("running_mean", [], [0.0]).tensor("mask", [2], [0.0; 2]);
        let store = store.tensor_bytes("count", [], DataType::I64, &[0; 8]).freeze(["mask"]);
        let items = Embedding::builder(ROWS, 2).optimizer(Adagrad::new(0.5));
        Self {
            run,
            store: store.build().unwrap(),
            items: items.weights_with(|row, it| it.fill(row as f32)).build().unwrap(),
            tally: Embedding::builder(1, 1).optimizer(Sgd::new(1.0)).build().unwrap(),
            calls: Arc::default(),
        }
    }

    /// The same program, started again.
    pub fn restart(&self) -> Self {
        Self { calls: self.calls.clone(), ..Self::new(self.run) }
    }

    /// With its tables, and no hook.
    pub fn plain(&self, shards: ShardsBuilder) -> PodBuilder {
        let builder = Pod::builder(&self.store, shards).embedding("items", &self.items);
        builder.embedding("tally", &self.tally)
    }

    pub fn pod(&self, shards: ShardsBuilder, every: Every) -> PodBuilder {
        let this = self.clone();
        self.plain(shards).hook(every, move |at| {
            let done = count(at.snapshot());
            assert_eq!(rows(&this.tally), [done as f32], "the tables are level with the weights");
            this.calls.lock().unwrap().push(done);

            let loss = at.figures()[0].mean;
            let best = at.metadata("best").map_or(Ok(f64::INFINITY), |it| it.parse())?;
            if loss < 0.2 * best {
                return Ok(at.set_metadata("best", loss.to_string())?);
            }
            at.store().group("w")?.set_learning_rate(at.store().learning_rate() / 2.0)?;
            Ok(this.items.set_learning_rate(this.items.learning_rate() / 2.0)?)
        })
    }

    pub fn fill(&self, lease: &mut Lease) -> paceline::Result<()> {
        let (batch, snapshot, mut update) = lease.split();
        let picked = Vec::from_iter(batch.samples().map(|sample| sample % ROWS));
        let mut vectors = vec![0.0; 2 * picked.len()];
        self.items.gather(&picked, &mut vectors)?;
        let (weights, input) = (snapshot.get("w")?, vectors.iter().sum::<f32>() / 10.0);

        let [w, seen] = update.gradients_mut(["w", "seen"])?;
        w.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient = weight - input);
        let first = batch.epoch() as usize * self.run.samples;
        batch.samples().for_each(|sample| seen[first + sample] += 1.0);
        if batch.number() % 5 == 0 {
            update.gradient_mut("rare")?[0] = input;
        }
        update.assign("running_mean", &[0.9 * snapshot.get("running_mean")?[0] + 0.1 * input])?;
        update.assign("mask", &MASK)?;
        update.increment("count", 1)?;
        vectors.iter_mut().for_each(|value| *value -= weights[0]);
        update.sparse_gradient("items", &picked, &vectors)?;
        update.sparse_gradient("tally", &[0], &[-1.0])?;
        update.figure("loss", f64::from(vectors.iter().map(|it| it * it).sum::<f32>()))
    }

    /// The next batch, filled, unless there would be a wait.
    pub fn take(&self, worker: &mut Worker) -> Option<Lease> {
        let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() else { return None };
        self.fill(&mut lease).unwrap();
        Some(lease)
    }

    /// Commits up to `most` batches, as long as there is no wait.
    pub fn work(&self, worker: &mut Worker, most: usize) -> usize {
        let once = || self.take(worker).map(|lease| worker.commit(lease).unwrap());
        std::iter::from_fn(once).take(most).count()
    }

    pub fn train(&self, worker: &mut Worker) -> Result<(), BoxError> {
        while let Some(mut lease) = worker.take()? {
            self.fill(&mut lease)?;
            worker.commit(lease)?;
        }
        Ok(())
    }

    /// The bits of every tensor, row, accumulator, rate and figure.
    pub fn checksum(&self, pod: &Pod) -> Vec<u64> {
        let snapshot = self.store.snapshot();
        let bytes =
            snapshot.tensors().iter().flat_map(|it| snapshot.tensor_bytes(it.id()).unwrap());
        let accumulators = (0..ROWS).flat_map(|row| self.items.accumulator(row));
        let floats = rows(&self.items).into_iter().chain(accumulators).map(f64::from);
        let figures = pod.figures().into_iter().flat_map(|it| [it.mean, it.recent]);
        let rates = [self.store.learning_rate(), self.items.learning_rate()];
        let floats = floats.chain(figures).chain(rates).map(f64::to_bits);
        bytes.map(|&byte| byte.into()).chain(floats).collect()
    }

    /// The checksum that one undisturbed worker ends with.
    pub fn reference(run: Run, mode: Mode, every: Every) -> Vec<u64> {
        let model = Self::new(run);
        let pod = model.pod(run.shards(1), every).mode(mode).sweep_interval(None).build().unwrap();
        model.train(&mut pod.join(0).unwrap()).unwrap();
        model.checksum(&pod)
    }

    /// Checks all that holds in every mode, once the run is over.
    #[track_caller]
    pub fn check(&self, pod: &Pod) {
        let (snapshot, batches) = (self.store.snapshot(), pod.batches());
        assert_eq!(miscounted(pod), [0; 0]);
        assert_eq!((count(&snapshot), rows(&self.tally)), (batches as i64, vec![batches as f32]));
        assert_eq!(snapshot.get("unused").unwrap(), [1.0]);
        assert_eq!(snapshot.get("mask").unwrap(), MASK);
    }
}
