//! Trains the classifier of the `train` example on every rank of an MPI job.
//!
//! ```sh
//! cargo build --release -p paceline-mpi --example train_mpi
//! mpirun -n 2 target/release/examples/train_mpi
//! ```

#[allow(dead_code, reason = "the other trainers use the rest")]
#[path = "../../../examples/train/data.rs"]
mod data;
#[path = "../../../examples/train/flags.rs"]
mod flags;
#[path = "../../../examples/train/model.rs"]
mod model;
#[path = "../../../examples/train/summary.rs"]
mod summary;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use paceline::checkpoint::{Checkpoint, Folder};
use paceline::optim::{AdamW, Schedule};
use paceline::params::Store;
use paceline::shards::Shards;
use paceline_mpi::{Error, Replica, World};

use data::{BATCH, Dataset, Samples};
use flags::Flags;
use model::{Mlp, TENSORS};
use summary::Summary;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The ledger's source for batches. They are done in order, so its floor is the next one.
const BATCHES: u64 = 0;
/// The metadata key of the training images' checksum.
const IMAGES: &str = "images.crc32";
/// The steps between two votes on whether to stop.
const VOTE_EVERY: u64 = 16;

/// Set by a signal. Relaxed: it publishes nothing.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Trains an MLP with one hidden layer of 256 under mpirun. A step takes one batch a rank.
///
/// With no --data it learns the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
#[derive(Parser)]
#[command(name = "train_mpi", mut_arg("checkpoint", |flag| {
    flag.help("A folder for rank 0 to save checkpoints in; if it holds one, training resumes. \
               Ctrl-C and SIGTERM save")
}))]
struct Options {
    #[command(flatten)]
    flags: Flags,

    /// The versions between checkpoints. Each step makes one
    #[arg(long, value_name = "COUNT", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    checkpoint_every_versions: u64,

    /// End the job if a rank waits this long for another
    #[arg(long, default_value_t = 600, value_name = "SECONDS")]
    timeout: u64,

    /// Put a NaN in that rank's gradient at that step
    #[arg(long, value_name = "RANK@STEP", value_parser = fault)]
    nan_rank: Option<(usize, u64)>,

    /// Kill that rank with SIGKILL at that step
    #[arg(long, value_name = "RANK@STEP", value_parser = fault)]
    kill_rank: Option<(usize, u64)>,
}

fn fault(text: &str) -> std::result::Result<(usize, u64), &'static str> {
    let numbers = |(rank, step): (&str, &str)| rank.parse().ok().zip(step.parse().ok());
    text.split_once('@').and_then(numbers).ok_or("expected as in 1@100")
}

