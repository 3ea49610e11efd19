//! Embedding updates and gathers against PyTorch and FBGEMM, on the same batches.

use std::io::Write;

use paceline::optim::Adagrad;
use paceline::params::{Bags, Embedding};
use tempfile::NamedTempFile;

use crate::measure::{race, repeat, seconds};
use crate::optim::random;
use crate::process::Process;
use crate::report::{Report, Target};
use crate::{Result, limits};

const ROWS: usize = 1_000_000;
const WIDTH: usize = 64;
const BATCH: usize = 1024;
const BAG: usize = 16;
/// Enough that the rare rows have left the cache when their batch comes round again.
const BATCHES: usize = 1024;

type Push = fn(&Embedding, &[usize], &[f32]) -> paceline::Result<()>;
const LOSSLESS: Push = |table, rows, gradient| table.push(rows, gradient);
const LOSSY: Push = |table, rows, gradient| table.push_lossy(rows, gradient);

struct Workload {
    table: Embedding,
    /// Batch after batch.
    rows: Vec<usize>,
    /// The same, for the peers.
    file: NamedTempFile,
}

impl Workload {
    /// Rows by Zipf's law with exponent 1, the popular ones scattered over the table.
    fn new() -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut by_rank = Vec::from_iter(0..ROWS);
        rng.shuffle(&mut by_rank);
        let mut total = 0.0;
        let cumulative = Vec::from_iter((1..=ROWS).map(|rank| {
            total += 1.0 / rank as f64;
            total
        }));
        let rows = Vec::from_iter((0..BATCHES * BATCH).map(|_| {
            let point = rng.f64() * total;
            by_rank[cumulative.partition_point(|&sum| sum < point)]
        }));
        let mut file = NamedTempFile::new()?;
        file.write_all(&Vec::from_iter(rows.iter().flat_map(|&row| (row as i64).to_ne_bytes())))?;
        let table = Embedding::builder(ROWS, WIDTH)
            .optimizer(Adagrad::new(0.01))
            .weights_with(|_, values| values.fill_with(|| rng.f32() - 0.5))
            .build()?;
        Ok(Self { table, rows, file })
    }

    /// Shares the batches out among `threads`, each of which pushes whole ones.
    fn pushes(&self, push: Push, threads: usize) -> impl FnMut(u64) -> f64 {
        let gradient = random(BATCH * WIDTH);
        let shares = self.rows.chunks(self.rows.len() / threads);
        let mut turns = Vec::from_iter(shares.map(|share| share.chunks(BATCH).cycle()));
        move |count| {
            let work = |batches: &mut dyn Iterator<Item = &[usize]>| {
                for rows in batches.take((count as usize).div_ceil(threads)) {
                    push(&self.table, rows, &gradient).unwrap();
                }
            };
            let (own, others) = turns.split_first_mut().unwrap();
            seconds(|| {
                std::thread::scope(|scope| {
                    for batches in others {
                        scope.spawn(|| work(batches));
                    }
                    work(own);
                });
            })
        }
    }

    /// Races both kinds of push against `peer`, and holds them to `targets`.
    fn compare(
        &self,
        report: &mut Report,
        threads: usize,
        peer: Process,
        name: &str,
        targets: [Target; 2],
    ) {
        let [lossless, lossy, theirs] = race([
            &mut self.pushes(LOSSLESS, threads),
            &mut self.pushes(LOSSY, threads),
            &mut peer.contender(),
        ]);
        for ((kind, ours), target) in
            [("push", lossless), ("push_lossy", lossy)].into_iter().zip(targets)
        {
            let work = format!("embedding `{kind}`, 1,024 of 1M × 64, threads: {threads}");
            report.time(&work, ours, name, theirs, target);
        }
    }
}

pub fn against_pytorch(report: &mut Report) -> Result {
    let workload = Workload::new()?;
    let path = workload.file.path().display();
    for (threads, targets) in [(1, [2.0, 4.0].map(Target::Ahead)), (2, [Target::None; 2])] {
        let peer = Process::start("sparse_adagrad", threads, &path)?;
        workload.compare(report, threads, peer, "PyTorch's sparse Adagrad step", targets);
    }

    let offsets = Vec::from_iter((0..BATCH).step_by(BAG));
    let mut batches = workload.rows.chunks(BATCH).cycle().map(|rows| Bags::sum(rows, &offsets));
    let mut out = vec![0.0; offsets.len() * WIDTH];
    let [ours, theirs, loads] = race([
        &mut repeat(|| workload.table.gather(batches.next().unwrap(), &mut out).unwrap()),
        &mut Process::start("embedding_bag", 1, &path)?.contender(),
        &mut limits::atomic_loads(BATCH * WIDTH),
    ]);
    let work = "embedding `gather`, sums of 64 bags of 16";
    report.time(work, ours, "PyTorch's `embedding_bag`", theirs, Target::None);
    report.limit(work, ours, "its atomic loads, all cached", loads);
    Ok(())
}

pub fn against_fbgemm(report: &mut Report) -> Result {
    let Some(python) = std::env::var_os("PEERS_FBGEMM_PYTHON") else {
        eprintln!("section fbgemm skipped: PEERS_FBGEMM_PYTHON is not set");
        return Ok(());
    };
    let workload = Workload::new()?;
    for threads in [1, 2] {
        let mut peer = Process::python_at(&python)?;
        peer.set("fbgemm", threads, workload.file.path().display())?;
        workload.compare(report, threads, peer, "FBGEMM's row-wise Adagrad", [Target::None; 2]);
    }
    Ok(())
}
