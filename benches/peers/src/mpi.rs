//! A step under MPI, against its two parts done bare.
//!
//! The section starts this program again on two ranks. They race, and rank 0 prints the times.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use mpi::collective::SystemOperation;
use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, CommunicatorCollectives};
use paceline_mpi::{Replica, World};

use crate::Result;
use crate::measure::{race, seconds};
use crate::optim::random;
use crate::push::model;
use crate::report::{Report, Target};

const SIZES: [(&str, usize); 4] =
    [("4K", 1 << 12), ("64K", 1 << 16), ("1M", 1 << 20), ("16M", 1 << 24)];
const IN_JOB: &str = "PEERS_MPI_JOB";

pub fn step(report: &mut Report) -> Result {
    if env::var_os(IN_JOB).is_some() {
        return rank();
    }
    let mut run = Command::new("mpirun");
    if fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0) {
        run.arg("--allow-run-as-root");
    }
    run.args(["-n", "2", "--timeout", "300", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"])
        .args(["--mca", "oob_tcp_if_include", "lo", "-x", IN_JOB])
        .arg(env::current_exe()?)
        .arg("mpi");
    let output = run.env(IN_JOB, "1").stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("mpirun ended with {}", output.status).into());
    }
    let text = String::from_utf8(output.stdout)?;
    for (size, _) in SIZES {
        let (_, rest) = text.split_once(&format!("times at {size}:")).ok_or("a size is missing")?;
        let times = rest.split_whitespace().take(3).map(str::parse);
        let [ours, bare, push] = times.collect::<std::result::Result<Vec<f64>, _>>()?[..] else {
            return Err("a time is missing".into());
        };
        let (work, against) =
            (format!("MPI step, 2 ranks, {size}"), "MPI_Allreduce in place, then a push");
        report.time(&work, ours, against, bare, Target::Within(1.2));
        report.time(&work, ours, "a push alone", push, Target::None);
    }
    Ok(())
}

fn rank() -> Result {
    let world = World::init()?;
    let ranks = SimpleCommunicator::world();
    for (size, len) in SIZES {
        let gradient = random(len);
        // Each step starts, untimed, with a fresh gradient and a barrier.
        let begin = |buffer: &mut [f32]| {
            buffer.copy_from_slice(&gradient);
            ranks.barrier();
        };
        // The ranks must agree on each time, since the race sets its counts by them.
        let slowest = |own: f64| {
            let mut most = 0.0;
            ranks.all_reduce_into(&own, &mut most, SystemOperation::max());
            most
        };
        let mut replica = Replica::new(&world, || model(1, len).build())?;
        let mut ours = |count| {
            let step = |_| {
                begin(replica.gradients_mut().as_mut_slice());
                seconds(|| _ = replica.step(1.0).unwrap())
            };
            slowest((0..count).map(step).sum())
        };
        let bare = |reduce: bool| -> Result<_> {
            let store = model(1, len).build()?;
            let (mut gradients, begin, ranks) = (store.new_gradients()?, &begin, &ranks);
            Ok(move |count| {
                let step = |_| {
                    begin(gradients.as_mut_slice());
                    seconds(|| {
                        if reduce {
                            all_reduce(ranks, gradients.as_mut_slice());
                        }
                        store.prepare().gradients(&gradients).scale(0.5).commit().unwrap();
                    })
                };
                slowest((0..count).map(step).sum())
            })
        };
        let [ours, bare, push] = race([&mut ours, &mut bare(true)?, &mut bare(false)?]);
        if world.rank() == 0 {
            println!("times at {size}: {ours} {bare} {push}");
        }
    }
    Ok(())
}

/// In place, which is the quicker form, and which the `mpi` crate does not wrap.
fn all_reduce(ranks: &SimpleCommunicator, values: &mut [f32]) {
    // Open MPI's value of the macro `MPI_IN_PLACE`.
    let in_place = std::ptr::without_provenance(1);
    let (buffer, len) = (values.as_mut_ptr().cast(), values.len() as i32);
    // SAFETY: `buffer` holds `len` floats on every rank, and only Open MPI takes our options.
    unsafe {
        ffi::MPI_Allreduce(in_place, buffer, len, ffi::RSMPI_FLOAT, ffi::RSMPI_SUM, ranks.as_raw());
    }
}
