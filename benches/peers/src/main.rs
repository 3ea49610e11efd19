//! Prints a table of paceline's times beside its peers', from one run.
//!
//! Arguments name the sections to run; with none, all but the checks run.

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
mod instructions;
mod limits;
mod lock;
mod measure;
mod model;
mod monitor;
#[cfg(feature = "mpi")]
mod mpi;
mod optim;
mod plot;
mod pod;
mod process;
mod publish;
mod push;
mod read;
mod report;
mod scheduler;
mod shapes;
mod team;
mod traffic;
mod train;

use std::process::ExitCode;

use report::Report;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Section = fn(&mut Report) -> Result;

const SECTIONS: &[(&str, Section)] = &[
    // In the order of the table.
    ("models", optim::models),
    ("compact", optim::compact),
    ("memory", optim::memory),
    ("rules", optim::rules),
    ("average", optim::average),
    ("instructions", instructions::narrower),
    ("submit", push::submit),
    ("snapshot", read::snapshot),
    ("lock", lock::tight),
    ("lock-computing", lock::computing),
    ("lock-waits", lock::waits),
    ("lock-save", lock::during_a_save),
    ("pushers", contention::pushers),
    ("follow", publish::take),
    #[cfg(feature = "iceoryx2")]
    ("follow-tail", publish::tail),
    ("publish", publish::push),
    ("follower-push", publish::remote),
    ("follow-python", publish::python),
    ("publish-memory", publish::memory),
    ("checkpoint", checkpoint::save_and_load),
    ("embedding", embedding::against_pytorch),
    ("heartbeat", cluster::heartbeat),
    ("scan", cluster::scan),
    ("place", scheduler::place),
    ("queue", scheduler::queue),
    ("barriers", collective::barriers),
    ("all-reduce", collective::all_reduce),
    ("leave", collective::leave),
    ("train", train::train),
    ("scale-async", train::scale_async),
    ("scale-sync", train::scale_sync),
    ("pod", pod::overhead),
    ("sample", monitor::sample),
    #[cfg(feature = "grpc")]
    ("grpc-large", grpc::large),
    #[cfg(feature = "grpc")]
    ("grpc-small", grpc::small),
    #[cfg(feature = "grpc")]
    ("grpc-batches", grpc::batches),
    #[cfg(feature = "mpi")]
    ("mpi", mpi::step),
    #[cfg(feature = "candle")]
    ("candle", candle::step),
];

/// Checks that nothing has become slow, by which no user would choose. They run only if named.
const CHECKS: &[(&str, Section)] = &[
    ("copy", push::against_step),
    ("overheads", push::overheads),
    ("large", push::large),
    ("fbgemm", embedding::against_fbgemm),
    ("register", cluster::register),
    ("presets", scheduler::presets),
    ("straggler", pod::straggler),
    ("panic", pod::panic),
    ("monitored", monitor::training),
    ("c", c::calls),
    #[cfg(feature = "candle")]
    ("refresh", candle::refresh),
    ("grow-parameters", growth::parameters),
    ("grow-tensors", growth::tensors),
    ("grow-nodes", growth::nodes),
];

fn main() -> ExitCode {
    if std::env::var_os(instructions::CHILD).is_some() {
        instructions::serve().expect("the orders are the parent's");
        return ExitCode::SUCCESS;
    }
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = SECTIONS.iter().chain(CHECKS).map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("no section named {unknown:?}; the sections are: {}", names.join(" "));
        return ExitCode::FAILURE;
    }
    let mut report = Report::start();
    let mut code = ExitCode::SUCCESS;
    for (name, run) in SECTIONS.iter().chain(if wanted.is_empty() { &[] } else { CHECKS }) {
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
