//! Prints a table of paceline's times beside its peers', from one run.
//!
//! Arguments name the sections to run; with none, all run.

mod c;
#[cfg(feature = "candle")]
mod candle;
mod checkpoint;
mod cluster;
mod collective;
mod contention;
mod embedding;
mod growth;
#[cfg(feature = "grpc")]
mod grpc;
mod heap;
mod limits;
mod measure;
mod monitor;
#[cfg(feature = "mpi")]
mod mpi;
mod optim;
mod plot;
mod pod;
mod publish;
mod push;
mod python;
mod read;
mod report;
mod scheduler;
mod train;

use std::process::ExitCode;

use report::Report;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Section = fn(&mut Report) -> Result;

const SECTIONS: &[(&str, Section)] = &[
    // In the order of the table.
    ("step", optim::step),
    ("deepspeed", optim::deepspeed),
    ("half", optim::half),
    ("push", push::against_pytorch),
    ("copy", push::against_step),
    ("overheads", push::overheads),
    ("large", push::large),
    ("submit", push::submit),
    ("snapshot", read::snapshot),
    ("pushers", contention::pushers),
    ("follow", publish::take),
    #[cfg(feature = "iceoryx2")]
    ("follow-tail", publish::tail),
    ("publish", publish::push),
    ("follower-push", publish::remote),
    ("publish-memory", publish::memory),
    ("checkpoint", checkpoint::save_and_load),
    ("embedding", embedding::against_pytorch),
    ("fbgemm", embedding::against_fbgemm),
    ("heartbeat", cluster::heartbeat),
    ("scan", cluster::scan),
    ("register", cluster::register),
    ("place", scheduler::place),
    ("queue", scheduler::queue),
    ("presets", scheduler::presets),
    ("barriers", collective::barriers),
    ("all-reduce", collective::all_reduce),
    ("train", train::train),
    ("scale-async", train::scale_async),
    ("scale-sync", train::scale_sync),
    ("pod", pod::overhead),
    ("straggler", pod::straggler),
    ("panic", pod::panic),
    ("sample", monitor::sample),
    ("monitored", monitor::training),
    #[cfg(feature = "grpc")]
    ("grpc-large", grpc::large),
    #[cfg(feature = "grpc")]
    ("grpc-small", grpc::small),
    #[cfg(feature = "grpc")]
    ("grpc-batches", grpc::batches),
    #[cfg(feature = "mpi")]
    ("mpi", mpi::step),
    ("c", c::calls),
    #[cfg(feature = "candle")]
    ("candle", candle::step),
    #[cfg(feature = "candle")]
    ("refresh", candle::refresh),
    ("grow-parameters", growth::parameters),
    ("grow-tensors", growth::tensors),
    ("grow-nodes", growth::nodes),
];

fn main() -> ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("no section named {unknown:?}; the sections are: {}", names.join(" "));
        return ExitCode::FAILURE;
    }
    let mut report = Report::start();
    let mut code = ExitCode::SUCCESS;
    for (name, run) in SECTIONS {
        let chosen = wanted.is_empty() || wanted.iter().any(|it| it == name);
        if chosen && let Err(error) = run(&mut report) {
            eprintln!("section {name} failed: {error}");
            code = ExitCode::FAILURE;
        }
    }
    if let Err(error) = report.finish() {
        eprintln!("cannot draw the plot: {error}");
        code = ExitCode::FAILURE;
    }
    code
}