fn train(world: &World, options: &Options) -> Result<Summary> {
    let (flags, rank, ranks) = (&options.flags, world.rank(), world.size() as u64);
    let mut faults = options.nan_rank.iter().chain(&options.kill_rank);
    if let Some((rank, _)) = faults.find(|(rank, _)| *rank >= world.size()) {
        return Err(format!("a fault names rank {rank}, expected below {ranks}").into());
    }
    let data = Dataset::load(flags.data.as_deref())?;
    let shards = Shards::builder(data.train.len()).batch_size(BATCH).seed(flags.seed);
    let shards = shards.epochs(flags.epochs.into()).build()?;
    let folder = flags.checkpoint.as_ref().filter(|_| rank == 0).map(Folder::new);
    let order = format!("data {:08x} and seed {}", data.fingerprint(), flags.seed);
    let images = data.checksum();

    // Rank 0 makes the store or loads it, and the others get a copy.
    let (mut _lock, mut export) = (None, None);
    let mut replica = Replica::new(world, || -> Result<Store> {
        _lock = folder.as_ref().map(Folder::lock).transpose()?;
        export = flags.export()?;
        let builder = match folder.as_ref().map(Folder::resume).transpose()?.flatten() {
            Some(mut resumed) => {
                resumed.skipped.iter().for_each(|error| eprintln!("skipped {error}"));
                let saved = resumed.checkpoint.take_metadata("order");
                let saved = saved.unwrap_or_else(|_| "another trainer".into());
                if saved != order {
                    return Err(format!("the checkpoint is of {saved}, not of {order}").into());
                }
                // A checkpoint with no checksum is taken on trust.
                if resumed.checkpoint.take_metadata(IMAGES).is_ok_and(|saved| saved != images) {
                    return Err("the checkpoint was trained on other images".into());
                }
                resumed.checkpoint.take_store()?
            }
            None => model::new(&data, flags.seed),
        };
        let store = builder.optimizer(AdamW::new(flags.learning_rate)).build()?;
        let left = shards.batches().saturating_sub(next_batch(&store));
        let schedule = Schedule::cosine((store.version() + left.div_ceil(ranks)).max(1), 0.01);
        Ok(store.to_builder().schedule(schedule).build()?)
    })?;
    let store = replica.store().clone();
    let save = || match &folder {
        Some(folder) => {
            let checkpoint = Checkpoint::new().store(&store).metadata("order", &order);
            folder.save_if_changed(&checkpoint.metadata(IMAGES, &images)).map(drop)
        }
        None => Ok(()),
    };

    let (mut mlp, mut samples, mut skip) = (Mlp::default(), Samples::default(), false);
    let (first, start) = (next_batch(&store), Instant::now());
    let (mut skipped, mut failures) = (0, 0);
    while let Some(batch) = shards.batch(next_batch(&store).saturating_add(rank as u64)) {
        if store.version().is_multiple_of(VOTE_EVERY) && is_interrupted(&mut replica)? {
            break;
        }
        let snapshot = store.snapshot();
        data.gather(batch.samples(), &mut samples);
        let gradients = replica.gradients_mut();
        mlp.gradient(model::weights(&snapshot)?, &samples, gradients.get_disjoint_mut(TENSORS)?);
        stage_faults(options, (rank, snapshot.version()), gradients.as_mut_slice());

        let weight = if skip { 0.0 } else { batch.size() as f64 };
        match replica.prepare().weight(weight).keys([(BATCHES, batch.number())]).commit() {
            Ok(_) => skip = false,
            // No rank has changed. All take the step again, and those to blame skip their batches.
            Err(ref error @ Error::NonFinite { ref ranks, .. }) => {
                if rank == 0 {
                    eprintln!("step {}: {error}", snapshot.version());
                }
                let lost =
                    ranks.iter().filter_map(|&it| shards.batch(next_batch(&store) + it as u64));
                skipped += lost.map(|batch| batch.size() as u64).sum::<u64>();
                failures += ranks.len();
                skip |= ranks.contains(&rank);
                continue;
            }
            Err(error) => return Err(error.into()),
        }
        if store.version().is_multiple_of(options.checkpoint_every_versions) {
            save()?;
        }
    }
    // The last step may have no batch for this rank.
    replica.finish()?;
    let seconds = start.elapsed().as_secs_f64();

    // They may go to different disks, so neither depends on the other.
    let (saved, snapshot) = (save(), store.snapshot());
    let finished = shards.batch(next_batch(&store)).is_none();
    let exported = export.filter(|_| finished).map_or(Ok(()), |export| export.write(&snapshot));
    saved.and(exported)?;
    let done = (first..next_batch(&store)).filter_map(|number| shards.batch(number));
    let weights = model::weights(&snapshot)?;
    Ok(Summary {
        accuracy: mlp.accuracy(weights, &data.test),
        seconds,
        samples: done.map(|batch| batch.size() as u64).sum::<u64>() - skipped,
        version: snapshot.version(),
        checksum: model::checksum(weights),
        failures,
        finished,
    })
}

fn next_batch(store: &Store) -> u64 {
    store.snapshot().ledger().floor(BATCHES).unwrap_or(u64::MAX)
}

/// Whether any rank has had a signal. Collective, so that all stop after the same step.
fn is_interrupted(replica: &mut Replica<'_>) -> Result<bool> {
    let mut vote = [f32::from(INTERRUPTED.load(Relaxed))];
    replica.mean(1.0, &mut vote)?;
    Ok(vote[0] > 0.0)
}

/// mpirun passes Ctrl-C on as SIGTERM, and follows it with SIGKILL a second later.
#[allow(unsafe_code)]
fn catch_signals() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

#[allow(unsafe_code)]
fn stage_faults(options: &Options, now: (usize, u64), gradients: &mut [f32]) {
    if options.nan_rank == Some(now) {
        gradients[0] = f32::NAN;
    }
    if options.kill_rank == Some(now) {
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let world = match World::builder().timeout(Duration::from_secs(options.timeout)).init() {
        Ok(world) => world,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    catch_signals();
    // Each message is one write, so that mpirun does not mix it with another rank's.
    let text = match (world.rank(), train(&world, &options)) {
        (0, Ok(summary)) if options.flags.json => summary.json(),
        (0, Ok(summary)) => summary.to_string(),
        (_, Ok(_)) if options.flags.json => return ExitCode::SUCCESS,
        (rank, Ok(summary)) => format!("rank {rank}: checksum {:08x}", summary.checksum),
        (rank, Err(error)) => {
            let text = format!("error on rank {rank}: {error}\n");
            eprint!("{text}");
            return ExitCode::FAILURE;
        }
    } + "\n";
    print!("{text}");
    ExitCode::SUCCESS
}
