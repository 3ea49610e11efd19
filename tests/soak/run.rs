//! What a real run adds to the churn: settings that change, commits that carry more than
//! gradients, checkpoints, and followers.

use std::task::Poll;

use paceline::checkpoint::Checkpoint;
use paceline::optim::{AdamW, Clip, MomentFormat};
use paceline::params::Store;
use paceline::pod::{Mode, Pod};
use paceline::shards::ShardsBuilder;

pub struct Run {
    pod: Pod,
    #[cfg(feature = "publish")]
    published: (paceline::publish::Publication, tempfile::TempDir),
}

impl Run {
    pub fn new(shards: ShardsBuilder) -> Self {
        let optimizer = AdamW::new(1e-3).moment_format(MomentFormat::Bits8).average_decay(0.9);
        let add =
            |builder: paceline::params::StoreBuilder, name| builder.tensor(name, [4], [0.0; 4]);
        let builder = ["w", "head", "mean"].into_iter().fold(Store::builder(), add);
        let store = builder.optimizer(optimizer).build().unwrap();
        Self {
            pod: Pod::builder(&store, shards).mode(Mode::asynchronous()).build().unwrap(),
            #[cfg(feature = "publish")]
            published: {
                let folder = tempfile::tempdir_in("/dev/shm").unwrap();
                let builder = paceline::publish::Publisher::builder("run").folder(folder.path());
                (builder.start(&store).unwrap(), folder)
            },
        }
    }

    pub fn round(&self, thread: usize, number: u64) {
        let (store, level) = (self.pod.store(), 1.0 + (number % 7) as f64);
        store.freeze(["head"]).unwrap();
        store.set_clip(Clip::GlobalNorm(level)).unwrap();
        store.unfreeze(["head"]).unwrap();
        store.split_groups(["head"]).unwrap()[0].set_learning_rate(level * 1e-4).unwrap();

        let mut worker = self.pod.join(thread).unwrap();
        if let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() {
            let (_, _, mut update) = lease.split();
            update.gradient_mut("w").unwrap().fill(0.5);
            update.assign("mean", &[level as f32; 4]).unwrap();
            update.figure("loss", level).unwrap();
            worker.commit(lease).unwrap();
        }
        if number.is_multiple_of(10) {
            let mut file = Vec::new();
            Checkpoint::new().store(store).write_to(&mut file).unwrap();
            Checkpoint::read_from(&file[..]).unwrap().take_store().unwrap().build().unwrap();
            #[cfg(feature = "publish")]
            self.follow();
        }
    }

    /// A follower attaches, pushes and leaves.
    #[cfg(feature = "publish")]
    fn follow(&self) {
        let patience = std::time::Duration::from_secs(60);
        let builder = paceline::publish::Follower::builder("run").folder(self.published.1.path());
        let mut follower = builder.attach(patience).unwrap();
        follower.prepare(patience).unwrap().gradients([("w", &[0.5; 4])]).commit().unwrap();
        follower.refresh().unwrap();
    }
}
